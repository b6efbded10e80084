"""What the reference values do not pin: rounding, gradients, the real loop and the self-check."""

import math
import re
import shutil
import sys
from dataclasses import replace
from unittest import mock

import harness
import pytest
import tiny
import torch
from harness import relative_error
from hypothesis import given
from hypothesis import strategies as st
from methods import DEFAULTS, JOBS, SPLIT, batch_of

import algos
from picoverl.cli import selfcheck
from picoverl.errors import ConfigError


def advantages(name, scores):
    scores = torch.tensor(scores)[:, None]
    mask = torch.ones_like(scores, dtype=torch.bool)
    batch = batch_of(
        mask, rewards=scores, group=torch.zeros(len(mask), dtype=torch.int64), values=0 * scores
    )
    return algos.with_advantages(
        batch, replace(DEFAULTS, algorithm=replace(DEFAULTS.algorithm, adv_estimator=name))
    ).advantages[:, 0]


def test_grpo_on_near_equal_rewards():
    assert advantages("grpo", [1.0, 0, 0, 0]).tolist() == pytest.approx(
        [1.5, -0.5, -0.5, -0.5], 1e-5
    )
    assert advantages("grpo", [1, 1.00001]).tolist() == pytest.approx([-0.62, 0.62], abs=0.01)


@given(st.floats(-1e4, 1e4, width=32), st.integers(2, 17))
def test_equal_rewards_give_exactly_zero(reward, count):
    others = ("gdpo", "remax", "optimal_token_baseline", "tir_optimal_token_baseline")
    for name in algos.ESTIMATORS.keys() - others:
        for value in (reward, 0.7, 10.1):
            assert not advantages(name, [value] * count).any(), name


def test_gpg_ignores_a_constant_added_to_every_reward():
    assert torch.equal(advantages("gpg", [1.0, 0, 0, 0]), advantages("gpg", [6.0, 5, 5, 5]))


def test_whitening_ignores_padding_and_survives_one_token():
    x, mask = torch.tensor([[1.0, 2, 99], [3, 6, math.nan]]), torch.tensor([[1, 1, 0]] * 2).bool()
    assert algos.masked_whiten(x, mask)[mask].tolist() == pytest.approx(
        [-0.9258, -0.4629, 0, 1.3887], abs=1e-4
    )
    assert algos.masked_whiten(x, x == 2).isfinite().all()


def test_no_value_leaks_from_beyond_the_last_token():
    values, mask = torch.tensor([[0.2, 0.4, 0.6, 9]]), torch.tensor([[1, 1, 1, 0]]).bool()
    returns = algos.lambda_returns(torch.tensor([[0.0, 0, 1, 0]]), mask, 1.0, 0.5, values)
    assert returns[0].tolist() == pytest.approx([0.6, 0.8, 1.0, 0])


def test_rejecting_the_last_token_keeps_the_outcome():
    returns = algos.lambda_returns(
        torch.tensor([[0.0, 0, 1]]), torch.tensor([[1, 1, 0]]).bool(), 0.5
    )
    assert returns.tolist() == [[0.5, 1, 0]]


def actor_loss(mask, log_probs, **changes):
    log_probs = log_probs.clone().requires_grad_()
    junk = torch.where(mask, 0.0, math.nan)
    batch = batch_of(
        mask,
        advantages=torch.tensor([[1.0], [-1.0]]) + junk,
        ref_log_probs=junk,
        loss_weights=algos.loss_weights(mask, "token-mean", None),
    )
    cfg = replace(DEFAULTS, actor=replace(DEFAULTS.actor, **changes))
    loss, _ = algos.actor_loss(batch, {"log_probs": log_probs + junk, "entropy": junk}, cfg, None)
    return loss.item(), torch.autograd.grad(loss, log_probs)[0]


def test_the_loss_is_a_mean_over_all_tokens_and_masked_nan_stays_out():
    mask = torch.tensor([[1, 0, 0], [1, 1, 1]]).bool()
    assert actor_loss(mask, -torch.ones(2, 3))[0] == pytest.approx(0.5)
    loss, gradient = actor_loss(
        mask, torch.full((2, 3), -100.0), use_kl_loss=True, entropy_coeff=0.1
    )
    assert math.isfinite(loss) and gradient.isfinite().all()
    loss, gradient = actor_loss(mask & False, -torch.ones(2, 3), use_kl_loss=True)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize(
    ("kind", "pull"), [("k1", 0), ("k2", 0.2218), ("k3", 0.3), ("k1+", 0.2218), ("k3+", 0.2218)]
)
def test_each_kl_estimators_expected_gradient(kind, pull):
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    log_probs = logits.log_softmax(0)
    kl = log_probs.exp().detach() @ algos.kl_estimate(
        log_probs, torch.tensor([0.5, 0.5]).log(), kind
    )
    assert torch.autograd.grad(kl, logits)[0][0].item() == pytest.approx(pull, abs=1e-4)
    assert kind == "k2" or kl.item() == pytest.approx(0.19274, abs=1e-5)


