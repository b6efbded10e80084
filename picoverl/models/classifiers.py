"""Reads a reward model: a sequence classifier, or a language model with a trained value head."""

import copy
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import nn

from picoverl.errors import ConfigError
from picoverl.models import roles
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights


def as_classifier(source: ModelSource) -> ModelSource:
    """Return the model as a sequence classifier, or raise if its files hold none."""
    source = replace(source, gives_scores=True)
    roles.check_files(source)
    if source.head_kind == "SequenceClassification":
        return source
    if not source.is_downloaded:
        raise ConfigError(
            f"{source.key}: {source.path} is no sequence classifier. If its files hold a value "
            "head, download them first."
        )
    if not source.value_head_keys:
        source.check_stored_tensors()  # it names a head that is not a single linear layer
        raise ConfigError(f"{source.key}: {source.path} is no sequence classifier.")

    config = copy.deepcopy(source.config)
    config.architectures = ["SequenceClassification"]
    config.num_labels = 1
    values = {entry.name: getattr(source, entry.name) for entry in fields(source)}
    classifier = _WithValueHead(**values | {"config": config}, stored=source)
    classifier.empty(classifier.auto_class)
    return classifier


@dataclass(frozen=True)
class _WithValueHead(ModelSource):
    """Puts a stored value head on transformers' classifier, which scores the last token."""

    stored: ModelSource = field(kw_only=True)

    def empty(self, auto_class: Any, dtype: torch.dtype = torch.float32) -> Any:
        model = super().empty(auto_class, dtype)
        if not isinstance(getattr(model, "score", None), nn.Linear):
            raise ConfigError(
                f"{self.key}: {type(model).__name__} has no linear head for the stored "
                f"{self.stored.value_head_keys[-1]} to replace. Choose a sequence classifier."
            )
        model.score = nn.Linear(model.score.in_features, 1, device="meta", dtype=dtype)
        return model

    def weights(self, auto_class: Any) -> Weights:
        prefixes = {"model": self.empty(auto_class).base_model_prefix, "head": "score"}
        _, _, weights = self.stored.critic(torch.Generator())
        for name, tensor in weights:
            part, _, rest = name.partition(".")
            yield f"{prefixes[part]}.{rest}", tensor
