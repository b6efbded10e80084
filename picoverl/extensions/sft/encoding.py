"""Turns a conversation into the sequences that SFT trains on.

Each of the assistant's turns is trained on as the model would have sampled it: after the prompt
that the chat template makes of the earlier messages, and up to the token that stops it. Turns share
a sequence as long as each prompt continues the last turn. A template that rewrites earlier turns,
as Qwen3's does when it drops their reasoning, starts a new one.
"""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from picoverl.errors import ConfigError
from picoverl.extensions.conversations import forms, spelling
from picoverl.prompts import parts, responses, tokens
from picoverl.prompts.parts import Options, Part
from picoverl.prompts.tokens import Messages

if TYPE_CHECKING:
    from data import Prompts
    from picoverl.models.source import ModelSource

# Data sets mark a turn that is not to be learnt with a 0 in one of these fields.
WEIGHT_FIELDS = (
    "weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale",
    "train", "training",
)  # fmt: skip
_MARKER = "\ue000"  # a private-use character, which no template treats specially
_ANSWER = {"role": "assistant", "content": _MARKER}


@dataclass
class Sequence:
    text: str
    turns: dict[int, slice]  # where each turn to learn is in the text, by its message's index


def is_wanted(message: dict[str, Any]) -> bool:
    """Return whether a message is a turn of the assistant's that its row does not exclude."""
    if message["role"] != "assistant":
        return False
    if "masked" in message and forms.as_bool(message["masked"], "a message's masked"):
        return False
    given = [name for name in WEIGHT_FIELDS if name in message]
    return all(forms.as_bool(message[name], f"a message's {name}") for name in given)


