"""The update's options: a user's methods, truncated samples, shuffling, and metrics in chunks."""

import itertools

import harness
import pytest
import torch
from replay import Replay, assert_replays, policy_outputs

import algos
import workers
from picoverl import distributed
from picoverl.errors import ConfigError

METHODS = """
import algos

@algos.estimator("own_score")
def own_score(rewards):
    return rewards.sum(-1) - 0.25

@algos.policy_loss("own_loss")
def own_loss(log_probs, advantages, entropy):
    return -advantages * log_probs + entropy**2
"""


class WithCustomMethods(Replay):
    def estimate(self, samples):
        for s in samples:
            s["A"] = (s["score"] - 0.25) * torch.ones_like(s["r"])

    def actor_loss(self, mini):
        losses = []
        for s in mini:
            log_probs, entropy = policy_outputs(self.models["actor"], s, self.temperature)
            losses.append(-s["A"] * log_probs + entropy**2)
        return losses


def test_methods_from_a_file(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(algos, "ESTIMATORS", dict(algos.ESTIMATORS))
    monkeypatch.setattr(algos, "LOSSES", dict(algos.LOSSES))
    (tmp_path / "mine.py").write_text(METHODS)
    changes = f"""model.external_lib={tmp_path}/mine.py algorithm.adv_estimator=own_score
        actor.policy_loss.loss_mode=own_loss"""
    assert_replays(toy.train(changes), kind=WithCustomMethods)


def test_a_missing_file_of_methods_is_refused(toy):
    with pytest.raises(ConfigError, match="model.external_lib"):
        toy.prepare("model.external_lib=absent.py")


class WithoutTruncatedSamples(Replay):
    def actor_loss(self, mini):
        return super().actor_loss([s for s in mini if s["finish_reason"] == "stop"])


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
def test_truncated_samples_keep_their_advantages_and_leave_the_loss(toy, mode):
    changes = "actor.mask_truncated_completions=true data.max_response_length=20"
    run = toy.train(changes, f"actor.loss_agg_mode={mode}")
    assert {sample["finish_reason"] for sample in run.rollouts(1)} == {"stop", "length"}
    assert_replays(run, kind=WithoutTruncatedSamples)


@pytest.mark.parametrize("role", harness.cases(["actor", "critic"], quick=["actor"]))
def test_each_epoch_shuffles_whole_groups_anew(toy, monkeypatch, role):
    mini_batches, backward = [], workers.Learner.backward  # each is a list of its samples' groups

    def noting(self, mini, *arguments, **options):
        if self.role == role:
            mini_batches.append(mini.group.tolist())
        return backward(self, mini, *arguments, **options)

    monkeypatch.setattr(workers.Learner, "backward", noting)
    run = toy.train(
        f"{toy.ppo} trainer.critic_warmup=0 trainer.total_training_steps=2 data.train_batch_size=8",
        f"critic.shuffle=false {role}.shuffle=true {role}.ppo_mini_batch_size=2",
        f"{role}.ppo_epochs=2",
    )
    epochs = [tuple(itertools.chain(*mini_batches[start : start + 4])) for start in (0, 4, 8, 12)]
    assert all(sorted(epoch) == sorted([*range(8)] * 3) for epoch in epochs)
    assert {len(set(groups)) for groups in mini_batches} == {2}
    assert len(set(epochs)) == 4

    class InTheSameOrder(Replay):
        def update(self, updated_role, samples, token_losses):
            def of_next_mini_batch(_mini):
                groups = dict.fromkeys(mini_batches.pop(0))
                return token_losses([s for g in groups for s in samples[3 * g : 3 * g + 3]])

            losses = of_next_mini_batch if updated_role == role else token_losses
            super().update(updated_role, samples, losses)

    assert_replays(run, kind=InTheSameOrder)


@pytest.mark.parametrize("has_undeclared_metric", [False, True])
def test_metrics_in_chunks_equal_those_of_the_full_batch(toy, monkeypatch, has_undeclared_metric):
    actor_loss, batch_sizes = algos.actor_loss, []

    def noting(batch, outputs, *arguments):
        batch_sizes.append(len(batch))
        loss, metrics = actor_loss(batch, outputs, *arguments)
        if has_undeclared_metric:
            metrics["actor/median"] = outputs["log_probs"][batch.mask].median()
        return loss, metrics

    monkeypatch.setattr(algos, "actor_loss", noting)
    changes = "actor.ppo_max_token_len_per_gpu=40 actor.ppo_epochs=2 actor.clip_ratio=0.01"
    full = toy.train(changes)
    monkeypatch.setattr(distributed, "TOKENS_PER_CHUNK", 12)
    batch_sizes.clear()
    chunked = toy.train(changes)

    assert (max(batch_sizes) == 12) == has_undeclared_metric  # which needs all samples at once
    harness.assert_same_tensors(chunked.state(), full.state())
    for line, expected in zip(chunked.untimed_metrics(), full.untimed_metrics(), strict=True):
        assert line == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_an_unknown_way_to_combine_a_metric_is_named(toy, monkeypatch):
    monkeypatch.setattr(distributed, "TOKENS_PER_CHUNK", 12)
    monkeypatch.setitem(algos.METRIC_REDUCTIONS, "actor/pg_loss", "total")
    with pytest.raises(ValueError, match="METRIC_REDUCTIONS has 'total' for actor/pg_loss"):
        toy.train()


def test_a_stray_resume_path_only_gets_a_warning(toy, capsys):
    assert len(toy.train("trainer.resume_from_path=/no/such/folder").gradients()) == 2
    assert "trainer.resume_from_path" in capsys.readouterr().err
