"""Compose YAML files as Hydra does: `defaults` lists, packages, merging and overrides.

`compose` merges the files that the root's `defaults` list leads to, in order, and then applies
the overrides. `resolve` fills in each `${...}` afterwards.

The words are Hydra's. A *group* is a folder, an *option* is a file in it, and a *package* is the
place in the tree where a file's content goes. See https://hydra.cc/docs/advanced/defaults_list/.
"""

import copy
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from picoverl.compose.interpolate import resolve
from picoverl.compose.values import (
    MAX_DEPTH,
    Keys,
    dotted,
    leaves,
    merge,
    parse_value,
    plain,
    under,
)
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, did_you_mean

MAX_FILES = 256
OVERRIDE = re.compile(r"(\+\+|\+|~|)([A-Za-z_][\w./@-]*)(?:=(.*))?", re.DOTALL)


def compose(
    config_dir: str | Path, config_name: str, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the tree that Hydra makes of these files and overrides, before interpolation."""
    composer = Composer([Path(config_dir)])
    composer.add(config_name, [Override.parse(text) for text in overrides])
    tree: dict[str, Any] = plain(composer.tree)
    return tree


@dataclass(frozen=True)
class Override:
    """An argument such as `key=value`, `+key=value` or `~key`."""

    action: str  # "" sets, "+" adds, "++" does either, "~" deletes
    key: str
    value: Any  # None only for a `~key` that names no value
    where: str  # the argument as it was typed, for messages

    @classmethod
    def parse(cls, text: str) -> "Override":
        match = OVERRIDE.fullmatch(text)
        if match:
            action, key, value = match.groups()
            if value is not None:
                return cls(action, key, parse_value(value), text)
            if action == "~":
                return cls(action, key, None, text)
        raise ConfigError(f"Cannot read the argument {text!r}. Write key=value.")


@dataclass(frozen=True)
class Assignment:
    """A value that a file or an argument gave to a key."""

    keys: Keys
    value: Any
    where: str  # a file and line, or an argument
    file: Path | None = None

    @property
    def key(self) -> str:
        return dotted(self.keys)

    def is_from(self, folder: Path) -> bool:
        """Return whether a file in this folder made the assignment."""
        return self.file is not None and self.file.is_relative_to(folder)


@dataclass(frozen=True)
class _Entry:
    """An item of a `defaults` list: `group: option`, or an included file if not `is_choice`."""

    group: str  # a folder, from the config root
    option: Any
    package: str  # where the content goes, from the tree's root
    where: str
    has_explicit_package: bool = False  # an @package, which wins over the file's header
    is_choice: bool = False
    is_optional: bool = False
    is_override: bool = False

    @property
    def key(self) -> str:
        """Return the name by which an override refers to this choice."""
        if self.package == self.group.replace("/", "."):
            return self.group
        return f"{self.group}@{self.package or '_global_'}"


def _parse_entry(item: Any, folder: str, package: str, where: str) -> _Entry:
    """Read an item of `defaults`, in a file that is in `folder` and goes to `package`."""
    head, option = item, None
    is_choice = isinstance(item, dict) and len(item) == 1
    if is_choice:
        [(head, option)] = item.items()
    match = re.fullmatch(r"((?:optional +|override +)*)([^@\s]+)(?:@(\S*))?", str(head))
    if not match or not isinstance(head, str):
        raise ConfigError(f"{where}: cannot read {item!r} in defaults. Write `group: option`.")
    keywords, group, inner_package = match.groups()
    if not is_choice:
        group, option = posixpath.split(group)
    has_explicit_package = inner_package is not None
    if not has_explicit_package:
        inner_package = group.strip("/").replace("/", ".")
    group = posixpath.normpath(posixpath.join("/", folder, group)).strip("/")
    return _Entry(
        group,
        option,
        _join_packages(package, inner_package, group),
        where,
        has_explicit_package=has_explicit_package,
        is_choice=is_choice,
        is_optional="optional" in keywords,
        is_override="override" in keywords,
    )


def _join_packages(parent: str, child: str, group: str) -> str:
    """Join two packages, and apply Hydra's keywords `_group_`, `_global_` and `_here_`."""
    path = f"{parent}.{child}".replace("_group_", group.replace("/", "."))
    parts = path.rpartition("_global_")[2].split(".")
    return ".".join(part for part in parts if part not in ("", "_here_"))


def _header_package(text: str) -> str | None:
    """Return the `# @package` of a file. An ordinary comment or a setting ends the header."""
    for line in filter(str.strip, text.splitlines()):
        header = re.fullmatch(r"\s*#\s*@(\w+):?\s+(\S+)\s*", line)
        if not header:
            break
        if header[1] == "package":
            return header[2]
    return None


class _DefaultsTree:
    """Works out which files are merged, in which order and under which package.

    `nested` holds (file, package) pairs, in lists that nest as the files include each other. In
    the methods, `parents` are the files that led to the current one.
    """

    def __init__(self, composer: "Composer", root: str, overrides: list[Override]) -> None:
        self.folders = composer.folders
        self.may_be_absent = composer.may_be_absent
        self.overridden: dict[str, _Entry] = {}  # the first override that is seen wins
        self.chosen: dict[str, Any] = {}  # the option of each choice so far
        self.deferred: list[tuple[list[Any], _Entry]] = []  # a list to fill later, and its entry
        self.files_read = 0
        entries = [_Entry("", root, "", "--config-name")]
        for override in overrides:
            entry = _parse_entry({override.key: plain(override.value)}, "", "", override.where)
            if override.action in ("+", "++"):
                entries.append(entry)
            elif override.action == "~":
                self.overridden[entry.key] = replace(entry, option=None)
            else:
                self.overridden[entry.key] = entry
        self.nested = self.expand(entries, parents=[])
        # An interpolated option has waited until the choices that it names are all known.
        for placeholder, entry in self.deferred:
            option = resolve(self.chosen | {entry.key: entry.option})[entry.key]
            placeholder += self.include(replace(entry, option=option), parents=[])
        self.unmatched = [entry for key, entry in self.overridden.items() if key not in self.chosen]

    def expand(self, items: list[Any], parents: list[Path]) -> list[Any]:
        """Replace each entry of a `defaults` list with the files that it leads to."""
        nested: list[Any] = []
        for item in reversed(items):  # so that an `override` comes before the choice it replaces
            if not isinstance(item, _Entry):
                nested.append(item)
            elif item.group.startswith("hydra/"):  # Hydra's own logging, launcher and sweeper
                continue
            elif item.is_override:
                self.overridden.setdefault(item.key, item)
            else:
                nested.append(self.choose(item, parents))
        return nested[::-1]

    def choose(self, entry: _Entry, parents: list[Path]) -> list[Any]:
        """Apply any override to an entry, and include the option that results."""
        if entry.is_choice:
            if entry.key in self.chosen:
                raise ConfigError(
                    f"{entry.where}: {entry.key} is chosen twice. "
                    f"Write `override {entry.key}: ...` for the later one."
                )
            if override := self.overridden.get(entry.key):
                entry = replace(entry, option=override.option, where=override.where)
            self.chosen[entry.key] = entry.option
        if "${" not in str(entry.option):
            return self.include(entry, parents)
        placeholder: list[Any] = []
        self.deferred.append((placeholder, entry))
        return placeholder

    def include(self, entry: _Entry, parents: list[Path]) -> list[Any]:
        """Read an entry's file, and return it among the files that its `defaults` lead to."""
        if isinstance(entry.option, list):
            return [self.include(replace(entry, option=name), parents) for name in entry.option]
        path = self.find(entry, parents)
        if path is None:
            return []
        self.files_read += 1
        if self.files_read > MAX_FILES or len(parents) > MAX_DEPTH:
            raise ConfigError(
                f"{entry.where}: defaults lead to more than {MAX_FILES} files "
                f"or {MAX_DEPTH} levels. Include fewer."
            )
        file = YamlFile(path)
        package, header = entry.package, _header_package(file.text)
        if header is not None and not entry.has_explicit_package:
            package = _join_packages("", header, entry.group)

        defaults = plain(file.tree.pop("defaults", []))
        where = f"{path}:{file.lines.get(('defaults',))}"
        if not isinstance(defaults, list) or defaults.count("_self_") > 1:
            raise ConfigError(f"{where}: defaults must be a list, with _self_ once at most.")
        if "_self_" not in defaults:
            defaults.append("_self_")
        items: list[Any] = []
        for item in defaults:
            if item == "_self_":
                items.append((file, package))
            else:
                items.append(_parse_entry(item, entry.group, package, where))
        return self.expand(items, [*parents, path])

    def find(self, entry: _Entry, parents: list[Path]) -> Path | None:
        """Return an entry's file, or None if it is null, or optional and absent."""
        if entry.option is None:
            return None
        name = str(entry.option).removesuffix(".yaml")
        including_itself = None
        for folder in self.folders:
            path = folder / entry.group / f"{name}.yaml"
            if path in parents:  # look further: a user's file may build on ours of the same name
                including_itself = including_itself or path
            elif path.is_file():
                return path
        if including_itself:
            raise ConfigError(
                f"{entry.where}: {including_itself} includes itself. Break the cycle."
            )
        if entry.is_optional or self.may_be_absent(posixpath.join(entry.group, name)):
            return None
        stems: set[str] = set()
        for folder in self.folders:
            stems.update(path.stem for path in (folder / entry.group).glob("*.yaml"))
        options = sorted(stems)
        raise ConfigError(
            f"{entry.where}: {entry.group or self.folders[0]} has no option {name}."
            f"{did_you_mean(name, options)} Choose from: {', '.join(options) or 'none'}."
        )


class Composer:
    """Builds one `tree`, and keeps the `history` of every key in it.

    With `strict`, an override must say by its `+` whether its key is new, as in Hydra. A caller
    that checks the keys against a schema needs no such rule. `translate` gets each assignment, and
    returns the one to make, or None to drop it. `may_be_absent` gets a `group/option` that no
    folder has, and returns whether to go on without it.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        strict: bool = True,
        translate: Callable[[Assignment], Assignment | None] = lambda assignment: assignment,
        may_be_absent: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.folders = folders
        self.strict = strict
        self.translate = translate
        self.may_be_absent = may_be_absent
        self.tree: dict[str, Any] = {}
        self.history: list[Assignment] = []

    def add(self, config_name: str, overrides: Sequence[Override] = ()) -> None:
        """Merge a root file, with all that it includes, into the tree, and then the overrides."""
        choices = list(filter(self.is_choice, overrides))
        for file, package in _flattened(self.defaults_tree(config_name, choices).nested):
            self.merge_file(file, package)
        for override in overrides:
            if not self.is_choice(override):
                for translated in self.translated(override):
                    self.apply(translated)

    def is_choice(self, override: Override) -> bool:
        """Return whether an override chooses a group's option, and does not set a value."""
        group = override.key.partition("@")[0]
        has_folder = any((folder / group).is_dir() for folder in self.folders)
        return has_folder and not isinstance(override.value, dict)

    def defaults_tree(self, config_name: str, choices: list[Override]) -> _DefaultsTree:
        if not self.strict:  # ignore any +, and first try each choice as a replacement
            choices = [replace(choice, action=choice.action.strip("+")) for choice in choices]
        defaults = _DefaultsTree(self, config_name, choices)
        if defaults.unmatched and not self.strict:  # add those that found nothing to replace
            unmatched = {entry.where for entry in defaults.unmatched}
            for index, choice in enumerate(choices):
                if choice.where in unmatched:
                    choices[index] = replace(choice, action="+")
            defaults = _DefaultsTree(self, config_name, choices)
        if defaults.unmatched:
            entry = defaults.unmatched[0]
            raise ConfigError(
                f"{entry.where}: no defaults list before it chooses {entry.key}."
                f"{did_you_mean(entry.key, defaults.chosen)} To add it, write +{entry.key}=..."
            )
        return defaults

    def merge_file(self, file: YamlFile, package: str) -> None:
        prefix = tuple(filter(None, package.split(".")))
        if not file.tree:  # an empty file still makes its package
            self.tree = merge(self.tree, under(prefix, {}))
        for keys, value in leaves(file.tree):
            where = f"{file.path}:{file.lines.get(keys, 1)}"
            if made := self.translate(Assignment(prefix + keys, value, where, file.path)):
                self.history.append(made)
                self.tree = merge(self.tree, under(made.keys, made.value))

    def translated(self, override: Override) -> list[Override]:
        """Return the override, or one for each of its leaves if `translate` changes any."""
        *path, name = override.key.split(".")
        given_leaves = leaves({name: override.value}, tuple(path))
        given = [Assignment(keys, value, override.where) for keys, value in given_leaves]
        translated = list(map(self.translate, given))
        if translated == given:
            return [override]
        overrides = []
        for assignment in filter(None, translated):
            overrides.append(replace(override, key=assignment.key, value=assignment.value))
        return overrides

    def apply(self, override: Override) -> None:
        """Set, add or delete one key."""
        keys, value, where = tuple(override.key.split(".")), override.value, override.where
        if len(keys) > MAX_DEPTH:
            raise ConfigError(f"A key is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        for leaf_keys, leaf in leaves({keys[-1]: value}, keys[:-1]):
            self.history.append(Assignment(leaf_keys, leaf, where))

        parent, key, exists = self.locate(keys, where)
        old = parent[key] if exists else None
        if override.action == "~":
            if exists and value is not None and plain(value) != plain(old):
                raise ConfigError(f"{where}: cannot delete it: it is {plain(old)!r}.")
            if exists:
                del parent[key]
            elif self.strict:
                raise ConfigError(f"{where}: cannot delete it: there is no such key.")
            return
        is_mapping = isinstance(value, dict)
        if self.strict and override.action == "" and (not exists or _adds_keys(old, value)):
            raise ConfigError(f"{where}: no such key. To add it, write +{where}")
        if self.strict and override.action == "+" and not is_mapping and plain(old) is not None:
            raise ConfigError(f"{where}: the key exists already. Drop the +.")
        if is_mapping:
            value = merge(old, value)
        parent[key] = copy.deepcopy(value)

    def locate(self, keys: Keys, where: str) -> tuple[Any, Any, bool]:
        """Return the container of the last key, that key, and whether it is there.

        Any missing mappings on the way are created.
        """
        parent: Any = self.tree
        for depth, key in enumerate(keys, start=1):
            if isinstance(parent, list):
                if not key.isdecimal() or int(key) >= len(parent):
                    raise ConfigError(f"{where}: the list has no item {key}.")
                key = int(key)
            exists = isinstance(parent, list) or key in parent
            if depth < len(keys):
                if not exists or not isinstance(parent[key], dict | list):
                    parent[key] = {}
                parent = parent[key]
        return parent, key, exists


def _flattened(nested: list[Any]) -> Iterator[tuple[YamlFile, str]]:
    for item in nested:
        if isinstance(item, list):
            yield from _flattened(item)
        else:
            yield item


def _adds_keys(old: Any, new: Any) -> bool:
    """Return whether merging `new` would add a key to any mapping in `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    return any(key not in old or _adds_keys(old[key], new[key]) for key in new)
