"""skip.rollout: steps that load saved samples, to try out what comes after the engine."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from picoverl import distributed, files
from picoverl.errors import ConfigError, first_line
from picoverl.metrics.validation import problem_id
from picoverl.run.stateful import TENSORS, TREE, Snapshot
from picoverl.schedules.seam import BuiltIn, Progress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Batch

FORMAT_VERSION = 1
MANIFEST = "dump.json"
SAVED = """prompts group response_ids lengths mask truncated rollout_log_probs messages turn_totals
    tool_rewards"""


class _Fields:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def state_dict(self) -> dict[str, Any]:
        return self.fields

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fields = state


class Reusing(BuiltIn):
    def next(self, before: Progress) -> tuple[Any, int]:
        step, drawn = before.step + 1, before.batches_drawn
        is_listed = step in self.values["skip.rollout.steps"]
        found = distributed.on_first_rank(lambda: self._dump_for(step)) if is_listed else None
        self.trainer.log.add({"skip/loaded": bool(found)})
        if found:
            fields = distributed.on_first_rank(lambda: self._read(found))
            draws, batch = fields.pop("draws"), self.data.Batch(**fields)
            return self._scored(batch, drawn), drawn + draws
        batch, after = self.trainer.collect(drawn)
        if is_listed:
            distributed.on_first_rank(lambda: self._write(batch, after - drawn, step))
        return batch, after

    @property
    def folder(self) -> Path:
        """Named as in verl."""
        trainer, data = self.config.trainer, self.config.data
        sizes = f"GBS{data.train_batch_size}_N{self.config.rollout.n}"
        sizes += f"_in{data.max_prompt_length}_out{data.max_response_length}"
        root = Path(self.values["skip.rollout.dump_dir"]).expanduser()
        return root / f"{trainer.experiment_name}_{trainer.project_name}" / sizes

    def _dump_for(self, step: int) -> Path | None:
        steps = [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]
        if self.values["skip.rollout.action"] != "repeat":
            steps = [each for each in steps if each == step]
        nearest = min(steps, key=lambda each: (each > step, abs(each - step)), default=None)
        return None if nearest is None else self.folder / str(nearest)

    def _scored(self, loaded: Any, number: int) -> Any:
        """No weights of this run are known to have drawn it."""
        batch = replace(loaded, policy_version=torch.full([len(loaded)], -1))
        places = {problem_id(x): x.position for x in self.trainer.setup.prompts.batch(number)}
        own = {x: replace(x, position=places.get(problem_id(x), -1)) for x in set(batch.prompts)}
        batch = replace(batch, prompts=[own[prompt] for prompt in batch.prompts])
        batch = self.trainer.setup.scorer.score(batch, training=True)
        return self.trainer.after_scoring(batch, number)

    def _write(self, batch: Batch, draws: int, step: int) -> None:
        fields = {name: getattr(batch, name) for name in SAVED.split()}
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(batch.prompts))}
        fields |= {"prompts": list(numbers), "prompt_of_row": [numbers[x] for x in batch.prompts]}
        snapshot = Snapshot({"batch": _Fields(fields | {"draws": draws})}, [self.data.Prompt])
        with files.new_folder(self.folder / str(step)) as draft:
            snapshot.write(draft)
            manifest = {"format_version": FORMAT_VERSION, "sha256": _checksums(draft)}
            (draft / MANIFEST).write_text(json.dumps(manifest))

    def _read(self, folder: Path) -> dict[str, Any]:
        box = _Fields({})
        try:
            manifest = json.loads((folder / MANIFEST).read_text())
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError("a later picoverl has written it")
            if manifest["sha256"] != _checksums(folder):
                raise ValueError("its checksums are not those that were saved")
            Snapshot.read(folder, [self.data.Prompt]).restore({"batch": box})
            prompts, rows = box.fields["prompts"], box.fields.pop("prompt_of_row")
            largest = max(
                int(x.max()) for x in (box.fields["response_ids"], *(p.ids for p in prompts))
            )
            if largest >= self.trainer.setup.policy.text_config.vocab_size:
                raise ValueError("it has tokens that this model lacks")
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise ConfigError(
                f"skip.rollout.dump_dir: {folder} is damaged, or no dump for this run: "
                f"{first_line(error)}. Delete it, and the step samples afresh."
            ) from None
        return box.fields | {"prompts": [prompts[number] for number in rows]}


def _checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for name in (TREE, TENSORS):
        with (folder / name).open("rb") as file:
            sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums
