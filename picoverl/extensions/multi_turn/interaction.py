"""Answers the model's turns: tools answer a turn that calls them, and the environment any other.

Each turn is answered in a thread of its own, so that turn_loop.py can go on generating.
"""

import copy
import functools
import math
import uuid
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from config import Config
from data import Prompt
from picoverl.errors import ConfigError, notice, say
from picoverl.extensions.multi_turn import isolation, syntaxes, tool_classes, tools
from picoverl.extensions.multi_turn.chat import Chat
from picoverl.extensions.multi_turn.environments import KEY, Environments
from picoverl.extensions.multi_turn.syntaxes import SYNTAXES, ToolCall
from picoverl.models.source import ModelSource
from picoverl.prompts import tokens
from picoverl.prompts.tokens import Messages
from picoverl.runner.calls import Outcome
from picoverl.runner.pool import CallError, Crash
from picoverl.runner.threads import MAX_THREADS, Executor
from picoverl.user_code import as_text

COUNTS = ("tool_calls", "malformed_calls", "unknown_tools", "surplus_calls", "errors", "timeouts")

Observation = list[int] | None  # the token ids that follow a turn; None ends the conversation


@dataclass(eq=False)
class Dialogue:
    """One sample's conversation, as text. Checkpoints store the fields under these names."""

    prompt: Prompt
    seed: int  # the same for all samples of a group, so that they play the same game
    messages: Messages = field(default_factory=list)  # those after the prompt
    unread: Messages = field(default_factory=list)  # observations that no turn has followed yet
    reward: float = 0.0  # from the environment
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # it finds its environment by this
    environment: bool | None = None  # true once it has had one
    # The name, args and kwargs of each call of the environment, to repeat after a resume.
    history: list[tuple[str, list[Any], dict[str, Any]]] = field(default_factory=list)
    opening: str = ""  # the text that the environment's reset has added to the prompt
    tool_rewards: list[float] = field(default_factory=list)  # from tool classes
    is_lost: bool = False  # whether the process that held its environment has died
    last_heard: list[int] = field(default_factory=list)  # the ids of the latest observation
    called: list[str] = field(default_factory=list)  # the tools that the latest turn has called

    def totals(self) -> dict[str, float]:
        """Return the reward and the counts, for the batch."""
        model_turns = sum(message["role"] == "assistant" for message in self.messages)
        # As in verl, num_turns counts the prompt, the model's turns and the answers between them.
        return {"reward": self.reward, "num_turns": 2 * model_turns, **self.counts}


class Turn(NamedTuple):
    """A turn that the model has finished."""

    dialogue: Dialogue
    ids: list[int]
    is_last: bool  # whether it reaches the limit on turns
    remaining_tokens: int  # of data.max_response_length


