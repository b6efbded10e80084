"""Samplers, other optimizers, own methods, cut-off samples and shuffled mini-batches.

Each must make the same run on one rank, on two, and after a resume.
"""

import itertools

import harness
import own_code
import pytest
import test_sft
import tiny
import torch
from replay import Replay, assert_replays
from test_generating import environment, reusing
from test_scorers import OWN, WithTokenRewards

import algos
from picoverl.errors import ConfigError

SAMPLER = f"data.sampler.path={own_code.__file__}"
OPTIM = "actor.optim"
SGD = f"{OPTIM}.optimizer=SGD +{OPTIM}.override_optimizer_config.momentum=0.5 {OPTIM}.lr=0.05"
SHUFFLED = "actor.shuffle=true actor.ppo_mini_batch_size=2 actor.ppo_epochs=2"


def test_the_sampler_chooses_the_prompts_and_hears_their_scores(toy):
    run = toy.train(SAMPLER, "trainer.total_training_steps=4 data.seed=5")
    rows = tiny.prompts()
    plain = own_code.Sampler(rows, 5)
    for step in (1, 2, 3, 4):
        indices, samples = plain.sample(step, 4), run.rollouts(step)
        assert [int(x["origin"].split()[-1]) - 1 for x in samples[::3]] == indices
        plain.update(indices, [[x["score"] for x in samples[i : i + 3]] for i in (0, 3, 6, 9)])


def test_a_bad_sampler_is_named(toy):
    with pytest.raises(ConfigError, match="data.sampler.name: Counter.*no method sample"):
        toy.prepare(SAMPLER, "data.sampler.name=Counter")
    with pytest.raises(RuntimeError, match="data.sampler: sample must return 4 indices"):
        toy.train(SAMPLER, "data.sampler.name=Beyond")


class WithNamedOptimizer(Replay):
    def optimizer(self, role, model):
        cfg = self.config[role]["optim"]
        options = {key: cfg[key] for key in ("lr", "weight_decay")}
        if cfg["optimizer"] == "AdamW":
            return super().optimizer(role, model)
        options |= cfg["override_optimizer_config"] or {}
        return getattr(torch.optim, cfg["optimizer"])(model.parameters(), **options)


def test_another_optimizer_for_actor_and_critic(toy):
    critic = "critic.optim.optimizer=RMSprop +critic.optim.override_optimizer_config.eps=1e-3"
    assert_replays(toy.train(toy.ppo, SGD, critic), kind=WithNamedOptimizer)


def test_muon_is_torchs_for_the_blocks_matrices_and_adamw_for_the_rest(toy):
    """From the run's own gradients, since bfloat16 in Muon magnifies their rounding."""
    run = toy.train(f"{OPTIM}.optimizer=Muon {OPTIM}.clip_grad=1e9")
    named = {f"model.{name}": each for name, each in tiny.model().named_parameters()}
    first = {name: each.detach().clone() for name, each in named.items()}
    matrices = [each for name, each in named.items() if "_proj" in name]
    others = [each for name, each in named.items() if "_proj" not in name]
    options = {"lr": 1e-3, "weight_decay": run.config["actor"]["optim"]["weight_decay"]}
    muon = torch.optim.Muon(matrices, **options, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, **options, eps=1e-5)
    for gradients in run.gradients():
        for name, each in named.items():
            each.grad = gradients[name]
        muon.step(), adamw.step()
    moved = {name: run.state()[f"actor/weight/{name}"] - first[name] for name in named}
    assert (
        harness.relative_error(moved, {k: x.detach() - first[k] for k, x in named.items()}) < 1e-4
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (f"{OPTIM}.optimizer=Adamw", "actor.optim.optimizer: .* Did you mean AdamW"),
        (f"{OPTIM}.optimizer_impl=absent.optim", "actor.optim.optimizer_impl"),
        (f"+{OPTIM}.override_optimizer_config.speed=1", "override_optimizer_config.*speed"),
        ("model.external_lib=absent.py", "model.external_lib"),
    ],
)
def test_refused_by_name(toy, changes, words):
    with pytest.raises(ConfigError, match=words):
        toy.prepare(changes)


METHODS = """
import algos

@algos.estimator("own_score")
def own_score(rewards):
    return rewards.sum(-1) - 0.25

@algos.policy_loss("own_loss")
def own_loss(log_probs, advantages, entropy):
    return -advantages * log_probs + entropy**2
"""