def test_a_band_that_zeroes_every_weight_gives_finite_metrics():
    cfg = replace(
        DEFAULTS.algorithm.rollout_correction, rollout_is="token", rollout_is_threshold="5_6"
    )
    weights, metrics = algos.importance_weights(torch.zeros(1, 2), torch.ones(1, 2).bool(), cfg)
    assert not weights.any() and metrics["rollout_corr/rollout_is_eff_sample_size"] == 0


QUICK = ["estimator gae", "estimator remax", "loss gspo", "loss clip_cov", "loss kl_cov", "bypass"]


@pytest.fixture(scope="module")
def split_runs(toy, request):
    jobs = harness.selected(request, JOBS)
    return toy.launch(2, {name: f"{job} {SPLIT}" for name, job in jobs.items()})


@pytest.mark.device
@pytest.mark.parametrize("name", harness.cases(JOBS, QUICK))
def test_the_gradient_does_not_depend_on_the_split_or_the_ranks(toy, split_runs, name):
    whole, split = toy.train(JOBS[name]), split_runs[name]
    assert whole.responses(2) == split.responses(2)
    assert all(norm > 0 for norm in whole.series("actor/grad_norm"))
    for pair in zip(split.gradients(), whole.gradients(), strict=True):
        assert relative_error(*pair) < 2e-4
    assert split.series("actor/pg_loss") == pytest.approx(whole.series("actor/pg_loss"), abs=1e-4)


def test_two_passes_give_the_gradient_of_one(toy, monkeypatch):
    changes = "actor.ppo_epochs=2 actor.entropy_coeff=0.1 trainer.total_training_steps=1"
    one_pass = toy.train(changes)
    monkeypatch.setitem(algos.LOSSES, "vanilla", replace(algos.LOSSES["vanilla"], whole_batch=True))
    for pair in zip(toy.train(changes).gradients(), one_pass.gradients(), strict=True):
        assert relative_error(*pair) < 1e-5


def test_remax_subtracts_the_greedy_responses_score(toy):
    prompts = f"data.shuffle=false data.val_files={toy.data} data.val_max_samples=4"
    run = toy.train("algorithm.adv_estimator=remax trainer.total_training_steps=1", prompts)
    baselines = [sample["score"] - sample["advantages"][0] for sample in run.rollouts(1)]
    assert sum(baselines) / 12 == pytest.approx(
        run.series("val-core/toy/reward/mean@1")[0], abs=1e-6
    )


def test_gdpo_reads_the_scorers_parts(toy):
    with pytest.raises(ConfigError, match="no number as 'note'.*row"):
        toy.train("algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=note")


def test_corrections_act_on_a_real_gap(toy):
    """An engine in bfloat16 is off-policy."""
    base, section = (
        "rollout.dtype=bfloat16 trainer.total_training_steps=1",
        "algorithm.rollout_correction",
    )
    weighted = toy.train(base, f"{section}.rollout_is=sequence")
    assert 1e-3 < relative_error(weighted.gradients()[0], toy.train(base).gradients()[0]) < 0.5
    rejected = toy.train(base, f"{section}.rollout_rs=token_k1 {section}.rollout_rs_threshold=1.01")
    kept = [each for sample in rejected.rollouts(1) for each in sample["response_mask"]]
    (share,) = rejected.series("rollout_corr/rollout_rs_masked_fraction")
    assert 0 < share == pytest.approx(1 - sum(kept) / len(kept))
    bypassed = toy.train(base, f"{section}.bypass_mode=true")
    assert bypassed.series("actor/ppo_kl") == pytest.approx(bypassed.series("rollout_corr/kl"))
    assert bypassed.series("timing_s/old_log_prob") == []


