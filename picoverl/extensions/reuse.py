"""skip.rollout: save a step's samples, and load them in later runs instead of generating.

This saves time while you work on what comes after the engine, such as a scorer or a loss. Runs
share dumps only if they have the same model, data, seed and limits.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

import rewards
from config import Config
from data import Batch, Prompt
from picoverl import distributed, files, fingerprints
from picoverl.errors import ConfigError, first_line, notice
from picoverl.extensions import saved_samples
from picoverl.redaction import redact
from picoverl.run.checkpoints import checksums
from picoverl.run.folder import RunFolder
from picoverl.run.stateful import JSON_FILE, TENSOR_FILE, Snapshot
from picoverl.scoring.results import Result
from picoverl.settings import schema
from train_ppo import Setup, Trainer

FORMAT_VERSION = 2
MANIFEST = "dump.json"
# The fields of a batch that come from the engine. A dump holds these and the prompts.
SAVED_FIELDS = (
    "group",
    "response_ids",
    "lengths",
    "mask",
    "truncated",
    "rollout_log_probs",
    "kept_ids",
    "experts",
    "messages",
    "turn_totals",
    "turns",
    "turn_rewards",
    "reported",
    "sequences",
    "sequence_prompts",
    "tool_rewards",
)
# The settings that make another run of the same model and rows, besides those of saved_samples.py.
KEYS = (
    "trainer.seed",
    "model.override_config",
    "data.seed",
    "data.shuffle",
    "data.sampler.path",
    "data.sampler.name",
)
# Under dynamic sampling, a dump holds only the groups that these settings have kept.
FILTER_KEYS = (
    "data.gen_batch_size",
    "algorithm.filter_groups.metric",
    "reward.custom_reward_function.path",
    "reward.custom_reward_function.name",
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

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        super().__init__(setup, folder)
        self.shared_dumps = shared_folder(self.config)  # those of an earlier release
        name = distributed.on_first_rank(lambda: f"{self.shared_dumps.name}_{_fingerprint(setup)}")
        self.own_dumps = self.shared_dumps.with_name(name)
        self.unfit_dumps: set[Path] = set()

    def collect(self, drawn: int) -> tuple[Batch, int]:
        step = self.progress.step + 1
        is_listed = step in self.config.skip.rollout.steps
        loaded = None
        if is_listed:
            loaded = distributed.on_first_rank(lambda: self.load(step, drawn))
        self.log.add({"skip/loaded": loaded is not None})

        if loaded:
            batch, draws = loaded
            return self.score_loaded(batch, drawn), drawn + draws

        batch, drawn_after = super().collect(drawn)
        if is_listed:
            folder = self.own_dumps / str(step)
            distributed.on_first_rank(lambda: write_dump(folder, batch, drawn_after - drawn))
        return batch, drawn_after

    def load(self, step: int, drawn: int) -> tuple[Batch, int] | None:
        """Return the samples and the draws of the first dump that this run could have drawn."""
        for dump in self.dumps_for(step):
            saved, draws = read_dump(dump)
            if not self.config.algorithm.filter_groups.enable:
                draws = 1
            batch = self.with_own_prompts(saved)
            if batch and self.is_in_order(batch, range(drawn, drawn + draws)):
                return batch, draws
            self.unfit_dumps.add(dump)
            notice(f"note: {dump} holds other prompts than this run's, and is not used.")
        return None

    def dumps_for(self, step: int) -> list[Path]:
        """Return the step's dumps. With `repeat`, add the earlier ones and then the later ones."""
        dumps = []
        for path in [*self.own_dumps.glob("*"), *self.shared_dumps.glob("*")]:
            if path.name.isdecimal() and path not in self.unfit_dumps:
                dumps.append(path)
        if self.config.skip.rollout.action != "repeat":
            return [dump for dump in dumps if int(dump.name) == step]
        return sorted(dumps, key=lambda dump: (int(dump.name) > step, abs(int(dump.name) - step)))

    def with_own_prompts(self, batch: Batch) -> Batch | None:
        """Return the samples with this run's prompts, unless it lacks one or a token of them."""
        own = {}
        for saved in set(batch.prompts):
            prompt = saved_samples.own_prompt(self.setup, saved)
            if prompt is None:
                return None
            own[saved] = prompt
        has_turns = batch.messages is not None
        has_tokens = batch.response_ids.max() < self.setup.policy.text_config.vocab_size
        if has_turns != bool(self.setup.interaction or self.setup.agent) or not has_tokens:
            return None
        if batch.is_from_agent != bool(self.config.rollout.agent.path):
            return None
        if (batch.kept_ids is not None) != self.config.rollout.is_filtered:
            return None
        if batch.experts is None and self.config.rollout.enable_rollout_routing_replay:
            return None
        return replace(batch, prompts=[own[prompt] for prompt in batch.prompts])

    def is_in_order(self, batch: Batch, numbers: range) -> bool:
        """Return whether the samples are of the batches of prompts with these numbers."""
        if self.config.skip.rollout.action == "repeat" or self.config.data.sampler.path:
            return True  # no prompt is due
        due: set[int] = set()
        for number in numbers:
            due.update(self.prompts.epochs.batch(number))
        positions = {prompt.position for prompt in batch.prompts}
        if self.config.algorithm.filter_groups.enable:
            return positions <= due
        return positions == due

    def score_loaded(self, batch: Batch, number: int) -> Batch:
        """Score loaded samples, which take the place of the batch of prompts with this number."""
        # The sampler is told only the scores of the prompts that it has just chosen.
        chosen = {prompt.position for prompt in self.prompts.batch(number)}
        placed = {}
        for prompt in set(batch.prompts):
            placed[prompt] = prompt if prompt.position in chosen else replace(prompt, position=-1)
        batch = replace(
            batch,
            prompts=[placed[prompt] for prompt in batch.prompts],
            policy_version=torch.full([len(batch)], -1),  # unknown weights drew them
        )
        batch = self.setup.scorer.score(batch, training=True, step=self.progress.step)
        return self.after_scoring(batch, number)


