"""A comparison of speeds means something only if both sides work out the same update."""

import harness
import pytest

from benchmarks.techniques import SWITCHES


@pytest.fixture(scope="module")
def changes(toy):
    return f"{toy.ppo} trainer.critic_warmup=0 trainer.total_training_steps=1"


@pytest.fixture(scope="module")
def usual(toy, changes):
    return toy.train(changes)


@pytest.mark.parametrize("technique", [name for name in SWITCHES if name])
def test_turning_a_technique_off_changes_no_gradient(toy, changes, usual, technique):
    with SWITCHES[technique]():
        run = toy.train(changes)
    assert run.responses(1) == usual.responses(1)
    for role in ("actor", "critic"):
        assert harness.relative_error(run.gradients(role)[0], usual.gradients(role)[0]) < 1e-4
