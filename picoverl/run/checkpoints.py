"""Read and write checkpoints: sharded safetensors, through torch.distributed.checkpoint.

A checkpoint is written under a temporary name, and renamed once every rank has finished. Only then
are older ones deleted. It holds no pickle. docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picoverl import distributed, files
from picoverl.errors import ConfigError, first_line
from picoverl.models import weight_files
from picoverl.run.identity import Identity, is_same
from picoverl.settings import secrets

if TYPE_CHECKING:
    from config import TrainerConfig

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
UNFINISHED = "unfinished_step_"  # names a checkpoint from the middle of a step's updates
FILES_PER_RANK = 64
SMALLEST_FILE_BYTES = 2**22


# Reading


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: dict[str, Any]  # the fields of train_ppo.Progress
    settings: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]  # of the models and the data, by the keys that name them
    digests: dict[str, str]  # of the values that `settings` withholds
    roles: list[str]  # "actor", and perhaps "critic"
    launch: str  # see `launch_id`
    checksum: str  # of the manifest, and so of everything

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> Checkpoint:
        """Read the manifest and check the files' sizes. With `verify`, check their checksums."""
        if not (path / MANIFEST).is_file() or path.name.startswith(files.PARTIAL):
            raise ConfigError(
                f"{path} is not a finished picoverl checkpoint, which is a global_step_N folder "
                f"with a {MANIFEST}. Name another, or move it out of the run folder."
            )
        try:
            manifest = json.loads((path / MANIFEST).read_text())
            if manifest["format_version"] > FORMAT_VERSION:
                raise ConfigError(
                    f"The checkpoint {path} has format version {manifest['format_version']}, and "
                    f"this picoverl reads up to {FORMAT_VERSION}. Upgrade picoverl."
                )
            _check_sizes(path, manifest)
            if verify and manifest.get("sha256"):  # the first release wrote no checksums
                _check_checksums(path, manifest)
            return cls(
                path=path,
                progress=manifest["progress"],
                settings=secrets.withhold(manifest["settings"]),  # version 0.1.0 wrote them out
                fingerprints=manifest.get("fingerprints", {}),
                digests=manifest.get("digests", {}),
                roles=manifest["roles"],
                launch=manifest["launch"],
                checksum=_checksum_of_json(manifest),
            )
        except (ValueError, KeyError, TypeError, AttributeError, OSError, SafetensorError) as error:
            raise _damaged(path, f"it cannot be read ({first_line(error)})") from None

    def reader(self) -> dcp.HuggingFaceStorageReader:
        return dcp.HuggingFaceStorageReader(str(self.path / "state"))

    def load(self, state: dict[str, Tensor]) -> None:
        """Fill these tensors in place. Their sharding may differ from the checkpoint's."""
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns if there is one process
                dcp.load(state, storage_reader=self.reader(), no_dist=not dist.is_initialized())
        except dcp.CheckpointException as error:
            raise ConfigError(
                f"The checkpoint {self.path} does not fit the model at model.path or "
                f"critic.model.path, or its optimizer: {_cause(error)}"
            ) from None

    def tensors(self, prefix: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the full tensors under `prefix`, loading one block at a time in one process."""
        entries: dict[str, Any] = self.reader().read_metadata().state_dict_metadata
        keys = sorted(key for key in entries if key.startswith(prefix))
        for _, block_keys in itertools.groupby(keys, key=weight_files.block_of):
            state = {}
            for key in block_keys:
                state[key] = torch.empty(entries[key].size, dtype=entries[key].properties.dtype)
            self.load(state)
            for key, tensor in state.items():
                yield key.removeprefix(prefix), tensor

    @property
    def identity(self) -> Identity:
        return Identity(self.settings, self.fingerprints, self.digests, not self.fingerprints)

    def is_in(self, folder: Path | None) -> bool:
        return folder is not None and self.path.resolve().parent == folder.resolve()


def _damaged(path: Path, problem: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint {path} is damaged: {problem}. Restore it, or move it away to resume from "
        "an earlier one."
    )


def _check_sizes(path: Path, manifest: dict[str, Any]) -> None:
    for name, size in manifest["files"].items():
        file = path / name
        if not file.is_file():
            raise _damaged(path, f"{name} is missing")
        if file.stat().st_size != size:
            raise _damaged(path, f"{name} has {file.stat().st_size} of its {size} bytes")
        if name.endswith(".safetensors"):
            safe_open(file, "pt")  # it raises if the header is damaged


def _check_checksums(path: Path, manifest: dict[str, Any]) -> None:
    saved = manifest["sha256"]
    found = checksums(path, manifest["files"])
    found["progress"] = _checksum_of_json(manifest["progress"])
    for name in sorted({*saved, *found}):
        if found.get(name) != saved.get(name):
            raise _damaged(path, f"the checksum of {name} is not the one that was saved")


def checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Return the SHA-256 of each of these files, by name."""

    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))


