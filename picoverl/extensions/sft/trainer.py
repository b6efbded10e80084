"""Supervised fine-tuning: the samples are the conversations in the data, and nothing is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from picoverl import distributed
from picoverl.metrics.timing import timed
from picoverl.extensions.sft import encoding
from picoverl.prompts import tokens
from picoverl.schedules.seam import BuiltIn, Progress

VALIDATED_AT_ONCE = 1024


class Demonstrations(BuiltIn):
    def make_engine(self, colocated: Callable[[], Any]) -> None:
        return None

    def next(self, before: Progress) -> tuple[Any, int]:
        prompts = self.trainer.setup.prompts
        with timed("data"):
            batch = self._batch(prompts, prompts.batch(before.batches_drawn))
        # There is no ratio in the loss, and so no need for a pass of the old policy.
        return replace(batch, old_log_probs=batch.rollout_log_probs), before.batches_drawn + 1

    def validate(self, prompts: Any, step: int) -> None:
        total, count, log = 0.0, 0, self.trainer.log
        with log.phase("testing", whole=True):
            for rows in torch.arange(len(prompts)).split(VALIDATED_AT_ONCE):
                batch = self._batch(prompts, prompts.take(rows.tolist()))
                total -= float(self.trainer.actor.log_probs(batch)[batch.mask].double().sum())
                count += int(batch.mask.sum())
        log.add({"val/loss": total / max(1, count)})
        log.report(step)

    def _batch(self, source: Any, rows: Sequence[Any]) -> Any:
        """All before the assistant's first token is the prompt."""
        own = [self._encoded(source, rows[row].messages) for row in distributed.share(len(rows))]
        prompts, responses, masks = [], [], []
        for row, (ids, is_said) in zip(rows, distributed.gather_lists(own), strict=True):
            first = is_said.index(True, 1) if any(is_said[1:]) else len(ids) - 1
            prompts.append(replace(row, ids=torch.tensor(ids[:first])))
            responses.append(ids[first:])
            masks.append(is_said[first:])
        scores, group = [0.0] * len(rows), range(len(rows))
        batch = self.data.Batch.from_tokens(prompts, responses, scores, mask=masks, group=group)
        return replace(batch, prompts=prompts)

    def _encoded(self, source: Any, messages: Any) -> tuple[list[int], list[bool]]:
        policy, limit = self.trainer.setup.policy, source.cfg.max_prompt_length
        both = encoding.encode(
            messages, policy.tokenizer, source.cache.options, policy.stop_ids
        )
        if len(both[0]) <= limit:
            return both
        side = source.cfg.truncation.replace("error", "right")  # an added end token may be over it
        start, end = tokens.truncate(list(range(len(both[0]))), limit, side, len(source.bos))
        return [both[0][i] for i in start + end], [both[1][i] for i in start + end]
