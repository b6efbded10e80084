"""Plain-PyTorch stand-ins for the C++ kernels that vLLM's official wheel lacks on a CPU.

That wheel holds all the Python of vLLM's CPU back end, so its own scheduler, prefix cache, models
and weight loading run as they are. These functions replace internals of one release, which is
why pyproject.toml pins it. Caches are [block, key-value head, offset in the block, head size].
"""

from typing import Any

import torch
from torch import Tensor

from picoverl.forward.attention import AttentionOptions, attend, causal_bias


def install() -> None:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.utils import cpu_triton_utils
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    cpu_triton_utils._compute_slot_mapping_kernel_impl = find_slots
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = paged_attention
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _isa: weight.data
    cpu_moe.cpu_fused_moe = experts
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # means any
    kernels: Any = torch.ops._C
    kernels.init_cpu_memory_env = lambda _nodes: None
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):  # looked up, but never called
        setattr(kernels, name, None)
    kernels.fused_gumbel_argmax = sample
    kernels.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)


def find_slots(
    _num_tokens: int,
    _max_num_tokens: int,
    query_start_loc: Tensor,
    positions: Tensor,
    block_table: Tensor,
    _stride: int,
    slots: Tensor,
    KV_CACHE_BLOCK_SIZE: int,
    *_: Any,
    **__: Any,
) -> None:
    """Write the place in the cache of each new token into `slots`."""
    request = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(request)]
    blocks = block_table[request, positions // KV_CACHE_BLOCK_SIZE].long()
    slots[: len(request)] = blocks * KV_CACHE_BLOCK_SIZE + positions % KV_CACHE_BLOCK_SIZE


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    block_size = key_cache.shape[2]
    blocks, offsets = slots // block_size, slots % block_size
    key_cache[blocks, :, offsets] = key[: len(slots)]
    value_cache[blocks, :, offsets] = value[: len(slots)]


def paged_attention(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    s_aux: Tensor | None,
    **_: Any,
) -> None:
    if not causal or alibi_slopes is not None or s_aux is not None:
        raise NotImplementedError("vLLM on a CPU has no ALiBi or sinks. Use rollout.name=hf.")
    rule = AttentionOptions(scale, sliding_window if sliding_window > 0 else None, softcap or None)
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        # Blocks that have left the window may hold anything by now, so they are not read.
        first = max(0, length - (end - start) - rule.window + 1) if rule.window else 0
        blocks = block_table[request, first // block_size : -(-length // block_size)]
        visible = slice(first % block_size, first % block_size + length - first)
        k, v = (
            cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, visible]
            for cache in (key_cache, value_cache)
        )
        q = query[start:end].transpose(0, 1)[None]
        bias = causal_bias(end - start, length - first, rule.window, q) if end - start > 1 else None
        output[start:end] = attend(q, k, v, bias, rule)[0].transpose(0, 1)


def experts(
    output: Tensor,
    hidden: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    gate_and_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    chosen: Tensor,
    activation: str,
    _isa: str,
    is_weighted_already: bool,
) -> None:
    """Each token through its chosen experts, summed by the router's shares."""
    has_bias = gate_and_up_bias is not None or down_bias is not None
    if activation != "silu" or has_bias or is_weighted_already:
        raise NotImplementedError("vLLM on a CPU lacks these experts. Use rollout.name=hf.")
    total = torch.zeros(hidden.shape)  # `output` may share its memory with `hidden`
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (hidden[tokens] @ gate_and_up[expert].T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        total.index_add_(0, tokens, result * shares[tokens, places, None])
    output.copy_(total)


def sample(logits: Tensor, seeds: Tensor) -> Tensor:
    """A token for each row, by the inverse of its cumulative distribution."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    uniform = torch.stack([torch.rand(1, generator=each) for each in generators])
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
