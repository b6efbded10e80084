"""Every setting, the command line, the plan that the settings imply, and the checks between them.

To add a setting, add a field with a docstring: it becomes a flag, an override and a line of
--help. Names, meanings and units are verl's, without its `actor_rollout_ref.` prefix. Batch sizes
count prompts. This file imports no torch, so that --help and a mistyped flag answer at once.

A field's type may say when it has an effect, as in `Annotated[float, only_if("use_kl_loss")]`. That
changes nothing in the run: a user who sets the field in vain gets a warning, or for an `Input` a
refusal.
"""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from picoverl.errors import ConfigError
from picoverl.settings import schema
from picoverl.settings.flags import sweep_command_lines
from picoverl.settings.loader import Command, Loader, fill_wired
from picoverl.settings.schema import Limit
from picoverl.settings.secrets import References
from picoverl.settings.unused import Condition, Input, Run, only_if, unless

CONFIG_DIR = Path(__file__).parent / "configs"
WIRED: Any = "???"  # follows another setting: see configs/wiring.yaml
ASYNC_MODES = ("colocate_async", "separate_async")
BUILT_IN_ESTIMATORS = (
    "gae", "grpo", "grpo_vectorized", "gdpo", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg",
    "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "optimal_token_baseline",
    "tir_optimal_token_baseline", "grpo_batch_std", "rebn",
)  # fmt: skip
BUILT_IN_LOSSES = (
    "vanilla", "gspo", "cispo", "sapo", "gpg", "geo_mean", "dppo_tv", "dppo_kl", "dro", "clip_cov",
    "kl_cov", "sft",
)  # fmt: skip

Count = Annotated[int, Limit("at least 1", lambda n: n >= 1)]
CountOrZero = Annotated[int, Limit("at least 0", lambda n: n >= 0)]
CountOrOff = Annotated[int, Limit("at least 1, or -1", lambda n: n >= 1 or n == -1)]
TopK = Annotated[int, Limit("at least -1", lambda n: n >= -1)]
Positive = Annotated[float, Limit("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Limit("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, Limit("from 0 to 1", lambda x: 0 <= x <= 1)]
Share = Annotated[float, Limit("above 0 and at most 1", lambda x: 0 < x <= 1)]
Betas = Annotated[
    tuple[float, float], Limit("from 0 to below 1", lambda pair: all(0 <= x < 1 for x in pair))
]
InputPath = Annotated[str | None, Input()]
Frequency = int | Literal["after_each_epoch"]
CallSyntax = Literal[
    "hermes", "qwen3_coder", "llama3_json", "glm", "gpt-oss", "mistral", "mistral_json", "gemma4",
    "deepseek_v3", "deepseek_v31", "deepseek_v4", "kimi", "minimax", "seed", "lfm2", "olmo3",
]  # fmt: skip
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Aggregation = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean",
    "seq-mean-token-sum-norm", "prompt-mean-token-mean",
]  # fmt: skip
KLEstimator = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3",
    "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+",
]  # fmt: skip


# Conditions under which a setting has an effect. A first reading can skip them.


def for_estimators(*names: str) -> Condition:
    """Name the built-in estimators that read a field. A custom one may read any field."""
    return unless("algorithm.adv_estimator", *set(BUILT_IN_ESTIMATORS).difference(names))


def for_losses(*names: str) -> Condition:
    """Name the built-in policy losses that read a field. A custom one may read any field."""
    return unless("actor.policy_loss.loss_mode", *set(BUILT_IN_LOSSES).difference(names))


def _uses_rules(run: Run) -> bool:
    """Return whether the built-in rules score, in a run that has no custom scorer."""
    reward_model = run.config.reward.reward_model
    return not reward_model.enable or reward_model.add_rule_reward


HAS_CRITIC = Condition(lambda run: run.plan.critic, "there is no critic")
HAS_REFERENCE = Condition(lambda run: run.plan.reference, "there is no reference")
HAS_OLD_POLICY = Condition(lambda run: run.plan.old_policy_pass, "there is no old-policy pass")
HAS_LORA = Condition(lambda run: run.config.model.has_lora, "there is no LoRA adapter")
HAS_NO_LORA = Condition(
    lambda run: not run.config.model.has_lora, "with LoRA the reference is inside the actor"
)
NEW_ADAPTER = Condition(
    lambda run: run.config.model.lora_rank and not run.config.model.lora_adapter_path,
    "it is for a new adapter, which needs model.lora_rank and no model.lora_adapter_path",
)
ADAM_LIKE = Condition(
    lambda run: re.search("adam|ademamix|muon", run.section.optimizer.lower()),
    lambda run: f"the optimizer is {run.section.optimizer}; use override_optimizer_config",
)
NO_WARMUP_STEPS = Condition(lambda run: run.section.lr_warmup_steps <= 0, "lr_warmup_steps is set")
DECAYS = unless("lr_scheduler_type", "constant")
SCALED_LOSS = unless(
    "loss_agg_mode", "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean",
    "prompt-mean-token-mean",
)  # fmt: skip
CLIPPED_LOSS = for_losses("vanilla", "gspo", "cispo", "geo_mean", "dppo_tv", "dppo_kl", "clip_cov")
DUAL_CLIP = for_losses("vanilla", "dppo_tv", "dppo_kl")
DISCOUNTS = for_estimators("gae", "reinforce_plus_plus", "rebn")
DIVIDES_BY_STD = for_estimators("grpo", "grpo_vectorized", "grpo_passk", "gdpo")
TASK_REWARDS = Condition(
    lambda run: run.config.uses_task_rewards or not run.config.distillation.enabled,
    "distillation.distillation_loss.use_task_rewards is false",
)
TOP_K_LOSS = Condition(
    lambda run: run.config.distillation.top_k, "the loss reads only the sampled token"
)
NO_PPO_BYPASS = Condition(
    lambda run: not (run.section.bypass_mode and run.section.loss_type == "ppo_clip"),
    "ppo_clip's ratio is the importance weight",
)
# An engine that a fork adds may read any of vLLM's settings.
VLLM = Condition(
    lambda run: run.engine not in ("hf", "servers"), lambda run: f"the engine is {run.engine}"
)
VLLM_ON_GPU = Condition(
    lambda run: run.on_gpu if run.engine == "vllm" else VLLM.holds(run), "it is for vLLM on a GPU"
)
CAN_COMPILE = Condition(
    lambda run: run.on_gpu or run.engine != "vllm", "vLLM on a CPU turns compilation off"
)
HAS_TOOLS = Condition(lambda run: run.config.rollout.multi_turn.has_replies, "it has no tools")
SEPARATE_ASYNC = only_if("trainer.v1.trainer_mode", "separate_async")
VALIDATES = only_if("data.val_files")
VAL_SAMPLES = Condition(lambda run: run.config.rollout.val_temperature, "validation is greedy")
VAL_AS_ASKED = Condition(
    lambda run: run.config.rollout.val_temperature or run.section.do_sample is False,
    "the temperature is 0",
)
RANDOM_ORDER = Condition(
    lambda run: run.config.data.shuffle or run.config.data.sampler.path, "data.shuffle is false"
)
CUSTOM_SCORER = only_if("reward.custom_reward_function.path")
NO_CUSTOM_SCORER = unless("reward.custom_reward_function.path")
RULES = Condition(_uses_rules, "no built-in scorer is used")
SCORER_CALLS = Condition(
    lambda run: _uses_rules(run) or CUSTOM_SCORER.holds(run), "only the reward model scores"
)
CLASSIFIER = Condition(
    lambda run: not run.section.server_url,
    "with reward.reward_model.server_url, no model is loaded",
)
NO_PIPELINES = Condition(lambda run: False, "FSDP shards over those ranks, with the same update")
OVERLONG_PENALTY = only_if("reward.reward_kwargs.overlong_buffer_cfg.enable")
HAS_PUBLISHED_SCORE = Condition(
    lambda run: run.config.published.score is not None, "published.score is null"
)


# The settings


@dataclass(frozen=True)
class LoraConfig:
    """How the adapter reaches the engine."""

    merge: bool = False
    """Send the engine W + BA in its own type, and not the adapter itself. It then decodes faster,
    but bfloat16 rounds most of a young adapter away."""


@dataclass(frozen=True)
class MtpConfig:
    """Multi-token prediction, with the head that the model's files hold under mtp."""

    enable: bool = False
    """Load, save and export the head."""
    enable_train: bool = False
    """Train the head on the policy's samples."""
    enable_rollout: bool = False
    """Have vLLM draft tokens with the head. The samples' distribution stays the policy's."""
    detach_encoder: Annotated[bool, only_if("enable_train")] = False
    """Keep the gradient of the head's loss out of the policy."""
    mtp_loss_scaling_factor: Annotated[Positive, only_if("enable_train")] = 0.1
    """The weight of the head's loss."""
    method: Annotated[Literal["mtp"], only_if("enable_rollout")] = "mtp"
    """vLLM's name for this way of drafting."""
    num_speculative_tokens: Annotated[Count, only_if("enable_rollout")] = 1
    """Tokens to draft for each pass of the policy."""

    @property
    def is_mentioned(self) -> bool:
        return self.enable or self.enable_train or self.enable_rollout


