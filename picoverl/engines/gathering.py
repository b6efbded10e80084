"""From each rank's finished conversations to the fields of the whole batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from picoverl import distributed, protocols


def batch_fields(
    prompts: Sequence[protocols.Prompt], own: Mapping[int, Any], has_dialogues: bool
) -> dict[str, Any]:
    """`own` holds this rank's `rollout.Conversation`s by row. Each row is on one rank."""
    ends = torch.zeros(len(prompts), 2, dtype=torch.int64)
    for row, each in own.items():
        ends[row] = torch.tensor([sum(map(len, each.ids)), each.truncated])
    lengths, truncated = distributed.total(ends).unbind(1)
    is_token = torch.arange(int(lengths.max())) < lengths[:, None]

    ids = torch.zeros(is_token.shape, dtype=torch.int64)
    mask, log_probs = torch.zeros_like(ids, dtype=torch.uint8), torch.zeros(ids.shape)
    for row, each in own.items():
        end = 0
        for index, (new, scores) in enumerate(zip(each.ids, each.log_probs, strict=True)):
            start, end = end, end + len(new)
            ids[row, start:end], log_probs[row, start:end] = new, scores
            mask[row, start:end] = index % 2 == 0  # the model's own turns
    fields = {
        "prompts": list(prompts),
        "response_ids": distributed.gather_tokens(ids, is_token),
        "lengths": lengths,
        "mask": distributed.gather_tokens(mask, is_token).bool(),
        "truncated": truncated.bool(),
        "rollout_log_probs": distributed.gather_tokens(log_probs, is_token),
    }
    return fields | (_of_dialogues(prompts, own) if has_dialogues else {})


def _of_dialogues(prompts: Sequence[protocols.Prompt], own: Mapping[int, Any]) -> dict[str, Any]:
    dialogues = [each.dialogue for each in own.values()]
    local = [(*x.record(), x.tool_rewards, x.opening and x.prompt, x.opening) for x in dialogues]
    messages, totals, rewards, opened, openings = zip(*distributed.gather_lists(local), strict=True)
    shown: dict[int, tuple[str, Any]] = {}  # what an environment's reset has made of each prompt
    for prompt, new, opening in zip(prompts, opened, openings, strict=True):
        if shown.setdefault(id(prompt), (opening, new or prompt))[0] != opening:
            raise RuntimeError(
                f"rollout.multi_turn.environment: on {prompt.origin}, reset gave the samples of "
                "one group different texts. Draw its random numbers from `seed`."
            )
    columns = {k: torch.tensor([t[k] for t in totals], dtype=torch.float64) for k in totals[0]}
    return {
        "prompts": [shown[id(prompt)][1] for prompt in prompts],
        "messages": list(messages),
        "turn_totals": columns,
        "tool_rewards": list(rewards),
    }
