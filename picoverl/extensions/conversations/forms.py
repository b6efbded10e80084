"""Finds the conversation and the template's inputs in a row, in the common layouts of data sets.

A bad row raises ValueError, and the caller adds the file and the row's number to the message.
"""

from typing import Any

from picoverl.errors import did_you_mean
from picoverl.prompts.rows import Row, as_messages, column, parse_nested
from picoverl.prompts.tokens import Messages

# The columns that make up a conversation: OpenAI's, ShareGPT's, Alpaca's, and TRL's.
LISTS = ("messages", "conversations", "conversation")
ALPACA = ("instruction", "output", "response")
COMPLETION = ("prompt", "completion")

AGENT_LOOPS = ("single_turn_agent", "tool_agent")  # verl's


def conversation(row: Row, key: str, system_prompt: str | None) -> Messages:
    """Return the complete conversation that SFT learns from. `key` is data.messages_key."""
    if key.lower() in LISTS and column(row, key) is None:
        key = _first_present(row, (*LISTS, "completion", "output", "response")) or key
    if column(row, key) is None:
        hint = did_you_mean(key, row)
        raise ValueError(f"column {key}, which data.messages_key names, is missing or null.{hint}")

    if key.lower() in ALPACA and column(row, "instruction") is not None:
        messages = _instruction(row) + _answer(row, _first_present(row, ALPACA[1:]) or "output")
    elif key.lower() in COMPLETION and column(row, "completion") is not None:
        messages = _prompt_and_completion(row)
    else:
        messages = _messages(row, key)
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError(f"column {key} has no assistant message, and so nothing to learn from")
    return as_messages(_with_system_column(messages, row), key, system_prompt, suffix=None)


def prompt(row: Row, key: str) -> Messages | None:
    """Return the prompt of a row in one of these layouts, or None. `key` is data.prompt_key."""
    if key == "prompt":
        key = _first_present(row, (*LISTS, "instruction")) or key
    if column(row, key) is None:
        return None
    if key.lower() == "instruction":
        return _with_system_column(_instruction(row), row)
    return _with_system_column(_messages(row, key), row)


def _first_present(row: Row, keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if column(row, key) is not None:
            return key
    return None


def _messages(row: Row, key: str) -> Messages:
    return as_messages(column(row, key), key, system_prompt=None, suffix=None)


def _instruction(row: Row) -> Messages:
    """Return Alpaca's earlier exchanges, and then its instruction and input as one message."""
    history = parse_nested(column(row, "history"), "history") or []
    if not isinstance(history, list) or not all(map(_is_pair_of_texts, history)):
        raise ValueError("column history must hold pairs of an instruction and a response")
    messages = []
    for instruction, response in history:
        messages.append({"role": "user", "content": instruction})
        messages.append({"role": "assistant", "content": response})

    texts = [_text(row, key) for key in ("instruction", "context", "input")]
    request = "\n\n".join(text for text in texts if text.strip())
    if not request:
        raise ValueError("column instruction is empty. Fill it, or delete the row")
    return [*messages, {"role": "user", "content": request}]


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _text(row: Row, key: str) -> str:
    """Return a column's text. JSON and Parquet may hold an answer like 42 as a number."""
    value = column(row, key)
    if isinstance(value, list | dict):
        raise ValueError(f"column {key} must hold text")
    return "" if value is None else str(value)


def _answer(row: Row, key: str) -> Messages:
    """Return the messages that answer a prompt. Text is one message of the assistant's."""
    value = column(row, key)
    if isinstance(value, int | float):
        value = str(value)
    return as_messages(value, key, system_prompt=None, suffix=None, role="assistant")


def _prompt_and_completion(row: Row) -> Messages:
    if column(row, "label") is False:  # TRL's unpaired preferences have this layout too
        raise ValueError("its label is false, which marks a bad completion. Delete such rows")
    context = _messages(row, "prompt")
    for message in context:
        if message["role"] == "assistant":  # only the completion is a demonstration
            message.setdefault("weight", 0)
    return context + _answer(row, "completion")


def _with_system_column(messages: Messages, row: Row) -> Messages:
    """Put the column `system` first, unless it only repeats the conversation's first message."""
    system = _text(row, "system") or _text(row, "system_prompt")
    first = messages[0]
    if not system.strip() or (first["role"] == "system" and system.strip() in first["content"]):
        return messages
    return [{"role": "system", "content": system}, *messages]


# Inputs of the template


def template_inputs(row: Row, tools_key: str | None, thinking_key: str | None) -> dict[str, Any]:
    """Return the chat template's arguments that a row sets for itself."""
    agent = column(row, "agent_name")
    if agent not in (None, "", *AGENT_LOOPS):
        raise ValueError(
            f"column agent_name is {agent!r}, and only {' and '.join(AGENT_LOOPS)} are known. "
            "Write that loop as rollout.multi_turn.environment, and drop or rename the column"
        )
    arguments = parse_nested(column(row, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise ValueError("column chat_template_kwargs must hold an object with named fields")
    inputs = dict(arguments)
    if agent == "single_turn_agent":  # in verl, this loop shows none of the run's tools
        inputs["tools"] = None
    if tools_key == "tools" and column(row, "tools") is None and column(row, "messages"):
        tools_key = "functions"  # its name in OpenAI's older files
    if tools_key and (tools := _tools(column(row, tools_key), tools_key)):
        inputs["tools"] = tools
    if thinking_key and column(row, thinking_key) not in (None, ""):
        inputs["enable_thinking"] = as_bool(column(row, thinking_key), f"column {thinking_key}")
    return inputs


def as_bool(value: Any, name: str) -> bool:
    """Read a yes or no in any of the types that files give it."""
    spelled = str(value).strip().lower()
    if spelled not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise ValueError(f"{name} is {str(value)[:40]!r}, and must be 0, 1, true or false")
    return spelled in ("true", "1", "1.0")


def _tools(cell: Any, key: str) -> list[dict[str, Any]]:
    """Return the tools' schemas, each wrapped as OpenAI's chat format and the templates have it."""
    listed = parse_nested(cell, key) or []
    if not isinstance(listed, list):
        listed = [listed]
    tools = []
    for entry in listed:
        tool = parse_nested(entry, key)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(
                f"column {key} must hold tools' schemas, each with a name. If it is not for the "
                "model to see, set data.tools_key=null"
            )
        function = {name: value for name, value in function.items() if name != "type"}
        if "parameters" in function:  # Parquet files often keep these as text
            function["parameters"] = parse_nested(function["parameters"], key)
        tools.append({"type": "function", "function": function})
    return tools
