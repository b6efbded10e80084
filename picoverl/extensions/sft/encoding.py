"""Tokenise a whole conversation, and find the tokens that belong to the assistant.

The template's text is tokenised once, as a whole, so the ids are those that the model will see in
use. A turn is found in that text by rendering it again with a marker in the turn's place.
"""

import os
from collections.abc import Collection
from typing import Any

from picoverl.prompts import tokens
from picoverl.prompts.tokens import Messages

_MARKER = "\ue000"  # a private-use character, which no template treats specially


def encode(
    messages: Messages, tokenizer: Any, options: dict[str, Any], stop_ids: Collection[int]
) -> tuple[list[int], list[bool]]:
    """Return the ids, and true for each token of an assistant's turn, its end token included."""
    options = options | {"add_generation_prompt": False}
    text = tokens.render(messages, tokenizer, options)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, spans = encoded["input_ids"], encoded["offset_mapping"]
    end_ids = set(stop_ids)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special:
            end_ids.add(token_id)

    is_assistant = [False] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        start, end = _span_of_turn(messages, turn, text, tokenizer, options)
        following = _first_token_after(end, text, spans)
        if following is not None and ids[following] in end_ids:
            end = spans[following][1]
        for index, (left, right) in enumerate(spans):
            if right > start and left < end:
                is_assistant[index] = True

        # If the template writes nothing after the last turn, the model must still learn to stop.
        is_last = turn == len(messages) - 1
        if is_last and following is None and tokenizer.eos_token_id is not None:
            ids.append(tokenizer.eos_token_id)
            is_assistant.append(True)

    bos = tokens.leading_ids(tokenizer)
    if ids[: len(bos)] == bos:
        return ids, is_assistant
    return bos + ids, [False] * len(bos) + is_assistant


def _span_of_turn(
    messages: Messages, turn: int, text: str, tokenizer: Any, options: dict[str, Any]
) -> tuple[int, int]:
    """Return where an assistant's turn starts and ends in `text`, the rendered conversation."""
    with_marker = list(messages)
    with_marker[turn] = {"role": "assistant", "content": _MARKER}
    marked_text = tokens.render(with_marker, tokenizer, options)
    start = len(os.path.commonprefix([text, marked_text]))
    common_suffix = os.path.commonprefix([text[start:][::-1], marked_text[::-1]])
    end = len(text) - len(common_suffix)

    # If possible, the turn starts where sampling would: right after the generation prompt.
    if turn > 0 and tokenizer.chat_template:
        history = messages[:turn]
        prompt = tokens.render(history, tokenizer, options | {"add_generation_prompt": True})
        has_generation_prompt = len(prompt) > len(tokens.render(history, tokenizer, options))
        if has_generation_prompt and text.startswith(prompt):
            start = len(prompt)
    return start, end


def _first_token_after(position: int, text: str, spans: list[tuple[int, int]]) -> int | None:
    """Return the index of the first token with more than white space after this position."""
    for index, (left, right) in enumerate(spans):
        if text[max(left, position) : right].strip():
            return index
    return None
