"""Tools as verl's classes, listed in a YAML file. Import these names from `picoverl.tools`."""

import copy
import functools
import inspect
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from picoverl import user_code
from picoverl.compose.interpolate import resolve
from picoverl.compose.values import plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, first_line

KEY = "rollout.multi_turn.tool_config_path"


class OpenAIFunctionToolSchema(dict[str, Any]):
    """A tool's JSON schema. As with verl's class, `schema.function.name` reads it too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return type(self)(self[name]) if isinstance(self[name], dict) else self[name]

    @classmethod
    def model_validate(cls, schema: dict[str, Any]) -> Self:
        return cls(schema)

    def model_dump(self, **_options: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self))


@dataclass
class ToolResponse:
    text: str | None = None


class BaseTool:
    """One object serves all conversations. Each call gets `create`, `execute` and `release`."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema["function"]["name"]

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **_: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        """The reply, a reward, and metrics, which are not kept."""
        raise NotImplementedError(f"{type(self).__name__} has no execute")

    async def release(self, instance_id: str, **_: Any) -> None:
        """Called even if `execute` has raised."""


class Reply(NamedTuple):
    text: str
    reward: float | None


_loaded: dict[str, dict[str, Any]] = {}  # by the file's path, and then by name


def load(path: str) -> dict[str, Any]:
    """The file's tools by name."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise ConfigError(f"{KEY}: there is no file {path}. Check the path.")
    entries = resolve(plain(YamlFile(file).tree)).get("tools")
    if not entries or not isinstance(entries, list):
        raise ConfigError(f"{KEY}: {path} needs a list `tools`, each with a class_name.")
    if str(file.resolve().parent) not in sys.path:
        sys.path.append(str(file.resolve().parent))
    made = [_made(entry, file, f"{KEY}: tool {i} of {path}") for i, entry in enumerate(entries, 1)]
    _loaded[path] = {tool.name: tool for tool in made}
    if len(_loaded[path]) < len(made):
        raise ConfigError(f"{KEY}: two tools of {path} have one name. Rename one.")
    return _loaded[path]


def _made(entry: Any, file: Path, where: str) -> Any:
    if not isinstance(entry, dict) or "." not in str(entry.get("class_name")):
        raise ConfigError(f"{where} needs a class_name, such as my_tools.Search.")
    options, schema = entry.get("config") or {}, entry.get("tool_schema")
    module, _, name = entry["class_name"].rpartition(".")
    if isinstance(options, dict) and options.get("type", "native") != "native":
        raise ConfigError(f"{where} has the type {options['type']}. Only native is supported.")
    beside = file.parent / f"{module}.py"
    cls = getattr(
        user_code.import_module(where, str(beside.resolve()) if beside.is_file() else module),
        name,
        None,
    )
    if not callable(getattr(cls, "execute", None)):
        raise ConfigError(f"{where}: {module} has no class {name} with a method execute.")
    try:
        tool = cls(config=options, tool_schema=schema and OpenAIFunctionToolSchema(schema))  # type: ignore[misc]
        tool.tool_schema["function"]["name"]
    except Exception as error:
        raise ConfigError(
            f"{where}: making {name} raised {type(error).__name__}: {first_line(error)}. "
            "It needs a tool_schema with a function's name."
        ) from None
    return tool


async def use(path: str, name: str, extra_info: dict[str, Any], /, **parameters: Any) -> Reply:
    tool = (_loaded.get(path) or load(path))[name]  # a worker process loads its own
    all_options = extra_info.get("tools_kwargs") or {}
    create_kwargs = copy.deepcopy(all_options.get(name, {}).get("create_kwargs") or {})
    instance, _ = await tool.create(create_kwargs=create_kwargs)
    execute = functools.partial(tool.execute, instance, parameters)
    if any(x.kind is x.VAR_KEYWORD for x in inspect.signature(tool.execute).parameters.values()):
        execute = functools.partial(execute, agent_data=SimpleNamespace(tools_kwargs=all_options))
    try:
        response, reward, _ = await execute()
    finally:
        await tool.release(instance)
    return Reply(response.text or "", None if reward is None else float(reward))
