"""Tools: plain Python functions, their schemas, and calls to them in the Hermes format."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers.utils import chat_template_utils as templates

from picoverl import user_code
from picoverl.errors import ConfigError, first_line
from picoverl.prompts import tokens

KEY = "rollout.multi_turn.function_tool_path"
CALL_FORM = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

# Goes in front of a chat template that ignores `tools`, and describes them in the system message.
TEMPLATE_PRELUDE = r"""{%- if tools -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- set system_text -%}
{{ messages[0].content ~ '\n\n' if has_system else '' }}You can use these tools:
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}To use one, write CALL_FORM and stop.
{%- endset -%}
{%- set others = messages[1:] if has_system else messages -%}
{%- set messages = [{'role': 'system', 'content': system_text}] + others -%}
{%- endif -%}""".replace("CALL_FORM", CALL_FORM)


class BadCall(Exception):
    """A call that cannot be made. The arguments are what to count it as, and what to reply."""


class Tools:
    """Every public function that the file itself defines."""

    def __init__(self, path: str) -> None:
        module = user_code.load_module(KEY, path)
        self.functions = {
            name: value
            for name, value in vars(module).items()
            if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
            and value.__module__ == module.__name__
            and name == value.__name__
            and not name.startswith("_")
        }
        if not self.functions:
            raise ConfigError(f"{KEY}: {path} defines no public function. Write one there.")
        self.schemas = [_schema(function) for function in self.functions.values()]

    def calls_in(self, message: str, most: int) -> Iterator[Callable[[], Any] | BadCall]:
        bodies = re.findall(r"<tool_call>(.*?)(</tool_call>|\Z)", message, re.DOTALL)
        for body, closer in bodies[:most]:
            try:
                call = json.loads(body if closer else "")
                name, arguments = call["name"], call.get("arguments", {})
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if not (isinstance(name, str) and isinstance(arguments, dict)):
                    raise TypeError
            except (ValueError, KeyError, TypeError, RecursionError):
                yield BadCall("malformed_calls", f"write a call as {CALL_FORM}")
                continue
            if name in self.functions:
                yield functools.partial(self.functions[name], **arguments)
            else:
                yield BadCall("unknown_tools", f"the tools are {', '.join(self.functions)}")
        if len(bodies) > most:
            yield BadCall("surplus_calls", f"at most {most} at a time; the others were not made")


def _schema(function: Callable[..., Any]) -> Any:
    try:
        return templates.get_json_schema(function)
    except (templates.DocstringParsingException, templates.TypeHintParsingException) as error:
        raise ConfigError(
            f"{KEY}: {first_line(error).rstrip('.')}. A tool needs type hints, and a docstring "
            "with an Args: section. Start a helper's name with an underscore."
        ) from None


def shortened(reply: str, limit: int, side: str) -> str:
    if len(reply) <= limit:
        return reply
    start, end = tokens.ends(reply, limit, side)
    return "...".join(filter(None, [start, "(truncated)", end]))
