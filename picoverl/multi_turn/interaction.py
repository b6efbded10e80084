"""The other side of a conversation. Tools answer a message that calls them; the environment
answers any other. rollout.py has the loop that takes turns with it."""

import copy
import functools
import inspect
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from picoverl import protocols, user_code
from picoverl.errors import ConfigError, printable
from picoverl.models.source import ModelSource
from picoverl.multi_turn import tools
from picoverl.multi_turn.chat import Chat
from picoverl.multi_turn.threads import call_all
from picoverl.protocols import Messages
from picoverl.user_code import Outcome

KEY = "rollout.multi_turn.environment"
ENVIRONMENT_INPUTS = ("data_source", "ground_truth", "extra_info", "messages", "seed")
COUNTS = ("tool_calls", "malformed_calls", "unknown_tools", "surplus_calls", "errors", "timeouts")


@dataclass(eq=False)
class Dialogue:
    """One sample's conversation, as text."""

    prompt: protocols.Prompt
    seed: int  # the same for all samples of a group, so that they face the same game
    messages: Messages = field(default_factory=list)  # after the prompt's
    unread: Messages = field(default_factory=list)  # observations that no turn has followed yet
    reward: float = 0.0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    environment: Any = None

    def record(self) -> tuple[Messages, dict[str, float]]:
        """As in verl, num_turns counts the prompt, the model's turns and the answers to them."""
        own_turns = sum(message["role"] == "assistant" for message in self.messages)
        return self.messages, {"reward": self.reward, "num_turns": 2 * own_turns, **self.counts}


class Turn(NamedTuple):
    dialogue: Dialogue
    sampled: list[int]
    is_last: bool  # by the limit on turns
    room: int  # tokens that the sample may still take


class InteractionSettings(Protocol):
    @property
    def rollout(self) -> protocols.Rollout: ...
    @property
    def data(self) -> protocols.Data: ...


