"""Messages to token ids, and ids back to text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import jinja2
from torch import Tensor

from picoverl.errors import first_line
from picoverl.extensions.media import store
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import DataConfig

Cuttable = TypeVar("Cuttable", str, list[int])


def template_options(cfg: DataConfig, tools: list[Any]) -> dict[str, Any]:
    """For `render`. An older fork's settings lack the two that are looked up by name."""
    options = cfg.apply_chat_template_kwargs | ({"tools": tools} if tools else {})
    if getattr(cfg, "messages_key", None):
        return options | {"add_generation_prompt": False}
    continues = getattr(cfg, "continue_final_message", False)
    return options | ({"continue_final_message": True} if continues else {})


def render(messages: Messages, tokenizer: Any, options: dict[str, Any]) -> str:
    """The text that the model continues. `options` go to the chat template."""
    if not tokenizer.chat_template:  # a base model
        return "\n\n".join(message.get("content", "") for message in messages)
    continues = bool(options.get("continue_final_message")) and messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not continues, **options, "tokenize": False}
    options["continue_final_message"] = continues
    if _needs_parts(tokenizer, str(tokenizer.chat_template)):
        messages = [_in_parts(message) for message in messages]
    try:
        text = str(tokenizer.apply_chat_template(messages, **options))
        text.encode()  # JSON can hold half a surrogate pair, which a tokenizer cannot
    except (jinja2.TemplateError, TypeError, UnicodeError) as error:
        raise ValueError(f"the chat template fails on its prompt: {first_line(error)}") from None
    if not text:
        raise ValueError("the chat template makes nothing of its prompt")
    return text


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message.get("content")
    return message | (
        {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else {}
    )


@functools.lru_cache(8)
def _needs_parts(tokenizer: Any, template: str) -> bool:
    """Some templates for pictures drop a message whose content is plain text."""

    def shows(message: dict[str, Any]) -> bool:
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            return "\ue000" in tokenizer.apply_chat_template([message], tokenize=False)
        return False

    message = {"role": "user", "content": "\ue000"}
    return not shows(message) and shows(_in_parts(message))


def leading_ids(tokenizer: Any) -> list[int]:
    """The BOS, if this tokenizer starts a text with one."""
    bos = [tokenizer.bos_token_id]
    return bos if tokenizer("a")["input_ids"][:1] == bos else []


def encode(texts: list[str], tokenizer: Any) -> list[list[int]]:
    """Exactly one BOS where the model uses one, whether or not its template writes it."""
    bos = leading_ids(tokenizer)
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
    return [ids if ids[: len(bos)] == bos else bos + ids for ids in encoded]


def encode_enough(ids_of: Callable[[int], list[int]], limit: int, length: int) -> tuple[list[int], bool]:
    """`ids_of` ever more of a text's `length` characters, and whether that was all of them.

    A cut changes the tokens near it, so this stops only at twice the `limit`.
    """
    size = 4 * limit
    while len(ids := ids_of(size)) <= 2 * limit and size < length:
        size *= 2
    return ids, size >= length


def encode_ends(text: str, tokenizer: Any, limit: int) -> list[int]:
    """Of a text far over `limit` tokens, only the first and the last `limit` are worked out."""
    head, is_whole = encode_enough(lambda size: encode([text[:size]], tokenizer)[0], limit, len(text))
    if is_whole:
        return head if len(head) < 2 * limit else head[:limit] + head[-limit:]
    tail, _ = encode_enough(lambda size: encode([text[-size:]], tokenizer)[0], limit, len(text))
    return head[:limit] + tail[-limit:]


def decode(rows: Sequence[Tensor], tokenizer: Any, keep_special: bool = False) -> list[str]:
    """A model may have more ids than its tokenizer. They read as nothing, as media do."""
    rows = [ids[ids >= 0] if store.has_media(ids) else ids for ids in rows]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        known = (ids[ids < len(tokenizer)].tolist() for ids in rows)
        return [tokenizer.decode(ids, skip_special_tokens=not keep_special) for ids in known]
    chunks = (rows[start : start + 256] for start in range(0, len(rows), 256))
    lists = ([ids.tolist() for ids in chunk] for chunk in chunks)
    return [
        x
        for each in lists
        for x in backend.decode_batch(each, skip_special_tokens=not keep_special)
    ]


def truncate(whole: Cuttable, limit: int, side: str, keep: int = 0) -> tuple[Cuttable, Cuttable]:
    """The `limit` items before and after a cut at that `side`. The first `keep` always stay."""
    head = max(keep, {"left": 0, "middle": limit // 2, "right": limit}[side])
    return whole[:head], whole[len(whole) - (limit - head) :]
