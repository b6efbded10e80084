"""Read and write YAML safely, keeping each scalar's spelling and each key's line."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from picoverl.compose.values import MAX_DEPTH, Bare, Keys, dotted
from picoverl.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_NODES = 50_000  # counted with aliases expanded
MAX_CHARACTERS = 4 * MAX_BYTES  # also with aliases expanded

_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {_TAG + "str", _TAG + "timestamp", _TAG + "value"}
_SCALAR_TAGS = {_TAG + "int", _TAG + "float", _TAG + "bool", _TAG + "null"}
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten it."


class _Loader(yaml.SafeLoader):
    """Refuses deep nesting before PyYAML's recursion overflows the stack."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    """Writes YAML without aliases, in which every text reads back as it was."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Unquoted, None would clear an optional setting when the file is read back.
        if text == "None" or not text.isprintable():
            return self.represent_scalar(_TAG + "str", text, style='"')
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)
for _class in (_Loader, _Dumper):  # by default, PyYAML takes 1e-6 for text
    _class.add_implicit_resolver(
        _TAG + "float", re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class YamlFile:
    """A parsed file. `tree` holds dicts, lists, a `str` for a quoted scalar, and else a `Bare`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Keys, int] = {}
        self._nodes = self._characters = 0
        try:
            self.text = self._read()
            self._loader = _Loader(self.text)
            root = self._loader.get_single_node()
            tree = {}
            if root:
                tree = self._build(root, (), depth=0)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ConfigError(f"{path}:{line}: bad YAML: {error.problem}.") from None
        except UnicodeError:
            raise ConfigError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
        except (yaml.YAMLError, OSError, ValueError) as error:
            raise ConfigError(f"{path}: {error}") from None
        if not isinstance(tree, dict):
            raise ConfigError(f"{path}: a config file holds `key: value` lines.")
        self.tree: dict[Any, Any] = tree

    def _read(self) -> str:
        if self.path.stat().st_size > MAX_BYTES:
            raise ValueError(f"larger than {MAX_BYTES // 1024} KiB, the limit for a config file.")
        data = self.path.read_bytes()
        return data.decode(json.detect_encoding(data))  # YAML allows the same encodings as JSON

    def _build(self, node: yaml.Node, keys: Keys, depth: int) -> Any:
        """Return the value of one of PyYAML's nodes, with its aliases expanded."""
        self._nodes += 1
        self._characters += len(node.value) + len(dotted(keys[-1:]))
        if self._nodes > MAX_NODES or self._characters > MAX_CHARACTERS:
            raise ValueError(
                f"expands to more than {MAX_NODES} values or {MAX_CHARACTERS} characters. "
                "Use fewer aliases."
            )
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if node.tag == _TAG + "seq":
            return [self._build(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        if node.tag == _TAG + "map":
            return self._mapping(node, keys, depth + 1)
        if not isinstance(node, yaml.ScalarNode) or node.tag not in _TEXT_TAGS | _SCALAR_TAGS:
            raise self._error(node, f"the tag {node.tag} is not allowed. Use a plain value")
        if node.tag in _SCALAR_TAGS:
            return Bare(self._loader.construct_object(node), node.value)
        if node.style:  # in quotes, or a block of text
            return node.value
        return Bare(node.value, node.value)

    def _mapping(self, node: yaml.Node, keys: Keys, depth: int) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}  # from YAML's merge key, <<
        entries: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _TAG + "merge":
                parents = self._build(value_node, keys, depth)
                if not isinstance(parents, list):
                    parents = [parents]
                for parent in parents:
                    if not isinstance(parent, dict):
                        raise self._error(key_node, "<< takes mappings only")
                    inherited = parent | inherited
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a name")
            key = key_node.value
            if key_node.tag == _TAG + "int":
                key = int(key)
            if key in entries:
                name = dotted((*keys, key))
                raise self._error(key_node, f"duplicate key {name}. Keep one of the two")
            self.lines[(*keys, key)] = key_node.start_mark.line + 1
            entries[key] = self._build(value_node, (*keys, key), depth)
        return inherited | entries

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}:{node.start_mark.line + 1}: {problem}.")
