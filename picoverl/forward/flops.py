"""Counts a model's floating-point operations, for the MFU."""

from typing import Any

import torch
from torch import nn

from picoverl.forward.packing import Pack


class FlopCounter:
    """The model's own operations on the tokens that really ran. Recomputation does not count."""

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        experts = getattr(config, "num_experts_per_tok", None)
        self.per_token = sum(
            2 * (weight[0].numel() * experts if experts and weight.dim() == 3 else weight.numel())
            for module in model.base_model.modules()
            if not isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
        )
        self.per_target = 0 if head is None else 2 * head.weight.numel()
        self.per_pair = 4 * config.num_hidden_layers * config.hidden_size  # of query and key
        self.in_training = 3 if all(each.requires_grad for each in model.parameters()) else 2
        self.total = 0.0

    def add(self, pack: Pack, ranks: int = 1) -> None:
        """`ranks` share the work on these tokens."""
        pairs = float(pack.row.positions().sum() + pack.input_ids.numel() * pack.parts / 2)
        forward = self.per_token * pack.input_ids.numel() + self.per_target * len(pack.targets)
        forward += self.per_pair * pairs / pack.parts
        self.total += forward / ranks * (self.in_training if torch.is_grad_enabled() else 1)
