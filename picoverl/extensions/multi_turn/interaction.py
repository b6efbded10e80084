"""The other side of a conversation. Tools answer a message that calls them; the environment
answers any other. rollout.py has the loop that takes turns with it."""

from __future__ import annotations

import copy
import functools
import math
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, NamedTuple, Protocol

import torch

from picoverl.errors import ConfigError, notice, say
from picoverl.models.source import ModelSource
from picoverl.extensions.multi_turn import isolation
from picoverl.extensions.multi_turn import syntaxes
from picoverl.extensions.multi_turn import tool_classes
from picoverl.extensions.multi_turn import tools
from picoverl.extensions.multi_turn.chat import Chat
from picoverl.extensions.multi_turn.environments import KEY, EnvironmentClass
from picoverl.runner.threads import MAX_THREADS, Call, Threads
from picoverl.prompts import tokens
from picoverl.prompts.tokens import Messages
from picoverl.runner.pool import CallError, Crash
from picoverl.user_code import Outcome, as_text
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config
    from data import Prompt

COUNTS = ("tool_calls", "malformed_calls", "unknown_tools", "surplus_calls", "errors", "timeouts")


@dataclass(eq=False)
class Dialogue:
    """One sample's conversation, as text."""

    prompt: Prompt
    seed: int  # the same for all samples of a group, so that they face the same game
    messages: Messages = field(default_factory=list)  # after the prompt's
    unread: Messages = field(default_factory=list)  # observations that no turn has followed yet
    reward: float = 0.0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # the same in a copy
    environment: bool | None = None  # whether it has one. `Interaction` holds it, by the key
    history: list[tuple[str, list[Any], dict[str, Any]]] = field(default_factory=list)  # its calls
    opening: str = ""  # what its reset has added to the prompt
    tool_rewards: list[float] = field(default_factory=list)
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


def _method(name: str, /, **arguments: Any) -> None:
    """Never called. It marks a tool that is a method of the conversation's environment."""




