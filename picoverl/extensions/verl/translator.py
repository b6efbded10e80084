"""Puts each assignment into our spelling, or sets it aside if it is for no setting of ours."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from picoverl.compose.composer import Assignment, Composer
from picoverl.compose.values import Bare, Keys, dotted, plain
from picoverl.extensions.verl import merged, names, tables
from picoverl.settings.schema import Setting, to_tree

_REFERENCE = re.compile(r"(?<!\\)(\$\{(?:oc\.select:)?)(\.*)([\w.]+)")


class Translator:
    """Translates one command line and its files.

    `assignments` are all that they make, in order: one key's meaning can depend on the others.
    """

    def __init__(
        self, settings: Mapping[str, Setting], assignments: Sequence[Assignment], config_dir: Path
    ) -> None:
        self.settings = settings
        self.our_keys = set()  # of settings and of sections
        self.fork_dicts: tuple[str, ...] = ()  # dict settings that a fork added under verl's names
        for key, setting in settings.items():
            if setting.accepts(dict) and names.class_of(key) != "same":
                self.fork_dicts += (f"{key}.",)
            while key:
                self.our_keys.add(key)
                key = key.rpartition(".")[0]

        self.last_values = {assignment.key: assignment.value for assignment in assignments}
        self.sft_engine = self.find_sft_engine()
        outside = [item for item in assignments if not item.is_from(config_dir)]
        # verl's files name its classes, and state every default before a project changes any.
        self.from_verls_files: dict[str, Assignment] = {}
        if any(item.file and _names_verls_class(item) for item in outside):
            self.from_verls_files = {item.key: item for item in reversed(outside) if item.file}

        # These have our names for the keys.
        self.spellings: dict[str, set[str]] = defaultdict(set)
        self.chosen_at: dict[str, int] = {}  # the position of the user's last assignment
        self.left_to_us: list[str] = []
        for position, assignment in enumerate(outside):
            key = self.rename(assignment.key)
            self.spellings[key].add(assignment.key)
            if self.is_verls_default(assignment, tables.DROPPED_DEFAULTS):
                if not self.is_our_default(key, assignment.value):
                    self.left_to_us.append(key)
            elif not self.is_verls_default(assignment, tables.KEPT_DEFAULTS):
                self.chosen_at[key] = position
        self.set_aside: dict[str, merged.SetAside] = {}
        self.other_loggers: dict[str, None] = {}  # an ordered set

    def find_sft_engine(self) -> str | None:
        """Return the engine of verl's SFT command, or None if this is not that command."""
        keys = self.last_values.keys() - self.our_keys
        if all(names.ppo_name(key, "fsdp") == key for key in keys):
            return None
        is_rl = any(names.matches(tables.ONLY_FOR_RL, key) for key in self.last_values)
        if is_rl and not plain(self.last_values.get("data.messages_key")):
            return None  # so optim.lr is a slip for actor.optim.lr
        if "Mcore" in str(self.last_values.get("engine._target_")):  # that file has no strategy
            return "megatron"
        return str(plain(self.last_values.get("engine.strategy", "fsdp")))

    @property
    def base_configs(self) -> list[str]:
        """Return the files in configs/ that lie under this command."""
        return ["verl/sft_defaults"] if self.sft_engine else []

    def rename(self, key: str) -> str:
        if names.without_prefix(key).startswith(self.fork_dicts):
            return names.without_prefix(key)
        if self.sft_engine and key not in self.our_keys:
            key = names.ppo_name(key, self.sft_engine)
        return names.our_name(key, self.our_keys)

    def translate(self, assignment: Assignment) -> Assignment | None:
        """Return an assignment in our spelling, or None if it sets none of our settings."""
        if assignment.keys[-1] == "_target_":  # the loader refuses a class that is not verl's
            return None if _names_verls_class(assignment) else assignment
        key = self.rename(assignment.key)
        translated = replace(assignment, value=self.translate_value(assignment, assignment.value))
        if key != assignment.key:
            translated = replace(translated, keys=tuple(key.split(".")))
        if self.is_verls_default(assignment, tables.DROPPED_DEFAULTS):
            return None
        is_example = self.is_verls_default(assignment, tables.EXAMPLE_PATHS)
        if is_example and not os.path.exists(os.path.expanduser(plain(assignment.value))):
            return None

        has_no_setting = names.class_of(key, self.our_keys) != "same"
        if has_no_setting and not key.startswith(self.fork_dicts):
            self.set_aside[key] = merged.SetAside(translated, assignment.key)
            return None
        if self.is_unset(assignment, translated):
            return None
        if key == "trainer.logger":
            return replace(translated, value=self.without_other_loggers(translated.value))
        return translated

    def translate_value(self, assignment: Assignment, value: Any) -> Any:
        """Return a value in our spelling, and with our names inside its interpolations."""
        if isinstance(value, list):
            return [self.translate_value(assignment, item) for item in value]
        key, text = self.rename(assignment.key), plain(value)
        is_our_choice = key in self.settings and text in self.settings[key].choices
        if is_our_choice or not isinstance(text, str):
            return value

        def translate_reference(match: re.Match[str]) -> str:
            opening, dots, target = match.groups()
            if dots and key == assignment.key:
                return match[0]
            section: Keys = assignment.keys[: -len(dots)] if dots else ()
            return opening + self.rename(dotted((*section, target)))

        translated = _REFERENCE.sub(translate_reference, text)
        for keys, spellings in tables.RENAMED_VALUES.items():
            if names.matches(keys, key):
                translated = spellings.get(translated, translated)
        if translated == text:
            return value
        return Bare(translated, translated)

    def is_verls_default(self, assignment: Assignment, defaults: tables.Values) -> bool:
        """Return whether one of verl's own files assigns one of these defaults."""
        if self.from_verls_files.get(assignment.key) != assignment:
            return False
        return names.is_listed(self.rename(assignment.key), plain(assignment.value), defaults)

    def is_our_default(self, key: str, value: Any) -> bool:
        return key in self.settings and plain(value) == to_tree(self.settings[key].default)

    def is_unset(self, given: Assignment, translated: Assignment) -> bool:
        """Return whether an assignment only holds a place, and so must not overwrite anything."""
        key = translated.key
        is_renamed = key != names.without_prefix(given.key)
        last_value = self.last_values.get(given.key)
        is_null = last_value is not None and plain(last_value) is None
        if is_null and (is_renamed or names.matches(tables.NULL_IS_ABSENT, key)):
            return True
        if names.is_listed(given.key, plain(last_value), tables.UNSET_SYNONYMS):
            return True
        reference = _REFERENCE.match(str(plain(translated.value)))
        if is_renamed and reference and reference[3] == key:  # one name follows another
            return True
        # A file may have all of verl's names for a setting, of which the user has changed one.
        if given.file and len(self.spellings[key]) > 1:
            may_restate = is_renamed or self.from_verls_files.get(given.key) == given
            return may_restate and self.is_our_default(key, last_value)
        return False

    def without_other_loggers(self, value: Any) -> Any:
        loggers = value if isinstance(value, list) else [value]
        ours = self.settings["trainer.logger"].choices
        kept = []
        for logger in loggers:
            if plain(logger) in tables.OTHER_LOGGERS and plain(logger) not in ours:
                self.other_loggers[plain(logger)] = None
            else:
                kept.append(logger)
        if kept == loggers:
            return value
        return kept

    def finish(self, composer: Composer) -> merged.Outcome:
        """Apply and judge what was set aside, now that the composer has merged everything."""
        return merged.Review(self, composer).run()

    def only_restates(self, assignment: Assignment) -> bool:
        """Return whether a translated assignment is a default of verl's, and no user's choice."""
        if not (self.from_verls_files and assignment.file):
            return False
        value = plain(assignment.value)
        return "${" in str(value) or names.is_listed(assignment.key, value, tables.KEPT_DEFAULTS)


def _names_verls_class(assignment: Assignment) -> bool:
    return assignment.keys[-1] == "_target_" and str(plain(assignment.value)).startswith("verl.")