@dataclass(frozen=True)
class ModelConfig:
    """The policy. The reference is a frozen copy of it."""

    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model id or folder."""
    dtype: Dtype = "auto"
    """The compute type; master weights stay float32. auto: bfloat16 where the hardware has it.
    float16 rounds eight times less than bfloat16, and scales the loss."""
    head_dtype: Literal["auto", "float32"] = "auto"
    """The type of the output head's product, in the trainer and the engine. auto: as dtype."""
    enable_gradient_checkpointing: bool = True
    """Recompute, in the backward pass, the activations that do not fit in memory."""
    custom_chat_template: str | None = None
    """Jinja text that replaces the tokenizer's chat template."""
    compile: Annotated[bool, CAN_COMPILE] = False
    """torch.compile the blocks of the actor and the critic, once for all lengths."""
    fuse: bool | None = None
    """Fuse the norms, RoPE, the gated activation and the head's statistics, by torch.compile. By
    default, only on a GPU."""
    enable_activation_offload: bool = False
    """Keep activations in host memory until the backward pass needs them."""
    tokenizer_path: str | None = None
    """Where the tokenizer is, if not with the model."""
    override_config: dict[str, Any] = field(default_factory=dict)
    """Changes to the model's config.json, such as max_position_embeddings."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model or a tokenizer."""
    lora_rank: Annotated[CountOrZero, unless("lora_adapter_path")] = 0
    """Freeze the model and train a LoRA adapter of this rank. 0: no LoRA."""
    lora_alpha: Annotated[Positive, NEW_ADAPTER] = 16.0
    """The adapter's change is scaled by lora_alpha / lora_rank."""
    target_modules: Annotated[tuple[str, ...], NEW_ADAPTER] = ("all-linear",)
    """The linear layers to adapt: names such as q_proj, one pattern, or all-linear."""
    exclude_modules: Annotated[tuple[str, ...], NEW_ADAPTER] = ()
    """Layers to leave out of target_modules."""
    target_parameters: Annotated[tuple[str, ...] | None, NEW_ADAPTER] = None
    """Stacked experts' weights to adapt too, such as mlp.experts.gate_up_proj."""
    lora_adapter_path: str | None = None
    """A saved adapter to continue training. It sets the rank, alpha and targets."""
    external_lib: str | None = None
    """A module or a Python file to import first. It may register estimators and losses."""
    lora: Annotated[LoraConfig, HAS_LORA] = LoraConfig()
    mtp: MtpConfig = MtpConfig()

    @property
    def has_lora(self) -> bool:
        return self.lora_rank > 0 or bool(self.lora_adapter_path)


@dataclass(frozen=True)
class FsdpConfig:
    """Where one model's tensors are kept. None of this changes the update."""

    fsdp_size: Annotated[CountOrOff, unless("model_engine", "ddp")] = -1
    """Shard over groups of this many ranks, and replicate between the groups. -1: over all."""
    reshard_after_forward: bool = True
    """false: a block stays gathered until its backward pass. Less traffic, more memory."""
    forward_prefetch: bool = False
    """Gather the next block while this one computes."""
    param_offload: Annotated[bool, unless("offload_policy")] = False
    """Keep the weights in host memory between the model's phases."""
    offload_policy: bool = False
    """FSDP's CPU offload: weights, gradients and the optimizer all stay on the host."""


@dataclass(frozen=True)
class LearnerFsdpConfig(FsdpConfig):
    """Where one model's tensors are kept. None of this changes the update."""

    optimizer_offload: Annotated[bool, unless("offload_policy")] = False
    """Keep the optimizer's state in host memory between updates."""


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer. The schedule advances once per step, not per mini-batch."""

    optimizer: str = "AdamW"
    """A class in optimizer_impl. Muon takes the blocks' matrices, and leaves the rest to AdamW."""
    optimizer_impl: str = "torch.optim"
    """The module, or the Python file, that defines the optimizer."""
    override_optimizer_config: dict[str, Any] | None = None
    """Further arguments for the optimizer, such as momentum."""
    lr: NonNegative = 1e-6
    """The peak learning rate."""
    betas: Annotated[Betas, ADAM_LIKE] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Annotated[Positive, ADAM_LIKE] = 1e-8
    """Added to the root of Adam's second moment."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay."""
    clip_grad: Positive = 1.0
    """Clip the gradient to this norm."""
    lr_scheduler_type: Literal["constant", "cosine", "linear"] = "constant"
    """The schedule after the warm-up."""
    lr_warmup_steps: int = -1
    """Steps of linear warm-up. 0 or less: use lr_warmup_steps_ratio."""
    lr_warmup_steps_ratio: Annotated[Fraction, NO_WARMUP_STEPS] = 0.0
    """The warm-up as a fraction of all steps."""
    min_lr_ratio: Annotated[Fraction, DECAYS] = 0.0
    """The lowest rate of a cosine or linear schedule, as a fraction of lr."""
    min_lr: Annotated[NonNegative, DECAYS] = 0.0
    """That lowest rate as an absolute number. The higher of the two applies."""
    num_cycles: Annotated[Positive, unless("lr_scheduler_type", "constant", "linear")] = 0.5
    """Periods of the cosine. 0.5 falls once."""
    zero_indexed_step: bool = True
    """Count the schedule from 0, so that a warm-up's first step has rate 0."""

    @property
    def is_default_optimizer(self) -> bool:
        is_adamw = (self.optimizer_impl, self.optimizer) == ("torch.optim", "AdamW")
        return is_adamw and not self.override_optimizer_config


class Layout(NamedTuple):
    """The sizes of one model's parallel axes. FSDP shards over the ranks that they leave."""

    tensor: int = 1
    expert: int = 1
    replicate: int = 1

    @property
    def expert_group_size(self) -> int:
        """Return the ranks that split the experts. A tensor-parallel group splits them too."""
        return math.lcm(self.expert, self.tensor)

    @property
    def splits_blocks(self) -> bool:
        return self.tensor > 1 or self.expert > 1


@dataclass(frozen=True)
class RouterReplayConfig:
    """Routing replay, for an actor that is a mixture of experts."""

    mode: Literal["disabled", "R2", "R3"] = "disabled"
    """R2: the update uses the old-policy pass's experts. R3: both use the engine's."""


@dataclass(frozen=True)
class OffloadConfig:
    """What the sections of all three of verl's other back ends have in common."""

    param_offload: bool = False
    """As in fsdp_config."""
    optimizer_offload: bool = False
    """As in fsdp_config."""


@dataclass(frozen=True)
class MegatronConfig(OffloadConfig):
    """The layout under model_engine=megatron."""

    tensor_model_parallel_size: Count = 1
    """Ranks that split each block's matrices."""
    expert_model_parallel_size: Count = 1
    """Ranks that split the experts."""
    context_parallel_size: Count = 1
    """As ulysses_sequence_parallel_size."""
    pipeline_model_parallel_size: Annotated[Count, NO_PIPELINES] = 1
    """There are no pipelines: FSDP shards over those ranks, which gives the same update."""
    router_replay: RouterReplayConfig = RouterReplayConfig()


@dataclass(frozen=True)
class VeomniConfig(OffloadConfig):
    """The layout under model_engine=veomni."""

    expert_parallel_size: Count = 1
    """Ranks that split the experts."""
    ulysses_parallel_size: Count = 1
    """As ulysses_sequence_parallel_size."""
    fsdp_size: CountOrOff = -1
    """As in fsdp_config."""
    enable_fsdp_offload: bool = False
    """As offload_policy in fsdp_config."""
    router_replay: RouterReplayConfig = RouterReplayConfig()


@dataclass(frozen=True)
class TorchtitanConfig(OffloadConfig):
    """The layout under model_engine=torchtitan."""

    tensor_parallel_size: Count = 1
    """Ranks that split each block's matrices."""
    expert_parallel_size: Count = 1
    """Ranks that split the experts."""
    context_parallel_size: Count = 1
    """As ulysses_sequence_parallel_size."""
    pipeline_parallel_size: Annotated[Count, NO_PIPELINES] = 1
    """There are no pipelines: FSDP shards over those ranks, which gives the same update."""
    data_parallel_replicate_size: Count = 1
    """Copies of the sharded model."""
    data_parallel_shard_size: CountOrOff = 1
    """Ranks that FSDP shards over. 1 or -1: those that the other sizes leave."""


@dataclass(frozen=True)
class EngineSections:
    """A model's parallel layout, under each value of model_engine that has one."""

    megatron: MegatronConfig = MegatronConfig()
    veomni: VeomniConfig = VeomniConfig()
    torchtitan: TorchtitanConfig = TorchtitanConfig()


