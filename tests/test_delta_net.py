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
from picoverl.models.recompute import Recomputation, blocks_of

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
        monkeypatch.setattr(delta_rule, "kernel_for", lambda *_: None)
        return function
    function = mock.Mock(wraps=documented_kernel)
    monkeypatch.setattr(delta_rule, "kernel_for", lambda *_: function)
    return function


@pytest.fixture
def install(monkeypatch):
    """Return a function that makes its argument the kernel of an installed fla."""

    def use(kernel):
        module = kernel and SimpleNamespace(chunk_gated_delta_rule=kernel)
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
        monkeypatch.setattr(delta_rule, "KERNEL_DEVICES", (DEVICE.type,))
        delta_rule.kernel_for.cache_clear()

    yield use
    delta_rule.kernel_for.cache_clear()


@pytest.mark.parametrize("lengths", [[130, 128, 64, 5, 1], [3, 1]])
def test_the_rule_in_chunks_equals_its_definition(lengths):
    torch.manual_seed(0)
    tokens = sum(lengths)
    q, k = torch.randn(2, 1, tokens, 2, 6)
    g, beta = torch.rand(2, 1, tokens, 4)
    inputs = [q, k, torch.randn(1, tokens, 4, 5), -(g**8), beta, torch.randn(len(lengths), 4, 6, 5)]
    inputs = [x.clone().requires_grad_() for x in inputs]
    sequences = delta_rule.Sequences(lengths, True, torch.device("cpu"))

    actual = delta_rule.delta_rule_from(
        inputs[:5], inputs[5], torch.arange(len(lengths)), sequences
    )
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


def without_first_states(*args, initial_state, **kwargs):
    return documented_kernel(*args, initial_state=initial_state * 0, **kwargs)


def with_failing_backward(*args, **kwargs):
    output, last = documented_kernel(*args, **kwargs)
    output.register_hook(lambda _: 1 / 0)
    return output, last


@pytest.mark.parametrize("kernel", [None, without_first_states, with_failing_backward])
def test_a_missing_or_broken_kernel_gives_way_to_the_plain_rule(install, capsys, kernel):
    install(kernel)
    assert max(packing_errors(FAMILY, samples=three_levels())) < 2e-5
    assert capsys.readouterr().err.count("`fla` extra") == 1


@pytest.mark.parametrize("first_user", ["the engine", "a checkpointed block"])
def test_a_kernel_that_agrees_is_used(install, capsys, first_user):
    kernel = mock.Mock(wraps=documented_kernel)
    install(kernel)
    policy, (prompt, response) = PolicyModel(tiny.model(FAMILY), 1.0).to(DEVICE), ids(4, 3)
    recomputation = Recomputation(blocks_of(policy), can_keep_products=True)
    recomputation.budget_bytes = 3 * 6  # every block keeps its products, and nothing more
    with torch.inference_mode(first_user == "the engine"):
        log_probs = policy(Pack([prompt], [response], DEVICE), ["log_probs"])["log_probs"]
    assert kernel.call_count > LAYERS
    if log_probs.requires_grad:
        log_probs.sum().backward()
    assert "`fla` extra" not in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the real kernel needs a GPU")
def test_the_real_kernel_agrees():
    pytest.importorskip("fla")
    heads = torch.Size([16, 128])
    assert delta_rule.kernel_for(DEVICE, torch.bfloat16, heads, heads)


def test_no_memory_is_saved_for_each_short_response(rule):
    policy, (prompt, *responses) = PolicyModel(tiny.model(FAMILY), 1.0), ids(9, *[3] * 13)
    shapes = []
    with noting_saved_shapes(shapes):
        policy(Pack([prompt] * 13, responses, torch.device("cpu")), ["log_probs"])
    saved_memories = sum(math.prod(shape[:-2]) for shape in shapes if shape[-2:] == (16, 8))
    assert 0 < saved_memories <= LAYERS * 3 * 4  # the tables hold three, of four heads
