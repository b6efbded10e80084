"""Inject an error into any phase of a run's third step."""

import contextlib
from unittest import mock

import harness  # noqa: F401  # before transformers' models
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import algos
import data
import rewards
import rollout
import train_ppo
import workers
from picoverl import distributed
from picoverl.forward.model import ValueModel
from picoverl.run.folder import RunFolder
from picoverl.run.monitor import Monitor

# For each phase: the method that raises, and the checkpoint that must then be saved.
PHASES = {
    "data": (data.Prompts, "batch", "global_step_2"),
    "weight sync": (rollout.BuiltinEngine, "load", "global_step_2"),
    "generation": (rollout.BuiltinEngine, "complete", "global_step_2"),
    "scoring": (rewards.Scorer, "_by_function", "global_step_2"),
    "in a block": (LlamaMLP, "forward", "global_step_2"),  # FSDP has its weights gathered
    "reference": (workers.Reference, "log_probs", "global_step_2"),
    "values": (ValueModel, "forward", "global_step_2"),
    "advantages": (algos, "with_advantages", "global_step_2"),
    "backward": (torch.Tensor, "backward", "global_step_2"),
    "actor": (workers.Actor, "update", "unfinished_step_3"),  # the critic has moved on
    "report": (Monitor, "report", "global_step_3"),
    "validation": (train_ppo.Trainer, "validate", "global_step_3"),
    "export": (RunFolder, "export", "global_step_3"),
}


@contextlib.contextmanager
def failing(phase, rank=0):
    """Make this rank raise once, the first time that it enters the phase after step 2."""
    owner, name, _ = PHASES[phase]
    original, step = getattr(owner, name), train_ppo.Trainer.step
    is_armed = False

    def arming(trainer, before):
        nonlocal is_armed
        if before.step == 2 and distributed.rank() == rank:
            is_armed = True
        return step(trainer, before)

    def raising(*arguments, **options):
        nonlocal is_armed
        if is_armed and not torch.is_inference_mode_enabled():  # the engine has blocks too
            is_armed = False
            raise ZeroDivisionError("Injected")
        return original(*arguments, **options)

    with (
        mock.patch.object(train_ppo.Trainer, "step", arming),
        mock.patch.object(owner, name, raising),
        mock.patch.multiple("picoverl.run.failures", POLL_SECONDS=0.02, GRACE_SECONDS=0.1),
    ):
        yield
