"""trainer.metric_for_best_model keeps the model of the best validation in best/."""

import json

import harness
import pytest
from safetensors.torch import load_file

from picoverl.errors import ConfigError

MEAN = "val-core/toy/reward/mean@1"


def validating(toy):
    return f"data.val_files={toy.data} trainer.test_freq=1 actor.optim.lr=1e-2"


def best_of(folder):
    return json.loads((folder / "best/best.json").read_text())


def weights(model):
    return load_file(next(model.glob("*.safetensors")))


@pytest.mark.parametrize("greater_is_better", [True, False])
def test_the_best_model_is_kept_across_a_resume(toy, greater_is_better):
    changes = f"""{validating(toy)} trainer.save_freq=1 trainer.metric_for_best_model={MEAN}
        trainer.greater_is_better={greater_is_better}"""
    folder = toy.folder()
    for steps in (2, 4):
        run = toy.train(changes, f"trainer.total_training_steps={steps}", folder=folder)
    means = run.series(MEAN)
    assert len(means) == 5
    step = means.index(max(means) if greater_is_better else min(means))
    assert best_of(folder) == {"step": step, "value": means[step]}
    assert not (folder / "earlier").exists()

    expected = toy.model
    if step > 0:
        expected = toy.train(validating(toy), f"trainer.total_training_steps={step}").folder / "hf"
    harness.assert_same_tensors(weights(folder / "best"), weights(expected))


def test_a_tie_goes_to_the_earliest_and_a_second_job_archives_the_best_model(toy):
    changes = f"""{validating(toy)} reward.custom_reward_function.name=constant
        trainer.metric_for_best_model={MEAN}"""
    folder = toy.train(changes).folder
    assert best_of(folder) == {"step": 0, "value": pytest.approx(0.7)}

    toy.train(changes, "reward.custom_reward_function.reward_kwargs.value=0.2", folder=folder)
    assert best_of(folder) == {"step": 0, "value": pytest.approx(0.2)}
    (archived,) = folder.glob("earlier/*/best")
    assert best_of(archived.parent) == {"step": 0, "value": pytest.approx(0.7)}


def test_an_unknown_metric_is_refused(toy):
    with pytest.raises(ConfigError, match=f"metric_for_best_model: .*It has .*{MEAN}"):
        toy.train(validating(toy), "trainer.metric_for_best_model=accuracy")