class Demonstrations:
    """Renders, checks and tokenises conversations for one model."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.good_shapes: set[int] = set()
        self.added_ids = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.content.strip():
                self.added_ids[token.content] = token_id
        self.stop_ids = list(stop_ids)
        if tokenizer.chat_template:
            self._add_ends_of_turns()
        self.stop = self._pattern_of(self.stop_ids)

    # The tokens that stop a turn

    def _pattern_of(self, ids: Collection[int]) -> re.Pattern[str]:
        texts = [text for text, token_id in self.added_ids.items() if token_id in ids]
        texts.sort(key=len, reverse=True)
        matches_nothing = "(?!)"
        return re.compile("|".join(map(re.escape, texts)) or matches_nothing)

    def _add_ends_of_turns(self) -> None:
        """Add the tokens with which the template ends a turn to the stop ids.

        A base model's template often ends turns with a token that the model does not stop at.
        If an answer is written "Hello<|im_end|>\\n", that token is <|im_end|>.
        """
        added = self._pattern_of(set(self.added_ids.values()))
        after_answer = self._example([_ANSWER], {}).partition(_MARKER)[2]
        ending = re.search(f"(?:{added.pattern})+", after_answer)
        if not ending:
            return
        marks = added.findall(ending[0])
        opens_next_turn = bool(after_answer[ending.end() :].strip())  # some templates always do
        if not self._pattern_of(self.stop_ids).search(self._between_turns("user")):
            self._stop_at_one_of(marks[:1] if opens_next_turn else marks)

        # A call may have its own ending, like <|call|>. One that stands between two calls is none.
        call = spelling.example_call()
        two_calls = call | {"tool_calls": call["tool_calls"] * 2}
        marks = added.findall(self._example([two_calls], {}).partition("probe7value")[2])
        if marks and marks.count(marks[-1]) == 1:
            self._stop_at_one_of(marks)

    def _example(self, after_question: Messages, options: Options, as_prompt: bool = False) -> str:
        """Render a question and these messages, or return "" if the template cannot."""
        try:
            return self._render([spelling.QUESTION, *after_question], options, as_prompt)
        except ValueError:
            return ""

    def _between_turns(self, next_role: str) -> str:
        """Return what the template writes between an answer and the next message's content."""
        text = self._example([_ANSWER, {"role": next_role, "content": _MARKER}], {})
        return text.partition(_MARKER)[2].rpartition(_MARKER)[0]

    def _stop_at_one_of(self, marks: list[str]) -> None:
        ids = [self.added_ids[mark] for mark in marks]
        if not set(ids) & set(self.stop_ids):
            self.stop_ids.append(ids[-1])

    # Text

    def _render(self, messages: Messages, options: Options, as_prompt: bool) -> str:
        if not messages:
            return ""
        options = options | {"add_generation_prompt": as_prompt, "continue_final_message": False}
        return tokens.render(messages, self.tokenizer, options)

    def sequences(self, messages: Messages, options: Options) -> list[Sequence]:
        """Return the texts that hold every wanted turn, each after its own prompt."""
        found: list[Sequence] = []
        for index, message in enumerate(messages):
            if not is_wanted(message):
                continue
            try:
                prompt, turn = self._prompt_and_turn(messages[: index + 1], options)
            except ValueError as error:
                if any(earlier["role"] == "user" for earlier in messages[:index]):
                    raise
                hint = f"No user speaks before message {index + 1}: try giving it the weight 0"
                raise ValueError(f"{str(error).rstrip('.')}. {hint}") from None
            turn = self._up_to_stop(turn, "tool" if "tool_calls" in message else "user")
            if not found or not prompt.startswith(found[-1].text):
                found.append(Sequence("", {}))
            found[-1].text = prompt + turn
            found[-1].turns[index] = slice(len(prompt), len(prompt) + len(turn))
        return found

    def _prompt_and_turn(self, messages: Messages, options: Options) -> tuple[str, str]:
        """Return the text before the last message, and that message as the template writes it.

        Usually the prompt, "<user>Hi<end><assistant>", is the start of the whole conversation,
        "<user>Hi<end><assistant>Hello<end>", and the turn is the rest.
        """
        *history, message = messages
        prompt = self._render(history, options, as_prompt=True)
        text = self._render(messages, options, as_prompt=False)
        if self._drops_reasoning(messages, options):
            return prompt, self._turn_with_reasoning(prompt, messages, options)
        if history and text.startswith(prompt):
            return prompt, text[len(prompt) :]

        # The two may differ in the history alone: Mistral's template shows the system message in
        # a prompt, and not before an answer. The turn then starts where an example's does.
        marked = self._render([*history, _ANSWER], options, as_prompt=False)
        example_prompt = self._example([], options, as_prompt=True)
        example = self._example([_ANSWER], options)
        if history and example_prompt and example.startswith(example_prompt):
            lead = example[len(example_prompt) :].partition(_MARKER)[0]
            before_turn = marked.rpartition(lead + _MARKER)[0]
            if before_turn and text.startswith(before_turn):
                return prompt, text[len(before_turn) :]

        # Otherwise the turn is in another mode than the prompt, as when it has no reasoning and the
        # prompt opens some. It starts where it differs from a turn with a marker as its content.
        header = os.path.commonprefix([text, marked])
        return header, text[len(header) :]

    def _drops_reasoning(self, messages: Messages, options: Options) -> bool:
        """Return whether the template leaves out the reasoning even of the last message."""
        *history, message = messages
        if not message.get("reasoning_content") and not responses.MARK.search(message["content"]):
            return False
        marked = parts.Marked([message], {}, word="last")  # the history may have markers too
        text = self._render(history + marked.messages, options, as_prompt=False)
        return any(part.kind == "reasoning" for part in marked.dropped(lambda _: text))

    def _turn_with_reasoning(self, prompt: str, messages: Messages, options: Options) -> str:
        """Write the last message's reasoning and content in, where the template cannot cut them."""
        *history, message = messages
        content = spelling.of(self.tokenizer).with_inline_reasoning(message)
        without_opening = self._render(history, options, as_prompt=False)
        opening = prompt[len(os.path.commonprefix([prompt, without_opening])) :]
        if marks := responses.MARK.findall(opening):
            if marks[-1] not in responses.CLOSERS:
                raise ValueError(
                    f"message {len(messages)} has reasoning, and the chat template is in a mode "
                    "without any. Turn that on in data.apply_chat_template_kwargs, or remove it"
                )
            content = content.lstrip().removeprefix(marks[-1])  # the prompt has opened the block
            content = content.removeprefix(opening.rpartition(marks[-1])[2])
        placeholder = message | {"content": _MARKER, "reasoning_content": ""}
        text = self._render([*history, placeholder], options, as_prompt=False)
        return content + text.rpartition(_MARKER)[2] if _MARKER in text else ""

    def _up_to_stop(self, turn: str, next_role: str) -> str:
        """End a turn with the token that stops it."""
        if stop := self.stop.search(turn):
            return turn[: stop.end()]
        # In GLM's template, that token is the role of the next message.
        if stop := self.stop.match(self._between_turns(next_role).lstrip()):
            return turn + stop[0]
        if not self.stop_ids:
            raise ValueError("the model has no token to stop at. Give its tokenizer an eos_token")
        return turn.rstrip() + (self.tokenizer.eos_token or self.tokenizer.decode(self.stop_ids[0]))

    # For the cache of prompts

    def cache_key(self) -> list[Any]:
        return self.stop_ids

    def text(self, messages: Messages, options: Options, check: bool = True) -> str:
        """Return the conversation's longest sequence. Raise ValueError if any part is lost."""
        sequences = self.sequences(messages, options)
        if not sequences:
            raise ValueError("its weights exclude every turn. Delete the row")
        for part in self._lost_parts(messages, options, sequences):
            raise parts.refusal(part, messages)
        texts = [sequence.text for sequence in sequences]
        if len(texts) == 1:
            return texts[0]
        return max(texts, key=lambda text: len(tokens.encode_ends(text, self.tokenizer, 2**20)))

    def _lost_parts(
        self, messages: Messages, options: Options, sequences: list[Sequence]
    ) -> Iterator[Part]:
        marked = parts.Marked(messages, options)
        last_turn = max(sequences[-1].turns)
        wanted = {index for sequence in sequences for index in sequence.turns}
        # What follows the last turn is the context of nothing, and a turn that is only context
        # may lose its reasoning, as it does when the model is used.
        marked.parts = [
            part
            for part in marked.parts
            if part.turn in wanted or (part.turn < last_turn and part.kind != "reasoning")
        ]
        for part in marked.parts:
            if part.turn in wanted and any(map(self._stops_early, part.texts)):
                raise ValueError(f"{part.name} holds a token at which the model stops. Remove it")
        if marked.shape not in self.good_shapes:
            yield from marked.dropped(_places(self.sequences(marked.messages, marked.options)))
            self.good_shapes.add(marked.shape)
        yield from marked.edited(_places(sequences), str(self.tokenizer.chat_template))

    def _stops_early(self, text: str) -> bool:
        stop = self.stop.search(text)
        return bool(stop and text[stop.end() :].strip())

    # Tokens

    def encode(self, messages: Messages, options: Options) -> list[tuple[list[int], list[bool]]]:
        """Return the ids of each sequence, and true for each of its tokens that is trained on."""
        bos = tokens.leading_ids(self.tokenizer)
        encoded = []
        for sequence in self.sequences(messages, options):
            ids, starts, ends = self._tokenise(sequence)
            mask = [False] * len(ids)
            for turn in sequence.turns.values():
                first = bisect.bisect_right(ends, turn.start)
                last = bisect.bisect_left(starts, turn.stop)
                mask[first:last] = [True] * (last - first)
            if ids[: len(bos)] != bos:
                ids, mask = bos + ids, [False] * len(bos) + mask
            encoded.append((ids, mask))
        return encoded

    def _tokenise(self, sequence: Sequence) -> tuple[list[int], list[int], list[int]]:
        """Return the ids, and where each token starts and ends in the text.

        A model samples after its prompt's own tokens, so no token may span the start of a turn.
        """
        text = sequence.text
        whole = self._tokenise_pieces(text, [])
        token_starts = set(whole[1])
        cuts = [turn.start for turn in sequence.turns.values() if turn.start not in token_starts]
        cuts = [cut for cut in cuts if text[cut - 1].isspace() or text[cut].isspace()]
        if not cuts:
            return whole
        in_pieces = self._tokenise_pieces(text, cuts)
        # Some tokenizers put a space before each piece, which would change the text.
        is_same = self.tokenizer.decode(in_pieces[0]) == self.tokenizer.decode(whole[0])
        return in_pieces if is_same else whole

    def _tokenise_pieces(
        self, text: str, cuts: list[int]
    ) -> tuple[list[int], list[int], list[int]]:
        ids, starts, ends = [], [], []
        for left, right in itertools.pairwise([0, *cuts, len(text)]):
            found = self.tokenizer(
                text[left:right], add_special_tokens=False, return_offsets_mapping=True
            )
            ids += found["input_ids"]
            starts += [left + start for start, _ in found["offset_mapping"]]
            ends += [left + end for _, end in found["offset_mapping"]]
        return ids, starts, ends

    def encode_within(
        self, prompts: "Prompts", messages: Messages, inputs: Options
    ) -> list[tuple[list[int], list[bool]]]:
        """Return what `encode` does, cut to the length limit as data.truncation says."""
        limit = prompts.cfg.max_prompt_length  # under SFT, this includes max_response_length
        # A row that passed the check of its length may have gained a token at a turn's start.
        may_cut = prompts.cfg.truncation != "error" and not prompts.cfg.filter_overlong_prompts
        options = tokens.with_row_inputs(prompts.cache.options, inputs)
        encoded = []
        for ids, mask in self.encode(messages, options):
            if may_cut and len(ids) > limit:
                positions = list(range(len(ids)))
                side = prompts.cfg.truncation
                head, tail = tokens.truncate(positions, limit, side, len(prompts.bos))
                ids = [ids[position] for position in head + tail]
                mask = [mask[position] for position in head + tail]
            if any(mask[1:]):  # nothing predicts the first token
                encoded.append((ids, mask))
        return encoded


