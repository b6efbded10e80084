"""Checkpoints: sharded safetensors through torch.distributed.checkpoint, with no pickle in them.

docs/checkpoints.md has the format. A checkpoint is written under another name, renamed once every
rank has finished, and only then are older ones deleted.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picoverl import distributed, files
from picoverl.errors import ConfigError, first_line
from picoverl.models import weight_files
from picoverl.run.stateful import Snapshot

FORMAT_VERSION = 1
FILES_PER_RANK = 32
SMALLEST_FILE_BYTES = 2**22
MANIFEST = "checkpoint.json"
UNFINISHED = "unfinished_step_"  # in the name of one that was saved in the midst of an update


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: dict[str, Any]
    settings: dict[str, Any]  # by dotted key
    roles: list[str]  # "actor", and perhaps "critic"
    launch: str  # see `launch_id`

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """Check that the folder is whole, without loading it. To `verify` is to read every byte."""

        def damaged(problem: str) -> ConfigError:
            return ConfigError(
                f"The checkpoint {path} is damaged: {problem}. Restore it, or move it away "
                "to resume from an earlier one."
            )

        if not (path / MANIFEST).is_file() or path.name.startswith(files.PARTIAL):
            raise ConfigError(
                f"{path} is no finished picoverl checkpoint, a global_step_N folder with a "
                f"{MANIFEST}. Name another, or move it out of the run folder."
            )
        try:
            manifest = json.loads((path / MANIFEST).read_text())
            if manifest["format_version"] > FORMAT_VERSION:
                raise ConfigError(
                    f"The checkpoint {path} has format version {manifest['format_version']}, and "
                    f"this picoverl reads up to {FORMAT_VERSION}. Upgrade picoverl."
                )
            for name, size in manifest["files"].items():
                if not (path / name).is_file():
                    raise damaged(f"{name} is missing")
                if (path / name).stat().st_size != size:
                    raise damaged(f"{name} has {(path / name).stat().st_size} of its {size} bytes")
                if name.endswith(".safetensors"):
                    safe_open(path / name, "pt")
            if verify and (sums := manifest.get("sha256")):  # the first release wrote none
                found = _checksums(path, manifest["files"]) | _checksum_of_progress(manifest)
                if wrong := [name for name in {*sums, *found} if found.get(name) != sums.get(name)]:
                    raise damaged(f"the checksum of {min(wrong)} is not the one that was saved")
            return cls(path, *(manifest[k] for k in ("progress", "settings", "roles", "launch")))
        except (ValueError, KeyError, TypeError, AttributeError, OSError, SafetensorError) as error:
            raise damaged(f"it cannot be read ({first_line(error)})") from None

    def reader(self) -> dcp.HuggingFaceStorageReader:
        return dcp.HuggingFaceStorageReader(str(self.path / "state"))

    def tensors(self, prefix: str) -> Iterator[tuple[str, Tensor]]:
        """Those under `prefix`, whole, on one process and a block at a time."""
        entries: dict[str, Any] = self.reader().read_metadata().state_dict_metadata
        keys = sorted(key for key in entries if key.startswith(prefix))
        for _, block in itertools.groupby(keys, key=weight_files.block_of):
            state = {
                k: torch.empty(entries[k].size, dtype=entries[k].properties.dtype) for k in block
            }
            self.load(state)
            yield from ((key.removeprefix(prefix), tensor) for key, tensor in state.items())

    def load(self, state: dict[str, Tensor]) -> None:
        """Fill these tensors in place, however they are sharded now."""
        try:
            with warnings.catch_warnings(action="ignore"):  # that there is only one process
                dcp.load(state, storage_reader=self.reader(), no_dist=not dist.is_initialized())
        except dcp.CheckpointException as error:
            raise ConfigError(
                f"The checkpoint {self.path} does not fit the model at model.path or "
                f"critic.model.path, or its optimizer: {_cause(error)}"
            ) from None

    def changes(self, settings: dict[str, Any]) -> dict[str, str]:
        """How the settings have changed since, in words."""
        return {
            key: f"{key} was {self.settings[key]!r} and is now {value!r}"
            for key, value in settings.items()
            if not is_same(self.settings.get(key, value), value)
        }

    def refuse_changes(self, settings: dict[str, Any], fixed: Collection[str]) -> None:
        if refused := [words for key, words in self.changes(settings).items() if key in fixed]:
            raise ConfigError(
                f"The checkpoint {self.path} is of another run: {'; '.join(refused)}. "
                "Change that back, or start afresh in another trainer.default_local_dir."
            )


def _file_numbers(state: dict[str, Tensor]) -> dict[str, int]:
    """torch builds each file in memory, twice over, so a rank writes many small ones."""
    sizes = {name: each.numel() * each.element_size() for name, each in state.items()}
    limit = max(sum(sizes.values()) // FILES_PER_RANK, SMALLEST_FILE_BYTES)
    numbers, number, held = {}, 1, 0
    for name, size in sizes.items():
        if held and held + size > limit:
            number, held = number + 1, 0
        numbers[name], held = number, held + size
    return numbers


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))


def _checksum_of_progress(manifest: dict[str, Any]) -> dict[str, str]:
    return {"progress": hashlib.sha256(json.dumps(manifest["progress"]).encode()).hexdigest()}


def is_same(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_same, old, new))
    if old != new and isinstance(old, str) and isinstance(new, str):  # two names for one path
        try:
            return Path(old).expanduser().samefile(Path(new).expanduser())
        except (OSError, RuntimeError, ValueError):
            return False
    return bool(old == new)


def _cause(error: dcp.CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return first_line(failure)


def launch_id() -> str:
    """The same in every attempt of one torchrun launch, whose process is the ranks' parent."""
    return f"{os.environ.get('TORCHELASTIC_RUN_ID')}:{os.getppid()}"


