"""The packed pass and the decoder against each model's own pass on each sequence alone."""

import copy
import inspect
import math
import sys
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import tiny
import torch
from harness import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import assert_replays
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from picoverl import distributed
from picoverl.engines.decoding import UnpackedDecoder, SharedPromptDecoder
from picoverl.forward import attention, cpu, head, recurrent
from picoverl.forward import model as forward
from picoverl.forward.packing import Budget, Pack, Sample, plan_micro_batches

pytestmark = pytest.mark.device
DEVICE = distributed.device()
PACKABLE = [family for family in tiny.FAMILIES if family not in tiny.PLAIN_ONLY]


def samples():
    """With a prompt of one token, a response of one, and pad and stop ids inside prompts."""
    prompts = [torch.tensor(ids) for ids in ([5, 2, 6, 0, 9, 8, 7], [11], [1, 30, 31])]
    groups, lengths = [0, 0, 0, 1, 1, 2], [9, 1, 4, 6, 2, 7]
    generator = torch.Generator().manual_seed(0)
    responses = [torch.randint(64, (length,), generator=generator) for length in lengths]
    return groups, [prompts[group] for group in groups], responses


def plain_outputs(model, prompts, responses, temperature):
    logits = [
        model(torch.cat([prompt, response])[None].to(DEVICE)).logits[0, len(prompt) - 1 : -1]
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    policy = torch.distributions.Categorical(logits=torch.cat(logits).float() / temperature)
    return {
        "log_probs": policy.log_prob(torch.cat(responses).to(DEVICE)),
        "entropy": policy.entropy(),
        "sum_pi_squared": policy.probs.square().sum(-1),
    }


def gradients(model, outputs):
    sum((x * torch.arange(len(x), device=DEVICE).cos()).sum() for x in outputs.values()).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def compare(family, dtype=torch.float32):
    own = tiny.model(family)
    fast = forward.PolicyModel(copy.deepcopy(own), temperature=0.7).to(DEVICE, dtype)
    assert fast.is_packed
    groups, prompts, responses = samples()
    expected = plain_outputs(own.to(DEVICE), prompts, responses, 0.7)
    actual = fast(Pack(groups, prompts, responses, DEVICE), list(expected))
    value_error = max(
        relative_error({k: actual[k].detach()}, {k: expected[k].detach()}) for k in expected
    )
    return value_error, relative_error(gradients(fast.model, actual), gradients(own, expected))


@pytest.mark.parametrize("family", PACKABLE)
def test_packed_pass_has_the_models_own_values_and_gradients(family, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, DEVICE.type, 4 * tiny.VOCAB_SIZE)
    assert max(compare(family)) < 1e-5


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "qwen3_5_text", "gpt_oss"]
)
def test_in_bfloat16_the_packed_gradient_is_as_near_as_the_models_own(family):
    def own_gradients(dtype):
        model = tiny.model(family).to(DEVICE, dtype)
        return gradients(model, plain_outputs(model, *samples()[1:], 0.7))

    own_error = relative_error(own_gradients(torch.bfloat16), own_gradients(torch.float32))
    assert own_error / 10 < compare(family, torch.bfloat16)[1] < 1.5 * own_error


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_segments_longer_than_a_chunk_or_a_block(family, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 32)
    ids = torch.randint(64, (290,), generator=torch.Generator().manual_seed(0))
    long, short, *responses = ids.split([70, 2, 9, 1, 67, 130, 11])
    pieces = ([0, 0, 0, 0, 1], [long] * 4 + [short], responses)
    monkeypatch.setattr(sys.modules[__name__], "samples", lambda: pieces)
    assert max(compare(family)) < 2e-5


def test_a_recurrent_layer_without_an_adapter_takes_the_plain_pass(monkeypatch, capsys):
    monkeypatch.setattr(recurrent, "ADAPTERS", {})
    assert not forward.PolicyModel(tiny.model("qwen3_5_text"), 1.0).is_packed
    assert "linear_attention layers, for which there is no adapter" in capsys.readouterr().err