def for_policy(policy: "ModelSource") -> Demonstrations:
    """Return a policy's demonstrations, and have the policy and its export stop where they do."""
    demonstrations = Demonstrations(policy.tokenizer, policy.stop_ids)
    if demonstrations.stop_ids != policy.stop_ids:
        policy.generation_config.eos_token_id = demonstrations.stop_ids
    return demonstrations


def check_truncation(prompts: "Prompts", overlong: Iterable[int]) -> None:
    """Refuse a row of which data.truncation leaves no token to learn from."""
    demonstrations = prompts.cache.renderer
    assert isinstance(demonstrations, Demonstrations)
    for row in map(prompts.cache.row, overlong):
        if not demonstrations.encode_within(
            prompts, row["messages"], row.get("template_inputs", {})
        ):
            raise ConfigError(
                f"{row['origin']}: data.truncation={prompts.cfg.truncation} cuts away all that the "
                "assistant says. Raise data.max_prompt_length, or set data.filter_overlong_prompts."
            )


def _places(sequences: list[Sequence]) -> Callable[[Part], str]:
    """Return a function that gives the text in which a part must be: its turn, or any context."""
    turns = {}
    for sequence in sequences:
        for index, turn in sequence.turns.items():
            turns[index] = sequence.text[turn]
    everything = "\n".join(sequence.text for sequence in sequences)
    return lambda part: turns.get(part.turn, everything)
