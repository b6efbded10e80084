"""The run folder: who owns it, where the run resumes, and the files in it."""

from __future__ import annotations

import fcntl
import itertools
import json
import math
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from picoverl import distributed, files
from picoverl.errors import ConfigError, notice
from picoverl.metrics import summaries, validation
from picoverl.metrics.timing import timed
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights
from picoverl.prompts.responses import Reader
from picoverl.run import checkpoints, earlier
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.stateful import Snapshot
from picoverl.settings import schema
from picoverl.settings.loader import to_yaml

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from picoverl.compose.values import plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import notice
from picoverl.run import checkpoints
from picoverl.settings import schema
from picoverl.settings.loader import Command
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Batch
    from config import Config
    from config import DataConfig
    from config import TrainerConfig

KEY = "trainer.default_local_dir"
C = TypeVar("C", bound=Config)
EXAMPLES = 6  # responses kept for the report


def flat_settings(config: Config) -> dict[str, Any]:
    return {key: schema.to_tree(each.default) for key, each in schema.settings(config).items()}


def find_checkpoint(
    config: Config, fixed: Collection[str], has_critic: bool, steps: int
) -> Checkpoint | None:
    """Where this run resumes. The settings in `fixed` must be those of the checkpoint."""
    trainer = config.trainer
    folder = trainer.default_local_dir
    present = checkpoints.in_folder(Path(folder).expanduser()) if folder else []
    chosen = None
    if present and (trainer.resume_mode == "auto" or _is_from_this_launch(present[-1])):
        chosen = Checkpoint.open(present[-1])
    elif trainer.resume_mode == "resume_path" and trainer.resume_from_path:
        chosen = Checkpoint.open(Path(trainer.resume_from_path).expanduser())
    if present and not trainer.val_only and not (chosen and _is_newest(chosen, present[-1])):
        raise ConfigError(
            f"{folder} holds checkpoints up to {present[-1].name}, which trainer.resume_mode="
            f"{trainer.resume_mode} would mix with new ones. Choose another {KEY}, or use auto."
        )
    if chosen:
        chosen.refuse_changes(flat_settings(config), fixed)
    if chosen and not trainer.val_only:
        if ("critic" in chosen.roles) != has_critic:
            raise ConfigError(
                f"Only one of this run and {chosen.path} has a critic. "
                "Change critic.enable or algorithm.adv_estimator back."
            )
        if chosen.progress["step"] > steps:
            raise ConfigError(
                f"{chosen.path} lies beyond this run's {steps} steps. "
                f"Raise trainer.total_training_steps, or choose another {KEY}."
            )
    return chosen


def _is_newest(chosen: Checkpoint, last: Path) -> bool:
    """It is the folder's last checkpoint, or an unfinished step after that one."""
    is_later = chosen.progress["step"] >= int(last.name.rpartition("_")[2])
    return chosen.path.samefile(last) or (is_later and chosen.path.parent.samefile(last.parent))


def _is_from_this_launch(path: Path) -> bool:
    """After a restart by torchrun, the run goes on from what its earlier attempts saved."""
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return is_restart and Checkpoint.open(path, verify=False).launch == checkpoints.launch_id()


def fresh_folder(trainer: TrainerConfig) -> str:
    parent = Path("checkpoints", trainer.project_name, trainer.experiment_name)
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        for folder in sorted(parent.glob("*"), reverse=True):
            if any(map(_is_from_this_launch, checkpoints.in_folder(folder)[-1:])):
                return str(folder)
    return str(_new_folder_in(parent))


def _new_folder_in(parent: Path) -> Path:
    with files.writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        folder.chmod(parent.stat().st_mode)
    return parent / folder.name


def _is_validated(line: dict[str, Any]) -> bool:
    return any(key.startswith(("val-core/", "val/loss")) for key in line)


