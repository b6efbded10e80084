"""Turns a row's images, videos and audio, as users write them, into a record in the store.

A bad row raises ValueError, and the caller adds the file and the row's number to the message.
"""

import base64
import hashlib
import io
import re
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from picoverl.extensions.media import processing, store
from picoverl.extensions.media.store import Item
from picoverl.prompts import tokens
from picoverl.prompts.media_columns import MediaColumns
from picoverl.prompts.rows import save_bytes
from picoverl.prompts.tokens import Messages

VIDEO_OPTIONS = ("fps", "nframes", "min_frames", "max_frames")


def encode(
    messages: Messages,
    values: dict[str, list[Any]],
    folder: Path,
    media: MediaColumns,
    template_options: dict[str, Any],
) -> tuple[list[int], dict[str, Any]]:
    """Store a prompt's record. Return its ids, with -1 for each placeholder, and the cache's note.

    `values` holds the row's media by kind. A relative path may start from the data file's `folder`.
    """
    policy, tokenizer = media.policy, media.policy.tokenizer
    items = {}
    for kind in values:
        items[kind] = [_item(kind, value, folder) for value in values[kind]]

    processor = processing.processor_at(policy.path)
    processing.check_options(processor, media.processor_options)
    text = _render(messages, list(items), processor, tokenizer, template_options)
    if tokens.leading_ids(tokenizer) and not text.startswith(tokenizer.bos_token):
        text = tokenizer.bos_token + text
    record = {"text": text, "processor": policy.path, "options": media.processor_options, **items}
    try:
        ids = processing.process(record)["input_ids"][0].tolist()
    except (TypeError, IndexError, KeyError, RuntimeError, StopIteration) as error:
        raise ValueError(f"the processor fails on it: {error!r}") from None
    number = store.add(record | {"ids": ids})

    note: dict[str, Any] = {"number": number, "digests": {}}
    paths = [str(store.path_of(number))]
    placeholders = set()
    for kind in items:
        note[kind] = len(items[kind])
        placeholders.add(getattr(policy.config, f"{kind}_token_id"))
        note["digests"][media.keys[kind]] = [item | {"files": None} for item in items[kind]]
        for item in items[kind]:
            paths += item["files"]
    note["stamps"] = {path: store.stamp(path) for path in paths}
    return [-1 if token in placeholders else token for token in ids], note


# The prompt's text


def _render(
    messages: Messages, kinds: list[str], processor: Any, tokenizer: Any, options: dict[str, Any]
) -> str:
    """Apply the chat template, with the processor's marker in place of each tag like <image>."""
    tag = re.compile(f"<({'|'.join(kinds)})>")
    markers = {}
    for kind in kinds:  # Gemma's processor expands its "beginning of image" token
        marker = getattr(processor, "boi_token", None) or getattr(processor, f"{kind}_token")
        markers[kind] = str(marker)

    def as_parts(content: str) -> list[dict[str, str]]:
        parts = []
        for index, piece in enumerate(tag.split(content)):  # text and kinds alternate
            if index % 2:
                parts.append({"type": piece, piece: ""})
            elif piece:
                parts.append({"type": "text", "text": piece})
        return parts

    def with_markers(content: str) -> str:
        return tag.sub(lambda match: markers[match[1]], content)

    def render_with(convert: Callable[[str], Any]) -> str:
        converted = []
        for message in messages:
            if tag.search(message.get("content", "")):
                message = message | {"content": convert(message["content"])}
            converted.append(message)
        return tokens.render(converted, tokenizer, options)

    # A template that was made for media takes parts, and writes the markers itself.
    if re.search(r"\btype\b", tokenizer.chat_template or ""):
        text = render_with(as_parts)
        if all(marker in text for marker in markers.values()):
            return text
    return render_with(with_markers)


# The items


def _item(kind: str, value: Any, folder: Path) -> Item:
    """Return the record's item for one image, video or audio clip."""
    if kind == "audio" and isinstance(value, dict) and "array" in value:
        value = _save_as_wave(value)
    if isinstance(value, dict):
        source, options = _source_and_options(kind, value)
        return _item(kind, source, folder) | options

    item: Item = {}
    if kind == "video" and isinstance(value, list) and value:
        item["files"] = [_item("image", frame, folder)["files"][0] for frame in value]
        item["is_frames"] = True
    else:
        item["files"] = [_find_file(kind, value, folder)]
    digests = b"".join(map(_digest, item["files"]))
    item["digest"] = hashlib.sha256(digests).hexdigest()[:16]
    return item


def _source_and_options(kind: str, value: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Split an item that is written as an object into its source and a video's options."""
    source_keys = ("bytes", kind, "path", f"{kind}_url")  # in order of preference
    known = {*source_keys, "type"}
    if kind == "video":
        known.update(VIDEO_OPTIONS)
    if unknown := value.keys() - known:
        raise ValueError(
            f"an item's {', '.join(sorted(unknown))} would have no effect. To resize, set "
            "data.mm_processor_kwargs"
        )
    options = {name: value[name] for name in VIDEO_OPTIONS if name in value}
    for key in source_keys:
        if key in value:
            return value[key], options
    return None, options


def _find_file(kind: str, value: Any, folder: Path) -> str:
    """Return the absolute path of the readable file that a path or a data URL stands for."""
    if not isinstance(value, str):  # bytes have become a path by now: see prompts/rows.py
        raise ValueError(f"each {kind} must be a path, bytes, or an object with bytes or {kind}")
    if value.startswith("data:"):
        return save_bytes(base64.b64decode(value.partition(",")[2]))
    if re.match("https?://", value):
        raise ValueError(f"its {kind} {value[:200]} is on the web. Download it, and give its path")
    path = Path(value.removeprefix("file://")).expanduser()
    try:
        for candidate in (folder / path, path):
            if candidate.is_file():
                candidate.open("rb").close()
                return str(candidate.absolute())  # a link stays, since it may be pointed elsewhere
    except OSError as error:
        raise ValueError(f"its {kind} {value[:200]!r} cannot be read: {error.strerror}") from None
    raise ValueError(f"there is no {kind} at {value[:200]!r}")


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _save_as_wave(value: dict[str, Any]) -> str:
    """Write an array of samples as a mono 32-bit WAV file, and return its path."""
    if "sampling_rate" not in value:
        raise ValueError("an audio's array needs a sampling_rate beside it")
    samples = np.clip(np.array(value["array"], dtype=float), -1, 1) * (2**31 - 1)
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 4, int(value["sampling_rate"]), 0, "NONE", ""))
        file.writeframes(samples.astype("<i4").tobytes())
    return save_bytes(content.getvalue())
