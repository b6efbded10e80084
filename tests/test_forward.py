"""Compare the packed pass and the decoders with each model's own pass on one sequence at a time."""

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
from harness import cases, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from packed_checks import (
    DEVICE,
    documented_varlen,
    edge_cases,
    gradients,
    noting_saved_shapes,
    packing_errors,
    unpacked_outputs,
)
from replay import assert_replays
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from picoverl.engines import decoding
from picoverl.forward import attention, cpu, head, recurrent
from picoverl.forward.model import PolicyModel, ValueModel
from picoverl.forward.packing import Budget, Pack, Sample, plan_micro_batches

pytestmark = pytest.mark.device
HOST = torch.device("cpu")
PACKABLE = [family for family in tiny.FAMILIES if family not in tiny.PLAIN_ONLY]


# The packed pass


@pytest.mark.parametrize("family", PACKABLE)
def test_the_packed_pass_has_the_models_outputs_and_gradients(family, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, DEVICE.type, 4 * tiny.VOCAB_SIZE)
    assert max(packing_errors(family)) < 1e-5


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "qwen3_5_text", "gpt_oss"]
)
def test_in_bfloat16_the_packed_gradient_is_as_accurate_as_the_unpacked(family):
    def unpacked_gradients(dtype):
        model = tiny.model(family).to(DEVICE, dtype)
        return gradients(model, unpacked_outputs(model, *edge_cases(), 0.7))

    rounding = relative_error(unpacked_gradients(torch.bfloat16), unpacked_gradients(torch.float32))
    _, error = packing_errors(family, torch.bfloat16)
    assert rounding / 10 < error < 1.5 * rounding


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_segments_longer_than_a_chunk_or_a_block(family, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 32)
    ids = torch.randint(64, (290,), generator=torch.Generator().manual_seed(0))
    long, short, *responses = ids.split([70, 2, 9, 1, 67, 130, 11])
    assert max(packing_errors(family, samples=([long] * 4 + [short], responses))) < 2e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="for a CPU")
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_products_through_onednn(family, monkeypatch):
    product = mock.Mock(wraps=cpu.times_transposed)
    monkeypatch.setattr(cpu, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu, "times_transposed", product)
    assert max(packing_errors(family)) < 1e-5
    assert product.called


def test_a_value_does_not_depend_on_its_own_token():
    critic = ValueModel(tiny.model().model, torch.nn.Linear(32, 1))

    def values(response):
        return critic(Pack([torch.tensor([5, 6])], [torch.tensor(response)], HOST), [])["values"]

    first, second = values([7, 8, 9]), values([7, 20, 9])
    assert torch.equal(first[:2], second[:2]) and first[2] != second[2]


# Flash attention


@pytest.mark.parametrize("family", ["llama", "mistral", "granite", "gpt2"])
def test_the_varlen_kernel_gets_the_right_arguments(family, monkeypatch):
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", documented_varlen)
    assert max(packing_errors(family)) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["llama", "mistral", "granite", "gpt2"])
def test_the_varlen_kernel_is_as_accurate_as_bfloat16_allows(family, monkeypatch):
    kernel = mock.Mock(wraps=attention.varlen_attn)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    with_kernel = packing_errors(family, torch.bfloat16)
    assert kernel.called
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: False)
    for error, rounding in zip(with_kernel, packing_errors(family, torch.bfloat16), strict=True):
        assert error < 2 * rounding


# The check at the start, and the unpacked pass


@pytest.mark.parametrize("family", tiny.PLAIN_ONLY)
def test_other_models_take_the_unpacked_pass_and_say_so(family, capsys):
    assert not PolicyModel(tiny.model(family), 1.0).is_packed
    assert "unpacked forward pass" in capsys.readouterr().err


def test_a_recurrent_layer_without_an_adapter_takes_the_unpacked_pass(monkeypatch, capsys):
    monkeypatch.setattr(recurrent, "ADAPTERS", {})
    assert not PolicyModel(tiny.model("qwen3_5_text"), 1.0).is_packed
    assert "linear_attention layers, for which there is no adapter" in capsys.readouterr().err


def test_an_adapter_that_loses_its_state_fails_the_check(monkeypatch, capsys):
    def forgetful(layer, hidden, state):
        return recurrent.gated_delta_net(layer, hidden, state and (state[0], 0 * state[1]))

    monkeypatch.setitem(recurrent.ADAPTERS, "GatedDeltaNet", forgetful)
    assert not PolicyModel(tiny.model("qwen3_5_text"), 1.0).is_packed
    assert "differs from its own" in capsys.readouterr().err


