"""Refuses the messages and the data settings that would otherwise have no effect on the prompts."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import jinja2
import jinja2.meta

from picoverl.errors import ConfigError, did_you_mean
from picoverl.prompts import tokens
from picoverl.prompts.rows import column
from picoverl.prompts.tokens import Messages

if TYPE_CHECKING:
    from config import Config
    from picoverl.prompts.cache import PromptCache

ASSISTANT_ROLES = ("assistant", "gpt", "model")  # the others are ShareGPT's and Gemini's names
# transformers acts on these arguments itself, so a template need not read them.
RENDERING_OPTIONS = {"add_generation_prompt", "continue_final_message", "chat_template"}
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # which plain Jinja lacks


class MessageCheck:
    """Raises ValueError for a prompt that the model would not be asked as it is written."""

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.good_shapes: set[str] = set()

    def __call__(self, messages: Messages) -> None:
        # A template may edit a message's text, so look for markers in place of the texts. That
        # also lets one rendering answer for all the prompts with the same roles.
        marked = []
        for number, message in enumerate(messages, start=1):
            if message.get("content", "").strip():
                message = message | {"content": f"marker{number}end"}
            marked.append(message)
        shape = repr([(each["role"], each.get("content"), sorted(each)) for each in marked])
        if shape not in self.good_shapes:
            self._check_all_are_written(marked)
            self._check_last_role(messages[-1]["role"])
            self.good_shapes.add(shape)

    def _check_all_are_written(self, marked: Messages) -> None:
        text = tokens.render(marked, self.tokenizer, self.options).lower()
        for number, message in enumerate(marked, start=1):
            if message.get("content", "").strip() in text:
                continue
            role = message["role"]
            fix = "Merge it into another message"
            if role == "system":
                fix = "Move its text, or data.system_prompt's, into the user's message"
            elif role not in ("user", "assistant", "tool"):
                fix = "Give it the role system, user, assistant or tool"
            raise ValueError(
                f"the chat template leaves out message {number}, whose role is {role!r}. {fix}, "
                "or set model.custom_chat_template"
            )

    def _check_last_role(self, role: str) -> None:
        continues = self.options.get("continue_final_message")
        if continues is None and role.lower() in ASSISTANT_ROLES:
            raise ValueError(
                "the prompt ends with the assistant's message. If that is the answer, remove it, "
                "or fine-tune on it with data.messages_key. Otherwise set "
                "data.continue_final_message: true continues it, and false opens a new turn"
            )
        if continues and role.lower() in ASSISTANT_ROLES and role != "assistant":
            raise ValueError(f"data.continue_final_message needs the role assistant, not {role!r}")


def check_template_arguments(arguments: dict[str, Any], tokenizer: Any) -> None:
    """Refuse the entries of data.apply_chat_template_kwargs that the template never reads."""
    key = "data.apply_chat_template_kwargs"
    if not arguments:
        return
    if not tokenizer.chat_template:
        raise ConfigError(
            f"{key}: the model has no chat template. Drop it, or set model.custom_chat_template."
        )
    templates = arguments.get("chat_template") or tokenizer.chat_template
    known = set(RENDERING_OPTIONS)
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    for template in templates.values() if isinstance(templates, dict) else [str(templates)]:
        try:
            tree = environment.parse(_GENERATION_TAG.sub("", template))
            known |= jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError:
            return  # rendering the first row reports that
    unread = [
        f"{key}.{name}: the chat template never reads it.{did_you_mean(name, known) or ' Drop it.'}"
        for name in arguments
        if name not in known
    ]
    if unread:
        raise ConfigError(*unread)


def unused_settings(config: Config, caches: Collection[PromptCache]) -> Iterator[str]:
    """Yield a message for each setting that was changed, and that applies to no row at all."""
    # A run that only validates has not read the training rows, which a setting may be meant for.
    has_all_rows = not config.trainer.val_only
    names = set().union(*(cache.column_names() for cache in caches))
    for key, name in _changed_column_settings(config):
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
