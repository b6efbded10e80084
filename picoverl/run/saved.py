"""Say which weights and settings a path stands for. Every command that reads a run asks here."""

import functools
import json
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from picoverl import files
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, first_line
from picoverl.run import checkpoints, earlier
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.identity import Identity
from picoverl.settings import secrets


@dataclass(frozen=True)
class Status:
    """The content of a run folder's run.json."""

    is_finished: bool = False  # whether the last job took all its steps and wrote hf/
    exported_step: int | None = None  # the step of hf/
    fingerprints: dict[str, str] = field(default_factory=dict)  # as in `Identity`
    digests: dict[str, str] = field(default_factory=dict)  # likewise
    code: dict[str, str] = field(default_factory=dict)  # see `user_code_fingerprints`
    branched_from: dict[str, str] | None = None  # see `resume.branching_point`

    @classmethod
    def read(cls, run: Path) -> "Status":
        path = run / earlier.STATUS_FILE
        if not path.is_file():
            return _inferred_status(run)
        try:
            return cls(**json.loads(path.read_text()))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} is damaged ({first_line(error)}). Delete it.") from None

    def write(self, run: Path) -> None:
        files.write_lines(run / earlier.STATUS_FILE, [json.dumps(asdict(self), indent=1)])


@dataclass(frozen=True)
class Saved:
    """What a path stands for. `checkpoint` and `model` hold the same weights, if both are there."""

    run: Path | None = None  # the run folder that the path is, or lies in
    config_folder: Path | None = None  # holds the config.yaml that goes with the weights
    checkpoint: Path | None = None
    model: Path | None = None  # a Hugging Face folder
    step: int | None = None  # of the weights, where that is known
    status: Status = field(default_factory=Status)  # the run's

    def settings(self) -> dict[str, Any]:
        """Return the tree of config.yaml without its secrets, or an empty one if there is none."""
        if self.config_folder is None:
            return {}
        return _settings_in(self.config_folder)

    def identity(self, keys: Iterable[str]) -> Identity:
        """Return the run's identity, with those of these settings that config.yaml has."""
        tree, settings = self.settings(), {}
        for key in keys:
            with suppress(KeyError, TypeError):
                settings[key] = functools.reduce(operator.getitem, key.split("."), tree)
        status = self.status
        is_old = not status.fingerprints or self.has_old_checkpoint
        return Identity(settings, status.fingerprints, status.digests, has_former_defaults=is_old)

    @property
    def has_old_checkpoint(self) -> bool:
        """Return whether these weights go back to a checkpoint of version 0.1.0."""
        paths = checkpoints.in_folder(self.run) if self.run else []
        return any(map(checkpoints.is_of_first_version, filter(None, [self.checkpoint, *paths])))


def identify(path: Path) -> Saved:
    """Return what a checkpoint, a model or a run folder stands for.

    A run stands for its latest weights. A checkpoint, hf/ and best/ bring their run's settings.
    Any other path gives a `Saved` that is empty, but for `model` if the path is a model.
    """
    path = path.expanduser()
    parent = path.resolve().parent  # also for "." and for a link
    if (path / checkpoints.MANIFEST).is_file():
        return _checkpoint(path, parent)
    if (path / "config.json").is_file():
        return _model(path, parent)
    if _is_run(path):
        return _latest_weights(path)
    return Saved()


def runs_of(sweep: Path) -> list[Path]:
    """Return the numbered subfolders that hold a sweep's runs, in order."""
    runs = [path for path in sweep.glob("*") if path.name.isdecimal() and _is_run(path)]
    return sorted(runs, key=lambda path: int(path.name))


def _is_run(folder: Path) -> bool:
    if checkpoints.in_folder(folder):
        return True
    has_results = (folder / "metrics.jsonl").is_file() or (folder / "hf").is_dir()
    return has_results and (folder / "config.yaml").is_file()


def _checkpoint(path: Path, parent: Path) -> Saved:
    checkpoint = Checkpoint.open(path, verify=False)
    run, status = None, Status()
    if _is_run(parent):
        run, status = parent, Status.read(parent)
    status = replace(status, fingerprints=checkpoint.fingerprints, digests=checkpoint.digests)
    return Saved(run, path, checkpoint=path, step=checkpoint.progress["step"], status=status)


def _model(path: Path, parent: Path) -> Saved:
    name = path.resolve().name
    if name not in ("hf", "best") or not _is_run(parent):
        return Saved(model=path)
    run = earlier.records_of(parent / name)
    status = Status.read(run)
    step = status.exported_step
    if name == "best":
        step = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            step = json.loads((path / "best.json").read_text())["step"]
    return Saved(run, run, model=path, step=step, status=status)


def _latest_weights(run: Path) -> Saved:
    status = Status.read(run)
    saved = checkpoints.in_folder(run)
    checkpoint, step = None, None
    if saved:
        checkpoint, step = saved[-1], checkpoints.step_of(saved[-1])

    model = None
    has_own_model = (run / "hf").is_dir() and earlier.records_of(run / "hf") == run
    exported = status.exported_step
    if has_own_model and (step is None or (exported is not None and exported >= step)):
        if exported != step:
            checkpoint = None
        model, step = run / "hf", exported

    config_folder = run
    if checkpoint and not (run / earlier.STATUS_FILE).is_file():
        config_folder = checkpoint  # version 0.1.0 could rewrite config.yaml and train nothing
    return Saved(run, config_folder, checkpoint, model, step, status)


def _settings_in(folder: Path) -> dict[str, Any]:
    if not (folder / "config.yaml").is_file():
        return {}
    tree: dict[str, Any] = secrets.withhold(YamlFile(folder / "config.yaml").tree)
    return tree


def _inferred_status(run: Path) -> Status:
    """Work out the status of a folder without run.json, as version 0.1.0 wrote them."""
    model, metrics = run / "hf" / "config.json", run / "metrics.jsonl"
    if not model.is_file() or not metrics.is_file() or earlier.records_of(run / "hf") != run:
        return Status()
    last_step = max(earlier.read_metrics(metrics), default=0)
    planned_steps = _settings_in(run).get("trainer", {}).get("total_training_steps")
    if isinstance(planned_steps, int):
        is_finished = last_step == planned_steps
    else:  # a job writes its settings first and its model last
        is_finished = model.stat().st_mtime >= (run / "config.yaml").stat().st_mtime
    if not is_finished:
        return Status()
    return Status(is_finished=True, exported_step=last_step)
