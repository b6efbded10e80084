"""Gives vLLM prompts with media. It runs the processor itself, and must arrive at the same ids."""

import functools
import re
from typing import Any

import transformers
from packaging.version import Version
from torch import Tensor

from picoverl import distributed
from picoverl.extensions.media import processing, store
from picoverl.models.source import Media
from picoverl.models.weight_files import Weights
from picoverl.prompts.media_columns import with_placeholders


def options(media: Media) -> dict[str, Any]:
    """Return the further arguments of `vllm.LLM` for a run with media."""
    return {
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": media.counts,
        "mm_processor_kwargs": media.options,
        "mm_processor_cache_gb": 0,  # `_render_prompt` has the cache
        "mm_device_do_normalize": False,  # it would need a buffer that the weight sync never sends
        "skip_mm_profiling": not distributed.has_gpu(),
    }


def renamed(weights: Weights) -> Weights:
    """Yield the weights under their names in the published files, which are all that vLLM knows."""
    for name, tensor in weights:
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        name = name.replace("language_model.model.model.", "language_model.model.")
        yield name, tensor


def take_the_trainers_positions(model: Any) -> None:
    """Patch vLLM's Qwen2-VL or Qwen2.5-VL to use transformers' positions after a video.

    vLLM continues from the time of the last frame. Before 5.27, transformers continues from the
    width or the height.
    """
    if Version(transformers.__version__).release >= (5, 27):
        return
    original = getattr(type(model), "get_mrope_input_positions", None)
    if original is None or not type(model).__name__.startswith("Qwen2"):
        return

    def patched(input_tokens: list[int], mm_features: Any) -> tuple[Tensor, int]:
        positions, _ = original(model, input_tokens, mm_features)
        for start, frames, height, width, _ in model.iter_mm_grid_thw(mm_features):
            end = start + frames * height * width
            span_in_vllm = int(positions[:, start:end].max() - positions[0, start]) + 1
            positions[:, end:] += max(height, width) - span_in_vllm
        shift = int(positions[0, -1]) + 1 - len(input_tokens)
        return positions, shift

    model.get_mrope_input_positions = patched


def rendered(renderer: Any, ids: Tensor) -> dict[str, Any]:
    """Return vLLM's input for a prompt with media, and for any tokens that follow it.

    The processor never sees those tokens, so a placeholder that the model sampled stays a token.
    """
    prompt = _render_prompt(renderer, store.number_in(ids))
    return prompt | {"prompt_token_ids": with_placeholders(ids).tolist()}


@functools.lru_cache(8)
def _render_prompt(renderer: Any, number: int) -> dict[str, Any]:
    record = store.read(number)
    media = processing.decode(record)
    for _, metadata in media.get("video", ()):
        metadata["do_sample_frames"] = False
    tokenizer = processing.processor_at(record["processor"]).tokenizer
    unexpanded_ids = tokenizer(record["text"], add_special_tokens=False)["input_ids"]
    request = {"prompt_token_ids": unexpanded_ids, "multi_modal_data": media}
    (prompt,) = renderer.render_cmpl([request])
    if list(prompt["prompt_token_ids"]) != record["ids"]:
        raise RuntimeError(
            "vLLM and the processor give different tokens for a prompt with media "
            f"({len(prompt['prompt_token_ids'])} and {len(record['ids'])} of them). "
            "Set rollout.name=hf."
        )
    return dict(prompt)
