"""Translate verl's settings into ours, so that a verl command runs as it is.

Each of verl's keys is in one of four classes:

1. The same: no table below names it. It only loses its `actor_rollout_ref.` prefix.
2. `RENAMED`.
3. `UNSUPPORTED`: it would change the result, so only the values that turn it off are accepted.
4. `NOT_NEEDED`: it cannot change the result. It is accepted, and listed at the start.

A key in a table is a regular expression, without the prefix, and also covers everything under it.
In it, a dot is only a dot, and * is any one name. The tables never apply to a key or a choice that
config.py has, so a fork may add a setting under any name.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from picoverl import errors
from picoverl.compose.values import Bare, Keys, dotted, plain
from picoverl.settings.schema import Setting, to_tree

LEARNER = "(actor|critic)"
FSDP = "(actor.fsdp_config|ref.fsdp_config|critic.fsdp|reward.reward_model.fsdp_config)"
MODEL = "(critic.)?model"
ENGINE = "*.(megatron|veomni|torchtitan)"
TRANSFORMER = "*.megatron.override_transformer_config"

# These are applied in order, each to the result of those before it.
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
# A setting here that takes any text must also be named at the top of settings/loader.py.
RENAMED_VALUES = {
    f"{LEARNER}.optim.optimizer": {"adam": "AdamW", "adamw": "AdamW", "sgd": "SGD", "muon": "Muon"},
    "(model|rollout).dtype": {"bf16": "bfloat16", "fp32": "float32"},
    "algorithm.filter_groups.metric": {"seq_reward": "score", "seq_final_reward": "reward"},
    "reward.reward_manager.name": {"prime": "naive", "gdpo": "naive"},
}
OTHER_LOGGERS = ("file", "mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb", "tracking")

# Each row has the keys, the values that are accepted, and the reason for refusing any other.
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
        "the model is trained as its config has it, with no auxiliary loss and no dropout",
    ),
    (
        f"{LEARNER}.optim.(lr_warmup_init|lr_start|lr_decay_steps|lr_wsd_decay_steps)",
        (0, None),
        "the rate warms up from 0, and decays until the last step",
    ),
    (f"{LEARNER}.optim.lr_decay_ratio", (1,), "the rate decays until the last step"),
    (f"{LEARNER}.optim.weight_decay_incr_style", ("constant",), "weight decay is constant"),
    ("hybrid_engine", (True,), "trainer.v1.trainer_mode decides which ranks generate"),
    ("trainer.device", ("cuda", "cpu"), "the device is CUDA where there is one, else the CPU"),
    ("trainer.default_hdfs_dir", (None,), "checkpoints go only to trainer.default_local_dir"),
    ("trainer.del_local_ckpt_after_load", (False,), "use trainer.max_actor_ckpt_to_keep"),
    ("trainer.checkpoint_callback_class", (None,), "there are no callbacks: edit Trainer.save"),
    (
        f"{LEARNER}.checkpoint.load_contents",
        ({"model", "optimizer", "extra"}, {"model", "optimizer", "extra", "hf_model"}),
        "a resume restores everything. For the weights alone, export them and set model.path",
    ),
    ("skip.*.enable|rollout.skip_rollout", (False,), "only skip.rollout can reuse samples"),
    (f"(actor|rollout|{FSDP}).qat.enable", (False,), "there is no quantization-aware training"),
    ("(rollout|reward.reward_model.rollout).quantization", (None,), "there is no quantization"),
    (f"({MODEL}|rollout).mtp.enable(_train)?", (False,), "there is no multi-token prediction"),
    (f"{MODEL}.hf_config_path", (None,), "use override_config"),
    ("(critic.model|reward.reward_model).external_lib", (None,), "use trust_remote_code"),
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
    (
        "(rollout.multi_turn|data).interaction_config_path"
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
    ("trainer.v1.separate_async.hybrid_rollout.enable_switch", (False,), "a rank keeps its role"),
]

# Each section has a pattern for the names in it, in which white space is ignored.
NOT_NEEDED = {
    # Ray, servers and profilers
    "": "ray_kwargs | ray_init | transfer_queue | hydra | skip",
    "trainer": """ray_wait_register_center_timeout | esi_redundant_time | balance_batch | use_v1
        | v1 | use_legacy_worker_impl | max_critic_ckpt_to_keep | remove_previous_ckpt_in_save
        | profile_steps | npu_profile | controller_nsight_options | worker_nsight_options""",
    "global_profiler": r"""tool | profile_continuous_steps | relocate_results | finish_hook_\w+
        | global_tool_config""",
    # Other ways to compute the same numbers
    "(actor|ref|critic|rollout|reward.reward_model)": "profiler | qat | rollout_n",
    f"(actor|ref|critic|reward.reward_model|{FSDP})": r"""use_remove_padding | use_fused_kernels
        | use_torch_compile | entropy_from_logits_\w+ | entropy_checkpointing
        | pad_to_length(_bucket)?""",
    "actor": "calculate_entropy | calculate_sum_pi_squared | use_prefix_grouper",
    LEARNER: "data_loader_seed | checkpoint.(save_contents|strict|mbridge_config)",
    f"{LEARNER}.optim": r"""total_training_steps | lr_wsd_decay_style | \w+_dtype
        | use_checkpoint_opt_param_scheduler | use_precision_aware_optimizer
        | use_layer_wise_distributed_optimizer""",
    ENGINE: r"""seed | strategy | dtype | forward_only | forward_prefetch | full_determinism
        | mixed_precision | grad_offload | sequence_parallel | expert_tensor_parallel_size
        | data_parallel_size | init_device | vanilla_mbridge | dist_\w+ | distrib_\w+
        | use_(distributed_optimizer|mbridge|remove_padding|megatron_fsdp|torch_compile|orig_params)
        | dynamic_context_parallel | max_seq\w+ | entropy_\w+ | pad_\w+ | override_\w+_config
        | \w+_implementation | enable_(full_shard|reentrant) | ckpt_manager | qat
        | force_use_huggingface | \w*activation_\w+ | basic_modules | wrap_policy
        | reshard_after_forward | attn_type | spmd_backend""",
    "ref": "optim",
    "(ref|rollout)": "log_prob_micro_batch_size(_per_gpu)? | log_prob_use_dynamic_bsz",
    "critic": """nccl_timeout | forward_micro_batch_size(_per_gpu)? | forward_max_token_len_per_gpu
        | checkpoint""",
    FSDP: """wrap_policy | model_dtype | dtype | mixed_precision | use_orig_params | seed
        | full_determinism | use_no_sync_for_gradient_accumulation | forward_only | qat
        | turbo_config | grad_offload""",
    "(ref|reward.reward_model).fsdp_config": "optimizer_offload",
    f"({MODEL}|reward.reward_model)": """use_shm | use_remove_padding | use_liger | tiled_mlp | mtp
        | use_fused_kernels | fused_kernel_options | lora
        | override_config._?attn_implementation""",
    "critic.model": "tokenizer_path | custom_chat_template | lora_alpha | (target|exclude)_modules",
    "rollout": """full_determinism | cudagraph_capture_sizes | free_cache_engine | max_model_len
        | (data|expert|pipeline_model)_parallel_size | max_num_batched_tokens | load_format
        | enable_chunked_prefill | enable_prefix_caching | scheduling_policy | layered_summon | mtp
        | trace | disable_log_stats | multi_stage_wake_up | engine_kwargs.(sglang|trtllm)
        | router_config_path | calculate_log_probs | agent | checkpoint_engine | prometheus
        | skip_tokenizer_init | disaggregation | moe_load_balance_metrics_interval
        | quantization_config_file | update_weights_bucket_megabytes | skip_dump_dir
        | multi_turn.(use_inference_chat_template|tokenization_sanity_check_mode)""",
    "data": r"""use_shm | val_batch_size | return_\w+ | dataloader_num_workers | validation_shuffle
        | filter_overlong_prompts_workers | image_patch_size | sampler | datagen""",
    "reward": "reward_manager.module | sandbox_fusion | reward_kwargs.overlong_buffer_cfg.log",
    "reward.reward_model": """rollout | enable_resource_pool | n_gpus_per_node | nnodes
        | use_reward_loop | micro_batch_size | use_dynamic_bsz | forward_max_token_len_per_gpu
        | input_tokenizer | max_length | ulysses_sequence_parallel_size | launch_reward_fn_async""",
    "algorithm": "pf_ppo | filter_groups.max_inflight_gen_batches",
    "distillation": "n_gpus_per_node | nnodes | teacher_models.*.(num_replicas|inference)",
}

# Each row has a key, values that verl has and picoverl lacks, and what to use instead.
ADVICE = [
    (
        "rollout.mode",
        ["sync"],
        "there is one rollout mode, and it waits for each batch. Drop this.",
    ),
    (
        "model_engine",
        ["mindspeed", "fsdp", "fsdp2"],
        "{} is not supported. Use model_engine=dp, which is FSDP2.",
    ),
    (
        "model_engine",
        ["vllm", "hf", "sglang", "trtllm"],
        "{} is a rollout engine. Set rollout.name to vllm or hf; model_engine is dp or ddp.",
    ),
    ("rollout.name", ["trtllm"], "{} is not supported. Use rollout.name=vllm or hf."),
    (
        "rollout.name",
        ["dp", "ddp", "fsdp", "fsdp2", "megatron", "veomni", "torchtitan", "mindspeed"],
        "{} is a training back end. Set model_engine to dp or ddp; rollout.name is vllm or hf.",
    ),
]

_REFERENCE = re.compile(r"(?<!\\)(\$\{(?:oc\.select:)?)([\w.]+)")


class Translator:
    """Translates the assignments of one command line and its files, one at a time."""

    def __init__(self, settings: Mapping[str, Setting]) -> None:
        self.settings = settings
        self.our_keys = set()  # of settings and of sections
        self.fork_dicts: tuple[str, ...] = ()  # dict settings that a fork added under verl's names
        for key, setting in settings.items():
            if setting.accepts(dict) and class_of(key) != "same":
                self.fork_dicts += (f"{key}.",)
            while key:
                self.our_keys.add(key)
                key = key.rpartition(".")[0]
        self.not_needed: dict[str, None] = {}  # an ordered set of keys, as they were written
        self.refusals: list[str] = []
        self.device: str | None = None  # trainer.device, to be checked against the machine

    def translate(self, keys: Keys, value: Any, where: str) -> tuple[Keys, Any] | None:
        """Return an assignment in our spelling, or None if it sets nothing here."""
        given = dotted(keys)
        key = self.rename(given)
        key_class = "same"
        if not key.startswith(self.fork_dicts):
            key_class = class_of(given, self.our_keys)
        if key_class == "unsupported":
            self.refuse_unless_off(key, value, f"{given} ({where})")
        if key_class in ("unsupported", "not needed"):
            self.not_needed[given] = None
            if key == "trainer.device":
                self.device = plain(value)
            return None

        value = self.translate_value(key, value)
        if key_class == "renamed" and self.is_unused_synonym(given, key, value):
            return None
        if key == "trainer.logger":
            value = self.without_other_loggers(value)
        if key != given:
            keys = tuple(key.split("."))
        return keys, value

    def rename(self, key: str) -> str:
        if _without_prefix(key).startswith(self.fork_dicts):
            return _without_prefix(key)
        return our_name(key, self.our_keys)

    def translate_value(self, key: str, value: Any) -> Any:
        """Return a value in our spelling, and with our names inside its interpolations."""
        if isinstance(value, list):
            return [self.translate_value(key, item) for item in value]
        text = plain(value)
        is_our_choice = key in self.settings and text in self.settings[key].choices
        if is_our_choice or not isinstance(text, str):
            return value
        translated = _REFERENCE.sub(lambda match: match[1] + self.rename(match[2]), text)
        for keys, spellings in RENAMED_VALUES.items():
            if _pattern(keys).match(key):
                translated = spellings.get(translated, translated)
        if translated == text:
            return value
        return Bare(translated, translated)

    def is_unused_synonym(self, given: str, key: str, value: Any) -> bool:
        """Return whether verl's older name for a key is unset, and so must not overwrite it."""
        if value is not None and plain(value) in (None, "${" + key + "}"):
            return True
        if given.startswith("skip.") and key in self.settings:
            return bool(plain(value) == to_tree(self.settings[key].default))
        return given == "data.trust_remote_code" and not plain(value)

    def without_other_loggers(self, value: Any) -> Any:
        names = value if isinstance(value, list) else [value]
        ours = self.settings["trainer.logger"].choices
        kept = []
        for name in names:
            if plain(name) in OTHER_LOGGERS and plain(name) not in ours:
                self.not_needed[f"the logger {plain(name)}"] = None
            else:
                kept.append(name)
        if kept == names:
            return value
        return kept

    def refuse_unless_off(self, key: str, value: Any, where: str) -> None:
        refusal = _refusal(key)
        if refusal is None or value is None:  # None deletes the key
            return
        accepted, reason = refusal
        value = plain(value)
        if value == "None":
            value = None
        elif isinstance(value, list):
            value = set(map(str, value))
        if value not in accepted:
            self.refusals.append(f"{where}: this is not supported: {reason}.")

    @staticmethod
    def advice(key: str, value: Any) -> str | None:
        """Return what to use in place of a value that verl has and picoverl lacks."""
        for advised_key, values, text in ADVICE:
            if key == advised_key and plain(value) in values:
                return text.format(plain(value))
        return None


