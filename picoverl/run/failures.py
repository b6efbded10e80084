"""Save the last completed step when an error or a signal ends a run.

Each rank holds a part of the state, so all of them must save, even those that are blocked in a
collective and waiting for the rank that failed. So a thread on each rank watches for a failure, and
aborts that rank's collectives. The ranks then meet, and save, through a spare process group.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from picoverl import distributed, interrupt
from picoverl.errors import ConfigError, first_line, notice, say
from picoverl.run.checkpoints import MANIFEST, UNFINISHED
from picoverl.run.folder import RunFolder
from picoverl.run.resume import KEY

if TYPE_CHECKING:
    from train_ppo import Progress, Trainer

POLL_SECONDS = 0.5
GRACE_SECONDS = 2.0  # before the abort; if all ranks have the same error, none is needed
MEETING_TIMEOUT = timedelta(minutes=5)


class _Failure(NamedTuple):
    """How the run ended on one rank."""

    order: int  # the rank that failed first has the root cause
    rank: int
    step: int
    progress: Progress
    is_in_update: bool  # whether the next step has already changed weights
    is_aborted: bool
    cause: interrupt.Stop | ConfigError | None  # other exceptions may not be picklable


@contextmanager
def save_on_failure(trainer: Trainer) -> Iterator[None]:
    """If the block raises on any rank, save a checkpoint on all ranks, and then raise."""
    watcher = _Watcher(trainer.folder)
    try:
        yield
    except BaseException as error:
        try:
            failures = watcher.meet_other_ranks(trainer.progress, error)
        except RuntimeError:
            say("A rank is gone, and with it its part of the state, so nothing more is saved.")
            raise error from error.__cause__
        with distributed.using_group(watcher.group):
            _save(trainer, failures)

        first = failures[0]
        if isinstance(first.cause, interrupt.Stop):
            received = signal.Signals(first.cause.args[0])
            folder = trainer.folder.folder_to_resume
            notice(f"Stopped by {received.name} after step {first.step}; see {folder}.")
            raise SystemExit(128 + received) from None
        if distributed.is_aborted() and first.rank != distributed.rank():
            # This rank's own error only says that a collective was aborted.
            raise first.cause or distributed.OtherRankFailed(first.rank) from None
        raise
    finally:
        watcher.stop()


def _save(trainer: Trainer, failures: list[_Failure]) -> None:
    """Save the last step that every rank completed, and tell the user how to resume."""
    folder = trainer.folder
    trainer.progress = min(failures, key=lambda failure: failure.step).progress
    step = trainer.progress.step
    is_mid_update = any(failure.is_in_update or failure.step > step for failure in failures)

    folder.checkpoints.in_background = False
    try:
        folder.checkpoints.wait()
    except ConfigError as error:
        notice(f"warning: {error}")
        folder.saved_step = 0  # the background save failed, so try again

    path = folder.checkpoint_path(step)
    if is_mid_update:
        path = distributed.on_first_rank(lambda: _unused_path(folder.path, step + 1))
    if is_mid_update or step > folder.saved_step:
        try:
            trainer.save(path)
        except Exception as error:  # it must not hide the error that ended the run
            notice(f"warning: the last checkpoint could not be saved: {first_line(error)}")

    if not (path / MANIFEST).is_file() or trainer.config.trainer.val_only:
        return
    if is_mid_update:
        notice(
            f"The run ended in the middle of the updates of step {step + 1}. Its weights are kept "
            f"in {path}, for `picoverl export` or trainer.resume_from_path."
        )
    else:
        needs_auto = ""
        if trainer.config.trainer.resume_mode == "disable":
            needs_auto = " and trainer.resume_mode=auto"
        notice(
            f"Step {step} is saved. To resume, run the same command with {KEY}="
            f"{folder.folder_to_resume}{needs_auto}."
        )


def _unused_path(folder: Path, step: int) -> Path:
    """Return a name for an unfinished step that does not overwrite an earlier attempt's."""
    path = folder / f"{UNFINISHED}{step}"
    attempt = 1
    while path.exists():
        attempt += 1
        path = folder / f"{UNFINISHED}{step}-{attempt}"
    return path


class _Watcher:
    """Polls a count of the failed ranks, and unblocks this rank once another has failed."""

    def __init__(self, folder: RunFolder) -> None:
        self.group = distributed.new_host_group()
        self.store = self.group.get_group_store()
        self.spared_groups = [self.group]
        if folder.checkpoints.background_group:  # that save holds a completed step: let it finish
            self.spared_groups.append(folder.checkpoints.background_group)
        self.is_stopped = threading.Event()
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def _add_to_failed_ranks(self, count: int) -> int:
        """Return the new count, or -1 if torchrun, which holds the store, has been killed."""
        try:
            return self.store.add("failed", count)
        except RuntimeError:
            return -1

    def _watch(self) -> None:
        failed_ranks = 0
        while failed_ranks == 0 and not self.is_stopped.wait(POLL_SECONDS):
            failed_ranks = self._add_to_failed_ranks(0)
        if failed_ranks > 0 and not self.is_stopped.wait(GRACE_SECONDS):
            distributed.abort(self.spared_groups)
            # Generation can run for long without a collective. A signal cuts it short.
            interrupt.stop_this_rank()

    def stop(self) -> None:
        self.is_stopped.set()
        self.thread.join()

    def meet_other_ranks(self, progress: Progress, error: BaseException) -> list[_Failure]:
        """Announce this rank's failure, wait for all ranks, and return theirs, earliest first."""
        self.stop()
        order = self._add_to_failed_ranks(1)
        self.group.barrier().wait(MEETING_TIMEOUT)
        local = _Failure(
            order=order,
            rank=distributed.rank(),
            step=progress.step,
            progress=progress,
            is_in_update=interrupt.is_held(),
            is_aborted=distributed.is_aborted(),
            cause=error if isinstance(error, interrupt.Stop | ConfigError) else None,
        )
        failures = sorted(distributed.gather_lists([local], self.group))
        if not local.is_aborted and any(failure.is_aborted for failure in failures):
            distributed.abort(self.spared_groups)  # or this rank's GPU may wait for the others'
        return failures