def test_an_adapter_that_loses_its_state_fails_the_check_at_the_start(monkeypatch, capsys):
    def forgetful(layer, hidden, state):
        return recurrent.gated_delta_net(layer, hidden, state and (state[0], 0 * state[1]))

    monkeypatch.setitem(recurrent.ADAPTERS, "GatedDeltaNet", forgetful)
    assert not forward.PolicyModel(tiny.model("qwen3_5_text"), 1.0).is_packed
    assert "differs from its own" in capsys.readouterr().err


def test_the_check_at_the_start_calls_no_gpu_kernel(monkeypatch):
    """With flash-linear-attention installed, transformers sends tensors on the host to it too."""
    fla = SimpleNamespace(kernel=lambda *_, **__: pytest.fail("GPU kernel"))
    monkeypatch.setitem(sys.modules, "a_gpu_package", fla)
    with_kernel = use_kernel_func_from_hub_with_fallback("kernel", "a_gpu_package")
    model = tiny.model("qwen3_5_text")
    names = vars(sys.modules[type(model).__module__])
    reference = inspect.unwrap(names["torch_chunk_gated_delta_rule"])
    monkeypatch.setitem(names, "torch_chunk_gated_delta_rule", with_kernel(reference))
    assert forward.PolicyModel(model, 1.0).is_packed
    with pytest.raises(pytest.fail.Exception, match="GPU kernel"):
        model(torch.arange(3)[None])


def documented_varlen(q, k, v, q_starts, k_starts, max_q, max_k, **options):
    """What flash attention computes, for a machine that lacks it."""
    call = inspect.signature(varlen_attn).bind(q, k, v, q_starts, k_starts, max_q, max_k, **options)
    call.apply_defaults()
    scale, window_size = options["scale"], options["window_size"]
    assert q_starts.dtype == k_starts.dtype == torch.int32 and window_size[1] == 0
    assert (max_q, max_k) == (q_starts.diff().max(), k_starts.diff().max())
    assert call.arguments.get("enable_gqa", True) or q.shape[1] == k.shape[1]
    outputs = []
    for i in range(len(q_starts) - 1):
        keys = slice(k_starts[i], k_starts[i + 1])
        parts = [x.transpose(0, 1) for x in (q[q_starts[i] : q_starts[i + 1]], k[keys], v[keys])]
        offset = parts[1].shape[1] - parts[0].shape[1]
        mask = q.new_ones(parts[0].shape[1], parts[1].shape[1], dtype=torch.bool).tril(offset)
        mask = mask.triu(offset - window_size[0]) if window_size[0] >= 0 else mask
        sdpa = torch.nn.functional.scaled_dot_product_attention
        outputs.append(sdpa(*parts, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "granite", "gpt2"])
def test_the_gpu_routes_bookkeeping(family, monkeypatch):
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", documented_varlen)
    assert max(compare(family)) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "mistral", "granite", "gpt2"])
def test_the_gpu_kernel_is_as_near_as_bfloat16_allows(family, monkeypatch):
    calls, kernel = [], attention.varlen_attn
    monkeypatch.setattr(
        attention, "varlen_attn", lambda *a, **k: calls.append(1) or kernel(*a, **k)
    )
    with_kernel = compare(family, torch.bfloat16)
    assert calls
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: False)
    for error, rounding in zip(with_kernel, compare(family, torch.bfloat16), strict=True):
        assert error < 2 * rounding


@pytest.mark.parametrize("family", tiny.PLAIN_ONLY)
def test_other_models_take_the_plain_pass_and_say_so(family, capsys):
    assert not forward.PolicyModel(tiny.model(family), 1.0).is_packed
    assert "plain forward pass" in capsys.readouterr().err


def test_the_start_up_check_sees_an_unknown_change_to_the_logits():
    model = tiny.model()
    model.register_forward_hook(lambda _m, _in, out: type(out)(logits=out.logits * 1.01))
    assert not forward.PolicyModel(model, 1.0).is_packed


def test_a_window_that_only_the_mask_knows_is_not_ignored():
    model = tiny.model()
    model.config.sliding_window = 100
    assert not forward.PolicyModel(model, 1.0).is_packed


