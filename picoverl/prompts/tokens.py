"""Turns messages into token ids, and ids back into text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jinja2

from picoverl.errors import first_line

if TYPE_CHECKING:
    from torch import Tensor

    from config import DataConfig

Messages = list[dict[str, Any]]
TextOrIds = TypeVar("TextOrIds", str, list[int])

DECODE_ROWS = 256  # decoded in one call; as Python lists, ids take far more memory than as tensors


def template_options(cfg: DataConfig, tools: list[Any]) -> dict[str, Any]:
    """Return the chat template's arguments, for `render`."""
    options = dict(cfg.apply_chat_template_kwargs)
    if tools:
        options["tools"] = tools
    if cfg.messages_key:  # in SFT, the conversation is complete
        options["add_generation_prompt"] = False
        options["continue_final_message"] = False
    elif cfg.continue_final_message:
        options["continue_final_message"] = True
    elif cfg.continue_final_message is not None:
        options.setdefault("continue_final_message", False)
    return options


def with_row_inputs(options: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """Add a row's own arguments of the template to the run's. Its tools join the run's tools."""
    merged = options | inputs
    if options.get("tools") and inputs.get("tools"):
        tools = [*options["tools"], *inputs["tools"]]
        by_name = {tool.get("function", tool)["name"]: tool for tool in tools}
        merged["tools"] = list(by_name.values())
    return merged


def is_plain(message: Any) -> bool:
    """Return whether a message is only a standard role and text, which every template takes."""
    if not isinstance(message, dict) or message.keys() != {"role", "content"}:
        return False
    if not isinstance(message["content"], str):
        return False
    if message["role"] == "assistant":  # a mark like </think> may have to become a field
        return "think>" not in message["content"] and "[/THINK]" not in message["content"]
    return message["role"] in ("system", "user")


def render(messages: Messages, tokenizer: Any, options: dict[str, Any]) -> str:
    """Return the text that the model continues. `options` go to the chat template."""
    if not tokenizer.chat_template:  # a base model
        return "\n\n".join(message.get("content", "") for message in messages)
    if not all(map(is_plain, messages)):
        from picoverl.extensions.conversations import spelling

        messages = spelling.of(tokenizer).apply(messages)
    return apply_template(messages, tokenizer, options)


def apply_template(messages: Messages, tokenizer: Any, options: dict[str, Any]) -> str:
    """Render messages that are spelled as the template expects. Raise ValueError if it fails."""
    continues = bool(options.get("continue_final_message")) and messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not continues, **options}
    options["continue_final_message"] = continues
    options["tokenize"] = False
    if _needs_content_parts(tokenizer, str(tokenizer.chat_template)):
        messages = list(map(_with_content_parts, messages))
    try:
        text = str(tokenizer.apply_chat_template(messages, **options))
        text.encode()  # JSON can hold half a surrogate pair, which a tokenizer cannot
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the chat template fails on its prompt: {first_line(error)}") from None
    if not text:
        raise ValueError("the chat template makes nothing of its prompt")
    return text


def _with_content_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if not isinstance(content, str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}


@functools.lru_cache(8)
def _needs_content_parts(tokenizer: Any, template: str) -> bool:
    """Return whether the template drops content that is a plain string, as some for images do.

    `template` is only part of the cache's key, since a tokenizer's template can be replaced.
    """
    probe = "\ue000"  # a private-use character, which no template writes by itself

    def keeps_probe(message: dict[str, Any]) -> bool:
        try:
            return probe in tokenizer.apply_chat_template([message], tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError):
            return False

    message = {"role": "user", "content": probe}
    return not keeps_probe(message) and keeps_probe(_with_content_parts(message))


def leading_ids(tokenizer: Any) -> list[int]:
    """Return [BOS] if this tokenizer starts a text with one, and otherwise []."""
    bos = [tokenizer.bos_token_id]
    if tokenizer("a")["input_ids"][:1] == bos:
        return bos
    return []


def encode(texts: list[str], tokenizer: Any) -> list[list[int]]:
    """Tokenise, with exactly one BOS if the model uses one, whether or not the text has it."""
    if not texts:
        return []
    bos = leading_ids(tokenizer)
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
    return [ids if ids[: len(bos)] == bos else bos + ids for ids in encoded]


def encode_enough(
    ids_of: Callable[[int], list[int]], limit: int, length: int
) -> tuple[list[int], bool]:
    """Tokenise just enough of a long text to be sure of `limit` tokens.

    `ids_of(size)` tokenises `size` of the text's `length` characters. Return the ids, and whether
    they cover the whole text. Cutting a text changes the tokens near the cut, so the piece grows
    until it has twice `limit` tokens.
    """
    size = 4 * limit
    ids = ids_of(size)
    while len(ids) <= 2 * limit and size < length:
        size *= 2
        ids = ids_of(size)
    return ids, size >= length


def encode_ends(text: str, tokenizer: Any, limit: int) -> list[int]:
    """Return the first and last `limit` tokens, without tokenising the middle of a huge text."""

    def start_ids(size: int) -> list[int]:
        return encode([text[:size]], tokenizer)[0]

    def end_ids(size: int) -> list[int]:
        return encode([text[-size:]], tokenizer)[0]

    start, is_whole = encode_enough(start_ids, limit, len(text))
    if is_whole and len(start) < 2 * limit:
        return start
    if is_whole:
        return start[:limit] + start[-limit:]
    end, _ = encode_enough(end_ids, limit, len(text))
    return start[:limit] + end[-limit:]


def decode(rows: Sequence[Tensor], tokenizer: Any, keep_special: bool = False) -> list[str]:
    """Return each row's text. Media, and ids that the model has and the tokenizer lacks, vanish."""
    skip_special = not keep_special
    texts = []
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # it skips unknown ids by itself
        for start in range(0, len(rows), DECODE_ROWS):
            chunk = [ids[ids >= 0].tolist() for ids in rows[start : start + DECODE_ROWS]]
            texts += backend.decode_batch(chunk, skip_special_tokens=skip_special)
    else:
        for ids in rows:
            known = ids[(ids >= 0) & (ids < len(tokenizer))]
            texts.append(tokenizer.decode(known.tolist(), skip_special_tokens=skip_special))
    return texts


def truncate(items: TextOrIds, limit: int, side: str, keep: int = 0) -> tuple[TextOrIds, TextOrIds]:
    """Cut at `side` to leave `limit` items, and return the parts before and after the cut.

    The first `keep` items always stay.
    """
    before = {"left": 0, "middle": limit // 2, "right": limit}[side]
    before = max(before, keep)
    after = limit - before
    return items[:before], items[len(items) - after :]
