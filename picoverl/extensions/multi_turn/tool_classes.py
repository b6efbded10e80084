"""Loads and calls tools in verl's form: subclasses of `picoverl.tools.BaseTool`, in a YAML file.

Worker processes import this module, so it must not import torch.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from picoverl import user_code
from picoverl.compose.interpolate import resolve
from picoverl.compose.values import plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, first_line
from picoverl.runner import user_imports
from picoverl.settings import secrets
from picoverl.tools import BrokenToolError, OpenAIFunctionToolSchema

KEY = "rollout.multi_turn.tool_config_path"

_loaded: dict[str, dict[str, Any]] = {}  # this process's tools, by the file's path and by name


class Reply(NamedTuple):
    text: str
    reward: float | None


def load(path: str) -> dict[str, Any]:
    """Make an instance of each tool in a YAML file, and return them by name."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise ConfigError(f"{KEY}: there is no file {path}. Check the path.")
    tree = plain(YamlFile(file).tree)
    secrets.interpolations_to_keep(tree)  # this keeps the environment's values out of messages
    entries = resolve(tree).get("tools")
    if not entries or not isinstance(entries, list):
        raise ConfigError(f"{KEY}: {path} needs a list `tools`, each with a class_name.")
    user_imports.add_folders(file.resolve())

    tools = {}
    for number, entry in enumerate(entries, start=1):
        tool = _make_tool(entry, file.parent, where=f"{KEY}: tool {number} of {path}")
        if tool.name in tools:
            raise ConfigError(f"{KEY}: two tools of {path} have one name. Rename one.")
        tools[tool.name] = tool
    _loaded[path] = tools
    return tools


def _make_tool(entry: Any, folder: Path, where: str) -> Any:
    if not isinstance(entry, dict) or "." not in str(entry.get("class_name")):
        raise ConfigError(f"{where} needs a class_name, such as my_tools.Search.")
    config = entry.get("config") or {}
    secrets.register(config)
    if isinstance(config, dict) and config.get("type", "native") != "native":
        raise ConfigError(f"{where} has the type {config['type']}. Only native is supported.")

    module_name, _, class_name = entry["class_name"].rpartition(".")
    file_in_folder = folder / f"{module_name}.py"
    if file_in_folder.is_file():
        module = user_code.load_module(where, str(file_in_folder.resolve()))
    else:
        module = user_code.import_module(where, module_name)
    tool_class: Any = getattr(module, class_name, None)
    if not callable(getattr(tool_class, "execute", None)):
        raise ConfigError(
            f"{where}: {module_name} has no class {class_name} with a method execute."
        )

    schema = entry.get("tool_schema")
    try:
        tool = tool_class(config=config, tool_schema=schema and OpenAIFunctionToolSchema(schema))
        tool.tool_schema["function"]["name"]  # fail here, if the class has not read it
    except Exception as error:
        raise ConfigError(
            f"{where}: making {class_name} raised {type(error).__name__}: {first_line(error)}. "
            "It needs a tool_schema with a function's name."
        ) from None
    return tool


async def call(path: str, name: str, extra_info: dict[str, Any], /, **parameters: Any) -> Reply:
    """Run a tool's `create`, `execute` and `release`. `extra_info` is that of the prompt's row."""
    tool = _loaded[path][name]
    tools_kwargs = extra_info.get("tools_kwargs") or {}
    extras = {}
    if user_code.accepted_names(tool.execute, ["agent_data"]):
        extras["agent_data"] = SimpleNamespace(tools_kwargs=tools_kwargs)

    with _blaming_the_tool("create"):
        create_kwargs = (tools_kwargs.get(name) or {}).get("create_kwargs") or {}
        instance_id, _ = await tool.create(create_kwargs=copy.deepcopy(create_kwargs))
    try:
        result = await tool.execute(instance_id, parameters, **extras)
    finally:
        with _blaming_the_tool("release"):
            await tool.release(instance_id)

    with _blaming_the_tool("reading (ToolResponse, reward, metrics) from execute"):
        response, reward, _ = result
        if reward is not None:
            reward = float(reward)
            if not math.isfinite(reward):
                raise ValueError(f"the reward is {reward}")
        return Reply(response.text or "", reward)


@contextmanager
def _blaming_the_tool(what: str) -> Iterator[None]:
    """Mark a failure as the tool's own. Only `execute` gets what the model wrote."""
    try:
        yield
    except Exception as error:
        raise BrokenToolError(f"{what} raised {type(error).__name__}: {error}") from error