def test_the_check_calls_no_gpu_kernel(monkeypatch):
    """With flash-linear-attention installed, transformers sends tensors on the host to it too."""
    package = SimpleNamespace(kernel=lambda *_, **__: pytest.fail("GPU kernel"))
    monkeypatch.setitem(sys.modules, "a_gpu_package", package)
    with_kernel = use_kernel_func_from_hub_with_fallback("kernel", "a_gpu_package")
    model = tiny.model("qwen3_5_text")
    namespace = vars(sys.modules[type(model).__module__])
    reference = inspect.unwrap(namespace["torch_chunk_gated_delta_rule"])
    monkeypatch.setitem(namespace, "torch_chunk_gated_delta_rule", with_kernel(reference))
    assert PolicyModel(model, 1.0).is_packed
    with pytest.raises(pytest.fail.Exception, match="GPU kernel"):
        model(torch.arange(3)[None])


def test_the_check_sees_an_unknown_change_to_the_logits():
    model = tiny.model()
    model.register_forward_hook(lambda _m, _in, out: type(out)(logits=out.logits * 1.01))
    assert not PolicyModel(model, 1.0).is_packed


def test_a_window_that_only_the_mask_knows_is_not_ignored():
    model = tiny.model()
    model.config.sliding_window = 100
    assert not PolicyModel(model, 1.0).is_packed


def test_a_head_that_is_not_understood_is_left_to_the_model(monkeypatch):
    monkeypatch.setattr(head, "postprocess_logits", lambda logits, _: logits)
    assert not PolicyModel(tiny.model("cohere"), 1.0).has_chunked_head


def test_the_unpacked_pass_keeps_neither_scores_nor_logits(monkeypatch):
    monkeypatch.setattr("picoverl.forward.model._why_not_packable", lambda _: "a test")
    model, ids = tiny.model(vocab_size=301), torch.arange(5, 205)
    expected = model(ids[None]).logits[0, 1:-1].log_softmax(-1).gather(1, ids[2:, None])[:, 0]
    unpacked, saved = PolicyModel(model, 1.0), []
    with noting_saved_shapes(saved):
        actual = unpacked(Pack([ids[:2]], [ids[2:]], HOST), ["log_probs"])["log_probs"]
    torch.testing.assert_close(actual, expected)
    assert not {(199, 199), (198, 301), (199, 301)} & {shape[-2:] for shape in saved}


# The head


def test_the_full_logits_never_exist(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 29 * 16)
    model, computed, saved = PolicyModel(tiny.model(), 1.0), [], []

    def note(logits, _config):
        computed.append(logits.shape)
        return logits

    monkeypatch.setattr(head, "postprocess_logits", note)
    with noting_saved_shapes(saved):
        model(Pack(*edge_cases(), HOST), ["entropy"])
    slices = [shape for shape in computed if shape[1] > 1]  # the rest are at the sampled ids
    assert slices == [(29, 16)] * 4  # the response tokens, and none of the prompts'
    assert (29, 16) not in saved and (29, tiny.VOCAB_SIZE) not in saved


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("chunk", [1, 100, 10_000])
def test_the_chunked_head_equals_its_definition(monkeypatch, chunk, has_lora):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", chunk)
    model = tiny.model("phi", final_logit_softcapping=2.0)
    if has_lora:
        lora = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        peft.inject_adapter_in_model(lora, model)
    ids = torch.randint(64, (7, 4))
    ids[0] = 5  # the sampled token may be among the candidates
    options = head.HeadOptions(["sum_pi_squared"], temperature=0.6, top_k=3, top_among=50)
    hidden = torch.randn(7, 32, requires_grad=True)
    inputs = [hidden, *(weight for weight in model.lm_head.parameters() if weight.requires_grad)]

    expected = head.token_statistics(head.head_logits(model, hidden), ids, options)
    actual = head.chunked_statistics(model, hidden, ids, options)
    torch.testing.assert_close(actual, expected)
    for name in ("log_probs", "log_probs_at_top", "entropy", "sum_pi_squared"):
        weights = torch.randn_like(actual[name])
        torch.testing.assert_close(
            torch.autograd.grad(actual[name], inputs, weights, retain_graph=True),
            torch.autograd.grad(expected[name], inputs, weights, retain_graph=True),
        )


@pytest.mark.parametrize("is_chunked", [False, True])
def test_temperature_and_entropy(is_chunked):
    logits = torch.tensor([[0.0, math.log(3)]], requires_grad=True)
    ids, options = torch.tensor([[1]]), head.HeadOptions(["entropy"], 0.5)
    if is_chunked:
        model = tiny.model()
        model.lm_head = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.eye_(model.lm_head.weight)
        outputs = head.chunked_statistics(model, logits, ids, options)
    else:
        outputs = head.token_statistics(logits, ids, options)
    outputs["entropy"].sum().backward()
    assert outputs["log_probs"].item() == pytest.approx(-0.10536, abs=1e-5)
    assert outputs["entropy"].item() == pytest.approx(0.32508, abs=1e-5)
    assert logits.grad[0].tolist() == pytest.approx([0.3955, -0.3955], abs=1e-4)


