"""Plain-PyTorch stand-ins for the C++ kernels that vLLM's official wheel lacks on a CPU.

That wheel holds all the Python of vLLM's CPU back end, so its own scheduler, prefix cache, models
and weight loading run as they are. These functions replace internals of one release, which is
why pyproject.toml pins it. Caches are [block, key-value head, offset in the block, head size].
"""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Collection
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import Tensor

from picoverl.forward.attention import AttentionOptions, attend, causal_bias

_pictures: dict[int, list[tuple[int, int]]] = {}  # by request: each one's first and last token


def install() -> None:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.utils import cpu_triton_utils
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionMetadataBuilder

    cpu_triton_utils._compute_slot_mapping_kernel_impl = find_slots
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = paged_attention
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _isa: weight.data
    cpu_moe.cpu_fused_moe = experts
    for kind in (cpu_moe.CPUUnquantizedExperts, *cpu_moe.CPUUnquantizedExperts.__subclasses__()):
        kind.output_alignment = kind.reduction_alignment = 1  # padded experts cannot be reloaded
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    setattr(torch.ops.vllm, "cpu_gdn_attention_core", gated_delta_net)  # noqa: B010
    ops.causal_conv1d_weight_pack = lambda weight: weight[:, None]
    _note_pictures(CPUAttentionMetadataBuilder)
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # means any
    kernels: Any = torch.ops._C
    kernels.init_cpu_memory_env = lambda _nodes: None
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):  # looked up, but never called
        setattr(kernels, name, None)
    kernels.fused_gumbel_argmax = sample
    kernels.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)


def _note_pictures(builder: Any) -> None:
    """In Gemma 3 the tokens of a picture see each other, which the CPU's backend is not told."""
    build = inspect.unwrap(builder.build)

    @functools.wraps(build)
    def noting(self: Any, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
        _pictures.clear()
        _pictures.update(common_attn_metadata.mm_req_doc_ranges or {})
        return build(self, common_prefix_len, common_attn_metadata, **options)

    builder.build = noting


def allow_chunked_prompts() -> None:
    """vLLM samples after each chunk of a prompt, and then winds the request's generator back.

    Only a GPU's generator can do that, so here such a request draws nothing from its own.
    """
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    def sample_tokens(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators, is_unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        aside = {row: generators.pop(row) for row in list(generators) if is_unfinished[row]}
        try:
            return super(CPUModelRunner, runner).sample_tokens(*arguments, **options)
        finally:
            generators.update(aside)

    CPUModelRunner.sample_tokens = sample_tokens


def import_models(architectures: Collection[str]) -> None:
    """Else vLLM inspects each in a new process, which is slow and has none of our stand-ins."""
    from vllm import ModelRegistry

    for name in ModelRegistry.models.keys() & set(architectures):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def import_qwen3_5() -> None:
    """Its file also holds the vision wrapper, and so imports torchvision, which text never uses."""
    from vllm import ModelRegistry

    is_absent = importlib.util.find_spec("torchvision") is None
    absent = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"] * is_absent
    sys.modules.update({name: MagicMock() for name in absent})
    try:
        models = importlib.import_module("vllm.model_executor.models.qwen3_5")
    finally:
        for name in absent:
            del sys.modules[name]
    for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):  # else a new process imports it
        ModelRegistry.register_model(name, getattr(models, name))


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
    if not causal or alibi_slopes is not None:
        raise NotImplementedError("vLLM on a CPU has no ALiBi. Use rollout.name=hf.")
    window = sliding_window if sliding_window > 0 else None
    options = AttentionOptions(scale, window, softcap or None, s_aux)
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        # Blocks that have left the window may hold anything by now, so they are not read.
        first = max(0, length - (end - start) - window + 1) if window else 0
        blocks = block_table[request, first // block_size : -(-length // block_size)]
        visible = slice(first % block_size, first % block_size + length - first)
        k, v = (
            cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, visible]
            for cache in (key_cache, value_cache)
        )
        q = query[start:end].transpose(0, 1)[None]
        bias = causal_bias(end - start, length - first, window, q) if end - start > 1 else None
        for left, right in _pictures.get(request, ()) if bias is not None else ():
            rows = (max(0, x - length + end - start) for x in (left, right + 1))
            bias[slice(*rows), max(0, left - first) : max(0, right + 1 - first)] = 0  # type: ignore[index]
        output[start:end] = attend(q, k, v, bias, options)[0].transpose(0, 1)


def gated_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: Any
) -> None:
    """The convolution and the delta rule, a token at a time, from each request's cached state."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context: Any = get_forward_context()
    if context.attn_metadata is None:  # a dry run
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch, (last_inputs, memories) = context.attn_metadata[layer.prefix], layer.kv_cache
    last_inputs = last_inputs if is_conv_state_dim_first() else last_inputs.mT
    decay = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    rate, starts = b.float().sigmoid(), batch.non_spec_query_start_loc.tolist()
    for request in range(batch.num_decodes + batch.num_prefills):
        start, end = starts[request : request + 2]
        slot = batch.non_spec_state_indices_tensor[request]
        if request >= batch.num_decodes and not batch.has_initial_state[request]:
            last_inputs[slot], memories[slot] = 0, 0
        inputs = torch.cat([last_inputs[slot], mixed_qkv[start:end].T], dim=1)
        last_inputs[slot] = inputs[:, end - start :]
        mixed = F.conv1d(inputs, layer.conv1d.weight, layer.conv1d.bias, groups=len(inputs))
        q, k, v = (each[0].float() for each in layer.rearrange_mixed_qkv(F.silu(mixed).T))
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        memory = memories[slot].float()  # [head, value size, key size]
        for t, token in enumerate(range(start, end)):
            memory = memory * decay[token, :, None, None]
            error = v[t, :, :, None] - memory @ k[t, :, :, None]
            memory = memory + rate[token, :, None, None] * error * k[t, :, None]
            core_attn_out[token] = (memory @ q[t, :, :, None])[..., 0] * q.shape[-1] ** -0.5
        memories[slot] = memory


def _activated(both: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate) * up
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)  # gpt-oss's, as vLLM fixes it
    return gate * (1.702 * gate).sigmoid() * (up + 1)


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
    if activation not in ("silu", "swigluoai") or is_weighted_already:
        raise NotImplementedError("vLLM on a CPU lacks these experts. Use rollout.name=hf.")
    total = torch.zeros(hidden.shape)  # `output` may share its memory with `hidden`
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        first, second = (None if x is None else x[expert] for x in (gate_and_up_bias, down_bias))
        both = F.linear(hidden[tokens], gate_and_up[expert], first)
        result = F.linear(_activated(both, activation), down[expert], second)
        total.index_add_(0, tokens, result * shares[tokens, places, None])
    output.copy_(total)


def sample(logits: Tensor, seeds: Tensor) -> Tensor:
    """A token for each row, by the inverse of its cumulative distribution."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    uniform = torch.stack([torch.rand(1, generator=each) for each in generators])
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
