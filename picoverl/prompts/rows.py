"""Looks into a row as users write them: its columns, and its prompt as messages."""

from typing import Any

from picoverl.protocols import Messages


def column(row: Any, key: str) -> Any:
    """A dot reaches into a nested column. Case counts only where two columns differ by it."""
    if not isinstance(row, dict):
        return None
    if key in row:
        return row[key]
    alike = [value for name, value in row.items() if name.lower() == key.lower()]
    if len(alike) == 1:
        return alike[0]
    outer, _, inner = key.partition(".")
    return column(column(row, outer), inner) if inner else None


def as_messages(value: Any, key: str, system_prompt: str | None, suffix: str | None) -> Messages:
    """`value`, from the column `key`, is text or messages."""
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content", "" if "tool_calls" in message else None), str)
        for message in messages
    ):
        raise ValueError(f"column {key} must hold text, or messages with a role and text content")
    if not any(message.get("content", "").strip() for message in messages):
        raise ValueError(f"column {key} is empty. Fill it, or delete the row")
    messages = [dict(message) for message in messages]
    if suffix:
        from_user = [message for message in messages if message["role"] == "user"]
        (from_user or messages)[-1]["content"] += f" {suffix}"
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages
