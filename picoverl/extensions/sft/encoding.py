"""A whole conversation as token ids, and which of them the assistant has said.

The template's text is tokenised once, as a whole, so the ids are those that the model will meet.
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
    """Each of the assistant's turns counts with the token that ends it."""

    def render(some: Messages, opens_a_turn: bool = False) -> str:
        return tokens.render(some, tokenizer, options | {"add_generation_prompt": opens_a_turn})

    text = render(messages)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, places = encoded["input_ids"], encoded["offset_mapping"]
    is_said = [False] * len(ids)
    enders = {*stop_ids, *(i for i, x in tokenizer.added_tokens_decoder.items() if x.special)}
    for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        marker = {"role": "assistant", "content": _MARKER}
        marked = render([*messages[:index], marker, *messages[index + 1 :]])
        start = len(os.path.commonprefix([text, marked]))
        end = len(text) - len(os.path.commonprefix([text[start:][::-1], marked[::-1]]))
        if index and tokenizer.chat_template:  # a turn starts where sampling it would have
            opening = render(messages[:index], opens_a_turn=True)
            opens = len(opening) > len(render(messages[:index]))
            start = len(opening) if opens and text.startswith(opening) else start
        later = (
            i for i, (left, right) in enumerate(places) if text[max(left, end) : right].strip()
        )
        closer = next(later, None)
        if closer is not None and ids[closer] in enders:
            end = places[closer][1]
        for i, (left, right) in enumerate(places):
            is_said[i] |= right > start and left < end
        if closer is None and index == len(messages) - 1 and tokenizer.eos_token_id is not None:
            ids, is_said = [*ids, tokenizer.eos_token_id], [*is_said, True]  # it wrote no end
    bos = tokens.leading_ids(tokenizer)
    bos = [] if ids[: len(bos)] == bos else bos
    return bos + ids, [False] * len(bos) + is_said