class Interaction:
    def __init__(self, config: InteractionSettings, policy: ModelSource) -> None:
        self.cfg = cfg = config.rollout.multi_turn
        self.tools = tools.Tools(cfg.function_tool_path) if cfg.function_tool_path else None
        self.schemas = self.tools.schemas if self.tools else []
        options = config.data.apply_chat_template_kwargs
        self.chat = Chat(policy.tokenizer, policy.stop_ids, options)
        if self.tools and not self.chat.shows_tools(self.schemas):
            template = policy.tokenizer.get_chat_template()
            policy.tokenizer.chat_template = tools.TEMPLATE_PRELUDE + template
        self.make_environment = _environment_maker(cfg.environment)
        self.errors_shown: set[str] = set()

    def _begin(self, dialogues: Sequence[Dialogue]) -> None:
        if self.make_environment:
            calls = [functools.partial(self.make_environment, each) for each in dialogues]
            for each, outcome in zip(dialogues, call_all(calls, self.cfg.timeout), strict=True):
                if outcome.error:
                    origin = each.prompt.origin
                    raise RuntimeError(f"Making {KEY} failed on {origin}.") from outcome.error
                each.environment = outcome.value

    def _end(self, dialogues: Sequence[Dialogue]) -> None:
        closable = [each for each in dialogues if hasattr(each.environment, "close")]
        outcomes = call_all([each.environment.close for each in closable], self.cfg.timeout)
        for each, outcome in zip(closable, outcomes, strict=True):
            if outcome.error:
                self._failure(each, outcome)

    def answer(self, turns: Sequence[Turn]) -> list[list[int] | None]:
        """The ids that follow each turn, or None where the conversation is over."""
        self._begin([turn.dialogue for turn in turns if not turn.dialogue.messages])
        pending = [self._calls(turn) for turn in turns]
        calls = [call for _, own in pending for call in own if callable(call)]
        outcomes = iter(call_all(calls, self.cfg.timeout))
        answers: list[list[int] | None] = []
        for (dialogue, sampled, is_last, _), (read, own) in zip(turns, pending, strict=True):
            for call in own:
                dialogue.unread += read(dialogue, next(outcomes) if callable(call) else call)
            prompt, unread = dialogue.prompt.messages, dialogue.unread
            has_more = unread and not is_last
            answers.append(self.chat.ids_between(prompt, sampled[-1], unread) if has_more else None)
        ends = zip(turns, answers, strict=True)
        self._end([turn.dialogue for turn, ids in ends if ids is None or len(ids) >= turn.room])
        return answers

    def _calls(self, turn: Turn) -> tuple[Callable[[Dialogue, Any], Messages], list[Any]]:
        """How to read the results, and what this turn sets off."""
        dialogue, text = turn.dialogue, self.chat.text_of(turn.sampled)
        dialogue.messages += [*dialogue.unread, {"role": "assistant", "content": text}]
        dialogue.unread = []
        calls = list(self.tools.calls_in(text, self.cfg.max_parallel_calls)) if self.tools else []
        if calls or dialogue.environment is None:
            is_in_vain = turn.is_last or turn.room == 0  # nobody would read the replies
            return self._from_tool, [] if is_in_vain else calls
        # Also after the last turn, since that may earn a reward.
        return self._from_environment, [functools.partial(dialogue.environment.step, text)]

    def _from_tool(self, dialogue: Dialogue, outcome: Outcome | tools.BadCall) -> Messages:
        if isinstance(outcome, tools.BadCall):
            kind, reason = outcome.args
            dialogue.counts[kind] += 1
            return [{"role": "tool", "content": f"Error: {reason}."}]
        dialogue.counts["tool_calls"] += 1
        reply = self._failure(dialogue, outcome) if outcome.error else _as_text(outcome.value)
        limit, side = self.cfg.max_tool_response_length, self.cfg.tool_response_truncate_side
        return [{"role": "tool", "content": tools.shortened(reply, limit, side)}]

    def _from_environment(self, dialogue: Dialogue, outcome: Outcome) -> Messages:
        if outcome.error:
            return [{"role": "user", "content": self._failure(dialogue, outcome)}]
        try:
            observation, reward, done = outcome.value
            if not math.isfinite(reward):
                raise ValueError
        except (TypeError, ValueError):
            raise RuntimeError(
                f"{KEY}: on {dialogue.prompt.origin}, step returned {outcome.value!r}. "
                "Return (observation, reward, done), with a finite reward."
            ) from None
        dialogue.reward += float(reward)
        return [] if done else [{"role": "user", "content": _as_text(observation)}]

    def _failure(self, dialogue: Dialogue, outcome: Outcome) -> str:
        dialogue.counts["timeouts" if outcome.timed_out else "errors"] += 1
        kind = type(outcome.error).__name__
        words = f"{kind}: {outcome.error}"
        if kind not in self.errors_shown:  # it may be the user's mistake, and not the model's
            self.errors_shown.add(kind)
            warning = (
                f"warning: a tool or the environment failed on {dialogue.prompt.origin} with "
                f"{words[:200]!r}. The model is told, and multi_turn/* counts such failures."
            )
            print(printable(warning), file=sys.stderr, flush=True)  # on whichever rank it happens
        return f"Error: {words}"


def _as_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)


def _environment_maker(cfg: protocols.UserCode) -> Callable[[Dialogue], Any] | None:
    """The class's parameter names say what it gets."""
    if not cfg.path:
        return None
    cls = user_code.load(KEY, cfg.path, cfg.name)
    signature = inspect.signature(cls)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    names = [name for name in ENVIRONMENT_INPUTS if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
        if not callable(getattr(cls, "step", None)):
            raise TypeError("it has no method step(message)")
    except TypeError as error:
        raise ConfigError(
            f"{KEY}.name: {cfg.name} does not fit: {error}. It must be a class with a method step, "
            f"and may take any of {', '.join(ENVIRONMENT_INPUTS)}."
        ) from None

    def make(dialogue: Dialogue) -> Any:
        inputs = vars(dialogue.prompt) | {"seed": dialogue.seed}
        return cls(**{name: copy.deepcopy(inputs[name]) for name in names})

    return make
