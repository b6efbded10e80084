"""Builds the language model's inputs for a packed row in which some prompts have media.

Each such prompt goes once through the multimodal model, which is stopped where it would call its
language model. So transformers' code for the family runs the towers, merges their output with the
text's embeddings and computes the positions, and none of that is repeated here.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from picoverl.extensions.media import processing, store
from picoverl.prompts.media_columns import has_media

BIDIRECTIONAL_IMAGES = ("gemma3",)  # families in which an image's tokens all attend to each other
_shifts: dict[int, int] = {}  # by record number: see `shift_of`


class Sequence(NamedTuple):
    """A prompt, perhaps with a response. The row may hold only its end, if a prefix is shared."""

    ids: Tensor  # from the start of the prompt
    places: Tensor  # the row's index for each of the last tokens; these hold all its media, or none


class Inputs(NamedTuple):
    arguments: dict[str, Any]  # for the language model
    image_numbers: Tensor | None  # per token, from 1, and 0 for text; for `attention.PackedLayout`


class _ReachedLanguageModel(Exception):
    """Stops the multimodal model's forward pass, and carries the language model's arguments."""


def _encode_prompt(model: Any, number: int) -> dict[str, Any]:
    """Return the arguments that the model passes to its language model, for this record."""

    def stop(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        raise _ReachedLanguageModel(kwargs)

    weight = model.get_input_embeddings().weight
    arguments = {}
    for name, tensor in processing.model_arguments(number).items():
        if "pixel_values" in name or "features" in name:
            arguments[name] = tensor.to(weight.device, weight.dtype, non_blocking=True)
        elif name != "attention_mask":
            arguments[name] = tensor.to(weight.device, non_blocking=True)
    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
        try:
            model.base_model(**arguments, use_cache=False)
        except _ReachedLanguageModel as reached:
            encoded: dict[str, Any] = reached.args[0]

    _shifts[number] = 0
    if (positions := encoded.get("position_ids")) is not None:
        _shifts[number] = int(positions[-1, 0, -1]) + 1 - positions.shape[-1]
    return encoded


def shift_of(model: Any, ids: Tensor) -> int:
    """Return position minus index for the tokens after this prompt.

    It is negative in Qwen's models, where an image takes fewer positions than tokens.
    """
    if not has_media(ids):
        return 0
    number = store.number_in(ids)
    if number not in _shifts:
        _encode_prompt(model, number)
    return _shifts[number]


def for_row(
    model: Any,
    ids: Tensor,
    positions: Tensor,
    sequences: Iterable[Sequence],
    local: slice = slice(None),
) -> Inputs:
    """Return the inputs for this rank's `local` part of a row.

    `ids` and `positions` cover the full row, and are in host memory.
    """
    embedding = model.get_input_embeddings()
    device = embedding.weight.device
    embeds = embedding(ids.clamp(min=0).to(device, non_blocking=True))
    axes = positions.repeat(3, 1)  # Qwen's rotary positions: time, height and width
    deepstack: list[Tensor] = []  # Qwen3-VL adds these image features to its first layers' outputs
    encoded: dict[int, dict[str, Any]] = {}  # by record number

    for sequence in sequences:
        if not has_media(sequence.ids):
            continue
        number = store.number_in(sequence.ids)
        start = len(sequence.ids) - len(sequence.places)
        is_placeholder = sequence.ids < 0
        in_row = sequence.places[is_placeholder[start:]].to(device, non_blocking=True)
        if len(in_row) and number not in encoded:  # a group's prompt is in the row only once
            prompt = encoded[number] = _encode_prompt(model, number)
            in_prompt = is_placeholder.nonzero()[:, 0].to(device, non_blocking=True)
            embeds = embeds.index_copy(0, in_row, prompt["inputs_embeds"][0, in_prompt])
            for depth, features in enumerate(prompt.get("deepstack_visual_embeds") or ()):
                if depth == len(deepstack):
                    deepstack.append(torch.zeros_like(embeds))
                deepstack[depth] = deepstack[depth].index_copy(0, in_row, features.to(embeds.dtype))
        axes[:, sequence.places] = _axes_of(model, sequence.ids, encoded.get(number, {}))[:, start:]

    arguments: dict[str, Any] = {"inputs_embeds": embeds[None, local]}
    if (axes == axes[0]).all():  # ordinary positions
        arguments["position_ids"] = axes[:1, local].to(device, non_blocking=True)
    else:
        arguments["position_ids"] = axes[:, None, local].to(device, non_blocking=True)

    is_media = ids < 0
    if deepstack:
        mask = is_media[local].to(device, non_blocking=True)
        arguments["visual_pos_masks"] = mask[None]
        arguments["deepstack_visual_embeds"] = [layer[local][mask] for layer in deepstack]

    image_numbers = None
    if model.config.model_type in BIDIRECTIONAL_IMAGES and is_media.any():
        follows_media = F.pad(is_media[:-1], (1, 0))
        starts_image = is_media & ~follows_media
        image_numbers = torch.where(is_media, starts_image.cumsum(0), 0)
    return Inputs(arguments, image_numbers)


def _axes_of(model: Any, ids: Tensor, prompt: dict[str, Any]) -> Tensor:
    """Return a sequence's [3, tokens] positions. `prompt` is from `_encode_prompt`, or empty."""
    axes = (torch.arange(len(ids)) + shift_of(model, ids)).repeat(3, 1)
    if (prompt_axes := prompt.get("position_ids")) is not None:
        axes[:, : prompt_axes.shape[-1]] = prompt_axes[-3:, 0].cpu()
    return axes
