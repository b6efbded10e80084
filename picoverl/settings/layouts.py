"""The sections that model_engine=megatron, veomni and torchtitan bring, and what they come to.

The names are verl's. None of those frameworks is used: each section describes one `Layout`, which
picoverl/models/sharding.py carries out with DTensor.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from picoverl.errors import ConfigError, notice
from picoverl.protocols import Dataclass
from picoverl.settings import schema
from picoverl.settings.loader import Command
from picoverl.settings.schema import Limit

T = TypeVar("T", bound=Dataclass)
Size = Annotated[int, Limit("at least 1", lambda n: n >= 1)]
SizeOrAll = Annotated[int, Limit("at least 1, or -1", lambda n: n >= 1 or n == -1)]
ModelEngine = Literal["dp", "ddp", "megatron", "veomni", "torchtitan"]


@dataclass(frozen=True)
class RouterReplayConfig:
    """For the actor of a mixture of experts."""

    mode: Literal["disabled", "R2", "R3"] = "disabled"
    """R2: the update uses the old-policy pass's experts. R3: both use the engine's."""


@dataclass(frozen=True)
class OffloadConfig:
    param_offload: bool = False
    """As in fsdp_config."""
    optimizer_offload: bool = False
    """As in fsdp_config."""


@dataclass(frozen=True)
class MegatronConfig(OffloadConfig):
    """The layout under model_engine=megatron."""

    tensor_model_parallel_size: Size = 1
    """Ranks that split each block's matrices."""
    expert_model_parallel_size: Size = 1
    """Ranks that split the experts."""
    context_parallel_size: Size = 1
    """As ulysses_sequence_parallel_size."""
    pipeline_model_parallel_size: Size = 1
    """Must stay 1."""
    router_replay: RouterReplayConfig = RouterReplayConfig()


@dataclass(frozen=True)
class VeomniConfig(OffloadConfig):
    """The layout under model_engine=veomni."""

    expert_parallel_size: Size = 1
    """Ranks that split the experts."""
    ulysses_parallel_size: Size = 1
    """As ulysses_sequence_parallel_size."""
    fsdp_size: SizeOrAll = -1
    """As in fsdp_config."""
    enable_fsdp_offload: bool = False
    """As offload_policy in fsdp_config."""
    router_replay: RouterReplayConfig = RouterReplayConfig()


@dataclass(frozen=True)
class TorchtitanConfig(OffloadConfig):
    """The layout under model_engine=torchtitan."""

    tensor_parallel_size: Size = 1
    """Ranks that split each block's matrices."""
    expert_parallel_size: Size = 1
    """Ranks that split the experts."""
    context_parallel_size: Size = 1
    """As ulysses_sequence_parallel_size."""
    pipeline_parallel_size: Size = 1
    """Must stay 1."""
    data_parallel_replicate_size: Size = 1
    """Copies of the sharded model."""
    data_parallel_shard_size: SizeOrAll = 1
    """Ranks that FSDP shards over. 1 or -1: those that the other sizes leave."""


@dataclass(frozen=True)
class EngineSections:
    megatron: MegatronConfig = MegatronConfig()
    veomni: VeomniConfig = VeomniConfig()
    torchtitan: TorchtitanConfig = TorchtitanConfig()


# Each engine's names for the axes.
AXES = {
    "megatron": {
        "tensor": "tensor_model_parallel_size",
        "expert": "expert_model_parallel_size",
        "sequence": "context_parallel_size",
        "pipeline": "pipeline_model_parallel_size",
    },
    "veomni": {"expert": "expert_parallel_size", "sequence": "ulysses_parallel_size"},
    "torchtitan": {
        "tensor": "tensor_parallel_size",
        "expert": "expert_parallel_size",
        "sequence": "context_parallel_size",
        "pipeline": "pipeline_parallel_size",
        "replicate": "data_parallel_replicate_size",
    },
}
FSDP_OF = {"actor": "actor.fsdp_config", "ref": "ref.fsdp_config", "critic": "critic.fsdp"}


class Layout(NamedTuple):
    """One model's sizes. FSDP shards over the ranks that they leave."""

    tensor: int = 1
    expert: int = 1
    sequence: int = 1
    pipeline: int = 1
    replicate: int = 1

    @property
    def ranks_for_experts(self) -> int:
        """An expert stays whole, so a tensor-parallel group splits the experts too."""
        return math.lcm(self.expert, self.tensor)


def _section(config: object, role: str) -> Any:
    """None under dp and ddp, in an older fork, and for a role without one."""
    engine = getattr(config, "model_engine", "")
    return getattr(getattr(config, role, None), engine, None) if engine in AXES else None


def of(config: object, role: str) -> Layout:
    if (section := _section(config, role)) is None:
        return Layout()
    names = AXES[vars(config)["model_engine"]]
    return Layout(**{axis: getattr(section, name) for axis, name in names.items()})


def key_of(config: object, role: str, axis: str) -> str:
    engine = vars(config)["model_engine"]
    return f"{role}.{engine}.{AXES[engine][axis]}"


