"""The examples of several turns learn, on a real model."""

import pytest
from real_runs import train

pytestmark = pytest.mark.slow


def test_an_agent_learns_to_use_its_tools(tmp_path):
    example = "--config-path examples/agents --config-name calculator"
    run = train(1, tmp_path, f"{example} trainer.test_freq=12")  # a validation takes minutes
    accuracy = run.series("val-core/default/reward/mean@1")
    assert accuracy[-1] - accuracy[0] >= 0.2


def test_a_game_that_needs_the_feedback(tmp_path):
    run = train(1, tmp_path, "--config-path examples --config-name guessing_game")
    assert run.series("val-core/default/reward/mean@16")[-1] > 1 / 3 + 0.2  # blind play's best