def _checksum_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _cause(error: dcp.CheckpointException) -> str:
    failure, _traceback = next(iter(error.failures.values()))
    return first_line(failure)


def launch_id() -> str:
    """Return a name that is the same after each restart by one torchrun, the ranks' parent."""
    return f"{os.environ.get('TORCHELASTIC_RUN_ID')}:{os.getppid()}"


def in_folder(folder: Path) -> list[Path]:
    """Return a run folder's checkpoints, oldest first."""
    found = [path for path in folder.glob("*") if re.fullmatch(r"global_step_\d+", path.name)]
    return sorted(found, key=step_of)


def is_automatic(path: Path) -> bool:
    """Return whether picoverl saved this checkpoint without being asked to."""
    return _manifest(path).get("automatic") is True


def is_of_first_version(path: Path) -> bool:
    manifest = _manifest(path)
    return "settings" in manifest and "fingerprints" not in manifest


def _manifest(path: Path) -> dict[str, Any]:
    """Return a checkpoint's manifest unchecked, or nothing if it cannot be read."""
    try:
        return dict(json.loads((path / MANIFEST).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("global_step_"))


# Writing


class Writer:
    """Saves checkpoints into a run folder, one at a time. All ranks make the same calls."""

    def __init__(
        self, folder: Path, identity: Identity, trainer: TrainerConfig, in_background: bool
    ) -> None:
        self.folder = folder
        self.identity = identity
        self.trainer = trainer
        self.in_background = in_background
        # A background save needs its own process group, as its collectives overlap training's.
        self.background_group = distributed.new_host_group() if in_background else None
        self.pending: tuple[Path, Future[None]] | None = None

    def save(
        self,
        path: Path,
        progress: dict[str, Any],
        state: dict[str, Tensor],
        write_extras: Callable[[Path], None],
    ) -> None:
        """Save `state`. Rank 0 first calls `write_extras` to add the checkpoint's other files."""
        self.wait()
        draft = files.partial(path)
        # The extras never go in the background: writing them builds a model, under torch hooks
        # that all threads would share.
        with self._failing_on_all_ranks(path):
            if distributed.rank() == 0:
                shutil.rmtree(draft, ignore_errors=True)  # left by a save that was cut short
                draft.mkdir()
                write_extras(draft)

        roles = sorted({key.partition("/")[0] for key in state})
        manifest = {"format_version": FORMAT_VERSION, "progress": progress, "roles": roles}
        writer = _ShardWriter(str(draft / "state"), _file_numbers(state), save_distributed=True)
        writer.per_thread_copy_ahead = 0  # or a GPU's tensors would get a pinned copy as well

        if self.in_background:
            self._save_in_background(path, manifest, state, writer)
            return
        group = distributed.current_group()
        with self._failing_on_all_ranks(path):
            dcp.save(state, storage_writer=writer, process_group=group)
            self._publish(path, manifest, group)

    def _save_in_background(
        self, path: Path, manifest: dict[str, Any], state: dict[str, Tensor], writer: Any
    ) -> None:
        group = self.background_group
        # async_save returns once it has copied the state, so training can change the original.
        writing: Any = dcp.async_save(state, storage_writer=writer, process_group=group)
        distributed.total(torch.zeros(1))  # a barrier: no rank may wait for a save never begun

        def finish() -> None:
            writing.result()  # it returns only when every rank has written
            self._publish(path, manifest, group)

        executor = ThreadPoolExecutor(1)
        self.pending = (path, executor.submit(finish))
        executor.shutdown(wait=False)

    def wait(self) -> None:
        """Wait for any background save, and raise if it failed."""
        if self.pending is None:
            return
        path, future = self.pending
        self.pending = None
        with self._failing_on_all_ranks(path):
            future.result()

    @contextmanager
    def _failing_on_all_ranks(self, path: Path) -> Iterator[None]:
        """If the block fails to write on any rank, remove the draft and raise on every rank."""
        local_failures = []
        try:
            yield
        except dcp.CheckpointException as error:
            local_failures.append(_cause(error))
        except (OSError, SafetensorError) as error:
            local_failures.append(first_line(error))
        failures = distributed.gather_lists(local_failures)
        if failures:
            shutil.rmtree(files.partial(path), ignore_errors=True)
            raise ConfigError(
                f"Cannot write the checkpoint {path}: {failures[0]}. Earlier checkpoints are "
                "intact: free some space or set trainer.save_freq=-1, and run the command again."
            )

    def _publish(
        self, path: Path, manifest: dict[str, Any], group: dist.ProcessGroup | None
    ) -> None:
        """Write the manifest, give the draft its final name, and delete old checkpoints."""
        draft = files.partial(path)

        def file_sizes() -> dict[str, int]:
            sizes = {}
            if distributed.rank() == 0:
                for file in filter(Path.is_file, draft.rglob("*")):
                    sizes[str(file.relative_to(draft))] = file.stat().st_size
            return sizes

        # The ranks share the work of the checksums, and rank 0 does the rest.
        sizes = _merged_over_ranks(file_sizes, group)
        local_names = list(sizes)[distributed.rank() :: distributed.size()]
        sums = _merged_over_ranks(lambda: checksums(draft, local_names), group)
        if distributed.rank() > 0:
            return
        sums["progress"] = _checksum_of_json(manifest["progress"])
        manifest = manifest | {
            "files": sizes,
            "sha256": sums,
            "settings": self.identity.settings,
            "fingerprints": self.identity.fingerprints,
            "digests": self.identity.digests,
            "automatic": self.trainer.save_freq is None,
            "launch": launch_id(),
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        files.publish(path)
        self._delete_old()

    def _delete_old(self) -> None:
        """Keep the newest automatic checkpoint, or as many of any kind as the user has allowed."""
        keep = self.trainer.max_actor_ckpt_to_keep
        # A folder without a manifest is another program's, and is never deleted.
        candidates = [path for path in in_folder(self.folder) if (path / MANIFEST).is_file()]
        if self.trainer.save_freq is None:
            keep = keep or 1
            candidates = [path for path in candidates if self._is_disposable(path)]
        if keep:
            for old in candidates[:-keep]:
                files.delete(old)

    def _is_disposable(self, path: Path) -> bool:
        return is_automatic(path) and not is_same(self.trainer.resume_from_path, str(path))


class _ShardWriter(dcp.HuggingFaceStorageWriter):
    """Writes two files at a time, which halves a save's time.

    torch's own `thread_count` will not do, as it loses the errors of its threads.
    """

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        items_by_file = defaultdict(list)
        for item in plan.items:
            items_by_file[plan.storage_data["fqn_to_index_mapping"][item.index.fqn]].append(item)
        write = super().write_data

        def write_file(items: list[Any]) -> list[Any]:
            return list(write(replace(plan, items=items), planner).wait())

        with ThreadPoolExecutor(2) as threads:
            results = list(itertools.chain(*threads.map(write_file, items_by_file.values())))
        done: Any = torch.futures.Future()
        done.set_result(results)
        return done


def _merged_over_ranks(
    work: Callable[[], dict[str, Any]], group: dist.ProcessGroup | None
) -> dict[str, Any]:
    """Return the union of all ranks' results, sorted. An `OSError` on one is raised on all."""
    local_result: dict[str, Any] | OSError
    try:
        local_result = work()
    except OSError as error:
        local_result = error
    merged: dict[str, Any] = {}
    for result in distributed.gather_lists([local_result], group):
        if isinstance(result, OSError):
            raise result
        merged |= result
    return dict(sorted(merged.items()))


def _file_numbers(state: dict[str, Tensor]) -> dict[str, int]:
    """Assign tensors to many small files, since torch holds two copies of a file as it writes."""
    sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in state.items()}
    limit = max(sum(sizes.values()) // FILES_PER_RANK, SMALLEST_FILE_BYTES)
    numbers = {}
    number, bytes_in_file = 1, 0
    for name, size in sizes.items():
        if bytes_in_file > 0 and bytes_in_file + size > limit:
            number += 1
            bytes_in_file = 0
        numbers[name] = number
        bytes_in_file += size
    return numbers
