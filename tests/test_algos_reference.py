"""algos.py against values that verl 0.9.1 computed: one test for each case in the file."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from methods import DEFAULTS, batch_of

import algos
import config
from picoverl.settings import schema

PATH = os.environ.get("PICOVERL_ALGOS_JSON", Path(__file__).parent / "reference" / "algos.json")
CASES = json.loads(Path(PATH).read_text())["cases"]


def settings_of(case):
    tree = schema.to_tree(DEFAULTS)
    known = schema.settings(DEFAULTS)
    for key, value in case["settings"].items():
        key = key.removeprefix("actor_rollout_ref.")
        if key.endswith("total_training_steps") or value == "bypass_mode":
            continue  # arguments and switches here, not settings of their own
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node[section]
        node[name] = schema.parse(value, known[key].kind)
    return schema.build(config.Config, tree)


def tensors_of(case):
    def convert(name, value):
        if name == "uid":
            return torch.tensor([sorted(set(value)).index(uid) for uid in value])
        if isinstance(value, dict):
            return {key: convert(key, each) for key, each in value.items()}
        if not isinstance(value, list):
            return value
        return torch.tensor(value, dtype=torch.bool if "mask" in name else torch.float64)

    return {name: convert(name, value) for name, value in case["inputs"].items()}


def slice_factor(x, mask, mode):
    """A case may be one slice of a larger mini-batch, whose counts it gives."""
    factor = x.get("dp_size", 1)
    if mode == "token-mean":
        return factor * int(mask.sum()) / x.get("batch_num_tokens", int(mask.sum()))
    rows = int(mask.any(-1).sum())
    return factor if mode == "token-sum" else factor * rows / x.get("global_batch_size", rows)


def weights_of(x, mask, cfg):
    weights = algos.loss_weights(mask, cfg.loss_agg_mode, cfg.loss_scale_factor or mask.shape[1])
    return weights * slice_factor(x, mask, cfg.loss_agg_mode)


def with_gradient(name, loss, leaf, **more):
    return {"loss": loss, name: torch.autograd.grad(loss, leaf)[0], **more}


def advantage(x, cfg):
    batch = batch_of(
        x["response_mask"],
        rewards=x["token_level_rewards"],
        group=x.get("uid"),
        values=x.get("values"),
        score_parts=x.get("reward_components"),
        baseline_scores=x.get("reward_baselines"),
        old_log_probs=x.get("old_log_probs"),
        sum_pi_squared=x.get("sum_pi_squared"),
        is_weights=x.get("rollout_is_weights"),
    )
    batch = algos.with_advantages(batch, cfg)
    return {"advantages": batch.advantages, "returns": batch.returns}


def policy_loss(x, cfg):
    mask, log_probs = x["response_mask"], x["log_prob"].requires_grad_()
    cfg = replace(cfg, data=replace(cfg.data, max_response_length=mask.shape[1]))
    batch = batch_of(
        mask,
        old_log_probs=x["old_log_prob"],
        rollout_log_probs=x["old_log_prob"],
        advantages=x["advantages"],
        is_weights=x.get("rollout_is_weights"),
        loss_weights=weights_of(x, mask, cfg.actor),
    )
    loss, metrics = algos.actor_loss(batch, {"log_probs": log_probs}, cfg, torch.Generator())
    correction = cfg.algorithm.rollout_correction
    if correction.bypass_mode and correction.rollout_rs:  # it has worked out weights of its own
        _, kept, _ = algos.rollout_correction(log_probs, x["old_log_prob"], mask, correction)
        loss = loss * slice_factor(x, kept, cfg.actor.loss_agg_mode)
    return with_gradient("grad_log_prob", loss, log_probs, metrics=metrics)


def agg_loss(x, cfg):
    losses = x["loss_mat"].requires_grad_()
    loss = algos.weighted_sum(losses, weights_of(x, x["loss_mask"], cfg.actor))
    return with_gradient("grad_loss_mat", loss, losses)


def value_loss(x, cfg):
    mask, values = x["response_mask"], x["vpreds"].requires_grad_()
    weights = weights_of(x, mask, cfg.critic)
    batch = batch_of(mask, values=x["values"], returns=x["returns"], loss_weights=weights)
    loss, metrics = algos.critic_loss(batch, {"values": values}, cfg.critic)
    return with_gradient("grad_vpreds", loss, values, metrics=metrics)


def kl_penalty(x, cfg):
    log_probs = x["log_prob"].requires_grad_()
    kl = algos.kl_estimate(log_probs, x["ref_log_prob"], cfg.actor.kl_loss_type)
    return with_gradient("grad_log_prob", kl.sum(), log_probs, kl=kl)


def kl_controller(x, cfg):
    coefs = [cfg.algorithm.kl_ctrl.kl_coef]
    for kl, samples in zip(x["current_kl"].tolist(), x["n_steps"].tolist(), strict=True):
        coefs.append(algos.next_kl_coef(coefs[-1], kl, samples, cfg.algorithm.kl_ctrl))
    return {"kl_coef": coefs[1:]}


def kl_in_reward(x, cfg):
    coef = cfg.algorithm.kl_ctrl.kl_coef
    penalty, kl, after = algos.kl_in_reward(
        x["old_log_probs"], x["ref_log_prob"], x["response_mask"], coef, cfg.algorithm
    )
    return {
        "token_level_rewards": x["token_level_scores"] - penalty,
        "kl_coef_after": after,
        "metrics": {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": coef},
    }


def rollout_correction(x, cfg):
    arguments = x["old_log_probs"], x["rollout_log_probs"], x["response_mask"]
    weights, kept, metrics = algos.rollout_correction(*arguments, cfg.algorithm.rollout_correction)
    metrics |= algos.mismatch_metrics(*arguments)
    return {"rollout_is_weights": weights, "response_mask": kept, "metrics": metrics}


def run(case):
    x, cfg = tensors_of(case), settings_of(case)
    if case["function"] != "lr_schedule":
        return globals()[case["function"]](x, cfg)
    total = case["settings"]["actor_rollout_ref.actor.optim.total_training_steps"]
    return {"lr": [algos.learning_rate(cfg.actor.optim, int(step), total) for step in x["steps"]]}


# Where verl is at fault, each of these turns its case into one for which verl's formula, or a
# plain one, gives the right values. docs/algorithms.md lists the differences.


def reward_on_masked_token(case, x):
    """Q4: it counts as if it were on the last unmasked token before it."""
    moved = torch.zeros_like(x["token_level_rewards"])
    for row, column in torch.ones_like(moved).nonzero().tolist():
        for target in x["response_mask"][row, : column + 1].nonzero()[-1:, 0].tolist():
            moved[row, target] += x["token_level_rewards"][row, column]
    return run(case | {"inputs": case["inputs"] | {"token_level_rewards": moved.tolist()}})


def one_rloo(case, x):
    """Q6: the alias is rloo, under which a lone sample keeps its score."""
    is_alone = x["uid"].bincount()[x["uid"]] == 1
    own = (x["token_level_rewards"].sum(-1) * is_alone)[:, None] * x["response_mask"]
    return {
        name: torch.tensor(each, dtype=torch.float64) + own
        for name, each in case["outputs"].items()
    }


def baseline_by_token_count(case, x):
    """Q7: as verl's tir_ form, which other cases pin."""
    return run(case | {"settings": {"algorithm.adv_estimator": "tir_optimal_token_baseline"}})


