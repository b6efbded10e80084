"""An estimate of a rank's memory, from the settings and the models' configs alone.

benchmarks/fake_tensors.py compares it with the real update at real sizes, and benchmarks/memory.py
with a CPU's memory.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from picoverl import distributed
from picoverl.engines import decoding, vllm_setup
from picoverl.errors import ConfigError, Problems
from picoverl.forward import attention
from picoverl.forward.head import CHUNK_LOGITS
from picoverl.forward.model import known_reason_not_to_pack, unpacked_attention
from picoverl.forward.packing import default_tokens
from picoverl.extensions.model_parallel import sharding
from picoverl.models.recompute import activations_per_token
from picoverl.models.shards import blocks_of, spread
from picoverl.extensions.model_parallel import settings
from picoverl.extensions.sft import settings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import CriticModelConfig
    from config import FsdpConfig
    from config import ModelConfig
    from train_ppo import Setup

# From benchmarks/host.py: the batch, and on top of it a mini-batch's copy and its loss.
BATCH_BYTES_PER_TOKEN = 40
MINI_BATCH_BYTES_PER_TOKEN = 36
BYTES_A_SCORE = 16  # where attention is not fused: the scores, their softmax and their gradients
RESIZING_ARGUMENTS = ("quantization", "cpu_offload_gb", "kv_cache_memory_bytes")  # of vLLM's
CARD_SHARE = 0.7  # that the update may fill with activations, to spare their recomputation
HOST_SHARE = 0.8  # the same on a CPU, as a share of what the models and optimizers hold
SLACK = 1.5  # on what comes and goes, for the gaps that the host's allocator is left with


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


def estimate(setup: Setup, engine: str = "hf") -> Memory:
    config = setup.config
    needs = [_learner(setup, "actor"), *_frozen(setup)]
    if setup.critic:
        needs.append(_learner(setup, "critic"))
    share = min(1, config.actor.ppo_mini_batch_size / config.data.train_batch_size)
    per_token = BATCH_BYTES_PER_TOKEN + share * MINI_BATCH_BYTES_PER_TOKEN
    per_token += 16 * config.distillation.top_k
    if layouts.replay_mode(config) != "disabled":
        text = setup.policy.text_config
        per_token += 2 * text.num_hidden_layers * getattr(text, "num_experts_per_tok", 0)
    samples = config.data.train_batch_size * config.rollout.n
    held, is_vllm = sum(need.held for need in needs), engine == "vllm" and setup.on_gpu
    generating = _vllms_share(setup) * card_bytes() if is_vllm else _engine(setup, held)
    is_elsewhere = modes.generating_ranks(config) or engine == "servers"
    return Memory(
        held=held,
        updating=max(need.working for need in needs),
        generating=0 if is_elsewhere or modes.is_sft(config) else generating,
        batch=samples * config.data.max_response_length * per_token,
    )


def room_for_activations(setup: Setup, need: Memory) -> float:
    """Beyond what the update needs. A host has other uses for its memory, and gives less."""
    if setup.on_gpu:
        return max(0.0, CARD_SHARE * card_bytes() - need.held - need.updating)
    return min(HOST_SHARE * need.held, max(0.0, decoding.free_bytes() - need.peak) / 2)


def set_activation_budget(setup: Setup, actor: Any, critic: Any) -> None:
    """Tells these `workers.Learner`s how little they need recompute. All ranks agree on it."""
    room = min(distributed.gather_lists([room_for_activations(setup, estimate(setup))]))
    itemsize = dtype_there(setup, setup.config.model.dtype).itemsize
    for learner, cfg in ((actor, setup.config.model), (critic, setup.config.critic.model)):
        own = getattr(learner and learner.model, "recomputation", None)
        if own and not cfg.enable_activation_offload:
            text = learner.model.model.config.get_text_config()
            numbers = activations_per_token(text, learner.mesh.size("tp"))
            own.room, own.bytes_a_token = room, tuple(itemsize * each for each in numbers)
            if layouts.of(setup.config, learner.role).ranks_for_experts > 1:
                # Ranks with other tokens meet inside a block, and must recompute alike.
                own.tokens = math.ceil(_micro_batch_tokens(setup, learner.role))


def card_bytes() -> float:
    """--check may be planning for GPUs that are elsewhere."""
    if torch.cuda.is_available():
        return float(torch.cuda.get_device_properties(distributed.device()).total_memory)
    stated = os.environ.get("PICOVERL_GPU_GB", "80")
    if not stated.isdecimal() or not int(stated):
        raise ConfigError(f"PICOVERL_GPU_GB is {stated!r}. Give a card's size, such as 80.")
    return int(stated) * 2.0**30  # as cards are sold


def _vllms_share(setup: Setup) -> float:
    cfg = setup.config.rollout
    return float(cfg.engine_kwargs.vllm.get("gpu_memory_utilization", cfg.gpu_memory_utilization))


def check_vllm_memory(setup: Setup) -> None:
    """It does so only once all the models are loaded."""
    config, problems = setup.config, Problems()
    model = vllm_setup.language_model(setup.policy)
    if not setup.on_gpu:
        return
    card, held, key = card_bytes(), estimate(setup).held, "rollout.gpu_memory_utilization"
    held = 0 if modes.generating_ranks(config) else held  # those have the card to themselves
    share = _vllms_share(setup) * card
    given = f"{key} gives vLLM {share / 1e9:.0f} GB of a card's {card / 1e9:.0f} GB"
    if held + share > card:
        problems.add(
            f"{given}, but the trainer holds {held / 1e9:.0f} GB. Lower it, use more GPUs, or set "
            "actor.fsdp_config.optimizer_offload=true."
        )
    length = config.data.max_prompt_length + config.data.max_response_length
    numbers = model.parameter_count + model.min_cache_elements(length)
    least = numbers * dtype_there(setup, config.rollout.dtype).itemsize
    least //= config.rollout.tensor_model_parallel_size
    is_resized = any(name in config.rollout.engine_kwargs.vllm for name in RESIZING_ARGUMENTS)
    if least > share and not is_resized:
        problems.add(
            f"{given}, but its weights and one request take {least / 1e9:.0f} GB. Raise it, or "
            "rollout.tensor_model_parallel_size."
        )
    problems.raise_if_any()


def _stored(setup: Setup, role: str, size: float, fsdp: FsdpConfig, is_offloaded: bool) -> Need:
    share = size / spread(setup.config, fsdp, role, setup.ranks)
    if setup.on_gpu and fsdp.offload_policy:
        return Need(0.0, 0.0)
    return Need(0.0, share) if setup.on_gpu and is_offloaded else Need(share, 0.0)


def _learner(setup: Setup, role: str) -> Need:
    config = setup.config
    options: ModelConfig | CriticModelConfig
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
    weights = _stored(setup, role, 4 * trained + frozen_bytes, fsdp, fsdp.param_offload)
    moments = _stored(setup, role, 8 * trained, fsdp, fsdp.optimizer_offload)
    gradients = _stored(setup, role, 4 * trained, fsdp, is_offloaded=False).held

    passing = _passing(setup, role, model, fsdp, options, is_frozen=frozen > trained)
    # The optimizer's state is fetched for its step alone, when the passes are over.
    working = weights.working + gradients + max(passing, moments.working)
    return Need(weights.held + moments.held, working)


def _passing(
    setup: Setup,
    role: str,
    model: Any,
    fsdp: FsdpConfig,
    options: ModelConfig | CriticModelConfig,
    is_frozen: bool,
) -> float:
    """What comes and goes in a micro-batch: activations, whole weights and whole gradients."""
    config = model.config.get_text_config()
    size = dtype_there(setup, setup.config.model.dtype).itemsize
    one_block, kept = _activations(setup, role, model, options)
    head = 6 * 4 * CHUNK_LOGITS["cuda" if setup.on_gpu else "cpu"]

    blocks = [_count(block) for block in blocks_of(model)]
    root, layout = _count(model) - sum(blocks), layouts.of(setup.config, role)
    experts = sum(map(_count, sharding.experts_of(model, layout))) / len(blocks)
    blocks = [(x - experts) / layout.tensor + experts / layout.ranks_for_experts for x in blocks]  # type: ignore[misc]
    weights = size * (root + (2 * max(blocks) if fsdp.reshard_after_forward else sum(blocks)))
    # A whole gradient, and FSDP's float32 buffers for reducing it.
    of_root, of_block = (0 if is_frozen else count * (size + 4) for count in (root, max(blocks)))
    if not setup.on_gpu:  # what one phase has freed seldom serves the next
        buffers = (of_root + of_block) * (size + 8) / (size + 4)
        return float(weights + buffers + SLACK * (kept + one_block + head))
    of_head = 0 if is_frozen else config.vocab_size * config.hidden_size * size
    in_a_pass = of_head + kept + max(head, one_block + of_block)
    return float(weights + max(in_a_pass, of_root + of_block))


def _activations(
    setup: Setup, role: str, model: Any, options: ModelConfig | CriticModelConfig
) -> tuple[float, float]:
    """The bytes of one block in its backward pass, and those that all blocks keep until then."""
    config, is_plain = model.config.get_text_config(), bool(known_reason_not_to_pack(model))
    size = dtype_there(setup, setup.config.model.dtype).itemsize
    longest = _longest_prompt(setup) + setup.config.data.max_response_length
    tokens = longest if is_plain else _micro_batch_tokens(setup, role)
    one_block = tokens * activations_per_token(config, layouts.of(setup.config, role).tensor)[1] * size
    has_cap = getattr(config, "attn_logit_softcapping", None)
    if has_cap or (is_plain and unpacked_attention(model) == "eager"):
        queries = longest if is_plain else min(longest, attention.BLOCK)
        one_block += getattr(config, "num_attention_heads", 0) * queries * longest * BYTES_A_SCORE
    if setup.on_gpu and options.enable_activation_offload:
        return one_block, 0.0
    block_input = tokens * config.hidden_size * size
    kept = block_input if options.enable_gradient_checkpointing else one_block
    return one_block, kept * config.num_hidden_layers


def _frozen(setup: Setup) -> Iterator[Need]:
    config = setup.config
    models = [(teacher, config.distillation.fsdp_config) for teacher in setup.teachers.values()]
    if setup.plan.reference and not setup.policy.adapter:
        models.append((setup.policy, config.ref.fsdp_config))
    if setup.scorer.model:
        models.append((setup.scorer.model.source, config.reward.reward_model.fsdp_config))
    itemsize = dtype_there(setup, config.model.dtype).itemsize
    for source, fsdp in models:
        role = "ref" if source is setup.policy else ""
        yield _stored(setup, role, source.parameter_count * itemsize, fsdp, fsdp.param_offload)


def _engine(setup: Setup, held: float) -> float:
    """Its weights and its cache."""
    config, policy = setup.config, setup.policy
    length = _longest_prompt(setup) + config.data.max_response_length
    cached_tokens = min(_local_samples(setup), config.rollout.max_num_seqs) * length
    size = dtype_there(setup, config.rollout.dtype).itemsize
    weights = policy.parameter_count * size
    cache = cached_tokens * policy.cache_elements_per_token * size
    room = max(0, decoding.CACHE_SHARE * (card_bytes() - held - weights)) if setup.on_gpu else cache
    return (weights + min(cache, room)) / config.rollout.tensor_model_parallel_size


def _micro_batch_tokens(setup: Setup, role: str) -> float:
    config, cfg = setup.config, getattr(setup.config, role)
    prompt, response = _longest_prompt(setup), config.data.max_response_length
    sp_size = cfg.ulysses_sequence_parallel_size
    budget = cfg.ppo_max_token_len_per_gpu or default_tokens(role, setup.on_gpu, prompt)
    if not cfg.use_dynamic_bsz:
        summed = (cfg.ppo_micro_batch_size or 0) / setup.ranks
        budget = (cfg.ppo_micro_batch_size_per_gpu or summed / sp_size) * (prompt + response)
    samples = _local_samples(setup) * layouts.of(config, role).tensor
    packed = samples * (response + prompt / config.rollout.n)
    return float(max(min(budget, packed), (prompt + response) / sp_size))


def _longest_prompt(setup: Setup) -> int:
    return any_prompts(setup).longest


def _local_samples(setup: Setup) -> int:
    samples: int = setup.config.data.train_batch_size * setup.config.rollout.n
    return math.ceil(samples / int(setup.ranks))


def _count(module: Any) -> int:
    return sum(each.numel() for each in module.parameters())
