"""Plain-PyTorch stand-ins for the C++ kernels that vLLM's official wheel lacks on a CPU.

That wheel holds all the Python of vLLM's CPU back end, so its own scheduler, prefix cache, models
and weight loading run as they are. These functions replace internals, so a release of vLLM is
accepted only once they have run on it. vLLM decides their signatures.

A KV cache is [block, KV head, offset in the block, head size].
"""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from picoverl.errors import ConfigError
from picoverl.forward.attention import AttentionOptions, attend, causal_bias

_image_spans: dict[int, list[tuple[int, int]]] = {}  # each image's first and last token, by request


def install() -> None:
    """Patch the imported vLLM to call the functions below."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.v1.attention.backends import cpu_attn
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    ops = cpu_attn.ops  # the module of the CPU's kernels, whose own name differs by release

    # Attention
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = paged_attention
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_attn.CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # allows any
    _record_image_spans(cpu_attn.CPUAttentionMetadataBuilder)

    # Recurrent layers
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    vllm_operators: Any = torch.ops.vllm
    vllm_operators.cpu_gdn_attention_core = gated_delta_net
    ops.causal_conv1d_weight_pack = lambda weight: weight[:, None]

    # Experts
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _isa: weight.data
    cpu_moe.cpu_fused_moe = experts
    # With LoRA on any layer, vLLM would choose Triton's kernel, though no expert gets an adapter.
    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
    for kind in (cpu_moe.CPUUnquantizedExperts, *cpu_moe.CPUUnquantizedExperts.__subclasses__()):
        kind.output_alignment = kind.reduction_alignment = 1  # padded experts cannot be reloaded

    # The rest
    c_operators: Any = torch.ops._C
    c_operators.cpu_topk_topp_exact = apply_top_k_top_p_pytorch  # both work in place
    c_operators.init_cpu_memory_env = lambda _nodes: None
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):  # these are looked up, but never called
        setattr(c_operators, name, None)


# Attention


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
    """Attend from each request's new tokens to its cached ones, and write into `output`."""
    if not causal or alibi_slopes is not None:
        raise ConfigError("vLLM on a CPU has no ALiBi. Use rollout.name=hf.")
    window = sliding_window if sliding_window > 0 else None
    options = AttentionOptions(scale, window, softcap or None, s_aux)
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        queries = end - start
        first_query = length - queries  # this and `first_key` are positions in the sequence
        first_key = 0
        if window:  # blocks that have left the window may have been reused
            first_key = max(0, first_query - window + 1)
        q = query[start:end].transpose(0, 1)[None]
        k = _read_cache(key_cache, block_table[request], first_key, length)
        v = _read_cache(value_cache, block_table[request], first_key, length)

        bias = None  # a single query sees every key that was read
        if queries > 1:
            bias = causal_bias(queries, length - first_key, window, q)
            for first, last in _image_spans.get(request, ()):
                rows = slice(max(0, first - first_query), max(0, last + 1 - first_query))
                columns = slice(max(0, first - first_key), max(0, last + 1 - first_key))
                bias[rows, columns] = 0
        output[start:end] = attend(q, k, v, bias, options)[0].transpose(0, 1)


def _read_cache(cache: Tensor, blocks: Tensor, start: int, end: int) -> Tensor:
    """Return a range of a request's positions, as [1, KV head, position, head size]."""
    block_size = cache.shape[2]
    blocks = blocks[start // block_size : math.ceil(end / block_size)]
    in_order = cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)
    offset = start % block_size
    return in_order[None, :, offset : offset + end - start]


def _record_image_spans(builder: Any) -> None:
    """Keep `_image_spans` current. In Gemma 3, the tokens of an image attend to each other."""
    build = inspect.unwrap(builder.build)

    @functools.wraps(build)
    def record_and_build(
        self: Any, common_prefix_len: int, common_attn_metadata: Any, **options: Any
    ) -> Any:
        _image_spans.clear()
        _image_spans.update(common_attn_metadata.mm_req_doc_ranges or {})
        return build(self, common_prefix_len, common_attn_metadata, **options)

    builder.build = record_and_build


# Recurrent layers


