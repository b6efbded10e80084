"""Compare a packed pass with the model's own, and stand in for the kernel that it may call."""

import copy
import inspect

import tiny
import torch
import torch.nn.functional as F
from harness import relative_error
from torch.nn.attention.varlen import varlen_attn

from picoverl import distributed
from picoverl.forward.model import PolicyModel
from picoverl.forward.packing import Pack

DEVICE = distributed.device()


def edge_cases():
    """Return prompts and responses. Some have one token, and prompts hold pad and stop ids."""
    prompts = [torch.tensor(ids) for ids in ([5, 2, 6, 0, 9, 8, 7], [11], [1, 30, 31])]
    generator = torch.Generator().manual_seed(0)
    responses = [torch.randint(64, (size,), generator=generator) for size in (9, 1, 4, 6, 2, 7)]
    return [prompts[group] for group in (0, 0, 0, 1, 1, 2)], responses


def unpacked_outputs(model, prompts, responses, temperature):
    logits = []
    for prompt, response in zip(prompts, responses, strict=True):
        ids = torch.cat([prompt, response])[None].to(DEVICE)
        logits.append(model(ids).logits[0, len(prompt) - 1 : -1])
    policy = torch.distributions.Categorical(logits=torch.cat(logits).float() / temperature)
    return {
        "log_probs": policy.log_prob(torch.cat(responses).to(DEVICE)),
        "entropy": policy.entropy(),
        "sum_pi_squared": policy.probs.square().sum(-1),
    }


def gradients(model, outputs):
    """Return the gradient of a loss in which every token has another weight."""
    sum((x * torch.arange(len(x), device=DEVICE).cos()).sum() for x in outputs.values()).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def packing_errors(family, dtype=torch.float32, samples=None):
    """Return the packed pass's relative errors in the outputs and in the gradient."""
    prompts, responses = samples or edge_cases()
    original = tiny.model(family)
    packed = PolicyModel(copy.deepcopy(original), temperature=0.7).to(DEVICE, dtype)
    assert packed.is_packed
    expected = unpacked_outputs(original.to(DEVICE), prompts, responses, 0.7)
    actual = packed(Pack(prompts, responses, DEVICE), list(expected))
    output_error = max(
        relative_error({name: actual[name].detach()}, {name: expected[name].detach()})
        for name in expected
    )
    gradient_error = relative_error(gradients(packed.model, actual), gradients(original, expected))
    return output_error, gradient_error


def noting_saved_shapes(shapes):
    """Return a context in which the shape of each tensor saved for backward is appended."""

    def note(tensor):
        shapes.append(tuple(tensor.shape))
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)


def documented_varlen(q, k, v, q_starts, k_starts, max_q, max_k, **options):
    """Compute what flash attention does, on a machine that lacks it."""
    call = inspect.signature(varlen_attn).bind(q, k, v, q_starts, k_starts, max_q, max_k, **options)
    call.apply_defaults()
    tokens_before, tokens_after = options["window_size"]
    assert q_starts.dtype == k_starts.dtype == torch.int32 and tokens_after == 0
    assert (max_q, max_k) == (q_starts.diff().max(), k_starts.diff().max())
    assert call.arguments.get("enable_gqa", True) or q.shape[1] == k.shape[1]

    outputs = []
    for i in range(len(q_starts) - 1):
        queries = q[q_starts[i] : q_starts[i + 1]].transpose(0, 1)
        keys = k[k_starts[i] : k_starts[i + 1]].transpose(0, 1)
        values = v[k_starts[i] : k_starts[i + 1]].transpose(0, 1)
        offset = keys.shape[1] - queries.shape[1]
        mask = q.new_ones(queries.shape[1], keys.shape[1], dtype=torch.bool).tril(offset)
        if tokens_before >= 0:
            mask = mask.triu(offset - tokens_before)
        output = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=options["scale"], enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)
