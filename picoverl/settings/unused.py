"""Warnings for settings that the user gave and that do nothing in this run.

The rules name exact keys and built-in methods, so they say nothing of what a fork adds.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, Protocol, TypeVar

from picoverl.settings import schema
from picoverl.settings.loader import Command
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config
    from config import Plan




Values = dict[str, Any]  # by dotted key
# What must hold, the reason if it does not, a section, and names in it.
Rules = Iterator[tuple[Any, str, str, str]]

OFF = "it is not enabled"
FSDP = "fsdp_size reshard_after_forward forward_prefetch param_offload offload_policy"
FSDP_SECTIONS = (
    "actor.fsdp_config", "critic.fsdp", "ref.fsdp_config", "reward.reward_model.fsdp_config",
    "distillation.fsdp_config",
)  # fmt: skip
CLIPS = "clip_ratio clip_ratio_low clip_ratio_high"
ESTIMATORS = """gae grpo grpo_vectorized gdpo grpo_passk rloo rloo_vectorized opo gpg remax
    reinforce_plus_plus reinforce_plus_plus_baseline optimal_token_baseline
    tir_optimal_token_baseline"""
LOSSES = "vanilla gspo cispo sapo gpg geo_mean dppo_tv dppo_kl dro clip_cov kl_cov sft"


def warnings(
    command: Command,
    plan: Plan,
    engine: str,
    on_gpu: bool,
    methods: Iterable[Callable[..., Any]] = (),
) -> Iterator[str]:
    """`methods` are the run's estimator and loss. What their code reads has an effect."""
    values = defaultdict(lambda: None, schema.values(command.config))
    values['val_temperature'] = command.config.rollout.val_temperature
    rules = [*_models(values, plan), *_terms(values), *_methods(values)]
    rules += [*_sampling(values, engine, on_gpu), *_scoring(values), *_schedules(values)]
    read = _names_read(methods)
    for key in command.given:
        if key.startswith(("algorithm.", "actor.")) and key.rpartition(".")[2] in read:
            continue
        for is_used, reason, section, names in rules:
            # The dot lets an entry of a mapping, or an item of a list, count as its setting.
            if not is_used and any(f"{key}.".startswith(f"{section}.{n}.") for n in names.split()):
                yield f"{key} has no effect in this run: {reason}."
                break
    if values["rollout.val_kwargs.n"] > 1 and not values['val_temperature']:
        yield "rollout.val_kwargs.n gives copies of one greedy response. Set its temperature."
    if values["actor.use_kl_loss"] and values["actor.kl_loss_type"] in ("kl", "k1"):
        yield "actor.kl_loss_type=k1 has no gradient on average, so it pulls nowhere. Use k2."




def _names_read(functions: Iterable[Callable[..., Any]]) -> set[str]:
    """The attributes and globals that they mention, and those of the helpers that they call."""
    names: set[str] = set()
    waiting = [(f.__code__, f.__globals__) for f in functions if inspect.isfunction(f)]
    while waiting:
        code, module = waiting.pop()
        waiting += [(each, module) for each in code.co_consts if isinstance(each, CodeType)]
        for name in set(code.co_names) - names:
            names.add(name)
            if inspect.isfunction(helper := module.get(name)) and helper.__globals__ is module:
                waiting.append((helper.__code__, module))
    return names


