"""An estimate of a rank's memory, from the settings and the models' configs alone.

benchmarks/memory.py compares the estimate with measurements on a CPU.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from picoverl import distributed, protocols
from picoverl.forward.head import CHUNK_LOGITS
from picoverl.forward.packing import default_tokens
from picoverl.models.sharding import blocks_of, shard_count
from picoverl.models.source import ModelSource
from picoverl.run.setup import Setup, any_prompts

BATCH_BYTES_PER_TOKEN = 46  # the ids, the mask and nine float32 matrices
SLACK = 1.5  # on what comes and goes, for the gaps that an allocator is left with


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    held: float  # all the time
    updating: float  # on top of that
    generating: float  # likewise
    batch: float  # on the host

    @property
    def peak(self) -> float:
        return self.held + max(self.updating, self.generating)

    def __str__(self) -> str:
        peak, held, updating, generating, batch = (
            f"{size / 1e9:.1f} GB" for size in (self.peak, *vars(self).values())
        )
        return (
            f"estimated for a rank: {peak}. That is {held} of models and optimizers, plus "
            f"{updating} to update or {generating} to generate. The batch adds {batch} on the host"
        )


def dtype_there(setup: Setup, name: str) -> torch.dtype:
    """--check may be planning for GPUs that are elsewhere."""
    is_elsewhere = setup.on_gpu and distributed.device().type == "cpu"
    return distributed.dtype_of("bfloat16" if name == "auto" and is_elsewhere else name)


class Need(NamedTuple):
    """One model's bytes on a rank."""

    held: float  # all the time
    working: float  # on top of that, in its own phase


def estimate(setup: Setup) -> Memory:
    config = setup.config
    needs = [_learner(setup, "actor"), *_frozen(setup)]
    if setup.critic:
        needs.append(_learner(setup, "critic"))
    per_token = BATCH_BYTES_PER_TOKEN + 16 * config.distillation.top_k
    samples = config.data.train_batch_size * config.rollout.n
    return Memory(
        held=sum(need.held for need in needs),
        updating=max(need.working for need in needs),
        generating=_engine(setup),
        batch=samples * config.data.max_response_length * per_token,
    )


def _stored(setup: Setup, size: float, fsdp: protocols.Fsdp, is_offloaded: bool) -> Need:
    share = size / shard_count(setup.config.model_engine, fsdp.fsdp_size, setup.ranks)
    if setup.on_gpu and fsdp.offload_policy:
        return Need(0.0, 0.0)
    return Need(0.0, share) if setup.on_gpu and is_offloaded else Need(share, 0.0)


def _learner(setup: Setup, role: str) -> Need:
    config = setup.config
    options: protocols.AnyModel
    if role == "actor" or setup.critic is None:
        source, fsdp, options = setup.policy, config.actor.fsdp_config, config.model
        model = source.empty_policy()
    else:
        source, fsdp, options = setup.critic, config.critic.fsdp, config.critic.model
        model = source.empty(source.auto_class)
    itemsize = dtype_there(setup, config.model.dtype).itemsize
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    frozen = _count(model) - trained
    frozen_bytes = frozen * (itemsize if source.config.dtype == torch.bfloat16 else 4)
    weights = _stored(setup, 4 * trained + frozen_bytes, fsdp, fsdp.param_offload)
    moments = _stored(setup, 8 * trained, fsdp, fsdp.optimizer_offload)
    gradients = _stored(setup, 4 * trained, fsdp, is_offloaded=False).held

    numbers = _micro_batch_tokens(setup, role) * _numbers_per_token(source, options, setup.on_gpu)
    passing = numbers * itemsize + 6 * 4 * CHUNK_LOGITS["cuda" if setup.on_gpu else "cpu"]
    gathered = _gathered(model, fsdp, itemsize, is_frozen=frozen > trained)
    fetched = weights.working + moments.working
    return Need(weights.held + moments.held, fetched + gradients + SLACK * passing + gathered)


def _frozen(setup: Setup) -> Iterator[Need]:
    config = setup.config
    models = [(teacher, config.distillation.fsdp_config) for teacher in setup.teachers.values()]
    if setup.plan.reference and not setup.policy.adapter:
        models.append((setup.policy, config.ref.fsdp_config))
    if setup.scorer.model:
        models.append((setup.scorer.model.source, config.reward.reward_model.fsdp_config))
    itemsize = dtype_there(setup, config.model.dtype).itemsize
    for source, fsdp in models:
        yield _stored(setup, source.parameter_count * itemsize, fsdp, fsdp.param_offload)


def _engine(setup: Setup) -> float:
    """Its weights and its cache."""
    config, policy = setup.config, setup.policy
    length = _longest_prompt(setup) + config.data.max_response_length
    cached_tokens = min(_local_samples(setup), config.rollout.max_num_seqs) * length
    numbers = policy.parameter_count + cached_tokens * policy.cache_numbers_per_token
    itemsize = dtype_there(setup, config.rollout.dtype).itemsize
    return float(numbers * itemsize / config.rollout.tensor_model_parallel_size)


def _micro_batch_tokens(setup: Setup, role: str) -> float:
    config, cfg = setup.config, getattr(setup.config, role)
    prompt, response = _longest_prompt(setup), config.data.max_response_length
    sp_size = cfg.ulysses_sequence_parallel_size
    budget = cfg.ppo_max_token_len_per_gpu or default_tokens(role, setup.on_gpu, prompt)
    if not cfg.use_dynamic_bsz:
        summed = (cfg.ppo_micro_batch_size or 0) / setup.ranks
        budget = (cfg.ppo_micro_batch_size_per_gpu or summed / sp_size) * (prompt + response)
    packed = _local_samples(setup) * (response + prompt / config.rollout.n)
    return float(max(min(budget, packed), (prompt + response) / sp_size))


def _longest_prompt(setup: Setup) -> int:
    return any_prompts(setup).longest


def _local_samples(setup: Setup) -> int:
    samples: int = setup.config.data.train_batch_size * setup.config.rollout.n
    return math.ceil(samples / int(setup.ranks))


def _count(module: Any) -> int:
    return sum(each.numel() for each in module.parameters())


def _numbers_per_token(source: ModelSource, options: protocols.AnyModel, on_gpu: bool) -> float:
    """The activations that a backward pass starts with."""
    config = source.text_config
    width, layers = config.hidden_size, config.num_hidden_layers
    block = 12 * width + 4 * (getattr(config, "intermediate_size", None) or 4 * width)
    if on_gpu and options.enable_activation_offload:
        return float(block)
    return float(
        layers * width + block if options.enable_gradient_checkpointing else layers * block
    )


def _gathered(model: Any, fsdp: protocols.Fsdp, itemsize: int, is_frozen: bool) -> float:
    """Whole weights, their gradients, and FSDP's two float32 buffers for reducing those."""
    blocks = [_count(block) for block in blocks_of(model)]
    root = _count(model) - sum(blocks)
    weights = root + (2 * max(blocks) if fsdp.reshard_after_forward else sum(blocks))
    return weights * itemsize + (0 if is_frozen else (root + max(blocks)) * (itemsize + 8))
