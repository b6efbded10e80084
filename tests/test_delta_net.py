"""Gated DeltaNet on a packed row, with and without flash-linear-attention."""

import copy
import itertools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
from harness import relative_error
from packed_checks import DEVICE, noting_saved_shapes, packing_errors

from picoverl.engines import decoding
from picoverl.extensions.multi_turn.prefix_cache import PrefixCache
from picoverl.forward import delta_net, delta_rule, recurrent
from picoverl.forward.model import PolicyModel
from picoverl.forward.packing import Pack

pytestmark = pytest.mark.device
FAMILY = "qwen3_5_text"
LAYERS = 2  # the recurrent ones


def ids(*lengths):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(64, (sum(lengths),), generator=generator).split(lengths)


def three_levels():
    """Return samples with a preamble, three questions, and responses of six lengths."""
    preamble, *parts = ids(20, 3, 12, 70, 1, 2, 5, 9, 66, 30)
    prompts = [torch.cat([preamble, question]) for question in parts[:3]]
    return [prompts[index] for index in (0, 0, 1, 1, 2, 2)], parts[3:]


def token_by_token(q, k, v, g, beta, memories, starts):
    """Follow the rule's definition, in float64."""
    q, k, v, g, beta = (x[0].double() for x in (q, k, v, g, beta))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    outputs, last = [], []
    for memory, (start, end) in zip(memories.double(), itertools.pairwise(starts), strict=True):
        for t in range(start, end):
            memory = memory * g[t].exp()[:, None, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], memory)
            memory = memory + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], memory) / math.sqrt(q.shape[-1]))
        last.append(memory)
    return torch.stack(outputs)[None].float(), torch.stack(last).float()


def documented_kernel(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state,
    output_final_state,
    use_qk_l2norm_in_kernel,
    cu_seqlens,
    cu_seqlens_cpu,
    chunk_indices,
):
    """Hold to what fla 0.6.2 documents for `chunk_gated_delta_rule`."""
    starts = cu_seqlens.tolist()
    assert use_qk_l2norm_in_kernel and starts == cu_seqlens_cpu.tolist()
    assert cu_seqlens.dtype == chunk_indices.dtype == torch.int64
    assert g.shape == beta.shape == v.shape[:3] == (1, starts[-1], v.shape[2])
    assert initial_state.shape == (len(starts) - 1, v.shape[2], k.shape[3], v.shape[3])
    counts = cu_seqlens.diff().add(63).div(64, rounding_mode="floor").tolist()
    chunks = [[number, chunk] for number, count in enumerate(counts) for chunk in range(count)]
    assert chunk_indices.tolist() == chunks
    output, last = token_by_token(q, k, v, g, beta, initial_state, starts)
    return output, last if output_final_state else None


@pytest.fixture(params=["plain", "fla"])
def rule(request, monkeypatch):
    """Return a mock around the function that computes the delta rule."""
    if request.param == "plain":
        function = mock.Mock(wraps=delta_rule._in_chunks)
        monkeypatch.setattr(delta_rule, "_in_chunks", function)
        monkeypatch.setattr(delta_rule, "kernel_for", lambda _: None)
        return function
    function = mock.Mock(wraps=documented_kernel)
    module = SimpleNamespace(chunk_gated_delta_rule=function)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    found = delta_rule.kernel_for.__wrapped__("cuda")
    monkeypatch.setattr(delta_rule, "kernel_for", lambda _: found)
    return function


@pytest.mark.parametrize("lengths", [[130, 128, 64, 5, 1], [3, 1]])
def test_the_rule_in_chunks_equals_its_definition(lengths):
    torch.manual_seed(0)
    tokens = sum(lengths)
    q, k = torch.randn(2, 1, tokens, 2, 6)
    g, beta = torch.rand(2, 1, tokens, 4)
    inputs = [q, k, torch.randn(1, tokens, 4, 5), -(g**8), beta, torch.randn(len(lengths), 4, 6, 5)]
    inputs = [x.clone().requires_grad_() for x in inputs]
    sequences = delta_rule.Sequences(lengths, True, torch.device("cpu"))

    actual = delta_rule.delta_rule(inputs[:5], inputs[5], sequences)
    expected = token_by_token(*inputs, sequences.starts)
    torch.testing.assert_close(actual, expected)
    weights = [torch.randn_like(x) for x in expected]
    gradients = [torch.autograd.grad(results, inputs, weights) for results in (actual, expected)]
    for first, second in zip(*gradients, strict=True):
        assert relative_error({"": first}, {"": second}) < 1e-5


