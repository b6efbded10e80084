"""Under routing replay, the passes of a step agree on each token's experts."""

import pytest
import torch
from replay import assert_replays

import workers
from picoverl.errors import ConfigError
from picoverl.extensions.model_parallel.sharding import routers_of
from picoverl.models.shards import local


def replaying(toy, family, mode):
    """Return the overrides for this mode. The rollout correction forces an old policy's pass."""
    return f"""model.path={toy.family(family)} model_engine=megatron
        actor.megatron.router_replay.mode={mode} algorithm.rollout_correction.rollout_is=token
        rollout.enable_rollout_routing_replay={mode == "R3"}"""


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("mode", ["R2", "R3"])
def test_replaying_the_same_routes_changes_no_gradient(toy, family, mode):
    changes = "actor.ppo_epochs=1 actor.ppo_max_token_len_per_gpu=45"
    assert_replays(toy.train(replaying(toy, family, mode), changes))


def experts_used(toy, mode, flip_routers_before=None):
    """Train for a step, and return the experts of the old policy's pass and of the update.

    The routers' weights are negated just before the actor's method `flip_routers_before`.
    """
    used = {"with_old_policy": [], "update": []}

    def noting(name):
        method = getattr(workers.Actor, name)

        def note(_experts, arguments):
            used[name].append(arguments[1])

        def run(actor, *arguments):
            if name == flip_routers_before:
                for router in routers_of(actor.model):
                    local(router.weight).neg_()
            layers = actor.model.model.model.layers
            hooks = [layer.mlp.experts.register_forward_pre_hook(note) for layer in layers]
            result = method(actor, *arguments)
            for hook in hooks:
                hook.remove()
            return result

        return run

    changes = """rollout.max_logprob_gap=9 trainer.total_training_steps=1
        model.enable_gradient_checkpointing=false actor.entropy_coeff=0.1"""
    with pytest.MonkeyPatch.context() as patch:
        for name in used:
            patch.setattr(workers.Actor, name, noting(name))
        toy.train(replaying(toy, "qwen3_moe", mode), changes)
    return [torch.cat(choices).sort().values for choices in used.values()]


@pytest.fixture(scope="module")
def original_experts(toy):
    of_old_policy, _ = experts_used(toy, "disabled")
    return of_old_policy


@pytest.mark.parametrize(
    ("mode", "flip_routers_before"),
    [("disabled", "update"), ("R2", "update"), ("R3", "with_old_policy")],
)
def test_the_update_takes_the_earlier_experts_though_the_routers_have_changed(
    toy, original_experts, mode, flip_routers_before
):
    of_old_policy, of_update = experts_used(toy, mode, flip_routers_before)
    assert torch.equal(of_old_policy, original_experts)
    assert torch.equal(of_update, original_experts) == (mode != "disabled")


def test_r3_is_refused_for_a_model_that_takes_the_unpacked_pass(toy, monkeypatch):
    monkeypatch.setattr("picoverl.forward.model._why_not_packable", lambda _: "a test")
    with pytest.raises(ConfigError, match="R3 needs the packed forward pass.*Use R2"):
        toy.train(replaying(toy, "qwen3_moe", "R3"))
