"""A user's sampler chooses each step's prompts."""

import own_code
import pytest
import tiny

from picoverl.errors import ConfigError

SAMPLER = f"data.sampler.path={own_code.__file__}"


def test_the_sampler_chooses_the_prompts_and_receives_their_scores(toy):
    run = toy.train(SAMPLER, "trainer.total_training_steps=4 data.seed=5")
    sampler = own_code.Sampler(tiny.prompts(), 5)
    for step in (1, 2, 3, 4):
        indices, samples = sampler.sample(step, 4), run.rollouts(step)
        assert [int(sample["origin"].split()[-1]) - 1 for sample in samples[::3]] == indices
        scores = [sample["score"] for sample in samples]
        sampler.update(indices, [scores[start : start + 3] for start in (0, 3, 6, 9)])


def test_a_bad_sampler_is_named(toy):
    with pytest.raises(ConfigError, match="data.sampler.name: Counter.*no method sample"):
        toy.prepare(SAMPLER, "data.sampler.name=Counter")
    with pytest.raises(RuntimeError, match="data.sampler: sample must return 4 indices"):
        toy.train(SAMPLER, "data.sampler.name=Beyond")