def replay_mode(config: object) -> str:
    replay = getattr(_section(config, "actor"), "router_replay", None)
    return replay.mode if replay else "disabled"


def settled(command: Command[T]) -> Command[T]:
    """An engine's keys that mean the same as others set those."""
    values, changes = schema.values(command.config), {}
    engine = values["model_engine"]
    unset = schema.values(EngineSections())
    for key in (f"{role}.{name}" for role in FSDP_OF for name in unset):
        role, owner, name = key.split(".", 2)
        is_set = values[key] != unset[f"{owner}.{name}"]
        if owner != engine and is_set and key in command.typed:
            raise ConfigError(f"{key} needs model_engine={owner}. Set that, or drop it.")
        if owner != engine and is_set and key in command.given:
            notice(f"warning: {key} has no effect under model_engine={engine}.")
        twin = f"{FSDP_OF[role]}.{name.replace('enable_fsdp_offload', 'offload_policy')}"
        if name == AXES[owner]["sequence"]:
            twin = f"{role}.ulysses_sequence_parallel_size"
        if twin not in values:
            continue
        if owner == engine and (is_set or key in command.typed):
            changes[twin] = values[key]
        elif is_set and values[twin] == values[key] and twin not in command.typed:
            changes[twin] = unset[f"{owner}.{name}"]  # a saved config.yaml has both
    for role in ("actor", "critic"):
        if (values[f"{role}.optim.override_optimizer_config"] or {}).get("optimizer_cpu_offload"):
            changes[f"{FSDP_OF[role]}.optimizer_offload"] = True
    return replace(command, config=schema.replaced(command.config, changes))


def problems(config: Dataclass, ranks: int, roles: list[str]) -> Iterator[str]:
    """`roles` are those that the run has."""
    values = schema.values(config)
    yield from _replay_problems(config, values)
    for key in (f"{x}.{y}.router_replay.mode" for x in ("ref", "critic") for y in AXES):
        if values.get(key, "disabled") != "disabled":
            yield f"{key}: only the actor replays routes. Drop it."
    for role in roles if values["model_engine"] in AXES else ():
        layout = of(config, role)
        sequence = values[f"{role}.ulysses_sequence_parallel_size"]
        if layout.pipeline > 1:
            yield (
                f"{key_of(config, role, 'pipeline')} is {layout.pipeline}, but there are no "
                "pipelines. Set it to 1: FSDP shards the model over those ranks. If that is not "
                f"enough, raise {key_of(config, role, 'tensor')}."
            )
        groups = {  # the ranks that each axis takes, with those inside it
            "tensor": layout.tensor,
            "expert": layout.ranks_for_experts,
            "sequence": layout.tensor * sequence,
            "replicate": layout.tensor * sequence * layout.replicate,
        }
        for axis, size in groups.items():
            if getattr(layout, axis) > 1 and ranks % size:
                yield (
                    f"{key_of(config, role, axis)} ({getattr(layout, axis)}) needs groups of "
                    f"{size}, which does not divide the number of ranks ({ranks}). Lower it, or "
                    "start more ranks."
                )
        key = f"{role}.torchtitan.data_parallel_shard_size"
        is_stated = values["model_engine"] == "torchtitan" and values[key] > 1
        if is_stated and (stated := values[key] * groups["replicate"]) != ranks:
            yield f"{key} and the other sizes make {stated} ranks, but there are {ranks}. Drop it."
        has_lora = values["model.lora_rank"] or values["model.lora_adapter_path"]
        if layout.tensor > 1 and has_lora and role == "actor":
            yield f"{key_of(config, role, 'tensor')} cannot split a LoRA adapter. Set it to 1."


def _replay_problems(config: Dataclass, values: dict[str, Any]) -> Iterator[str]:
    mode, asks = replay_mode(config), "rollout.enable_rollout_routing_replay"
    key = f"actor.{values['model_engine']}.router_replay.mode"
    if (mode == "R3") != values[asks]:
        yield f"{asks} and actor.megatron.router_replay.mode=R3, or veomni's, go together."
    if mode == "R2" and values["algorithm.rollout_correction.bypass_mode"]:
        yield f"{key}=R2 needs the old-policy pass. Drop algorithm.rollout_correction.bypass_mode."
    obstacles = {
        "rollout.name=hf": values["rollout.name"] != "hf",
        "trainer.v1.trainer_mode=sync": values["trainer.v1.trainer_mode"] != "sync",
        "rollout.multi_turn.enable=false": values["rollout.multi_turn.enable"],
        "skip.rollout.enable=false": values["skip.rollout.enable"],
    }
    if mode == "R3" and (fixes := [fix for fix, is_wrong in obstacles.items() if is_wrong]):
        yield (
            f"{key}=R3 needs the engine's experts, and only the built-in engine reports them, for "
            f"a response that it samples in one go. Set {' and '.join(fixes)}, or use R2."
        )
