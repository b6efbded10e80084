"""From the settings to the sources of the policy, the critic and the teachers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from picoverl.errors import ConfigError, did_you_mean, notice
from picoverl.extensions.media import store
from picoverl.extensions.model_parallel import sharding
from picoverl.extensions.lora import Adapter, adapted_layers, linear_names, unmatched
from picoverl.models.source import Media, ModelSource, reading
from picoverl.prompts.cache import PromptCache
from picoverl.extensions.model_parallel import settings
from picoverl.settings import schema
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config
    from config import CriticModelConfig
    from config import ModelConfig




def read_policy(cfg: ModelConfig) -> ModelSource:
    policy = ModelSource.read(
        "model.path", cfg.path, True, cfg.tokenizer_path, cfg.override_config, cfg.trust_remote_code
    )
    size = policy.text_config.vocab_size
    if cfg.tokenizer_path and len(policy.tokenizer) > size:
        raise ConfigError(
            f"model.tokenizer_path has {len(policy.tokenizer)} tokens, and the model only {size}. "
            "Choose the model's own tokenizer."
        )
    if cfg.custom_chat_template:
        policy.tokenizer.chat_template = cfg.custom_chat_template
    if cfg.lora_adapter_path:
        path = str(Path(cfg.lora_adapter_path).expanduser())
        with reading("model.lora_adapter_path", path):
            policy = replace(policy, adapter=Adapter.read(path))
    elif cfg.lora_rank > 0:
        targets = cfg.target_modules
        if targets == ("all-linear",):  # peft would add experts and routers, which are no layers
            targets = linear_names(policy.empty_policy())
        new = Adapter.new(cfg.lora_rank, cfg.lora_alpha, targets, cfg.exclude_modules)
        policy = replace(policy, adapter=new)
    model = policy.empty_policy()  # what cannot be built is refused now
    if cfg.lora_rank > 0 and not cfg.lora_adapter_path:
        _require_matches(cfg, policy, model)
    return policy


def _require_matches(cfg: ModelConfig, policy: ModelSource, model: Any) -> None:
    """peft is content if any one name matches."""
    whole, adapted = policy.whole(), list(adapted_layers(model))
    modules = [name for each in (whole, model) for name, _ in each.named_modules()]
    known = {name.rpartition(".")[2] for name in linear_names(whole)}
    problems = [
        f"model.target_modules: {name} matches no layer that is trained.{did_you_mean(name, known)}"
        for name in unmatched(cfg.target_modules, adapted)
    ]
    problems += [
        f"model.exclude_modules: {name} matches no module.{did_you_mean(name, known)}"
        for name in unmatched(cfg.exclude_modules, modules)
    ]
    if problems:
        raise ConfigError(*problems)


def read_critic(cfg: ModelConfig | CriticModelConfig, policy: ModelSource) -> ModelSource:
    """The critic reads the policy's token ids, so they must mean the same to it."""
    critic = ModelSource.read(
        "critic.model.path", cfg.path, False, None, cfg.override_config, cfg.trust_remote_code
    )
    require_same_vocabulary(critic, policy, may_have_more=True)  # a padding token, say
    if critic.head_kind != "CausalLM" and critic.config.num_labels != 1:
        raise ConfigError(
            f"{critic.key}: {critic.path} has {critic.config.num_labels} labels, and a value "
            "head has one. Choose a one-label classifier or a language model."
        )
    return critic