class Interaction:
    """A run's tools and environment."""

    def __init__(self, config: Config, policy: ModelSource) -> None:
        self.cfg = cfg = config.rollout.multi_turn
        self.data_cfg = config.data
        max_answers = cfg.max_user_turns or math.inf
        self.max_turns = min(cfg.max_assistant_turns or math.inf, max_answers + 1)
        self.turn_threads = Executor(MAX_THREADS)
        self.errors_shown: set[str] = set()  # by their class's name

        self.isolation: isolation.Isolation = isolation.InThreads(cfg.timeout)
        if cfg.isolation == "process":
            files = list(filter(None, [cfg.function_tool_path, cfg.environment.path]))
            self.isolation = isolation.InProcesses(cfg.timeout, files, cfg.tool_config_path)
        self.environments: Environments | None = None
        if cfg.environment.path:
            self.environments = Environments(cfg.environment, self.isolation)
        self.calls_reset = bool(self.environments and self.environments.calls_reset)
        self.tools = self._load_tools()
        self.schemas = [tool.schema for tool in self.tools.values()]

        tokenizer = policy.tokenizer
        self.chat = Chat(tokenizer, policy.stop_ids, config.data.apply_chat_template_kwargs)
        if self.tools:
            self.syntax = SYNTAXES[self._syntax_name()]
            if not self.chat.shows_tools(self.schemas):
                template = tokenizer.get_chat_template()
                tokenizer.chat_template = tools.with_tools_in_system_message(template, self.syntax)

    def _load_tools(self) -> dict[str, tools.Tool]:
        found = []
        if self.cfg.function_tool_path:
            found += tools.from_functions(self.cfg.function_tool_path)
        if self.cfg.tool_config_path:
            found += tools.from_classes(self.cfg.tool_config_path)
        if self.environments:
            found += self.environments.tools()

        by_name = {}
        for tool in found:
            if tool.name in by_name:
                raise ConfigError(
                    f"{tool.key}: there is another tool named {tool.name}. Rename one."
                )
            by_name[tool.name] = tool
        return by_name

    def _syntax_name(self) -> str:
        """Return the syntax that the format setting names, or else that of the chat template."""
        key, chosen = "rollout.multi_turn.format", self.cfg.format
        detected = self.chat.syntax(self.schemas)
        if chosen != "auto":
            if chosen != detected and self.chat.shows_tools(self.schemas):
                other = detected or "another"
                notice(f"warning: {key} is {chosen}, but the chat template's is {other}.")
            return chosen
        if detected is None:
            raise ConfigError(
                f"{key}: the chat template writes a tool call in a syntax that is none of "
                f"{', '.join(SYNTAXES)}. Set model.custom_chat_template to one that does, "
                "or name the syntax that your prompt asks for."
            )
        return detected

    def check_columns(self, columns: Collection[str]) -> None:
        """Raise if the environment needs a column that the data lacks."""
        if self.environments:
            self.environments.check_columns(columns)

    # Before the first turn

    def open(self, dialogues: Sequence[Dialogue]) -> list[str]:
        """Make and reset the dialogues' environments, and return the text from each `reset`."""
        assert self.environments
        futures = []
        for dialogue in dialogues:
            futures.append(self.turn_threads.submit(self.environments.open, dialogue))
        return [future.result() for future in futures]

    def add_opening(self, dialogue: Dialogue, text: str) -> None:
        """Append text to the last user message of a dialogue's prompt, and tokenise it again."""
        if not text:
            return
        messages = copy.deepcopy(dialogue.prompt.messages)
        user_messages = [message for message in messages if message["role"] == "user"]
        last_message = (user_messages or messages)[-1]
        last_message["content"] += text

        tokenizer = self.chat.tokenizer
        options = tokens.template_options(self.data_cfg, self.schemas)
        (ids,) = tokens.encode([tokens.render(messages, tokenizer, options)], tokenizer)
        if len(ids) > self.data_cfg.max_prompt_length:
            raise ConfigError(
                f"{dialogue.prompt.origin}: with the text of {KEY}'s reset, the prompt has "
                f"{len(ids)} tokens. Raise data.max_prompt_length."
            )
        dialogue.prompt = replace(dialogue.prompt, messages=messages, ids=torch.tensor(ids))
        dialogue.opening = text

    # Answering a turn

    def start(self, turn: Turn) -> Future[Observation]:
        """Start to answer a turn, and return at once."""
        return self.turn_threads.submit(self._answer, turn)

    def _answer(self, turn: Turn) -> Observation:
        dialogue = turn.dialogue
        if self.environments:
            self.environments.open(dialogue)
        text = self.chat.text_of(turn.ids)
        dialogue.messages += [*dialogue.unread, {"role": "assistant", "content": text}]

        dialogue.unread = []
        if calls := self._parse_calls(dialogue, text):
            will_be_read = not turn.is_last and turn.remaining_tokens > 0
            dialogue.unread = self._call_tools(dialogue, calls, will_be_read)
        elif self.environments and self.environments.has_step:
            # The environment gets the last turn too, since that may earn a reward.
            outcome = self.environments.act(dialogue, "step", text)
            dialogue.unread = self._step_messages(dialogue, outcome)

        if not dialogue.unread or turn.is_last or dialogue.is_lost:
            self._finish(dialogue)
            return None
        dialogue.last_heard = self.chat.ids_between(
            dialogue.prompt.messages,
            turn.ids[-1],
            dialogue.unread,
            turn.remaining_tokens,
            dialogue.called,
        )
        if len(dialogue.last_heard) >= turn.remaining_tokens:  # the turn loop will cut it off
            self._finish(dialogue)
        return dialogue.last_heard

    def _step_messages(self, dialogue: Dialogue, outcome: Outcome) -> Messages:
        """Add the reward of an environment's step, and return its observation unless it is done."""
        if outcome.error:
            return [{"role": "user", "content": self._report_failure(dialogue, outcome)}]
        try:
            observation, reward, is_done = outcome.value
            if not math.isfinite(reward):
                raise ValueError
        except (TypeError, ValueError):
            raise RuntimeError(
                f"{KEY}: on {dialogue.prompt.origin}, step returned {outcome.value!r}. "
                "Return (observation, reward, done), with a finite reward."
            ) from None
        dialogue.reward += float(reward)
        if is_done:
            return []
        return [{"role": "user", "content": as_text(observation)}]

    # Calling tools

    def _parse_calls(self, dialogue: Dialogue, text: str) -> list[ToolCall | None]:
        """Return the calls in a turn, with None for each malformed one."""
        if not self.tools:
            return []
        # The template may have opened a reasoning block just before the turn.
        ids_before = dialogue.prompt.ids
        if dialogue.last_heard:
            ids_before = torch.tensor(dialogue.last_heard)
        closer = self.chat.reader.awaited(ids_before, dialogue.prompt.messages + dialogue.messages)
        calls = syntaxes.calls_in(text, self.syntax, closer)
        dialogue.called = [call.name if call else "unknown" for call in calls]
        return calls

    def _call_tools(
        self, dialogue: Dialogue, calls: list[ToolCall | None], will_be_read: bool
    ) -> Messages:
        """Make a turn's calls, count them, and return a reply to each."""
        limit = self.cfg.max_parallel_calls
        outcomes = self._run_calls(dialogue, calls[:limit], will_be_read)
        if not will_be_read:
            for outcome in outcomes.values():
                self._reply_text(dialogue, outcome)  # only to count it
            return []

        replies = []
        for index, call in enumerate(calls[:limit]):
            if call is None:
                dialogue.counts["malformed_calls"] += 1
                replies.append(f"Error: write a call as {self.syntax.form}.")
            elif call.name not in self.tools:
                dialogue.counts["unknown_tools"] += 1
                replies.append(f"Error: the tools are {', '.join(self.tools)}.")
            else:
                replies.append(self._reply_text(dialogue, outcomes[index]))
        if len(calls) > limit:
            dialogue.counts["surplus_calls"] += 1
            replies.append(f"Error: at most {limit} at a time; the others were not made.")
        return [{"role": "tool", "content": reply} for reply in replies]

    def _run_calls(
        self, dialogue: Dialogue, calls: list[ToolCall | None], will_be_read: bool
    ) -> dict[int, Outcome]:
        """Run the calls of known tools, and return their outcomes by index.

        An environment's methods run first and in order, and then the other tools all at once. If
        no reply will be read, only the methods run, since they may still earn a reward.
        """
        outcomes = {}
        pending = {}  # a tool and its arguments, by index
        for index, call in enumerate(calls):
            if call is None or call.name not in self.tools:
                continue
            tool = self.tools[call.name]
            try:
                arguments = tool.typed_arguments(call.arguments)
            except TypeError as error:
                if will_be_read:
                    outcomes[index] = Outcome(error=error)
                continue
            if tool.kind == "method":
                assert self.environments
                outcomes[index] = self.environments.act(dialogue, tool.name, **arguments)
            elif will_be_read:
                pending[index] = (tool, arguments)

        functions = [self._bound(dialogue, *call) for call in pending.values()]
        results = self.isolation.run_tools(dialogue.key, functions)
        for (index, (tool, _)), outcome in zip(pending.items(), results, strict=True):
            if tool.kind == "class":
                reply = outcome.value or tool_classes.Reply("", 0.0)  # as in verl, failure earns 0
                if reply.reward is not None:
                    dialogue.tool_rewards.append(reply.reward)
                outcome = outcome._replace(value=reply.text)
            outcomes[index] = outcome
        return outcomes

    def _bound(
        self, dialogue: Dialogue, tool: tools.Tool, arguments: dict[str, Any]
    ) -> isolation.Function:
        if tool.kind == "class":
            return functools.partial(tool.function, dialogue.prompt.extra_info, **arguments)
        if self.cfg.isolation == "process":
            path = str(self.cfg.function_tool_path)
            return functools.partial(isolation.call_tool, path, tool.name, **arguments)
        return functools.partial(tool.function, **arguments)

    def _reply_text(self, dialogue: Dialogue, outcome: Outcome) -> str:
        """Count a tool call, and return the text that the model is shown for it."""
        dialogue.counts["tool_calls"] += 1
        text = as_text(outcome.value)
        if outcome.error:
            text = self._report_failure(dialogue, outcome)
        limit = self.cfg.max_tool_response_length
        return tools.shortened(text, limit, self.cfg.tool_response_truncate_side)

    def _report_failure(self, dialogue: Dialogue, outcome: Outcome) -> str:
        """Count a failed call, warn of the first of its kind, and return the text for the model."""
        dialogue.counts["timeouts" if outcome.timed_out else "errors"] += 1
        error = outcome.error
        kind, message = type(error).__name__, str(error)
        if isinstance(error, CallError):  # it was raised in a worker
            kind, message = error.kind, error.message
        description = f"{kind}: {message}"

        in_processes = self.cfg.isolation == "process"
        has_killed_worker = in_processes and (outcome.timed_out or isinstance(error, Crash))
        if has_killed_worker and dialogue.environment:
            dialogue.is_lost = True

        if kind not in self.errors_shown:  # the mistake may be the user's, and not the model's
            self.errors_shown.add(kind)
            effect = "Its conversation ends" if dialogue.is_lost else "The model is told"
            warning = (
                f"warning: a tool or the environment failed on {dialogue.prompt.origin} with "
                f"{description[:200]!r}. {effect}, and multi_turn/* counts such failures."
            )
            if not in_processes and (outcome.timed_out or "thread" in message):
                warning += " Calls share one interpreter: try rollout.multi_turn.isolation=process."
            say(warning)  # on whichever rank it happens
        return f"Error: {description}"

    # After the last turn

    def _finish(self, dialogue: Dialogue) -> None:
        if self.environments:
            dialogue.reward += self.environments.final_reward(dialogue)
        outcome = self._release(dialogue.key, dialogue.is_lost)
        if outcome.error:
            self._report_failure(dialogue, outcome)

    def _release(self, key: str, is_lost: bool = False) -> Outcome:
        """Close a dialogue's environment, and free its thread or process."""
        outcome = Outcome()
        if self.environments:
            outcome = self.environments.close(key, is_lost)
        self.isolation.release(key)
        return outcome

    def close_all_but(self, keys: Collection[str]) -> None:
        """Release the dialogues that have been dropped before their end: all but these."""
        held = set(self.isolation.keys())
        if self.environments:
            held.update(self.environments.instances)
        for key in held.difference(keys):
            self._release(key)

    def close(self) -> None:
        """End all threads and worker processes. Any later turn starts new ones."""
        self.turn_threads.close()
        self.turn_threads = Executor(MAX_THREADS)
        self.isolation.close()
