"""Settings and checks that the tests of several engines share."""

import pytest
import tiny
import torch

from picoverl.engines import vllm_setup

needs_vllm = pytest.mark.skipif(vllm_setup.version() is None, reason="vLLM is not installed")

ON_GPU = torch.cuda.is_available()
# An exact replay needs float32, in which vLLM cannot run these families on a GPU.
NOT_REPLAYED = {"qwen3_5", "qwen3_5_moe", "qwen3_next"} if ON_GPU else set()

if ON_GPU:  # as in a real job, with CUDA graphs and a measured cache, but with fewer graphs
    VLLM = "rollout.name=vllm rollout.gpu_memory_utilization=0.1 rollout.max_num_seqs=16"
else:  # several engines live in one process here, so each gets a small cache
    VLLM = "rollout.name=vllm rollout.engine_kwargs.vllm.kv_cache_memory_bytes=20000000"

STOP_STRINGS = ["a", "z1", "q", "7", "x:", "o", "4", "\n"]
WITH_STOP_STRINGS = r"rollout.stop=[a,z1,q,'7','x:',o,'4','\n']"


def assert_ends_at_stop_strings(stopped, free):
    """Check a run with `STOP_STRINGS` against `free`, which is the same run without them."""
    tokenizer = tiny.tokenizer()

    def length_at_first_stop(ids):
        for length in range(1, len(ids) + 1):
            text = tokenizer.decode([token for token in ids[:length] if token < len(tokenizer)])
            if any(stop in text for stop in STOP_STRINGS):
                return length
        return None

    samples_cut = 0
    for sample, whole in zip(stopped.rollouts(1), free.rollouts(1), strict=True):
        length = length_at_first_stop(whole["response_ids"])
        assert sample["response_ids"] == whole["response_ids"][:length]
        assert sample["finish_reason"] == ("stop" if length else whole["finish_reason"])
        samples_cut += length is not None
    assert 2 <= samples_cut < 12