@dataclass(frozen=True)
class UpdateConfig(EngineSections):
    """What the actor's and the critic's updates have in common."""

    ppo_mini_batch_size: Count = 256
    """Prompts per optimizer step."""
    ppo_epochs: Count = 1
    """Passes over each step's batch."""
    shuffle: bool = False
    """Shuffle the groups into new mini-batches in each of those passes."""
    loss_agg_mode: Aggregation = "token-mean"
    """How per-token losses become one number. prompt-mean-token-mean gives each prompt the same
    weight, and shares that equally among the tokens of its samples."""
    loss_scale_factor: Annotated[Positive | None, SCALED_LOSS] = None
    """The divisor of seq-mean-token-sum-norm. null: data.max_response_length."""
    use_dynamic_bsz: bool = True
    """Fill micro-batches to a token budget. false: to a fixed number of samples."""
    ppo_max_token_len_per_gpu: Annotated[Count | None, only_if("use_dynamic_bsz")] = None
    """Packed tokens in a micro-batch. null: on a GPU 16384 for the actor and 32768 for the
    critic; on a CPU the longest prompt plus 512, or more if the prompts share a long prefix."""
    ppo_micro_batch_size_per_gpu: Annotated[Count | None, unless("use_dynamic_bsz")] = None
    """Samples in a micro-batch, when use_dynamic_bsz is false."""
    ppo_micro_batch_size: Annotated[Count | None, unless("use_dynamic_bsz")] = None
    """Samples in a micro-batch, summed over the ranks."""
    ulysses_sequence_parallel_size: Count = 1
    """Ranks that split the tokens of each micro-batch between them. For long responses."""
    optim: OptimConfig = OptimConfig()


@dataclass(frozen=True)
class PolicyLossConfig:
    """The policy loss, and the settings of particular losses."""

    loss_mode: Annotated[str, TASK_REWARDS] = "vanilla"
    """A loss registered in algos.py: vanilla, gspo, cispo, sapo, gpg, geo_mean, dppo_tv,
    dppo_kl, dro, clip_cov, kl_cov, sft, or your own."""
    clip_cov_ratio: Annotated[Share, for_losses("clip_cov")] = 0.0002
    """clip_cov: the fraction of tokens to drop."""
    clip_cov_lb: Annotated[float, for_losses("clip_cov")] = 1.0
    """clip_cov: only tokens with a covariance above this are dropped."""
    clip_cov_ub: Annotated[float, for_losses("clip_cov")] = 5.0
    """clip_cov: only tokens with a covariance below this are dropped."""
    kl_cov_ratio: Annotated[Share, for_losses("kl_cov")] = 0.0002
    """kl_cov: the fraction of tokens to penalise."""
    ppo_kl_coef: Annotated[NonNegative, for_losses("kl_cov")] = 0.1
    """kl_cov: the penalty's weight."""
    dro_beta: Annotated[Positive | None, for_losses("dro")] = None
    """dro: the weight of the squared log-ratio. Required for that loss."""


@dataclass(frozen=True)
class CheckpointConfig:
    """How checkpoints are written."""

    async_save: bool = False
    """Copy the state to host memory and write it while training goes on."""


@dataclass(frozen=True)
class ActorConfig(UpdateConfig):
    """The policy's update."""

    clip_ratio: Annotated[Positive, CLIPPED_LOSS] = 0.2
    """PPO's clip range, on both sides."""
    clip_ratio_low: Annotated[Positive | None, CLIPPED_LOSS] = WIRED
    """The range below 1. null: clip_ratio."""
    clip_ratio_high: Annotated[Positive | None, CLIPPED_LOSS] = WIRED
    """The range above 1. null: clip_ratio."""
    clip_ratio_c: Annotated[float, Limit("above 1", lambda x: x > 1), DUAL_CLIP] = 3.0
    """Dual clip: the largest ratio that counts where the advantage is negative. The dppo losses
    cap their importance weight with it, at 20 by default."""
    tau_pos: Annotated[Positive, for_losses("sapo")] = 1.0
    """sapo: the gate's temperature for positive advantages."""
    tau_neg: Annotated[Positive, for_losses("sapo")] = 1.05
    """sapo: the gate's temperature for negative advantages."""
    entropy_coeff: float = 0.0
    """The weight of the entropy bonus."""
    use_kl_loss: bool = False
    """Add the KL to the reference to the loss."""
    kl_loss_coef: Annotated[NonNegative, only_if("use_kl_loss")] = 0.001
    """The weight of that KL."""
    kl_loss_type: Annotated[KLEstimator, only_if("use_kl_loss")] = "low_var_kl"
    """That KL's estimator. A trailing + keeps the value and takes k2's gradient."""
    mask_truncated_completions: bool = False
    """Leave samples that were cut off out of the loss. They still count in their group."""
    freeze_vision_tower: bool = False
    """Do not train the vision tower, even if the data has images or video."""
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    fsdp_config: LearnerFsdpConfig = LearnerFsdpConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()


@dataclass(frozen=True)
class RefConfig(EngineSections):
    """The frozen reference. It exists only when a KL term is on."""

    log_prob_max_token_len_per_gpu: Count | None = WIRED
    """Packed tokens in a micro-batch of the reference's pass."""
    ulysses_sequence_parallel_size: Count = WIRED
    """As actor.ulysses_sequence_parallel_size."""
    fsdp_config: Annotated[FsdpConfig, HAS_NO_LORA] = FsdpConfig()


@dataclass(frozen=True)
class CriticModelConfig:
    """The critic's starting point."""

    path: str = WIRED
    """A language model, or a one-label classifier whose head is kept. Its vocabulary must be
    the policy's."""
    enable_gradient_checkpointing: bool = True
    """As model.enable_gradient_checkpointing."""
    enable_activation_offload: bool = False
    """As model.enable_activation_offload."""
    override_config: dict[str, Any] = field(default_factory=dict)
    """As model.override_config."""
    trust_remote_code: bool = WIRED
    """As model.trust_remote_code."""


@dataclass(frozen=True)
class CriticConfig(UpdateConfig):
    """The value function and its update."""

    enable: bool | None = None
    """Whether there is a critic. null: if the advantage estimator reads values, as gae does."""
    cliprange_value: Positive = 0.5
    """How far a value may move from its rollout-time value and still lower the loss."""
    model: CriticModelConfig = field(default_factory=CriticModelConfig)
    fsdp: LearnerFsdpConfig = LearnerFsdpConfig()
    optim: OptimConfig = OptimConfig(lr=1e-5)


@dataclass(frozen=True)
class ValSamplingConfig:
    """Sampling for validation."""

    n: Count = 1
    """Samples per prompt."""
    do_sample: Annotated[bool | None, VAL_AS_ASKED] = None
    """false: greedy. null: true if the temperature is above 0."""
    temperature: Annotated[NonNegative | None, unless("do_sample", False)] = None
    """0 is greedy. null: rollout.temperature if n is above 1 or do_sample is true, else 0."""
    top_k: Annotated[TopK, VAL_SAMPLES] = -1
    """Sample among the k likeliest tokens. -1 or 0: all."""
    top_p: Annotated[Share, VAL_SAMPLES] = 1.0
    """Sample among the likeliest tokens that make up this probability."""


@dataclass(frozen=True)
class EngineKwargsConfig:
    """Settings that are passed to the engine as they are."""

    vllm: Annotated[dict[str, Any], VLLM] = field(default_factory=dict)
    """Further arguments of vllm.LLM, as in rollout.engine_kwargs.vllm.block_size=32."""


@dataclass(frozen=True)
class EnvironmentConfig:
    """A game, a simulated user or a sandbox. Each sample gets a new instance."""

    path: InputPath = None
    """The Python file that defines the environment."""
    name: Annotated[str, only_if("path")] = "Environment"
    """The class. Its step(message) returns an observation, a reward, and whether it is done."""
    call_reset: bool | None = None
    """Call its reset before the first turn, and add any text from that to the prompt. null: if it
    has one."""
    max_concurrent: Annotated[Count | None, only_if("path")] = None
    """Instances that are open at once on a rank, as for a server with few places. null: any."""
    seed_bits: Annotated[Count, only_if("path")] = 31
    """Its seed is below 2 to this power. Version 0.1.0 gave 62 bits, which NumPy refuses."""


@dataclass(frozen=True)
class MultiTurnConfig:
    """Conversations. data.max_response_length counts all turns and observations together."""

    enable: bool = False
    """Let tools or an environment answer the model."""
    function_tool_path: InputPath = None
    """A Python file whose public functions are the tools."""
    tool_config_path: InputPath = None
    """verl's YAML file of tool classes."""
    format: Annotated[Literal["auto", CallSyntax], HAS_TOOLS] = "auto"
    """The syntax of a tool call. auto: the one that the chat template writes."""
    max_assistant_turns: Count | None = None
    """The most turns that the model takes. null: until the tokens run out."""
    max_user_turns: Count | None = None
    """The most times that tools or the environment answer the model."""
    max_turn_length: Count | None = None
    """Tokens in one turn of the model. A turn that is cut off there is still answered."""
    max_parallel_calls: Annotated[Count | None, HAS_TOOLS] = None
    """Tool calls in one turn. Further ones get an error as their reply. null: all are made."""
    max_tool_response_length: Annotated[Count | None, HAS_TOOLS] = None
    """The most characters in a tool's reply. null: a reply is cut only if it does not fit."""
    tool_response_truncate_side: Annotated[Literal["left", "right", "middle"], HAS_TOOLS] = "middle"
    """Where to cut a longer reply."""
    timeout: Positive = 30.0
    """The time limit for a call of a tool or of the environment, in seconds."""
    isolation: Literal["thread", "process"] = "thread"
    """Where those calls run. process: in a separate worker process for each conversation."""
    environment: EnvironmentConfig = EnvironmentConfig()

    @property
    def has_replies(self) -> bool:
        """Return whether tools or an environment are named to answer the model."""
        return bool(self.function_tool_path or self.tool_config_path or self.environment.path)


