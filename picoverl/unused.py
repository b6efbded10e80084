"""Warnings for settings that the user gave and that do nothing in this run."""

from collections.abc import Iterator
from typing import Any

from picoverl.loader import Command


def warnings(command: Command[Any], plan: Any, engine: str, on_gpu: bool) -> Iterator[str]:
    config = command.config
    rules = [*_models(config, plan), *_algorithm(config), *_sampling(config, engine, on_gpu)]
    for key in (key for key in command.given if not key.endswith((".enable", ".enabled"))):
        for is_used, reason, section, starts in rules:
            if not is_used and key.startswith(tuple(f"{section}.{s}" for s in starts.split(" "))):
                yield f"{key} has no effect in this run: {reason}."
                break
    if config.actor.use_kl_loss and config.actor.kl_loss_type in ("kl", "k1"):
        yield "actor.kl_loss_type=k1 has no gradient on average, so it pulls nowhere. Use k2."


# What must hold, the reason if it does not, a section, and the starts of the names in it: "" for
# all. A switch called `enable` always has an effect.
Rules = Iterator[tuple[Any, str, str, str]]
OFF = "it is not enabled"


def _models(config: Any, plan: Any) -> Rules:
    yield plan.critic, "there is no critic", "critic", ""
    yield plan.reference, "there is no reference", "ref", ""
    yield plan.old_policy_pass, "there is no old-policy pass", "rollout", "log_prob"
    for role, update in (("actor", config.actor), ("critic", config.critic)):
        dynamic, optim, mode = update.use_dynamic_bsz, update.optim, update.loss_agg_mode
        is_cosine = optim.lr_scheduler_type == "cosine"
        yield dynamic, "use_dynamic_bsz is false", role, "ppo_max_token_len"
        yield not dynamic, "use_dynamic_bsz is true", role, "ppo_micro_batch_size"
        yield is_cosine, "the schedule is constant", role, "optim.min_lr optim.num_cycles"
        yield optim.lr_warmup_steps <= 0, "lr_warmup_steps is set", role, "optim.lr_warmup_steps_"
        yield mode.endswith("-norm"), f"loss_agg_mode is {mode}", role, "loss_scale_factor"

    model, shape = config.model, "lora_alpha target_ exclude_"
    has_lora = model.lora_rank or model.lora_adapter_path
    yield has_lora, "model.lora_rank is 0", "model", shape
    yield not model.lora_adapter_path, "the adapter has its own", "model", f"lora_rank {shape}"
    yield not has_lora, "with LoRA the reference is inside the actor", "ref", "fsdp_config"
    for key, fsdp in config.fsdp_sections().items():
        yield config.model_engine == "dp", "model_engine is ddp", key, "fsdp_size"
        by_fsdp = fsdp.offload_policy
        yield not by_fsdp, "offload_policy does more", key, "param_offload optimizer_offload"
    yield config.reward.reward_model.enable, OFF, "reward.reward_model", ""


def _algorithm(config: Any) -> Rules:
    actor, algorithm = config.actor, config.algorithm
    yield actor.use_kl_loss, "actor.use_kl_loss is false", "actor", "kl_loss"
    yield algorithm.use_kl_in_reward, "algorithm.use_kl_in_reward is false", "algorithm", "kl_"
    is_adaptive = algorithm.kl_ctrl.type == "adaptive"
    yield is_adaptive, "the control is fixed", "algorithm.kl_ctrl", "target_kl horizon"
    yield algorithm.filter_groups.enable, OFF, "algorithm.filter_groups", ""
    yield algorithm.filter_groups.enable, "algorithm.filter_groups is off", "data", "gen_batch_size"

    distillation, section = config.distillation, "distillation.distillation_loss"
    as_advantage = distillation.distillation_loss.use_policy_gradient
    why = "use_task_rewards is off"
    yield distillation.enabled, OFF, "distillation", ""
    yield distillation.top_k, "the loss reads the sampled token alone", section, "topk log_prob"
    yield as_advantage, "use_policy_gradient is false", section, "policy_loss clip"
    yield config.uses_task_rewards, why, section, "distillation_loss_coef"
    yield config.uses_task_rewards, why, "algorithm", "adv_ gamma lam norm_ gdpo"
    yield config.uses_task_rewards, why, "actor", "policy_loss.loss_mode"

    loss = actor.policy_loss.loss_mode
    why = f"the loss is {loss}"
    yield loss == "sapo", why, "actor", "tau_"
    yield loss == "clip_cov", why, "actor.policy_loss", "clip_cov"
    yield loss == "kl_cov", why, "actor.policy_loss", "kl_cov ppo_kl_coef"
    yield loss == "dro", why, "actor.policy_loss", "dro_beta"
    yield loss not in ("sapo", "gpg", "dro", "kl_cov"), why, "actor", "clip_ratio"
    yield loss not in ("gspo", "cispo", "geo_mean", "clip_cov"), why, "actor", "clip_ratio_c"

    estimator = algorithm.adv_estimator
    why = f"the estimator is {estimator}"
    yield estimator == "gae", why, "algorithm", "lam"
    yield estimator in ("gae", "reinforce_plus_plus"), why, "algorithm", "gamma"
    yield estimator == "gdpo", why, "algorithm", "gdpo"
    yield "grpo" in estimator or estimator == "gdpo", why, "algorithm", "norm_adv"

    correction, section = algorithm.rollout_correction, "algorithm.rollout_correction"
    ppo_bypass = correction.bypass_mode and correction.loss_type == "ppo_clip"
    yield not ppo_bypass, "ppo_clip's ratio is the importance weight", section, "rollout_is"
    yield correction.rollout_is, "rollout_is is null", section, "rollout_is_"
    yield correction.rollout_rs, "rollout_rs is null", section, "rollout_rs_"
    yield correction.bypass_mode, "bypass_mode is false", section, "loss_type"


def _sampling(config: Any, engine: str, on_gpu: bool) -> Rules:
    data, rollout, reward = config.data, config.rollout, config.reward
    is_vllm, turns = engine == "vllm", rollout.multi_turn
    yield is_vllm and on_gpu, "it is for vLLM on a GPU", "rollout", "gpu_memory enforce_eager"
    yield on_gpu or not is_vllm, "vLLM on a CPU turns compilation off", "model", "compile"
    yield is_vllm, "the engine is hf", "rollout", "engine_kwargs"
    yield turns.enable, OFF, "rollout.multi_turn", ""
    for_tools = "max_parallel_calls max_tool_response_length tool_response_truncate_side"
    yield turns.function_tool_path, "it has no tools", "rollout.multi_turn", for_tools
    why = "data.val_files is empty"
    yield data.val_files, why, "rollout", "val_kwargs"
    yield data.val_files, why, "data", "val_max_samples"
    yield data.val_files, why, "trainer", "test_freq log_val validation_data"
    does_sample = rollout.val_kwargs.do_sample
    yield does_sample, "do_sample is false", "rollout.val_kwargs", "temperature top_"
    yield data.shuffle, "data.shuffle is false", "data", "seed"
    yield not data.filter_overlong_prompts, "they are filtered", "data", "truncation"

    custom, overlong = reward.custom_reward_function, reward.reward_kwargs.overlong_buffer_cfg
    yield custom.path, "there is no path", "reward.custom_reward_function", "name reward_"
    yield reward.num_workers, "reward.num_workers is 0", "reward", "timeout"
    yield overlong.enable, OFF, "reward.reward_kwargs", "max_resp_len"
    yield config.global_profiler.steps, "no steps are named", "global_profiler", "save_path"
