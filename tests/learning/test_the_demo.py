"""The demo learns, with each engine."""

import pytest
from real_runs import train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_the_demo_learns(tmp_path, engine):
    run = train(1, tmp_path, f"--model-engine dp --rollout.name {engine}")
    accuracy = run.series("val-core/arithmetic/reward/mean@1")
    assert accuracy[0] < 0.15 and accuracy[-1] >= 0.35