def test_logits_never_exist_whole(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 29 * 16)
    fast, shapes, saved = forward.PolicyModel(tiny.model(), 1.0), [], []
    monkeypatch.setattr(
        head, "postprocess_logits", lambda logits, _: shapes.append(logits.shape) or logits
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.shape) or x, lambda x: x
    ):
        fast(Pack(*samples(), torch.device("cpu")), ["entropy"])
    assert shapes == [(29, 16)] * 4  # the response tokens, and none of the prompts'
    assert (29, 16) not in saved and (29, tiny.VOCAB_SIZE) not in saved


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("chunk", [1, 100, 10_000])
def test_the_chunked_head_is_its_definition(monkeypatch, chunk, adapted):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", chunk)
    model = tiny.model("phi", final_logit_softcapping=2.0)
    if adapted:
        settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        peft.inject_adapter_in_model(settings, model)
    ids = torch.randint(64, (7, 4))
    ids[0] = 5  # the sampled token may be among the candidates
    wanted = head.HeadOptions(["sum_pi_squared"], temperature=0.6, top_k=3, top_among=50)
    hidden = torch.randn(7, 32, requires_grad=True)
    inputs = [hidden, *(p for p in model.lm_head.parameters() if p.requires_grad)]
    expected = head.token_statistics(head.head_logits(model, hidden), ids, wanted)
    actual = head.chunked_statistics(model, hidden, ids, wanted)
    torch.testing.assert_close(actual, expected)
    for name in ("log_probs", "log_probs_at_top", "entropy", "sum_pi_squared"):
        slope = torch.randn_like(actual[name])
        both = (torch.autograd.grad(x[name], inputs, slope, True) for x in (actual, expected))
        torch.testing.assert_close(*both)


@pytest.mark.skipif(torch.cuda.is_available(), reason="for a CPU")
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_products_through_onednn(family, monkeypatch):
    calls, product = [], cpu.times_transposed
    monkeypatch.setattr(cpu, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(
        cpu, "times_transposed", lambda *a, **k: calls.append(1) or product(*a, **k)
    )
    assert max(compare(family)) < 1e-5 and calls


@pytest.mark.parametrize("chunked", [False, True])
def test_temperature_and_entropy(chunked):
    logits = torch.tensor([[0.0, math.log(3)]], requires_grad=True)
    ids, wanted = torch.tensor([[1]]), head.HeadOptions(["entropy"], 0.5)
    outputs = head.token_statistics(logits, ids, wanted)
    if chunked:
        model = tiny.model()
        model.lm_head = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.eye_(model.lm_head.weight)
        outputs = head.chunked_statistics(model, logits, ids, wanted)
    outputs["entropy"].sum().backward()
    assert outputs["log_probs"].item() == pytest.approx(-0.10536, abs=1e-5)
    assert outputs["entropy"].item() == pytest.approx(0.32508, abs=1e-5)
    assert logits.grad[0].tolist() == pytest.approx([0.3955, -0.3955], abs=1e-4)


def test_a_value_does_not_depend_on_its_own_token():
    critic = forward.ValueModel(tiny.model().model, torch.nn.Linear(32, 1))
    prompt, host = torch.tensor([5, 6]), torch.device("cpu")
    first, second = (
        critic(Pack([0], [prompt], [torch.tensor([7, token, 9])], host), [])["values"]
        for token in (8, 20)
    )
    assert torch.equal(first[:2], second[:2]) and first[2] != second[2]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_decoder_has_the_models_own_logits_as_rows_finish(family, monkeypatch):
    monkeypatch.setattr("picoverl.engines.decoding.PREFILL_TOKENS", 10)
    own = tiny.model(family)
    fast = forward.PolicyModel(copy.deepcopy(own), 1.0).to(DEVICE)
    own.to(DEVICE)
    groups, prompts, responses = samples()
    kind = SharedPromptDecoder if fast.is_packed else UnpackedDecoder
    decoder = kind(fast.model, [prompts[0], prompts[3], prompts[5]], torch.tensor(groups), 9)
    live, logits = list(range(6)), decoder.start()
    for t in range(9):
        for row, actual in zip(live, logits, strict=True):
            so_far = torch.cat([prompts[row], responses[row][:t]]).to(DEVICE)
            torch.testing.assert_close(actual, own(so_far[None]).logits[0, -1], atol=5e-5, rtol=0)
        goes_on = torch.tensor([len(responses[row]) > t + 1 for row in live], device=DEVICE)
        live = [live[index] for index in decoder.keep(goes_on)]
        if live:
            logits = decoder.advance(torch.stack([responses[row][t] for row in live]).to(DEVICE))


@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.lists(st.integers(1, 90), min_size=1, max_size=6)),
        max_size=7,
    ),
    st.integers(1, 200),
    st.integers(1, 5),
    st.booleans(),
)
def test_micro_batches_hold_each_sample_once_within_the_budget(groups, limit, ranks, by_tokens):
    flat = [(g, prompt, length) for g, (prompt, lengths) in enumerate(groups) for length in lengths]
    all_samples = [Sample(row, *each) for row, each in enumerate(flat)]
    plan = plan_micro_batches(all_samples, Budget(limit, by_tokens), ranks)
    assert len(plan) % ranks == 0
    assert sorted(row for rows in plan for row in rows) == list(range(len(flat)))
    for rows in plan:
        if len(rows) > 1:
            own = [flat[row] for row in rows]
            ids = [[torch.zeros(each[i], dtype=torch.int64) for each in own] for i in (1, 2)]
            pack = Pack([each[0] for each in own], *ids, torch.device("cpu"))
            assert (pack.input_ids.numel() if by_tokens else len(rows)) <= limit