@dataclass(frozen=True)
class AgentConfig:
    """A program with its own loop. It calls the policy at an OpenAI-compatible address."""

    path: InputPath = None
    """The Python file that defines the agent's function."""
    name: Annotated[str, only_if("path")] = "run"
    """The function. It is called once an episode, with base_url, and returns the score."""
    timeout: Annotated[Positive, only_if("path")] = 600.0
    """Seconds that an episode may take, not counting its waits for the model."""
    max_calls: Annotated[Count | None, only_if("path")] = None
    """Calls of the model that an episode may make. null: any number."""
    max_concurrent: Annotated[Count, only_if("path")] = 64
    """Episodes that are open at once on a rank."""


@dataclass(frozen=True)
class RolloutConfig:
    """Generation. From the model's generation_config.json only the stop ids are used."""

    name: Literal["auto", "vllm", "hf", "sglang"] | str = "auto"
    """A key of ENGINES in rollout.py. hf is built in. auto: vllm where it has real kernels."""
    server_urls: tuple[str, ...] = ()
    """Addresses of running servers of that engine, to use in place of an engine in each rank."""
    enable_rollout_routing_replay: bool = False
    """The engine reports the experts that it chose, for router_replay.mode=R3."""
    mode: Literal["async"] = "async"
    """verl's name for how requests reach the engine. It has no other value."""
    n: Count = 1
    """Samples per prompt."""
    temperature: NonNegative = 1.0
    """The policy's temperature, in the engine and in every log-probability."""
    top_k: TopK = -1
    """Sample among the k likeliest tokens, at most 64. The loss scores that filtered policy. -1 or
    0: all."""
    top_p: Share = 1.0
    """Sample among the likeliest of those that make up this probability. It needs top_k."""
    stop: tuple[str, ...] = ()
    """A turn also ends on the token that completes one of these texts."""
    ignore_eos: bool = False
    """Generate data.max_response_length tokens, whatever they are. For benchmarks."""
    dtype: Dtype = WIRED
    """The engine's compute type."""
    quantization: Literal["fp8"] | None = None
    """Round the engine's weights, and not the trainer's. It needs rollout correction."""
    max_num_seqs: Count = 256
    """Samples that an engine decodes at once."""
    max_num_batched_tokens: Annotated[Count | None, VLLM] = None
    """vLLM: tokens in one of its passes. null: vLLM's default."""
    log_prob_max_token_len_per_gpu: Annotated[Count | None, HAS_OLD_POLICY] = WIRED
    """Packed tokens in a micro-batch of the old-policy pass."""
    max_logprob_gap: Positive = 0.5
    """End the run if the engine's and the trainer's log-probabilities differ by more than this
    on average. Rounding in bfloat16 gives 0.02 to 0.1."""
    tensor_model_parallel_size: Count = 1
    """vLLM: ranks that share one engine."""
    expert_parallel_size: Annotated[Count, VLLM] = 1
    """vLLM: 1, or the size above, to give each of those ranks whole experts."""
    gpu_memory_utilization: Annotated[Share, VLLM_ON_GPU] = 0.5
    """vLLM on a GPU: the fraction of the GPU's total memory that it takes while it generates."""
    enforce_eager: Annotated[bool, VLLM_ON_GPU] = False
    """vLLM on a GPU: no compilation and no CUDA graphs."""
    limit_images: Count | None = None
    """The most images in a prompt. null: as many as any row has."""
    nnodes: Annotated[CountOrZero, SEPARATE_ASYNC] = 0
    """separate_async: the last nnodes times n_gpus_per_node ranks only generate."""
    n_gpus_per_node: Annotated[Count | None, SEPARATE_ASYNC] = None
    """separate_async: generating ranks per machine. null: as many as the trainer has."""
    val_kwargs: Annotated[ValSamplingConfig, VALIDATES] = ValSamplingConfig()
    multi_turn: Annotated[MultiTurnConfig, only_if("multi_turn.enable")] = MultiTurnConfig()
    agent: AgentConfig = AgentConfig()
    engine_kwargs: EngineKwargsConfig = field(default_factory=EngineKwargsConfig)

    @property
    def is_filtered(self) -> bool:
        """Return whether training samples among only the likeliest tokens."""
        return self.top_k > 0 or self.top_p < 1

    @property
    def val_temperature(self) -> float:
        """Return the temperature of validation, where 0 means greedy."""
        val = self.val_kwargs
        if val.do_sample is False:
            return 0.0
        if val.temperature is not None:
            return val.temperature
        if val.n > 1 or val.do_sample:
            return self.temperature
        return 0.0


@dataclass(frozen=True)
class CustomClassConfig:
    """A data set written in Python."""

    path: str | None = None
    """The Python file that defines the data set."""
    name: str | None = None
    """The class. It is called with data_files, tokenizer and config, and gives rows by index."""


@dataclass(frozen=True)
class SamplerConfig:
    """A curriculum: a class that chooses each batch's rows, or a rule that retires solved ones."""

    path: str | None = None
    """The Python file that defines the sampler."""
    name: Annotated[str, only_if("path")] = "Sampler"
    """The class. It may take rows and seed, and its sample(step, size) returns row indices."""
    retire_pass_rate: Share | None = None
    """Never draw a prompt again once this share of a group of its samples has passed. The run ends
    if no prompt is left."""
    pass_metric: Annotated[str, only_if("retire_pass_rate")] = "acc"
    """A sample passes if this is at least 1: acc, score, reward, or a scorer's key."""

    @property
    def follows_epochs(self) -> bool:
        """Return whether the batches are the default ones, which no score can change."""
        return not (self.path or self.retire_pass_rate)


@dataclass(frozen=True)
class DataConfig:
    """Prompts."""

    train_files: tuple[str, ...] = ()
    """Parquet, JSON Lines, JSON, CSV or TSV files; globs; folders; or hub data set ids."""
    val_files: tuple[str, ...] = ()
    """As train_files, for validation. Empty: no validation."""
    encoding: str | None = None
    """The encoding of text files without a byte-order mark, such as cp1252. null: UTF-8."""
    train_max_samples: CountOrOff = -1
    """Use only this many training rows: a random choice with data.shuffle, else the first."""
    val_max_samples: Annotated[CountOrOff, VALIDATES] = -1
    """As train_max_samples, for validation."""
    train_batch_size: Count = 1024
    """Prompts per step."""
    gen_batch_size: Annotated[Count | None, only_if("algorithm.filter_groups.enable")] = None
    """Prompts in each batch that algorithm.filter_groups draws. null: train_batch_size."""
    max_prompt_length: Count = 512
    """The most tokens in a prompt, with its chat template."""
    max_response_length: Count = 512
    """The most tokens in a response."""
    filter_overlong_prompts: bool = False
    """Drop the prompts that are longer than max_prompt_length."""
    truncation: Annotated[
        Literal["error", "left", "right", "middle"], unless("filter_overlong_prompts")
    ] = "error"
    """Where to cut an overlong prompt that is not dropped."""
    shuffle: bool = True
    """Take the prompts in a new random order each epoch."""
    seed: Annotated[int | None, RANDOM_ORDER] = None
    """The seed of that order. null: trainer.seed."""
    prompt_key: str = "prompt"
    """The column with the prompt: text, or a list of messages."""
    messages_key: str | None = None
    """A column of complete conversations. With it the run is SFT on the assistant's turns."""
    tools_key: str | None = "tools"
    """The column with the tools that a row's prompt shows. null: there is none."""
    enable_thinking_key: str | None = "enable_thinking"
    """The column with a row's value of the chat template's enable_thinking. null: there is none."""
    drop_earlier_reasoning: bool = False
    """Let the chat template leave out the reasoning of the assistant's turns within a prompt.
    false: such a prompt is refused."""
    continue_final_message: bool | None = None
    """If a prompt's last message is the assistant's, have the model continue it. false: a new turn
    opens after it. null: such a prompt is refused."""
    answer_key: str = "reward_model.ground_truth"
    """The column with the right answer. A dot reaches into a nested column."""
    reward_fn_key: str = "data_source"
    """The column that names the scorer."""
    default_source: str | None = None
    """The scorer for rows that name none, such as gsm8k or math."""
    system_prompt: str | None = None
    """A system message for prompts that have none."""
    prompt_suffix: str | None = None
    """An instruction to add, after a space, to each prompt's last user message."""
    apply_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments of the chat template, such as enable_thinking."""
    image_key: str | None = "images"
    """The column with an image for each <image> in the prompt. null: there is none."""
    video_key: str | None = "videos"
    """As image_key, for <video>."""
    audio_key: str | None = "audios"
    """As image_key, for <audio>."""
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments of the model's processor, such as a size for images."""
    custom_cls: CustomClassConfig = CustomClassConfig()
    sampler: SamplerConfig = SamplerConfig()


