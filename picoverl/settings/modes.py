"""What SFT and the asynchronous modes imply for the other settings."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from picoverl.errors import notice
from picoverl.protocols import Dataclass
from picoverl.settings import layouts, schema, unused
from picoverl.settings.loader import Command

T = TypeVar("T", bound=Dataclass)
MODE = "trainer.v1.trainer_mode"
ASYNC_MODES = ("colocate_async", "separate_async")
UNDER_SFT = {
    "rollout.n": 1,
    "rollout.temperature": 1.0,
    "rollout.name": "hf",
    "rollout.tensor_model_parallel_size": 1,
    "actor.ppo_epochs": 1,
    "actor.loss_agg_mode": "token-mean",
    "actor.entropy_coeff": 0.0,
    "actor.use_kl_loss": False,
    "critic.enable": False,
    "trainer.critic_warmup": 0,
    "algorithm.use_kl_in_reward": False,
    "algorithm.filter_groups.enable": False,
    "algorithm.rollout_correction.rollout_is": None,
    "algorithm.rollout_correction.rollout_rs": None,
    "algorithm.rollout_correction.bypass_mode": False,
    "reward.custom_reward_function.path": None,
    "reward.reward_manager.name": "naive",
    "reward.reward_model.enable": False,
}


def is_sft(config: object) -> bool:
    """An older fork has no such setting."""
    return bool(getattr(getattr(config, "data", None), "messages_key", None))


def settled(command: Command[T]) -> Command[T]:
    """Under SFT, the settings that say how a step differs from plain cross-entropy give way."""
    command = layouts.settled(command)
    if not is_sft(command.config):
        return command
    values = schema.values(command.config)
    wanted = UNDER_SFT | {"actor.ppo_mini_batch_size": values["data.train_batch_size"]}
    if values["actor.policy_loss.loss_mode"] in unused.LOSSES.split():  # one's own loss stays
        wanted["actor.policy_loss.loss_mode"] = "sft"
    changed = {key for key, value in wanted.items() if values[key] != value}
    if overruled := ", ".join(key for key in command.given if key in changed):
        notice(f"warning: data.messages_key makes this SFT, which has no use for {overruled}.")
    return replace(command, config=schema.replaced(command.config, wanted))


def generating_ranks(config: Dataclass) -> int:
    """Those that do nothing else."""
    values = schema.values(config)
    if values.get(MODE) != "separate_async" or values["trainer.val_only"]:
        return 0
    launched = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    per_node = values["rollout.n_gpus_per_node"] or values["trainer.n_gpus_per_node"] or launched
    return max(0, int(values["rollout.nnodes"] * per_node))


def problems(config: Dataclass) -> Iterator[str]:
    values = schema.values(config)
    mode, reuses = values[MODE], values["skip.rollout.enable"]
    if is_sft(config):
        others = {MODE: mode != "sync", "skip.rollout.enable": reuses}
        others |= {
            key: values[key] for key in ("distillation.enabled", "data.continue_final_message")
        }
        for key in (key for key, is_on in others.items() if is_on):
            yield f"data.messages_key makes this SFT, which samples nothing. Drop {key}."
    if reuses and mode != "sync":
        yield f"skip.rollout.enable needs whole steps to save. Set {MODE}=sync, or drop it."
    if reuses and not values["skip.rollout.steps"]:
        yield "skip.rollout.enable needs skip.rollout.steps, such as [1,2]."
    if mode in ASYNC_MODES and not values["trainer.val_only"]:
        yield from _async_problems(values, mode)


def _async_problems(values: dict[str, Any], mode: str) -> Iterator[str]:
    ahead, limit = f"trainer.v1.{mode}.num_warmup_batches", "trainer.v1.sampler.max_off_policy"
    least = 1 + math.ceil(values[ahead])
    if values[f"{limit}_strategy"] == "drop":  # then only what runs ahead must be of use
        least = min(least, 2 if mode == "separate_async" else 1)
    if (values[f"{limit}_threshold"] or least) < least:
        yield (
            f"{limit}_threshold is {values[f'{limit}_threshold']}, but with {ahead}="
            f"{values[ahead]:g} groups reach an age of {least}. Raise the one or lower the other."
        )
    if mode != "separate_async":
        return
    if not values["rollout.nnodes"]:
        yield (
            f"{MODE}=separate_async needs ranks that generate. Set rollout.nnodes and "
            "rollout.n_gpus_per_node."
        )
    key, size = "trainer.v1.separate_async.parameter_sync_step", values["data.train_batch_size"]
    if values[key] * values["actor.ppo_mini_batch_size"] != size:
        yield (
            f"{key} ({values[key]}) times actor.ppo_mini_batch_size "
            f"({values['actor.ppo_mini_batch_size']}) must equal data.train_batch_size ({size})."
        )
