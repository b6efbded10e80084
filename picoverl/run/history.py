"""Tell whether two sets of settings give the same results, and record what a resume changed.

A run's config.yaml has only its latest settings. history.json adds what the report needs to tell
results apart: the settings of earlier steps, the inputs' content, and how each validation was done.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from picoverl import distributed, files, fingerprints, user_code
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.identity import flat_settings, is_same
from picoverl.settings import schema

if TYPE_CHECKING:
    from config import Config
    from picoverl.run.folder import RunFolder
    from train_ppo import Setup

FILE = "history.json"

# Groups of settings, as shell patterns.
# These say where results go, and how often.
BOOKKEEPING = (
    "trainer.*_dir", "trainer.*_name", "trainer.logger", "trainer.log_val_generations",
    "trainer.test_freq", "trainer.val_before_train", "trainer.save_*", "trainer.resume_mode",
    "trainer.max_actor_ckpt_to_keep", "actor.checkpoint.*", "global_profiler.*",
    "skip.rollout.dump_dir",
)  # fmt: skip
# These say how the work is done, and when to give up. They are what mends a failed run.
EXECUTION = (
    "model_engine", "model.compile", "*.enable_gradient_checkpointing", "*offload*", "*.fsdp*",
    "*parallel*_size", "*_per_gpu", "*.ppo_micro_batch_size", "*.use_dynamic_bsz", "*.nnodes",
    "*.n_gpus_per_node", "*.trust_remote_code", "rollout.name", "rollout.server_urls",
    "rollout.max_num_seqs", "rollout.gpu_memory_utilization", "rollout.enforce_eager",
    "rollout.engine_kwargs.*", "rollout.max_logprob_gap", "rollout.multi_turn.isolation",
    "*timeout", "*.max_concurrent", "reward.num_workers", "reward.max_retries", "reward.max_rpm",
    "reward.error_score", "reward.timeout_score", "reward.sandbox_fusion.url",
    "trainer.max_skipped_updates", "algorithm.filter_groups.max_num_gen_batches",
)  # fmt: skip
LENGTH = ("trainer.total_training_steps", "trainer.total_epochs")
# These say how the validation's rows are asked, sampled and scored.
VALIDATION_METHOD = (
    "data.system_prompt", "data.prompt_suffix", "data.apply_chat_template_kwargs",
    "model.custom_chat_template", "data.default_source",
    "rollout.val_kwargs.*", "rollout.stop", "rollout.ignore_eos", "rollout.multi_turn.*",
    "data.max_response_length", "reward.custom_reward_function.*", "reward.reward_model.*",
    "reward.reward_weights", "reward.gsm8k_method", "distillation.teacher_*",
)  # fmt: skip
VALIDATION = ("data.val_*", *VALIDATION_METHOD)
# Earlier releases stored these defaults, which have changed since.
FORMER_DEFAULTS = {
    "data.continue_final_message": False,
    "reward.timeout_score": 0.0,
    "rollout.multi_turn.environment.call_reset": False,
    "rollout.multi_turn.max_tool_response_length": 256,
    "trainer.greater_is_better": True,
    "trainer.v1.sampler.max_off_policy_strategy": "drop",
}


def is_in(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def shapes_results(key: str) -> bool:
    return not is_in(key, BOOKKEEPING + EXECUTION)


def changed_keys(stored: dict[str, Any], config: Config, given: Collection[str] = ()) -> list[str]:
    """Return the keys whose values differ from the `stored` ones.

    A default that has changed since an earlier release is no change, unless the user has `given`
    that key. Nor is a setting that the release did not have, while it is at its default.
    """
    defaults = {key: setting.default for key, setting in schema.settings(type(config)).items()}
    keys = []
    for key, value in flat_settings(config).items():
        default = schema.to_tree(defaults[key])
        old = stored.get(key, default)
        is_new_default = key in FORMER_DEFAULTS and (old, value) == (FORMER_DEFAULTS[key], default)
        if not is_same(old, value) and (key in given or not is_new_default):
            keys.append(key)
    return keys


@dataclass
class History:
    """The content of history.json. A run of an earlier release has an empty one."""

    # For each resume: its checkpoint's "step", and the "settings" that were in force until then.
    resumes: list[dict[str, Any]] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints, by the input's name
    # Two validations' results can be compared only if they have the same id.
    validation_id: str = ""  # that of the latest job
    validations: dict[str, str] = field(default_factory=dict)  # each one's id, by step

    @classmethod
    def read(cls, folder: Path) -> History:
        try:
            return cls(**json.loads((folder / FILE).read_text()))
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, folder: Path) -> None:
        files.write_lines(folder / FILE, [json.dumps(asdict(self), indent=1)])


def begin(folder: RunFolder, setup: Setup, checkpoint: Checkpoint | None) -> None:
    """Bring the history and best/ in line with the metrics that a new job has kept."""
    if not setup.config.trainer.val_only:
        distributed.on_first_rank(lambda: _begin(folder, setup, checkpoint))


def _begin(folder: RunFolder, setup: Setup, checkpoint: Checkpoint | None) -> None:
    history = History.read(folder.path) if folder.lines else History()
    history.inputs = _inputs(setup)
    history.validation_id = _validation_id(setup)
    if checkpoint:
        step = checkpoint.progress["step"]
        history.resumes = [resume for resume in history.resumes if resume["step"] < step]
        if replaced := _replaced_settings(checkpoint, setup.config):
            history.resumes.append({"step": step, "settings": replaced})
    history.write(folder.path)

    if any(folder.path.glob("*best/best.json")):
        from picoverl.extensions import best_model

        best_model.review(folder, checkpoint)


def _replaced_settings(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """Return the checkpoint's settings that this run changes, if they shaped its steps."""
    ignored = ["trainer.resume_from_path"]
    optim = config.actor.optim
    if optim.lr_scheduler_type == "constant" and not optim.lr_warmup_steps_ratio:
        ignored += LENGTH  # the steps so far were those of a longer run
    replaced = {}
    for key in changed_keys(checkpoint.settings, config):
        if key in checkpoint.settings and key not in ignored and shapes_results(key):
            replaced[key] = checkpoint.settings[key]
    return replaced