@dataclass(frozen=True)
class CustomRewardConfig:
    """A custom scorer, for every data source."""

    path: str | None = None
    """The Python file that defines the scorer."""
    name: Annotated[str | tuple[str, ...], only_if("path")] = "compute_score"
    """The function, or several whose scores are summed. It gets arguments by their names."""
    reward_kwargs: Annotated[dict[str, Any], only_if("path")] = field(default_factory=dict)
    """Further keyword arguments for the function."""


@dataclass(frozen=True)
class RewardManagerConfig:
    """How the custom scorer is called."""

    name: Literal["naive", "dapo", "rate_limited", "group", "batch"] = "naive"
    """group: once per prompt, with lists. batch: once, with lists. The others: once per sample.
    rate_limited calls a plain function concurrently, as if it were async."""


@dataclass(frozen=True)
class SandboxConfig:
    """A Sandbox Fusion service, which scores codecontests, apps, codeforces and taco."""

    url: str | None = None
    """The sandbox's address, with /run_code."""
    max_concurrent: Annotated[Count, only_if("url")] = 64
    """The most requests in flight, over all ranks."""
    memory_limit_mb: Annotated[Count, only_if("url")] = 1024
    """The memory limit of each program."""


@dataclass(frozen=True)
class RewardModelConfig:
    """A frozen sequence classifier as the scorer, or a served model for the custom one to call."""

    enable: bool = False
    """Score with the reward model."""
    model_path: InputPath = None
    """A model id or folder. Samples are encoded with that model's tokenizer and chat template."""
    server_url: InputPath = None
    """A running `vllm serve` of that model, such as http://localhost:8000. The custom scorer then
    gets reward_router_address and reward_model_tokenizer, and no classifier is loaded."""
    label: Annotated[str | None, CLASSIFIER] = None
    """For a model with several labels: the one whose probability is the score."""
    weight: Annotated[float, CLASSIFIER] = 1.0
    """The weight of the reward model's score."""
    truncation: Annotated[Literal["error", "left"], CLASSIFIER] = "error"
    """For a sample longer than the model's context. error: limits that allow one are refused. left:
    it loses its start."""
    add_rule_reward: Annotated[bool, NO_CUSTOM_SCORER] = False
    """Add the data source's built-in score. A custom function's is always added."""
    micro_batch_size_per_gpu: Annotated[Count, CLASSIFIER] = 16
    """Samples in a micro-batch of the reward model."""
    trust_remote_code: bool = False
    """As model.trust_remote_code."""
    fsdp_config: Annotated[FsdpConfig, CLASSIFIER] = FsdpConfig()

    @property
    def is_served(self) -> bool:
        return self.enable and bool(self.server_url)

    @property
    def is_classifier(self) -> bool:
        return self.enable and not self.server_url


@dataclass(frozen=True)
class OverlongConfig:
    """DAPO's penalty for training responses that come near the length limit."""

    enable: bool = False
    """Apply DAPO's penalty for overlong responses."""
    len: Count = 128
    """The penalty grows linearly over this many tokens before max_resp_len."""
    penalty_factor: NonNegative = 1.0
    """The penalty at max_resp_len."""


@dataclass(frozen=True)
class RewardShapingConfig:
    """Changes to the score."""

    max_resp_len: Count = WIRED
    """The length at which the overlong penalty is full."""
    overlong_buffer_cfg: OverlongConfig = OverlongConfig()


@dataclass(frozen=True)
class RewardConfig:
    """Scoring."""

    num_workers: Annotated[CountOrZero, SCORER_CALLS] = 8
    """Scoring processes for each rank. 0: score in the rank itself, with no time limit, as a
    debugger or a scorer that uses the GPU needs."""
    timeout: Annotated[Positive, SCORER_CALLS, only_if("num_workers")] = 60.0
    """The time limit for scoring a sample, in seconds."""
    timeout_score: float | None = None
    """The score of a sample whose scorer, environment or agent runs out of time. null: the sample
    is left out of the baseline and the loss."""
    max_retries: CountOrZero = 3
    """Retries of a call that raises, after pauses of 1, 2, 4... seconds. A service's rate limit is
    waited out, and uses none."""
    error_score: float | None = None
    """The score of a sample whose scorer fails on every retry, or whose environment or agent
    raises. null: a scorer's error ends the run, but under rate_limited, and for an environment or
    an agent, the sample is left out of the baseline and the loss."""
    max_concurrent: Annotated[Count, CUSTOM_SCORER] = 64
    """The most calls of an async scorer in flight, over all ranks."""
    max_rpm: Annotated[Positive | None, CUSTOM_SCORER] = None
    """The most calls of a custom scorer per minute, evenly spaced, over all ranks."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each custom function. Empty: all 1."""
    gsm8k_method: Annotated[Literal["value", "strict", "first"], NO_CUSTOM_SCORER, RULES] = "value"
    """value compares numbers. For comparing curves, strict is verl's string match, and first is
    that of verl up to 0.4.0, which took the first answer and not the last."""
    custom_reward_function: CustomRewardConfig = field(default_factory=CustomRewardConfig)
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_model: Annotated[RewardModelConfig, only_if("reward_model.enable")] = RewardModelConfig()
    reward_kwargs: Annotated[RewardShapingConfig, OVERLONG_PENALTY] = RewardShapingConfig()
    sandbox_fusion: Annotated[SandboxConfig, NO_CUSTOM_SCORER] = SandboxConfig()


@dataclass(frozen=True)
class KLControlConfig:
    """The weight of the KL in the reward."""

    type: Literal["fixed", "adaptive"] = "fixed"
    """adaptive steers the KL towards target_kl."""
    kl_coef: NonNegative = 0.001
    """The weight, or its first value."""
    target_kl: Annotated[Positive, unless("type", "fixed")] = 0.1
    """The target KL per token."""
    horizon: Annotated[Count, unless("type", "fixed")] = 10000
    """Samples over which the weight changes by about a fifth at most."""


@dataclass(frozen=True)
class RolloutCorrectionConfig:
    """Corrections for the gap between the engine's policy and the trainer's."""

    rollout_is: Annotated[Literal["token", "sequence"] | None, NO_PPO_BYPASS] = None
    """Weight the policy loss by trainer/engine probability ratios, at this level."""
    rollout_is_threshold: Annotated[float | str, NO_PPO_BYPASS, only_if("rollout_is")] = 2.0
    """A number caps the weights. low_high, as in 0.5_2.0, zeroes those outside the band."""
    rollout_is_batch_normalize: Annotated[bool, NO_PPO_BYPASS, only_if("rollout_is")] = False
    """Scale the weights to a mean of 1."""
    rollout_rs: str | None = None
    """Comma-separated rejection rules: token_, seq_sum_, seq_mean_ or seq_max_ + k1, k2 or k3."""
    rollout_rs_threshold: Annotated[float | str | None, only_if("rollout_rs")] = None
    """One threshold for each rule, or one for all. k1 takes low_high, on engine/trainer."""
    bypass_mode: bool = False
    """Take the engine's log-probabilities as the old policy, and skip the old-policy pass."""
    loss_type: Annotated[Literal["ppo_clip", "reinforce"], only_if("bypass_mode")] = "ppo_clip"
    """The policy loss in bypass mode."""


@dataclass(frozen=True)
class FilterGroupsConfig:
    """DAPO's dynamic sampling."""

    enable: bool = False
    """Replace the groups whose rewards are all equal with new ones."""
    metric: Annotated[str, only_if("enable")] = "reward"
    """What must differ: reward (with any per-token rewards), score (before the overlong penalty),
    acc, or a scorer's key."""
    max_num_gen_batches: Annotated[int, only_if("enable")] = 0
    """The most batches to draw per step. 0 or less: an epoch's worth, and at least 10."""


@dataclass(frozen=True)
class AlgorithmConfig:
    """How scores become advantages."""

    adv_estimator: Annotated[str, TASK_REWARDS] = "gae"
    """An estimator registered in algos.py: gae, grpo, grpo_batch_std, gdpo, grpo_passk, rloo, opo,
    gpg, remax, reinforce_plus_plus, reinforce_plus_plus_baseline, optimal_token_baseline, rebn, or
    your own."""
    gamma: Annotated[Fraction, TASK_REWARDS, DISCOUNTS] = 1.0
    """The discount: per token in gae and reinforce_plus_plus, and per turn in rebn."""
    lam: Annotated[Fraction, TASK_REWARDS, for_estimators("gae")] = 1.0
    """GAE's lambda."""
    norm_adv_by_std_in_grpo: Annotated[bool, TASK_REWARDS, DIVIDES_BY_STD] = True
    """Divide by the group's standard deviation. false gives Dr. GRPO."""
    gdpo_reward_keys: Annotated[tuple[str, ...], TASK_REWARDS, for_estimators("gdpo")] = ()
    """gdpo: the keys of the scorer's result to normalise one by one."""
    gdpo_reward_weights: Annotated[tuple[float, ...], TASK_REWARDS, for_estimators("gdpo")] = ()
    """gdpo: their weights. Empty: all 1."""
    use_kl_in_reward: bool = False
    """Subtract the KL to the reference from each token's reward."""
    kl_penalty: Annotated[KLEstimator, only_if("use_kl_in_reward")] = "kl"
    """That KL's estimator."""
    kl_ctrl: Annotated[KLControlConfig, only_if("use_kl_in_reward")] = KLControlConfig()
    rollout_correction: RolloutCorrectionConfig = RolloutCorrectionConfig()
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()