def test_methods_from_a_file(toy, tmp_path, monkeypatch):
    class WithOwnMethods(Replay):
        def estimate(self, samples):
            for s in samples:
                s["A"] = (s["score"] - 0.25) * torch.ones_like(s["r"])

        def actor_loss(self, mini):
            from replay import policy_outputs

            outputs = [policy_outputs(self.models["actor"], s, self.temperature) for s in mini]
            return [-s["A"] * new + h**2 for s, (new, h) in zip(mini, outputs, strict=True)]

    monkeypatch.setattr(algos, "ESTIMATORS", dict(algos.ESTIMATORS))
    monkeypatch.setattr(algos, "LOSSES", dict(algos.LOSSES))
    (tmp_path / "mine.py").write_text(METHODS)
    changes = f"""model.external_lib={tmp_path}/mine.py algorithm.adv_estimator=own_score
        actor.policy_loss.loss_mode=own_loss"""
    assert_replays(toy.train(changes), kind=WithOwnMethods)


class WithoutCutOffSamples(Replay):
    def actor_loss(self, mini):
        return super().actor_loss([s for s in mini if s["finish_reason"] == "stop"])


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
def test_cut_off_samples_keep_their_advantages_and_leave_the_loss(toy, mode):
    changes = "actor.mask_truncated_completions=true data.max_response_length=20"
    run = toy.train(changes, f"actor.loss_agg_mode={mode}")
    assert {sample["finish_reason"] for sample in run.rollouts(1)} == {"stop", "length"}
    assert_replays(run, kind=WithoutCutOffSamples)


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_shuffling_deals_whole_groups_afresh_in_each_epoch(toy, monkeypatch, role):
    import workers

    deals, backward = [], workers.Learner.backward

    def noting(self, mini, *others):
        deals.extend([mini.group.tolist()] * (self.role == role))
        return backward(self, mini, *others)

    monkeypatch.setattr(workers.Learner, "backward", noting)
    changes = f"{toy.ppo} trainer.critic_warmup=0 data.train_batch_size=8"
    run = toy.train(
        changes,
        "critic.shuffle=false",
        SHUFFLED.replace("actor", role),
        "trainer.total_training_steps=2",
    )
    epochs = [list(itertools.chain(*deals[start : start + 4])) for start in range(0, 16, 4)]
    assert all(sorted(each) == sorted([*range(8)] * 3) for each in epochs)
    assert {len(set(each)) for each in deals} == {2} and len(set(map(tuple, epochs))) == 4

    class AsDealt(Replay):
        def update(self, own_role, samples, token_losses):
            def dealt(mini):
                groups = dict.fromkeys(deals.pop(0))
                return token_losses([s for g in groups for s in samples[3 * g : 3 * g + 3]])

            super().update(own_role, samples, dealt if own_role == role else token_losses)

    assert_replays(run, kind=AsDealt)


def test_a_stray_resume_path_only_gets_a_warning(toy, capsys):
    assert len(toy.train("trainer.resume_from_path=/no/such/folder").gradients()) == 2
    assert "trainer.resume_from_path" in capsys.readouterr().err


def features(toy):
    return {
        "sampler": SAMPLER,
        "muon": f"{OPTIM}.optimizer=Muon",
        "sgd, shuffled, cut-off": f"{SGD} {SHUFFLED} actor.mask_truncated_completions=true",
        "sft": test_sft.sft(toy),
        "batch scorer": f"{OWN}ranked reward.reward_manager.name=batch",
        "group scorer": f"{OWN}ranked reward.reward_manager.name=group data.train_batch_size=5",
        "token rewards": f"{OWN}by_token",
        "reset, stop strings": f"{toy.game} {environment('Opened')} rollout.stop=[q,z]",
        "reuse": f"{reusing(toy.root / 'dumps', '[1,2]')}",
    }


NAMES = ["sampler", "muon", "sgd, shuffled, cut-off", "sft", "batch scorer", "group scorer"]
NAMES += ["token rewards", "reset, stop strings", "reuse"]


@pytest.fixture(scope="module")
def on_two_ranks(toy, request):
    toy.train(features(toy)["reuse"])  # writes the dumps
    return toy.launch(2, harness.selected(request, features(toy)))


@pytest.mark.device
@pytest.mark.parametrize("name", harness.cases(NAMES, ["sampler", "muon", "sft", "group scorer"]))
def test_the_same_on_two_ranks_and_after_a_resume(toy, on_two_ranks, name):
    changes = f"{features(toy)[name]} trainer.save_freq=1"
    one, two = toy.train(changes), on_two_ranks[name]
    start = f"trainer.resume_mode=resume_path trainer.resume_from_path={one.folder}/global_step_1"
    harness.assert_same_tensors(toy.train(changes, start).state(), one.state())
    assert one.responses(2) == two.responses(2)
    assert harness.relative_error(two.gradients()[0], one.gradients()[0]) < 1e-5
    first = {f"actor/weight/model.{k}": x for k, x in tiny.model().named_parameters()}
    moved = [{k: run.state()[k] - x.detach() for k, x in first.items()} for run in (two, one)]
    assert harness.relative_error(*moved) < (0.05 if name == "muon" else 2e-3)  # it uses bfloat16
    if name == "token rewards":
        assert_replays(two, kind=WithTokenRewards)
    if name == "sft":
        test_sft.assert_is_plain_sft(toy, two)
