"""Optimizers other than AdamW take the same steps as torch's do without FSDP."""

import harness
import pytest
import tiny
import torch
from replay import Replay, assert_replays

from picoverl.errors import ConfigError


class WithNamedOptimizer(Replay):
    def optimizer(self, role, model):
        cfg = self.config[role]["optim"]
        options = {"lr": cfg["lr"], "weight_decay": cfg["weight_decay"]}
        options |= cfg["override_optimizer_config"]
        return getattr(torch.optim, cfg["optimizer"])(model.parameters(), **options)


def test_another_optimizer_for_actor_and_critic(toy):
    changes = """actor.optim.optimizer=SGD +actor.optim.override_optimizer_config.momentum=0.5
        actor.optim.lr=0.05
        critic.optim.optimizer=RMSprop +critic.optim.override_optimizer_config.eps=1e-3"""
    assert_replays(toy.train(toy.ppo, changes), kind=WithNamedOptimizer)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(toy):
    """It starts from the run's own gradients, since Muon's bfloat16 magnifies their rounding."""
    run = toy.train("actor.optim.optimizer=Muon actor.optim.clip_grad=1e9")
    weights = dict(tiny.model().named_parameters(prefix="model"))
    initial = {name: weight.detach().clone() for name, weight in weights.items()}
    matrices = [weight for name, weight in weights.items() if "_proj" in name]
    others = [weight for name, weight in weights.items() if "_proj" not in name]
    options = {"lr": 1e-3, "weight_decay": run.config["actor"]["optim"]["weight_decay"]}
    muon = torch.optim.Muon(matrices, **options, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, **options, eps=1e-5)
    for gradients in run.gradients():
        for name, weight in weights.items():
            weight.grad = gradients[name]
        muon.step()
        adamw.step()

    final = run.state()
    actual = {name: final[f"actor/weight/{name}"] - initial[name] for name in weights}
    expected = {name: weights[name].detach() - initial[name] for name in weights}
    assert harness.relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("actor.optim.optimizer=Adamw", "actor.optim.optimizer: .* Did you mean AdamW"),
        ("actor.optim.optimizer_impl=absent.optim", "actor.optim.optimizer_impl"),
        ("+actor.optim.override_optimizer_config.speed=1", "override_optimizer_config.*speed"),
    ],
)
def test_a_bad_setting_is_refused_by_name(toy, changes, message):
    with pytest.raises(ConfigError, match=message):
        toy.prepare(changes)
