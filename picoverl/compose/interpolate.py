"""Interpolate as OmegaConf does: `${a.b}`, `${.sibling}`, `${oc.select:...}`, `${oc.env:...}`."""

import os
import re
import uuid
from collections.abc import Callable
from typing import Any

from picoverl.compose.values import MISSING, Keys, dotted, interpolation_end, parse_value, plain
from picoverl.errors import ConfigError

# A few lines that refer to each other can expand exponentially, so all work is bounded.
MAX_STEPS = 100_000
MAX_CHAIN = 64
MAX_CHARACTERS = 1_000_000  # of one value
MAX_TOTAL_CHARACTERS = 10_000_000  # of all values, intermediate ones included

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")  # a ${, and the backslashes before it
_ABSENT = object()


def resolve(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the tree with every interpolation replaced by its value."""
    resolved: dict[str, Any] = _Resolver(tree).resolve(tree, ())
    return resolved


def resolve_key(tree: dict[str, Any], key: str) -> Any:
    """Return one key's value, or None if it is absent. Only what that needs is interpolated."""
    value = _Resolver(tree).select(key, ())
    return None if value is _ABSENT else value


def resolve_partly(tree: dict[str, Any], keep: Callable[[Keys, Any], bool]) -> dict[str, Any]:
    """Return an escaped tree that resolves as this one does, with only some interpolations left.

    Those are each `${oc.env:NAME}` that is set, and each reference to a value that `keep` accepts.
    """
    resolver = _PartialResolver(tree, keep)
    resolved: dict[str, Any] = resolver.unmark(escape(resolver.resolve(tree, ())))
    return resolved


def escape(node: Any) -> Any:
    """Protect each literal `${` in a tree that is to be saved, so that `resolve` restores it."""
    if isinstance(node, dict):
        return {key: escape(child) for key, child in node.items()}
    if isinstance(node, list):
        return list(map(escape, node))
    if isinstance(node, str):
        return _OPENING.sub(lambda match: match[1] * 2 + "\\${", node)
    return node


class _Resolver:
    """Resolves one tree. In its methods, `here` is the path of the value being resolved."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.tree = tree
        self.chain: list[
            tuple[Keys, str]
        ] = []  # the interpolations being resolved, outermost first
        self.steps = self.characters = 0

    def resolve(self, node: Any, here: Keys) -> Any:
        self.steps += 1
        if self.steps > MAX_STEPS or len(self.chain) + len(here) > MAX_CHAIN:
            raise ConfigError(
                f"{dotted(here)}: interpolation expands past {MAX_STEPS} values or "
                f"{MAX_CHAIN} levels. Use fewer references."
            )
        self.count_characters(node, here)
        if isinstance(node, dict):
            return {key: self.resolve(child, (*here, key)) for key, child in node.items()}
        if isinstance(node, list):
            return [self.resolve(child, (*here, index)) for index, child in enumerate(node)]
        if not isinstance(node, str) or "${" not in node:
            return node
        if (here, node) in self.chain:
            cycle = [keys for keys, _ in self.chain[self.chain.index((here, node)) :]]
            names = " -> ".join(map(dotted, [*cycle, here]))
            raise ConfigError(f"Interpolation cycle: {names}. Give one of them a value.")
        self.chain.append((here, node))
        value = self.substitute(node, here)
        self.chain.pop()
        return value

    def count_characters(self, node: Any, here: Keys) -> None:
        """Count a text each time that it is reached, since each copy will be written out."""
        if isinstance(node, dict):
            self.characters += sum(len(str(key)) for key in node)
        elif not isinstance(node, list):
            self.characters += len(str(node))
        if self.characters > MAX_TOTAL_CHARACTERS:
            if self.chain:
                here, _ = self.chain[0]
            raise ConfigError(
                f"{dotted(here)}: with this, the settings expand past {MAX_TOTAL_CHARACTERS} "
                "characters. Use fewer references."
            )

    def substitute(self, text: str, here: Keys) -> Any:
        """Replace each `${...}` in a text with its value."""
        result, position = "", 0
        while match := _OPENING.search(text, position):
            pairs, is_escaped = divmod(len(match[1]), 2)
            result += text[position : match.start()] + "\\" * pairs
            if is_escaped:
                result, position = result + "${", match.end()
                continue
            try:
                position = interpolation_end(text, match.end() - 2)
            except ValueError as error:
                raise ConfigError(f"{dotted(here)}: {error}. Write \\${{ for the text.") from None
            value = self.evaluate(text[match.end() : position - 1].strip(), here)
            if match.span() == (0, 2) and position == len(text):
                return value  # an interpolation with no text around it keeps its type
            result += str(value)
            if len(result) > MAX_CHARACTERS:
                raise ConfigError(f"{dotted(here)}: expands past {MAX_CHARACTERS} characters.")
        return result + text[position:]

    def evaluate(self, expression: str, here: Keys) -> Any:
        """Return the value of what stands between `${` and `}`."""
        where = f"{dotted(here)}: ${{{expression}}}"
        call = re.fullmatch(r"([\w.]+)\s*:(.*)", expression, re.DOTALL)
        if not call:
            value = self.select(self.name(expression, here), here)
            if value is _ABSENT:
                raise ConfigError(f"{where} names no setting. Check its spelling.")
            if value == MISSING:
                raise ConfigError(f"{where} is still {MISSING}. Give it a value.")
            return value

        resolver, arguments = call[1], plain(parse_value(f"[{call[2]}]"))
        if not isinstance(arguments, list) or len(arguments) not in (1, 2):
            raise ConfigError(f"{where} takes a name and, after a comma, a default.")
        has_default = len(arguments) == 2
        name = self.name(arguments[0], here)
        default = self.resolve(arguments[1], here) if has_default else None
        if resolver == "oc.select":
            value = self.select(name, here)
            if value is _ABSENT or value == MISSING:
                return default
            return value
        if resolver != "oc.env":
            raise ConfigError(f"{where}: unknown resolver. There are oc.select and oc.env.")
        if name in os.environ:
            self.count_characters(os.environ[name], here)
            return self.variable(name)
        if not has_default:
            raise ConfigError(f"{where}: set the environment variable {name}, or give a default.")
        if default is None:
            return None
        return str(default)

    def name(self, expression: Any, here: Keys) -> str:
        """Return the name of a setting or a variable, which may itself be interpolated."""
        return str(self.resolve(expression, here))

    def variable(self, name: str) -> str:
        return os.environ[name]

    def referred_to(self, value: Any, keys: Keys) -> Any:
        """Return what a reference to the resolved value at `keys` gives."""
        return value

    def select(self, reference: str, here: Keys) -> Any:
        """Return the resolved value that `reference` names. Each leading dot goes up one level."""
        levels_up = len(reference) - len(reference.lstrip("."))
        if levels_up > len(here):
            return _ABSENT
        start = here[:-levels_up] if levels_up else ()
        node: Any = self.tree
        keys: Keys = ()
        is_resolved = False
        for key in (*start, *re.findall(r"[^.\[\]]+", reference)):
            if isinstance(node, str) and not is_resolved:  # the path leads through a reference
                node, is_resolved = self.resolve(node, keys), True
            if isinstance(node, list) and str(key).isdecimal() and int(key) < len(node):
                key = int(key)
            elif not isinstance(node, dict) or key not in node:
                return _ABSENT
            node, keys = node[key], (*keys, key)
        if not is_resolved:
            node = self.resolve(node, keys)
        return self.referred_to(node, keys)


class _PartialResolver(_Resolver):
    """Gives a mark for each value that it keeps back. `unmark` makes interpolations of them."""

    def __init__(self, tree: dict[str, Any], keep: Callable[[Keys, Any], bool]) -> None:
        super().__init__(tree)
        self.keep = keep
        self.full_resolver = _Resolver(tree)
        self.prefix = uuid.uuid4().hex  # so that no text of the user's looks like a mark

    def name(self, expression: Any, here: Keys) -> str:
        return self.full_resolver.name(expression, here)

    def variable(self, name: str) -> str:
        return self.mark(f"oc.env:{name}")

    def referred_to(self, value: Any, keys: Keys) -> Any:
        if self.keep(keys, value) and self.prefix not in str(value):
            return self.mark(dotted(keys))
        return value

    def mark(self, expression: str) -> str:
        return f"{self.prefix}<{expression}>"

    def unmark(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self.unmark(child) for key, child in node.items()}
        if isinstance(node, list):
            return list(map(self.unmark, node))
        if isinstance(node, str) and self.prefix in node:
            return re.sub(rf"(?<!\\)(\\*){self.prefix}<(.*?)>", r"\1\1${\2}", node)
        return node
