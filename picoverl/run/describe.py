"""A run's plan in words, with a rough estimate of its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from picoverl.extensions.media import store
from picoverl.prompts import tokens
from picoverl.run.memory import dtype_there, estimate, room_for_activations
from picoverl.extensions.model_parallel import settings
from picoverl.extensions.sft import settings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_ppo import Setup

SHOWN_CHARACTERS = 400
Lines = Iterator[tuple[str, str]]  # each with its label


def describe(setup: Setup, engine: str) -> str:
    lines = [*_data(setup), *_size(setup, engine), *_models(setup)]
    lines += [
        ("Passes", ", ".join(_passes(setup))),
        ("Memory", str(need := estimate(setup, engine))),
    ]
    room, model = room_for_activations(setup, need) / 1e9, setup.config.model
    if room >= 0.1 and model.enable_gradient_checkpointing and not model.enable_activation_offload:
        lines.append(("Spare", f"the update may fill {room:.1f} GB more, and so recompute less"))
    return "\n".join(f"{label:11}{text}" for label, text in lines)


def _data(setup: Setup) -> Lines:
    if setup.config.data.train_files == ("builtin:arithmetic",):
        yield "Task", "the demo, two-digit arithmetic. For your own, give data.train_files."
    for label, prompts in (("Training", setup.prompts), ("Validation", setup.val_prompts)):
        yield label, prompts.summary if prompts else "none"
    first = any_prompts(setup).take([0])[0]
    text = setup.policy.tokenizer.decode(store.with_placeholders(first.ids))
    if len(text) > SHOWN_CHARACTERS:
        text = " [...] ".join(tokens.truncate(text, SHOWN_CHARACTERS, "middle"))
    yield "A prompt", repr(text)


def _size(setup: Setup, engine: str) -> Lines:
    config = setup.config
    actor, prompts = config.actor, config.data.train_batch_size
    method = f"{config.algorithm.adv_estimator}, {actor.policy_loss.loss_mode} loss"
    method = method if config.uses_task_rewards else "distillation alone"
    method = "SFT" if modes.is_sft(config) else method
    count = actor.ppo_epochs * math.ceil(prompts / actor.ppo_mini_batch_size)
    batch = f"{prompts} prompts, {prompts * config.rollout.n} samples"
    updates = f"{count} actor update{'s' * (count > 1)}"
    may_end_early = (
        config.algorithm.filter_groups.enable and not config.trainer.total_training_steps
    )
    steps = f"{setup.steps} {'at most' if may_end_early else 'in all'}"
    yield "Steps", f"{steps}; each has {batch} and {updates} ({method})"

    ranks = f"{setup.ranks} on {'GPUs' if setup.on_gpu else 'the CPU'}"
    dtype = str(dtype_there(setup, config.model.dtype)).removeprefix("torch.")
    rollouts = "no rollouts" if modes.is_sft(config) else f"rollouts on {engine}"
    if count := modes.generating_ranks(config):
        rollouts += f", on {count} further ranks"
    yield "Ranks", f"{ranks}; model_engine {config.model_engine}; {dtype}; {rollouts}"
    if config.model_engine in layouts.AXES:
        sizes = (
            f"{axis} {size}"
            for axis, size in layouts.of(config, "actor")._asdict().items()
            if size > 1
        )
        means = f"PyTorch's DTensor and FSDP2 do the work, and not {config.model_engine} itself"
        yield "Layout", f"{', '.join(sizes) or 'FSDP alone'}; {means}"


def _models(setup: Setup) -> Lines:
    plan = setup.plan
    yield "Actor", setup.policy.path
    yield "Critic", f"{setup.critic.path}, because {plan.critic}" if setup.critic else "none"
    yield "Reference", f"a frozen actor, because {plan.reference}" if plan.reference else "none"
    for key, teacher in setup.teachers.items():
        yield "Teacher", teacher.path + f", for {key}" * (len(setup.teachers) > 1)
    if interaction := _compat.interaction_of(setup):
        names = [schema["function"]["name"] for schema in interaction.schemas]
        environment = setup.config.rollout.multi_turn.environment.path
        yield "Turns", "answered by " + ", ".join(filter(None, [*names, environment]))


def _passes(setup: Setup) -> list[str]:
    plan = setup.plan
    passes = {
        "generate": not modes.is_sft(setup.config),
        f"greedy baseline ({plan.greedy_baseline})": plan.greedy_baseline,
        "score": not modes.is_sft(setup.config),
        f"old policy ({plan.old_policy_pass})": plan.old_policy_pass,
        "reference": plan.reference,
        "teacher": setup.teachers,
        "values, update the critic": plan.critic,
        "update the actor": setup.steps,
    }
    return [name for name, runs in passes.items() if runs]
