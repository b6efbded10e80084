"""The demo learns with LoRA, with top-k, and on each asynchronous schedule."""

from statistics import fmean

import pytest
from real_runs import train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    [
        "model.lora_rank=32 model.lora_alpha=32 actor.optim.lr=1e-4",
        "rollout.top_k=20 rollout.top_p=0.95",
    ],
    ids=["lora", "top-k"],
)
def test_the_demo_learns_with(tmp_path, settings):
    """This is in bfloat16 where the hardware has it. Emulating it takes ten times as long."""
    run = train(1, tmp_path, settings)
    accuracy = run.series("val-core/arithmetic/reward/mean@1")
    assert accuracy[0] < 0.15 and accuracy[-1] >= 0.35
    assert fmean(run.series("rollout_corr/logprob_diff_mean")) < 0.04  # a merge makes it 0.07


@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_the_demo_learns_asynchronously(tmp_path, mode):
    ranks, settings = 1, f"trainer.v1.trainer_mode={mode}"
    if mode == "separate_async":
        ranks = 2
        settings += """ rollout.nnodes=1 rollout.n_gpus_per_node=1
            trainer.v1.separate_async.parameter_sync_step=1"""
    run = train(ranks, tmp_path, settings)
    accuracy = run.series("val-core/arithmetic/reward/mean@1")
    assert accuracy[0] < 0.15 and accuracy[-1] >= 0.35
    assert max(run.series("training/off_policy/trajectory_staleness_worst/max")) > 0