def gpg_by_unequal_groups(case, x):
    """Q8"""
    scores, uid = x["token_level_rewards"].sum(-1), x["uid"]
    peers = [
        set(scores[uid == each].tolist()) | ({0.0} if (uid == each).sum() == 1 else set())
        for each in uid
    ]
    factor = max(1, int((scores != 0).sum())) / max(1, sum(len(each) > 1 for each in peers))
    return {
        name: torch.tensor(each, dtype=torch.float64) * factor
        for name, each in case["outputs"].items()
    }


def rescaled(case, factor):
    names = ("loss", "grad_log_prob")
    return case["outputs"] | {
        k: torch.tensor(case["outputs"][k], dtype=torch.float64) * factor for k in names
    }


def geo_mean_with_global_counts(case, x):
    """Q1"""
    rows = len(x["response_mask"])
    total = x.get("global_batch_size", int(x["response_mask"].any(-1).sum()))
    return rescaled(case, x.get("dp_size", 1) * rows / total)


def sapo_with_its_setting(case, x):
    """Q9: verl's gradient, with each token's weight changed from one mode to the other."""
    mask = x["response_mask"]
    change = weights_of(x, mask, settings_of(case).actor) / weights_of(
        x, mask, replace(DEFAULTS.actor, loss_agg_mode="seq-mean-token-mean")
    )
    gradient = torch.tensor(case["outputs"]["grad_log_prob"], dtype=torch.float64)
    return {"grad_log_prob": gradient * change.nan_to_num(), "metrics": case["outputs"]["metrics"]}


def kl_without_empty_rows(case, x):
    """Q10"""
    rows, full_rows = len(x["response_mask"]), int(x["response_mask"].any(-1).sum())
    kl = case["outputs"]["metrics"]["actor/reward_kl_penalty"] * rows / full_rows
    control = settings_of(case).algorithm.kl_ctrl
    return case["outputs"] | {
        "kl_coef_after": algos.next_kl_coef(control.kl_coef, kl, full_rows, control),
        "metrics": {"actor/reward_kl_penalty": kl},
    }


def constant_from_one(case, x):
    """Q12: each step gets the rate that verl gives the next."""
    rates = case["outputs"]["lr"]
    return {"lr": [*rates[1:], rates[-1]]}


MENDED = {
    "Q1": geo_mean_with_global_counts,
    "Q4": reward_on_masked_token,
    "Q6": one_rloo,
    "Q7": baseline_by_token_count,
    "Q8": gpg_by_unequal_groups,
    "Q9": sapo_with_its_setting,
    "Q10": kl_without_empty_rows,
    "Q12": constant_from_one,
}


def assert_matches(actual, expected, rtol, atol):
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_matches(actual[name], value, rtol, atol)
        elif value is None:
            assert actual[name] is None
        else:
            pair = (
                torch.as_tensor(each, dtype=torch.float64).detach()
                for each in (actual[name], value)
            )
            torch.testing.assert_close(*pair, rtol=rtol, atol=atol, msg=lambda m: f"{name}: {m}")  # noqa: B023


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case):
    if case["outputs"].get("error") == "ZeroDivisionError":  # Q14
        assert all(value.isfinite() for value in run(case)["metrics"].values())
        return
    if "error" in case["outputs"]:
        with pytest.raises(ValueError):
            run(case)
        return
    fix = MENDED.get(case.get("quirk"))
    expected = fix(case, tensors_of(case)) if fix else case["outputs"]
    rtol = case.get("tol", 1e-7)
    assert_matches(run(case), expected, rtol, 0 if case["function"] == "lr_schedule" else rtol)
