"""Whether the settings fit the launch and the models."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from picoverl import protocols

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class LaunchSettings(Protocol):
    @property
    def nnodes(self) -> int | None: ...
    @property
    def n_gpus_per_node(self) -> int | None: ...


class LengthSettings(Protocol):
    @property
    def data(self) -> protocols.Data: ...
    @property
    def rollout(self) -> protocols.Rollout: ...


def launch_problems(trainer: LaunchSettings, nodes: int, per_node: int) -> Iterator[str]:
    stated = (trainer.nnodes or nodes, trainer.n_gpus_per_node or per_node)
    if stated != (nodes, per_node):
        yield (
            f"trainer.nnodes and trainer.n_gpus_per_node ask for {stated[0]} x {stated[1]} ranks, "
            f"but {nodes} x {per_node} were started. Launch with torchrun --nnodes={stated[0]} "
            f"--nproc_per_node={stated[1]}, or drop these settings."
        )


def training_ranks(
    trainer: LaunchSettings, launched: tuple[int, int], generating: int, is_only_planned: bool
) -> tuple[int, list[str]]:
    """Their number, and any problems. As in verl, `trainer` does not count those that generate."""
    nodes, per_node = launched
    stated = max(1, (trainer.nnodes or nodes) * (trainer.n_gpus_per_node or per_node))
    if not generating:
        return stated, [] if is_only_planned else list(launch_problems(trainer, nodes, per_node))
    left = nodes * per_node - generating
    stated = max(1, left)
    if trainer.n_gpus_per_node or trainer.nnodes:
        stated = (trainer.nnodes or 1) * (trainer.n_gpus_per_node or per_node)
    if left == stated or is_only_planned:
        return stated, []
    return stated, [
        f"rollout.nnodes and rollout.n_gpus_per_node ask for {generating} ranks that generate, "
        f"beside {stated} that train, but {nodes * per_node} were started. "
        f"Start {stated + generating}."
    ]


def model_problems(config: LengthSettings, key: str, model: "PreTrainedConfig") -> Iterator[str]:
    """`model` is the transformers config of the model that the setting `key` names."""
    length = config.data.max_prompt_length + config.data.max_response_length
    context = getattr(model, "max_position_embeddings", None)
    if context and length > context:
        yield (
            f"data.max_prompt_length plus data.max_response_length is {length}, but {key} has a "
            f"context of {context} tokens. Lower them."
        )
    parallel = config.rollout.tensor_model_parallel_size
    heads = getattr(model, "num_attention_heads", parallel)
    kv_heads = getattr(model, "num_key_value_heads", None) or heads
    if key == "model.path" and (heads % parallel or (kv_heads % parallel and parallel % kv_heads)):
        yield (
            f"rollout.tensor_model_parallel_size ({parallel}) does not divide the model's "
            f"{heads} attention heads and {kv_heads} key-value heads. Lower it."
        )
