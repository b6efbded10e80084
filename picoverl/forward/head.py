"""The output head, computed on a slice of the vocabulary at a time, so the full logits never exist.

`token_statistics` is the definition. `chunked_statistics` gives the same values and gradients, and
recomputes each slice in the backward pass. Shapes: N tokens, V vocabulary, K candidates.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from picoverl.forward import cpu
from picoverl.forward.kernels import Kernel, pull_back

# How many logits exist at once. A CPU wants them in its cache; a GPU needs many to stay busy.
CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**27}
# Each width is a fused kernel of its own, so short micro-batches share this one.
WIDEST_SLICE = 8192


@dataclass(frozen=True)
class HeadOptions:
    """What the head is asked for."""

    names: Collection[str]  # the outputs that will be read: see `_by_name`
    temperature: float = 1.0
    top_k: int = 0
    top_among: int | None = None  # only ids below this can be among the top k
    trains_weights: bool = True  # false: the gradient reaches only the hidden states


def token_statistics(logits: Tensor, ids: Tensor, options: HeadOptions) -> dict[str, Tensor]:
    """Return the outputs for logits [N, V] and ids [N, 1 + K]: the sampled id, then candidates."""
    log_probs = (logits / options.temperature).log_softmax(-1)
    entropy = -torch.linalg.vecdot(log_probs.exp(), log_probs)
    sum_pi_squared = (2 * log_probs).exp().sum(-1)
    top_log_probs, top_ids = log_probs[:, : options.top_among].topk(options.top_k)
    at_ids = log_probs.gather(-1, ids.clamp(min=0))  # -1 is padding, whose value means nothing
    return _by_name(at_ids, entropy, sum_pi_squared, top_log_probs, top_ids)


def _by_name(
    at_ids: Tensor, entropy: Tensor, sum_pi_squared: Tensor, top_log_probs: Tensor, top_ids: Tensor
) -> dict[str, Tensor]:
    return {
        "log_probs": at_ids[:, 0].clone(),  # FSDP's backward hook can miss a view
        "unfiltered_log_probs": at_ids[:, 0].clone(),  # top-k and top-p change only the above
        "log_probs_at_top": at_ids[:, 1:].clone(),
        "entropy": entropy,
        "sum_pi_squared": sum_pi_squared,
        "top_log_probs": top_log_probs,
        "top_ids": top_ids,
    }


def head_logits(model: Any, hidden: Tensor) -> Tensor:
    """Return the full logits that the model makes of its last hidden states."""
    return postprocess_logits(model.get_output_embeddings()(hidden), model.config.get_text_config())


def postprocess_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Do what a model's own forward method does after its output layer."""
    logits = logits.float()
    if getattr(config, "logit_scale", None):  # Cohere
        logits = logits * config.logit_scale
    if getattr(config, "logits_scaling", None):  # Granite
        logits = logits / config.logits_scaling
    if getattr(config, "final_logit_softcapping", None):  # Gemma 2
        cap = config.final_logit_softcapping
        logits = torch.tanh(logits / cap) * cap
    return logits


def chunked_statistics(
    model: Any, hidden: Tensor, ids: Tensor, options: HeadOptions
) -> dict[str, Tensor]:
    """Return `token_statistics(head_logits(model, hidden), ids, options)`, in little memory."""
    layer = model.get_output_embeddings()
    is_fused = getattr(model, "has_fused_head", False)
    steps = _Steps(
        product=getattr(layer, "product", cpu.linear),  # a float32 head has its own
        to_logits=functools.partial(
            _to_logits, model.config.get_text_config(), options.temperature
        ),
        sums=_FUSED_SUMS if is_fused else _slice_sums,
        gradient=_FUSED_GRADIENT if is_fused else _slice_gradient,
    )
    hidden = hidden.to(layer.weight.dtype)  # Mamba 2's is float32
    parameters = _weight_and_bias(layer, hidden)
    if not options.trains_weights:
        parameters = [parameter.detach() for parameter in parameters]
    return _by_name(*_ChunkedStatistics.apply(steps, ids, options, hidden, *parameters))