def test_dynamic_sampling_refills_with_groups_that_differ(toy, capsys):
    changes = "algorithm.filter_groups.enable=true data.shuffle=false"
    run = toy.train(changes)
    assert [[s["gts"] for s in run.rollouts(step)[::3]] for step in (1, 2)] == [
        list("0124"),
        ["8", "9", "10", "0"],
    ]
    assert [s["group"] for s in run.rollouts(1)] == [row // 3 for row in range(12)]
    assert run.series("train/num_gen_batches") == [2, 2]
    short = toy.train(changes, "algorithm.filter_groups.max_num_gen_batches=1")
    assert len(short.rollouts(1)) == 9 and "3 samples short" in capsys.readouterr().err
    by_part = toy.train(changes, "algorithm.filter_groups.metric=odd")
    assert "flat" in [s["gts"] for step in (1, 2) for s in by_part.rollouts(step)]
    with pytest.raises(ConfigError, match="in 10 batches, no group had rewards that differ"):
        toy.train(changes, "reward.custom_reward_function.name=constant")


@pytest.mark.parametrize(
    ("truths", "epochs", "steps"),
    [("1f" * 8, 1, 2), ("1f" * 6, 2, 3), ("1f" * 6, 1, 2), ("1111" + "f" * 8, 1, 1)],
)
def test_under_dynamic_sampling_an_epoch_is_one_pass(toy, tmp_path, truths, epochs, steps):
    rows = [tiny.row(f"{i}+", "flat" if x == "f" else x) for i, x in enumerate(truths)]
    data, folder, drawn = tiny.write_rows(tmp_path / "rows.jsonl", rows), toy.folder(), []
    job = f"""algorithm.filter_groups.enable=true data.shuffle=false data.train_files={data}
        trainer.total_training_steps=null trainer.total_epochs={epochs} trainer.save_freq=9
        data.val_files={toy.data} trainer.val_before_train=false"""
    with mock.patch("data.Sampler.update", lambda _, indices, __: drawn.extend(indices)):
        run = toy.train(job, folder=folder)
        toy.train(job, folder=folder)  # there is nothing left to do
    assert drawn == list(range(len(rows))) * epochs
    assert run.series("step") == list(range(1, steps + 1)) and (folder / "hf").is_dir()
    assert "val-core/toy/reward/mean@1" in run.metrics[-1]
    assert "flat" not in [s["gts"] for step in run.series("step") for s in run.rollouts(step)]


def faulty_batch_mean(log_probs, advantages, mask):
    return -(advantages - algos.masked_mean(advantages, mask)) * log_probs


def faulty_width(log_probs, advantages):
    return -advantages * log_probs / log_probs.shape[1]


def faulty_unmasked(log_probs, old_log_probs, advantages):
    return -advantages * log_probs * old_log_probs.sum(-1, keepdim=True)


def faulty_overflow(log_probs, old_log_probs, advantages):
    return -advantages * (log_probs - old_log_probs).exp().clamp(max=2)


def faulty_neighbours(rewards):
    scores = rewards.sum(-1).view(-1, 4)
    return (scores - scores.mean(-1, keepdim=True)).flatten()


def faulty_spread(rewards, group):
    return algos.centred(rewards.sum(-1), group) / algos.group_std(rewards.sum(-1), group)


@pytest.mark.parametrize(
    ("register", "function", "words"),
    [
        (algos.policy_loss("new"), faulty_batch_mean, "splitting the batch"),
        (algos.policy_loss("new"), faulty_width, "padding"),
        (algos.policy_loss("new"), faulty_unmasked, "masked positions"),
        (algos.policy_loss("new"), faulty_overflow, "not finite"),
        (algos.policy_loss("new", skippable=True), algos.dro, "drop skippable"),
        (algos.estimator("new"), faulty_neighbours, "order of the samples"),
        (algos.estimator("new"), faulty_spread, "not finite"),
    ],
)
def test_the_self_check_catches(register, function, words, capsys):
    actor = replace(DEFAULTS.actor, policy_loss=replace(DEFAULTS.actor.policy_loss, dro_beta=0.1))
    algorithm = replace(DEFAULTS.algorithm, gdpo_reward_keys=selfcheck.SCORE_PARTS)
    register(function)
    try:
        assert selfcheck.main(algos, actor, algorithm) == 1
    finally:
        algos.LOSSES.pop("new", None)
        algos.ESTIMATORS.pop("new", None)
    assert re.search(rf"FAIL +\w+ +new\n[^\n]*{words}[^\n]*\n(ok|1 of)", capsys.readouterr().out)


@pytest.mark.slow
def test_the_manuals_example_works_in_a_fork(toy, tmp_path):
    (example,) = re.findall(
        r"```python\n(.*?)```", (harness.ROOT / "docs/algorithms.md").read_text(), re.DOTALL
    )
    for file in harness.ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    shutil.copytree(harness.ROOT / "configs", tmp_path / "configs")
    source, place = (tmp_path / "algos.py").read_text(), "# The KL to the reference"
    (tmp_path / "algos.py").write_text(source.replace(place, example + place))

    checked = harness.execute([sys.executable, "algos.py"], cwd=tmp_path)
    assert checked.returncode == 0 and re.search(r"ok +loss +capped", checked.stdout)
    folder = toy.folder()
    arguments = toy.arguments(
        "algorithm.adv_estimator=beat_the_mean actor.policy_loss.loss_mode=capped", folder=folder
    )
    trained = harness.execute([sys.executable, "train_ppo.py", *arguments], cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert {sample["advantages"][0] for sample in harness.Run(folder).rollouts(2)} <= {-1, 0, 1}
