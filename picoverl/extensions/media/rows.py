"""A row's pictures, videos and sounds, as users write them, to a record in the media store."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import wave
from pathlib import Path
from typing import Any

import numpy as np

from picoverl.extensions.media import store
from picoverl.prompts import tokens
from picoverl.prompts.rows import column, parse_nested
from picoverl.prompts.tokens import Messages
from picoverl.settings import schema
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

FAMILIES = {
    **dict.fromkeys(["idefics3", "gemma3"], ("image",)),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], ("image", "video")),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], ("image", "video")),
    "qwen2_audio": ("audio",),
}
VIDEO_OPTIONS = ("fps", "nframes", "min_frames", "max_frames")
Row = dict[str, Any]


class MediaRows:
    """`policy` is a `ModelSource`."""

    def __init__(self, config: Config, policy: Any) -> None:
        values, self.path = schema.values(config), policy.path
        self.keys = {kind: values[f"data.{kind}_key"] for kind in store.KINDS}
        self.options, self.most_images = (
            values["data.mm_processor_kwargs"],
            values["rollout.limit_images"],
        )
        self.kinds, self.config = FAMILIES.get(policy.config.model_type, ()), policy.config
        self.processor_files = policy.processor_files() if self.kinds else []
        obstacles = (
            "data.messages_key",
            "rollout.multi_turn.environment.call_reset",
            "rollout.server_urls",
        )
        self.obstacle = next((key for key in obstacles if values[key]), None)

    def __repr__(self) -> str:
        """All that the prompt cache depends on."""
        own = (self.path, self.options, self.most_images, self.obstacle, self.processor_files)
        return repr((self.keys, self.kinds and own))

    def items(self, row: Row, folder: Path) -> dict[str, list[Row]]:
        """By kind, if it has any. A relative path may start from the data file's `folder`."""
        found = {}
        for kind, key in self.keys.items():
            value = parse_nested(column(row, key), key) if key else None
            listed = value if isinstance(value, list) else [value]
            if not (listed := [each for each in listed if each not in (None, "", {})]):
                continue
            if kind not in self.kinds:
                takers = ", ".join(name for name in FAMILIES if kind in FAMILIES[name])
                raise ValueError(
                    f"column {key} holds media, and {self.path} takes no {kind} here; these do: "
                    f"{takers}. To train on the text alone, set data.{kind}_key=null"
                )
            if self.obstacle:
                raise ValueError(f"column {key} holds media, which {self.obstacle} cannot take")
            found[kind] = [_item(kind, each, folder) for each in listed]
        if len(found.get("image", ())) > (self.most_images or np.inf):
            raise ValueError(f"it has more images than rollout.limit_images, {self.most_images}")
        return found

    def check_counts(self, messages: Messages, items: dict[str, list[Row]]) -> str:
        """Returns what is wrong, if anything."""
        for kind in (each for each in self.kinds if self.keys[each]):
            tags = sum(message.get("content", "").count(f"<{kind}>") for message in messages)
            if tags != (count := len(items.get(kind, ()))):
                return f"its text has {tags} <{kind}>, and column {self.keys[kind]} has {count}"
        return ""

    def encode(
        self, messages: Messages, items: dict[str, list[Row]], tokenizer: Any, options: Row
    ) -> tuple[list[int], int]:
        """The ids, with -1 for each placeholder, and the number of their record."""
        from picoverl.extensions.media import processing

        processor = processing.processor_at(self.path)
        text = _rendered(messages, list(items), processor, tokenizer, options)
        if tokens.leading_ids(tokenizer) and not text.startswith(tokenizer.bos_token):
            text = tokenizer.bos_token + text
        record = {"text": text, "processor": self.path, "options": self.options, **items}
        try:
            ids = processing.processed(record)["input_ids"][0].tolist()
        except (TypeError, IndexError, KeyError, RuntimeError, StopIteration) as error:
            raise ValueError(f"the processor fails on it: {error!r}") from None
        placeholders = {getattr(self.config, f"{kind}_token_id") for kind in items}
        return [-1 if x in placeholders else x for x in ids], store.add(record | {"ids": ids})


def _rendered(
    messages: Messages, kinds: list[str], processor: Any, tokenizer: Any, options: Row
) -> str:
    """A template of the family's takes parts. Any other gets the processor's markers as text."""
    tag = re.compile(f"<({'|'.join(kinds)})>")
    markers = {
        kind: getattr(processor, "boi_token", None) or getattr(processor, f"{kind}_token")
        for kind in kinds
    }

    def in_parts(text: str) -> list[Row]:
        pieces = enumerate(tag.split(text))
        return [
            {"type": x, x: ""} if i % 2 else {"type": "text", "text": x} for i, x in pieces if x
        ]

    def written(content: Any) -> Messages:
        return [
            m | {"content": content(m["content"])} if tag.search(m.get("content", "")) else m
            for m in messages
        ]

    if re.search(r"\btype\b", tokenizer.chat_template or ""):
        text = tokens.render(written(in_parts), tokenizer, options)
        if all(str(marker) in text for marker in markers.values()):
            return text
    as_markers = written(lambda text: tag.sub(lambda match: str(markers[match[1]]), text))
    return tokens.render(as_markers, tokenizer, options)


def _item(kind: str, value: Any, folder: Path) -> Row:
    """`files`, a `digest` of their content, and a video's options."""
    options: Row = {}
    if isinstance(value, dict) and "array" in value and kind == "audio":
        value = _as_wave(value)
    if isinstance(value, dict):
        sources = ("bytes", kind, "path", f"{kind}_url")
        known = {*sources, "type", *(VIDEO_OPTIONS if kind == "video" else ())}
        if unknown := value.keys() - known:
            raise ValueError(
                f"an item's {', '.join(sorted(unknown))} would have no effect. To resize, set "
                "data.mm_processor_kwargs"
            )
        options = {name: value[name] for name in VIDEO_OPTIONS if name in value}
        value = next((value[name] for name in sources if name in value), None)
    if kind == "video" and isinstance(value, list) and value:
        files, options["is_frames"] = [_item("image", x, folder)["files"][0] for x in value], True
    elif isinstance(value, dict):
        return _item(kind, value, folder) | options
    else:
        files = [_file(kind, value, folder)]
    digest = hashlib.sha256(b"".join(map(_digest, files))).hexdigest()[:16]
    return {"files": files, "digest": digest, **options}


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _file(kind: str, value: Any, folder: Path) -> str:
    if not isinstance(value, str):
        raise ValueError(f"each {kind} must be a path, bytes, or an object with bytes or {kind}")
    if value.startswith("data:"):
        return store.keep(base64.b64decode(value.partition(",")[2]))
    if re.match("https?://", value):
        raise ValueError(f"its {kind} {value[:200]} is on the web. Download it, and give its path")
    path = Path(value.removeprefix("file://")).expanduser()
    try:
        if found := next(
            (x for x in (folder / path, path) if x.is_file() and _digest(str(x))), None
        ):
            return str(found.resolve())
    except OSError as error:
        raise ValueError(f"its {kind} {value[:200]!r} cannot be read: {error.strerror}") from None
    raise ValueError(f"there is no {kind} at {value[:200]!r}")


def _as_wave(value: Row) -> str:
    if "sampling_rate" not in value:
        raise ValueError("an audio's array needs a sampling_rate beside it")
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 4, int(value["sampling_rate"]), 0, "NONE", ""))
        samples = np.clip(np.array(value["array"], dtype=float), -1, 1) * (2**31 - 1)
        file.writeframes(samples.astype("<i4").tobytes())
    return store.keep(content.getvalue())
