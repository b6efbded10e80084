"""Which of a split's rows are used."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from picoverl import distributed
from picoverl.errors import ConfigError, notice
from picoverl.media import store
from picoverl.prompts.cache import PromptCache


class Limits(Protocol):
    """The `data` section."""

    @property
    def train_max_samples(self) -> int: ...
    @property
    def val_max_samples(self) -> int: ...
    @property
    def max_prompt_length(self) -> int: ...
    @property
    def filter_overlong_prompts(self) -> bool: ...
    @property
    def truncation(self) -> str: ...
    @property
    def shuffle(self) -> bool: ...


def order(count: int, shuffle: bool, *seed: int | str) -> NDArray[Any]:
    if not shuffle:
        return np.arange(count)
    return torch.randperm(count, generator=distributed.generator(*seed)).numpy()


def choose_rows(cache: PromptCache, cfg: Limits, split: str, seed: int) -> tuple[NDArray[Any], str]:
    """The rows to use, and an account of the others."""
    is_settled = {"continue_final_message", "add_generation_prompt"} & cache.options.keys()
    if "assistant" in cache.last_roles() and cache.tokenizer.chat_template and not is_settled:
        notice(
            f"warning: some prompts of data.{split}_files end with the assistant's message, and a "
            "new turn opens after it. To have it continued, set data.continue_final_message."
        )
    lengths = cache.lengths
    rows = np.arange(len(lengths))
    wanted = cfg.train_max_samples if split == "train" else cfg.val_max_samples
    if wanted > 0:
        # Runs with different seeds are still validated on the same rows.
        shuffled = order(len(rows), cfg.shuffle, seed if split == "train" else 0, "subset")
        rows = np.sort(shuffled[:wanted])
    overlong = rows[lengths[rows] > cfg.max_prompt_length]
    has_media = any(map(cache.most_media, store.KINDS))
    if len(overlong) and not cfg.filter_overlong_prompts and cfg.truncation == "error":
        length, key = lengths[overlong[0]], "data.max_prompt_length"
        key += " plus data.max_response_length" * bool(getattr(cfg, "messages_key", None))
        raise ConfigError(
            f"{cache.row(overlong[0])['origin']}: the prompt has {length} tokens"
            f"{' or more' * int(length == cache.cut_length)}, and {key} is "
            f"{cfg.max_prompt_length} ({len(overlong)} rows are over it). Raise it, or set "
            "data.filter_overlong_prompts or data.truncation."
        )
    for row in map(cache.row, () if cfg.filter_overlong_prompts or not has_media else overlong):
        if min(row["ids"]) < 0:
            raise ConfigError(
                f"{row['origin']}: the prompt has {len(row['ids'])} tokens with its media, and is "
                "never cut. Raise data.max_prompt_length, set data.filter_overlong_prompts, or "
                "choose a smaller size in data.mm_processor_kwargs."
            )
    kept = np.setdiff1d(rows, overlong) if cfg.filter_overlong_prompts else rows
    summary = (
        f"{len(lengths)} rows read, {len(kept)} kept, {len(rows) - len(kept)} dropped as "
        f"overlong, {len(lengths) - len(rows)} beyond data.{split}_max_samples"
    )
    if len(overlong) and not cfg.filter_overlong_prompts:
        summary += f"; {len(overlong)} of those kept are truncated"
    return kept, summary
