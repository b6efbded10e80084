"""Brings a message into one plain form, whichever API or data set it was written for.

That form has a `role` and text `content`, and may have:
    reasoning_content  text
    tool_calls         [{"type": "function", "id": ..., "function": {"name", "arguments": {...}}}]
    media_parts        [[kind, source or None]], one for each tag like <image> that was a part
Any other field stays as it is.
"""

import json
import re
from typing import Any

from picoverl.prompts.parts import OTHER_FIELDS
from picoverl.prompts.rows import MEDIA_KINDS, parse_nested

Message = dict[str, Any]

ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
ROLES |= {role: role for role in ("system", "user", "assistant", "tool", "developer")}
# In a message with `role`, these may be the template's own roles. In ShareGPT's they never are.
SHAREGPT_ROLES = {"observation": "tool", "function_response": "tool", "function": "tool"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")


def in_plain_form(written: Any) -> Message:
    """Return a copy of a message in the plain form, or raise ValueError to say what is wrong."""
    if not isinstance(written, dict):
        raise ValueError("is not an object with a role and content")
    message = dict(written)
    if "role" not in message and "from" in message:
        _rename_sharegpt_fields(message)
    role = message.get("role")
    if not isinstance(role, str):
        raise ValueError("has no role")
    message["role"] = ROLES.get(role.strip().lower(), role)

    if role == "function_call":  # ShareGPT's role for a turn that only calls
        message["role"] = "assistant"
        _move_calls_from_content(message)
    if "function_call" in message:  # OpenAI's field before there were tool_calls
        message.setdefault("tool_calls", message.pop("function_call"))
    if calls := _calls(message.pop("tool_calls", None)):
        message["tool_calls"] = calls

    reasoning = [message.pop(name) for name in REASONING_FIELDS if name in message]
    if message.get("refusal") and not message.get("content"):  # OpenAI's field for declining
        message["content"] = message.pop("refusal")
    content = message.get("content")
    if content is None and not (calls or any(reasoning) or message.keys() & set(OTHER_FIELDS)):
        raise ValueError("has no content")
    if isinstance(content, list) and _are_parts(content, message["role"]):
        content = _joined(content, message, reasoning)
    elif content is not None and not isinstance(content, str):
        content = _as_text(content, message["role"])
    message["content"] = content or ""
    _tag_attachments(message)

    if not all(isinstance(text, str) for text in reasoning):
        raise ValueError("has reasoning that is not text")
    distinct = dict.fromkeys(text for text in reasoning if text.strip())  # servers repeat it
    if distinct:
        message["reasoning_content"] = "\n".join(distinct)
    elif message.get("reasoning_details") or message.get("thinking_blocks"):
        raise ValueError("has reasoning in an API's own blocks. Put its text in reasoning_content")
    return message


def _rename_sharegpt_fields(message: Message) -> None:
    role = str(message.pop("from"))
    message["role"] = SHAREGPT_ROLES.get(role.lower(), role)
    if "value" in message:
        message["content"] = message.pop("value")


# Content


def _are_parts(content: list[Any], role: str) -> bool:
    if role != "tool":
        return True
    if not content:
        return False
    # A tool may also have returned a list, as its result.
    return all(isinstance(part, dict) and _kind_of(part) is not None for part in content)


def _as_text(content: Any, role: str) -> str:
    """Write a number, or a tool's result of any type, as JSON."""
    if role != "tool" and not isinstance(content, int | float):
        raise ValueError("has content that is neither text nor a list of parts")
    return json.dumps(content, ensure_ascii=False)


def _kind_of(part: dict[str, Any]) -> str | None:
    """Return "text", "reasoning" or a kind of media for a part of the content, or else None."""
    name = str(part.get("type"))
    if name in TEXT_PARTS:
        return "text"
    if name in REASONING_PARTS:
        return "reasoning"
    kind = name.removeprefix("input_").removesuffix("_url")
    return kind if kind in MEDIA_KINDS else None


def _joined(parts: list[Any], message: Message, reasoning: list[Any]) -> str:
    """Return the parts' text, with a tag for each item of media. Reasoning is appended apart."""
    texts = []
    for part in parts:
        kind = _kind_of(part) if isinstance(part, dict) else None
        if kind in MEDIA_KINDS:
            texts.append(f"<{kind}>")
            message["media_parts"] = [*message.get("media_parts", []), [kind, _source(part, kind)]]
            continue
        text = part.get(part["type"], part.get("text")) if kind else None
        if not isinstance(text, str):
            raise ValueError(f"has a part that is not text, reasoning or media: {str(part)[:80]}")
        if kind == "reasoning":
            reasoning.append(text)
        else:
            texts.append(text)
    return "".join(texts)


def _source(part: dict[str, Any], kind: str) -> Any:
    """Return the item that a part holds, or None if the part only marks the place of one."""
    fields = {name: value for name, value in part.items() if name not in ("type", "text", "index")}
    source = fields.pop(part["type"], None) or fields.pop("url", None) or fields.pop(kind, None)
    if isinstance(source, dict) and "url" in source:
        source = source["url"]
    if isinstance(source, dict) and "data" in source:
        source = f"data:;base64,{source['data']}"
    if source and fields:  # such as a video's frame rate
        return {kind: source, **fields}
    return source or fields or None


def _tag_attachments(message: Message) -> None:
    """Turn a field like `images`, as Ollama's messages have, into media before the text."""
    for kind in MEDIA_KINDS:
        attached = message.pop(f"{kind}s", None) or []
        if not isinstance(attached, list):
            attached = [attached]
        if not attached:
            continue
        message["media_parts"] = [[kind, source] for source in attached] + message.get(
            "media_parts", []
        )
        if f"<{kind}>" not in message["content"]:
            message["content"] = f"<{kind}>" * len(attached) + message["content"]


# Calls


def _move_calls_from_content(message: Message) -> None:
    """Read a ShareGPT turn that holds calls as JSON, after any reasoning."""
    content = message.pop("content", None)
    if isinstance(content, str):
        reasoning, closer, content = content.rpartition("</think>")
        message["content"] = reasoning + closer
        content = re.sub(r"^\s*<tool_call>|</tool_call>\s*$", "", content)
    message["tool_calls"] = content


def _calls(written: Any) -> list[dict[str, Any]]:
    listed = _from_json(written, "tool calls") or []
    if not isinstance(listed, list):
        listed = [listed]
    calls = []
    for entry in listed:
        call = _from_json(entry, "a tool call")
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("has a tool call without a name")
        arguments = next((function[name] for name in ARGUMENT_FIELDS if name in function), None)
        arguments = _from_json(arguments, "a call with arguments") or {}
        if not isinstance(arguments, dict):
            raise ValueError("has a call whose arguments are not an object with named fields")
        function = {"name": function["name"], "arguments": arguments}
        identified = {"id": str(call["id"])} if "id" in call else {}
        calls.append({"type": "function", **identified, "function": function})
    return calls


def _from_json(value: Any, what: str) -> Any:
    """Parse a value that is stored as text. Unlike a column's, its nulls are meant, and stay."""
    if not isinstance(value, str) or not value.strip():
        return value or None
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        try:
            parsed = parse_nested(value, what)  # as Python prints it
        except ValueError:
            parsed = value
    if parsed == value:
        raise ValueError(f"has {what} that cannot be read as JSON: {value[:80]!r}")
    return _from_json(parsed, what) if isinstance(parsed, str) else parsed