def unknown_choice(key: str, value: str, known: Collection[str]) -> str:
    """Return the message for a value that is not `known`, with advice if it is one of verl's."""
    if advice := Translator.advice(key, value):
        return f"{key}: {advice}"
    return errors.unknown_choice(key, value, known)


def our_name(verl_key: str, our_keys: Collection[str] = ()) -> str:
    """Return a key without verl's prefix, and renamed unless it is one of `our_keys`."""
    key = _without_prefix(verl_key)
    for old, new in RENAMED.items():
        if key in our_keys:
            break
        key = _pattern(old).sub(new, key)
    return key


def class_of(verl_key: str, our_keys: Collection[str] = ()) -> str:
    """Return "same", "renamed", "unsupported" or "not needed"."""
    key = our_name(verl_key, our_keys)
    if key not in our_keys:
        if _refusal(key):
            return "unsupported"
        for section, names in NOT_NEEDED.items():
            if _pattern(f"{section}.({names})".lstrip(".")).match(key):
                return "not needed"
    if key == _without_prefix(verl_key):
        return "same"
    return "renamed"


def _refusal(key: str) -> tuple[tuple[Any, ...], str] | None:
    for keys, accepted, reason in UNSUPPORTED:
        if _pattern(keys).match(key):
            return accepted, reason
    return None


def _without_prefix(key: str) -> str:
    return re.sub(r"^actor_rollout_ref\.(?=actor|ref|rollout|model|hybrid_e|nccl_t)", "", key)


@functools.cache
def _pattern(keys: str) -> re.Pattern[str]:
    """Compile a key of the tables above."""
    keys = re.sub(r"(?<!\\w)\*", "[^.]+", keys.replace(".", r"\."))
    return re.compile(rf"^(?:{keys})(?=\.|$)", re.VERBOSE)