class _Steps(NamedTuple):
    """What is done with each slice of the vocabulary."""

    product: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    to_logits: Callable[[Tensor], Tensor]  # it is elementwise, and keeps the order
    sums: Callable[..., Any]
    gradient: Callable[..., Any]

    def multiply(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.product(hidden, weight, bias)


def _to_logits(config: PreTrainedConfig, temperature: float, products: Tensor) -> Tensor:
    logits = postprocess_logits(products, config)
    if temperature != 1:
        logits = logits / temperature
    return logits


def _weight_and_bias(layer: Any, hidden: Tensor) -> list[Tensor]:
    """Return the output layer's weight, and its bias if it has one."""
    if type(layer) is not nn.Linear and not hasattr(layer, "product"):
        # A layer with a LoRA adapter is still affine: apply it to the unit vectors and to zero.
        width = hidden.shape[1]
        outputs = layer(torch.eye(width + 1, width, dtype=hidden.dtype, device=hidden.device))
        bias = outputs[-1]
        return [(outputs[:-1] - bias).T.contiguous(), bias]
    if layer.bias is None:
        return [layer.weight]
    return [layer.weight, layer.bias]


def _vocabulary_chunks(ids: Tensor, vocab_size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each slice of the vocabulary, the ids' columns in it, and which ids are in it."""
    size = min(WIDEST_SLICE, CHUNK_LOGITS[ids.device.type] // max(1, len(ids)))
    size = 2 ** max(0, size.bit_length() - 1)  # powers of 2 are few shapes, and fast ones
    for start in range(0, vocab_size, size):
        end = min(start + size, vocab_size)
        columns = ids.clamp(start, end - 1) - start
        is_inside = (start <= ids) & (ids < end)
        yield slice(start, end), columns, is_inside


class _ChunkedStatistics(torch.autograd.Function):
    """An online softmax. `parameters` are the output layer's weight, and its bias if it has one."""

    @staticmethod
    def forward(
        context: Any,
        steps: _Steps,
        ids: Tensor,
        options: HeadOptions,
        hidden: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        # With z = logit - the largest logit so far: running sums of e^z, z e^z and e^2z.
        sums = torch.zeros(3, len(ids), device=ids.device).unbind()
        max_logit = torch.full_like(sums[0], -1e30)
        products_at_ids = torch.zeros(ids.shape, device=ids.device)
        top_products, top_ids = products_at_ids[:, :0], ids[:, :0]
        needs_squares = "sum_pi_squared" in options.names

        for chunk, columns, is_inside in _vocabulary_chunks(ids, len(parameters[0])):
            products = steps.multiply(hidden, *(parameter[chunk] for parameter in parameters))
            products_at_ids = torch.where(is_inside, products.gather(-1, columns), products_at_ids)
            if options.top_k:
                top_products, top_ids = _merge_top(
                    top_products, top_ids, products, chunk.start, options
                )
            max_logit, sums = steps.sums(steps.to_logits, products, max_logit, sums, needs_squares)

        sum_exp, sum_z_exp, sum_exp_squared = sums
        log_sum = sum_exp.log()
        entropy = log_sum - sum_z_exp / sum_exp
        sum_pi_squared = sum_exp_squared / sum_exp**2
        log_probs = steps.to_logits(products_at_ids) - max_logit[:, None] - log_sum[:, None]
        top_log_probs = steps.to_logits(top_products) - max_logit[:, None] - log_sum[:, None]

        context.steps = steps
        statistics = (max_logit, log_sum, entropy, sum_pi_squared)
        context.save_for_backward(ids, *statistics, hidden, *parameters)
        context.mark_non_differentiable(top_log_probs, top_ids)
        context.set_materialize_grads(False)
        return log_probs, entropy, sum_pi_squared, top_log_probs, top_ids

    @staticmethod
    def backward(context: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        ids, max_logit, log_sum, entropy, sum_pi_squared, hidden, *parameters = (
            context.saved_tensors
        )
        statistics = (max_logit, log_sum, entropy, sum_pi_squared)
        steps = context.steps
        grad_log_probs, grad_entropy, grad_squares = grad_outputs[:3]
        if grad_log_probs is None:
            grad_log_probs = torch.zeros(ids.shape, device=ids.device)
        grads = (grad_log_probs.contiguous(), grad_entropy, grad_squares)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_parameters = []
        for parameter, is_trained in zip(parameters, context.needs_input_grad[4:], strict=True):
            grad_parameters.append(torch.empty_like(parameter) if is_trained else None)

        for chunk, columns, is_inside in _vocabulary_chunks(ids, len(parameters[0])):
            hidden_leaf = hidden.detach().requires_grad_()
            leaves = []
            for parameter, grad in zip(parameters, grad_parameters, strict=True):
                leaves.append(parameter.detach()[chunk].requires_grad_(grad is not None))
            with torch.enable_grad():
                products = steps.multiply(hidden_leaf, *leaves)
            products.backward(
                steps.gradient(steps.to_logits, products, columns, is_inside, statistics, grads)
            )

            grad_hidden += hidden_leaf.grad
            for grad, leaf in zip(grad_parameters, leaves, strict=True):
                if grad is not None:
                    grad[chunk] = leaf.grad
        return None, None, None, grad_hidden.to(hidden.dtype), *grad_parameters


def _slice_sums(
    to_logits: Callable[[Tensor], Tensor],
    products: Tensor,
    max_logit: Tensor,
    sums: tuple[Tensor, ...],
    needs_squares: bool,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the largest logit and the running sums, with one more slice in them."""
    sum_exp, sum_z_exp, sum_exp_squared = sums
    logits = to_logits(products)
    new_max = torch.maximum(max_logit, logits.amax(-1))
    shift = max_logit - new_max  # of every z in the sums so far
    rescale = shift.exp()
    z = logits - new_max[:, None]
    exp_z = z.exp()
    sum_z_exp = rescale * (sum_z_exp + shift * sum_exp) + z.mul_(exp_z).sum(-1)
    sum_exp = rescale * sum_exp + exp_z.sum(-1)
    if needs_squares:
        sum_exp_squared = rescale**2 * sum_exp_squared + exp_z.square_().sum(-1)
    return new_max, (sum_exp, sum_z_exp, sum_exp_squared)


def _slice_gradient(
    to_logits: Callable[[Tensor], Tensor],
    products: Tensor,
    columns: Tensor,
    is_inside: Tensor,
    statistics: tuple[Tensor, ...],
    grads: tuple[Any, ...],
) -> Tensor:
    """Return the gradient of a slice, from these derivatives by a logit whose probability is p.

    log p(id):              1 - p at that id, and -p elsewhere
    the entropy H:          -p (log p + H)
    the sum of squares S:   2 p (p - S)
    """
    max_logit, log_sum, entropy, sum_pi_squared = statistics
    grad_log_probs, grad_entropy, grad_squares = grads
    logits, to_grad_products = pull_back(to_logits, [products])
    log_p = (logits - max_logit[:, None]).sub_(log_sum[:, None])
    p = log_p.exp()
    factor = -grad_log_probs.sum(-1, keepdim=True)  # of p, in the gradient at each logit
    if grad_entropy is not None:
        factor = factor - grad_entropy[:, None] * (log_p + entropy[:, None])
    if grad_squares is not None:
        factor = factor + 2 * grad_squares[:, None] * (p - sum_pi_squared[:, None])
    grad_logits = _add_at(p.mul_(factor), columns, grad_log_probs * is_inside)
    (grad_products,) = to_grad_products(grad_logits)
    return grad_products


def _add_at(matrix: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Add each row's values at its columns. Unlike a scatter, a comparison can be fused."""
    if torch.compiler.is_compiling() and columns.shape[1] == 1:
        is_column = torch.arange(matrix.shape[1], device=matrix.device) == columns
        return matrix + torch.where(is_column, values, 0)
    return matrix.scatter_add_(-1, columns, values)


_FUSED_SUMS = Kernel("the head", _slice_sums)
_FUSED_GRADIENT = Kernel("the head", _slice_gradient)


def _merge_top(
    top_logits: Tensor, top_ids: Tensor, logits: Tensor, first_id: int, options: HeadOptions
) -> tuple[Tensor, Tensor]:
    """Return the top k among those so far and a slice of logits that starts at `first_id`."""
    if options.top_among:
        logits = logits[:, : max(0, options.top_among - first_id)]
    new_logits, columns = logits.topk(min(options.top_k, logits.shape[1]))
    candidates = torch.cat([top_logits, new_logits], -1)
    candidate_ids = torch.cat([top_ids, first_id + columns], -1)
    top_logits, order = candidates.topk(min(options.top_k, candidates.shape[1]))
    return top_logits, candidate_ids.gather(-1, order)
