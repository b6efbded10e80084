"""verl's settings, each in one of four classes, so that a verl command runs as it is.

1. The same meaning: a key that no row below names. It only loses its `actor_rollout_ref.` prefix.
2. `RENAMED`.
3. `NOT_NEEDED`: it cannot change the result. It is accepted, and listed at the start.
4. `UNSUPPORTED`: it would change the result, so only the values that turn it off are accepted.

A key is a regular expression without the prefix, and also covers everything under it. A dot in it
is a dot, and * is any one name.

The tables speak only of keys and values that the config lacks. What a fork adds is its own.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from picoverl.compose.values import Bare, Keys, dotted, plain
from picoverl.errors import Problems, did_you_mean
from picoverl.settings.schema import Setting, to_tree

LEARNER = "(actor|critic)"
FSDP = "(actor.fsdp_config|ref.fsdp_config|critic.fsdp|reward.reward_model.fsdp_config)"
MODEL = "(critic.)?model"
ENGINE = "*.(megatron|veomni|torchtitan)"
TRANSFORMER = "*.megatron.override_transformer_config"

# Applied in order, each to the result of those before it.
RENAMED = {
    "nccl_timeout": "trainer.nccl_timeout",
    "custom_reward_function": "reward.custom_reward_function",
    "(reward_model.)?sandbox_fusion": "reward.sandbox_fusion",
    "reward_model.(num_workers|reward_kwargs)": r"reward.\1",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.module.name",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.(max_concurrent|max_rpm|max_tpm|timeout)": r"reward.\1",
    "reward_model(.model)?": "reward.reward_model",
    "critic.model.fsdp_config": "critic.fsdp",
    f"{LEARNER}.grad_clip": r"\1.optim.clip_grad",
    f"{LEARNER}.optim.(warmup_style|lr_decay_style|decay_type)": r"\1.optim.lr_scheduler_type",
    f"{LEARNER}.optim.lr_min": r"\1.optim.min_lr",
    f"{LEARNER}.optim.min_lr_factor": r"\1.optim.min_lr_ratio",
    f"{LEARNER}.optim.name": r"\1.optim.optimizer",
    "actor.(megatron|torchtitan).dtype": "model.dtype",
    "actor.router_replay": "actor.megatron.router_replay",
    f"{LEARNER}.optim.override_optimizer_config.eps": r"\1.optim.eps",
    "(actor|ref|critic).fsdp(_config)?.(ulysses_sequence_parallel_size)": r"\1.\3",
    "actor.fsdp_config.dtype": "model.dtype",
    "rollout.(prompt|response)_length": r"data.max_\1_length",
    "rollout.seed": "trainer.seed",
    "rollout.multi_turn.max_turns": "rollout.multi_turn.max_assistant_turns",
    "data.function_tool_path": "rollout.multi_turn.function_tool_path",
    "data.tool_config_path": "rollout.multi_turn.tool_config_path",
    "skip.rollout_tq": "skip.rollout",
    "data.tokenizer": "model.tokenizer_path",
    "data.trust_remote_code": "model.trust_remote_code",
}
RENAMED_VALUES = {
    f"{LEARNER}.optim.optimizer": {"adam": "AdamW", "adamw": "AdamW", "sgd": "SGD", "muon": "Muon"},
    "(model|rollout).dtype": {"bf16": "bfloat16", "fp32": "float32"},
    "algorithm.filter_groups.metric": {"seq_reward": "score", "seq_final_reward": "reward"},
    "reward.reward_manager.name": {"prime": "naive", "gdpo": "naive"},
}
OTHER_LOGGERS = ("file", "mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb", "tracking")

# The keys, the values that are accepted, and the reason for refusing any other.
UNSUPPORTED: list[tuple[str, tuple[Any, ...], str]] = [
    (
        f"(actor|ref|critic|reward.reward_model|{FSDP}).strategy",
        ("fsdp", "fsdp2", "megatron", "veomni", "torchtitan"),
        "the back end is chosen for all models at once. Use model_engine",
    ),
    ("*.mindspeed", (), "models train on FSDP2. Use model_engine=dp"),
    (
        rf"{ENGINE}.(\w+_(model_)?parallel_size|router_replay.mode)(?<!expert_tensor_parallel_size)"
        "(?<!data_parallel_size)",
        (1, None, "disabled"),
        "there is no such kind of parallelism here. FSDP shards the model over those ranks",
    ),
    (
        f"{ENGINE}.(use_dist_checkpointing|load_checkpoint_path)",
        (False, None),
        "models are read from Hugging Face folders. Name one in model.path",
    ),
    (f"{ENGINE}.router_replay.(record|replay)_file", (None,), "routes are not saved"),
    (f"{ENGINE}.(qat.enable|qat_implementation)", (False, "none"), "there is no quantization"),
    (f"{TRANSFORMER}.fp8", (None, False), "there is no FP8"),
    (
        rf"{TRANSFORMER}.(moe_(aux|z)_loss_coeff|\w+_dropout|mtp_num_layers"
        "|moe_expert_capacity_factor|moe_router_bias_update_rate)",
        (0, None),
        "the model is trained as its config has it, with no further loss and no dropout",
    ),
    (
        f"{LEARNER}.optim.(lr_warmup_init|lr_start|lr_decay_steps|lr_wsd_decay_steps)",
        (0, None),
        "the rate warms up from 0, and decays until the last step",
    ),
    (f"{LEARNER}.optim.lr_decay_ratio", (1,), "the rate decays until the last step"),
    (f"{LEARNER}.optim.weight_decay_incr_style", ("constant",), "weight decay is constant"),
    ("hybrid_engine", (True,), "the engine always shares the trainer's devices"),
    ("trainer.v1.trainer_mode", ("sync",), "training always waits for its own rollouts"),
    ("trainer.device", ("cuda", "cpu"), "the device is CUDA where there is one, else the CPU"),
    ("trainer.default_hdfs_dir", (None,), "checkpoints go to trainer.default_local_dir alone"),
    ("trainer.del_local_ckpt_after_load", (False,), "use trainer.max_actor_ckpt_to_keep"),
    ("trainer.checkpoint_callback_class", (None,), "there are no callbacks: edit Trainer.save"),
    (
        f"{LEARNER}.checkpoint.load_contents",
        ({"model", "optimizer", "extra"}, {"model", "optimizer", "extra", "hf_model"}),
        "a resume restores everything. For the weights alone, export them and set model.path",
    ),
    ("skip.*.enable|rollout.skip_rollout", (False,), "only skip.rollout can reuse samples"),
    (f"{LEARNER}.shuffle", (False,), "mini-batches follow the prompts, which data.shuffle orders"),
    (f"{LEARNER}.optim.optimizer", ("AdamW",), "the optimizer is torch's AdamW"),
    (f"{LEARNER}.optim.optimizer_impl", ("torch.optim",), "the optimizer is torch's AdamW"),
    (
        rf"{LEARNER}.optim.override_optimizer_config(?!.(fused|foreach)$)",
        (None, {}),
        "of AdamW's arguments there are lr, betas, eps and weight_decay",
    ),
    (f"(actor|rollout|{FSDP}).qat.enable", (False,), "there is no quantization-aware training"),
    ("(rollout|reward.reward_model.rollout).quantization", (None,), "there is no quantization"),
    (f"({MODEL}|rollout).mtp.enable(_train)?", (False,), "there is no multi-token prediction"),
    (f"{MODEL}.hf_config_path", (None,), "use override_config"),
    (f"({MODEL}|reward.reward_model).external_lib", (None,), "use trust_remote_code"),
    (rf"{MODEL}.override_config.\w*(dropout|pdrop)", (0,), "dropout is always off"),
    ("model.lora.(rank|adapter_path)", (0, None), "use model.lora_rank or model.lora_adapter_path"),
    ("critic.model.lora_(rank|adapter_path)", (0, None), "the critic trains in full"),
    ("ref.model.path", (None,), "the reference is the policy as it was at the start"),
    (
        rf"{LEARNER}.optim.muon_\w+",
        (False, True, 0.95, 5, 1, "spectral", "quintic", "blockwise", "medium", "adam"),
        "Muon is torch's, and takes its arguments from optim.override_optimizer_config",
    ),
    ("algorithm.use_pf_ppo", (False,), "samples are not resampled by their rewards"),
    ("rollout.do_sample", (True,), "training must sample"),
    ("rollout.repetition_penalty", (1,), "the loss scores the unchanged policy"),
    ("rollout.logprobs_mode", ("processed_logprobs",), "log-probabilities include the temperature"),
    ("rollout.over_sample_rate", (0,), "every sample is finished and used"),
    ("rollout.enable_rollout_routing_replay", (False,), "the trainer routes to experts itself"),
    (
        "(rollout.multi_turn|data).(tool|interaction)_config_path"
        "|rollout.agent.(agent_loop_config_path|custom_async_server.path)",
        (None,),
        "use tools or an environment, under rollout.multi_turn",
    ),
    (
        "rollout.agent.default_agent_loop",
        ("single_turn_agent", "tool_agent"),
        "there is one turn loop: use rollout.multi_turn.environment",
    ),
    ("rollout.multi_turn.num_repeat_rollouts", (None,), "use rollout.n"),
    (
        "data.(sampler.class_path|datagen.path)|trainer.v1.sampler.custom_sampler.path",
        (None,),
        "use data.sampler.path, or data.custom_cls",
    ),
    ("reward.reward_manager.source", ("register", None), "use reward.custom_reward_function"),
    ("reward.reward_manager.module.path", (None,), "use reward.custom_reward_function"),
    ("reward.max_tpm", (None,), "calls are counted, and not tokens. Use reward.max_rpm"),
    ("trainer.v1.separate_async.hybrid_rollout.enable_switch", (False,), "a rank keeps its side"),
    ("reward.sandbox_fusion.url", (None,), "call the sandbox from reward.custom_reward_function"),
]

# Values that verl has and picoverl lacks, and what to use instead.
ADVICE = {
    "rollout.mode=sync": "there is one rollout mode, and it waits for each batch. Drop this.",
    # An older config.py lacks some of these.
    **{
        f"model_engine={name}": f"{name} is not supported. Use model_engine=dp, which is FSDP2."
        for name in ("megatron", "veomni", "torchtitan", "mindspeed", "fsdp", "fsdp2")
    },
    **{
        f"model_engine={name}": f"{name} is a rollout engine. Set rollout.name to vllm or hf; "
        "model_engine is dp or ddp."
        for name in ("vllm", "hf", "sglang", "trtllm")
    },
    **{
        f"rollout.name={name}": f"{name} is not supported. Use rollout.name=vllm or hf."
        for name in ("sglang", "trtllm")
    },
    **{
        f"rollout.name={name}": f"{name} is a training back end. Set model_engine to dp or ddp; "
        "rollout.name is vllm or hf."
        for name in ("dp", "ddp", "fsdp", "fsdp2", "megatron", "veomni", "torchtitan", "mindspeed")
    },
}

# A section, and the names in it.
NOT_NEEDED = {
    # Ray, servers and profilers
    "": "ray_kwargs ray_init transfer_queue hydra skip",
    "trainer": """ray_wait_register_center_timeout esi_redundant_time balance_batch use_v1 v1
        use_legacy_worker_impl max_critic_ckpt_to_keep remove_previous_ckpt_in_save profile_steps
        npu_profile controller_nsight_options worker_nsight_options""",
    "global_profiler": r"""tool profile_continuous_steps relocate_results finish_hook_\w+
        global_tool_config""",
    # Other ways to the same numbers
    "(actor|ref|critic|rollout|reward.reward_model)": "profiler qat rollout_n",
    f"(actor|ref|critic|reward.reward_model|{FSDP})": r"""use_remove_padding use_fused_kernels
        use_torch_compile entropy_from_logits_\w+ entropy_checkpointing pad_to_length(_bucket)?""",
    "actor": "calculate_entropy calculate_sum_pi_squared use_prefix_grouper freeze_vision_tower",
    LEARNER: "data_loader_seed checkpoint.(save_contents|strict|mbridge_config)",
    f"{LEARNER}.optim": r"""total_training_steps override_optimizer_config lr_wsd_decay_style
        use_checkpoint_opt_param_scheduler use_precision_aware_optimizer \w+_dtype
        use_layer_wise_distributed_optimizer""",
    ENGINE: r"""seed strategy dtype forward_only forward_prefetch full_determinism mixed_precision
        grad_offload sequence_parallel expert_tensor_parallel_size data_parallel_size init_device
        use_(distributed_optimizer|mbridge|remove_padding|megatron_fsdp|torch_compile|orig_params)
        vanilla_mbridge dist_\w+ distrib_\w+ dynamic_context_parallel max_seq\w+ entropy_\w+ pad_\w+
        override_\w+_config \w+_implementation enable_(full_shard|reentrant) ckpt_manager qat
        force_use_huggingface \w*activation_\w+ basic_modules wrap_policy reshard_after_forward
        attn_type spmd_backend""",
    "ref": "optim",
    "(ref|rollout)": "log_prob_micro_batch_size(_per_gpu)? log_prob_use_dynamic_bsz",
    "critic": """nccl_timeout forward_micro_batch_size(_per_gpu)? forward_max_token_len_per_gpu
        checkpoint""",
    FSDP: """wrap_policy model_dtype dtype mixed_precision use_orig_params seed full_determinism
        use_no_sync_for_gradient_accumulation forward_only qat turbo_config grad_offload""",
    "(ref|reward.reward_model).fsdp_config": "optimizer_offload",
    f"({MODEL}|reward.reward_model)": """use_shm use_remove_padding use_liger use_fused_kernels
        fused_kernel_options tiled_mlp mtp lora override_config._?attn_implementation""",
    "critic.model": "tokenizer_path custom_chat_template lora_alpha (target|exclude)_modules",
    "rollout": r"""nnodes n_gpus_per_node full_determinism cudagraph_capture_sizes free_cache_engine
        (data|expert|pipeline_model)_parallel_size max_num_batched_tokens max_model_len load_format
        enable_chunked_prefill enable_prefix_caching scheduling_policy layered_summon mtp trace
        disable_log_stats multi_stage_wake_up engine_kwargs.(sglang|trtllm) router_config_path
        calculate_log_probs agent checkpoint_engine skip_tokenizer_init prometheus disaggregation
        moe_load_balance_metrics_interval quantization_config_file update_weights_bucket_megabytes
        skip_dump_dir multi_turn.(use_inference_chat_template|tokenization_sanity_check_mode)""",
    "data": r"""use_shm val_batch_size return_\w+ dataloader_num_workers validation_shuffle
        filter_overlong_prompts_workers image_patch_size (image|video|audio)_key mm_processor_kwargs
        sampler datagen""",
    "reward": "reward_manager.module sandbox_fusion reward_kwargs.overlong_buffer_cfg.log",
    "reward.reward_model": """rollout enable_resource_pool n_gpus_per_node nnodes use_reward_loop
        micro_batch_size use_dynamic_bsz forward_max_token_len_per_gpu input_tokenizer max_length
        ulysses_sequence_parallel_size launch_reward_fn_async""",
    "algorithm": "pf_ppo filter_groups.max_inflight_gen_batches",
    "distillation": "n_gpus_per_node nnodes teacher_models.*.(num_replicas|inference)",
}

_REFERENCE = re.compile(r"(?<!\\)(\$\{(?:oc\.select:)?)([\w.]+)")


def unknown_choice(key: str, value: str, known: Collection[str]) -> str:
    """The message for a value that is not a key of its registry."""
    plain_advice = (
        f"there is no {value}.{did_you_mean(value, known)} Choose from: {', '.join(known)}."
    )
    return f"{key}: {ADVICE.get(f'{key}={value}', plain_advice)}"


@functools.cache
def _pattern(keys: str) -> re.Pattern[str]:
    keys = re.sub(r"(?<!\\w)\*", "[^.]+", keys.replace(".", r"\."))
    return re.compile(rf"^(?:{keys})(?=\.|$)")


def _without_prefix(key: str) -> str:
    return re.sub(r"^actor_rollout_ref\.(?=actor|ref|rollout|model|hybrid_e|nccl_t)", "", key)


def own_name(key: str, own_keys: Collection[str] = ()) -> str:
    key = _without_prefix(key)
    for old, new in RENAMED.items():
        if key in own_keys:
            break
        key = _pattern(old).sub(new, key)
    return key


@functools.cache
def _not_needed() -> re.Pattern[str]:
    rows = (f"{section}.({'|'.join(names.split())})" for section, names in NOT_NEEDED.items())
    return _pattern("|".join(row.lstrip(".") for row in rows))


def _refusal(key: str) -> tuple[tuple[Any, ...], str] | None:
    return next(((off, why) for keys, off, why in UNSUPPORTED if _pattern(keys).match(key)), None)


def class_of(verl_key: str, own_keys: Collection[str] = ()) -> str:
    """Some rows of the tables are only for an older config.py, which lacks those keys."""
    key = own_name(verl_key, own_keys)
    if key not in own_keys and _refusal(key):
        return "unsupported"
    if key not in own_keys and _not_needed().match(key):
        return "not needed"
    return "same" if key == _without_prefix(verl_key) else "renamed"


class Translator:
    """Takes the assignments of a command line and its files, one at a time."""

    def __init__(self, own_keys: Iterable[str]) -> None:
        """`own_keys` is what `schema.settings` returns, or just its keys."""
        self.settings: Mapping[str, Setting] = own_keys if isinstance(own_keys, Mapping) else {}
        self.own_keys = {part for key in own_keys for part in _sections_of(key)}
        # Mappings that a fork has added. The tables may still speak of entries in our own.
        self.own_mappings = tuple(
            f"{key}."
            for key, setting in self.settings.items()
            if setting.is_open and class_of(key) != "same"
        )
        self.not_needed: dict[str, None] = {}  # as they were written, in order
        self.problems = Problems()
        self.device: str | None = None  # trainer.device, which only the machine can satisfy

    def own_name(self, key: str) -> str:
        bare = _without_prefix(key)
        return bare if bare.startswith(self.own_mappings) else own_name(key, self.own_keys)

    def advice(self, key: str, value: Any) -> str | None:
        """For a value that verl has, and this config lacks."""
        return None if self._allows(key, value) else ADVICE.get(f"{key}={plain(value)}")

    def __call__(self, keys: Keys, value: Any, where: str) -> tuple[Keys, Any] | None:
        """The same in our names, or None if there is nothing to set."""
        given = dotted(keys)
        key = self.own_name(given)
        kind = "same" if key == _without_prefix(given) else "renamed"
        if key not in self.own_keys and not key.startswith(self.own_mappings):
            kind = class_of(given)
        if kind == "unsupported":
            self.device = plain(value) if key == "trainer.device" else self.device
            self._check_is_off(key, value, f"{given} ({where})")
        if kind in ("unsupported", "not needed"):
            self.not_needed[given] = None
            return None
        value = self._own_value(key, value)
        if kind == "renamed":
            # verl leaves its older spellings null, or has them follow the newer ones.
            is_unset = value is not None and plain(value) in (None, "${" + key + "}")
            if given.startswith("skip.") and key in self.settings:  # a synonym, at its default
                is_unset |= plain(value) == to_tree(self.settings[key].default)
            if is_unset or (given == "data.trust_remote_code" and not plain(value)):
                return None
        if key == "trainer.logger" and value is not None:
            names = value if isinstance(value, list) else [value]
            others = [plain(name) for name in names if plain(name) in OTHER_LOGGERS]
            others = [name for name in others if not self._allows(key, name)]
            self.not_needed |= dict.fromkeys(f"the logger {name}" for name in others)
            value = [name for name in names if plain(name) not in others] if others else value
        return keys if key == given else tuple(key.split(".")), value

    def _check_is_off(self, key: str, value: Any, where: str) -> None:
        allowed, reason = _refusal(key) or ((), "")
        actual = None if plain(value) == "None" else plain(value)
        actual = set(map(str, actual)) if isinstance(actual, list) else actual
        if value is not None and actual not in allowed:
            self.problems.add(f"{where}: this is not supported: {reason}.")

    def _allows(self, key: str, value: Any) -> bool:
        return key in self.settings and self.settings[key].allows(value)

    def _own_value(self, key: str, value: Any) -> Any:
        """In our spelling, and with our names inside its interpolations."""
        if isinstance(value, list):
            return [self._own_value(key, each) for each in value]
        text = plain(value)
        is_choice = key in self.settings and text in self.settings[key].choices
        if is_choice or not isinstance(text, str):
            return value
        new = _REFERENCE.sub(lambda match: match[1] + self.own_name(match[2]), text)
        for keys, spellings in RENAMED_VALUES.items():
            new = spellings.get(new, new) if _pattern(keys).match(key) else new
        return value if new == text else Bare(new, new)


def _sections_of(key: str) -> list[str]:
    return [key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1)]
