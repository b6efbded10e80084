"""The output head, a slice of the vocabulary at a time, so that the logits never exist whole.

`token_statistics` is the definition. `chunked_statistics` gives the same values and gradients, and
computes each slice again in the backward pass. N tokens, V vocabulary, K candidates.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from picoverl.forward import cpu

# How many logits exist at once. A CPU wants them in its cache; a GPU needs many to stay busy.
CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**27}


@dataclass(frozen=True)
class HeadOptions:
    """Which outputs the head is asked for."""

    names: Collection[str]  # besides log_probs: entropy, sum_pi_squared, top_ids, log_probs_at_top
    temperature: float = 1.0
    top_k: int = 0
    top_among: int | None = None  # only the first so many ids can be among the top


def postprocess_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """What a model's own forward method does after its output layer."""
    logits = logits.float()
    if scale := getattr(config, "logit_scale", None):  # Cohere
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma 2
        logits = torch.tanh(logits / cap) * cap
    return logits


def head_logits(model: Any, hidden: Tensor) -> Tensor:
    return postprocess_logits(model.get_output_embeddings()(hidden), model.config.get_text_config())


def token_statistics(logits: Tensor, ids: Tensor, wanted: HeadOptions) -> dict[str, Tensor]:
    """`ids` is [N, 1 + K]: the sampled token, and then any candidates."""
    log_probs = (logits / wanted.temperature).log_softmax(-1)
    entropy = -torch.linalg.vecdot(log_probs.exp(), log_probs)
    top = log_probs[:, : wanted.top_among].topk(wanted.top_k)
    return _named(log_probs.gather(-1, ids), entropy, (2 * log_probs).exp().sum(-1), *top)


def _named(
    picked: Tensor, entropy: Tensor, sum_pi_squared: Tensor, top: Tensor, top_ids: Tensor
) -> dict[str, Tensor]:
    return {
        "log_probs": picked[:, 0].clone(),  # FSDP's backward hook can miss a view
        "log_probs_at_top": picked[:, 1:].clone(),
        "entropy": entropy,
        "sum_pi_squared": sum_pi_squared,
        "top_log_probs": top,
        "top_ids": top_ids,
    }


def chunked_statistics(
    model: Any, hidden: Tensor, ids: Tensor, wanted: HeadOptions
) -> dict[str, Tensor]:
    config, layer = model.config.get_text_config(), model.get_output_embeddings()
    weight, bias = layer.weight, getattr(layer, "bias", None)
    if type(layer) is not nn.Linear:  # an adapter's layer: see what it makes of the unit vectors
        width = hidden.shape[1]
        images = layer(torch.eye(width + 1, width, dtype=hidden.dtype, device=hidden.device))
        weight, bias = (images[:-1] - images[-1]).T.contiguous(), images[-1]

    def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = postprocess_logits(cpu.linear(hidden, weight, bias), config)
        return logits if wanted.temperature == 1 else logits / wanted.temperature

    parameters = [weight] if bias is None else [weight, bias]
    return _named(*_Statistics.apply(logits_of, ids, wanted, hidden, *parameters))


def _slices(ids: Tensor, vocabulary: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice, the places of `ids` in it, and which of them lie in it at all."""
    size = CHUNK_LOGITS[ids.device.type] // max(1, len(ids))
    size = 2 ** max(0, size.bit_length() - 1)  # few shapes, and ones that the hardware likes
    for start in range(0, vocabulary, size):
        end = min(start + size, vocabulary)
        yield slice(start, end), ids.clamp(start, end - 1) - start, (start <= ids) & (ids < end)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        logits_of: Callable[..., Tensor],
        ids: Tensor,
        wanted: HeadOptions,
        hidden: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        # Running sums of e = exp(logit - peak), of e * (logit - peak), and of e squared.
        total, weighted, squares = torch.zeros(3, len(ids), device=ids.device)
        peak = torch.full_like(total, -1e30)
        picked = torch.zeros(ids.shape, device=ids.device)
        top, top_ids = picked[:, :0], ids[:, :0]
        for part, places, is_here in _slices(ids, len(parameters[0])):
            logits = logits_of(hidden, *(each[part] for each in parameters))
            picked = torch.where(is_here, logits.gather(-1, places), picked)
            if wanted.top_k:
                top, top_ids = _with_the_top_of(logits, part.start, top, top_ids, wanted)
            old_peak, peak = peak, torch.maximum(peak, logits.amax(-1))
            fading = (old_peak - peak).exp()
            e = logits.sub_(peak[:, None]).exp()
            weighted = fading * (weighted + (old_peak - peak) * total) + logits.mul_(e).sum(-1)
            total = fading * total + e.sum(-1)
            if "sum_pi_squared" in wanted.names:
                squares = fading**2 * squares + e.square_().sum(-1)

        log_total = total.log()
        entropy, squares = log_total - weighted / total, squares / total**2
        picked, top = (x - peak[:, None] - log_total[:, None] for x in (picked, top))
        context.logits_of = logits_of
        context.save_for_backward(ids, peak, log_total, entropy, squares, hidden, *parameters)
        context.mark_non_differentiable(top, top_ids)
        context.set_materialize_grads(False)
        return picked, entropy, squares, top, top_ids

    @staticmethod
    def backward(context: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        """With p the softmax, the gradient at a logit is, of log p(id): [it is id] - p; of the
        entropy H: -p (log p + H); and of S, the sum of squares: 2 p (p - S)."""
        ids, peak, log_total, entropy, squares, hidden, *parameters = context.saved_tensors
        grad_picked, grad_entropy, grad_squares = grad_outputs[:3]
        grad_picked = (
            torch.zeros(ids.shape, device=ids.device) if grad_picked is None else grad_picked
        )
        needs = context.needs_input_grad[4:]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_parameters = [
            torch.empty_like(x) if needs[i] else None for i, x in enumerate(parameters)
        ]
        for part, places, is_here in _slices(ids, len(parameters[0])):
            own_hidden = hidden.detach().requires_grad_()
            own = [x.detach()[part].requires_grad_(needs[i]) for i, x in enumerate(parameters)]
            with torch.enable_grad():
                logits = context.logits_of(own_hidden, *own)
            log_p = (logits - peak[:, None]).sub_(log_total[:, None])
            p, factor = log_p.exp(), -grad_picked.sum(-1, keepdim=True)
            if grad_entropy is not None:
                factor = factor - grad_entropy[:, None] * (log_p + entropy[:, None])
            if grad_squares is not None:
                factor = factor + 2 * grad_squares[:, None] * (p - squares[:, None])
            logits.backward(p.mul_(factor).scatter_add_(-1, places, grad_picked * is_here))
            grad_hidden += own_hidden.grad
            for whole, piece in zip(grad_parameters, own, strict=True):
                if whole is not None:
                    whole[part] = piece.grad
        return None, None, None, grad_hidden.to(hidden.dtype), *grad_parameters


def _with_the_top_of(
    logits: Tensor, first_id: int, top: Tensor, top_ids: Tensor, wanted: HeadOptions
) -> tuple[Tensor, Tensor]:
    logits = logits[:, : max(0, wanted.top_among - first_id)] if wanted.top_among else logits
    new, places = logits.topk(min(wanted.top_k, logits.shape[1]))
    both, both_ids = torch.cat([top, new], -1), torch.cat([top_ids, first_id + places], -1)
    top, order = both.topk(min(wanted.top_k, both.shape[1]))
    return top, both_ids.gather(-1, order)
