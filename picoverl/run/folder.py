"""The run folder: choosing and locking it, finding the checkpoint to resume, and writing its files.

docs/checkpoints.md lists what it holds.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from picoverl import distributed, files
from picoverl.compose.values import plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, notice
from picoverl.metrics import summaries, validation
from picoverl.metrics.summaries import Record
from picoverl.metrics.timing import timed
from picoverl.run import checkpoints, earlier, provenance
from picoverl.run.checkpoints import Checkpoint
from picoverl.settings import schema
from picoverl.settings.loader import Command, to_yaml

if TYPE_CHECKING:
    from config import Config, TrainerConfig
    from data import Batch
    from picoverl.models.source import ModelSource
    from picoverl.models.weight_files import Weights
    from picoverl.prompts.responses import Reader
    from picoverl.run.stateful import Snapshot

KEY = "trainer.default_local_dir"
EXAMPLES = 6  # responses that are kept in samples/, for the report


class RunFolder:
    """All ranks make the same calls. Rank 0 writes everything but the checkpoints' shards."""

    def __init__(self, config: Config, policy: ModelSource) -> None:
        trainer = config.trainer
        name = trainer.default_local_dir
        if not name:
            name = distributed.on_first_rank(lambda: fresh_folder(trainer))
        self.config = replace(config, trainer=replace(trainer, default_local_dir=name))
        self.path = Path(name).expanduser()
        self.policy = policy
        self.is_writer = distributed.rank() == 0
        self.lines: earlier.Lines = {}  # the content of metrics.jsonl; only rank 0 has it
        self.jobs: list[provenance.Job] = []  # the content of code.jsonl; likewise
        self.saved_step = 0  # the step of the newest checkpoint, or the step that was resumed

        distributed.on_first_rank(self._create_and_lock)
        self.is_shared = all(distributed.gather_lists([(self.path / ".lock").exists()]))
        if trainer.save_freq > 0:
            self._require_shared()
        self.checkpoints = checkpoints.Writer(
            self.path,
            checkpoints.flat_settings(self.config),
            keep=trainer.max_actor_ckpt_to_keep,
            in_background=config.actor.checkpoint.async_save,
        )

    def _create_and_lock(self) -> None:
        trainer = self.config.trainer
        folders = {
            KEY: trainer.default_local_dir,
            "trainer.rollout_data_dir": trainer.rollout_data_dir,
            "trainer.validation_data_dir": trainer.validation_data_dir,
        }
        for key, name in folders.items():
            if not name:
                continue
            try:
                Path(name).expanduser().mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(
                    f"{key}: cannot make {name}: {error.strerror}. Choose another folder."
                ) from None

        # This kind of lock is released however the process ends, and children do not inherit it.
        with files.writing(self.path):
            self.lock = (self.path / ".lock").open("w")
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(
                f"{KEY}: another run is using {self.path}. Stop it, or choose another folder."
            ) from None
        except OSError:
            notice(f"warning: {self.path} cannot be locked. Make sure that no other run uses it.")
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

    # The start of a job

    def begin(self, step: int) -> None:
        """Get the folder ready for a job that starts after `step`."""
        self.saved_step = step
        distributed.on_first_rank(lambda: self._begin(step))

    def _begin(self, step: int) -> None:
        lines = earlier.read_metrics(self.path / "metrics.jsonl")
        has_steps = any("timing_s/step" in line for line in lines.values())
        has_model = (self.path / "hf").exists() or checkpoints.in_folder(self.path)
        if self.config.trainer.val_only and (has_steps or has_model):
            self._begin_evaluation(step, lines)
        else:
            self._begin_new_records(step, lines)

    def _begin_new_records(self, step: int, lines: earlier.Lines) -> None:
        """Write the settings, and drop the records of the steps that will be run again."""
        trainer = self.config.trainer
        # If the checkpoint came from another folder, all the records here are another job's.
        unfinished = self.path / f"{checkpoints.UNFINISHED}{step + 1}"
        last_kept = 0
        if self.checkpoint_path(step).exists() or unfinished.exists():
            last_kept = step

        sample_folders = []
        if trainer.validation_data_dir:
            sample_folders.append(Path(trainer.validation_data_dir).expanduser())
        if trainer.rollout_data_dir and not trainer.val_only:
            sample_folders.append(Path(trainer.rollout_data_dir).expanduser())
        earlier.archive_records(self.path, last_kept, lines, sample_folders)

        if last_kept > 0:
            self.lines = {number: line for number, line in lines.items() if number <= last_kept}
            self.jobs = provenance.read(self.path)
        self._write_settings_and_code(step)
        self._rewrite_metrics()
        self._delete_examples_after(last_kept)

        if trainer.metric_for_best_model and not trainer.val_only:
            from picoverl.extensions import best_model

            best_model.archive_if_from_another_job(self, step)
        if trainer.resume_mode != "resume_path":
            for path in self.path.glob(f"{checkpoints.UNFINISHED}*"):
                notice(f"Starting at step {step + 1}, and not from {path}, which is mid-step.")

    def _delete_examples_after(self, step: int) -> None:
        for path in self.path.glob("samples/*.json"):
            kind, _, number = path.stem.partition("-")
            is_later = number.isdecimal() and int(number) > step
            if kind in ("train", "val") and (is_later or step == 0):
                path.unlink()

    def _begin_evaluation(self, step: int, lines: earlier.Lines) -> None:
        """Begin trainer.val_only in a training run's folder, whose records must not change.

        A checkpoint's first validation is added to them. Any other goes to evaluations/.
        """
        trainer = self.config.trainer
        if trainer.resume_mode == "resume_path" and trainer.resume_from_path:
            evaluated = Path(trainer.resume_from_path).expanduser()
        elif step > 0:
            evaluated = self.checkpoint_path(step)
        else:
            evaluated = Path(self.config.model.path)

        model = self.path / "hf"
        is_last_step = step > 0 and step >= max(lines, default=0)
        if model.exists() and not is_last_step and evaluated.resolve() != model.resolve():
            notice(
                f"warning: trainer.val_only evaluates {evaluated}, and not the trained model in "
                f"{model}. For that one, set model.path={model} and trainer.resume_mode=disable."
            )

        is_this_runs_checkpoint = evaluated.resolve() == self.checkpoint_path(step).resolve()
        if is_this_runs_checkpoint and not _has_validation(lines.get(step, {})):
            self.lines = lines
        else:
            self.path = _new_folder_in(self.path / "evaluations")
            self._write_settings_and_code(step)
            notice(f"The training run's records stay as they are. These go to {self.path}.")
        self._rewrite_metrics()

    def _write_settings_and_code(self, step: int) -> None:
        files.write_lines(self.path / "config.yaml", [to_yaml(self.config)])
        self.jobs = provenance.with_this_job(self.jobs, step)
        files.write_lines(self.path / provenance.FILE, _json_lines(self.jobs))

    # Metrics and samples

    def has_validation(self, step: int) -> bool:
        return distributed.on_first_rank(lambda: _has_validation(self.lines.get(step, {})))

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Add to the step's line of metrics.jsonl. A value that is not finite becomes null."""
        if not self.is_writer:
            return
        is_new_last_line = step > max(self.lines, default=-1)
        line = self.lines.setdefault(step, {"step": step})
        for name, value in metrics.items():
            line[name] = value if math.isfinite(value) else None
        if is_new_last_line:
            path = self.path / "metrics.jsonl"
            with files.writing(path), path.open("a") as file:
                file.writelines(_json_lines([line]))
        else:
            self._rewrite_metrics()

    def _rewrite_metrics(self) -> None:
        in_order = [self.lines[step] for step in sorted(self.lines)]
        files.write_lines(self.path / "metrics.jsonl", _json_lines(in_order))

    @timed("dump_rollout_generations")
    def write_rollouts(self, step: int, batch: Batch, reader: Reader) -> None:
        """Write a few examples for the report, and every sample to any rollout_data_dir."""
        if not self.is_writer:
            return
        folder = self.config.trainer.rollout_data_dir
        if folder:
            records = (summaries.rollout(batch, row, reader, step) for row in range(len(batch)))
            files.write_lines(Path(folder).expanduser() / f"{step}.jsonl", _json_lines(records))
        rows = summaries.evenly_spaced(EXAMPLES, len(batch))
        examples = [summaries.sample(batch, row, reader, step) for row in rows]
        self._write_for_report("train-first" if step == 1 else "train-latest", step, examples)

    def write_validation(self, step: int, records: list[Record]) -> None:
        """Write examples and scores for the report, and every sample to any validation_data_dir."""
        if not self.is_writer:
            return
        trainer = self.config.trainer
        if trainer.validation_data_dir:
            path = Path(trainer.validation_data_dir).expanduser() / f"{step}.jsonl"
            if trainer.val_only and path.exists():  # that file is the training run's
                path = self.path / path.name
            files.write_lines(path, _json_lines(records))

        scores: dict[str, dict[str, float]] = {}
        for source, problems in validation.by_source(records).items():
            scores[source] = {}
            for samples in problems:
                scores[source][samples[0]["problem"]] = validation.mean_score(samples)
        examples = [records[row] for row in summaries.evenly_spaced(EXAMPLES, len(records))]
        self._write_for_report(f"val-{step}", step, examples, scores=scores)

    def _write_for_report(self, name: str, step: int, examples: list[Record], **more: Any) -> None:
        shown = []
        for example in examples:
            if "media" in example:
                from picoverl.extensions.media.decoders import thumbnails

                example = example | {"pictures": thumbnails(example["media"])}
            shown.append(example)
        content = {"step": step, "examples": shown, **more}
        files.write_lines(self.path / "samples" / f"{name}.json", [json.dumps(content)])

    # Checkpoints and models

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"global_step_{step}"

    def save_checkpoint(
        self, path: Path, progress: dict[str, Any], state: dict[str, Tensor], snapshot: Snapshot
    ) -> None:
        def write_extras(draft: Path) -> None:
            (draft / "config.yaml").write_text(to_yaml(self.config), encoding="utf-8")
            (draft / provenance.FILE).write_text("".join(_json_lines(self.jobs)))
            self.policy.save(draft / "model")  # its config and tokenizer, for `picoverl export`
            snapshot.write(draft)

        self._require_shared()
        self.checkpoints.save(path, progress, state, write_extras)
        self.saved_step = progress["step"]

    def export(
        self,
        name: str,
        weights: Weights,
        dtype: torch.dtype,
        adapter: dict[str, Tensor],
        extra_files: dict[str, str],
    ) -> None:
        """Write a Hugging Face model to the subfolder `name`, with some extra text files."""

        def finish_gathering() -> None:
            """Run the remaining all-gathers, which need every rank even if the write has failed."""
            for _ in weights:
                pass

        def write() -> None:
            try:
                model = self.path / name
                keep_old_as = earlier.destination_of_old_model(model) if name == "hf" else None
                with files.new_folder(model, keep_old_as) as draft:
                    self.policy.save(draft, weights, dtype, adapter)
                    for file_name, text in extra_files.items():
                        (draft / file_name).write_text(text)
            finally:
                finish_gathering()

        if not self.is_writer:
            finish_gathering()
        distributed.on_first_rank(write)


