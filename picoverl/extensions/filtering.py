"""top-k and top-p in training: the loss scores the filtered policy that drew the samples.

The engine reports the ids that its filter kept at each token, and the trainer renormalises its own
distribution over those. They stay fixed during the update, so no sampled token ever drops out.
"Keep Sampling Mask" in DeepSeek-V3.2: https://arxiv.org/abs/2512.02556

Shapes: N tokens, and K places for kept ids, of which the unused ones hold -1.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from picoverl import distributed

if TYPE_CHECKING:
    from config import Config
    from rollout import Response

MAX_TOP_K = 64  # every rank holds this many ids for each token of the batch
NEVER = -1e9  # the log-probability of a dropped token; with -inf, the entropy would be NaN


def problems(config: "Config") -> Iterator[str]:
    """Yield a message for each setting that a filtered policy cannot be trained with."""
    cfg = config.rollout
    if cfg.top_k <= 0:
        yield (
            "rollout.top_p needs rollout.top_k in training, to bound the ids that are stored for "
            f"each token. Set rollout.top_k={MAX_TOP_K} too, or drop the first."
        )
    elif cfg.top_k == 1:
        yield "rollout.top_k=1 leaves the policy no choice, and so no gradient. Raise it."
    elif cfg.top_k > MAX_TOP_K:
        yield (
            f"rollout.top_k is {cfg.top_k}, and training stores that many ids for each token. "
            f"Set it to at most {MAX_TOP_K}, or to -1."
        )
    if config.algorithm.use_kl_in_reward and config.algorithm.rollout_correction.bypass_mode:
        yield (
            "algorithm.use_kl_in_reward needs the unfiltered policy, which with rollout.top_k and "
            "algorithm.rollout_correction.bypass_mode nothing computes. Use actor.use_kl_loss."
        )


def gather(responses: dict[int, "Response"], is_token: Tensor) -> Tensor:
    """Return [B, T, K] on every rank, given this rank's responses by row."""
    local: dict[int, Tensor] = {}
    for row, response in responses.items():
        if response.kept_ids is not None:  # an agent's episode that made no call has none
            local[row] = response.kept_ids
    places = max(distributed.gather_lists([ids.shape[1] for ids in local.values()]))

    kept_ids = torch.zeros(*is_token.shape, places, dtype=torch.int32)
    for row, ids in local.items():
        length, used = ids.shape
        kept_ids[row, :length] = -1
        kept_ids[row, :length, :used] = ids
    return distributed.gather_tokens(kept_ids, is_token)


def renormalised(outputs: dict[str, Tensor], targets: Tensor, places: int) -> dict[str, Tensor]:
    """Return the head's outputs for the policy that has only the kept tokens.

    `targets` holds each sampled id first, and the kept ids in its last `places` columns.
    """
    sampled_ids, kept_ids = targets[:, :1], targets[:, -places:]
    at_candidates = outputs["log_probs_at_top"]
    # The sampled token counts once, even if more tokens tied than the engine could report.
    is_other = (kept_ids >= 0) & (kept_ids != sampled_ids)
    others = at_candidates[:, -places:].masked_fill(~is_other, NEVER)
    log_probs = torch.cat([outputs["log_probs"][:, None], others], -1).log_softmax(-1)
    probs = log_probs.exp()
    # FSDP's backward hook can miss a view, hence the copies.
    return outputs | {
        "log_probs": log_probs[:, 0].clone(),
        "entropy": -torch.linalg.vecdot(probs, log_probs),
        "sum_pi_squared": probs.square().sum(-1),
        "log_probs_at_top": at_candidates[:, :-places].clone(),
    }
