"""Refuses the parts of rows and the data settings that would have no effect on the prompts."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import jinja2
import jinja2.meta

from picoverl.errors import ConfigError, did_you_mean
from picoverl.prompts import parts, tokens
from picoverl.prompts.rows import Row, column
from picoverl.prompts.tokens import Messages

if TYPE_CHECKING:
    from config import Config
    from picoverl.prompts.cache import PromptCache

# transformers acts on these arguments itself, so a template need not read them.
RENDERING_OPTIONS = {"add_generation_prompt", "continue_final_message", "chat_template"}
OPTIONAL_INPUTS = {"documents", "reasoning_effort"}
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # which plain Jinja lacks


class PromptRenderer:
    """Renders a prompt, and raises ValueError if the model would not be asked it as written."""

    def __init__(self, tokenizer: Any, may_drop_reasoning: bool, run_tools: list[Any]) -> None:
        self.tokenizer = tokenizer
        self.may_drop_reasoning = may_drop_reasoning
        self.run_tools = run_tools  # the multi-turn extension sees to it that these are shown
        self.good_shapes: set[int] = set()

    def cache_key(self) -> list[Any]:
        return [self.may_drop_reasoning]

    def text(self, messages: Messages, options: dict[str, Any], check: bool = True) -> str:
        text = tokens.render(messages, self.tokenizer, options)
        if not check:
            return text
        for part in self._lost_parts(messages, options, text):
            if part.kind != "reasoning":
                raise parts.refusal(part, messages)
            raise ValueError(
                f"the chat template leaves out {part.name}. To ask the prompt without it, set "
                "data.drop_earlier_reasoning=true. To keep it, set model.custom_chat_template"
            )
        if messages[-1]["role"] == "assistant" and options.get("continue_final_message") is None:
            raise ValueError(
                "the prompt ends with the assistant's message. If that is the answer, remove it, "
                "or fine-tune on it with data.messages_key. Otherwise set "
                "data.continue_final_message: true continues it, and false opens a new turn"
            )
        return text

    def _lost_parts(
        self, messages: Messages, options: dict[str, Any], text: str
    ) -> Iterator[parts.Part]:
        own_tools = [tool for tool in options.get("tools") or () if tool not in self.run_tools]
        if self.run_tools and not own_tools:
            options = options | {"tools": None}
        marked = parts.Marked(messages, options)
        if self.may_drop_reasoning:
            marked.parts = [part for part in marked.parts if part.kind != "reasoning"]
        if marked.shape not in self.good_shapes:
            marked_text = tokens.render(marked.messages, self.tokenizer, marked.options)
            yield from marked.dropped(lambda _: marked_text)
            self.good_shapes.add(marked.shape)
        yield from marked.edited(lambda _: text, str(self.tokenizer.chat_template))


@functools.lru_cache(8)
def _variables(template: str) -> set[str] | None:
    """Return the names that a template reads, or None if it cannot be parsed."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION_TAG.sub("", template))
        return jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError:
        return None


def template_variables(templates: str | dict[str, str] | None) -> set[str] | None:
    """Return the names that a tokenizer's templates read, or None if one cannot be parsed."""
    known: set[str] = set()
    for template in templates.values() if isinstance(templates, dict) else [templates or ""]:
        variables = _variables(str(template))
        if variables is None:
            return None  # rendering the first row reports that
        known |= variables
    return known


def check_template_arguments(arguments: dict[str, Any], tokenizer: Any) -> None:
    """Refuse the entries of data.apply_chat_template_kwargs that the template never reads."""
    key = "data.apply_chat_template_kwargs"
    if not arguments:
        return
    if not tokenizer.chat_template:
        raise ConfigError(
            f"{key}: the model has no chat template. Drop it, or set model.custom_chat_template."
        )
    known = template_variables(arguments.get("chat_template") or tokenizer.chat_template)
    if known is None:
        return
    known |= RENDERING_OPTIONS
    unread = [
        f"{key}.{name}: the chat template never reads it.{did_you_mean(name, known) or ' Drop it.'}"
        for name in arguments
        if name not in known
    ]
    if unread:
        raise ConfigError(*unread)


def checked_row_inputs(inputs: dict[str, Any], row: Row, tokenizer: Any) -> dict[str, Any]:
    """Return a row's arguments of the template, and refuse any that the template never reads."""
    known = template_variables(tokenizer.chat_template)
    if known is None:
        return inputs
    for name in inputs.keys() - {"tools"}:  # those are looked for in the rendered text
        if name not in known - RENDERING_OPTIONS - {"messages"}:
            fix = "set data.enable_thinking_key=null" if name == "enable_thinking" else "rename it"
            raise ValueError(f"the chat template never reads the row's {name}. Remove it, or {fix}")
    # Under a template that does not read them, columns with these names are only for the scorer.
    optional = {name: column(row, name) for name in known & OPTIONAL_INPUTS}
    return {name: value for name, value in optional.items() if value} | inputs


def unused_settings(config: Config, caches: Collection[PromptCache]) -> Iterator[str]:
    """Yield a message for each setting that was changed, and that applies to no row at all."""
    # A run that only validates has not read the training rows, which a setting may be meant for.
    has_all_rows = not config.trainer.val_only
    names = set().union(*(cache.column_names() for cache in caches))
    for key, name in _changed_column_settings(config):
        if key == "data.messages_key":  # each row has been held to it, in one of several layouts
            continue
        hint = did_you_mean(name, names)
        if (has_all_rows or hint) and not any(_has_column(cache, name) for cache in caches):
            yield (
                f"{key}: no row has a column {name}; there are {', '.join(sorted(names))}."
                f"{hint or ' Name one of those, or drop the setting.'}"
            )

    if config.data.system_prompt and has_all_rows:
        added = {"role": "system", "content": config.data.system_prompt}
        if not any(added in row["messages"] for cache in caches for row in cache.other_fields()):
            yield (
                "data.system_prompt is for rows without a system message, and every row has one. "
                "Remove theirs, or drop the setting."
            )


def _changed_column_settings(config: Config) -> Iterator[tuple[str, str]]:
    for section_name in ("data", "distillation"):
        section = getattr(config, section_name)
        for name, value in vars(section).items():
            if name.endswith("_key") and value and value != getattr(type(section), name, None):
                yield f"{section_name}.{name}", value


def _has_column(cache: PromptCache, name: str) -> bool:
    if name.lower() in map(str.lower, cache.column_names()):
        return True
    rows = (fields.get("columns") for fields in cache.other_fields())
    return "." in name and any(column(row, name) is not None for row in rows)