def _has_validation(line: dict[str, Any]) -> bool:
    return any(key.startswith(("val-core/", "val/loss")) for key in line)


def _json_lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    for record in records:
        yield json.dumps(record) + "\n"


# Choosing a folder, and a checkpoint in it


def fresh_folder(trainer: TrainerConfig) -> str:
    """Make a new folder under checkpoints/. After a restart by torchrun, return the same one."""
    parent = Path("checkpoints", trainer.project_name, trainer.experiment_name)
    if _is_restart():
        for folder in sorted(parent.glob("*"), reverse=True):
            saved = checkpoints.in_folder(folder)
            if saved and _is_from_before_restart(saved[-1]):
                return str(folder)
    return str(_new_folder_in(parent))


def _new_folder_in(parent: Path) -> Path:
    with files.writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        folder.chmod(parent.stat().st_mode)  # mkdtemp makes it private
    return parent / folder.name


def _is_restart() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def _is_from_before_restart(path: Path) -> bool:
    """Return whether this torchrun's ranks saved a checkpoint, and have been restarted since."""
    return _is_restart() and Checkpoint.open(path, verify=False).launch == checkpoints.launch_id()


def find_checkpoint(
    config: Config, fixed_keys: Collection[str], has_critic: bool, steps: int
) -> Checkpoint | None:
    """Return the checkpoint to resume, if any. Raise if it differs in any of the `fixed_keys`."""
    checkpoint = _choose_checkpoint(config.trainer)
    if checkpoint is None:
        return None
    refused = [change for key, change in checkpoint.changes(config).items() if key in fixed_keys]
    if refused:
        raise ConfigError(
            f"The checkpoint {checkpoint.path} belongs to another run: {'; '.join(refused)}. "
            f"Change that back, or start afresh in another {KEY}."
        )
    if config.trainer.val_only:
        return checkpoint
    if ("critic" in checkpoint.roles) != has_critic:
        raise ConfigError(
            f"Only one of this run and {checkpoint.path} has a critic. "
            "Change critic.enable or algorithm.adv_estimator back."
        )
    if checkpoint.progress["step"] > steps:
        raise ConfigError(
            f"{checkpoint.path} is beyond this run's {steps} steps. "
            f"Raise trainer.total_training_steps, or choose another {KEY}."
        )
    return checkpoint


