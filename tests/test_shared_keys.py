"""Attention copies a prefix's keys for each segment below it, but never more than a limit."""

from unittest import mock

import pytest
import tiny
import torch
from packed_checks import documented_varlen, packing_errors
from replay import assert_replays
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import estimates
from picoverl.forward import attention
from picoverl.forward.packing import Segment
from picoverl.run import memory

HEADS, KV_HEADS, HEAD_SIZE = 28, 4, 128  # of the 7B model
KEY_BYTES = 2 * KV_HEADS * HEAD_SIZE * 2  # with its value, in bfloat16


def tree(preamble, questions, question, answers, answer):
    segments = [Segment(preamble)] if preamble else []
    for _ in range(questions):
        prefix = len(segments)
        segments.append(Segment(question, 0 if preamble else None))
        segments += [Segment(answer, prefix)] * answers
    return segments


class KernelCalls(TorchDispatchMode):
    """Notes the keys and the sequences of each call of flash attention."""

    def __init__(self):
        super().__init__()
        self.forward, self.backward = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "_varlen_attn_backward" in str(operator):
            self.backward.append((len(args[2]), len(args[6]) - 1))
        elif "_varlen_attn" in str(operator):
            self.forward.append((len(args[1]), len(args[3]) - 1))
        return operator(*args, **kwargs or {})


def one_layer(segments, has_kernel):
    """Run the 7B model's attention without numbers. Return the saved keys' bytes, and the calls."""
    tokens, saved = sum(segment.length for segment in segments), {}
    options = {"dtype": torch.bfloat16, "device": "meta", "requires_grad": True}
    q, k, v = (torch.empty(1, n, tokens, HEAD_SIZE, **options) for n in (HEADS, KV_HEADS, KV_HEADS))

    def note(tensor):
        if tensor.shape[1:2] == (KV_HEADS,):
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        mock.patch.object(attention, "has_varlen_kernel", return_value=has_kernel),
        KernelCalls() as calls,
    ):
        layout = attention.PackedLayout(segments)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = layout.attend(None, q, k, v, attention.AttentionOptions())
        output.sum().backward()
    return sum(saved.values()), calls


@pytest.mark.parametrize(
    "shape", [(4096, 64, 64, 8, 16), (0, 3, 1024, 8, 512), (0, 200, 4, 8, 8)], ids=str
)
def test_the_kernel_holds_no_more_than_the_check_counts(shape, monkeypatch):
    segments = tree(*shape)
    saved, calls = one_layer(segments, has_kernel=True)
    limit = attention.key_limit(sum(segment.length for segment in segments))
    assert saved <= limit * KEY_BYTES
    assert max(keys for keys, _ in calls.forward) <= limit

    # Flash attention's backward pass has the copies, their gradients, those again for every query
    # head, and 128 rows of float32 for each sequence.
    per_key = KEY_BYTES * (2 + HEADS // KV_HEADS)
    per_sequence = 128 * HEADS * HEAD_SIZE * 4
    held = max(keys * per_key + sequences * per_sequence for keys, sequences in calls.backward)
    for budget in ("", "actor.use_dynamic_bsz=false actor.ppo_micro_batch_size_per_gpu=6"):
        setup = estimates.setup_of("7B", 8, budget)
        with mock.patch.object(attention, "key_limit", return_value=0):
            without_keys = memory.estimate(setup).updating
        assert held <= memory.estimate(setup).updating - without_keys < 2e9


def test_an_ordinary_row_takes_one_call_and_is_not_recomputed():
    _, calls = one_layer(tree(0, 1, 1024, 7, 2048), has_kernel=True)
    assert calls.forward == calls.backward == [(1024 + 7 * 3072, 8)]


def test_masked_attention_saves_no_copies_beyond_the_limit():
    segments = tree(4096, 12, 64, 8, 48)
    saved, _ = one_layer(segments, has_kernel=False)
    assert saved == sum(segment.length for segment in segments) * KEY_BYTES  # the row's own keys


@pytest.fixture
def low_limit(monkeypatch):
    """Make even a few tokens take several calls. Return a mock that counts the recomputed ones."""
    recomputed = mock.Mock(wraps=attention.checkpoint)
    monkeypatch.setattr(attention, "checkpoint", recomputed)
    monkeypatch.setattr(attention, "key_limit", lambda _: 30)
    monkeypatch.setattr(attention, "KEYS_PER_SEQUENCE", 1)
    monkeypatch.setattr(attention, "BLOCK", 8)
    return recomputed


@pytest.mark.device
@pytest.mark.parametrize(
    ("family", "has_kernel"), [("mistral", True), ("mistral", False), ("gpt_oss", False)]
)
def test_several_calls_give_the_same_gradient(family, has_kernel, low_limit, monkeypatch):
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: has_kernel)
    monkeypatch.setattr(attention, "varlen_attn", documented_varlen)
    assert max(packing_errors(family)) < 1e-5
    assert low_limit.call_count > 2


@pytest.mark.slow
def test_they_work_inside_a_recomputed_block_with_a_budget_in_samples(toy, tmp_path, low_limit):
    rows = [tiny.row("preamble " * 2 + f"{i}+") for i in range(4)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    budget = "actor.use_dynamic_bsz=false actor.ppo_micro_batch_size_per_gpu=12"
    run = toy.train(f"data.train_files={data} trainer.total_training_steps=1", budget)
    assert any(call.args[2].requires_grad for call in low_limit.call_args_list)
    assert_replays(run)
