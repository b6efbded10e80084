"""What a schedule may do besides giving each step its samples, and which one a run has."""

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor

from picoverl import protocols
from picoverl.run.monitor import Monitor
from picoverl.settings import modes, schema

# Each is imported only by a run that has it.
BUILT_IN = {
    "colocate_async": ("colocated", "Colocated"),
    "separate_async": ("separate", "Separate"),
}


class Progress(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def batches_drawn(self) -> int: ...


class Setup(Protocol):
    @property
    def config(self) -> protocols.Config: ...
    @property
    def policy(self) -> Any: ...
    @property
    def prompts(self) -> Any: ...
    @property
    def scorer(self) -> Any: ...
    @property
    def interaction(self) -> Any: ...
    @property
    def steps(self) -> int: ...


class Trainer(Protocol):
    """See train_ppo.py."""

    @property
    def setup(self) -> Setup: ...
    @property
    def log(self) -> Monitor: ...
    @property
    def actor(self) -> Any: ...
    @property
    def engine(self) -> Any: ...

    def collect(self, drawn: int, draw: Callable[[int], Any] | None = None) -> tuple[Any, int]: ...
    def after_scoring(self, samples: Any, number: int, /) -> Any: ...
    def validate(self, prompts: Any, step: int) -> None: ...


class Hooks:
    """The base of all schedules. Those in this package are given the stage files that they need."""

    trainer: Trainer

    def make_engine(self, colocated: Callable[[], Any]) -> Any:
        return colocated()

    def validate(self, prompts: Any, step: int) -> None:
        self.trainer.validate(prompts, step)

    def state(self) -> dict[str, Tensor]:
        """Sharded tensors for a checkpoint. All else goes in `state_dict`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def close(self) -> None:
        """The run is over, for whatever reason."""


class BuiltIn(Hooks):
    def __init__(self, trainer: Trainer, data: ModuleType, rollout: ModuleType) -> None:
        self.trainer, self.data, self.rollout = trainer, data, rollout
        self.config = trainer.setup.config
        self.values = schema.values(self.config)


def make(trainer: Trainer, registered: Mapping[str, Any], *stages: ModuleType) -> Any:
    """`stages` are data.py and rollout.py."""
    values = schema.values(trainer.setup.config)
    mode = "sync" if values["trainer.val_only"] else values["trainer.v1.trainer_mode"]
    if modes.is_sft(trainer.setup.config):
        module, name = "sft", "Demonstrations"
    elif values["skip.rollout.enable"]:
        module, name = "reuse", "Reusing"
    elif mode in registered:
        return registered[mode](trainer)
    else:
        module, name = BUILT_IN[mode]
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(trainer, *stages)


def only_generates(setup: Setup, rollout: ModuleType) -> bool:
    """Under separate_async, the last ranks stay in here for the whole run."""
    if not modes.generating_ranks(setup.config):
        return False
    return bool(importlib.import_module(f"{__package__}.generators").serve(setup, rollout))