def in_folder(folder: Path) -> list[Path]:
    """Oldest first."""
    steps = {
        int(match[1]): path
        for path in folder.glob("global_step_*")
        if (match := re.fullmatch(r"global_step_(\d+)", path.name))
    }
    return [steps[step] for step in sorted(steps)]


class Writer:
    """Saves checkpoints into one folder, one at a time, in the background if asked."""

    def __init__(
        self,
        folder: Path,
        settings: dict[str, Any],
        write_extras: Callable[[Path], None],
        keep: int | None,
        in_background: bool,
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.write_extras = write_extras
        self.keep = keep
        self.in_background = in_background
        # A group of its own, as its collectives run beside those of training.
        self.group = distributed.new_host_group() if in_background else None
        self.pending: tuple[Path, Future[None]] | None = None

    def save(
        self,
        progress: dict[str, Any],
        state: dict[str, Tensor],
        stateful: Snapshot | None = None,
        path: Path | None = None,
    ) -> None:
        self.wait()
        path = path or self.folder / f"global_step_{progress['step']}"
        roles = sorted({key.partition("/")[0] for key in state})
        manifest = {"format_version": FORMAT_VERSION, "progress": progress, "roles": roles}
        # Never in the background: they build a model, under hooks that all threads would share.
        self._settle(path, lambda: self._begin(path, stateful))
        group = self.group if self.in_background else distributed.current_group()
        options: dict[str, Any] = {"process_group": group}
        options["storage_writer"] = writer = dcp.HuggingFaceStorageWriter(
            str(files.partial(path) / "state"), _file_numbers(state), save_distributed=True
        )
        writer.per_thread_copy_ahead = 0  # or a GPU's tensors would get a pinned copy as well

        def finish(write: Callable[[], Any]) -> None:
            write()  # it returns only when every rank has written
            self._publish(path, manifest, group)

        if not self.in_background:
            return self._settle(path, lambda: finish(lambda: dcp.save(state, **options)))
        # async_save returns once it has copied the state, so training can change the original.
        writing: Any = dcp.async_save(state, **options)
        distributed.total(torch.zeros(1))  # nobody may wait for a save that a rank never began
        executor = ThreadPoolExecutor(1)
        self.pending = (path, executor.submit(finish, writing.result))
        executor.shutdown(wait=False)

    def wait(self) -> None:
        if self.pending:
            (path, future), self.pending = self.pending, None
            self._settle(path, future.result)

    def _settle(self, path: Path, finish: Callable[[], None]) -> None:
        """All ranks learn of a failure on any, and what was written of it is removed."""
        failures = []
        try:
            finish()
        except dcp.CheckpointException as error:
            failures.append(_cause(error))
        except (OSError, SafetensorError) as error:
            failures.append(first_line(error))
        if failures := distributed.gather_lists(failures):
            shutil.rmtree(files.partial(path), ignore_errors=True)
            raise ConfigError(
                f"Cannot write the checkpoint {path}: {failures[0]}. Earlier checkpoints are "
                "intact: free some space, and run the same command again."
            )

    def _begin(self, path: Path, stateful: Snapshot | None) -> None:
        if distributed.rank() == 0:
            shutil.rmtree(files.partial(path), ignore_errors=True)  # of a save that was cut short
            files.partial(path).mkdir()
            self.write_extras(files.partial(path))
            if stateful:
                stateful.write(files.partial(path))

    def _publish(
        self, path: Path, manifest: dict[str, Any], group: dist.ProcessGroup | None
    ) -> None:
        """All ranks help with the checksums, and rank 0 does the rest."""
        draft = files.partial(path)

        def on_all_ranks(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
            try:
                own: Any = work()
            except OSError as error:
                own = error
            parts = distributed.gather_lists([own], group)
            for failure in (part for part in parts if isinstance(part, OSError)):
                raise failure
            return dict(sorted(pair for part in parts for pair in part.items()))

        def file_sizes() -> dict[str, int]:
            found = filter(Path.is_file, draft.rglob("*")) if distributed.rank() == 0 else ()
            return {str(file.relative_to(draft)): file.stat().st_size for file in found}

        sizes = on_all_ranks(file_sizes)
        share = list(sizes)[distributed.rank() :: distributed.size()]
        sums = on_all_ranks(lambda: _checksums(draft, share)) | _checksum_of_progress(manifest)
        if distributed.rank() > 0:
            return
        manifest = manifest | {"files": sizes, "sha256": sums, "settings": self.settings}
        manifest["launch"] = launch_id()
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        files.publish(path)
        ours = [each for each in in_folder(self.folder) if (each / MANIFEST).is_file()]
        for old in ours[: -self.keep] if self.keep else []:
            files.delete(old)
