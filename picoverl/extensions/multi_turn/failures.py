"""Records the failed calls of tools and environments, and tells the user of them.

A tool's error is an observation for the model, which chose its arguments. A failure of the
environment fails the sample, since its reward would then say nothing about what the model did.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from picoverl.errors import say, say_traceback
from picoverl.extensions.multi_turn.isolation import InThreads, Isolation
from picoverl.redaction import redact
from picoverl.runner.calls import Outcome
from picoverl.runner.pool import CallError
from picoverl.tools import BrokenToolError

if TYPE_CHECKING:
    from picoverl.extensions.multi_turn.interaction import Dialogue

RESET_ADVICE = (
    "If reset is not meant to be called, set rollout.multi_turn.environment.call_reset=false."
)
MAX_MESSAGE_LENGTH = 300  # characters of an exception's message that the user is shown


class SampleFailed(Exception):
    """A call has failed without which a conversation cannot be scored."""

    def __init__(self, name: str, outcome: Outcome) -> None:
        self.name = name  # of the method or the tool
        self.outcome = outcome


class Failures:
    """Counts failures in their dialogues, and shows the first of each kind on this rank."""

    def __init__(self, isolation: Isolation, tool_names: Collection[str]) -> None:
        self.isolation = isolation
        self.tool_names = tool_names
        self.shown: set[tuple[str, str]] = set()  # by their effect and their class's name

    @contextmanager
    def recording(self, dialogue: "Dialogue") -> Iterator[None]:
        """Mark the dialogue as failed if the block raises SampleFailed."""
        try:
            yield
        except SampleFailed as failed:
            name, outcome = failed.name, failed.outcome
            dialogue.failure = "timeout" if outcome.timed_out else "error"
            dialogue.error = self._describe(name, outcome)
            dialogue.is_lost = self.isolation.has_killed_worker(outcome)
            self.count(dialogue, name, outcome, "Its conversation ends as a failed sample")

    def count(self, dialogue: "Dialogue", name: str, outcome: Outcome, effect: str) -> None:
        """Count a failed call of this method or tool. `effect` tells the user what follows."""
        dialogue.counts["timeouts" if outcome.timed_out else "errors"] += 1
        kind, message = kind_and_message(outcome)
        if (effect, kind) in self.shown:
            return
        self.shown.add((effect, kind))

        if dialogue.failure and outcome.error and not outcome.timed_out:
            say_traceback(outcome.error)
        warning = (
            f"warning: {dialogue.prompt.origin}: {self._describe(name, outcome)} "
            f"{effect}, and multi_turn/* counts such failures."
        )
        if isinstance(self.isolation, InThreads) and (outcome.timed_out or "thread" in message):
            warning += " Calls share one interpreter: try rollout.multi_turn.isolation=process."
        say(warning)

    def _describe(self, name: str, outcome: Outcome) -> str:
        """Return one line about a failed call."""
        kind, message = kind_and_message(outcome)
        message = " ".join(message[:MAX_MESSAGE_LENGTH].split())
        owner = "The tool" if name in self.tool_names else "The environment's"
        description = f"{owner} {name} failed with {kind}: {message}".rstrip(".: ") + "."
        if outcome.timed_out:
            description += " The limit is rollout.multi_turn.timeout."
        elif name == "reset":
            description += f" {RESET_ADVICE}"
        return description


def is_broken_tool(outcome: Outcome) -> bool:
    """Return whether a call raised `BrokenToolError` or a subclass, here or in a worker."""
    if isinstance(outcome.error, CallError):
        return BrokenToolError.__name__ in outcome.error.bases
    return isinstance(outcome.error, BrokenToolError)


def kind_and_message(outcome: Outcome) -> tuple[str, str]:
    """Return the name of a call's exception, and its message without any secret that it quotes."""
    error = outcome.error
    if isinstance(error, CallError):  # it was raised in a worker
        return error.kind, redact(error.message)
    return type(error).__name__, redact(str(error))
