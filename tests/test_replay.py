"""The trainer against a plain replay of its own rollouts, on one rank."""

import methods
import pytest
import tiny
from replay import assert_replays

pytestmark = pytest.mark.device


@pytest.mark.parametrize(
    "changes",
    [
        "",
        "actor.ppo_max_token_len_per_gpu=1",
        "actor.ppo_max_token_len_per_gpu=40 model.enable_gradient_checkpointing=false",
        "actor.use_dynamic_bsz=false actor.ppo_micro_batch_size_per_gpu=2 rollout.max_num_seqs=5",
        "actor.use_kl_loss=true actor.kl_loss_coef=0.5 actor.loss_agg_mode=seq-mean-token-mean",
        "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.3 "
        "actor.loss_agg_mode=token-sum",
        "actor.ppo_mini_batch_size=1 actor.loss_agg_mode=seq-mean-token-sum-norm",
        "actor.loss_agg_mode=seq-mean-token-sum-norm actor.loss_scale_factor=5",
        "actor.optim.betas=[0.5,0.8] actor.optim.weight_decay=0.5 actor.optim.clip_grad=0.1",
    ],
)
def test_grpo(toy, changes):
    assert_replays(toy.train(changes))


def test_grpo_far_enough_off_policy_for_both_clips(toy):
    run = toy.train(
        "actor.ppo_epochs=2 actor.ppo_mini_batch_size=2 actor.clip_ratio_low=0.05",
        "actor.clip_ratio_high=0.1 actor.clip_ratio_c=1.15 actor.loss_agg_mode=seq-mean-token-sum",
    )
    assert len(run.gradients()) == 2 * 2 * 2
    assert min(run.series("actor/pg_clipfrac") + run.series("actor/pg_clipfrac_lower")) > 0
    assert_replays(run)


@pytest.mark.parametrize("tokens", [1, 45, 4096])
def test_ppo(toy, tokens):
    budgets = f"actor.ppo_max_token_len_per_gpu={tokens} critic.ppo_max_token_len_per_gpu={tokens}"
    run = toy.train(toy.ppo, budgets)
    assert ["actor/pg_loss" in line for line in run.metrics] == [False, True, True]
    assert max(run.series("critic/vf_clipfrac")) > 0
    assert_replays(run)


def test_ppo_with_one_sample_a_prompt_and_a_critic_on_its_own_schedule(toy):
    assert_replays(
        toy.train(toy.ppo, "rollout.n=1 critic.ppo_epochs=2 critic.ppo_mini_batch_size=4")
    )


@pytest.mark.parametrize("name", [name for name in methods.JOBS if name != "estimator gae"])
def test_every_method(toy, name):
    changes = {
        "estimator reinforce_plus_plus": "algorithm.gamma=0.9",
        "loss clip_cov": "actor.policy_loss={clip_cov_ratio:1,clip_cov_lb:0.3}",
        "loss dppo_tv": "actor.clip_ratio=0.002",
        "loss dppo_kl": "actor.clip_ratio=0.00005",
    }
    run = toy.train(methods.JOBS[name], changes.get(name, ""))
    if name.startswith("loss") and name.split()[1] not in ("sapo", "gpg", "dro", "kl_cov", "sft"):
        assert 0 < run.series("actor/pg_clipfrac")[0] < 1
    assert_replays(run)


@pytest.mark.parametrize(
    "correction",
    [
        "rollout_is:token,rollout_is_threshold:1.01",
        "rollout_is:sequence,rollout_is_threshold:0.95_1.05,rollout_is_batch_normalize:true",
        "rollout_is:token,rollout_rs:token_k1,rollout_rs_threshold:1.02",
        "rollout_rs:seq_mean_k3,rollout_rs_threshold:0.0003",
        "bypass_mode:true",
        "bypass_mode:true,loss_type:reinforce,rollout_is:sequence",
    ],
)
def test_rollout_correction_of_a_bfloat16_engine(toy, correction):
    run = toy.train("rollout.dtype=bfloat16", f"algorithm.rollout_correction={{{correction}}}")
    if "rollout_rs" in correction:
        assert 0 < run.series("rollout_corr/rollout_rs_masked_fraction")[0] < 1
    assert_replays(run)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2", "granite", "mamba"])
def test_other_architectures(toy, tmp_path, family):
    path = tiny.save(tmp_path / family, tiny.model(family))
    assert_replays(toy.train(f"model.path={path} actor.entropy_coeff=0.01 actor.optim.lr=3e-4"))


def test_an_update_is_seen_after_a_pass_that_had_no_backward(toy, tmp_path):
    """A flat group takes a forward pass alone, after which FSDP would keep old weights."""
    rows = [tiny.row(text, answer) for text, answer in [("a", "2"), ("b", "flat")] * 2]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    changes = "actor.ppo_mini_batch_size=2 actor.ppo_epochs=2 data.shuffle=false"
    assert_replays(toy.train(f"data.train_files={data}", changes))
