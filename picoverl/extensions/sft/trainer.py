"""The trainer for SFT. Its samples are the conversations in the data, so it needs no engine."""

from dataclasses import replace
from typing import Any

import torch

from data import Batch, Prompt, Prompts
from picoverl import distributed
from picoverl.extensions.sft import encoding
from picoverl.metrics.timing import timed
from train_ppo import Progress, Trainer

VALIDATION_BATCH_SIZE = 1024
# These prefixes name the metrics of scores, ratios and cut-off responses, which SFT does not have.
RL_METRICS = ("critic/", "reward/", "actor/pg_", "actor/ppo_kl", "response_length/clip_ratio")


class SftTrainer(Trainer):
    """settings.py fixes the settings under which `Trainer.step` is plain cross-entropy."""

    def make_engine(self) -> Any:
        return None

    def step(self, before: Progress) -> Progress:
        progress = super().step(before)
        metrics = self.log.metrics
        metrics["train/loss"] = metrics["actor/pg_loss"]
        for name in list(metrics):
            if name.startswith(RL_METRICS):
                del metrics[name]
        return progress

    @timed("data")
    def draw(self, number: int) -> Batch:
        batch = self.make_batch(self.prompts, self.prompts.batch(number))
        # The loss has no ratio. Filling in this field spares the old-policy pass.
        return replace(batch, old_log_probs=batch.rollout_log_probs)

    def validate(self, prompts: Prompts, step: int) -> None:
        """Log the mean cross-entropy over all the assistant's tokens."""
        loss_sum, token_count = 0.0, 0
        with self.log.phase("testing", hide_inner=True):
            for rows in torch.arange(len(prompts)).split(VALIDATION_BATCH_SIZE):
                batch = self.make_batch(prompts, prompts.take(rows.tolist()))
                loss_sum -= float(self.actor.log_probs(batch)[batch.mask].double().sum())
                token_count += int(batch.mask.sum())
        self.log.add({"val/loss": loss_sum / max(1, token_count)})

    def make_batch(self, split: Prompts, conversations: list[Prompt]) -> Batch:
        """Split each conversation's sequences into a prompt and a response, at their first turn."""
        demonstrations = split.cache.renderer
        assert isinstance(demonstrations, encoding.Demonstrations)
        encoded = []
        for row in distributed.share(len(conversations)):
            messages, inputs = conversations[row].messages, conversations[row].template_inputs
            encoded.append(demonstrations.encode_within(split, messages, inputs))
        encoded = distributed.gather_lists(encoded)

        prompts, responses, masks = [], [], []
        for conversation, sequences in zip(conversations, encoded, strict=True):
            for ids, mask in sequences:
                start = mask.index(True, 1)
                prompts.append(replace(conversation, ids=torch.tensor(ids[:start])))
                responses.append(ids[start:])
                masks.append(mask[start:])
        size = len(prompts)
        batch = Batch.from_tokens(prompts, responses, [0.0] * size, mask=masks, group=range(size))
        return replace(batch, prompts=prompts)
