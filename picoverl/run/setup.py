"""What this package reads from the `Setup` of train_ppo.py."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from picoverl.models.source import ModelSource
from picoverl.protocols import Config, Prompt
from picoverl.scoring.reward_model import RewardModel
from picoverl.settings import unused


class Plan(unused.Plan, Protocol):
    @property
    def greedy_baseline(self) -> str: ...


class Prompts(Protocol):
    @property
    def summary(self) -> str: ...
    @property
    def longest(self) -> int: ...

    def take(self, indices: Sequence[int]) -> Sequence[Prompt]: ...


class Scorer(Protocol):
    @property
    def model(self) -> RewardModel | None: ...


class Setup(Protocol):
    @property
    def config(self) -> Config: ...
    @property
    def plan(self) -> Plan: ...
    @property
    def policy(self) -> ModelSource: ...
    @property
    def critic(self) -> ModelSource | None: ...
    @property
    def teachers(self) -> Mapping[str, ModelSource]: ...
    @property
    def prompts(self) -> Prompts | None: ...
    @property
    def val_prompts(self) -> Prompts | None: ...
    @property
    def scorer(self) -> Scorer: ...
    @property
    def steps(self) -> int: ...
    @property
    def ranks(self) -> int: ...
    @property
    def on_gpu(self) -> bool: ...


def any_prompts(setup: Setup) -> Prompts:
    prompts = setup.prompts or setup.val_prompts
    assert prompts, "a run either trains or validates"
    return prompts