def _models(values: Values, plan: Plan) -> Rules:
    for section, names in {
        "critic": """ppo_mini_batch_size ppo_epochs loss_agg_mode loss_scale_factor use_dynamic_bsz
            ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu ppo_micro_batch_size
            ulysses_sequence_parallel_size cliprange_value shuffle""",
        "critic.optim": """lr betas eps weight_decay clip_grad lr_scheduler_type lr_warmup_steps
            lr_warmup_steps_ratio min_lr_ratio num_cycles zero_indexed_step optimizer optimizer_impl
            override_optimizer_config min_lr""",
        "critic.model": """path enable_gradient_checkpointing enable_activation_offload
            override_config trust_remote_code""",
        "critic.fsdp": f"{FSDP} optimizer_offload",
    }.items():
        yield plan.critic, "there is no critic", section, names
    budget, why = "log_prob_max_token_len_per_gpu", "there is no reference"
    yield plan.reference, why, "ref", f"{budget} ulysses_sequence_parallel_size"
    yield plan.reference, why, "ref.fsdp_config", FSDP
    sections = "megatron veomni torchtitan"
    yield plan.reference, why, "ref", sections
    yield plan.critic, "there is no critic", "critic", sections
    yield plan.old_policy_pass, "there is no old-policy pass", "rollout", budget
    yield from _update(values, "actor")
    yield from _update(values, "critic")

    shape, adapter = "lora_alpha target_modules exclude_modules", values["model.lora_adapter_path"]
    has_lora = values["model.lora_rank"] or adapter
    yield has_lora, "model.lora_rank is 0", "model", shape
    yield not adapter, "the adapter has its own", "model", f"lora_rank {shape}"
    yield not has_lora, "with LoRA the reference is inside the actor", "ref.fsdp_config", FSDP
    for key in FSDP_SECTIONS:
        yield values["model_engine"] != "ddp", "model_engine is ddp", key, "fsdp_size"
        by_fsdp = values[f"{key}.offload_policy"]
        yield not by_fsdp, "offload_policy does more", key, "param_offload optimizer_offload"
    section = "reward.reward_model"
    names = "model_path label weight add_rule_reward micro_batch_size_per_gpu trust_remote_code"
    yield values[f"{section}.enable"], OFF, section, names
    yield values[f"{section}.enable"], OFF, f"{section}.fsdp_config", FSDP


def _update(values: Values, role: str) -> Rules:
    dynamic, mode = values[f"{role}.use_dynamic_bsz"], values[f"{role}.loss_agg_mode"]
    sizes = "ppo_micro_batch_size ppo_micro_batch_size_per_gpu"
    yield dynamic, "use_dynamic_bsz is false", role, "ppo_max_token_len_per_gpu"
    yield not dynamic, "use_dynamic_bsz is true", role, sizes
    unscaled = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean")
    yield mode not in unscaled, f"loss_agg_mode is {mode}", role, "loss_scale_factor"
    optim = f"{role}.optim"
    name = str(values[f"{optim}.optimizer"] or "AdamW")
    has_adam = any(word in name.lower() for word in ("adam", "ademamix", "muon"))
    yield has_adam, f"the optimizer is {name}; use override_optimizer_config", optim, "betas eps"
    is_constant = values[f"{optim}.lr_scheduler_type"] == "constant"
    yield not is_constant, "the schedule is constant", optim, "min_lr_ratio min_lr num_cycles"
    yield values[f"{optim}.lr_scheduler_type"] != "linear", "it is linear", optim, "num_cycles"
    has_steps = values[f"{optim}.lr_warmup_steps"] > 0
    yield not has_steps, "lr_warmup_steps is set", optim, "lr_warmup_steps_ratio"


