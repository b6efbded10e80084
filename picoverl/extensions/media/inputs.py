"""The language model's inputs for a packed row in which some prompts have media.

Each such prompt goes once through the model's own wrapper, which is stopped where it would call the
language model. So the towers, the merging and the positions are all the family's own.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from picoverl.extensions.media import processing
from picoverl.extensions.media import store

SEE_BOTH_WAYS = ("gemma3",)  # families whose tokens of one picture attend to each other
_shifts: dict[int, int] = {}  # by record: a later token's position, less its index


class Sequence(NamedTuple):
    ids: Tensor  # from the start of a prompt
    places: Tensor  # in the row, of its last tokens. Those hold all its media, or none


class Inputs(NamedTuple):
    arguments: dict[str, Any]  # for the language model
    pictures: Tensor | None  # for `attention.PackedLayout`


class _Reached(Exception):
    pass


def _encoded(model: Any, number: int) -> dict[str, Any]:
    """What the wrapper hands to the language model, for the whole prompt."""

    def stop(_module: Any, _arguments: Any, options: dict[str, Any]) -> None:
        raise _Reached(options)

    like = model.get_input_embeddings().weight
    arguments = {
        name: x.to(
            like.device, like.dtype if "pixel_values" in name or "features" in name else None
        )
        for name, x in processing.model_arguments(number).items()
        if name != "attention_mask"
    }
    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
        try:
            model.base_model(**arguments, use_cache=False)
        except _Reached as reached:
            found: dict[str, Any] = reached.args[0]
    positions = found.get("position_ids")
    _shifts[number] = (
        0 if positions is None else int(positions[-1, 0, -1]) + 1 - positions.shape[-1]
    )
    return found


def shift_of(model: Any, ids: Tensor) -> int:
    """In Qwen's models a picture takes fewer positions than tokens."""
    if not store.has_media(ids):
        return 0
    if store.number_in(ids) not in _shifts:
        _encoded(model, store.number_in(ids))
    return _shifts[store.number_in(ids)]


def for_row(
    model: Any,
    ids: Tensor,
    positions: Tensor,
    sequences: Iterable[Sequence],
    own: slice = slice(None),
) -> Inputs:
    """`ids` and `positions` are the whole row's, on the host. This rank runs the `own` part."""
    embeddings = model.get_input_embeddings()
    device = embeddings.weight.device
    embeds = embeddings(ids.clamp(min=0).to(device))
    axes, deeper, encoded = positions.repeat(3, 1), list[Tensor](), {}
    for whole, places in (each for each in sequences if store.has_media(each.ids)):
        number, start = store.number_in(whole), len(whole) - len(places)
        marked = places[whole[start:] < 0].to(device)
        if len(marked) and number not in encoded:
            found = encoded[number] = _encoded(model, number)
            in_prompt = (whole < 0).nonzero()[:, 0].to(device)
            embeds = embeds.index_copy(0, marked, found["inputs_embeds"][0, in_prompt])
            for depth, features in enumerate(found.get("deepstack_visual_embeds") or ()):
                deeper += [torch.zeros_like(embeds)] * (depth == len(deeper))
                deeper[depth] = deeper[depth].index_copy(0, marked, features.to(embeds.dtype))
        own_axes = (torch.arange(len(whole)) + shift_of(model, whole)).repeat(3, 1)
        if (known := encoded.get(number, {}).get("position_ids")) is not None:
            own_axes[:, : known.shape[-1]] = known[-3:, 0].cpu()
        axes[:, places] = own_axes[:, start:]

    is_media, is_flat = ids < 0, bool((axes == axes[0]).all())
    arguments = {"inputs_embeds": embeds[None, own]}
    arguments["position_ids"] = (axes[:1, own] if is_flat else axes[:, None, own]).to(device)
    if deeper:
        mask = arguments["visual_pos_masks"] = is_media[None, own].to(device)
        arguments["deepstack_visual_embeds"] = [each[own][mask[0]] for each in deeper]
    starts = is_media & ~torch.cat([is_media[:1] & False, is_media[:-1]])
    has_pictures = model.config.model_type in SEE_BOTH_WAYS and is_media.any()
    return Inputs(arguments, starts.cumsum(0) * is_media if has_pictures else None)