def _inputs(setup: Setup) -> dict[str, str]:
    """Return fingerprints of what the settings only name, unless the seed chooses it."""
    data = setup.config.data
    inputs = {"model": setup.policy.fingerprint(), "scorer": _method_id(setup.config)}
    if setup.prompts and data.train_max_samples <= 0:
        inputs["training data"] = setup.prompts.fingerprint
    if setup.val_prompts and data.val_max_samples <= 0:
        inputs["validation data"] = setup.val_prompts.fingerprint
    return inputs


def add_validation(folder: RunFolder, setup: Setup, step: int) -> None:
    if folder.is_writer:
        history = History.read(folder.path)
        is_evaluation = setup.config.trainer.val_only
        # A job keeps the id that it began with, even if its scorer's file is edited meanwhile.
        validation_id = _validation_id(setup) if is_evaluation else history.validation_id
        history.validations[str(step)] = validation_id
        history.write(folder.path)


def _validation_id(setup: Setup) -> str:
    if not setup.val_prompts:
        return ""
    method = [_method_id(setup.config), setup.config.rollout.val_temperature]
    return fingerprints.of_values([setup.val_prompts.fingerprint, *method])


def _method_id(config: Config) -> str:
    """Return a fingerprint of how samples are drawn and scored, with users' code by its content."""
    settings = schema.settings(type(config))
    method = {}
    for key, value in flat_settings(config).items():
        # Leaving out the defaults keeps the fingerprint when a later version adds a setting.
        if value == schema.to_tree(settings[key].default):
            continue
        if is_in(key, VALIDATION_METHOD) and shapes_results(key):
            method[key] = _content_of(value) if key.endswith("path") else value
    return fingerprints.of_values(method)


def _content_of(name: str) -> str:
    """Return the text of a file, or else its name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.read_text(encoding="utf-8", errors="replace")
    if name in user_code.IN_MEMORY:  # its made-up name differs from call to call
        return ""
    return name
