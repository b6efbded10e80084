"""Hydra's composition without Hydra: `defaults` lists, packages, merging and overrides.

`compose` merges the files that the root's `defaults` list leads to, in order, and then applies
the overrides. `resolve` fills in the `${...}` afterwards.
"""

import copy
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from picoverl.compose.interpolate import resolve
from picoverl.compose.values import MAX_DEPTH, MISSING, Keys, dotted, leaves, parse_value, plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, did_you_mean

MAX_FILES = 256
OVERRIDE = re.compile(r"(\+\+|\+|~|)([A-Za-z_][\w./@-]*)(?:=(.*))?", re.DOTALL)


def compose(
    config_dir: str | Path, config_name: str, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """The tree that Hydra makes of these files and overrides, not yet resolved."""
    composer = Composer([Path(config_dir)])
    composer.add(config_name, [Override.parse(text) for text in overrides])
    tree: dict[str, Any] = plain(composer.tree)
    return tree


@dataclass(frozen=True)
class Override:
    action: str  # "" sets, "+" adds, "++" does either, "~" deletes
    key: str
    value: Any  # None only for a `~key` that names no value
    where: str

    @classmethod
    def parse(cls, text: str) -> "Override":
        match = OVERRIDE.fullmatch(text)
        if not match or (match[3] is None and match[1] != "~"):
            raise ConfigError(f"Cannot read the argument {text!r}. Write key=value.")
        return cls(match[1], match[2], None if match[3] is None else parse_value(match[3]), text)


@dataclass(frozen=True)
class Assignment:
    """One step in the history of a key."""

    keys: Keys
    value: Any
    where: str  # a file and line, or an argument
    file: Path | None = None

    @property
    def key(self) -> str:
        return dotted(self.keys)


@dataclass(frozen=True)
class _Entry:
    """An item of a `defaults` list: `group: option`, or an included file if not `is_choice`."""

    group: str  # a folder, from the config root
    option: Any
    package: str  # where the content goes, from the tree's root
    where: str
    has_own_package: bool = False  # an @package, which beats the file's header
    is_choice: bool = False
    is_optional: bool = False
    is_override: bool = False

    @property
    def key(self) -> str:
        """What an override calls this choice."""
        if self.package == self.group.replace("/", "."):
            return self.group
        return f"{self.group}@{self.package or '_global_'}"


def _parse_entry(item: Any, folder: str, package: str, where: str) -> _Entry:
    """Read an item in a file that lies in `folder` and whose content goes to `package`."""
    is_choice = isinstance(item, dict) and len(item) == 1
    head, option = next(iter(item.items())) if is_choice else (item, None)
    match = re.fullmatch(r"((?:optional +|override +)*)([^@\s]+)(?:@(\S*))?", str(head))
    if not match or not isinstance(head, str):
        raise ConfigError(f"{where}: cannot read {item!r} in defaults. Write `group: option`.")
    keywords, group, own_package = match.groups()
    if not is_choice:
        group, option = posixpath.split(group)
    default_package = group.strip("/").replace("/", ".")
    group = posixpath.normpath(posixpath.join("/", folder, group)).strip("/")
    return _Entry(
        group,
        option,
        _join_packages(package, default_package if own_package is None else own_package, group),
        where,
        has_own_package=own_package is not None,
        is_choice=is_choice,
        is_optional="optional" in keywords,
        is_override="override" in keywords,
    )


def _join_packages(parent: str, child: str, group: str) -> str:
    path = f"{parent}.{child}".replace("_group_", group.replace("/", "."))
    parts = path.rpartition("_global_")[2].split(".")
    return ".".join(part for part in parts if part not in ("", "_here_"))


def _header_package(text: str) -> str | None:
    """The `# @package` of a file. An ordinary comment or a setting ends the header."""
    for line in filter(str.strip, text.splitlines()):
        header = re.fullmatch(r"\s*#\s*@(\w+):?\s+(\S+)\s*", line)
        if not header:
            break
        if header[1] == "package":
            return header[2]
    return None


class _DefaultsTree:
    """Works out which files are merged, in which order and under which package."""

    def __init__(self, folders: Sequence[Path], root: str, overrides: list[Override]) -> None:
        self.folders = folders
        self.wanted: dict[str, _Entry] = {}  # overridden choices; the first to ask wins
        self.chosen: dict[str, Any] = {}
        self.deferred: list[tuple[list[Any], _Entry]] = []
        self.files_read = 0
        appended = []
        for override in overrides:
            entry = _parse_entry({override.key: plain(override.value)}, "", "", override.where)
            if override.action in ("+", "++"):
                appended.append(entry)
            else:
                option = None if override.action == "~" else entry.option
                self.wanted[entry.key] = replace(entry, option=option)
        self.nested = self.expand([_Entry("", root, "", "--config-name"), *appended], [])
        # An interpolated option waits until the choices that it names are all known.
        for slot, entry in self.deferred:
            option = resolve(self.chosen | {entry.key: entry.option})[entry.key]
            slot += self.include(replace(entry, option=option), [])
        self.unmatched = [entry for key, entry in self.wanted.items() if key not in self.chosen]

    def layers(self, nested: list[Any]) -> Iterator[tuple[YamlFile, str]]:
        for item in nested:
            yield from self.layers(item) if isinstance(item, list) else [item]

    def expand(self, items: list[Any], parents: list[Path]) -> list[Any]:
        """Walk backwards, so that an `override` is seen before the choice that it replaces."""
        nested: list[Any] = []
        for item in reversed(items):
            if not isinstance(item, _Entry):
                nested.append(item)
            elif item.is_override:
                self.wanted.setdefault(item.key, item)
            else:
                nested.append(self.choose(item, parents))
        return nested[::-1]

    def choose(self, entry: _Entry, parents: list[Path]) -> list[Any]:
        if entry.is_choice:
            if entry.key in self.chosen:
                raise ConfigError(
                    f"{entry.where}: {entry.key} is chosen twice. "
                    f"Write `override {entry.key}: ...` for the later one."
                )
            asked = self.wanted.get(entry.key, entry)
            entry = replace(entry, option=asked.option, where=asked.where)
            self.chosen[entry.key] = entry.option
        if "${" not in str(entry.option):
            return self.include(entry, parents)
        self.deferred.append(([], entry))
        return self.deferred[-1][0]

    def include(self, entry: _Entry, parents: list[Path]) -> list[Any]:
        if isinstance(entry.option, list):
            return [self.include(replace(entry, option=each), parents) for each in entry.option]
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
        if header is not None and not entry.has_own_package:
            package = _join_packages("", header, entry.group)

        listed = plain(file.tree.pop("defaults", []))
        where = f"{path}:{file.lines.get(('defaults',))}"
        if not isinstance(listed, list) or listed.count("_self_") > 1:
            raise ConfigError(f"{where}: defaults must be a list, with _self_ once at most.")
        items = [
            (file, package) if item == "_self_" else _parse_entry(item, entry.group, package, where)
            for item in (listed if "_self_" in listed else [*listed, "_self_"])
        ]
        return self.expand(items, [*parents, path])

    def find(self, entry: _Entry, parents: list[Path]) -> Path | None:
        if entry.option is None:
            return None
        name = str(entry.option).removesuffix(".yaml")
        folders = [folder / entry.group for folder in self.folders]
        found = [path for folder in folders if (path := folder / f"{name}.yaml").is_file()]
        # Passing over its includers lets a user's file build on ours of the same name.
        for path in found:
            if path not in parents:
                return path
        if found:
            raise ConfigError(f"{entry.where}: {found[0]} includes itself. Break the cycle.")
        if entry.is_optional:
            return None
        options = sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})
        raise ConfigError(
            f"{entry.where}: {entry.group or self.folders[0]} has no option {name}."
            f"{did_you_mean(name, options)} Choose from: {', '.join(options) or 'none'}."
        )


