"""PPO's critic learns, and the policy gains by it."""

from itertools import takewhile
from statistics import fmean

import pytest
from real_runs import train

from benchmarks import critic

pytestmark = pytest.mark.slow


def explained_variance(run):
    """Average the ten steps before a batch scores 0.9. Later, little is left to explain."""
    scores, explained = run.series("critic/score/mean"), run.series("critic/vf_explained_var")
    steps = len(list(takewhile(lambda score: score < 0.9, scores)))
    return fmean(explained[:steps][-10:])


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_sentiment_recipe_and_its_critic_learn(tmp_path, seed):
    run = train(1, tmp_path, f"--recipe sentiment_ppo trainer.seed={seed}")
    positive = run.series("val-core/reviews/reward/mean@1")
    print(f"explained variance: {explained_variance(run):.2f}")
    assert positive[-1] - positive[0] >= 0.25
    assert explained_variance(run) > 0.05


@pytest.mark.parametrize("seed", critic.SEEDS)
def test_a_trained_critic_beats_an_untrained_one(tmp_path, seed):
    runs = {
        name: critic.train(tmp_path / name, seed, critic.VARIANTS[name])
        for name in ("trained", "untrained")
    }
    earned = {name: critic.at_the_end(run, "reward/earned/mean") for name, run in runs.items()}
    assert earned["trained"] > earned["untrained"] + 0.1
    assert critic.at_the_end(runs["trained"], "critic/vf_explained_var") > 0.8
