"""Advantages and losses: pure functions of tensors, with no model and no collective in them.

To add an estimator or a loss, write one function and register it. Its parameter names say what
it needs: an estimator that takes `values` gets a critic. Then run `python algos.py`, which checks
every registered function. Shapes are named in data.py; docs/algorithms.md lists where these
functions depart from verl's.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from config import (
    ActorConfig,
    AlgorithmConfig,
    Config,
    CriticConfig,
    DistillationLossConfig,
    KLControlConfig,
    OptimConfig,
    Plan,
    RolloutCorrectionConfig,
    parse_bounds,
    rejection_rules,
)
from data import FILLED_BY_FORK, Batch
from picoverl.errors import ConfigError, did_you_mean

Tensors = dict[str, Tensor]


# Registries


@dataclass(frozen=True)
class Method:
    """A registered estimator or loss. A call passes it the inputs that its parameters name."""

    function: Callable[..., Any]
    needs: tuple[str, ...]  # its parameter names
    skippable: bool = False
    whole_batch: bool = False

    def __call__(self, inputs: dict[str, Any]) -> Any:
        return self.function(**{name: inputs[name] for name in self.needs})


ESTIMATORS: dict[str, Method] = {}
LOSSES: dict[str, Method] = {}

# A method may ask for any field of the batch. A loss may also ask for the model's current outputs.
MODEL_OUTPUTS = (
    "log_probs",
    "entropy",
    "sum_pi_squared",
    "log_probs_at_top",
    "unfiltered_log_probs",
)
ESTIMATOR_INPUTS = (*(field.name for field in fields(Batch)), "cfg")
LOSS_INPUTS = (*MODEL_OUTPUTS, *ESTIMATOR_INPUTS, "generator")


def _register(
    registry: dict[str, Method], inputs: tuple[str, ...], names: tuple[str, ...], **traits: bool
) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        needs = tuple(inspect.signature(function).parameters)
        unknown = set(needs) - set(inputs)
        if unknown:
            raise TypeError(f"{function.__name__} asks for {unknown}; it can have any of {inputs}.")
        for name in names:
            registry[name] = Method(function, needs, **traits)
        return function

    return register


def estimator(*names: str) -> Callable[[Any], Any]:
    """Register a function that returns advantages, [B] or [B, T], or (advantages, returns)."""
    return _register(ESTIMATORS, ESTIMATOR_INPUTS, names)


def policy_loss(
    *names: str, skippable: bool = False, whole_batch: bool = False
) -> Callable[[Any], Any]:
    """Register a function that returns per-token losses [B, T], or (losses, [B, T] metrics).

    skippable: it has no gradient where the advantage is 0, so such samples need no backward pass.
    whole_batch: a sample's loss depends on other samples. It then sees the whole mini-batch at
    once, for the price of one more forward pass.
    """
    return _register(LOSSES, LOSS_INPUTS, names, skippable=skippable, whole_batch=whole_batch)


# Building blocks


def masked(x: Tensor, mask: Tensor) -> Tensor:
    """Set x to 0 outside the mask. Unlike a product with the mask, this also clears NaN."""
    return torch.where(mask, x, 0.0)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return masked(x, mask).sum() / mask.count_nonzero().clamp(min=1)


def row_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over each response's tokens, as [B, 1]."""
    return masked(x, mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


def masked_whiten(x: Tensor, mask: Tensor) -> Tensor:
    """Normalise x to mean 0 and sample variance 1 over the tokens of the whole batch."""
    # Subtracting one of the values first makes equal values exactly 0. Otherwise the mean's
    # rounding error would be divided by a standard deviation of nearly 0.
    first_token = mask.flatten().int().argmax()
    x = x - x.flatten()[first_token]
    x = masked(x - masked_mean(x, mask), mask)
    variance = x.square().sum() / (mask.sum() - 1).clamp(min=1)
    return x / torch.sqrt(variance + 1e-8)


def per_group(x: Tensor, group: Tensor, reduce: str) -> Tensor:
    """Reduce each group's rows by "sum", "amax" or "amin", and copy the result to those rows."""
    index = group.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
    totals = x.new_zeros(int(group.max()) + 1, *x.shape[1:])
    return totals.scatter_reduce(0, index, x, reduce, include_self=False)[group]


def group_size(group: Tensor) -> Tensor:
    return group.bincount()[group]


def centred(scores: Tensor, group: Tensor, weights: Tensor | None = None) -> Tensor:
    """Subtract each group's mean. Equal scores give exactly 0; a group of one keeps its score."""
    if weights is None:
        weights = torch.ones_like(scores)
    shifted = scores - per_group(scores, group, "amax")  # as in `masked_whiten`
    total_weight = per_group(weights, group, "sum").clamp(min=1)
    average = per_group(weights * shifted, group, "sum") / total_weight
    return torch.where(group_size(group) > 1, shifted - average, scores)


def in_unequal_group(scores: Tensor, group: Tensor) -> Tensor:
    """Return, for each sample, whether the scores in its group differ. NaN is no score."""
    highest = per_group(scores.nan_to_num(-math.inf), group, "amax")
    lowest = per_group(scores.nan_to_num(math.inf), group, "amin")
    return highest > lowest


def group_std(scores: Tensor, group: Tensor) -> Tensor:
    size = group_size(group)
    variance = per_group(centred(scores, group).square(), group, "sum") / (size - 1).clamp(min=1)
    return torch.where(size > 1, variance.sqrt(), 1.0)


def lambda_returns(
    rewards: Tensor, mask: Tensor, gamma: float, lam: float = 1.0, values: Tensor | None = None
) -> Tensor:
    """Return G_t = r_t + gamma * (lam * G_next + (1 - lam) * V_next), with 0 after the end.

    A masked token takes no time, and its reward goes to the last unmasked token before it.
    """
    if values is None:
        values = torch.zeros_like(rewards)
    returns = torch.zeros_like(rewards)
    future = torch.zeros_like(rewards[:, 0])
    for t in reversed(range(rewards.shape[1])):
        current = rewards[:, t] + future
        returns[:, t] = current
        discounted = gamma * (lam * current + (1 - lam) * values[:, t])
        future = torch.where(mask[:, t], discounted, current)
    return masked(returns, mask)


def turn_sums(x: Tensor, turns: Tensor) -> Tensor:
    """Sum x over each turn, as [B, turns]. An observation counts for the turn that it answers."""
    latest_turn = turns.cummax(-1).values.clamp(min=0)
    sums = x.new_zeros(len(x), int(latest_turn.max()) + 1)
    return sums.scatter_add(-1, latest_turn, x)


# Advantage estimators. A response's score s is the sum of its token rewards.


@estimator("gae")
def gae(
    rewards: Tensor, mask: Tensor, values: Tensor, cfg: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """A = whiten(lambda-return - V). GAE: https://arxiv.org/abs/1506.02438"""
    returns = lambda_returns(rewards, mask, cfg.gamma, cfg.lam, values)
    return masked_whiten(returns - values, mask), returns


@estimator("grpo", "grpo_vectorized")
def grpo(rewards: Tensor, group: Tensor, cfg: AlgorithmConfig) -> Tensor:
    """A = (s - group mean) / group std.

    GRPO: https://arxiv.org/abs/2402.03300
    Without the std, Dr. GRPO: https://arxiv.org/abs/2503.20783
    """
    scores = rewards.sum(-1)
    advantages = centred(scores, group)
    if cfg.norm_adv_by_std_in_grpo:
        advantages = advantages / (group_std(scores, group) + 1e-6)
    return advantages


@estimator("grpo_batch_std")
def grpo_batch_std(rewards: Tensor, group: Tensor) -> Tensor:
    """A = (s - group mean) / the std of those differences over the batch's samples.

    ScaleRL: https://arxiv.org/abs/2510.13786
    """
    advantages = centred(rewards.sum(-1), group)
    whole_batch = torch.zeros_like(group)
    return advantages / (group_std(advantages, whole_batch) + 1e-6)


@estimator("gdpo")
def gdpo(score_parts: Tensors, mask: Tensor, group: Tensor, cfg: AlgorithmConfig) -> Tensor:
    """A = whiten(sum over k of w_k * GRPO(s_k)), so that no reward dominates by its scale.

    GDPO: https://arxiv.org/abs/2601.05242
    """
    weights = cfg.gdpo_reward_weights or [1.0] * len(cfg.gdpo_reward_keys)
    parts = []
    for key, weight in zip(cfg.gdpo_reward_keys, weights, strict=True):
        parts.append(weight * grpo(score_parts[key][:, None], group, cfg))
    advantages = torch.stack(parts).sum(0)
    return masked_whiten(advantages[:, None].expand_as(mask), mask)


@estimator("grpo_passk")
def grpo_passk(rewards: Tensor, group: Tensor, cfg: AlgorithmConfig) -> Tensor:
    """The group's best sample gets its lead over the second best, and the others 0.

    Pass@k as the objective: https://arxiv.org/abs/2503.19595
    """
    if (group_size(group) < 2).any():
        raise ValueError("grpo_passk needs at least two samples in each group.")
    scores = rewards.sum(-1)
    best = per_group(scores, group, "amax")
    is_best = scores == best
    second = per_group(scores.masked_fill(is_best, -torch.inf), group, "amax")
    is_sole_best = is_best & (per_group(is_best.long(), group, "sum") == 1)
    advantages = masked(best - second, is_sole_best)
    if cfg.norm_adv_by_std_in_grpo:
        advantages = advantages / (group_std(scores, group) + 1e-6)
    return advantages


@estimator("rloo", "rloo_vectorized")
def rloo(rewards: Tensor, group: Tensor) -> Tensor:
    """A = s - the mean of the group's other samples. RLOO: https://arxiv.org/abs/2402.14740"""
    size = group_size(group)
    return centred(rewards.sum(-1), group) * size / (size - 1).clamp(min=1)


@estimator("opo")
def opo(rewards: Tensor, mask: Tensor, group: Tensor) -> Tensor:
    """A = s - the group's length-weighted mean. OPO: https://arxiv.org/abs/2505.23585"""
    return centred(rewards.sum(-1), group, weights=mask.sum(-1).to(rewards.dtype))


@estimator("gpg")
def gpg(rewards: Tensor, group: Tensor) -> Tensor:
    """A = (s - group mean) / the share of samples whose group has unequal scores.

    Group Policy Gradient: https://arxiv.org/abs/2504.02546
    """
    advantages = centred(rewards.sum(-1), group)
    is_useful = per_group(advantages.abs(), group, "amax") > 0
    return advantages * len(advantages) / is_useful.sum().clamp(min=1)


@estimator("remax")
def remax(rewards: Tensor, mask: Tensor, baseline_scores: Tensor) -> tuple[Tensor, Tensor]:
    """A = return - the score of the prompt's greedy response.

    ReMax: https://arxiv.org/abs/2310.10505
    """
    returns = lambda_returns(rewards, mask, gamma=1.0)
    return returns - baseline_scores[:, None], returns


@estimator("reinforce_plus_plus")
def reinforce_plus_plus(
    rewards: Tensor, mask: Tensor, cfg: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """A = whiten(discounted return). REINFORCE++: https://arxiv.org/abs/2501.03262"""
    returns = lambda_returns(rewards, mask, cfg.gamma)
    return masked_whiten(returns, mask), returns


@estimator("reinforce_plus_plus_baseline")
def reinforce_plus_plus_baseline(rewards: Tensor, mask: Tensor, group: Tensor) -> Tensor:
    """A = whiten(s - group mean). REINFORCE++: https://arxiv.org/abs/2501.03262"""
    return masked_whiten(centred(rewards.sum(-1), group)[:, None].expand_as(mask), mask)


@estimator("rebn")
def rebn(
    rewards: Tensor, mask: Tensor, turns: Tensor, turn_rewards: Tensor, cfg: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """A = whiten(G_k) over the batch's turns, where turn k's return is G_k = r_k + gamma * G_next.

    REINFORCE with Return Batch Normalization: https://arxiv.org/abs/2510.01051
    """
    # The score is on the last token, and holds the turn rewards. Move those to their own turns.
    per_turn = turn_sums(rewards + turn_rewards, turns)
    last_turn = turns.amax(-1, keepdim=True).clamp(min=0)
    per_turn = per_turn.scatter_add(-1, last_turn, -turn_rewards.sum(-1, keepdim=True))

    # A turn whose tokens are all masked still takes time, but is not in the mean or the deviation.
    returns = lambda_returns(per_turn, torch.ones_like(per_turn, dtype=torch.bool), cfg.gamma)
    advantages = masked_whiten(returns, turn_sums(mask.long(), turns) > 0)
    turn_of_token = turns.clamp(min=0)
    return advantages.gather(-1, turn_of_token), returns.gather(-1, turn_of_token)


@estimator("optimal_token_baseline", "tir_optimal_token_baseline")
def optimal_token_baseline(
    rewards: Tensor,
    mask: Tensor,
    group: Tensor,
    old_log_probs: Tensor,
    sum_pi_squared: Tensor,
    is_weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """A_t = G_t - the group's mean G_t, weighted by each sample's squared gradient norm so far.

    A token's share of that norm is 1 - 2 pi(token) + sum of pi^2.
    The Optimal Token Baseline: https://arxiv.org/abs/2602.07078
    """
    returns = lambda_returns(rewards, mask, gamma=1.0)
    norms = (1 - 2 * masked(old_log_probs, mask).exp() + sum_pi_squared).clamp(min=0)
    weights = masked(masked(norms * is_weights**2, mask).cumsum(-1), mask)
    # The baseline compares each sample's t-th unmasked token, so move those tokens to the left.
    order = (~mask).int().argsort(dim=-1, stable=True)
    left_returns = returns.gather(-1, order)
    left_weights = weights.gather(-1, order)
    left_mask = mask.gather(-1, order)
    weighted = per_group(left_returns * left_weights, group, "sum")
    baseline = weighted / (per_group(left_weights, group, "sum") + 1e-8)
    has_peers = per_group(left_mask.long(), group, "sum") > 1
    baseline = masked(baseline, has_peers)
    return returns - baseline.scatter(-1, order, baseline), returns


# Policy losses. r is the ratio of the new probability to the old, and sg stops the gradient.


def log_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return log r, clamped. A clamp after the exponential would leave an infinite gradient."""
    return (log_probs - old_log_probs).clamp(-20, 20)


def clip_range(cfg: ActorConfig) -> tuple[float, float]:
    return cfg.clip_ratio_low or cfg.clip_ratio, cfg.clip_ratio_high or cfg.clip_ratio


def clipped_surrogate(ratio: Tensor, advantages: Tensor, cfg: ActorConfig) -> tuple[Tensor, Tensor]:
    """Return PPO's max(-A r, -A clip(r)), and a mask of the tokens that are clipped."""
    low, high = clip_range(cfg)
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


@policy_loss("vanilla", skippable=True)
def vanilla(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """Return PPO's clipped surrogate, capped at -A c where A < 0.

    PPO: https://arxiv.org/abs/1707.06347
    Dual-clip PPO: https://arxiv.org/abs/1912.09729
    """
    ratio = log_ratio(log_probs, old_log_probs).exp()
    loss, is_clipped = clipped_surrogate(ratio, advantages, cfg)
    ceiling = -advantages * cfg.clip_ratio_c
    is_capped = (advantages < 0) & (loss > ceiling)
    metrics = {"pg_clipfrac": is_clipped, "pg_clipfrac_lower": is_capped}
    return torch.where(is_capped, ceiling, loss), metrics


@policy_loss("gspo", skippable=True)
def gspo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """Clip the geometric mean of a response's ratios. GSPO: https://arxiv.org/abs/2507.18071"""
    sequence_log_ratio = row_mean(log_probs - old_log_probs, mask).detach()
    # This has the value of the sequence's ratio, and the gradient of the token's.
    ratio = (log_probs - log_probs.detach() + sequence_log_ratio).clamp(max=10).exp()
    loss, is_clipped = clipped_surrogate(ratio, advantages, cfg)
    return loss, {"pg_clipfrac": is_clipped}


@policy_loss("cispo", skippable=True)
def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """L = -sg(clip(r)) A log pi, so a clipped token keeps a gradient.

    CISPO: https://arxiv.org/abs/2506.13585
    """
    low, high = clip_range(cfg)
    ratio = log_ratio(log_probs, old_log_probs).detach().exp()
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * advantages * log_probs, {"pg_clipfrac": weight != ratio}


@policy_loss("sapo", skippable=True)
def sapo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cfg: ActorConfig) -> Tensor:
    """L = -A (4 / tau) sigmoid(tau (r - 1)), which is a smooth clip.

    SAPO: https://arxiv.org/abs/2511.20347
    """
    ratio = log_ratio(log_probs, old_log_probs).exp()
    tau = torch.full_like(ratio, cfg.tau_neg).masked_fill(advantages > 0, cfg.tau_pos)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))


@policy_loss("gpg", skippable=True)
def reinforce(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """L = -A log pi. REINFORCE, as in Group Policy Gradient: https://arxiv.org/abs/2504.02546"""
    return -advantages * log_probs


@policy_loss("sft")
def sft(log_probs: Tensor) -> Tensor:
    """L = -log pi, on demonstrations. InstructGPT's first stage: https://arxiv.org/abs/2203.02155"""
    return -log_probs


@policy_loss("geo_mean", skippable=True)
def geo_mean(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    is_weights: Tensor,
    cfg: ActorConfig,
) -> tuple[Tensor, Tensors]:
    """L = -A * the geometric mean of the clipped ratios. GMPO: https://arxiv.org/abs/2507.20673

    The clip is on log r. The importance weights enter by their geometric mean too.
    """
    low, high = clip_range(cfg)
    change = log_ratio(log_probs, old_log_probs)
    clipped = torch.where(advantages > 0, change.clamp(max=high), change.clamp(min=-low))
    log_weights = masked(clipped, advantages != 0) + torch.log(is_weights + 1e-10)
    loss = -row_mean(advantages, mask) * row_mean(log_weights, mask).exp()
    is_outside = (change < -low) | (change > high)
    return loss.expand_as(mask), {
        "pg_clipfrac": is_outside & (advantages > 0),
        "pg_clipfrac_lower": is_outside & (advantages < 0),
    }


def _dppo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, moved: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """L = -A sg(min(r, c)) log pi, or 0 for a token that has left the trust region.

    `moved` is a divergence, with the sign of the probability's change. Only a move in the
    direction of the advantage can leave the region.
    """
    low, high = clip_range(cfg)
    is_trusted = torch.where(advantages > 0, moved <= high, moved >= -low)
    ratio = log_ratio(log_probs, old_log_probs).detach().exp()
    loss = masked(-advantages * ratio.clamp(max=cfg.clip_ratio_c) * log_probs, is_trusted)
    is_capped = is_trusted & (ratio > cfg.clip_ratio_c)
    return loss, {"pg_clipfrac": ~is_trusted, "pg_clipfrac_lower": is_capped}


@policy_loss("dppo_tv", skippable=True)
def dppo_tv(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """Bound the change in each token's probability. DPPO: https://arxiv.org/abs/2602.04879"""
    moved = log_probs.detach().exp() - old_log_probs.exp()
    return _dppo(log_probs, old_log_probs, advantages, moved, cfg)


@policy_loss("dppo_kl", skippable=True)
def dppo_kl(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """Bound the binary KL, of "this token or another". DPPO: https://arxiv.org/abs/2602.04879"""
    new, old = log_probs.detach().exp(), old_log_probs.exp()
    others = (1 - old) * torch.log((1 - old + 1e-8) / (1 - new + 1e-8))
    kl = old * (old_log_probs - log_probs.detach()) + others
    return _dppo(log_probs, old_log_probs, advantages, kl * torch.sign(new - old), cfg)


@policy_loss("dro")
def dro(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, cfg: ActorConfig) -> Tensor:
    """L = -A log pi + (beta / 2) (log r)^2.

    Direct Reward Optimization: https://arxiv.org/abs/2405.19107
    """
    beta = cfg.policy_loss.dro_beta
    assert beta is not None, "`problems` requires it for this loss"
    return -advantages * log_probs + beta / 2 * (log_probs - old_log_probs) ** 2


def covariance(log_probs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """Return each token's term of Cov(A, log pi), which is what drives the entropy down."""
    centred_advantages = advantages - masked_mean(advantages, mask)
    centred_log_probs = log_probs - masked_mean(log_probs, mask)
    return (centred_advantages * centred_log_probs).detach()


def top_tokens(priority: Tensor, among: Tensor, count: float) -> Tensor:
    """Return a mask of the `count` tokens in `among` with the highest priority (at least one)."""
    winners = priority.argsort(descending=True, stable=True)[: max(1, int(count))]
    is_winner = torch.zeros_like(priority, dtype=torch.bool).index_fill_(0, winners, True)
    return torch.zeros_like(among).masked_scatter_(among, is_winner)


@policy_loss("clip_cov", whole_batch=True)
def clip_cov(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    generator: torch.Generator,
    cfg: ActorConfig,
) -> tuple[Tensor, Tensors]:
    """Return PPO's loss, with a few random tokens of high covariance dropped.

    Clip-Cov: https://arxiv.org/abs/2505.22617
    """
    options = cfg.policy_loss
    ratio = log_ratio(log_probs, old_log_probs).exp()
    loss, is_clipped = clipped_surrogate(ratio, advantages, cfg)
    cov = covariance(log_probs, advantages, mask)
    candidates = mask & ~is_clipped & (options.clip_cov_lb < cov) & (cov < options.clip_cov_ub)
    random_keys = torch.rand(int(candidates.sum()), generator=generator)
    is_dropped = top_tokens(random_keys, candidates, options.clip_cov_ratio * int(mask.sum()))
    return masked(loss, ~is_dropped), {"pg_clipfrac": is_dropped}


@policy_loss("kl_cov", whole_batch=True)
def kl_cov(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, cfg: ActorConfig
) -> tuple[Tensor, Tensors]:
    """L = -A r, plus beta |log r| on the few tokens of highest covariance.

    KL-Cov: https://arxiv.org/abs/2505.22617
    """
    options = cfg.policy_loss
    change = log_ratio(log_probs, old_log_probs)
    cov = covariance(log_probs, advantages, mask)
    is_penalised = top_tokens(cov[mask], mask, options.kl_cov_ratio * int(mask.sum()))
    loss = -advantages * change.exp() + masked(options.ppo_kl_coef * change.abs(), is_penalised)
    return loss, {"ppo_kl": change.abs()}


# The KL to the reference


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, kind: str) -> Tensor:
    """Estimate, from each token, KL(policy, reference). http://joschu.net/blog/kl-approx.html

    As a loss only k2 has that KL's gradient: k1's is 0 on average, and k3's is that of
    KL(reference, policy). A trailing + keeps an estimator's value and gives it k2's gradient.
    """
    k1 = log_probs - ref_log_probs
    k2 = k1**2 / 2
    if kind.endswith("+"):
        return kl_estimate(log_probs, ref_log_probs, kind[:-1]).detach() + (k2 - k2.detach())
    reverse = log_ratio(ref_log_probs, log_probs)
    k3 = (reverse.expm1() - reverse).clamp(-10, 10)
    kinds = {"kl": k1, "k1": k1, "abs": k1.abs(), "mse": k2, "k2": k2, "low_var_kl": k3, "k3": k3}
    return kinds[kind]


def next_kl_coef(kl_coef: float, kl: float, samples: int, cfg: KLControlConfig) -> float:
    """Adapt the coefficient as Ziegler et al. do: https://arxiv.org/abs/1909.08593"""
    if cfg.type == "fixed":
        return kl_coef
    error = min(max(kl / cfg.target_kl - 1, -0.2), 0.2)
    return kl_coef * (1 + error * samples / cfg.horizon)


def unfiltered_log_probs(outputs: Tensors) -> Tensor:
    """Return the policy without top-k and top-p, which is what another model is compared with."""
    return outputs.get("unfiltered_log_probs", outputs["log_probs"])


def kl_in_reward(
    log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor, kl_coef: float, cfg: AlgorithmConfig
) -> tuple[Tensor, float, float]:
    """Return each token's penalty, the mean KL of a response, and the next coefficient.

    InstructGPT: https://arxiv.org/abs/2203.02155
    """
    kl = masked(kl_estimate(log_probs, ref_log_probs, cfg.kl_penalty), mask)
    has_tokens = mask.any(-1)
    mean_kl = float(masked_mean(row_mean(kl, mask)[:, 0], has_tokens))
    next_coef = next_kl_coef(kl_coef, mean_kl, int(has_tokens.sum()), cfg.kl_ctrl)
    return kl_coef * kl, mean_kl, next_coef


# Distillation: the KL to a teacher, on the policy's own samples


def with_other_tokens(log_probs: Tensor) -> Tensor:
    """Append the log-probability of "any other token" to those of the top K."""
    rest = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([log_probs, rest.log()], -1)


def teacher_kl(
    batch: Batch, outputs: Tensors, cfg: DistillationLossConfig
) -> tuple[Tensor, Tensors]:
    """Return each token's divergence, and per-token metrics. GKD: https://arxiv.org/abs/2306.13649

    forward_kl_topk is the sum of p log(p / pi) over the teacher's K likeliest tokens. A partial
    sum can be negative, and is then 0. reverse_kl_topk is the sum of pi log(pi / p) over those
    tokens and "any other".
    """
    log_probs = masked(unfiltered_log_probs(outputs), batch.mask)
    metrics = {"kl": log_probs - batch.teacher_log_probs}
    if cfg.loss_mode.endswith("topk"):
        student, teacher = outputs["log_probs_at_top"], batch.teacher_top_log_probs
        metrics["student_mass"] = student.exp().sum(-1)
        metrics["teacher_mass"] = teacher.exp().sum(-1)
        if cfg.log_prob_min_clamp is not None:
            student = student.clamp(min=cfg.log_prob_min_clamp)
            teacher = teacher.clamp(min=cfg.log_prob_min_clamp)
        if cfg.loss_mode == "forward_kl_topk":
            kl = (teacher.exp() * (teacher - student)).sum(-1).clamp(min=0)
        else:
            student, teacher = with_other_tokens(student), with_other_tokens(teacher)
            kl = (student.exp() * (student - teacher)).sum(-1)
    else:
        kl = kl_estimate(log_probs, masked(batch.teacher_log_probs, batch.mask), cfg.loss_mode)
    limit = cfg.loss_max_clamp or math.inf
    return kl.clamp(-limit, limit), metrics | {"abs_loss": kl.abs()}


def teacher_gradient(kl: Tensor, inputs: dict[str, Any], cfg: DistillationLossConfig) -> Tensor:
    """Return a policy loss that uses minus the KL as each token's advantage."""
    clips: dict[str, Any] = {k: x for k, x in vars(cfg).items() if k.startswith("clip_ratio")}
    changes = {
        "advantages": masked(-kl.detach(), inputs["mask"]),
        "cfg": replace(inputs["cfg"], **clips),
    }
    losses, _ = token_losses(LOSSES[cfg.policy_loss_mode], inputs | changes)
    return losses


# Rollout correction, for samples that the engine drew from a slightly different policy


def mismatch_metrics(log_probs: Tensor, rollout_log_probs: Tensor, mask: Tensor) -> Tensors:
    """Measure how far the trainer's policy is from the engine's."""
    gap = masked(log_probs - rollout_log_probs, mask)
    return {
        "rollout_corr/logprob_diff_max": gap.abs().max(),
        "rollout_corr/logprob_diff_mean": masked_mean(gap.abs(), mask),
        "rollout_corr/kl": masked_mean(-gap, mask),
        "rollout_corr/k3_kl": masked_mean(gap.expm1() - gap, mask),
    }


def importance_weights(
    gap: Tensor, mask: Tensor, cfg: RolloutCorrectionConfig
) -> tuple[Tensor, Tensors]:
    """Return truncated importance weights, and metrics. `gap` is log(trainer / engine).

    With a lower bound too, weights outside the bounds are 0. IcePop: https://arxiv.org/abs/2510.18855
    """
    by_sequence = cfg.rollout_is == "sequence"
    if by_sequence:
        gap = gap.sum(-1, keepdim=True)
    weights = gap.clamp(-20, 20).exp()
    low, high = parse_bounds(cfg.rollout_is_threshold, "rollout_is_threshold")
    if low is None:
        weights = masked(weights.clamp(max=high), mask)
    else:
        weights = masked(weights, mask & (low <= weights) & (weights <= high))
    average = masked_mean(weights, mask)
    effective_share = (average**2 / masked_mean(weights**2, mask)).nan_to_num()
    metrics = {
        "rollout_corr/rollout_is_mean": average,
        "rollout_corr/rollout_is_eff_sample_size": effective_share,
    }
    if cfg.rollout_is_batch_normalize:
        if by_sequence:
            average = masked_mean(row_mean(weights, mask)[:, 0], mask.any(-1))
        weights = weights / torch.where(average > 1e-8, average, 1.0)
    return weights, metrics


def rejection_mask(gap: Tensor, mask: Tensor, cfg: RolloutCorrectionConfig) -> Tensor:
    """Return a mask of the tokens that every rule keeps.

    Trust Region Masking: https://arxiv.org/abs/2512.23075
    """
    gap = gap.clamp(-20, 20)
    divergences = {"k1": -gap, "k2": gap**2 / 2, "k3": gap.expm1() - gap}
    kept = mask
    for scope, name, low, high in rejection_rules(cfg):
        tokens = divergences[name]
        measure = {
            "token": tokens,
            "seq_sum": tokens.sum(-1, keepdim=True),
            "seq_mean": row_mean(tokens, mask),
            "seq_max": tokens.amax(-1, keepdim=True),
        }[scope]
        kept = kept & (low <= measure) & (measure <= high)
    return kept


def rollout_correction(
    log_probs: Tensor, rollout_log_probs: Tensor, mask: Tensor, cfg: RolloutCorrectionConfig
) -> tuple[Tensor | None, Tensor, Tensors]:
    """Return the importance weights (None if they are off), the mask of kept tokens, metrics."""
    gap = masked(log_probs.detach() - rollout_log_probs, mask)
    weights = None
    metrics: Tensors = {}
    if cfg.rollout_is:
        weights, metrics = importance_weights(gap, mask, cfg)
    kept = rejection_mask(gap, mask, cfg)
    if cfg.rollout_rs:
        is_rejected = (~kept).to(gap.dtype)
        metrics["rollout_corr/rollout_rs_masked_fraction"] = masked_mean(is_rejected, mask)
    return weights, kept, metrics


# From a batch to its advantages


def without_unscored(batch: Batch) -> Batch:
    """Mask every token of the samples that could not be scored, or whose baseline could not."""
    if batch.scored is None:
        return batch
    scored = batch.scored
    if batch.baseline_scores is not None:
        scored = scored & ~batch.baseline_scores.isnan()
    if scored.all():
        return batch
    return replace(batch, scored=scored, mask=batch.mask & scored[:, None])


def with_rewards(
    batch: Batch, kl_coef: float, cfg: AlgorithmConfig
) -> tuple[Batch, float, dict[str, float]]:
    """Put each score on its response's last token, with any token rewards and KL penalty.

    Return the batch, the next KL coefficient, and metrics. Unscored samples leave its mask.
    """
    batch = without_unscored(batch)
    has_failed = batch.has_failed()
    if batch.turn_rewards is not None and has_failed.any():
        # A score that stands in for a failure holds no turn rewards.
        batch = replace(batch, turn_rewards=masked(batch.turn_rewards, ~has_failed[:, None]))
    rewards = torch.zeros_like(batch.rollout_log_probs)
    rewards[torch.arange(len(batch)), batch.lengths - 1] = batch.scores.float()
    if batch.token_rewards is not None:
        rewards += masked(batch.token_rewards, batch.is_token())
    if not cfg.use_kl_in_reward:
        return replace(batch, rewards=rewards), kl_coef, {}
    old = batch.rollout_log_probs if cfg.rollout_correction.bypass_mode else batch.old_log_probs
    if batch.old_unfiltered_log_probs is not None:
        old = batch.old_unfiltered_log_probs
    penalty, kl, next_coef = kl_in_reward(old, batch.ref_log_probs, batch.mask, kl_coef, cfg)
    metrics = {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": kl_coef}
    return replace(batch, rewards=rewards - penalty), next_coef, metrics


def with_rollout_correction(batch: Batch, cfg: RolloutCorrectionConfig) -> tuple[Batch, Tensors]:
    """Add importance weights and mask rejected tokens. In bypass mode, `_loss_inputs` does it.

    Rejected tokens leave the batch's mask, so the estimator and the critic skip them too.
    """
    if cfg.bypass_mode or not (cfg.rollout_is or cfg.rollout_rs):
        return batch, {}
    old, engine = batch.old_log_probs, batch.rollout_log_probs
    weights, kept, metrics = rollout_correction(old, engine, batch.mask, cfg)
    return replace(batch, is_weights=weights, mask=kept), metrics


def chosen_estimator(config: Config) -> Method:
    """Return the run's estimator. With no task rewards, its advantages are 0."""
    zeros = Method(lambda rewards: torch.zeros_like(rewards), ("rewards",))
    if not config.uses_task_rewards:
        return zeros
    return ESTIMATORS.get(config.algorithm.adv_estimator, zeros)  # `problems` reports a typo


def with_advantages(batch: Batch, config: Config) -> Batch:
    """Return the batch with the chosen estimator's advantages and returns."""
    method = chosen_estimator(config)
    if {"turns", "turn_rewards"} & loss_needs(config).union(method.needs):
        batch = batch.with_turns()
    if batch.scored is not None and not batch.scored.all():
        return _with_advantages_of_scored(batch, config, compares="group" in method.needs)
    inputs = vars(batch) | {"cfg": config.algorithm}
    if batch.is_weights is None:
        inputs["is_weights"] = torch.ones_like(batch.rewards)
    advantages, returns = estimate(method, inputs)
    dtype = batch.rewards.dtype
    return replace(batch, advantages=advantages.to(dtype), returns=returns.to(dtype))


def _with_advantages_of_scored(batch: Batch, config: Config, compares: bool) -> Batch:
    """Show the estimator only the scored samples, so that none has to know of failures.

    The others get 0. If the estimator `compares` samples, a group's only scored one also gets 0.
    """
    assert batch.scored is not None
    rows = batch.scored
    if compares:
        is_last_left = per_group(rows.long(), batch.group, "sum") == 1
        rows = rows & ~(is_last_left & (group_size(batch.group) > 1))
    advantages = torch.zeros_like(batch.rewards)
    returns = torch.zeros_like(batch.rewards)
    if rows.any():
        scored = batch.select(rows.nonzero()[:, 0].tolist())
        _, group = scored.group.unique(return_inverse=True)  # numbered from 0 again
        scored = with_advantages(replace(scored, group=group), config)
        advantages[rows] = scored.advantages
        returns[rows] = scored.returns
    return replace(batch, advantages=advantages, returns=returns)


def estimate(method: Method, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Call an estimator. Return advantages and returns as [B, T], with 0 at masked tokens."""
    result = method(inputs)
    advantages, returns = result if isinstance(result, tuple) else (result, result)
    mask = inputs["mask"]
    return masked(advantages.view(len(mask), -1), mask), masked(returns.view(len(mask), -1), mask)


# From a model's outputs to its loss


def loss_weights(
    mask: Tensor,
    mode: str,
    scale_factor: float | None,
    dtype: torch.dtype = torch.float64,
    group: Tensor | None = None,
) -> Tensor:
    """Return each token's weight in its mini-batch's loss.

    They are worked out once, for the whole mini-batch. The loss is then a plain weighted sum,
    which is the same however it is split over micro-batches and ranks.
    """
    tokens = mask.sum(-1, keepdim=True, dtype=torch.int32).double()
    samples = tokens.count_nonzero().clamp(min=1).double()
    divisors = {
        "token-mean": tokens.sum().clamp(min=1),
        "token-sum": torch.ones_like(samples),
        "seq-mean-token-sum": samples,
        "seq-mean-token-mean": samples * tokens.clamp(min=1),
        "seq-mean-token-sum-norm": samples * (scale_factor or math.nan),
    }
    if mode == "prompt-mean-token-mean":  # ScaleRL: https://arxiv.org/abs/2510.13786
        assert group is not None, "this mode needs each sample's group"
        prompts = max(1, len(group[mask.any(-1)].unique()))
        divisors[mode] = prompts * per_group(tokens, group, "sum").clamp(min=1)
    return masked((1 / divisors[mode]).to(dtype), mask)


def weighted_sum(per_token: Tensor, weights: Tensor) -> Tensor:
    return (masked(per_token, weights > 0) * weights).sum()


def token_losses(method: Method, inputs: dict[str, Any]) -> tuple[Tensor, Tensors]:
    """Call a loss, and apply the importance weights unless it has asked for them itself."""
    result = method(inputs)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    if "is_weights" not in method.needs:
        losses = losses * inputs["is_weights"]
    return losses, metrics


def chosen_loss(config: Config) -> Method:
    """Return the policy loss, with `skippable` and `whole_batch` set for all of the run's terms."""
    actor, correction = config.actor, config.algorithm.rollout_correction
    method = LOSSES.get(actor.policy_loss.loss_mode, LOSSES["vanilla"])  # `problems` reports a typo
    if correction.bypass_mode:
        method = LOSSES["vanilla" if correction.loss_type == "ppo_clip" else "gpg"]
        # These change the denominators, by log-probabilities that only the update knows.
        whole_batch = bool(correction.rollout_rs or correction.rollout_is_batch_normalize)
        method = replace(method, whole_batch=whole_batch)

    has_kl_term = actor.use_kl_loss and actor.kl_loss_coef
    if actor.entropy_coeff or has_kl_term or config.distillation.enabled:
        method = replace(method, skippable=False)  # these terms have a gradient where A is 0
    for_teacher = _distillation_policy_loss(config)
    if for_teacher and for_teacher.whole_batch:
        method = replace(method, whole_batch=True)
    return method


def _distillation_policy_loss(config: Config) -> Method | None:
    """Return the policy loss that distillation applies, if it applies one."""
    cfg = config.distillation.distillation_loss
    if config.distillation.enabled and cfg.use_policy_gradient:
        return LOSSES.get(cfg.policy_loss_mode)
    return None


def loss_needs(config: Config) -> set[str]:
    """Return the names of the inputs that the run's policy losses ask for."""
    needs = set(chosen_loss(config).needs)
    if for_teacher := _distillation_policy_loss(config):
        needs.update(for_teacher.needs)
    return needs


def _loss_inputs(
    batch: Batch, outputs: Tensors, config: Config
) -> tuple[dict[str, Any], Tensor, Tensors]:
    """Return all that a policy loss may ask for, each token's weight in it, and metrics."""
    cfg, correction = config.actor, config.algorithm.rollout_correction
    log_probs = masked(outputs["log_probs"], batch.mask)
    mask, weights, is_weights = batch.mask, batch.loss_weights, batch.is_weights
    old_log_probs = batch.old_log_probs
    if old_log_probs is None:  # with one update per step, the old policy is the current one
        old_log_probs = log_probs.detach()
    metrics: Tensors = {}
    if correction.bypass_mode:
        old_log_probs = batch.rollout_log_probs
        is_weights, mask, metrics = rollout_correction(log_probs, old_log_probs, mask, correction)
        if correction.loss_type == "ppo_clip":
            is_weights = None  # its ratio is the importance weight already
        if correction.rollout_rs:
            scale_factor = cfg.loss_scale_factor or config.data.max_response_length
            kept = mask & (weights > 0)
            weights = loss_weights(kept, cfg.loss_agg_mode, scale_factor, group=batch.group)
    if is_weights is None:
        is_weights = torch.ones_like(log_probs)
    inputs = {
        "log_probs": log_probs,
        "old_log_probs": masked(old_log_probs, batch.mask),
        "advantages": masked(batch.advantages, mask),
        "is_weights": masked(is_weights, mask),
        "mask": mask,
        "cfg": cfg,
    }
    return vars(batch) | outputs | inputs, weights, metrics


def actor_loss(
    batch: Batch, outputs: Tensors, config: Config, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensors]:
    """Return policy loss - entropy_coeff * entropy + kl_loss_coef * KL + distillation, metrics."""
    cfg = config.actor
    inputs, weights, metrics = _loss_inputs(batch, outputs, config)
    inputs["generator"] = generator
    log_probs, mask = inputs["log_probs"], inputs["mask"]

    losses, token_metrics = token_losses(chosen_loss(config), inputs)
    loss = weighted_sum(losses, weights)
    metrics["actor/pg_loss"] = loss
    metrics["actor/pg_clipfrac"] = loss.new_zeros(())  # unless the loss reports these two
    metrics["actor/pg_clipfrac_lower"] = loss.new_zeros(())
    token_metrics = {"ppo_kl": log_ratio(inputs["old_log_probs"], log_probs), **token_metrics}
    for name, per_token in token_metrics.items():
        metrics[f"actor/{name}"] = masked_mean(per_token.to(log_probs.dtype), mask)

    # In bypass mode `weights` leaves out the rejected tokens. These terms still cover them.
    if cfg.entropy_coeff:
        metrics["actor/entropy_loss"] = weighted_sum(outputs["entropy"], batch.loss_weights)
        loss = loss - cfg.entropy_coeff * metrics["actor/entropy_loss"]
    if cfg.use_kl_loss:
        unfiltered = masked(unfiltered_log_probs(outputs), batch.mask)
        kl = kl_estimate(unfiltered, masked(batch.ref_log_probs, batch.mask), cfg.kl_loss_type)
        metrics["actor/kl_loss"] = weighted_sum(kl, batch.loss_weights)
        loss = loss + cfg.kl_loss_coef * metrics["actor/kl_loss"]
    if config.distillation.enabled:
        distillation = config.distillation.distillation_loss
        losses, token_metrics = teacher_kl(batch, outputs, distillation)
        for name, per_token in token_metrics.items():
            metrics[f"distillation/{name}"] = masked_mean(per_token, mask)
        if distillation.use_policy_gradient:
            losses = teacher_gradient(losses, inputs, distillation)
        metrics["distillation/loss"] = weighted_sum(losses, weights)
        coef = distillation.distillation_loss_coef if distillation.use_task_rewards else 1.0
        loss = loss + coef * metrics["distillation/loss"]
    return loss, metrics


def critic_loss(batch: Batch, outputs: Tensors, cfg: CriticConfig) -> tuple[Tensor, Tensors]:
    """Return PPO's value loss, the larger squared error with and without the clip, and metrics."""
    values = masked(outputs["values"], batch.mask)
    old = masked(batch.values, batch.mask)
    returns = masked(batch.returns, batch.mask)
    clipped = values.clamp(old - cfg.cliprange_value, old + cfg.cliprange_value)
    error = (values - returns) ** 2
    clipped_error = (clipped - returns) ** 2
    loss = weighted_sum(torch.maximum(error, clipped_error), batch.loss_weights) / 2
    return loss, {
        "critic/vf_loss": loss,
        "critic/vf_clipfrac": masked_mean((clipped_error > error).to(values.dtype), batch.mask),
        "critic/vpred_mean": masked_mean(values, batch.mask),
    }


# How a metric of a large mini-batch follows from those of its chunks: "sum", "max", or "mean" over
# the tokens in the mask. If a loss reports one that is not listed, its metrics are computed on the
# whole mini-batch at once, which takes more time and memory.
METRIC_REDUCTIONS = {
    "actor/pg_loss": "sum",
    "actor/entropy_loss": "sum",
    "actor/kl_loss": "sum",
    "actor/pg_clipfrac": "mean",
    "actor/pg_clipfrac_lower": "mean",
    "actor/ppo_kl": "mean",
    "critic/vf_loss": "sum",
    "critic/vf_clipfrac": "mean",
    "critic/vpred_mean": "mean",
    "distillation/loss": "sum",
    "distillation/kl": "mean",
    "distillation/abs_loss": "mean",
    "distillation/student_mass": "mean",
    "distillation/teacher_mass": "mean",
    "rollout_corr/logprob_diff_max": "max",
    "rollout_corr/logprob_diff_mean": "mean",
    "rollout_corr/kl": "mean",
    "rollout_corr/k3_kl": "mean",
}


def learning_rate(cfg: OptimConfig, steps_done: int, total_steps: int) -> float:
    """Warm up linearly, then stay constant or decay along a line or a cosine.

    The cosine: https://arxiv.org/abs/1608.03983
    """
    t = steps_done if cfg.zero_indexed_step else steps_done + 1
    warmup = cfg.lr_warmup_steps
    if warmup <= 0:
        warmup = int(cfg.lr_warmup_steps_ratio * total_steps)
    if t < warmup:
        return cfg.lr * t / warmup
    if cfg.lr_scheduler_type == "constant":
        return cfg.lr
    progress = (t - warmup) / max(1, total_steps - warmup)
    if cfg.lr_scheduler_type == "cosine":
        fraction = (1 + math.cos(2 * math.pi * cfg.num_cycles * progress)) / 2
    else:
        fraction = 1 - progress
    floor = max(cfg.min_lr, cfg.lr * cfg.min_lr_ratio)
    return floor + (cfg.lr - floor) * fraction


# Checks of the settings


def problems(config: Config, plan: Plan) -> Iterator[str]:
    """Yield a message for each setting that the chosen estimator and loss cannot work with."""
    if not config.trainer.val_only:
        yield from _unmet_needs(config, plan)
    correction = config.algorithm.rollout_correction
    for_teacher = config.distillation.distillation_loss.policy_loss_mode
    for key, name, registry in (
        ("algorithm.adv_estimator", config.algorithm.adv_estimator, ESTIMATORS),
        ("actor.policy_loss.loss_mode", config.actor.policy_loss.loss_mode, LOSSES),
        ("distillation.distillation_loss.policy_loss_mode", for_teacher, LOSSES),
    ):
        if name not in registry:
            hint = did_you_mean(name, registry)
            yield f"{key}: algos.py has no {name}.{hint} Choose from: {', '.join(registry)}."
    needs = loss_needs(config).union(chosen_estimator(config).needs)
    for name in sorted(needs - FILLED_BY_FORK):
        reads_top_k = name.startswith(("teacher_top_", "log_probs_at_top"))
        if name.startswith("teacher_") and not config.distillation.enabled:
            yield (
                f"The algorithm reads {name}. Set distillation.enabled, and name a teacher. "
                "If your fork fills it, add it to FILLED_BY_FORK in data.py."
            )
        elif reads_top_k and not config.distillation.top_k:
            yield f"The algorithm reads {name}. Choose a distillation loss_mode that ends in topk."
    try:
        parse_bounds(correction.rollout_is_threshold, "rollout_is_threshold")
        rejection_rules(correction)
    except ConfigError as error:
        yield str(error)


def _unmet_needs(config: Config, plan: Plan) -> Iterator[str]:
    needs = chosen_estimator(config).needs
    algorithm, loss = config.algorithm, config.actor.policy_loss
    estimator = f"algorithm.adv_estimator={algorithm.adv_estimator}"
    if "group" in needs and config.rollout.n == 1:
        yield f"{estimator} compares the samples of a prompt. Set rollout.n to 2 or more."
    if algorithm.filter_groups.enable and config.rollout.n == 1:
        yield "algorithm.filter_groups compares the samples of a prompt. Set rollout.n above 1."
    if "values" in needs and config.critic.enable is False:
        yield f"{estimator} needs a critic. Drop critic.enable=false, or use grpo."
    if "values" in loss_needs(config) and config.critic.enable is False:
        yield f"The loss {loss.loss_mode} needs a critic. Drop critic.enable=false."
    if config.trainer.critic_warmup > 1 and not plan.critic:
        yield "trainer.critic_warmup would train nothing, as there is no critic. Set it to 0."
    if algorithm.adv_estimator == "gdpo" and config.uses_task_rewards:
        keys, weights = algorithm.gdpo_reward_keys, algorithm.gdpo_reward_weights
        if not keys:
            yield f"{estimator} needs algorithm.gdpo_reward_keys: keys of the scorer's result."
        if weights and len(weights) != len(keys):
            yield "algorithm.gdpo_reward_weights needs one weight for each of gdpo_reward_keys."
    if algorithm.use_kl_in_reward and "rewards" not in needs:
        yield f"{estimator} cannot see algorithm.use_kl_in_reward. Use actor.use_kl_loss."
    modes = (loss.loss_mode, config.distillation.distillation_loss.policy_loss_mode)
    if "dro" in modes and loss.dro_beta is None:
        yield "The dro loss needs actor.policy_loss.dro_beta. Set it, to 0.05 for example."
    if algorithm.rollout_correction.bypass_mode and loss.loss_mode != "vanilla":
        yield (
            "algorithm.rollout_correction.bypass_mode brings its own loss, chosen by loss_type. "
            "Drop actor.policy_loss.loss_mode."
        )


if __name__ == "__main__":
    import sys

    from picoverl.cli import selfcheck

    example = replace(ActorConfig(), clip_ratio_low=0.2, clip_ratio_high=0.28)
    example = replace(example, policy_loss=replace(example.policy_loss, dro_beta=0.1))
    algorithm = AlgorithmConfig(gamma=0.9, lam=0.8, gdpo_reward_keys=selfcheck.SCORE_PARTS)
    sys.exit(selfcheck.main(sys.modules[__name__], example, algorithm))
