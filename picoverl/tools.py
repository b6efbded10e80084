"""The classes that tools are written with: see docs/multi-turn.md."""

import copy
import uuid
from dataclasses import dataclass
from typing import Any, Self, final


@final  # it is recognised by its name, which is all that comes back from a worker process
class BrokenToolError(Exception):
    """Raise this for a failure that is not the model's doing, so that its sample is not scored."""


class OpenAIFunctionToolSchema(dict[str, Any]):
    """A tool's JSON schema. As with verl's class, `schema.function.name` reads it too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        if isinstance(self[name], dict):
            return type(self)(self[name])
        return self[name]

    @classmethod
    def model_validate(cls, schema: dict[str, Any]) -> Self:
        return cls(schema)

    def model_dump(self, **_options: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self))


@dataclass
class ToolResponse:
    text: str | None = None


class BaseTool:
    """One instance serves all conversations. Each call runs `create`, `execute` and `release`."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema
        if not tool_schema:
            self.tool_schema = self.get_openai_tool_schema()
        self.name = self.tool_schema["function"]["name"]

    def get_openai_tool_schema(self) -> Any:
        """Return the schema. Override this if the YAML file gives none."""
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        """Prepare for one call, and return the id that `execute` and `release` will get."""
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **_: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        """Return the reply, a reward, and metrics. The metrics are ignored."""
        raise NotImplementedError(f"{type(self).__name__} has no execute")

    async def release(self, instance_id: str, **_: Any) -> None:
        """Clean up after a call. This runs even if `execute` has raised."""
