"""Prompts with media, for vLLM. It runs the processor itself, and must come to the same ids."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from picoverl.extensions.media import processing
from picoverl.extensions.media import store
from picoverl.models.source import Media
from picoverl.models.weight_files import Weights


def options(media: Media) -> dict[str, Any]:
    """For `vllm.LLM`."""
    return {
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": media.counts,
        "mm_processor_kwargs": media.options,
        "mm_processor_cache_gb": 0,  # each prompt is rendered once, here
        "mm_device_do_normalize": False,  # or the pixels' mean is a buffer, which no sync sends
        "skip_mm_profiling": not torch.cuda.is_available(),
    }


def renamed(weights: Weights) -> Weights:
    """Where vLLM knows only the names in the published files, and transformers gives others."""
    for name, tensor in weights:
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        yield name.replace("language_model.model.model.", "language_model.model."), tensor


def take_the_trainers_positions(model: Any) -> None:
    """After a video, vLLM's Qwen2.5-VL goes on from its last frame's time, and transformers' from
    its width or height."""
    own = getattr(type(model), "get_mrope_input_positions", None)
    if own is None or not type(model).__name__.startswith("Qwen2"):
        return

    def positions(input_tokens: list[int], mm_features: Any) -> tuple[Tensor, int]:
        found, _ = own(model, input_tokens, mm_features)
        for start, frames, height, width, _ in model.iter_mm_grid_thw(mm_features):
            end = start + frames * height * width
            found[:, end:] -= (
                int(found[:, start:end].max() - found[0, start]) + 1 - max(height, width)
            )
        return found, int(found[0, -1]) + 1 - len(input_tokens)

    model.get_mrope_input_positions = positions


def rendered(renderer: Any, ids: Tensor) -> dict[str, Any]:
    """What follows the prompt is added afterwards, so that a sampled placeholder stays a token."""
    return _prompt(renderer, store.number_in(ids)) | {
        "prompt_token_ids": store.with_placeholders(ids).tolist()
    }


@functools.lru_cache(8)
def _prompt(renderer: Any, number: int) -> dict[str, Any]:
    record = store.record(number)
    media, tokenizer = (
        processing.decoded(record),
        processing.processor_at(record["processor"]).tokenizer,
    )
    for _, about in media.get("video", ()):
        about["do_sample_frames"] = False
    narrow = tokenizer(record["text"], add_special_tokens=False)["input_ids"]
    (found,) = renderer.render_cmpl([{"prompt_token_ids": narrow, "multi_modal_data": media}])
    if list(found["prompt_token_ids"]) != record["ids"]:
        raise RuntimeError(
            f"vLLM makes other tokens of a prompt's media ({len(found['prompt_token_ids'])}) than "
            f"the processor does ({len(record['ids'])}). Set rollout.name=hf."
        )
    return dict(found)
