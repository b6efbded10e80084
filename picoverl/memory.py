"""An estimate of a rank's memory, from the settings and the models' configs alone.

`setup` is train_ppo.py's. benchmarks/memory.py compares the estimate with measurements on a CPU.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from picoverl import distributed
from picoverl.head import CHUNK_LOGITS
from picoverl.models import ModelSource
from picoverl.packing import default_tokens
from picoverl.sharding import blocks_of, shard_count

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


def dtype_there(setup: Any, name: str) -> torch.dtype:
    """--check may be planning for GPUs that are elsewhere."""
    is_elsewhere = setup.on_gpu and distributed.device().type == "cpu"
    return distributed.dtype_of("bfloat16" if name == "auto" and is_elsewhere else name)


def estimate(setup: Any) -> Memory:
    config = setup.config
    itemsize = dtype_there(setup, config.model.dtype).itemsize
    longest = (setup.prompts or setup.val_prompts).longest
    length = longest + config.data.max_response_length
    samples = config.data.train_batch_size * config.rollout.n
    own_samples = math.ceil(samples / setup.ranks)
    held = updating = 0.0

    def keep(size: float, fsdp: Any, is_offloaded: bool) -> float:
        """Counts a rank's share as held, or returns it if it comes only for its own phase."""
        nonlocal held
        share = size / shard_count(config.model_engine, fsdp.fsdp_size, setup.ranks)
        if setup.on_gpu and (fsdp.offload_policy or is_offloaded):
            return 0.0 if fsdp.offload_policy else share
        held += share
        return 0.0

    for role, source, cfg, fsdp, options in (
        ("actor", setup.policy, config.actor, config.actor.fsdp_config, config.model),
        ("critic", setup.critic, config.critic, config.critic.fsdp, config.critic.model),
    ):
        if not source:
            continue
        model = source.empty_policy() if role == "actor" else source.empty(source.auto_class)
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        frozen = _count(model) - trained
        stored = itemsize if source.config.dtype == torch.bfloat16 else 4
        fetched = keep(4 * trained + stored * frozen, fsdp, fsdp.param_offload)
        fetched += keep(8 * trained, fsdp, fsdp.optimizer_offload)
        shards = shard_count(config.model_engine, fsdp.fsdp_size, setup.ranks)
        gradients = 0 if setup.on_gpu and fsdp.offload_policy else 4 * trained / shards

        team = cfg.ulysses_sequence_parallel_size
        budget = cfg.ppo_max_token_len_per_gpu or default_tokens(role, setup.on_gpu, longest)
        if not cfg.use_dynamic_bsz:
            summed = (cfg.ppo_micro_batch_size or 0) / setup.ranks
            budget = (cfg.ppo_micro_batch_size_per_gpu or summed / team) * length
        packed = own_samples * (config.data.max_response_length + longest / config.rollout.n)
        tokens = max(min(budget, packed), length / team)
        passing = tokens * itemsize * _numbers_per_token(source, options, setup.on_gpu)
        passing += 6 * 4 * CHUNK_LOGITS["cuda" if setup.on_gpu else "cpu"]
        gathered = _gathered(model, fsdp, itemsize, is_frozen=frozen > trained)
        updating = max(updating, fetched + gradients + SLACK * passing + gathered)

    others = [(teacher, config.distillation.fsdp_config) for teacher in setup.teachers.values()]
    if setup.plan.reference and not setup.policy.adapter:
        others.append((setup.policy, config.ref.fsdp_config))
    if setup.scorer.model:
        others.append((setup.scorer.model.source, config.reward.reward_model.fsdp_config))
    for source, fsdp in others:
        updating = max(updating, keep(source.parameter_count * itemsize, fsdp, fsdp.param_offload))

    cached_tokens = min(own_samples, config.rollout.max_num_seqs) * length
    numbers = setup.policy.parameter_count + cached_tokens * setup.policy.cache_numbers_per_token
    generating = numbers * dtype_there(setup, config.rollout.dtype).itemsize
    generating /= config.rollout.tensor_model_parallel_size
    per_token = BATCH_BYTES_PER_TOKEN + 16 * config.distillation.top_k
    return Memory(held, updating, generating, samples * config.data.max_response_length * per_token)


def _count(module: Any) -> int:
    return sum(each.numel() for each in module.parameters())


def _numbers_per_token(source: ModelSource, options: Any, on_gpu: bool) -> float:
    """The activations that a backward pass starts with."""
    config = source.text_config
    width, layers = config.hidden_size, config.num_hidden_layers
    block = 12 * width + 4 * (getattr(config, "intermediate_size", None) or 4 * width)
    if on_gpu and options.enable_activation_offload:
        return float(block)
    return float(
        layers * width + block if options.enable_gradient_checkpointing else layers * block
    )


def _gathered(model: Any, fsdp: Any, itemsize: int, is_frozen: bool) -> float:
    """Whole weights, their gradients, and FSDP's two float32 buffers for reducing those."""
    blocks = [_count(block) for block in blocks_of(model)]
    root = _count(model) - sum(blocks)
    weights = root + (2 * max(blocks) if fsdp.reshard_after_forward else sum(blocks))
    return weights * itemsize + (0 if is_frozen else (root + max(blocks)) * (itemsize + 8))
