"""Scores with a frozen, sharded sequence classifier.

It reads text through its own tokenizer, so its vocabulary need not be the policy's.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import rewards
import workers
from config import Config
from data import Batch
from picoverl import distributed, interrupt
from picoverl.errors import ConfigError
from picoverl.models.source import ModelSource
from picoverl.prompts.responses import Reader
from picoverl.scoring.results import Result, Sample

KEY = "reward.reward_model"


class RewardModel:
    """Making one only checks the settings. `load` reads the weights."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.cfg = cfg = config.reward.reward_model
        self.source = ModelSource.read(
            f"{KEY}.model_path", str(cfg.model_path), trust_remote_code=cfg.trust_remote_code
        )
        if self.source.head_kind != "SequenceClassification":
            raise ConfigError(f"{KEY}.model_path: {self.source.path} is no sequence classifier.")

        self.label: int | None = None  # None for a model with a single logit
        labels = {name: index for index, name in self.source.config.id2label.items()}
        if len(labels) > 1:
            if cfg.label not in labels:
                raise ConfigError(f"{KEY}.label must be one of the model's: {', '.join(labels)}.")
            self.label = labels[cfg.label]

    def load(self) -> None:
        self.model = self.source.empty(self.source.auto_class).requires_grad_(False)
        workers.store_frozen_as(self.model, distributed.dtype_of(self.config.model.dtype))
        weights = self.source.weights(self.source.auto_class)
        self.offload = workers.shard(self.model, weights, self.config, self.cfg.fsdp_config)

    def add_to(self, results: Sequence[Result], batch: Batch, reader: Reader) -> None:
        """Add the model's weighted score to each row's result. All ranks must call it together."""
        samples = rewards.samples_of(batch, distributed.share(len(batch)), reader)
        encoded = [self._encode(sample) for sample in samples]
        largest_share = math.ceil(len(batch) / distributed.size())
        scores = self._scores([ids for ids, _ in encoded], largest_share)

        local_parts = []
        for score, (_, is_cut) in zip(scores, encoded, strict=True):
            local_parts.append({"reward_model": score, "reward_model_truncated": float(is_cut)})
        for result, parts in zip(results, distributed.gather_lists(local_parts), strict=True):
            result.parts |= parts
            result.parts["score"] += self.cfg.weight * parts["reward_model"]

    def _text(self, sample: Sample) -> str:
        """Return the prompt and the response, in the model's chat template if it has one."""
        prompt, turns = sample.prompt, sample.turns
        tokenizer = self.source.tokenizer
        if not tokenizer.chat_template:
            contents = [message.get("content", "") for message in prompt]
            return "\n\n".join(contents) + sample.solution_str
        if self.config.data.continue_final_message and prompt[-1]["role"] == "assistant":
            joined = turns[0] | {"content": prompt[-1]["content"] + turns[0]["content"]}
            prompt = prompt[:-1]
            turns = [joined, *turns[1:]]
        return str(tokenizer.apply_chat_template(prompt + turns, tokenize=False))

    def _encode(self, sample: Sample) -> tuple[Tensor, bool]:
        """Return a sample's ids, and whether its start was cut off to fit the model's context."""
        tokenizer, text = self.source.tokenizer, self._text(sample)
        options = {"add_special_tokens": not tokenizer.chat_template}  # a template has its own
        context = getattr(self.source.text_config, "max_position_embeddings", None) or math.inf
        limit = min(context, tokenizer.model_max_length)
        ids = tokenizer(text, **options)["input_ids"]
        if len(ids) <= limit:
            return torch.tensor(ids), False
        tokenizer.truncation_side = "left"
        ids = tokenizer(text, truncation=True, max_length=limit, **options)["input_ids"]
        return torch.tensor(ids), True

    @torch.no_grad()
    def _scores(self, sequences: list[Tensor], largest_share: int) -> list[float]:
        """Return a score for each of this rank's sequences."""
        size = self.cfg.micro_batch_size_per_gpu
        if self.source.text_config.pad_token_id is None:  # it could not find a row's last token
            size = 1
        scores: list[float] = []
        with self.offload.on_device():
            # FSDP needs every rank in every pass, so a rank with fewer sequences runs a dummy.
            for start in range(0, largest_share, size):
                interrupt.check()
                micro_batch = sequences[start : start + size]
                if micro_batch:
                    scores += self._forward(micro_batch)
                else:
                    self._forward([torch.zeros(1, dtype=torch.int64)])
            workers.reshard(self.model)
        if not all(map(math.isfinite, scores)):
            raise RuntimeError("The reward model gave a score that is not finite.")
        return scores

    def _forward(self, sequences: list[Tensor]) -> list[float]:
        pad_id = self.source.text_config.pad_token_id or 0
        device = distributed.device()
        ids = pad_sequence(sequences, batch_first=True, padding_value=pad_id)
        mask = pad_sequence([torch.ones_like(row) for row in sequences], batch_first=True)
        logits: Tensor = self.model(ids.to(device), attention_mask=mask.to(device)).logits.float()
        if self.label is None:
            return logits[:, 0].tolist()
        return logits.softmax(-1)[:, self.label].tolist()