def read_teachers(config: Config, policy: ModelSource) -> dict[str, ModelSource]:
    """By the value of `teacher_key` that chooses each. A lone teacher takes every row."""
    section, teachers = "distillation.teacher_models", dict[str, ModelSource]()
    entries = config.distillation.teacher_models
    if not entries:
        raise ConfigError(f"distillation.enabled needs {section}.teacher_model.model_path.")
    for name, entry in entries.items():
        key, fields = f"{section}.{name}", entry if isinstance(entry, dict) else {}
        for unknown in fields.keys() - {"model_path", "key"}:
            raise ConfigError(f"{key}.{unknown}: no such setting. Use model_path and key.")
        if not fields.get("model_path"):
            raise ConfigError(f"{key} needs a model_path.")
        if len(entries) > 1 and (fields.get("key") is None or str(fields["key"]) in teachers):
            raise ConfigError(f"{key} needs a key of its own, since there are several teachers.")
        path, trust = str(fields["model_path"]), config.model.trust_remote_code
        teacher = ModelSource.read(f"{key}.model_path", path, False, trust_remote_code=trust)
        require_same_vocabulary(teacher, policy, may_have_more=False)
        _share_stop_ids(teacher, policy)
        teachers[str(fields.get("key"))] = teacher
    if config.distillation.top_k > policy.text_config.vocab_size:
        raise ConfigError("distillation.distillation_loss.topk exceeds the vocabulary. Lower it.")
    return teachers


def _share_stop_ids(teacher: ModelSource, student: ModelSource) -> None:
    """The student learns to end as its teacher does. It must stop there, and so must its export."""
    size = min(student.text_config.vocab_size, len(student.tokenizer))
    if new := [each for each in teacher.stop_ids if each not in student.stop_ids and each < size]:
        student.generation_config.eos_token_id = [*student.stop_ids, *new]
        names = ", ".join(student.tokenizer.convert_ids_to_tokens(new))
        notice(f"note: responses also end at {names}, as those of {teacher.path} do.")


def require_same_vocabulary(other: ModelSource, policy: ModelSource, may_have_more: bool) -> None:
    size, policy_size = other.text_config.vocab_size, policy.text_config.vocab_size
    if other.tokenizer is None or other.path == policy.path:
        is_same = size == policy_size
    else:
        own, wanted = other.tokenizer.get_vocab().items(), policy.tokenizer.get_vocab().items()
        is_same = (wanted <= own if may_have_more else wanted == own) and size >= policy_size
    if not is_same:
        raise ConfigError(
            f"{other.key}: {other.path} has another vocabulary than {policy.path}. "
            "Choose a model with the policy's tokenizer, and no smaller an embedding table."
        )


def layout_problems(
    config: object, policy: ModelSource | None, critic: ModelSource | None, has_reference: bool
) -> Iterator[str]:
    sources = {"actor": policy, "ref": policy if has_reference else None, "critic": critic}
    for role, source in sources.items():
        if source and layouts.of(config, role).ranks_for_experts > 1:
            yield from sharding.problems(config, role, source.empty(source.auto_class))
    mode = layouts.replay_mode(config)
    if policy and mode != "disabled" and not sharding.routers_of(policy.empty_policy()):
        yield f"router_replay.mode is {mode}, but {policy.path} has no routers of experts. Drop it."


def with_towers(
    config: Config,
    caches: list[PromptCache],
    policy: ModelSource,
    critic: ModelSource | None,
    teachers: dict[str, ModelSource],
) -> tuple[ModelSource, ModelSource | None, dict[str, ModelSource]]:
    """The same models, which keep their towers if any of these prompts has media."""
    counts = {kind: max((x.most_media(kind) for x in caches), default=0) for kind in store.KINDS}
    if not any(counts.values()):
        return policy, critic, teachers
    for other in filter(None, [critic, *teachers.values()]):
        if other.config.model_type != policy.config.model_type:
            raise ConfigError(
                f"{other.key}: the data has media, which {other.path} must read as the policy "
                f"does. Choose a model of the family {policy.config.model_type}."
            )
    values = schema.values(config)
    media = Media(counts, values["data.mm_processor_kwargs"])
    policy = replace(
        policy, media=replace(media, freezes_vision=values["actor.freeze_vision_tower"])
    )
    cfg = config.model
    if cfg.lora_rank and not cfg.lora_adapter_path and cfg.target_modules == ("all-linear",):
        targets = linear_names(replace(policy, adapter=None).empty_policy())
        new = Adapter.new(cfg.lora_rank, cfg.lora_alpha, targets, cfg.exclude_modules)
        policy = replace(policy, adapter=new)
    teachers = {key: replace(each, media=media) for key, each in teachers.items()}
    return policy, critic and replace(critic, media=media), teachers
