"""skip.rollout: save a step's samples, and load them in later runs instead of generating.

This saves time while you work on what comes after the engine, such as a scorer or a loss.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from config import Config
from data import Batch, Prompt
from picoverl import distributed, files
from picoverl.errors import ConfigError, first_line
from picoverl.metrics.summaries import problem_id
from picoverl.run.checkpoints import checksums
from picoverl.run.stateful import JSON_FILE, TENSOR_FILE, Snapshot
from train_ppo import Trainer

FORMAT_VERSION = 1
MANIFEST = "dump.json"
# The fields of a batch that come from the engine. A dump holds these and the prompts.
SAVED_FIELDS = (
    "group",
    "response_ids",
    "lengths",
    "mask",
    "truncated",
    "rollout_log_probs",
    "messages",
    "turn_totals",
    "tool_rewards",
)


def problems(config: Config) -> Iterator[str]:
    """Yield a message for each setting that skip.rollout cannot work with."""
    if config.trainer.v1.trainer_mode != "sync":
        yield (
            "skip.rollout.enable works only with synchronous steps. Set "
            "trainer.v1.trainer_mode=sync, or drop it."
        )
    if not config.skip.rollout.steps:
        yield "skip.rollout.enable needs skip.rollout.steps, such as [1,2]."


class ReusingTrainer(Trainer):
    """Each of skip.rollout.steps loads its dump. If there is none, it samples and writes one."""

    def collect(self, drawn: int) -> tuple[Batch, int]:
        step = self.progress.step + 1
        is_listed = step in self.config.skip.rollout.steps
        dump = None
        if is_listed:
            dump = distributed.on_first_rank(lambda: self.find_dump(step))
        self.log.add({"skip/loaded": dump is not None})

        if dump:
            vocab_size = self.setup.policy.text_config.vocab_size
            batch, draws = distributed.on_first_rank(lambda: read_dump(dump, vocab_size))
            return self.score_loaded(batch, drawn), drawn + draws

        batch, drawn_after = super().collect(drawn)
        if is_listed:
            folder = self.dump_folder() / str(step)
            distributed.on_first_rank(lambda: write_dump(folder, batch, drawn_after - drawn))
        return batch, drawn_after

    def dump_folder(self) -> Path:
        """Return the folder that has a dump for each step. Its name follows verl's."""
        config = self.config
        experiment = f"{config.trainer.experiment_name}_{config.trainer.project_name}"
        sizes = (
            f"GBS{config.data.train_batch_size}_N{config.rollout.n}"
            f"_in{config.data.max_prompt_length}_out{config.data.max_response_length}"
        )
        return Path(config.skip.rollout.dump_dir).expanduser() / experiment / sizes

    def find_dump(self, step: int) -> Path | None:
        """Return the step's dump. With `repeat`, fall back on an earlier one, then a later one."""
        folder = self.dump_folder()
        saved = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
        if step in saved:
            return folder / str(step)
        if self.config.skip.rollout.action != "repeat" or not saved:
            return None
        earlier = [number for number in saved if number < step]
        return folder / str(max(earlier, default=min(saved)))

    def score_loaded(self, batch: Batch, number: int) -> Batch:
        """Score loaded samples, which take the place of the batch of prompts with this number."""
        # The sampler is told only the scores of the prompts that it has just chosen.
        positions = {problem_id(prompt): prompt.position for prompt in self.prompts.batch(number)}
        placed = {}
        for prompt in set(batch.prompts):
            placed[prompt] = replace(prompt, position=positions.get(problem_id(prompt), -1))
        batch = replace(
            batch,
            prompts=[placed[prompt] for prompt in batch.prompts],
            policy_version=torch.full([len(batch)], -1),  # unknown weights drew them
        )
        batch = self.setup.scorer.score(batch, training=True, step=self.progress.step)
        return self.after_scoring(batch, number)


class _Fields(dict[str, Any]):
    """A dict that a `Snapshot` can save and restore."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update(state)


def write_dump(folder: Path, batch: Batch, draws: int) -> None:
    """Save the samples, and `draws`: the number of batches of prompts that they used up."""
    prompts = list(dict.fromkeys(batch.prompts))  # a group's samples share one prompt
    index_of = {prompt: index for index, prompt in enumerate(prompts)}
    fields = _Fields(prompts=prompts)
    for name in SAVED_FIELDS:
        fields[name] = getattr(batch, name)
    fields["prompt_of_row"] = [index_of[prompt] for prompt in batch.prompts]
    fields["draws"] = draws
    with files.new_folder(folder) as draft:
        Snapshot({"batch": fields}, [Prompt]).write(draft)
        sums = checksums(draft, [JSON_FILE, TENSOR_FILE])
        manifest = {"format_version": FORMAT_VERSION, "sha256": sums}
        (draft / MANIFEST).write_text(json.dumps(manifest))


def read_dump(folder: Path, vocab_size: int) -> tuple[Batch, int]:
    """Return the samples and the `draws` that `write_dump` saved."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format_version"] > FORMAT_VERSION:
            raise ValueError("a later picoverl has written it")
        if manifest["sha256"] != checksums(folder, [JSON_FILE, TENSOR_FILE]):
            raise ValueError("its checksums are not those that were saved")
        fields = _Fields()
        Snapshot.read(folder, [Prompt]).restore({"batch": fields})

        prompts = fields.pop("prompts")
        all_ids = [fields["response_ids"], *(prompt.ids for prompt in prompts)]
        if any(ids.max() >= vocab_size for ids in all_ids):
            raise ValueError("it has tokens that this model lacks")
        prompts_by_row = [prompts[index] for index in fields.pop("prompt_of_row")]
        draws = fields.pop("draws")
        return Batch(prompts=prompts_by_row, **fields), draws
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise ConfigError(
            f"skip.rollout.dump_dir: {folder} is damaged, or does not fit this run: "
            f"{first_line(error)}. Delete it, and the step samples afresh."
        ) from None
