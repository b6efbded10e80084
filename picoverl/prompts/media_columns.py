"""Notices images, video and audio in rows and prompts, which is all that a run on text needs.

In a prompt's ids, negative numbers stand for media. Everything that reads media is in
picoverl/extensions/media, which is imported only once a row has some.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from picoverl.prompts.rows import MEDIA_KINDS, Row, column, parse_nested
from picoverl.prompts.tokens import Messages

if TYPE_CHECKING:
    from config import Config
    from picoverl.models.source import ModelSource

FAMILIES = {  # the kinds of media that each model type takes
    "idefics3": ("image",),
    "gemma3": ("image",),
    "qwen2_vl": ("image", "video"),
    "qwen2_5_vl": ("image", "video"),
    "qwen3_vl": ("image", "video"),
    "qwen3_vl_moe": ("image", "video"),
    "qwen3_5": ("image", "video"),
    "qwen3_5_moe": ("image", "video"),
    "qwen2_audio": ("audio",),
}


def has_media(ids: Tensor) -> bool:
    return len(ids) > 0 and bool(ids.min() < 0)


def with_placeholders(ids: Tensor) -> Tensor:
    """Replace negative ids with the model's placeholder tokens. `ids` start with a whole prompt."""
    if not has_media(ids):
        return ids
    from picoverl.extensions.media import store

    prompt_ids = store.record_of(ids)["ids"]
    replaced = ids.clone()
    replaced[: len(prompt_ids)] = ids.new_tensor(prompt_ids)
    return replaced


def files_in(ids: Tensor, field: str = "files") -> dict[str, list[Any]]:
    """Return the "files" or the "digest" of each item of media in a prompt, by kind."""
    if not has_media(ids):
        return {}
    from picoverl.extensions.media import store

    record = store.record_of(ids)
    found = {}
    for kind in MEDIA_KINDS:
        if kind in record:
            found[kind] = [item[field] for item in record[kind]]
    return found


class MediaColumns:
    """Finds the media in a row, and refuses those that this model or this run cannot take."""

    def __init__(self, config: Config, policy: ModelSource) -> None:
        data = config.data
        self.policy = policy
        self.kinds = FAMILIES.get(policy.config.model_type, ())
        self.keys = {"image": data.image_key, "video": data.video_key, "audio": data.audio_key}
        self.processor_options = data.mm_processor_kwargs
        self.max_images = config.rollout.limit_images

        self.text_only_setting = None
        if data.messages_key:
            self.text_only_setting = "data.messages_key"
        elif config.rollout.multi_turn.environment.call_reset:
            self.text_only_setting = "rollout.multi_turn.environment.call_reset"
        elif config.rollout.server_urls:
            self.text_only_setting = "rollout.server_urls"

    def cache_key(self) -> list[Any]:
        """Return everything about media that the cached prompts depend on."""
        if not self.kinds:
            return [self.keys]
        extension = Path(__file__).parents[1] / "extensions" / "media"
        return [
            self.keys,
            self.processor_options,
            self.max_images,
            self.text_only_setting,
            Path.cwd(),  # relative paths start from it
            self.policy.path,
            self.policy.processor_files(),
            [file.read_bytes() for file in sorted(extension.glob("*.py"))],
        ]

    def has_column(self, row: Row) -> bool:
        return any(key in row for key in self.keys.values())

    def values(self, row: Row) -> dict[str, list[Any]]:
        """Return the row's media as the user wrote them, by kind. Absent kinds are left out."""
        found = {}
        for kind, key in self.keys.items():
            if not key:
                continue
            cell = parse_nested(column(row, key), key)
            if not isinstance(cell, list):
                cell = [cell]
            values = [value for value in cell if value not in (None, "", {})]
            if values:
                self._check_supported(kind, key)
                found[kind] = values
        if self.max_images and len(found.get("image", ())) > self.max_images:
            raise ValueError(f"it has more images than rollout.limit_images, {self.max_images}")
        return found

    def _check_supported(self, kind: str, key: str) -> None:
        if kind not in self.kinds:
            families = ", ".join(name for name in FAMILIES if kind in FAMILIES[name])
            raise ValueError(
                f"column {key} holds media, and {self.policy.path} takes no {kind} here; these do: "
                f"{families}. To train on the text alone, set data.{kind}_key=null"
            )
        if self.text_only_setting:
            raise ValueError(
                f"column {key} holds media, which {self.text_only_setting} cannot take"
            )

    def tag_mismatch(self, messages: Messages, values: dict[str, list[Any]]) -> str | None:
        """Return a message if the text does not have exactly one tag, like <image>, per item."""
        for kind in self.kinds:
            key = self.keys[kind]
            tags = sum(message.get("content", "").count(f"<{kind}>") for message in messages)
            items = len(values.get(kind, ()))
            if key and tags != items:
                return f"its text has {tags} <{kind}>, and column {key} has {items}"
        return None
