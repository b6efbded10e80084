"""Tools, their schemas, and the calls that a message makes. This is also `picoverl.tools`."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformers.utils import chat_template_utils as templates

from picoverl import user_code
from picoverl.errors import ConfigError, first_line
from picoverl.extensions.multi_turn import arguments
from picoverl.extensions.multi_turn import tool_classes
from picoverl.extensions.multi_turn.syntaxes import SYNTAXES, Syntax, ToolCall
from picoverl.extensions.multi_turn.tool_classes import BaseTool as BaseTool
from picoverl.extensions.multi_turn.tool_classes import OpenAIFunctionToolSchema as OpenAIFunctionToolSchema
from picoverl.extensions.multi_turn.tool_classes import ToolResponse as ToolResponse
from picoverl.prompts import tokens

KEY = "rollout.multi_turn.function_tool_path"

# Goes in front of a chat template that ignores `tools`, and describes them in the system message.
_PRELUDE = r"""{%- if tools -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- set system_text -%}
{{ messages[0].content ~ '\n\n' if has_system else '' }}You can use these tools:
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}To use one, write CALL_FORM and stop.
{%- endset -%}
{%- set others = messages[1:] if has_system else messages -%}
{%- set messages = [{'role': 'system', 'content': system_text}] + others -%}
{%- endif -%}"""


def prelude(syntax: Syntax) -> str:
    return _PRELUDE.replace("CALL_FORM", syntax.form)


class BadCall(Exception):
    """A call that cannot be made. The arguments are what to count it as, and what to reply."""


class Tools:
    """Every public function that the file itself defines, and whatever is added."""

    def __init__(self, path: str | None = None) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.schemas: list[Any] = []
        self.syntax = SYNTAXES["hermes"]
        if path is None:
            return
        module = user_code.load_module(KEY, path)
        for name, value in vars(module).items():
            is_function = inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
            is_own = is_function and value.__module__ == module.__name__ and name == value.__name__
            if is_own and not name.startswith("_"):
                self.add(KEY, schema_of(KEY, value), value)
        if not self.functions:
            raise ConfigError(f"{KEY}: {path} defines no public function. Write one there.")

    def add(self, key: str, schema: Any, function: Callable[..., Any]) -> None:
        """`key` is the setting that brings it."""
        if (name := schema["function"]["name"]) in self.functions:
            raise ConfigError(f"{key}: there is another tool named {name}. Rename one.")
        self.functions[name] = function
        self.schemas.append(schema)

    def add_classes(self, path: str) -> None:
        for name, tool in tool_classes.load(path).items():
            function = functools.partial(tool_classes.use, path, name)
            self.add(tool_classes.KEY, json.loads(json.dumps(tool.tool_schema)), function)

    def bound(
        self, calls: Sequence[ToolCall | None], most: int
    ) -> Iterator[Callable[[], Any] | BadCall]:
        for call in calls[:most]:
            if call is None:
                yield BadCall("malformed_calls", f"write a call as {self.syntax.form}")
            elif call.name in self.functions:
                yield self._with_arguments(call)
            else:
                yield BadCall("unknown_tools", f"the tools are {', '.join(self.functions)}")
        if len(calls) > most:
            yield BadCall("surplus_calls", f"at most {most} at a time; the others were not made")

    def _with_arguments(self, call: ToolCall) -> Callable[[], Any]:
        schema = self.schemas[list(self.functions).index(call.name)]
        declared, given = schema["function"].get("parameters", {}).get("properties", {}), {}
        for name, value in call.arguments.items():
            try:
                given[name] = arguments.typed(value, declared.get(name, {}))
            except TypeError as kinds:
                return functools.partial(_refuse, f"{name} must be of the type {kinds}")
        return functools.partial(self.functions[call.name], **given)


def _refuse(reason: str) -> None:
    """Fails as the tool itself does for an argument that it lacks."""
    raise TypeError(reason)


def schema_of(key: str, function: Callable[..., Any]) -> Any:
    try:
        return templates.get_json_schema(function)
    except (templates.DocstringParsingException, templates.TypeHintParsingException) as error:
        raise ConfigError(
            f"{key}: {first_line(error).rstrip('.')}. A tool needs type hints, and a docstring "
            "with an Args: section. Start a helper's name with an underscore."
        ) from None


def shortened(reply: str, limit: int, side: str) -> str:
    if len(reply) <= limit:
        return reply
    start, end = tokens.truncate(reply, limit, side)
    return "...".join(filter(None, [start, "(truncated)", end]))
