"""A user's sampler chooses each step's prompts."""

import math
from dataclasses import replace

import own_code
import pytest
import tiny

from data import Batch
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


WITHOUT_STATE_DICT = """
import random

class Moving:
    def __init__(self):
        self.start = 0
    def sample(self, step, size):
        return range(self.start, self.start + size)
    def update(self, indices, scores):
        self.start += len(indices)

class Drawing:
    def __init__(self, rows, seed):
        self.weights, self.random = [1.0] * len(rows), random.Random(seed)
    def sample(self, step, size):
        return self.random.choices(range(len(self.weights)), self.weights, k=size)
    def update(self, indices, scores):
        for index, own in zip(indices, scores):
            self.weights[index] += 99 * (max(own) - min(own))
"""


def positions(run, step):
    return [int(sample["origin"].split()[-1]) - 1 for sample in run.rollouts(step)[::3]]


@pytest.mark.parametrize("name", ["Moving", "Drawing"])
@pytest.mark.slow
def test_a_sampler_without_state_dict_resumes_where_it_was(toy, tmp_path, name):
    (tmp_path / "curriculum.py").write_text(WITHOUT_STATE_DICT)
    job = f"data.sampler.path={tmp_path}/curriculum.py data.sampler.name={name} trainer.save_freq=1"
    folder = toy.folder()
    for steps in (1, 2, 3):
        run = toy.train(job, f"trainer.total_training_steps={steps}", folder=folder)
    if name == "Moving":
        assert positions(run, 3) == [8, 9, 10, 11]
    else:
        assert positions(run, 3) == positions(toy.train(job, "trainer.total_training_steps=3"), 3)


def test_a_samplers_state_is_not_applied_to_other_rows(toy, tmp_path):
    trained = toy.prepare(SAMPLER).prompts.sampler
    trained.update([0], [[0.0, 1.0]])
    fewer = tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts(5))
    sampler = toy.prepare(SAMPLER, f"data.train_files={fewer}").prompts.sampler
    sampler.load_state_dict(trained.state_dict())
    assert sampler.custom.weights == [2.0] * 5


def test_a_sample_that_could_not_be_scored_is_kept_from_the_sampler(toy):
    prompts, heard = toy.prepare(SAMPLER).prompts, []
    prompts.sampler.custom.update = lambda *arguments: heard.append(arguments)
    first, second = prompts.take([5, 6])
    batch = Batch.from_tokens([[1]] * 4, [[1]] * 4, [0.5, math.nan, math.nan, math.nan])
    batch = replace(batch, prompts=[first, first, second, second])
    prompts.update_sampler(batch)
    prompts.update_sampler(batch.select([1, 2]))
    assert heard == [([5], [[0.5]])]
