"""The other side of a conversation. Tools answer a message that calls them; the environment
answers any other. rollout.py has the loop that takes turns with it."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from picoverl import protocols, user_code
from picoverl.errors import ConfigError, notice, say
from picoverl.models.source import ModelSource
from picoverl.multi_turn import isolation, syntaxes, tools
from picoverl.multi_turn.chat import Chat
from picoverl.multi_turn.threads import Call, Threads
from picoverl.protocols import Messages
from picoverl.subprocesses.pool import CallError, Crash
from picoverl.user_code import Outcome, as_text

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
    is_lost: bool = False  # its environment has gone with its process
    last_heard: list[int] = field(default_factory=list)  # the ids of the latest observation
    called: list[str] = field(default_factory=list)  # the tools of the latest turn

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
        if self.tools:
            self.tools.syntax = syntaxes.SYNTAXES[self._syntax(cfg.format)]
            if not self.chat.shows_tools(self.schemas):
                template = policy.tokenizer.get_chat_template()
                policy.tokenizer.chat_template = tools.prelude(self.tools.syntax) + template
        self.errors_shown: set[str] = set()
        path, name = cfg.environment.path, cfg.environment.name
        self.environment = user_code.load(KEY, path, name) if path else None
        self.inputs = _inputs_of(self.environment, name) if path else []
        is_async = inspect.iscoroutinefunction(getattr(self.environment, "step", None))
        self.runner: Threads | isolation.Processes = Threads(is_async)
        if getattr(cfg, "isolation", None) == "process":  # an older fork's config has no such field
            self._isolate()

    def _syntax(self, chosen: str) -> str:
        key, own = "rollout.multi_turn.format", self.chat.syntax(self.schemas)
        if chosen == "auto" and own is None:
            raise ConfigError(
                f"{key}: the chat template writes a tool call in a syntax that is none of "
                f"{', '.join(syntaxes.SYNTAXES)}. Set model.custom_chat_template to one that does, "
                "or name the syntax that your prompt asks for."
            )
        if chosen not in ("auto", own) and self.chat.shows_tools(self.schemas):
            notice(f"warning: {key} is {chosen}, but the chat template's is {own or 'another'}.")
        return str(own) if chosen == "auto" else chosen

    def _isolate(self) -> None:
        tool_file, environment = self.cfg.function_tool_path, self.cfg.environment
        self.runner = isolation.Processes(list(filter(None, [tool_file, environment.path])))
        if self.tools and tool_file:
            for name in self.tools.functions:
                self.tools.functions[name] = functools.partial(isolation.use_tool, tool_file, name)
        if environment.path:
            where = (environment.path, environment.name)
            self.environment = functools.partial(isolation.Environment, *where)

    def close(self) -> None:
        self.runner.close()

    def _begin(self, dialogues: Sequence[Dialogue]) -> None:
        if self.environment is None:
            return
        calls = []
        for each in dialogues:
            known = vars(each.prompt) | {"seed": each.seed}
            inputs = {name: copy.deepcopy(known[name]) for name in self.inputs}
            calls.append(Call(each, functools.partial(self.environment, **inputs)))
        outcomes = self.runner.run_plain(calls, self.cfg.timeout)
        for each, outcome in zip(dialogues, outcomes, strict=True):
            if outcome.error:
                raise RuntimeError(
                    f"Making {KEY} failed on {each.prompt.origin}."
                ) from outcome.error
            each.environment = outcome.value

    def _end(self, dialogues: Sequence[Dialogue]) -> None:
        closable = [x for x in dialogues if hasattr(x.environment, "close") and not x.is_lost]
        calls = [Call(each, each.environment.close) for each in closable]
        outcomes = self.runner.run_plain(calls, self.cfg.timeout)
        for each, outcome in zip(closable, outcomes, strict=True):
            if outcome.error:
                self._failure(each, outcome)
        for each in dialogues:
            self.runner.release(each)

    def answer(self, turns: Sequence[Turn]) -> list[list[int] | None]:
        """The ids that follow each turn, or None where the conversation is over."""
        self._begin([turn.dialogue for turn in turns if not turn.dialogue.messages])
        pending = [self._calls(turn) for turn in turns]
        calls = [
            Call(turn.dialogue, call, is_tool=read == self._from_tool)
            for turn, (read, own) in zip(turns, pending, strict=True)
            for call in filter(callable, own)
        ]
        outcomes = iter(self.runner.run(calls, self.cfg.timeout))
        answers: list[list[int] | None] = []
        for (dialogue, sampled, is_last, room), (read, own) in zip(turns, pending, strict=True):
            for call in own:
                dialogue.unread += read(dialogue, next(outcomes) if callable(call) else call)
            prompt, unread = dialogue.prompt.messages, dialogue.unread
            has_more = unread and not is_last and not dialogue.is_lost
            if has_more:
                between = (prompt, sampled[-1], unread, room, dialogue.called)
                dialogue.last_heard = self.chat.ids_between(*between)
            answers.append(dialogue.last_heard if has_more else None)
        ends = zip(turns, answers, strict=True)
        self._end([turn.dialogue for turn, ids in ends if ids is None or len(ids) >= turn.room])
        return answers

    def _calls(self, turn: Turn) -> tuple[Callable[[Dialogue, Any], Messages], list[Any]]:
        """How to read the results, and what this turn sets off."""
        dialogue, text = turn.dialogue, self.chat.text_of(turn.sampled)
        dialogue.messages += [*dialogue.unread, {"role": "assistant", "content": text}]
        dialogue.unread = []
        calls = []
        if self.tools:
            before = (
                torch.tensor(dialogue.last_heard) if dialogue.last_heard else dialogue.prompt.ids
            )
            awaited = self.chat.reader.awaited(before, dialogue.prompt.messages + dialogue.messages)
            written = syntaxes.calls_in(text, self.tools.syntax, awaited)
            dialogue.called = [call.name if call else "unknown" for call in written]
            calls = list(self.tools.bound(written, self.cfg.max_parallel_calls))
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
        reply = self._failure(dialogue, outcome) if outcome.error else as_text(outcome.value)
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
        return [] if done else [{"role": "user", "content": as_text(observation)}]

    def _failure(self, dialogue: Dialogue, outcome: Outcome) -> str:
        dialogue.counts["timeouts" if outcome.timed_out else "errors"] += 1
        error, in_threads = outcome.error, isinstance(self.runner, Threads)
        kind, message = type(error).__name__, str(error)
        if isinstance(error, CallError):
            kind, message = error.kind, error.message
        if not in_threads and dialogue.environment is not None:
            dialogue.is_lost |= outcome.timed_out or isinstance(error, Crash)
        words = f"{kind}: {message}"
        if kind not in self.errors_shown:  # it may be the user's mistake, and not the model's
            self.errors_shown.add(kind)
            then = "Its conversation ends" if dialogue.is_lost else "The model is told"
            is_about_threads = in_threads and (outcome.timed_out or "thread" in message)
            say(  # on whichever rank it happens
                f"warning: a tool or the environment failed on {dialogue.prompt.origin} with "
                f"{words[:200]!r}. {then}, and multi_turn/* counts such failures."
                + " Calls share one interpreter: try rollout.multi_turn.isolation=process."
                * is_about_threads
            )
        return f"Error: {words}"


def _inputs_of(cls: Any, class_name: str) -> list[str]:
    """The class's parameter names say what it gets."""
    signature = inspect.signature(cls)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    names = [name for name in ENVIRONMENT_INPUTS if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
        if not callable(getattr(cls, "step", None)):
            raise TypeError("it has no method step(message)")
    except TypeError as error:
        raise ConfigError(
            f"{KEY}.name: {class_name} does not fit: {error}. It must be a class with a method "
            f"step, and may take any of {', '.join(ENVIRONMENT_INPUTS)}."
        ) from None
    return names
