"""A frozen, sharded classifier as the scorer. It reads text, so its vocabulary may be any."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from picoverl import distributed, interrupt
from picoverl.errors import ConfigError
from picoverl.models import shards
from picoverl.models.source import ModelSource
from picoverl.prompts.responses import Reader
from picoverl.scoring.results import Result
from picoverl.scoring.samples import samples_of
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Batch
    from config import Config






class RewardModel:
    """Making one only checks the settings."""

    def __init__(self, config: Config) -> None:
        self.config, self.cfg = config, config.reward.reward_model
        self.continues = getattr(config.data, "continue_final_message", False)
        key = "reward.reward_model"
        self.source = ModelSource.read(
            f"{key}.model_path",
            str(self.cfg.model_path),
            trust_remote_code=self.cfg.trust_remote_code,
        )
        if self.source.head_kind != "SequenceClassification":
            raise ConfigError(f"{key}.model_path: {self.source.path} is no sequence classifier.")
        labels = {name: index for index, name in self.source.config.id2label.items()}
        if len(labels) > 1 and self.cfg.label not in labels:
            raise ConfigError(f"{key}.label must be one of the model's: {', '.join(labels)}.")
        self.label = labels[self.cfg.label] if len(labels) > 1 else None

    def load(self) -> None:
        self.model = self.source.empty(self.source.auto_class).requires_grad_(False)
        shards.store_frozen_as(self.model, distributed.dtype_of(self.config.model.dtype))
        weights = self.source.weights(self.source.auto_class)
        self.offload = shards.shard(self.model, weights, self.config, self.cfg.fsdp_config)

    def encode(self, sample: Sample) -> tuple[Tensor, bool]:
        """The ids, and whether their start had to be cut off to fit the model's context."""
        tokenizer = self.source.tokenizer
        if tokenizer.chat_template:
            prompt, turns = sample.prompt, sample.turns
            if self.continues and prompt[-1]["role"] == "assistant":
                whole = prompt[-1]["content"] + turns[0]["content"]
                prompt, turns = prompt[:-1], [turns[0] | {"content": whole}, *turns[1:]]
            text = tokenizer.apply_chat_template(prompt + turns, tokenize=False)
        else:
            text = "\n\n".join(m.get("content", "") for m in sample.prompt) + sample.solution_str
        options = {"add_special_tokens": not tokenizer.chat_template}
        context = getattr(self.source.text_config, "max_position_embeddings", None) or math.inf
        limit = min(context, tokenizer.model_max_length)
        ids = tokenizer(text, **options)["input_ids"]
        if len(ids) <= limit:
            return torch.tensor(ids), False
        tokenizer.truncation_side = "left"
        ids = tokenizer(text, truncation=True, max_length=limit, **options)["input_ids"]
        return torch.tensor(ids), True

    def add_to(self, results: Sequence[Result], batch: Batch, reader: Reader) -> None:
        samples = samples_of(batch, distributed.share(len(batch)), reader)
        everyone = distributed.gather_lists(self.score(samples, len(batch)))
        for result, parts in zip(results, everyone, strict=True):
            result.parts |= parts
            result.parts["score"] += self.cfg.weight * parts["reward_model"]

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], total: int) -> list[dict[str, float]]:
        """For this rank's share of `total` samples."""
        encoded = [self.encode(sample) for sample in samples]
        has_padding = self.source.text_config.pad_token_id is not None
        size = self.cfg.micro_batch_size_per_gpu if has_padding else 1
        scores: list[float] = []
        # Every rank runs as many passes as the largest share needs, so that FSDP pairs up.
        with self.offload.on_device():
            for start in range(0, math.ceil(total / distributed.size()), size):
                interrupt.check()
                rows = [ids for ids, _ in encoded[start : start + size]]
                scores += self._forward(rows or [torch.zeros(1, dtype=torch.int64)])[: len(rows)]
            shards.reshard(self.model)
        if not all(map(math.isfinite, scores)):
            raise RuntimeError("The reward model gave a score that is not finite.")
        return [
            {"reward_model": score, "reward_model_truncated": float(is_cut)}
            for score, (_, is_cut) in zip(scores, encoded, strict=True)
        ]

    def _forward(self, rows: list[Tensor]) -> list[float]:
        pad_id, device = self.source.text_config.pad_token_id or 0, distributed.device()
        ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits: Tensor = self.model(ids.to(device), attention_mask=mask.to(device)).logits.float()
        return (logits[:, 0] if self.label is None else logits.softmax(-1)[:, self.label]).tolist()