@settings(max_examples=12)
@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=2, max_size=6), st.integers(0, 9))
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_sharing_a_prefix_changes_no_log_probability_gradient_or_logit(family, choices, seed):
    """Each prompt is made of a few out of four phrases, so the tree has several levels."""
    generator = torch.Generator().manual_seed(seed)
    phrases = torch.randint(64, (33,), generator=generator).split([12, 9, 3, 9])
    prompts = [torch.cat([*(phrases[i] for i in own), torch.tensor([7])]) for own in choices]
    responses = [torch.randint(64, (1 + (seed + i) % 5,), generator=generator) for i in range(6)]
    pieces = (range(len(prompts)), prompts, responses[: len(prompts)])
    with mock.patch.object(sys.modules[__name__], "samples", lambda: pieces):
        assert max(compare(family)) < 2e-5
    own = tiny.model(family).to(DEVICE)
    fast = forward.PolicyModel(tiny.model(family), 1.0).to(DEVICE).model
    with torch.no_grad():
        decoder = SharedPromptDecoder(fast, prompts, torch.arange(len(prompts)), 2)
        actual = [decoder.start(), decoder.advance(torch.full([len(prompts)], 7, device=DEVICE))]
        whole = (torch.cat([x, x[-1:]])[None].to(DEVICE) for x in prompts)
        expected = torch.stack([own(ids).logits[0, -2:] for ids in whole], 1)
    torch.testing.assert_close(torch.stack(actual), expected, atol=1e-4, rtol=0)


def test_a_preamble_is_computed_once_in_the_update_and_in_the_engine(toy, tmp_path, monkeypatch):
    rows = [tiny.row("preamble " * 30 + f"{i} and {i}") for i in range(4)]
    data, sizes = tiny.write_rows(tmp_path / "rows.jsonl", rows), []
    mlp = type(tiny.model().model.layers[0].mlp)
    own = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda s, x: sizes.append(x[..., 0].numel()) or own(s, x))
    changes = "data.max_prompt_length=300 model.enable_gradient_checkpointing=false"
    run = toy.train(f"data.train_files={data} trainer.total_training_steps=1", changes)
    prompt, sampled = len(run.rollouts(1)[0]["prompt_ids"]), sum(map(len, run.responses(1)))
    long = [size for size in sizes if size > 200][::2]  # in the first of two layers
    assert long == [prompt + 3 * 10, prompt - 1 + 3 * 9 + sampled]
    assert_replays(run)


def test_a_prompt_is_computed_once_and_one_group_keeps_all_ranks_busy():
    assert Pack(*samples(), torch.device("cpu")).input_ids.numel() == (6 + 0 + 2) + 29
    group = [Sample(row, 0, 50, 10) for row in range(8)]
    assert [len(rows) for rows in plan_micro_batches(group, Budget(10_000), 2)] == [4, 4]
