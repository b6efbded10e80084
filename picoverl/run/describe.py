"""Describe a run before it starts: its data, size, models, passes and memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from picoverl.forward import fusing
from picoverl.prompts import media_columns, tokens
from picoverl.run import memory

if TYPE_CHECKING:
    from train_ppo import Setup

SHOWN_CHARACTERS = 400  # of the example prompt

Lines = Iterator[tuple[str, str]]  # a label and a text


def describe(setup: Setup, engine: str) -> str:
    """Return the plan that a run prints, which is all that --check does."""
    lines = [
        *_data(setup),
        ("Steps", _steps(setup)),
        *_schedule(setup),
        *_ranks(setup, engine),
        *_models(setup),
        ("Passes", ", ".join(_passes(setup))),
        *_memory(setup, engine),
    ]
    return "\n".join(f"{label:11}{text}" for label, text in lines)


def _data(setup: Setup) -> Lines:
    if setup.config.data.train_files == ("builtin:arithmetic",):
        yield "Task", "the demo, two-digit arithmetic. For your own, give data.train_files."
    for label, prompts in (("Training", setup.prompts), ("Validation", setup.val_prompts)):
        yield label, prompts.summary if prompts else "none"
    yield "A prompt", _example(setup)


def _example(setup: Setup) -> str:
    """Return the first row as the model is asked it, with the text of any environment's reset."""
    first = memory.any_prompts(setup).take([0])[0]
    note = ""
    if setup.config.rollout.agent.path:
        if not first.has_text:
            return f"none: the agent writes its own, from the columns {', '.join(first.columns)}"
    elif setup.interaction and setup.interaction.calls_reset:
        if opened := setup.interaction.opened_example(first):
            first = opened
        else:
            note = ", without the text of the environment's reset, which has failed"

    text = setup.policy.tokenizer.decode(media_columns.with_placeholders(first.ids))
    if len(text) > SHOWN_CHARACTERS:
        text = " [...] ".join(tokens.truncate(text, SHOWN_CHARACTERS, "middle"))
    return repr(text) + note


def _steps(setup: Setup) -> str:
    config = setup.config
    count = f"{setup.steps} in all"
    if config.algorithm.filter_groups.enable and not config.trainer.total_training_steps:
        count = f"{setup.steps} at most"

    prompts = config.data.train_batch_size
    batch = f"{prompts} prompts, {prompts * config.rollout.n} samples"
    update_count = config.actor.ppo_epochs * math.ceil(prompts / config.actor.ppo_mini_batch_size)
    updates = "1 actor update" if update_count == 1 else f"{update_count} actor updates"

    if config.is_sft:
        method = "SFT"
    elif config.uses_task_rewards:
        method = f"{config.algorithm.adv_estimator}, {config.actor.policy_loss.loss_mode} loss"
    else:
        method = "distillation alone"
    return f"{count}; each has {batch} and {updates} ({method})"


def _schedule(setup: Setup) -> Lines:
    mode = setup.config.trainer.v1.trainer_mode
    if setup.config.is_async:
        yield "Schedule", f"{mode}, so samples may come from older weights"


def _ranks(setup: Setup, engine: str) -> Lines:
    config = setup.config
    hardware = "GPUs" if setup.on_gpu else "the CPU"
    dtype = str(memory.planned_dtype(setup, config.model.dtype)).removeprefix("torch.")
    rollouts = f"rollouts on {engine}"
    if config.is_sft:
        rollouts = "no rollouts"
    elif config.generating_ranks:
        rollouts += f", on {config.generating_ranks} further ranks"
    if fusing.is_on(config.model.fuse, "cuda" if setup.on_gpu else "cpu"):
        dtype += ", with fused kernels that the first step compiles"
    model_engine = config.model_engine
    yield "Ranks", f"{setup.ranks} on {hardware}; model_engine {model_engine}; {dtype}; {rollouts}"

    if model_engine not in ("dp", "ddp"):
        sizes = config.layout("actor")._asdict()
        sizes["sequence"] = config.actor.ulysses_sequence_parallel_size
        axes = [f"{axis} {size}" for axis, size in sizes.items() if size > 1]
        layout = ", ".join(axes or ["FSDP alone"])
        means = f"PyTorch's DTensor and FSDP2 do the work, and not {model_engine} itself"
        yield "Layout", f"{layout}; {means}"


def _models(setup: Setup) -> Lines:
    plan = setup.plan
    yield "Actor", setup.policy.path
    yield "Critic", f"{setup.critic.path}, because {plan.critic}" if setup.critic else "none"
    yield "Reference", f"a frozen actor, because {plan.reference}" if plan.reference else "none"
    for key, teacher in setup.teachers.items():
        if len(setup.teachers) > 1:
            yield "Teacher", f"{teacher.path}, for {key}"
        else:
            yield "Teacher", teacher.path
    agent = setup.config.rollout.agent
    if agent.path:
        yield "Agent", f"{agent.name} in {agent.path}, up to {agent.max_concurrent} episodes a rank"
        yield "Score", ", plus ".join(_agents_score(setup))
    elif setup.interaction:
        names = [schema["function"]["name"] for schema in setup.interaction.schemas]
        environment = setup.config.rollout.multi_turn.environment.path
        if environment:
            names.append(environment)
        yield "Turns", "answered by " + ", ".join(names)


def _agents_score(setup: Setup) -> Iterator[str]:
    """Yield each term of an episode's score."""
    scorer = setup.scorer
    yield f"the result of {setup.config.rollout.agent.name}"
    if scorer.custom:
        yield f"that of {', '.join(scorer.custom.names)} in {scorer.custom.path}"
    if scorer.model:
        yield "the reward model's"
    if scorer.uses_rules:
        rows = memory.any_prompts(setup).cache.columns("data_source", "ground_truth")
        answered_sources = {source for source, truth in rows if truth is not None}
        if any(map(scorer.has_rule, answered_sources)):
            yield "the built-in rule's, if the function gives no score"


def _passes(setup: Setup) -> Iterator[str]:
    plan = setup.plan
    if not setup.config.is_sft:
        yield "generate"
        if plan.greedy_baseline:
            yield f"greedy baseline ({plan.greedy_baseline})"
        yield "score"
    if plan.old_policy_pass:
        yield f"old policy ({plan.old_policy_pass})"
    if plan.reference:
        yield "reference"
    if setup.teachers:
        yield "teacher"
    if plan.critic:
        yield "values, update the critic"
    if setup.steps:
        yield "update the actor"


def _memory(setup: Setup, engine: str) -> Lines:
    estimate = memory.estimate(setup, engine)
    yield "Memory", str(estimate)
    model = setup.config.model
    spare_gb = memory.spare_for_activations(setup, estimate) / 1e9
    recomputes = model.enable_gradient_checkpointing and not model.enable_activation_offload
    if recomputes and spare_gb >= 0.1:
        yield "Spare", f"the update may fill {spare_gb:.1f} GB more, and so recompute less"