class Composer:
    """Builds one `tree`, and keeps the `history` of every key in it.

    With `strict`, an override must say by its `+` whether its key is new, as in Hydra. A caller
    that checks the keys against a schema of its own needs no such rule.
    `translate` may rename or drop each assignment, and is told where that comes from.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        strict: bool = True,
        translate: Callable[[Keys, Any, str], tuple[Keys, Any] | None] = lambda *given: given[:2],
    ) -> None:
        self.translate = translate
        self.folders = folders
        self.strict = strict
        self.tree: dict[str, Any] = {}
        self.history: list[Assignment] = []

    def add(self, config_name: str, overrides: Sequence[Override] = ()) -> None:
        """Merge a root file, with all that it includes, into the tree, and then the overrides."""
        choices = [override for override in overrides if self.is_group(override)]
        if not self.strict:  # a choice replaces the one in the files if there is one, else is added
            choices = [replace(choice, action=choice.action.strip("+")) for choice in choices]
        defaults = _DefaultsTree(self.folders, config_name, choices)
        if defaults.unmatched and not self.strict:
            absent = {entry.where for entry in defaults.unmatched}
            choices = [replace(c, action="+") if c.where in absent else c for c in choices]
            defaults = _DefaultsTree(self.folders, config_name, choices)
        for entry in defaults.unmatched:
            raise ConfigError(
                f"{entry.where}: no defaults list before it chooses {entry.key}."
                f"{did_you_mean(entry.key, defaults.chosen)} To add it, write +{entry.key}=..."
            )
        for file, package in defaults.layers(defaults.nested):
            self.merge_file(file, package)
        for override in overrides:
            if not self.is_group(override):
                for each in self.translated(override):
                    self.apply(each)

    def translated(self, override: Override) -> list[Override]:
        *path, name = override.key.split(".")
        given = [((*path, *keys), value) for keys, value in leaves({name: override.value})]
        own = [self.translate(keys, value, override.where) for keys, value in given]
        if own == given:
            return [override]
        return [replace(override, key=dotted(keys), value=x) for keys, x in filter(None, own)]

    def is_group(self, override: Override) -> bool:
        group = override.key.partition("@")[0]
        has_folder = any((folder / group).is_dir() for folder in self.folders)
        return has_folder and not isinstance(override.value, dict)

    def merge_file(self, file: YamlFile, package: str) -> None:
        prefix = package.split(".") if package else []
        entries = list(leaves(file.tree))
        if not entries:  # an empty file still makes its package
            self.tree = _merge(self.tree, _nested(tuple(prefix), {}))
        for keys, value in entries:
            where = f"{file.path}:{file.lines.get(keys, 1)}"
            if own := self.translate((*prefix, *keys), value, where):
                self.history.append(Assignment(*own, where, file.path))
                self.tree = _merge(self.tree, _nested(*own))

    def apply(self, override: Override) -> None:
        keys = override.key.split(".")
        if len(keys) > MAX_DEPTH:
            raise ConfigError(f"A key is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        for inner, value in leaves({keys[-1]: override.value}):
            self.history.append(Assignment((*keys[:-1], *inner), value, override.where))

        parent, key, exists = self.locate(keys, override)
        old = parent[key] if exists else None
        if override.action == "~":
            if exists and override.value is not None and plain(override.value) != plain(old):
                raise ConfigError(f"{override.where}: cannot delete it: it is {plain(old)!r}.")
            if exists:
                del parent[key]
            elif self.strict:
                raise ConfigError(f"{override.where}: cannot delete it: there is no such key.")
            return
        is_mapping = isinstance(override.value, dict)
        if self.strict and override.action == "" and not (exists and _has(old, override.value)):
            raise ConfigError(f"{override.where}: no such key. To add it, write +{override.where}")
        if self.strict and override.action == "+" and not is_mapping and plain(old) is not None:
            raise ConfigError(f"{override.where}: the key exists already. Drop the +.")
        parent[key] = copy.deepcopy(_merge(old, override.value) if is_mapping else override.value)

    def locate(self, keys: list[str], override: Override) -> tuple[Any, Any, bool]:
        """The container of the last key, that key, and whether it is there. Makes the way to it."""
        parent: Any = self.tree
        for depth, name in enumerate(keys, start=1):
            key: Any = name
            if isinstance(parent, list):
                if not name.isdecimal() or int(name) >= len(parent):
                    raise ConfigError(f"{override.where}: the list has no item {name}.")
                key = int(name)
            exists = isinstance(parent, list) or key in parent
            if depth < len(keys):
                if not exists or not isinstance(parent[key], dict | list):
                    parent[key] = {}
                parent = parent[key]
        return parent, key, exists


def _nested(keys: Keys, value: Any) -> Any:
    for key in reversed(keys):
        value = {key: value}
    return value


def _merge(old: Any, new: Any) -> Any:
    """Mappings merge key by key; `???` keeps what was there; anything else replaces it."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merge(old[key], new[key]) if key in old else new[key] for key in new}
    return old if plain(new) == MISSING else new


def _has(old: Any, new: Any) -> bool:
    """Whether merging `new` adds no key to a mapping in `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return True
    return all(key in old and _has(old[key], new[key]) for key in new)
