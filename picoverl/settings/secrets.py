"""The one way out for settings: every file, logger, page and message gets them from here.

A `Config` holds plain values, for the code that uses them. On the way out, a value from the
environment turns back into its `${oc.env:NAME}`, and any other secret into `WITHHELD`.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from picoverl import redaction
from picoverl.compose.interpolate import escape, resolve_partly
from picoverl.compose.values import MISSING, Keys, dotted, plain
from picoverl.settings import schema
from picoverl.settings.secret_names import is_secret, marks_secret, spans_in_text

if TYPE_CHECKING:
    from config import Config

WITHHELD = "${secret:withheld}"  # the loader asks for a setting that holds this

_INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"\$\{oc\.env:([^{}]*)\}")
_DEFAULT = re.compile(r"\$\{oc\.env:[^,{}]*, *(?!null\})([^{}]+)\}")


@dataclass(frozen=True)
class Reference:
    """An interpolation that is written in place of the value that it gave."""

    text: str
    value: Any = field(repr=False)

    def text_for(self, value: Any) -> str | None:
        """Return the text for the same value or a path under it, and None for any other value."""
        if value == self.value:
            return self.text
        if isinstance(value, str) and isinstance(self.value, str) and self.value:
            path = PurePath(value)
            if path.is_relative_to(self.value):
                return f"{self.text}/{escape(str(path.relative_to(self.value)))}"
        return None


References = Mapping[Keys, Reference]


# On the way in


def register(node: Any, keys: Keys = ()) -> None:
    """Keep the secrets that are typed in a tree, or in the value at `keys`, out of all messages."""
    for secret in _typed_secrets(node, keys):
        redaction.register(secret, WITHHELD)


def interpolations_to_keep(tree: dict[str, Any]) -> dict[Keys, str]:
    """Return the texts that lead to the environment or to a secret, in an unresolved tree.

    The values of the variables that they name are kept out of all messages from here on.
    """
    kept = {}
    for keys, text in _scalars(resolve_partly(tree, keep=is_secret)):
        if not isinstance(text, str) or not _INTERPOLATION.search(text):
            continue
        kept[keys] = text
        for name in _VARIABLE.findall(text):
            value = os.environ.get(name, "")
            is_marked = is_secret(keys, value) or is_secret((name,), value) or spans_in_text(text)
            if is_marked or not redaction.COMMONPLACE.fullmatch(value):
                redaction.register(value, f"${{oc.env:{name}}}")
            register(value)  # it may be a URL, whose password a library quotes alone
    return kept


def references(interpolations: Mapping[Keys, str], resolved: dict[str, Any]) -> References:
    """Pair each interpolation with its value in the resolved and parsed tree."""
    paired = {}
    for keys, text in interpolations.items():
        value: Any = resolved
        for key in keys:
            value = value[key]
        paired[keys] = Reference(text, value)
    return paired


def withheld_keys(tree: dict[str, Any]) -> Iterator[str]:
    """Yield the keys at which a saved config has left a secret out."""
    for keys, value in _scalars(tree):
        if isinstance(value, str) and WITHHELD[2:-1] in _INTERPOLATION.findall(value):
            yield dotted(keys)


# On the way out


def safe_tree(config: Config) -> dict[str, Any]:
    """Return the settings as a tree that can be shown, and that loads back as this config."""
    tree: dict[str, Any] = withhold(_with_references(schema.to_tree(config), (), config.references))
    return tree


def safe_settings(config: Config) -> dict[str, Any]:
    """Return the settings by dotted key, as JSON values that can be shown or stored."""
    tree = safe_tree(config)
    settings = {}
    for key, value in _plain_settings(config).items():
        safe: Any = tree
        for name in key.split("."):
            safe = safe[name]
        settings[key] = value if safe == escape(value) else safe
    return settings


def withhold(node: Any, keys: Keys = ()) -> Any:
    """Return stored or unresolved settings, nested or by dotted key, without their typed secrets.

    Those are also kept out of all messages from here on.
    """
    register(node, keys)
    # The same key may be typed again, under a name that does not give it away.
    long_secrets = [secret for secret in _typed_secrets(node, keys) if len(secret) >= 12]

    def withheld(keys: Keys, value: Any) -> Any:
        spans = _secret_spans(keys, value)
        if spans:
            value = str(value)
        for start, end in reversed(spans):
            value = value[:start] + WITHHELD + value[end:]
        if isinstance(value, str):
            for secret in long_secrets:
                value = value.replace(secret, WITHHELD)
        return value

    return _map_scalars(withheld, plain(node), keys)


def shorten(text: str) -> str:
    """Cut an argument, even a malformed one, after the first name in it that marks a secret."""
    for match in re.finditer(r"(?<![\w.-])(?:(--[\w.-]+) |([\w.-]+)['\"]? ?[=:])", text):
        is_reference = re.fullmatch(r"['\" ]*\$\{[^,{}]*\}['\"]*", text[match.end() :])
        if marks_secret((match[1] or match[2],)) and not is_reference:
            return text[: match.end()] + "..."
    return str(withhold(text))


# Comparing with a checkpoint


def digests(config: Config) -> dict[str, str]:
    """Return a digest for each setting whose value `safe_settings` does not show in full."""
    safe = safe_settings(config)
    hidden = {key: value for key, value in _plain_settings(config).items() if value != safe[key]}
    return {key: digest(key, value) for key, value in hidden.items()}


def digest(key: str, value: Any) -> str:
    """Return a digest of a plain value, which stays the same when a secret in it is replaced."""
    text = json.dumps(withhold(value, (key,)))
    # It is slow and short, in case the value holds a secret that nothing marks.
    return hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), 50_000, dklen=4).hex()


def from_environment(text: str) -> str | None:
    """Return the value of a text from `safe_settings`, or None if it needs an unset variable."""
    if WITHHELD in text or any(name not in os.environ for name in _VARIABLE.findall(text)):
        return None
    return _VARIABLE.sub(lambda match: os.environ[match[1]], text)


def _plain_settings(config: Config) -> dict[str, Any]:
    return {key: schema.to_tree(value) for key, value in schema.values(config).items()}


# Walking a tree


def _with_references(node: Any, keys: Keys, known: References) -> Any:
    if keys in known and (text := known[keys].text_for(node)):
        return text
    if isinstance(node, dict):
        return {key: _with_references(item, (*keys, key), known) for key, item in node.items()}
    if isinstance(node, list):
        return [_with_references(item, (*keys, i), known) for i, item in enumerate(node)]
    return escape(node)


def _secret_spans(keys: Keys, value: Any) -> list[tuple[int, int]]:
    """Return where a secret is typed in the text of a value. An interpolation is no secret."""
    text = str(value)
    if is_secret(keys, value) and text != MISSING:
        if not _INTERPOLATION.search(text):
            return [(0, len(text))]
        if defaults := [match.span(1) for match in _DEFAULT.finditer(text)]:
            return defaults
    if not isinstance(value, str):
        return []
    return [span for span in spans_in_text(text) if not _INTERPOLATION.search(text[slice(*span)])]


def _typed_secrets(node: Any, keys: Keys) -> Iterator[str]:
    for inner_keys, value in _scalars(plain(node), keys):
        text = str(value)
        spans = _secret_spans(inner_keys, value)
        if spans:  # of "Bearer abc", a server may quote only "abc"
            spans += _secret_spans((), value)
        for start, end in spans:
            yield text[start:end]


def _scalars(node: Any, keys: Keys = ()) -> list[tuple[Keys, Any]]:
    found: list[tuple[Keys, Any]] = []
    _map_scalars(lambda keys, value: found.append((keys, value)), node, keys)
    return found


def _map_scalars(function: Callable[[Keys, Any], Any], node: Any, keys: Keys) -> Any:
    if isinstance(node, dict):
        return {key: _map_scalars(function, item, (*keys, key)) for key, item in node.items()}
    if isinstance(node, list):
        return [_map_scalars(function, item, (*keys, i)) for i, item in enumerate(node)]
    return function(keys, node)