# The decoders


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_the_decoder_has_the_models_logits_as_rows_finish(family, monkeypatch):
    monkeypatch.setattr(decoding, "PREFILL_TOKENS", 10)
    original = tiny.model(family)
    policy = PolicyModel(copy.deepcopy(original), 1.0).to(DEVICE)
    original.to(DEVICE)
    prompts, responses = edge_cases()
    make_decoder = decoding.SharedPromptDecoder if policy.is_packed else decoding.UnpackedDecoder
    decoder = make_decoder(policy.model, prompts, 9)

    live, logits = list(range(6)), decoder.start()
    for t in range(9):
        for row, actual in zip(live, logits, strict=True):
            so_far = torch.cat([prompts[row], responses[row][:t]]).to(DEVICE)
            expected = original(so_far[None]).logits[0, -1]
            torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
        goes_on = torch.tensor([len(responses[row]) > t + 1 for row in live], device=DEVICE)
        live = [live[index] for index in decoder.keep(goes_on)]
        if live:
            logits = decoder.advance(torch.stack([responses[row][t] for row in live]).to(DEVICE))


# Micro-batches and shared prefixes

# A group is the length of its prompt, and those of its responses.
GROUP = st.tuples(st.integers(1, 60), st.lists(st.integers(1, 90), min_size=1, max_size=6))


@given(st.lists(GROUP, max_size=7), st.integers(1, 200), st.integers(1, 5), st.booleans())
def test_micro_batches_hold_each_sample_once_within_the_budget(groups, limit, ranks, by_tokens):
    samples = []
    for group, (prompt_length, response_lengths) in enumerate(groups):
        for length in response_lengths:
            samples.append(Sample(len(samples), group, prompt_length, length))
    plan = plan_micro_batches(samples, Budget(limit, by_tokens), ranks)
    assert len(plan) % ranks == 0
    assert sorted(row for rows in plan for row in rows) == list(range(len(samples)))

    for rows in plan:
        if len(rows) > 1:
            prompts = [torch.zeros(samples[row].prompt_length).long() for row in rows]
            responses = [torch.zeros(samples[row].response_length).long() for row in rows]
            tokens = Pack(prompts, responses, HOST).input_ids.numel()
            assert (tokens if by_tokens else len(rows)) <= limit


def test_a_prompt_is_computed_once_and_one_group_keeps_all_ranks_busy():
    assert Pack(*edge_cases(), HOST).input_ids.numel() == (6 + 0 + 2) + 29
    group = [Sample(row, 0, 50, 10) for row in range(8)]
    assert [len(rows) for rows in plan_micro_batches(group, Budget(10_000), 2)] == [4, 4]


@settings(max_examples=12)
@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=2, max_size=6), st.integers(0, 9))
@pytest.mark.parametrize("family", cases(["llama", "gemma2", "qwen3_5_text"], ["gemma2"]))
def test_sharing_a_prefix_changes_no_log_probability_gradient_or_logit(family, choices, seed):
    """Each prompt is made of a few out of four phrases, so the tree has several levels."""
    generator = torch.Generator().manual_seed(seed)
    phrases = torch.randint(64, (33,), generator=generator).split([12, 9, 3, 9])
    prompts, responses = [], []
    for row, chosen in enumerate(choices):
        prompts.append(torch.cat([*(phrases[index] for index in chosen), torch.tensor([7])]))
        responses.append(torch.randint(64, (1 + (seed + row) % 5,), generator=generator))
    assert max(packing_errors(family, samples=(prompts, responses))) < 2e-5

    original = tiny.model(family).to(DEVICE)
    packed = PolicyModel(tiny.model(family), 1.0).to(DEVICE).model
    with torch.no_grad():
        decoder = decoding.SharedPromptDecoder(packed, prompts, 2)
        actual = [decoder.start(), decoder.advance(torch.full([len(prompts)], 7, device=DEVICE))]
        sequences = [torch.cat([prompt, prompt[-1:]])[None].to(DEVICE) for prompt in prompts]
        expected = torch.stack([original(ids).logits[0, -2:] for ids in sequences], 1)
    torch.testing.assert_close(torch.stack(actual), expected, atol=1e-4, rtol=0)


def test_a_preamble_is_computed_once_in_the_update_and_in_the_engine(toy, tmp_path, monkeypatch):
    rows = [tiny.row("preamble " * 30 + f"{i} and {i}") for i in range(4)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    mlp_class = type(tiny.model().model.layers[0].mlp)
    forward, token_counts = mlp_class.forward, []

    def counting(self, hidden):
        token_counts.append(hidden[..., 0].numel())
        return forward(self, hidden)

    monkeypatch.setattr(mlp_class, "forward", counting)
    changes = "data.max_prompt_length=300 model.enable_gradient_checkpointing=false"
    changes += " model.fuse=false"  # which would replace the MLP's `forward`
    run = toy.train(f"data.train_files={data} trainer.total_training_steps=1", changes)
    prompt, sampled = len(run.rollouts(1)[0]["prompt_ids"]), sum(map(len, run.responses(1)))
    long_passes = [count for count in token_counts if count > 200][::2]  # there are two layers
    assert long_passes == [prompt + 3 * 10, prompt - 1 + 3 * 9 + sampled]
    assert_replays(run)