class Interaction:
    def __init__(self, config: Config, policy: ModelSource) -> None:
        self.cfg = cfg = config.rollout.multi_turn
        self.data = config.data
        self.max_turns = min(
            cfg.max_assistant_turns or math.inf, (cfg.max_user_turns or math.inf) + 1
        )
        self.kind = EnvironmentClass(cfg.environment) if cfg.environment.path else None
        self.environment: Any = self.kind and self.kind.cls
        self.opens_conversations = bool(self.kind and self.kind.resets)
        if self.kind and "reset" in self.kind.methods and not self.kind.resets:
            notice(f"warning: {self.kind.name} has a reset, which only {KEY}.call_reset calls.")
        self.instances: dict[str, Any] = {}  # the live environments, by their dialogues' keys
        self.runner: Threads | isolation.Processes = Threads(bool(self.kind and self.kind.is_async))
        offered = tools.Tools(cfg.function_tool_path)
        classes = getattr(cfg, "tool_config_path", None)  # an older fork has no such settings
        if getattr(cfg, "isolation", None) == "process":
            self._isolate(offered, classes)
        if classes:
            offered.add_classes(classes)
        for name, method in self.kind.tools.items() if self.kind else ():
            offered.add(KEY, tools.schema_of(KEY, method), functools.partial(_method, name))
        self.tools, self.schemas = offered if offered.schemas else None, offered.schemas
        options = config.data.apply_chat_template_kwargs
        self.chat = Chat(policy.tokenizer, policy.stop_ids, options)
        if self.tools:
            self.tools.syntax = syntaxes.SYNTAXES[self._syntax(cfg.format)]
            if not self.chat.shows_tools(self.schemas):
                template = policy.tokenizer.get_chat_template()
                policy.tokenizer.chat_template = tools.prelude(self.tools.syntax) + template
        self.errors_shown: set[str] = set()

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

    def _isolate(self, offered: tools.Tools, classes: str | None) -> None:
        tool_file, environment = self.cfg.function_tool_path, self.cfg.environment
        self.runner = isolation.Processes(
            list(filter(None, [tool_file, environment.path])), classes
        )
        for name in offered.functions:
            offered.functions[name] = functools.partial(isolation.use_tool, str(tool_file), name)
        if environment.path:
            where = (environment.path, environment.name)
            self.environment = functools.partial(isolation.Environment, *where)

    def check_columns(self, columns: Collection[str]) -> None:
        if self.kind:
            self.kind.check_reset(columns)

    @functools.cached_property
    def threads(self) -> ThreadPool:
        """Each takes one turn at a time, and mostly waits for its calls."""
        return ThreadPool(MAX_THREADS)

    def close(self) -> None:
        if "threads" in vars(self):
            vars(self).pop("threads").terminate()
        self.runner.close()

    # An environment's life

    def open(self, dialogues: Sequence[Dialogue]) -> list[str]:
        """What each one's reset says."""
        return self.threads.map(self._begin, dialogues, chunksize=1)

    def add_opening(self, dialogue: Dialogue, text: str) -> None:
        if not text:
            return
        original: Any = dialogue.prompt
        messages = copy.deepcopy(original.messages)
        ([m for m in messages if m["role"] == "user"] or messages)[-1]["content"] += text
        options, tokenizer = tokens.template_options(self.data, self.schemas), self.chat.tokenizer
        (ids,) = tokens.encode([tokens.render(messages, tokenizer, options)], tokenizer)
        if len(ids) > self.data.max_prompt_length:
            raise ConfigError(
                f"{original.origin}: with the text of {KEY}'s reset, the prompt has {len(ids)} "
                "tokens. Raise data.max_prompt_length."
            )
        dialogue.prompt = replace(original, messages=messages, ids=torch.tensor(ids))
        dialogue.opening = text

    def _begin(self, dialogue: Dialogue) -> str:
        """One that was under way in a checkpoint gets its earlier calls once more."""
        if not self.kind or dialogue.key in self.instances:
            return dialogue.opening
        for_init, for_reset = self.kind.arguments(dialogue.prompt, dialogue.seed)
        for_init = dialogue.history[0][2] if dialogue.history else for_init
        make = functools.partial(self.environment, **copy.deepcopy(for_init))
        self.instances[dialogue.key] = self._needed(dialogue, "__init__", make)
        dialogue.environment = True
        for name, arguments, options in dialogue.history[1:]:
            self._run(
                dialogue,
                self._method(dialogue, name, *arguments, **options),
                is_plain=name == "reset",
            )
        if dialogue.history:
            return dialogue.opening
        dialogue.history.append(("__init__", [], for_init))
        if not self.kind.resets:
            return ""
        dialogue.history.append(("reset", [], for_reset))
        text = self._needed(dialogue, "reset", self._method(dialogue, "reset", **for_reset))
        return "" if text is None else as_text(text)

    def _end(self, dialogue: Dialogue) -> None:
        if self.kind and self.kind.is_asked_for_reward and not dialogue.is_lost:
            reward = self._needed(dialogue, "get_reward", self._method(dialogue, "get_reward"))
            if not (hasattr(reward, "__float__") and math.isfinite(reward)):
                raise RuntimeError(
                    f"{KEY}: on {dialogue.prompt.origin}, get_reward returned {reward!r}. "
                    "Return a finite number."
                )
            dialogue.reward += float(reward)
        outcome = self._close(dialogue.key, dialogue.is_lost)
        if outcome.error:
            self._failure(dialogue, outcome)

    def _close(self, key: str, is_lost: bool = False) -> Outcome:
        instance, outcome = self.instances.pop(key, None), Outcome()
        if hasattr(instance, "close") and not is_lost:
            (outcome,) = self.runner.run_plain([Call(key, instance.close)], self.cfg.timeout)
        self.runner.release(key)
        return outcome

    def close_all_but(self, keys: Collection[str]) -> None:
        """For conversations that were dropped before their end."""
        for key in {*self.instances, *self.runner.conversations()} - set(keys):
            self._close(key)

    def _method(self, dialogue: Dialogue, name: str, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(self.instances[dialogue.key], name)
        return functools.partial(method, *arguments, **copy.deepcopy(options))

    def _run(self, dialogue: Dialogue, function: Callable[[], Any], is_plain: bool) -> Outcome:
        run = self.runner.run_plain if is_plain else self.runner.run
        return run([Call(dialogue.key, function)], self.cfg.timeout)[0]

    def _needed(self, dialogue: Dialogue, name: str, function: Callable[[], Any]) -> Any:
        """Without its result there is no sample, so a failure ends the run."""
        outcome = self._run(dialogue, function, is_plain=True)
        if outcome.error:
            what = f"Making {KEY}" if name == "__init__" else f"The {name} of {KEY}"
            raise RuntimeError(f"{what} failed on {dialogue.prompt.origin}.") from outcome.error
        return outcome.value

    # A turn

    def answer(self, turns: Sequence[Turn]) -> list[list[int] | None]:
        """The ids that follow each turn, or None where the conversation is over."""
        return self.threads.map(self._answer, turns, chunksize=1)

    def start(self, turn: Turn) -> "AsyncResult[list[int] | None]":
        """The same for one turn, without waiting."""
        return self.threads.apply_async(self._answer, [turn])

    def _answer(self, turn: Turn) -> list[int] | None:
        dialogue, sampled, is_last, room = turn
        self._begin(dialogue)
        text = self.chat.text_of(sampled)
        dialogue.messages += [*dialogue.unread, {"role": "assistant", "content": text}]
        dialogue.unread = []
        if calls := self._calls(dialogue, text):
            is_in_vain = is_last or room == 0  # nobody would read the replies
            dialogue.unread = self._use_tools(dialogue, calls, is_in_vain)
        elif self.kind and self.kind.has_step:  # after the last turn too, which may earn a reward
            dialogue.unread = self._from_environment(dialogue, self._act(dialogue, "step", text))
        has_more = dialogue.unread and not is_last and not dialogue.is_lost
        if has_more:
            between = (dialogue.prompt.messages, sampled[-1], dialogue.unread, room)
            dialogue.last_heard = self.chat.ids_between(*between, dialogue.called)
        if not has_more or len(dialogue.last_heard) >= room:
            self._end(dialogue)
        return dialogue.last_heard if has_more else None

    def _act(self, dialogue: Dialogue, name: str, /, *arguments: Any, **options: Any) -> Outcome:
        dialogue.history.append((name, list(arguments), options))
        return self._run(dialogue, self._method(dialogue, name, *arguments, **options), False)

    def _calls(self, dialogue: Dialogue, text: str) -> list[Any]:
        if not self.tools:
            return []
        before = torch.tensor(dialogue.last_heard) if dialogue.last_heard else dialogue.prompt.ids
        awaited = self.chat.reader.awaited(before, dialogue.prompt.messages + dialogue.messages)
        written = syntaxes.calls_in(text, self.tools.syntax, awaited)
        dialogue.called = [call.name if call else "unknown" for call in written]
        return list(self.tools.bound(written, self.cfg.max_parallel_calls))

    def _use_tools(self, dialogue: Dialogue, calls: list[Any], is_in_vain: bool) -> Messages:
        """An environment's methods are called in order, and the other tools all at once."""
        outcomes, others, kinds = {}, {}, [getattr(call, "func", None) for call in calls]
        for index, (call, kind) in enumerate(zip(calls, kinds, strict=True)):
            if kind is _method and not dialogue.is_lost:  # even in vain: it may earn a reward
                outcomes[index] = self._act(dialogue, *call.args, **call.keywords)
            elif kind is None and not is_in_vain:
                outcomes[index] = call
            elif kind is not _method and not is_in_vain:
                is_class = kind is tool_classes.use
                bound = functools.partial(call, dialogue.prompt.extra_info) if is_class else call
                others[index] = Call(dialogue.key, bound, is_tool=True)
        outcomes.update(
            zip(others, self.runner.run([*others.values()], self.cfg.timeout), strict=True)
        )
        replies = []
        for index, outcome in sorted(outcomes.items()):
            if kinds[index] is tool_classes.use:
                text, reward = outcome.value or ("", 0.0)  # as in verl, a failure earns 0
                dialogue.tool_rewards += [] if reward is None else [reward]
                outcome = outcome._replace(value=text)
            replies += self._from_tool(dialogue, outcome)
        return [] if is_in_vain else replies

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
