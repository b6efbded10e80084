"""Settings that need or exclude one another. config.py has those that concern the algorithm.

Each check yields problems, with their fixes.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from picoverl.protocols import Dataclass
from picoverl.settings import layouts, modes, schema, unused

Values = dict[str, Any]  # by dotted key

FUNCTION = "reward.custom_reward_function.path"
NEEDS = {  # a setting that is on, and another that it needs
    "trainer.val_only": "data.val_files",
    "trainer.metric_for_best_model": "data.val_files",
    "data.custom_cls.path": "data.custom_cls.name",
    "data.custom_cls.name": "data.custom_cls.path",
    "reward.reward_model.enable": "reward.reward_model.model_path",
    "reward.reward_weights": FUNCTION,
    "rollout.multi_turn.environment.call_reset": "rollout.multi_turn.environment.path",
}


def problems(
    config: Dataclass, ranks: int, has_critic: bool, has_ref: bool = True
) -> Iterator[str]:
    values = schema.values(config)
    for key, needed in NEEDS.items():
        if values[key] and not values[needed]:
            yield f"{key} needs {needed}. Set that too, or drop the first."
    for role in [] if values["trainer.val_only"] else ["actor"] + ["critic"] * has_critic:
        yield from _update(values, role, ranks)
    yield from _sampling(values)
    yield from _distillation(values) if values["distillation.enabled"] else ()
    yield from _run(values)
    yield from _rewards(values)
    yield from _layout(values, ranks, modes.generating_ranks(config) or ranks)
    yield from modes.problems(config)
    yield from layouts.problems(
        config, ranks, ["actor"] + ["critic"] * has_critic + ["ref"] * has_ref
    )


def _sampling(values: Values) -> Iterator[str]:
    if (temperature := values["rollout.temperature"]) < 0.01:  # vLLM would quietly raise it to this
        yield (
            f"rollout.temperature is {temperature}, but training must sample. "
            "Set it to 0.01 or more; greedy decoding belongs in rollout.val_kwargs."
        )
    if values["rollout.top_k"] > 0 or values["rollout.top_p"] < 1:
        yield (
            "rollout.top_k and rollout.top_p would sample from another distribution than the one "
            "that the loss scores. Leave them at -1 and 1, and lower rollout.temperature instead; "
            "validation can use them, in rollout.val_kwargs."
        )


def _distillation(values: Values) -> Iterator[str]:
    key = "distillation.distillation_loss"
    if values[f"{key}.loss_mode"] in ("kl", "k1") and not values[f"{key}.use_policy_gradient"]:
        yield f"{key}.loss_mode=k1 has no gradient on average. Set use_policy_gradient, or use k3."
    if not values[f"{key}.use_task_rewards"] and values["algorithm.use_kl_in_reward"]:
        yield f"{key}.use_task_rewards is false, so rewards go unread. Use actor.use_kl_loss."


def _run(values: Values) -> Iterator[str]:
    if values["trainer.resume_mode"] == "resume_path" and not values["trainer.resume_from_path"]:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path."
    rollouts = values["trainer.rollout_data_dir"]
    if rollouts and rollouts == values["trainer.validation_data_dir"]:
        yield "trainer.rollout_data_dir and validation_data_dir would mix. Name two folders."
    if not values["data.train_files"] and not values["trainer.val_only"]:
        yield "data.train_files is empty. Name a file, or use --recipe demo."
    if "" in values["rollout.stop"]:
        yield "rollout.stop holds an empty text, which would end every turn at once. Drop it."
    key = "rollout.multi_turn"
    others = ("function_tool_path", "tool_config_path", "environment.path")
    if values[f"{key}.enable"] and not any(values[f"{key}.{name}"] for name in others):
        yield f"{key}.enable needs its function_tool_path, tool_config_path or environment.path."


def _update(values: Values, role: str, ranks: int) -> Iterator[str]:
    mini, batch_size = values[f"{role}.ppo_mini_batch_size"], values["data.train_batch_size"]
    if mini > batch_size:
        yield (
            f"{role}.ppo_mini_batch_size ({mini}) is larger than data.train_batch_size "
            f"({batch_size}). Both count prompts: lower the first."
        )
    if values[f"{role}.use_dynamic_bsz"]:
        return
    key = f"{role}.ppo_micro_batch_size"
    summed, per_rank = values[key], values[f"{key}_per_gpu"]
    if summed is None and per_rank is None:
        yield f"{role}.use_dynamic_bsz is false. Set {key}_per_gpu, or turn it on."
    elif summed and per_rank:
        yield f"{key} and {key}_per_gpu are both set. Keep the second."
    elif summed and summed < ranks:
        yield f"{key} ({summed}) is shared by {ranks} ranks. Raise it."


def is_url(text: str) -> bool:
    try:
        return urlsplit(text).scheme in ("http", "https") and bool(urlsplit(text).hostname)
    except ValueError:
        return False


def _rewards(values: Values) -> Iterator[str]:
    manager = values["reward.reward_manager.name"]
    if manager in ("batch", "group") and not values[FUNCTION]:
        yield f"reward.reward_manager.name={manager} needs {FUNCTION}."
    if (url := values["reward.sandbox_fusion.url"]) and not is_url(url):
        yield f"reward.sandbox_fusion.url is {url!r}. Write one such as http://localhost:8080/run_code."
    key = "reward.reward_kwargs.overlong_buffer_cfg"
    buffer, longest = values[f"{key}.len"], values["reward.reward_kwargs.max_resp_len"]
    if values[f"{key}.enable"] and buffer > longest:
        yield f"{key}.len ({buffer}) is longer than a response can be ({longest}). Lower it."


def _layout(values: Values, ranks: int, generating: int) -> Iterator[str]:
    sizes = {
        f"{key}.fsdp_size": min(values[f"{key}.fsdp_size"], ranks) for key in unused.FSDP_SECTIONS
    }
    for key in (f"{role}.ulysses_sequence_parallel_size" for role in ("actor", "critic", "ref")):
        sizes[key] = values[key]
    sizes["rollout.tensor_model_parallel_size"] = values["rollout.tensor_model_parallel_size"]
    for key, size in sizes.items():
        available = generating if key.startswith("rollout.") else ranks
        if size > 0 and available % size:
            yield (
                f"{key} ({size}) does not divide the number of ranks ({available}). "
                "Lower it, or start more ranks."
            )
