"""The settings of model_engine=megatron, veomni and torchtitan: what they imply, and their checks.

The names are verl's. None of those frameworks is used: each section describes one `config.Layout`,
which sharding.py carries out with DTensor.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from config import Config, EngineSections, Plan
from picoverl.errors import ConfigError
from picoverl.settings import schema
from picoverl.settings.loader import Command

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


FSDP_SECTION = {"actor": "actor.fsdp_config", "ref": "ref.fsdp_config", "critic": "critic.fsdp"}


def key_of(config: Config, role: str, axis: str) -> str:
    """Return the key of the setting that holds the size of a model's axis."""
    return f"{role}.{config.model_engine}.{AXES[config.model_engine][axis]}"


def with_implied_settings(command: Command) -> Command:
    """Copy each engine setting that has an FSDP synonym to that synonym."""
    values = schema.values(command.config)
    engine = command.config.model_engine
    # A saved config.yaml states every engine's settings, and may go on under another engine.
    is_saved = all(
        f"actor.{name}.{axes['expert']}" in command.stated for name, axes in AXES.items()
    )
    chosen = command.typed if is_saved else command.given
    changes: dict[str, Any] = {}
    for role in FSDP_SECTION:
        for name, default in schema.values(EngineSections()).items():
            key = f"{role}.{name}"
            owner = name.partition(".")[0]
            is_set = values[key] != default
            if owner != engine and is_set and key in chosen:
                raise ConfigError(f"{key} needs model_engine={owner}. Set that, or drop it.")
            synonym = _synonym_of(key)
            if synonym not in values:
                continue
            if owner == engine and (is_set or key in command.typed):
                changes[synonym] = values[key]
            elif is_set and values[synonym] == values[key] and synonym not in command.typed:
                changes[synonym] = default  # a config.yaml saved under that engine has both
    for role in ("actor", "critic"):
        options = values[f"{role}.optim.override_optimizer_config"] or {}
        if options.get("optimizer_cpu_offload"):
            changes[f"{FSDP_SECTION[role]}.optimizer_offload"] = True
    return replace(command, config=schema.replaced(command.config, changes))


def _synonym_of(key: str) -> str:
    role, engine, name = key.split(".", 2)
    if name == AXES[engine]["sequence"]:
        return f"{role}.ulysses_sequence_parallel_size"
    return f"{FSDP_SECTION[role]}.{name.replace('enable_fsdp_offload', 'offload_policy')}"


def problems(config: Config, plan: Plan, ranks: int) -> Iterator[str]:
    yield from _replay_problems(config)
    if config.model_engine not in AXES:
        return
    yield from _layout_problems(config, "actor", ranks)
    if plan.critic:
        yield from _layout_problems(config, "critic", ranks)
    if plan.reference:
        yield from _layout_problems(config, "ref", ranks)
    if config.layout("actor").tensor > 1 and config.model.has_lora:
        yield f"{key_of(config, 'actor', 'tensor')} cannot split a LoRA adapter. Set it to 1."


def _layout_problems(config: Config, role: str, ranks: int) -> Iterator[str]:
    section, layout = config.roles[role], config.layout(role)
    stages = {
        "megatron": section.megatron.pipeline_model_parallel_size,
        "torchtitan": section.torchtitan.pipeline_parallel_size,
    }.get(config.model_engine, 1)
    sequence = section.ulysses_sequence_parallel_size
    all_axes = layout.tensor * sequence * layout.replicate
    groups = {  # each axis's size, and the ranks that it takes with the axes inside it
        "tensor": (layout.tensor, layout.tensor),
        "expert": (layout.expert, layout.expert_group_size),
        "sequence": (sequence, layout.tensor * sequence),
        "replicate": (layout.replicate, all_axes),
    }
    for axis, (size, group_size) in groups.items():
        if size > 1 and ranks % group_size:
            yield (
                f"{key_of(config, role, axis)} ({size}) needs groups of {group_size}, which does "
                f"not divide the number of ranks ({ranks}). Lower it, or start more ranks."
            )
    shards = section.torchtitan.data_parallel_shard_size
    if config.model_engine == "torchtitan" and shards > 1 and shards * all_axes * stages != ranks:
        yield (
            f"{role}.torchtitan.data_parallel_shard_size and the other sizes make "
            f"{shards * all_axes * stages} ranks, but there are {ranks}. Drop it."
        )


def _replay_problems(config: Config) -> Iterator[str]:
    for role, section in (("ref", config.ref), ("critic", config.critic)):
        for engine, layout in (("megatron", section.megatron), ("veomni", section.veomni)):
            if layout.router_replay.mode != "disabled":
                yield f"{role}.{engine}.router_replay.mode: only the actor replays routes. Drop it."
    mode, key = config.router_replay_mode, f"actor.{config.model_engine}.router_replay.mode"
    if (mode == "R3") != config.rollout.enable_rollout_routing_replay:
        yield (
            "rollout.enable_rollout_routing_replay and actor.megatron.router_replay.mode=R3, or "
            "veomni's, go together."
        )
    if mode == "R2" and config.algorithm.rollout_correction.bypass_mode:
        yield f"{key}=R2 needs the old-policy pass. Drop algorithm.rollout_correction.bypass_mode."