def _terms(values: Values) -> Rules:
    switch = "actor.use_kl_loss"
    yield values[switch], f"{switch} is false", "actor", "kl_loss_coef kl_loss_type"
    switch, section = "algorithm.use_kl_in_reward", "algorithm.kl_ctrl"
    yield values[switch], f"{switch} is false", "algorithm", "kl_penalty"
    yield values[switch], f"{switch} is false", section, "type kl_coef target_kl horizon"
    yield values[f"{section}.type"] != "fixed", "the control is fixed", section, "target_kl horizon"
    section = "algorithm.filter_groups"
    yield values[f"{section}.enable"], OFF, section, "metric max_num_gen_batches"
    yield values[f"{section}.enable"], f"{section} is off", "data", "gen_batch_size"

    distils, section = values["distillation.enabled"], "distillation.distillation_loss"
    top, gradient = "topk log_prob_min_clamp", f"policy_loss_mode {CLIPS}"
    others = "loss_mode use_task_rewards distillation_loss_coef loss_max_clamp use_policy_gradient"
    yield distils, OFF, "distillation", "teacher_models teacher_key log_prob_max_token_len_per_gpu"
    yield distils, OFF, "distillation.fsdp_config", FSDP
    yield distils, OFF, section, f"{top} {gradient} {others}"
    reads_top = values[f"{section}.loss_mode"].endswith("topk")
    yield reads_top, "the loss reads the sampled token alone", section, top
    yield (
        values[f"{section}.use_policy_gradient"],
        "use_policy_gradient is false",
        section,
        gradient,
    )
    has_rewards, why = (
        not distils or values[f"{section}.use_task_rewards"],
        "use_task_rewards is off",
    )
    names = "adv_estimator gamma lam norm_adv_by_std_in_grpo gdpo_reward_keys gdpo_reward_weights"
    yield has_rewards, why, section, "distillation_loss_coef"
    yield has_rewards, why, "algorithm", names
    yield has_rewards, why, "actor.policy_loss", "loss_mode"

    section = "algorithm.rollout_correction"
    bypass, weights = (
        values[f"{section}.bypass_mode"],
        "rollout_is_threshold rollout_is_batch_normalize",
    )
    ppo_bypass = bypass and values[f"{section}.loss_type"] == "ppo_clip"
    yield (
        not ppo_bypass,
        "ppo_clip's ratio is the importance weight",
        section,
        f"rollout_is {weights}",
    )
    yield values[f"{section}.rollout_is"], "rollout_is is null", section, weights
    yield values[f"{section}.rollout_rs"], "rollout_rs is null", section, "rollout_rs_threshold"
    yield bypass, "bypass_mode is false", section, "loss_type"


def _methods(values: Values) -> Rules:
    loss, estimator = values["actor.policy_loss.loss_mode"], values["algorithm.adv_estimator"]
    if loss in LOSSES.split():
        why, own = f"the loss is {loss}", "actor.policy_loss"
        yield loss == "sapo", why, "actor", "tau_pos tau_neg"
        yield loss == "clip_cov", why, own, "clip_cov_ratio clip_cov_lb clip_cov_ub"
        yield loss == "kl_cov", why, own, "kl_cov_ratio ppo_kl_coef"
        yield loss == "dro", why, own, "dro_beta"
        yield loss not in ("sapo", "gpg", "dro", "kl_cov", "sft"), why, "actor", CLIPS
        yield loss in ("vanilla", "dppo_tv", "dppo_kl"), why, "actor", "clip_ratio_c"
    if estimator in ESTIMATORS.split():
        why = f"the estimator is {estimator}"
        yield estimator == "gae", why, "algorithm", "lam"
        yield estimator in ("gae", "reinforce_plus_plus"), why, "algorithm", "gamma"
        yield estimator == "gdpo", why, "algorithm", "gdpo_reward_keys gdpo_reward_weights"
        is_grpo = "grpo" in estimator or estimator == "gdpo"
        yield is_grpo, why, "algorithm", "norm_adv_by_std_in_grpo"