def shared_folder(config: Config) -> Path:
    """Return verl's name for the folder of dumps, which runs on any model and data would share."""
    experiment = f"{config.trainer.experiment_name}_{config.trainer.project_name}"
    sizes = (
        f"GBS{config.data.train_batch_size}_N{config.rollout.n}"
        f"_in{config.data.max_prompt_length}_out{config.data.max_response_length}"
    )
    return Path(config.skip.rollout.dump_dir).expanduser() / experiment / sizes


def _fingerprint(setup: Setup) -> str:
    """Return what a run must share with another to use its dumps."""
    assert setup.prompts is not None
    found = saved_samples.conditions(setup)
    found["weights"] = setup.policy.fingerprint()
    found["adapter"] = setup.policy.adapter_fingerprint() or ""
    # One prompt shows the template, the system prompt and the like. `load` compares the others.
    found["prompt"] = saved_samples.of_prompt(setup.prompts.take([0])[0])

    settings = schema.values(setup.config)
    keys = list(KEYS)
    if setup.config.algorithm.filter_groups.enable:
        keys += FILTER_KEYS
    for key in keys:
        found[key] = saved_samples.of_setting(key, settings[key])
    return fingerprints.of_values(found)[:16]


class _Fields(dict[str, Any]):
    """A dict that a `Snapshot` can save and restore."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update(state)


def write_dump(folder: Path, batch: Batch, draws: int) -> None:
    """Save the samples, and `draws`: the number of batches of prompts that they used up."""
    if folder.exists():  # a run that took its prompts in another order still needs it
        return
    prompts = list(dict.fromkeys(batch.prompts))  # a group's samples share one prompt
    index_of = {prompt: index for index, prompt in enumerate(prompts)}
    fields = _Fields(prompts=prompts)
    for name in SAVED_FIELDS:
        fields[name] = getattr(batch, name)
    fields["prompt_of_row"] = [index_of[prompt] for prompt in batch.prompts]
    fields["draws"] = draws
    failures = rewards.engine_failures(batch)  # a scorer that has failed gets another try
    if failures:
        results = [failures.get(row, Result({})) for row in range(len(batch))]
        fields["failure"] = [result.failure for result in results]
        fields["info"] = [redact(result.info) for result in results]
    with files.new_folder(folder) as draft:
        Snapshot({"batch": fields}, [Prompt]).write(draft)
        sums = checksums(draft, [JSON_FILE, TENSOR_FILE])
        manifest = {"format_version": FORMAT_VERSION, "sha256": sums}
        (draft / MANIFEST).write_text(json.dumps(manifest))


def read_dump(folder: Path) -> tuple[Batch, int]:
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
        prompts_by_row = [prompts[index] for index in fields.pop("prompt_of_row")]
        draws = fields.pop("draws")
        return Batch(prompts=prompts_by_row, **fields), draws
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise ConfigError(
            f"skip.rollout.dump_dir: {folder} is damaged: {first_line(error)}. Delete it, and the "
            "step samples afresh."
        ) from None
