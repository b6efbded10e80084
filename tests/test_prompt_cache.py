"""The built-in engine on prompts of very different lengths."""

import copy
import functools
import math

import harness
import pytest
import tiny
import torch
from async_runs import COLOCATED, assert_replays_with_stale_tokens
from hypothesis import given
from hypothesis import strategies as st
from replay import assert_replays

from picoverl.engines import decoding, prompt_cache
from picoverl.forward.model import PolicyModel
from picoverl.run import memory

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # k and v, layers, heads, head size, float32


def cache_bytes(decoder):
    pairs = [pair for bucket in decoder.buckets for pair in bucket.cache.values()]
    return sum(tensor.untyped_storage().nbytes() for pair in pairs for tensor in pair)


def random_prompts(lengths, n=1):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(5, 60, (length,), generator=generator) for length in lengths]
    return [prompt for prompt in prompts for _ in range(n)]


@pytest.mark.parametrize(
    ("lengths", "n"), [([20] * 60 + [4000] + [20] * 67, 1), ([20] * 40 + [900, 300] * 3, 4)]
)
@torch.no_grad()
def test_the_cache_holds_the_prompts_tokens_and_no_more(lengths, n):
    model = PolicyModel(tiny.model(max_position_embeddings=4096), 1.0).model
    decoder = decoding.SharedPromptDecoder(model, random_prompts(lengths, n), 2)
    decoder.start()
    assert cache_bytes(decoder) == sum(lengths) * TOKEN_BYTES
    decoder.keep(torch.tensor(lengths).repeat_interleave(n) == 20)
    assert cache_bytes(decoder) == lengths.count(20) * 20 * TOKEN_BYTES


@given(st.lists(st.integers(1, 100) | st.integers(1, 30_000), min_size=1, max_size=200))
def test_the_padding_is_bounded(lengths):
    buckets = prompt_cache.buckets_by_length(lengths, "cpu")
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(lengths)))
    padded = sum(len(bucket) * max(lengths[index] for index in bucket) for bucket in buckets)
    assert padded <= sum(lengths) / 0.75 + 4096 * (1 + math.log(len(lengths)))


def test_an_ordinary_batch_takes_one_attention_call():
    assert len(prompt_cache.buckets_by_length(range(60, 220, 10), "cpu")) == 1
    assert len(prompt_cache.buckets_by_length(range(60, 316), "cuda")) == 1


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(prompt_cache, "MIN_SAVED_TOKENS", {"cpu": 1, "cuda": 1})


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("family", harness.cases(tiny.FAMILIES, ["llama", "gemma2", "gpt_oss"]))
@torch.no_grad()
def test_buckets_change_no_logit_as_rows_finish(family):
    original = tiny.model(family)
    policy = PolicyModel(copy.deepcopy(original), 1.0)
    if not policy.is_packed:
        pytest.skip("the plain decoder runs each row alone, and pads nothing")
    sequences = random_prompts([3, 30, 12, 4, 26, 11], n=2)
    decoder = decoding.SharedPromptDecoder(policy.model, sequences, 6)
    assert len(decoder.buckets) == 3
    ends = [1, 6, 2, 3, 6, 1, 4, 5, 3, 2, 4, 6]

    live, logits = list(range(12)), decoder.start()
    for t in range(1, 7):
        expected = torch.stack([original(sequences[row][None]).logits[0, -1] for row in live])
        torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
        live = [live[i] for i in decoder.keep(torch.tensor([ends[row] > t for row in live]))]
        for row in live:
            sequences[row] = torch.cat([sequences[row], torch.tensor([5 + row + t])])
        if live:
            logits = decoder.advance(torch.stack([sequences[row][-1] for row in live]))


def mixed_rows(folder, short, words):
    rows = [tiny.row(f"{number}+") for number in range(short)] + [tiny.row("long " * words)]
    return f"data.train_files={tiny.write_rows(folder / 'mixed.jsonl', rows)}"


@pytest.mark.parametrize("name", harness.cases(["single", "turns", "async"], quick=["turns"]))
def test_buckets_change_no_sample(toy, tmp_path, request, name):
    more = {"single": "", "turns": toy.game, "async": COLOCATED}[name]
    train = functools.partial(
        toy.train, mixed_rows(tmp_path, 3, 16), "data.max_prompt_length=128", more
    )
    padded = train()
    request.getfixturevalue("small_buckets")
    run = train()
    assert run.responses(2) == padded.responses(2)
    if name == "async":
        assert_replays_with_stale_tokens(run)
    else:
        assert_replays(run)


@pytest.mark.parametrize(("is_multi_turn", "copies"), [(False, 1), (True, 3)])
def test_the_estimate_counts_a_long_prompt_for_its_own_rows(toy, tmp_path, is_multi_turn, copies):
    setup = toy.prepare(
        mixed_rows(tmp_path, 63, 36),
        toy.game if is_multi_turn else "",
        "data.max_prompt_length=200 data.max_response_length=12 data.train_batch_size=64",
    )
    tokens = copies * sum(len(prompt.ids) for prompt in setup.prompts.batch(0)) + 64 * 3 * 12
    estimate = memory.estimate(setup).generating - 4 * setup.policy.parameter_count
    assert tokens <= estimate / TOKEN_BYTES <= 1.05 * tokens