def _sampling(values: Values, engine: str, on_gpu: bool) -> Rules:
    if engine in ("vllm", "hf", "servers"):
        is_vllm, names = engine == "vllm", "gpu_memory_utilization enforce_eager"
        yield is_vllm and on_gpu, "it is for vLLM on a GPU", "rollout", names
        yield on_gpu or not is_vllm, "vLLM on a CPU turns compilation off", "model", "compile"
        yield is_vllm, f"the engine is {engine}", "rollout.engine_kwargs", "vllm"
    section = "rollout.multi_turn"
    for_tools = "max_parallel_calls max_tool_response_length tool_response_truncate_side"
    names = f"""function_tool_path format max_assistant_turns max_user_turns max_turn_length timeout
        isolation tool_config_path environment.path environment.name environment.call_reset
        {for_tools}"""
    yield values[f"{section}.enable"], OFF, section, names
    sources = ("function_tool_path", "tool_config_path", "environment.path")
    has_tools = any(values[f"{section}.{name}"] for name in sources)
    yield has_tools, "it has no tools", section, f"format {for_tools}"
    yield values[f"{section}.environment.path"], "there is no path", section, "environment.name"

    validates, why, section = (
        values["data.val_files"],
        "data.val_files is empty",
        "rollout.val_kwargs",
    )
    yield validates, why, section, "n do_sample temperature top_k top_p"
    yield validates, why, "data", "val_max_samples"
    yield (
        validates,
        why,
        "trainer",
        "val_before_train test_freq log_val_generations validation_data_dir",
    )
    may_sample = values[f"{section}.do_sample"] is not False
    yield may_sample, "do_sample is false", section, "temperature top_k top_p"
    is_used = values['val_temperature'] or not may_sample
    yield is_used, "the temperature is 0", section, "do_sample top_k top_p"
    has_steps = values["trainer.total_training_steps"]
    yield not has_steps, "trainer.total_training_steps is set", "trainer", "total_epochs"
    yield (
        values["data.shuffle"] or values["data.sampler.path"],
        "data.shuffle is false",
        "data",
        "seed",
    )
    yield values["data.sampler.path"], "there is no path", "data.sampler", "name"
    yield not values["data.filter_overlong_prompts"], "they are filtered", "data", "truncation"


def _scoring(values: Values) -> Rules:
    section = "reward.custom_reward_function"
    yield values[f"{section}.path"], "there is no path", section, "name reward_kwargs"
    by_model = values["reward.reward_model.enable"]
    has_rules = not by_model or values["reward.reward_model.add_rule_reward"]
    is_custom, why = values[f"{section}.path"], "no built-in scorer is used"
    yield has_rules and not is_custom, why, "reward", "gsm8k_method"
    yield not is_custom, "there is a custom scorer", "reward.reward_model", "add_rule_reward"
    why = "the reward model alone scores"
    yield has_rules or is_custom, why, "reward", "num_workers timeout timeout_score"
    yield values["reward.num_workers"], "reward.num_workers is 0", "reward", "timeout timeout_score"
    section = "reward.reward_kwargs"
    names = "max_resp_len overlong_buffer_cfg.len overlong_buffer_cfg.penalty_factor"
    yield values[f"{section}.overlong_buffer_cfg.enable"], OFF, section, names
    yield is_custom, "there is no custom scorer", "reward", "max_concurrent max_rpm"
    yield not is_custom, "there is a custom scorer", "reward", "sandbox_fusion"
    yield (
        values["reward.sandbox_fusion.url"],
        "there is no url",
        "reward.sandbox_fusion",
        "max_concurrent memory_limit_mb",
    )


def _schedules(values: Values) -> Rules:
    mode = values["trainer.v1.trainer_mode"]
    why, is_separate = f"trainer_mode is {mode}", mode == "separate_async"
    yield mode == "colocate_async", why, "trainer.v1", "colocate_async"
    yield is_separate, why, "trainer.v1", "separate_async"
    yield is_separate, why, "rollout", "nnodes n_gpus_per_node"
    yield mode != "sync", why, "trainer.v1", "sampler"
    yield values["skip.rollout.enable"], OFF, "skip.rollout", "dump_dir steps action"
    why = f"trainer.resume_mode is {values['trainer.resume_mode']}"
    yield values["trainer.resume_mode"] == "resume_path", why, "trainer", "resume_from_path"
    yield (
        values["trainer.metric_for_best_model"],
        "no metric is named",
        "trainer",
        "greater_is_better",
    )
    yield values["global_profiler.steps"], "no steps are named", "global_profiler", "save_path"
