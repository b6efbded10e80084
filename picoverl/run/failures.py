"""The one way out of a run that cannot go on. It saves the last whole step.

Every rank holds a part of the state, so all must come here, also those that wait in a collective
for one that has failed. A thread on each rank watches for that, and breaks its collectives off.
The ranks then meet and save through a process group that was kept for this.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Generic, NamedTuple, Protocol, TypeVar

from picoverl import distributed, interrupt
from picoverl.errors import ConfigError, first_line, notice, say
from picoverl.run.checkpoints import MANIFEST
from picoverl.run.folder import KEY, RunFolder
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_ppo import Progress

POLL_SECONDS = 0.5
GRACE_SECONDS = 2.0  # for a rank to come by itself, as it does when all have the same error
MEETING_TIMEOUT = timedelta(minutes=5)




P = TypeVar("P", bound=Progress)


class _Arrival(NamedTuple, Generic[P]):
    place: int  # who comes first has the cause
    rank: int
    progress: P
    is_in_update: bool
    is_aborted: bool
    cause: interrupt.Stop | ConfigError | None  # other exceptions may not pickle


@contextmanager
def save_on_failure(
    folder: RunFolder, progress: Callable[[], P], save: Callable[[P], None]
) -> Iterator[None]:
    """Around a run. `progress()` is that of the last whole step."""
    meeting = _Meeting(folder)
    try:
        yield
    except BaseException as error:
        try:
            arrivals = meeting.attend(progress(), error)
        except RuntimeError:
            say("A rank is gone, and with it its part of the state, so nothing more is saved.")
            raise error from error.__cause__
        with distributed.using_group(meeting.group):
            _save(folder, arrivals, save)
        first = arrivals[0]
        if isinstance(first.cause, interrupt.Stop):
            cause = signal.Signals(first.cause.args[0])
            notice(f"Stopped by {cause.name} after step {first.progress.step}; see {folder.path}.")
            raise SystemExit(128 + cause) from None
        if distributed.is_aborted() and first.rank != distributed.rank():
            raise first.cause or distributed.OtherRankFailed(first.rank) from None
        raise
    finally:
        meeting.stop_watching()


def _save(folder: RunFolder, arrivals: list[_Arrival[P]], save: Callable[[P], None]) -> None:
    progress = min((each.progress for each in arrivals), key=lambda each: each.step)
    is_whole = not any(x.is_in_update or x.progress.step > progress.step for x in arrivals)
    path = folder.begin_last_save(progress.step, is_whole)
    try:
        save(progress)
    except Exception as error:  # it must not hide the cause
        notice(f"warning: saving on the way out failed: {first_line(error)}")
    if not (path / MANIFEST).is_file() or folder.config.trainer.val_only:
        return
    if is_whole:
        notice(
            f"Step {progress.step} is saved. To go on, run the same command with "
            f"{KEY}={folder.path} and trainer.resume_mode=auto."
        )
    else:
        notice(
            f"The run ended in the midst of the updates of step {progress.step + 1}. Its weights "
            f"are kept in {path}, for `picoverl export` or trainer.resume_from_path."
        )


class _Meeting:
    def __init__(self, folder: RunFolder) -> None:
        self.group = distributed.new_host_group()
        self.store = self.group.get_group_store()
        # A save in the background is of a whole step, and goes on.
        self.spared = [self.group, *filter(None, [folder.checkpoints.group])]
        self.has_left = threading.Event()
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        self.watcher.start()

    def _arrived(self, more: int) -> int:
        with suppress(RuntimeError):  # torchrun keeps the store, and may have been killed
            return self.store.add("arrived", more)
        return -1

    def _watch(self) -> None:
        arrived = 0
        while not arrived and not self.has_left.wait(POLL_SECONDS):
            arrived = self._arrived(0)
        if arrived > 0 and not self.has_left.wait(GRACE_SECONDS):
            distributed.abort(self.spared)
            signal.pthread_kill(
                threading.main_thread().ident or 0, signal.SIGTERM
            )  # ends a rollout

    def stop_watching(self) -> None:
        self.has_left.set()
        self.watcher.join()

    def attend(self, progress: P, error: BaseException) -> list[_Arrival[P]]:
        """All ranks' arrivals, in their order."""
        self.stop_watching()
        place = self._arrived(1)
        self.group.barrier().wait(MEETING_TIMEOUT)
        cause = error if isinstance(error, interrupt.Stop | ConfigError) else None
        state = (progress, interrupt.is_held(), distributed.is_aborted())
        own = _Arrival(place, distributed.rank(), *state, cause)
        arrivals = sorted(distributed.gather_lists([own], self.group))
        if any(each.is_aborted for each in arrivals) and not own.is_aborted:
            distributed.abort(self.spared)  # or this rank's GPU may wait for the others'
        return arrivals