def gated_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: Any
) -> None:
    """Run the convolution and the delta rule from each request's cached state, token by token.

    Gated DeltaNet: https://arxiv.org/abs/2412.06464
    """
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context: Any = get_forward_context()
    if context.attn_metadata is None:  # a dry run
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    last_inputs, memories = layer.kv_cache
    if not is_conv_state_dim_first():
        last_inputs = last_inputs.mT
    decay = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    rate = b.float().sigmoid()
    history = layer.conv_kernel_size - 1  # the earlier inputs that the convolution reads

    for request in _recurrent_requests(batch, len(mixed_qkv)):
        tokens, slots = request.tokens, request.slots
        if request.is_new:
            last_inputs[slots[0]] = 0
            memories[slots[0]] = 0

        earlier = last_inputs[slots[0], :, request.accepted : request.accepted + history]
        inputs = torch.cat([earlier, mixed_qkv[tokens].T], dim=1)
        kept = inputs[:, len(tokens) - request.drafts :]  # enough to go on after any draft
        last_inputs[slots[0], :, : kept.shape[1]] = kept
        mixed = F.conv1d(inputs, layer.conv1d.weight, layer.conv1d.bias, groups=len(inputs))
        q, k, v = layer.rearrange_mixed_qkv(F.silu(mixed).T)
        v = v[0].float()
        q = _normalised(q[0], heads=v.shape[1])
        k = _normalised(k[0], heads=v.shape[1])

        memory = memories[slots[request.accepted]].float()  # [head, value size, key size]
        first_kept = len(tokens) - 1 - request.drafts
        for t, token in enumerate(tokens):
            memory = memory * decay[token, :, None, None]
            error = v[t, :, :, None] - memory @ k[t, :, :, None]
            memory = memory + rate[token, :, None, None] * error * k[t, :, None]
            core_attn_out[token] = (memory @ q[t, :, :, None])[..., 0] * q.shape[-1] ** -0.5
            if t >= first_kept:
                memories[slots[t - first_kept]] = memory


class _RecurrentRequest(NamedTuple):
    """A request's part of a pass. Any draft may be rejected, so each gets a state of its own."""

    tokens: list[int]  # their places in the pass
    slots: list[int]  # in the cache: for the state before the drafts, and for that after each
    is_new: bool = False
    drafts: int = 0  # at the end of `tokens`
    accepted: int = 0  # of the last pass's drafts


def _recurrent_requests(batch: Any, token_count: int) -> Iterator[_RecurrentRequest]:
    """Yield the requests without drafts, and then those with some."""
    plain_count = batch.num_decodes + batch.num_prefills
    plain_places = draft_places = list(range(token_count))
    if plain_count and batch.num_spec_decodes:
        plain_places = batch.non_spec_token_indx.tolist()
        draft_places = batch.spec_token_indx.tolist()

    for row in range(plain_count):
        start, end = batch.non_spec_query_start_loc[row : row + 2].tolist()
        slot = int(batch.non_spec_state_indices_tensor[row])
        is_new = row >= batch.num_decodes and not batch.has_initial_state[row]
        yield _RecurrentRequest(plain_places[start:end], [slot], is_new)
    for row in range(batch.num_spec_decodes):
        start, end = batch.spec_query_start_loc[row : row + 2].tolist()
        yield _RecurrentRequest(
            draft_places[start:end],
            batch.spec_state_indices_tensor[row].tolist(),
            drafts=end - start - 1,
            accepted=int(batch.num_accepted_tokens[row]) - 1,  # vLLM counts the policy's own too
        )


def _normalised(x: Tensor, heads: int) -> Tensor:
    """Scale [token, head, size] to unit length, and repeat its heads to make this many."""
    x = x.float()
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(heads // x.shape[1], dim=1)


# Experts


def experts(
    output: Tensor,
    hidden: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    gate_and_up_bias: Tensor | None,
    down_bias: Tensor | None,
    router_weights: Tensor,
    chosen: Tensor,
    activation: str,
    _isa: str,
    is_weighted_already: bool,
) -> None:
    """Run each token through its chosen experts, and write their weighted sum into `output`."""
    if activation not in ("silu", "swigluoai") or is_weighted_already:
        raise ConfigError("vLLM on a CPU lacks these experts. Use rollout.name=hf.")
    total = torch.zeros(hidden.shape)  # `output` may share its memory with `hidden`
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        projected = _expert_linear(hidden[tokens], gate_and_up, gate_and_up_bias, expert)
        result = _expert_linear(_gated(projected, activation), down, down_bias, expert)
        total.index_add_(0, tokens, result * router_weights[tokens, places, None])
    output.copy_(total)


def _expert_linear(x: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    if biases is None:
        return F.linear(x, weights[expert])
    return F.linear(x, weights[expert], biases[expert])


def _gated(gate_and_up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up
    # This is gpt-oss's activation, with the constants that vLLM's kernel has.
    gate = gate_and_up[:, ::2].clamp(max=7)
    up = gate_and_up[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)