@dataclass(frozen=True)
class DistillationLossConfig:
    """How the student is drawn towards its teacher."""

    loss_mode: KLEstimator | Literal["forward_kl_topk", "reverse_kl_topk"] = "k3"
    """An estimator of KL(student, teacher) on the sampled token. Over the teacher's likeliest
    tokens, reverse_kl_topk is that KL, and forward_kl_topk is KL(teacher, student)."""
    topk: Annotated[Count, TOP_K_LOSS] = 32
    """The topk losses: the number of the teacher's likeliest tokens."""
    use_task_rewards: bool = True
    """Add this to the policy loss. false: there is no policy loss, and no scorer is needed."""
    distillation_loss_coef: Annotated[NonNegative, TASK_REWARDS] = 1.0
    """The weight of the distillation loss beside the policy loss."""
    loss_max_clamp: Positive | None = None
    """Limit each token's loss to this size."""
    log_prob_min_clamp: Annotated[float | None, TOP_K_LOSS] = None
    """The topk losses: a floor under both models' log-probabilities."""
    use_policy_gradient: bool = False
    """Take minus the KL as each token's advantage, instead of following the KL's own gradient."""
    policy_loss_mode: Annotated[str, only_if("use_policy_gradient")] = "vanilla"
    """The policy loss for those advantages."""
    clip_ratio: Annotated[Positive, only_if("use_policy_gradient")] = 0.2
    """That loss's clip range, on both sides."""
    clip_ratio_low: Annotated[Positive | None, only_if("use_policy_gradient")] = WIRED
    """The range below 1."""
    clip_ratio_high: Annotated[Positive | None, only_if("use_policy_gradient")] = WIRED
    """The range above 1."""


@dataclass(frozen=True)
class DistillationConfig:
    """On-policy distillation: frozen teachers score each token that the policy samples."""

    enabled: bool = False
    """Train the policy towards the teachers."""
    teacher_models: Annotated[dict[str, Any], Input()] = field(default_factory=dict)
    """Teachers under names of your choice, as in teacher_models.maths.model_path=PATH. With
    several, each also needs a key: the value of teacher_key in its rows."""
    teacher_key: str = "data_source"
    """The column that chooses a row's teacher."""
    log_prob_max_token_len_per_gpu: Count | None = WIRED
    """Packed tokens in a micro-batch of a teacher's pass."""
    distillation_loss: DistillationLossConfig = DistillationLossConfig()
    fsdp_config: FsdpConfig = FsdpConfig()

    @property
    def top_k(self) -> int:
        """Return how many of the teacher's likeliest tokens the loss reads, which may be 0."""
        loss = self.distillation_loss
        if self.enabled and loss.loss_mode.endswith("topk"):
            return loss.topk
        return 0


@dataclass(frozen=True)
class AsyncConfig:
    """Generation runs ahead. Unfinished responses continue under the next weights."""

    num_warmup_batches: NonNegative = 1.0
    """Batches of prompts that are in flight besides the one that a step takes."""


@dataclass(frozen=True)
class SeparateAsyncConfig(AsyncConfig):
    """Further ranks generate, while the others train."""

    parameter_sync_step: Count = 4
    """Mini-batches per step: data.train_batch_size divided by actor.ppo_mini_batch_size."""


@dataclass(frozen=True)
class StalenessConfig:
    """How old the samples of an asynchronous run may be."""

    max_off_policy_threshold: Count | None = 8
    """The most steps from a group's launch to its training, counting both. null: no limit."""
    max_off_policy_strategy: Literal["drop", "wait"] = "wait"
    """drop: a new prompt replaces a group past that limit. wait: the step waits for it."""


@dataclass(frozen=True)
class ScheduleConfig:
    """When samples are generated."""

    trainer_mode: str = "sync"
    """sync, colocate_async, separate_async, or a key of SCHEDULES in train_ppo.py."""
    colocate_async: Annotated[AsyncConfig, only_if("trainer_mode", "colocate_async")] = (
        AsyncConfig()
    )
    separate_async: Annotated[SeparateAsyncConfig, SEPARATE_ASYNC] = SeparateAsyncConfig()
    sampler: Annotated[StalenessConfig, unless("trainer_mode", "sync")] = StalenessConfig()


@dataclass(frozen=True)
class TrainerConfig:
    """The run."""

    seed: int = 0
    """Decides the data order, every sample, and a new critic head."""
    total_epochs: Annotated[Count, unless("total_training_steps")] = 30
    """Passes over the training prompts."""
    total_training_steps: Count | None = None
    """Steps. If set, it replaces total_epochs."""
    critic_warmup: CountOrZero = 0
    """The first step that updates the actor. Steps count from 1."""
    max_skipped_updates: Count = 3
    """End the run after this many non-finite gradients in a row."""
    val_before_train: Annotated[bool, VALIDATES] = True
    """Validate at step 0."""
    test_freq: Annotated[Frequency, VALIDATES] = -1
    """Validate every this many steps, as well as after the last. 0 or less: only then."""
    val_only: bool = False
    """Validate the checkpoint that would be resumed, else hf/, else model.path; and stop."""
    metric_for_best_model: str | None = None
    """A validation metric. The model with its best value so far is kept in best/."""
    greater_is_better: Annotated[bool | None, only_if("metric_for_best_model")] = None
    """Whether a higher value of that metric is better. null: as the metric's name implies."""
    project_name: str = "picoverl"
    """Part of the default run folder's name."""
    experiment_name: str = "run"
    """Part of the default run folder's name."""
    default_local_dir: str | None = WIRED
    """The run folder. null: a fresh one under checkpoints/."""
    rollout_data_dir: Annotated[str | None, unless("val_only")] = None
    """A folder for each step's samples."""
    export_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the final model in hf/. The weights that LoRA has changed stay float32."""
    validation_data_dir: Annotated[str | None, VALIDATES] = None
    """A folder for each validation's samples."""
    logger: tuple[Literal["console", "tensorboard", "wandb"], ...] = ("console",)
    """Where progress goes, besides metrics.jsonl."""
    log_val_generations: Annotated[CountOrZero, VALIDATES] = 0
    """Validation samples to show in those loggers."""
    save_freq: Frequency | None = None
    """Save a checkpoint every this many steps, and after the last. null: about every tenth of the
    run or half hour, keeping only the newest. 0 or less: only if the run ends early."""
    max_actor_ckpt_to_keep: Count | None = None
    """Keep only this many of the newest checkpoints."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """auto: from the run folder's newest checkpoint. resume_path: from resume_from_path."""
    resume_from_path: Annotated[
        str | None, Input(must_exist=True), only_if("resume_mode", "resume_path")
    ] = None
    """A global_step_N folder, or a run folder for its newest."""
    nnodes: Count | None = None
    """Machines. --check plans for this; a run refuses another number. null: as launched."""
    n_gpus_per_node: Count | None = None
    """Ranks on each machine. It is used as nnodes is."""
    nccl_timeout: Count = 7200
    """Seconds that a rank waits for the others, as it does for the slowest generation."""
    v1: ScheduleConfig = ScheduleConfig()

    @property
    def saves(self) -> bool:
        """Return whether a run that goes well saves checkpoints."""
        return not isinstance(self.save_freq, int) or self.save_freq > 0


@dataclass(frozen=True)
class ProfilerConfig:
    """Traces from torch.profiler, with the stages labelled."""

    steps: tuple[int, ...] = ()
    """The steps to trace."""
    save_path: Annotated[str, only_if("steps")] = "outputs/profile"
    """The folder for the traces, with a file for each step and rank."""


@dataclass(frozen=True)
class ReuseConfig:
    """Saved samples in place of generation, for trying out the later stages quickly."""

    enable: bool = False
    """Have each listed step load its dump. If there is none, it samples and writes one."""
    dump_dir: str = "~/.verl/rollout_dump"
    """Where the dumps are."""
    steps: Annotated[tuple[int, ...], Input()] = ()
    """The steps that load or write a dump."""
    action: Literal["cache", "repeat"] = "cache"
    """repeat: a step without a dump takes the nearest earlier one, or else a later one."""


@dataclass(frozen=True)
class SkipConfig:
    """Work that is left out."""

    rollout: Annotated[ReuseConfig, only_if("rollout.enable")] = ReuseConfig()


@dataclass(frozen=True)
class PublishedConfig:
    """A known result to compare the run with. Only `picoverl report` reads it."""

    score: float | None = None
    """The report draws this across the validation curve. It is a mean reward: 0.5, and not 50%."""
    label: Annotated[str | None, HAS_PUBLISHED_SCORE] = None
    """What reached that score: the method, the model and the data. A score needs it."""
    source: Annotated[str | None, HAS_PUBLISHED_SCORE] = None
    """Where the score comes from, such as an address. The report shows it as text."""


