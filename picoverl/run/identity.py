"""Tell whether two jobs are the same training: by their settings, and by their inputs' content."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from picoverl import user_code
from picoverl.compose.interpolate import escape
from picoverl.settings import schema, secrets

if TYPE_CHECKING:
    from config import Config
    from train_ppo import Setup

# Groups of settings, as shell patterns.
# These say where results go, how often, and what they are compared with.
BOOKKEEPING = (
    "trainer.*_dir", "trainer.*_name", "trainer.logger", "trainer.log_val_generations",
    "trainer.test_freq", "trainer.val_before_train", "trainer.save_freq", "trainer.resume_*",
    "trainer.max_actor_ckpt_to_keep", "actor.checkpoint.*", "global_profiler.*",
    "skip.rollout.dump_dir", "published.*",
)  # fmt: skip
# These say how the work is done, and when to give up. They are what fixes a failed run.
EXECUTION = (
    "model_engine", "model.compile", "model.fuse", "*.enable_gradient_checkpointing", "*offload*",
    "*.fsdp*", "*parallel*_size", "*_per_gpu", "*.ppo_micro_batch_size", "*.use_dynamic_bsz",
    "*.nnodes", "*.n_gpus_per_node", "*.trust_remote_code", "rollout.name", "rollout.server_urls",
    "rollout.max_num_*", "rollout.gpu_memory_utilization", "rollout.enforce_eager",
    "rollout.engine_kwargs.*", "rollout.max_logprob_gap", "rollout.multi_turn.isolation",
    "*timeout", "*.max_concurrent", "reward.num_workers", "reward.max_retries", "reward.max_rpm",
    "reward.sandbox_fusion.url", "reward.reward_model.server_url", "trainer.max_skipped_updates",
)  # fmt: skip
CODE = ("*path", "model.external_lib", "*.optimizer_impl")  # those of them that name a file
# These come with the model. Their fingerprints stand under the settings that can replace them.
MODEL_PARTS = {
    "model.tokenizer_path": "the tokenizer",
    "model.custom_chat_template": "the chat template",
    "model.override_config": "the model's config.json",
}
LENGTH = ("trainer.total_training_steps", "trainer.total_epochs")

# The defaults of version 0.1.0 that have changed since, and today's. Its runs keep the first.
FORMER_DEFAULTS = {
    "data.continue_final_message": (False, None),
    "reward.reward_model.truncation": ("left", "error"),
    "reward.timeout_score": (0.0, None),
    "rollout.multi_turn.environment.call_reset": (False, None),
    "rollout.multi_turn.environment.seed_bits": (62, 31),
    "rollout.multi_turn.max_parallel_calls": (1, None),
    "rollout.multi_turn.max_tool_response_length": (256, None),
    "trainer.greater_is_better": (True, None),
    "trainer.v1.sampler.max_off_policy_strategy": ("drop", "wait"),
}


@dataclass(frozen=True)
class Identity:
    """What a job can safely write down about itself. Each field is by a setting's dotted key."""

    settings: dict[str, Any]
    fingerprints: dict[str, str]  # of the models and the data; version 0.1.0 stored none
    digests: dict[str, str]  # of the values that `settings` withholds
    has_former_defaults: bool = False  # whether version 0.1.0 began the run

    @classmethod
    def of_config(cls, config: Config) -> Identity:
        return cls(secrets.safe_settings(config), {}, secrets.digests(config))

    @classmethod
    def of_job(cls, setup: Setup, may_download: bool = False) -> Identity:
        """Describe a job. Weights that are not on this machine yet need `may_download`."""
        overrides = setup.config.model.override_config
        found = {
            "model.tokenizer_path": setup.policy.tokenizer_fingerprint(),
            "model.custom_chat_template": setup.policy.template_fingerprint(),
            "model.override_config": setup.policy.config_fingerprint(overrides),
        }
        if adapter := setup.policy.adapter_fingerprint(may_download):
            found["model.lora_adapter_path"] = adapter
        models = {
            "model.path": [setup.policy],
            "critic.model.path": [setup.critic] if setup.critic else [],
            "distillation.teacher_models": list(setup.teachers.values()),
        }
        for key, sources in models.items():
            if sources and (may_download or all(source.is_downloaded for source in sources)):
                found[key] = "+".join(source.fingerprint() for source in sources)
        if setup.prompts:
            found["data.train_files"] = setup.prompts.fingerprint
        if setup.val_prompts:
            found["data.val_files"] = setup.val_prompts.fingerprint
        return replace(cls.of_config(setup.config), fingerprints=found)

    def has_same_value(self, new: Identity, key: str) -> bool:
        """Return whether both jobs give a setting the same value. A new API key is no change."""
        if key not in self.settings:  # the setting is newer than this job
            return True
        if key in self.digests or key in new.digests:
            return self._digest(key) == new._digest(key)
        old, value = self.settings[key], new.settings[key]
        return is_same(old, value) or old == escape(value)  # config.yaml escapes a literal ${

    def _digest(self, key: str) -> str:
        return self.digests.get(key) or secrets.digest(key, self.settings[key])

    def changes_to(self, new: Identity) -> dict[str, str]:
        """Return a sentence, by key, for each difference. A moved file or model is none."""
        changes = {}
        for key, value in new.settings.items():
            has_same_value = self.has_same_value(new, key)
            is_unchanged = has_same_value
            if key in self.fingerprints and key in new.fingerprints:
                is_unchanged = self.fingerprints[key] == new.fingerprints[key]
            if is_unchanged:
                continue
            if has_same_value:
                changes[key] = f"the content of {_name_of_input(key, value)} has changed"
            elif self.settings[key] == value:
                changes[key] = f"{key} ({value}) has another value"
            else:
                changes[key] = f"{key} was {self.settings[key]!r} and is now {value!r}"
        return changes

    def differences_in_results(self, new: Identity) -> dict[str, str]:
        """Return those of the changes that would give a run other results."""
        differences = {}
        for key, change in self.changes_to(new).items():
            is_new_default = FORMER_DEFAULTS.get(key) == (self.settings[key], new.settings[key])
            if shapes_results(key) and not (self.has_former_defaults and is_new_default):
                differences[key] = change
        return differences


def user_code_fingerprints(config: Config) -> dict[str, str]:
    """Return, by key, a fingerprint of each scorer, tool or other file of code that is named."""
    found = {}
    for key, value in schema.values(config).items():
        names_code = isinstance(value, str) and is_in(key, CODE)
        if names_code and (fingerprint := user_code.fingerprint(value)):
            found[key] = fingerprint
    return found


def _name_of_input(key: str, value: Any) -> str:
    if key in MODEL_PARTS:
        return MODEL_PARTS[key]
    if isinstance(value, list):
        value = ", ".join(value)
    return f"{key} ({value})"


def is_in(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def shapes_results(key: str) -> bool:
    return not is_in(key, BOOKKEEPING + EXECUTION)


def is_same(old: Any, new: Any) -> bool:
    """Return whether two values of a setting are equal, or are two paths to the same file."""
    if old == new:
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, str) and isinstance(new, str):
        try:
            return Path(old).expanduser().samefile(Path(new).expanduser())
        except (OSError, RuntimeError, ValueError):
            return False
    return False