def _choose_checkpoint(trainer: TrainerConfig) -> Checkpoint | None:
    """Follow trainer.resume_mode, unless that would mix two runs' checkpoints in one folder."""
    saved = []
    if trainer.default_local_dir:
        saved = checkpoints.in_folder(Path(trainer.default_local_dir).expanduser())
    if saved and (trainer.resume_mode == "auto" or _is_from_before_restart(saved[-1])):
        return Checkpoint.open(saved[-1])

    chosen = None
    if trainer.resume_mode == "resume_path" and trainer.resume_from_path:
        chosen = Checkpoint.open(Path(trainer.resume_from_path).expanduser())
    if saved and not trainer.val_only and not _continues(chosen, saved[-1]):
        raise ConfigError(
            f"{trainer.default_local_dir} holds checkpoints up to {saved[-1].name}, which "
            f"trainer.resume_mode={trainer.resume_mode} would mix with new ones. "
            f"Choose another {KEY}, or use auto."
        )
    return chosen


def _continues(chosen: Checkpoint | None, newest: Path) -> bool:
    """Return whether `chosen` is a folder's `newest` checkpoint, or an unfinished step after it."""
    if chosen is None:
        return False
    if chosen.path.samefile(newest):
        return True
    is_in_same_folder = chosen.path.parent.samefile(newest.parent)
    return is_in_same_folder and chosen.progress["step"] >= checkpoints.step_of(newest)


# Evaluating a finished run that has no checkpoint


def use_exported_model_for_val_only(command: Command) -> Command:
    """Point trainer.val_only at the folder's hf/, if that was trained from the same model.path."""
    trainer = command.config.trainer
    if not trainer.val_only or trainer.resume_mode != "auto" or not trainer.default_local_dir:
        return command
    folder = Path(trainer.default_local_dir).expanduser()
    is_finished = (folder / "hf").is_dir() and (folder / "config.yaml").is_file()
    if not is_finished or checkpoints.in_folder(folder):
        return command
    stored_settings = plain(YamlFile(folder / "config.yaml").tree)
    trained_from = stored_settings.get("model", {}).get("path")
    if not checkpoints.is_same(trained_from, command.config.model.path):
        return command
    notice(f"Validating {folder / 'hf'}, since the run has no checkpoint.")
    return replace(command, config=schema.replaced(command.config, settings_for(folder / "hf")))


def settings_for(model: Path) -> dict[str, Any]:
    """Return the settings that load an exported model, which has all of these changes built in."""
    return {
        "model.path": str(model),
        "model.lora_rank": 0,
        "model.lora_adapter_path": None,
        "model.override_config": {},
        "model.tokenizer_path": None,
        "model.custom_chat_template": None,
    }