@dataclass(frozen=True)
class Config:
    """Train a language model with PPO, GRPO or a relative.

    Write a setting as a flag (--actor.optim.lr 1e-6) or an override (actor.optim.lr=1e-6).
    """

    model_engine: Literal["dp", "ddp", "megatron", "veomni", "torchtitan"] = "dp"
    """dp shards each model with FSDP2, and ddp replicates it. The others add parallel axes."""
    model: ModelConfig = field(default_factory=ModelConfig)
    actor: ActorConfig = ActorConfig()
    ref: Annotated[RefConfig, HAS_REFERENCE] = RefConfig()
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    critic: Annotated[CriticConfig, HAS_CRITIC] = WIRED
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = AlgorithmConfig()
    distillation: Annotated[DistillationConfig, only_if("distillation.enabled")] = field(
        default_factory=DistillationConfig
    )
    trainer: TrainerConfig = TrainerConfig()
    global_profiler: ProfilerConfig = ProfilerConfig()
    skip: SkipConfig = SkipConfig()
    published: Annotated[PublishedConfig, VALIDATES] = PublishedConfig()
    # No setting, but the `${oc.env:...}` to write in place of a value that came from one.
    references: References = field(
        default_factory=dict, compare=False, repr=False, metadata={"setting": False}
    )

    def __post_init__(self) -> None:
        fill_wired(self, CONFIG_DIR)

    @property
    def uses_task_rewards(self) -> bool:
        if self.distillation.enabled:
            return self.distillation.distillation_loss.use_task_rewards
        return not self.is_sft

    @property
    def is_sft(self) -> bool:
        return bool(self.data.messages_key)

    @property
    def is_async(self) -> bool:
        is_async_mode = self.trainer.v1.trainer_mode in ASYNC_MODES
        return is_async_mode and not self.trainer.val_only

    @property
    def generating_ranks(self) -> int:
        """Return the number of ranks that only generate, as under separate_async."""
        if not self.is_async or self.trainer.v1.trainer_mode != "separate_async":
            return 0
        launched = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        per_node = self.rollout.n_gpus_per_node or self.trainer.n_gpus_per_node or launched
        return max(0, self.rollout.nnodes * per_node)

    @property
    def router_replay_mode(self) -> str:
        if self.model_engine == "megatron":
            return self.actor.megatron.router_replay.mode
        if self.model_engine == "veomni":
            return self.actor.veomni.router_replay.mode
        return "disabled"

    @property
    def fsdp_sections(self) -> dict[str, FsdpConfig]:
        """Return every model's FSDP settings, by their keys."""
        return {
            "actor.fsdp_config": self.actor.fsdp_config,
            "critic.fsdp": self.critic.fsdp,
            "ref.fsdp_config": self.ref.fsdp_config,
            "reward.reward_model.fsdp_config": self.reward.reward_model.fsdp_config,
            "distillation.fsdp_config": self.distillation.fsdp_config,
        }

    @property
    def roles(self) -> dict[str, ActorConfig | CriticConfig | RefConfig]:
        """Return the sections of the models that have a parallel layout."""
        return {"actor": self.actor, "critic": self.critic, "ref": self.ref}

    def layout(self, role: str) -> Layout:
        """Return a model's tensor and expert parallelism. Teachers and reward models have none."""
        section = self.roles.get(role)
        if section and self.model_engine == "megatron":
            megatron = section.megatron
            return Layout(megatron.tensor_model_parallel_size, megatron.expert_model_parallel_size)
        if section and self.model_engine == "veomni":
            return Layout(expert=section.veomni.expert_parallel_size)
        if section and self.model_engine == "torchtitan":
            titan = section.torchtitan
            return Layout(
                tensor=titan.tensor_parallel_size,
                expert=titan.expert_parallel_size,
                replicate=titan.data_parallel_replicate_size,
            )
        return Layout()

    def shard_group_size(self, role: str, fsdp: FsdpConfig, ranks: int) -> int:
        """Return how many of `ranks` hold one copy of a model between them."""
        layout = self.layout(role)
        shards = max(1, ranks // (layout.tensor * layout.replicate))
        if self.model_engine == "ddp":  # replication is sharding over groups of one rank
            shards = 1
        elif 0 < fsdp.fsdp_size < shards:
            shards = math.gcd(shards, fsdp.fsdp_size)
        return layout.tensor * shards


# The command line


def _base_configs(tree: dict[str, Any]) -> list[str]:
    """Return the files in configs/ whose values apply unless the user sets others."""
    files = []
    only_validates = tree["trainer"]["val_only"] and tree["data"]["val_files"]
    if not tree["data"]["train_files"] and not only_validates:
        files.append("recipe/demo")
    loss_file = f"policy_loss/{tree['actor']['policy_loss']['loss_mode']}"
    if (CONFIG_DIR / f"{loss_file}.yaml").is_file():
        files.append(loss_file)
    return files


def _load(argv: Sequence[str], settings: Mapping[str, Any] | None = None) -> Command:
    """Load one run's settings, and apply those that follow from a parallel layout or from SFT."""
    command = Loader(Config, CONFIG_DIR, _base_configs).load(argv, settings)
    if _mentions_model_parallelism(command.config):
        from picoverl.extensions.model_parallel import settings as model_parallel

        command = model_parallel.with_implied_settings(command)
    if command.config.is_sft:
        from picoverl.extensions.sft import settings as sft

        command = sft.with_implied_settings(command)
    return command


def _mentions_model_parallelism(config: Config) -> bool:
    """Return whether any of Megatron's, VeOmni's or TorchTitan's settings is in use."""
    unset = (MegatronConfig(), VeomniConfig(), TorchtitanConfig())
    for section in config.roles.values():
        if (section.megatron, section.veomni, section.torchtitan) != unset:
            return True
    for optim in (config.actor.optim, config.critic.optim):
        if "optimizer_cpu_offload" in (optim.override_optimizer_config or {}):
            return True
    has_layouts = config.model_engine not in ("dp", "ddp")
    return has_layouts or config.rollout.enable_rollout_routing_replay


def from_command_line(argv: Sequence[str]) -> Command:
    """Parse the arguments. --help, --cfg and --explain print their answer and exit."""
    sweep = tuple(map(_load, sweep_command_lines(argv, Config)))
    if sweep:
        return replace(sweep[0], sweep=sweep)
    return _load(argv)


def from_dict(settings: Mapping[str, Any]) -> Command:
    """Parse a dict with dotted keys. A section with a path and a name also takes the object."""
    return _load([], settings)


def load(settings: Mapping[str, Any]) -> Config:
    """Return the config for a dict with dotted keys."""
    return from_dict(settings).config


# What the settings imply


@dataclass(frozen=True)
class Plan:
    """Which models exist and which passes run. Each holds its reason, or is empty if not needed."""

    critic: str
    reference: str
    old_policy_pass: str
    greedy_baseline: str


def make_plan(config: Config, needs: Collection[str], loss_needs: Collection[str] = ()) -> Plan:
    """Decide what to run, given the inputs that the advantage estimator and the loss need."""
    if config.trainer.val_only:
        return Plan(critic="", reference="", old_policy_pass="", greedy_baseline="")

    def who_reads(name: str) -> str:
        if name in needs:
            return f"{config.algorithm.adv_estimator} reads {name}"
        if name in loss_needs:
            return f"the loss reads {name}"
        return ""

    critic = ""
    if config.critic.enable:
        critic = "critic.enable is true"
    elif config.critic.enable is None:
        critic = who_reads("values")

    if config.algorithm.use_kl_in_reward:
        reference = "the KL is in the reward"
    elif config.actor.use_kl_loss:
        reference = "the KL is in the loss"
    else:
        reference = who_reads("ref_log_probs")
    return Plan(critic, reference, _old_policy_reason(config, needs), who_reads("baseline_scores"))


def _old_policy_reason(config: Config, needs: Collection[str]) -> str:
    """Return why the actor must compute log-probabilities before the update, or "".

    With one update per step, the update's forward pass is the old policy already.
    """
    actor, algorithm = config.actor, config.algorithm
    correction = algorithm.rollout_correction
    if {"old_log_probs", "entropy", "sum_pi_squared"}.intersection(needs):
        return f"{algorithm.adv_estimator} reads it"
    if correction.bypass_mode:  # the engine's log-probabilities are the old policy
        return ""
    if actor.ppo_epochs > 1 or actor.ppo_mini_batch_size < config.data.train_batch_size:
        return "there are several updates a step"
    if algorithm.use_kl_in_reward:
        return "the KL is in the reward"
    if correction.rollout_is or correction.rollout_rs:
        return "rollout correction reads it"
    return ""


def parse_bounds(threshold: float | str | None, setting: str) -> tuple[float | None, float]:
    """Return (None, high) for a number, and (low, high) for "low_high"."""
    with suppress(ValueError):
        match list(map(float, str(threshold).split("_", 1))):
            case [high] if high > 0:
                return None, high
            case [low, high] if high > 0 and 0 <= low <= high:
                return low, high
    raise ConfigError(
        f"algorithm.rollout_correction.{setting} is {threshold!r}. "
        "Write a positive number, or low_high as in 0.5_2.0."
    )


REJECTION_RULES = (
    "token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3", "seq_max_k2", "seq_max_k3",
)  # fmt: skip


def rejection_rules(cfg: RolloutCorrectionConfig) -> list[tuple[str, str, float, float]]:
    """Return the scope, the divergence, and its lowest and highest value, for each rule."""
    if not cfg.rollout_rs:
        return []
    key = "algorithm.rollout_correction.rollout_rs"
    names = [name.strip() for name in cfg.rollout_rs.split(",")]
    thresholds = str(cfg.rollout_rs_threshold).split(",")
    if len(thresholds) == 1:
        thresholds *= len(names)
    if len(thresholds) != len(names):
        raise ConfigError(f"{key}_threshold needs one entry for each rule, or one for all.")
    rules = []
    for name, threshold in zip(names, thresholds, strict=True):
        if name not in REJECTION_RULES:
            raise ConfigError(f"{key}: no rule {name}. Use {', '.join(REJECTION_RULES)}.")
        scope, _, divergence = name.rpartition("_")
        low, high = parse_bounds(threshold, "rollout_rs_threshold")
        if divergence == "k1":  # k1 is the log of the ratio, and its thresholds bound the ratio
            if low is None:
                low = 1 / high
            rules.append((scope, divergence, math.log(max(low, 1e-300)), math.log(high)))
        elif low is None:
            rules.append((scope, divergence, -math.inf, high))
        else:
            raise ConfigError(f"{key}_threshold: {name} takes one number.")
    return rules


# Checks. Each yields a message for every problem that it finds, with the way to fix it.


def problems(config: Config, plan: Plan, ranks: int) -> Iterator[str]:
    """Check the settings against each other. algos.py and rollout.py check their own."""
    yield from schema.limit_problems(config)
    yield from _data_problems(config)
    yield from _rollout_problems(config.rollout)
    yield from _reward_problems(config.reward)
    yield from _trainer_problems(config)
    yield from _rank_problems(config, ranks)
    if not config.trainer.val_only:
        yield from _update_problems("actor", config.actor, config.data, ranks)
    if plan.critic:
        yield from _update_problems("critic", config.critic, config.data, ranks)
    yield from _extension_problems(config, plan, ranks)


def step_problems(config: Config, steps: int) -> Iterator[str]:
    """Check the settings that depend on the run's length, once that is known."""
    for step in config.global_profiler.steps:
        if not 1 <= step <= steps:
            yield f"global_profiler.steps lists {step}, but the steps are 1 to {steps}. Drop it."
    reuse = config.skip.rollout
    if reuse.enable and reuse.steps and min(reuse.steps) > steps:
        yield f"skip.rollout.steps lists none of the steps, which are 1 to {steps}. List some."


def _needs(key: str, other: str) -> str:
    return f"{key} needs {other}. Set that too, or drop the first."


def _data_problems(config: Config) -> Iterator[str]:
    data = config.data
    if not data.train_files and not config.trainer.val_only:
        yield "data.train_files is empty. Name a file, or use --recipe demo."
    if data.custom_cls.path and not data.custom_cls.name:
        yield _needs("data.custom_cls.path", "data.custom_cls.name")
    if data.custom_cls.name and not data.custom_cls.path:
        yield _needs("data.custom_cls.name", "data.custom_cls.path")
    if data.sampler.retire_pass_rate and not config.trainer.val_only:
        key = "data.sampler.retire_pass_rate"
        if data.sampler.path:
            yield f"{key} and data.sampler.path both choose the prompts. Set one of them to null."
        if config.skip.rollout.enable:
            yield f"{key} cannot choose the prompts that skip.rollout loads. Set it to null."
        if not config.uses_task_rewards:
            yield f"{key} needs task rewards, which SFT and pure distillation lack. Set it to null."


def _rollout_problems(rollout: RolloutConfig) -> Iterator[str]:
    if rollout.temperature < 0.01:  # vLLM would quietly raise it to 0.01
        yield (
            f"rollout.temperature is {rollout.temperature}, but training must sample. "
            "Set it to 0.01 or more; greedy decoding belongs in rollout.val_kwargs."
        )
    if rollout.expert_parallel_size not in (1, rollout.tensor_model_parallel_size):
        yield (
            "rollout.expert_parallel_size must be 1 or rollout.tensor_model_parallel_size "
            f"({rollout.tensor_model_parallel_size}), since an engine has only that many ranks."
        )
    if "" in rollout.stop:
        yield "rollout.stop holds an empty text, which would end every turn at once. Drop it."
    key, turns = "rollout.multi_turn", rollout.multi_turn
    if turns.enable and not turns.has_replies:
        yield f"{key}.enable needs its function_tool_path, tool_config_path or environment.path."
    if turns.environment.call_reset and not turns.environment.path:
        yield _needs(f"{key}.environment.call_reset", f"{key}.environment.path")


def _reward_problems(reward: RewardConfig) -> Iterator[str]:
    function_key = "reward.custom_reward_function.path"
    if not reward.custom_reward_function.path:
        if reward.reward_weights:
            yield _needs("reward.reward_weights", function_key)
        if reward.reward_model.is_served:
            yield _needs("reward.reward_model.server_url", function_key)
        if reward.reward_manager.name in ("batch", "group"):
            yield f"reward.reward_manager.name={reward.reward_manager.name} needs {function_key}."
    if reward.reward_model.enable and not reward.reward_model.model_path:
        yield _needs("reward.reward_model.enable", "reward.reward_model.model_path")
    buffer, longest = reward.reward_kwargs.overlong_buffer_cfg, reward.reward_kwargs.max_resp_len
    if buffer.enable and buffer.len > longest:
        yield (
            f"reward.reward_kwargs.overlong_buffer_cfg.len ({buffer.len}) is longer than a "
            f"response can be ({longest}). Lower it."
        )


def _trainer_problems(config: Config) -> Iterator[str]:
    trainer = config.trainer
    if trainer.val_only and not config.data.val_files:
        yield _needs("trainer.val_only", "data.val_files")
    if trainer.metric_for_best_model and not config.data.val_files:
        yield _needs("trainer.metric_for_best_model", "data.val_files")
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path."
    if trainer.rollout_data_dir and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and validation_data_dir would mix. Name two folders."
    if config.published.score is not None and not config.published.label:
        yield _needs("published.score", "published.label")


def _update_problems(role: str, cfg: UpdateConfig, data: DataConfig, ranks: int) -> Iterator[str]:
    if cfg.ppo_mini_batch_size > data.train_batch_size:
        yield (
            f"{role}.ppo_mini_batch_size ({cfg.ppo_mini_batch_size}) is larger than "
            f"data.train_batch_size ({data.train_batch_size}). Both count prompts: lower the first."
        )
    if cfg.use_dynamic_bsz:
        return
    key = f"{role}.ppo_micro_batch_size"
    total, per_rank = cfg.ppo_micro_batch_size, cfg.ppo_micro_batch_size_per_gpu
    if total is None and per_rank is None:
        yield f"{role}.use_dynamic_bsz is false. Set {key}_per_gpu, or turn it on."
    elif total and per_rank:
        yield f"{key} and {key}_per_gpu are both set. Keep the second."
    elif total and total < ranks:
        yield f"{key} ({total}) is shared by {ranks} ranks. Raise it."


def _rank_problems(config: Config, ranks: int) -> Iterator[str]:
    """Check that each size of a group of ranks divides the number of ranks."""
    groups = []  # a key, its size, and the ranks that it divides
    for key, fsdp in config.fsdp_sections.items():
        groups.append((f"{key}.fsdp_size", min(fsdp.fsdp_size, ranks), ranks))
    for role, section in config.roles.items():
        size = section.ulysses_sequence_parallel_size
        groups.append((f"{role}.ulysses_sequence_parallel_size", size, ranks))
    size = config.rollout.tensor_model_parallel_size
    groups.append(("rollout.tensor_model_parallel_size", size, config.generating_ranks or ranks))
    for key, size, available in groups:
        if size > 0 and available % size:
            yield (
                f"{key} ({size}) does not divide the number of ranks ({available}). "
                "Lower it, or start more ranks."
            )


def _extension_problems(config: Config, plan: Plan, ranks: int) -> Iterator[str]:
    """Have each extension that the settings turn on check them."""
    if config.is_sft:
        from picoverl.extensions.sft import settings as sft

        yield from sft.problems(config)
    if config.is_async:
        from picoverl.extensions.asynchronous import settings as asynchronous

        yield from asynchronous.problems(config)
    if config.rollout.agent.path:
        from picoverl.extensions.agents import settings as agents

        yield from agents.problems(config)
    if config.skip.rollout.enable:
        from picoverl.extensions import reuse

        yield from reuse.problems(config)
    if config.rollout.is_filtered:
        from picoverl.extensions import filtering

        yield from filtering.problems(config)
    if config.distillation.enabled:
        from picoverl.extensions import distillation

        yield from distillation.problems(config)
    if config.trainer.metric_for_best_model:
        from picoverl.extensions import best_model

        yield from best_model.problems(config)
    if config.reward.sandbox_fusion.url:
        from picoverl.extensions import sandbox

        yield from sandbox.problems(config.reward.sandbox_fusion)
    if _mentions_model_parallelism(config):
        from picoverl.extensions.model_parallel import settings as model_parallel

        yield from model_parallel.problems(config, plan, ranks)
    for role, optim in (("actor", config.actor.optim), ("critic", config.critic.optim)):
        if not optim.is_default_optimizer:
            from picoverl.extensions import optimizers

            yield from optimizers.problems(optim, f"{role}.optim")
