"""A run's plan in words, with a rough estimate of its memory. `setup` is train_ppo.py's."""

import math
from collections.abc import Iterator
from typing import Any

from picoverl import distributed
from picoverl.head import CHUNK_LOGITS
from picoverl.packing import default_tokens

BATCH_BYTES_PER_TOKEN = 46  # the ids, the mask and nine float32 matrices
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

    updates = actor.ppo_epochs * math.ceil(prompts_a_step / actor.ppo_mini_batch_size)
    yield (
        "Steps",
        (
            f"{setup.steps} in all; each has {prompts_a_step} prompts, "
            f"{prompts_a_step * config.rollout.n} samples and "
            f"{updates} actor update{'s' * (updates > 1)} "
            f"({config.algorithm.adv_estimator}, {actor.policy_loss.loss_mode} loss)"
        ),
    )
    dtype = str(_dtype(setup, config.model.dtype)).removeprefix("torch.")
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
    passes = {
        "generate": True,
        f"greedy baseline ({plan.greedy_baseline})": plan.greedy_baseline,
        "score": True,
        f"old policy ({plan.old_policy_pass})": plan.old_policy_pass,
        "reference": plan.reference,
        "values, update the critic": plan.critic,
        "update the actor": setup.steps,
    }
    yield "Passes", ", ".join(name for name, runs in passes.items() if runs)
    held, updating, generating, batch = (f"{size / 1e9:.1f} GB" for size in memory(setup))
    yield (
        "Memory",
        (
            f"estimated for a rank: {held} of models and optimizers, plus {updating} while "
            f"updating or {generating} while generating; the batch takes up to {batch}"
        ),
    )


def _dtype(setup: Any, name: str) -> Any:
    is_elsewhere = setup.on_gpu and distributed.device().type == "cpu"
    return distributed.dtype_of("bfloat16" if name == "auto" and is_elsewhere else name)


def memory(setup: Any) -> tuple[float, float, float, float]:
    """Bytes a rank: always held, added by an update, added by generation, and of the batch."""
    config, data = setup.config, setup.config.data
    shards = setup.ranks if config.model_engine == "dp" else 1
    itemsize = _dtype(setup, config.model.dtype).itemsize
    longest = (setup.prompts or setup.val_prompts).longest
    length = longest + data.max_response_length
    samples = data.train_batch_size * config.rollout.n
    own_samples = math.ceil(samples / setup.ranks)

    held = updating = 0.0
    for role, source, cfg, model in (
        ("actor", setup.policy, config.actor, config.model),
        ("critic", setup.critic, config.critic, config.critic.model),
    ):
        if source:
            held += source.parameter_count * 16 / shards  # weights, gradients and two moments
            budget = cfg.ppo_max_token_len_per_gpu or default_tokens(role, setup.on_gpu, longest)
            if not cfg.use_dynamic_bsz:
                per_rank = (
                    cfg.ppo_micro_batch_size_per_gpu or cfg.ppo_micro_batch_size / setup.ranks
                )
                budget = per_rank * length
            tokens = min(max(budget, length), own_samples * length)
            numbers = _pass_numbers(source.text_config, tokens, model.enable_gradient_checkpointing)
            updating = max(updating, numbers * itemsize)
    updating += 16 * CHUNK_LOGITS["cuda" if setup.on_gpu else "cpu"]
    reward_model = setup.scorer.model and setup.scorer.model.source
    for frozen in filter(None, [setup.plan.reference and setup.policy, reward_model]):
        held += frozen.parameter_count * itemsize / shards

    cached_tokens = min(own_samples, config.rollout.max_num_seqs) * length
    numbers = setup.policy.parameter_count + cached_tokens * setup.policy.cache_numbers_per_token
    generating = numbers * _dtype(setup, config.rollout.dtype).itemsize
    generating /= config.rollout.tensor_model_parallel_size
    return held, updating, generating, samples * data.max_response_length * BATCH_BYTES_PER_TOKEN


def _pass_numbers(config: Any, tokens: float, recomputes: bool) -> float:
    """Activations, and the gathered embeddings with their gradient."""
    width, layers = config.hidden_size, config.num_hidden_layers
    block = 12 * width + 4 * (getattr(config, "intermediate_size", None) or 4 * width)
    kept = layers * width + block if recomputes else layers * block
    return float(tokens * kept + 2 * config.vocab_size * width)