class RunFolder(Generic[C]):
    """All ranks make the same calls. Rank 0 writes everything but the checkpoints' shards."""

    def __init__(self, config: C, policy: ModelSource) -> None:
        trainer = config.trainer
        name = trainer.default_local_dir or distributed.on_first_rank(lambda: fresh_folder(trainer))
        self.config = replace(config, trainer=replace(trainer, default_local_dir=name))
        self.path = Path(name).expanduser()
        self.policy = policy
        self.is_writer = distributed.rank() == 0
        self.lines: dict[int, dict[str, Any]] = {}
        self.saved_step = 0
        self.last_save: Path | None = None
        distributed.on_first_rank(self._claim)
        self.is_shared = all(distributed.gather_lists([(self.path / ".lock").exists()]))
        if trainer.save_freq > 0:
            self._require_shared()
        self.checkpoints = checkpoints.Writer(
            self.path,
            flat_settings(self.config),
            self._write_extras,
            keep=trainer.max_actor_ckpt_to_keep,
            in_background=config.actor.checkpoint.async_save,
        )

    def _claim(self) -> None:
        """The lock goes with the process, however that ends. Forked children do not hold it."""
        for key in (KEY, "trainer.rollout_data_dir", "trainer.validation_data_dir"):
            if name := flat_settings(self.config)[key]:
                try:
                    Path(name).expanduser().mkdir(parents=True, exist_ok=True)
                except OSError as error:
                    raise ConfigError(
                        f"{key}: cannot make {name}: {error.strerror}. Choose another folder."
                    ) from None
        with files.writing(self.path):
            self.lock = (self.path / ".lock").open("w")
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(
                f"{KEY}: another run is using {self.path}. Stop it, or choose another folder."
            ) from None
        except OSError:
            notice(f"warning: {self.path} is on a file system without locks. Give it to one run.")
        for leftover in self.path.glob(files.PARTIAL + "*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _require_shared(self) -> None:
        if not self.is_shared:
            raise ConfigError(
                f"{KEY}: not every machine sees {self.path}, and each rank saves its own part of "
                "a checkpoint. Choose a folder on a shared file system."
            )

    def close(self) -> None:
        if self.is_writer:
            self.lock.close()

    def begin(self, step: int) -> None:
        """Write the settings, and drop the metrics of the steps that are to be run again."""
        self.saved_step = step
        distributed.on_first_rank(lambda: self._begin(step))

    def _begin(self, step: int) -> None:
        trainer, lines = self.config.trainer, earlier.read_metrics(self.path / "metrics.jsonl")
        is_trained = any("timing_s/step" in line for line in lines.values())
        has_model = (self.path / "hf").exists() or checkpoints.in_folder(self.path)
        if trainer.val_only and (is_trained or has_model):
            return self._begin_as_a_guest(step, lines)
        own = (f"global_step_{step}", f"{checkpoints.UNFINISHED}{step + 1}")
        # The records up to here stay. With a checkpoint from elsewhere, they are another job's.
        start = step if any((self.path / name).exists() for name in own) else 0
        folders = [
            trainer.validation_data_dir,
            None if trainer.val_only else trainer.rollout_data_dir,
        ]
        sample_folders = [Path(each).expanduser() for each in folders if each]
        earlier.keep_records(self.path, start, lines, sample_folders)
        files.write_lines(self.path / "config.yaml", [to_yaml(self.config)])
        self.lines = {number: line for number, line in lines.items() if 0 < start >= number}
        self._rewrite_metrics()
        for path in self.path.glob("samples/*.json"):
            kind, _, number = path.stem.partition("-")
            is_later = number.isdecimal() and int(number) > start
            if kind in ("train", "val") and (is_later or start == 0):
                path.unlink()
        for path in self.path.glob(f"{checkpoints.UNFINISHED}*"):
            if trainer.resume_mode != "resume_path":
                notice(f"Starting at step {step + 1}, and not from {path}, which is no whole step.")

    def _begin_as_a_guest(self, step: int, lines: earlier.Lines) -> None:
        """trainer.val_only may fill a gap in a training run's records, but it changes none."""
        trainer, own = self.config.trainer, self.path / f"global_step_{step}"
        is_named = trainer.resume_mode == "resume_path" and trainer.resume_from_path
        judged = own if step else self.config.model.path
        judged = Path(str(trainer.resume_from_path)).expanduser() if is_named else judged
        model, is_latest = self.path / "hf", step >= max(lines, default=0) and step > 0
        if model.exists() and not is_latest and Path(judged).resolve() != model.resolve():
            notice(
                f"warning: trainer.val_only judges {judged}, and not the trained model in {model}. "
                f"For that one, set model.path={model} and trainer.resume_mode=disable."
            )
        self.lines = lines
        if _is_validated(lines.get(step, {})) or Path(judged).resolve() != own.resolve():
            self.path, self.lines = _new_folder_in(self.path / "evaluations"), {}
            files.write_lines(self.path / "config.yaml", [to_yaml(self.config)])
            notice(f"The run's own records stay as they are. These go to {self.path}.")
        self._rewrite_metrics()

    def has_validation(self, step: int) -> bool:
        return distributed.on_first_rank(lambda: _is_validated(self.lines.get(step, {})))

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """One line a step: a second call for a step adds to its line."""
        if not self.is_writer:
            return
        is_latest = all(step > each for each in self.lines)
        finite = {key: x if math.isfinite(x) else None for key, x in metrics.items()}  # for JSON
        self.lines[step] = self.lines.get(step, {"step": step}) | finite
        if not is_latest:
            return self._rewrite_metrics()
        path = self.path / "metrics.jsonl"
        with files.writing(path), path.open("a") as file:
            file.writelines(_json_lines([self.lines[step]]))

    def _rewrite_metrics(self) -> None:
        lines = _json_lines(self.lines[step] for step in sorted(self.lines))
        files.write_lines(self.path / "metrics.jsonl", lines)

    @timed("dump_rollout_generations")
    def write_rollouts(
        self, step: int, batch: Batch, reader: Reader | None = None
    ) -> None:
        if not self.is_writer:
            return
        tokenizer = self.policy.tokenizer
        records = (
            summaries.rollout(batch, row, tokenizer, step, reader) for row in range(len(batch))
        )
        self._dump(self.config.trainer.rollout_data_dir, step, records)
        rows = summaries.evenly_spaced(EXAMPLES, len(batch))
        examples = [summaries.sample(batch, row, tokenizer, step, reader) for row in rows]
        self._keep("train-first" if step == 1 else "train-latest", step=step, examples=examples)

    def write_validation(self, step: int, records: list[validation.Record]) -> None:
        if not self.is_writer:
            return
        folder = self.config.trainer.validation_data_dir
        is_taken = folder and (Path(folder).expanduser() / f"{step}.jsonl").exists()
        is_guest = is_taken and self.config.trainer.val_only
        self._dump(str(self.path) if is_guest else folder, step, records)
        scores = {
            source: {each[0]["problem"]: validation.mean_score(each) for each in problems}
            for source, problems in validation.by_source(records).items()
        }
        examples = [records[row] for row in summaries.evenly_spaced(EXAMPLES, len(records))]
        self._keep(f"val-{step}", step=step, examples=examples, scores=scores)

    def _dump(self, folder: str | None, step: int, records: Iterable[dict[str, Any]]) -> None:
        if folder:
            files.write_lines(Path(folder).expanduser() / f"{step}.jsonl", _json_lines(records))

    def _keep(self, name: str, **content: Any) -> None:
        """For the report."""
        if any("media" in each for each in content["examples"]):
            from picoverl.extensions.media.decoders import thumbnails

            content["examples"] = [
                x | {"pictures": thumbnails(x.get("media", {}))} for x in content["examples"]
            ]
        files.write_lines(self.path / "samples" / f"{name}.json", [json.dumps(content)])

    def save_checkpoint(
        self, progress: dict[str, Any], state: dict[str, Tensor], stateful: Snapshot | None = None
    ) -> None:
        self._require_shared()
        self.checkpoints.save(progress, state, stateful, self.last_save)
        self.saved_step = progress["step"]

    def begin_last_save(self, step: int, is_whole: bool) -> Path:
        """Where the next checkpoint goes, at once. `step` is the last whole one."""
        self.checkpoints.in_background = False
        try:
            self.checkpoints.wait()
        except ConfigError as error:
            notice(f"warning: {error}")
            self.saved_step = 0
        self.last_save = self.path / f"global_step_{step}"
        if not is_whole:
            stem = f"{self.path / checkpoints.UNFINISHED}{step + 1}"
            paths = (Path(stem + f"-{n}" * (n > 1)) for n in itertools.count(1))
            self.last_save = distributed.on_first_rank(
                lambda: next(path for path in paths if not path.exists())
            )
            self.saved_step = -1
        return self.last_save

    def _write_extras(self, checkpoint: Path) -> None:
        (checkpoint / "config.yaml").write_text(to_yaml(self.config), encoding="utf-8")
        self.policy.save(checkpoint / "model")  # so that an export needs nothing else

    def export(
        self,
        weights: Weights,
        dtype: torch.dtype,
        adapter: dict[str, Tensor],
        name: str = "hf",
        more_files: dict[str, str] | None = None,
    ) -> None:
        """Write a model's folder. Every rank helps to gather the weights, even if that fails."""

        def write() -> None:
            try:
                model = self.path / name
                old_one = earlier.place_for_model(model) if name == "hf" else None
                with files.new_folder(model, old_one) as folder:
                    self.policy.save(folder, weights, dtype, adapter)
                    for file, text in (more_files or {}).items():
                        (folder / file).write_text(text)
            finally:
                deque(weights, maxlen=0)

        if not self.is_writer:
            deque(weights, maxlen=0)
        distributed.on_first_rank(write)


def _json_lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (json.dumps(record) + "\n" for record in records)



C = TypeVar("C", bound=Config)


def settings_for(model: Path) -> dict[str, Any]:
    """An export holds the adapter, the changed config and the tokenizer with its template."""
    cleared = ("lora_adapter_path", "tokenizer_path", "custom_chat_template")
    changes: dict[str, Any] = {"path": str(model), "lora_rank": 0, "override_config": {}}
    changes |= dict.fromkeys(cleared)
    return {f"model.{name}": value for name, value in changes.items()}


def use_exported_model_for_val_only(command: Command[C]) -> Command[C]:
    """trainer.val_only falls back on hf/, in a folder whose run began from the same model."""
    trainer = command.config.trainer
    if not (trainer.val_only and trainer.resume_mode == "auto" and trainer.default_local_dir):
        return command
    folder = Path(trainer.default_local_dir).expanduser()
    is_finished = (folder / "hf").is_dir() and (folder / "config.yaml").is_file()
    if not is_finished or checkpoints.in_folder(folder):
        return command
    began_from = plain(YamlFile(folder / "config.yaml").tree).get("model", {}).get("path")
    if not checkpoints.is_same(began_from, command.config.model.path):
        return command
    notice(f"Validating {folder / 'hf'}, since the run has no checkpoint.")
    return replace(command, config=schema.replaced(command.config, settings_for(folder / "hf")))
