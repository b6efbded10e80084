"""A run's plan in words, with a rough estimate of its memory. `setup` is train_ppo.py's."""

import math
from collections.abc import Iterator
from typing import Any

from picoverl.memory import dtype_there, estimate

SHOWN_CHARACTERS = 400


def describe(setup: Any, engine: str) -> str:
    return "\n".join(f"{label:11}{text}" for label, text in _lines(setup, engine))


def _lines(setup: Any, engine: str) -> Iterator[tuple[str, str]]:
    config, plan = setup.config, setup.plan
    actor, prompts_a_step = config.actor, config.data.train_batch_size
    if config.data.train_files == ("builtin:arithmetic",):
        yield "Task", "the demo, two-digit arithmetic. For your own, give data.train_files."
    for label, prompts in (("Training", setup.prompts), ("Validation", setup.val_prompts)):
        yield label, prompts.summary if prompts else "none"
    first = (setup.prompts or setup.val_prompts).take([0])[0]
    text = setup.policy.tokenizer.decode(first.ids)
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} [...] {text[-SHOWN_CHARACTERS // 2 :]}"
    yield "A prompt", repr(text)

    method = f"{config.algorithm.adv_estimator}, {actor.policy_loss.loss_mode} loss"
    updates = actor.ppo_epochs * math.ceil(prompts_a_step / actor.ppo_mini_batch_size)
    yield (
        "Steps",
        (
            f"{setup.steps} in all; each has {prompts_a_step} prompts, "
            f"{prompts_a_step * config.rollout.n} samples and "
            f"{updates} actor update{'s' * (updates > 1)} "
            f"({method if config.uses_task_rewards else 'distillation alone'})"
        ),
    )
    dtype = str(dtype_there(setup, config.model.dtype)).removeprefix("torch.")
    yield (
        "Ranks",
        (
            f"{setup.ranks} on {'GPUs' if setup.on_gpu else 'the CPU'}; "
            f"model_engine {config.model_engine}; {dtype}; rollouts on {engine}"
        ),
    )
    yield "Actor", setup.policy.path
    yield "Critic", f"{setup.critic.path}, because {plan.critic}" if setup.critic else "none"
    yield "Reference", f"a frozen actor, because {plan.reference}" if plan.reference else "none"
    for key, teacher in setup.teachers.items():
        yield "Teacher", teacher.path + f", for {key}" * (len(setup.teachers) > 1)
    if setup.counterpart:
        names = [schema["function"]["name"] for schema in setup.counterpart.schemas]
        environment = config.rollout.multi_turn.environment.path
        yield "Turns", "answered by " + ", ".join(filter(None, [*names, environment]))
    passes = {
        "generate": True,
        f"greedy baseline ({plan.greedy_baseline})": plan.greedy_baseline,
        "score": True,
        f"old policy ({plan.old_policy_pass})": plan.old_policy_pass,
        "reference": plan.reference,
        "teacher": setup.teachers,
        "values, update the critic": plan.critic,
        "update the actor": setup.steps,
    }
    yield "Passes", ", ".join(name for name, runs in passes.items() if runs)
    yield "Memory", str(estimate(setup))