def test_a_row_takes_one_call_of_the_layer_and_one_of_the_rule_for_each_level(rule):
    assert max(packing_errors(FAMILY, samples=three_levels())) < 2e-5

    policy, projections = PolicyModel(tiny.model(FAMILY), 1.0).to(DEVICE), []
    for layer in recurrent.adapt(policy):
        layer.out_proj.register_forward_hook(lambda *_: projections.append(1))
    rule.reset_mock()
    policy(Pack(*three_levels(), DEVICE), ["log_probs"])
    assert (len(projections), rule.call_count) == (LAYERS, 3 * LAYERS)


@torch.no_grad()
def test_the_engine_keeps_exact_states_and_continues_from_them_in_one_call(rule):
    original = tiny.model(FAMILY).to(DEVICE)
    model = PolicyModel(copy.deepcopy(original), 1.0).to(DEVICE).model
    cache = PrefixCache()

    def decode(prompts, calls):
        rule.reset_mock()
        decoder = decoding.SharedPromptDecoder(model, prompts, 2, cache)
        decoder.start()
        assert rule.call_count == calls * LAYERS
        logits = decoder.advance(torch.full([len(prompts)], 7, device=DEVICE))
        decoder.keep(torch.zeros(len(prompts), dtype=torch.bool, device=DEVICE))
        sequences = [torch.cat([prompt, torch.tensor([7])]) for prompt in prompts]
        expected = [original(sequence[None].to(DEVICE)).logits[0, -1] for sequence in sequences]
        torch.testing.assert_close(logits, torch.stack(expected), atol=5e-5, rtol=0)
        return sequences

    first_turns = decode(three_levels()[0][::2], calls=2)
    decode([torch.cat(pair) for pair in zip(first_turns, ids(1, 70, 6), strict=True)], calls=1)


def test_short_segments_are_not_padded_to_the_length_of_a_long_one():
    policy, (prompt, long, *short) = PolicyModel(tiny.model(FAMILY), 1.0), ids(9, 640, *[2] * 30)

    def saved_numbers(responses):
        shapes = []
        with noting_saved_shapes(shapes):
            policy(Pack([prompt] * len(responses), responses, torch.device("cpu")), ["log_probs"])
        return sum(map(math.prod, shapes))

    # The long one has 11 chunks, and each short one adds 1.
    assert saved_numbers([long, *short]) < (11 + 30) / 11 * saved_numbers([long])


@pytest.mark.parametrize("is_a_forks_adapter", [False, True])
def test_gradients_never_take_the_recurrent_kernel(monkeypatch, is_a_forks_adapter):
    """In flash-linear-attention it has no backward pass."""
    namespace = vars(sys.modules[type(tiny.model(FAMILY)).__module__])
    kernel = mock.Mock(wraps=namespace[delta_net.RECURRENT_RULE])

    def without_backward(*args, **kwargs):
        assert not torch.is_grad_enabled()
        return kernel(*args, **kwargs)

    def forks_adapter(layer, hidden, state):
        return recurrent.gated_delta_net(layer, hidden, state)

    monkeypatch.setitem(namespace, delta_net.RECURRENT_RULE, without_backward)
    if is_a_forks_adapter:
        monkeypatch.setitem(recurrent.ADAPTERS, "GatedDeltaNet", forks_adapter)
    prompt, *responses = ids(9, 1, 100, 200)
    assert max(packing_errors(FAMILY, samples=([prompt] * 3, responses))) < 2e-5

    with torch.no_grad():  # decoding does take it
        model = PolicyModel(tiny.model(FAMILY), 1.0).to(DEVICE).model
        decoder = decoding.SharedPromptDecoder(model, [prompt], 1)
        decoder.start()
        decoder.advance(prompt[:1].to(DEVICE))
    assert kernel.call_count == LAYERS


def test_a_gpu_without_the_kernel_says_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert delta_rule.kernel_for.__wrapped__("cpu") is None and not capsys.readouterr().err
    assert delta_rule.kernel_for.__wrapped__("cuda") is None
    assert "`fla` extra" in capsys.readouterr().err
