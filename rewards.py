"""Responses to scores.

A scorer sees the response without the prompt. Each sample is scored once, on one rank, and the
scores are then shared, so a scorer may be random or costly. A call that fails is repeated, and one
that runs out of time is counted: neither may pass for a wrong answer.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from config import Config, DataConfig, RewardShapingConfig
from data import GSM8K, Batch, Prompts
from picoverl import _compat, distributed, interrupt
from picoverl.errors import ConfigError
from picoverl.metrics.timing import timed
from picoverl.prompts.responses import Reader
from picoverl.scoring import answers
from picoverl.scoring import checks
from picoverl.scoring import retries
from picoverl.extensions import sandbox
from picoverl.scoring.answers import as_number
from picoverl.scoring.custom import CustomScorer
from picoverl.scoring.functions import TrainerState
from picoverl.scoring.results import Result, as_parts
from picoverl.extensions.reward_model import RewardModel
from picoverl.scoring.samples import Sample, as_fields, samples_of
from picoverl.runner.pool import Pool

# Rules. Each says whether the answer is right, or gives None if it finds no answer. It is given
# the response without its reasoning.

Rule = Callable[[str, Any, bool], float | None]


def gsm8k(response: str, truth: Any, truncated: bool) -> bool | None:
    """The number after the last #### equals the answer."""
    # The second group makes no number of the start of something else, such as 1,23 or 2e5.
    found = re.findall(rf"####\s*[$*]*\s*({answers.NUMBER})([,.:e^*/+-]\d)?", response)
    return as_number("".join(found[-1])) == as_number(truth) if found else None


def gsm8k_strict(response: str, truth: Any, truncated: bool) -> bool | None:
    """verl's rule: the same characters, within the last 300. It marks `#### 18.` wrong."""
    found = re.findall(r"#### (-?[0-9.,]+)", response[-300:])
    return found[-1].replace(",", "") == str(truth) if found else None


def arithmetic(response: str, truth: Any, truncated: bool) -> bool | None:
    """The demo's rule: the response ends by itself, and its last number is right."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response)
    return (not truncated and as_number(numbers[-1]) == as_number(truth)) if numbers else None


def competition_maths(response: str, truth: Any, truncated: bool) -> bool | None:
    """The final expression is equivalent to the answer."""
    answer = answers.final(response)
    return answers.are_equal(truth, answer) if answer else None


# A pattern for data_source, and its rule. Add yours here, or use reward.custom_reward_function.
RULES: dict[str, Rule] = {
    f"{GSM8K}|gsm8k": gsm8k,
    "arithmetic": arithmetic,
    "math|MATH|math_dapo(_reasoning)?|aime.*|numina_.*|lighteval/MATH|HuggingFaceH4/MATH-500"
    "|DigitalLearningGmbH/MATH-lighteval": competition_maths,
}


def rule_for(data_source: str) -> Rule | None:
    return next((rule for name, rule in RULES.items() if re.fullmatch(name, data_source)), None)


def overlong_penalty(lengths: Tensor, cfg: RewardShapingConfig) -> Tensor:
    """0 until the buffer before max_resp_len begins, and linear from there.

    DAPO: https://arxiv.org/abs/2503.14476
    """
    buffer = cfg.overlong_buffer_cfg
    excess = (lengths - (cfg.max_resp_len - buffer.len)).clamp(min=0)
    return excess / buffer.len * buffer.penalty_factor


# Scoring a batch


class Scorer:
    """Making one only checks the settings. `start` takes processes and memory."""

    def __init__(self, config: Config) -> None:
        self.config, self.cfg = config, config.reward
        custom, model = self.cfg.custom_reward_function, self.cfg.reward_model
        self.uses_rules = not custom.path and (model.add_rule_reward or not model.enable)
        turns = config.rollout.multi_turn
        has_environment = turns.enable and bool(turns.environment.path)
        # Then a row that no rule can score is no mistake.
        self.rules_are_optional = has_environment or not config.uses_task_rewards
        self.model = RewardModel(config) if model.enable and model.model_path else None
        # Only a run that distils may have nothing to score. `check` finds the rules in use.
        has_own_scorer = bool(custom.path or self.model or has_environment)
        self.gives_scores = config.uses_task_rewards or has_own_scorer
        self.custom = CustomScorer(self.cfg, config.data.prompt_key) if custom.path else None
        self.code_sources = sandbox.SOURCES if self.cfg.sandbox_fusion.url else ()
        self.trainer_state: Callable[[], TrainerState] = TrainerState  # the run puts its own here

    def check(self, prompts: Prompts) -> None:
        """Refuse now the rows that could only fail later."""
        data, needs_rules = self.config.data, self.uses_rules and not self.rules_are_optional

        def check_for(origin: str, source: str) -> Callable[[Any], object]:
            if self.uses_rules and source in self.code_sources:
                return sandbox.cases_in
            if rule := rule_for(source) if self.uses_rules else None:
                checks.require_libraries(rule, origin, source)
            if needs_rules:
                checks.require_rule(rule, origin, source, data.reward_fn_key)
            return checks.fitting(rule, for_numbers=(gsm8k, arithmetic))

        rows = prompts.cache.columns("origin", "data_source", "ground_truth")
        is_required = needs_rules or data.answer_key != DataConfig.answer_key
        answered = checks.answered_sources(rows, check_for, data.answer_key, is_required)
        self.gives_scores |= any(rule_for(x) or x in self.code_sources for x in answered)

    def start(self, tokenizer: Any, stop_ids: Collection[int] | None = None) -> None:
        self.tokenizer, self.reader = tokenizer, Reader(tokenizer, stop_ids)
        size = self.cfg.num_workers if self.uses_rules else 0
        self.pool = self.custom.start() if self.custom else Pool(self._by_rule, size)
        if self.model:
            self.model.load()

    def close(self) -> None:
        self.pool.close()

    @timed("reward")
    def score(self, batch: Batch, training: bool) -> Batch:
        results = self._by_function(batch, "train" if training else "val")
        if self.model:
            self.model.add_to(results, batch, self.reader)
        batch = replace(batch, **as_fields(results, batch, self.cfg.timeout))
        parts = batch.score_parts
        if self.config.rollout.multi_turn.environment.path and batch.turn_totals:
            parts["environment"] = batch.turn_totals["reward"]
            parts["score"] = parts["score"] + parts["environment"]
        scores = parts["score"]
        if training and self.cfg.reward_kwargs.overlong_buffer_cfg.enable:
            scores = scores - overlong_penalty(batch.lengths, self.cfg.reward_kwargs)
        batch = replace(batch, scores=scores)
        if training and self.config.algorithm.adv_estimator == "gdpo":
            for key in self.config.algorithm.gdpo_reward_keys:
                batch.score_parts[key] = score_part(batch, key, "algorithm.gdpo_reward_keys")
        return batch

    def _by_function(self, batch: Batch, split: str) -> list[Result]:
        """Of the user's functions, or else of the rules. Each rank works out its share."""
        rows = distributed.share(len(batch))
        with interrupt.interruptible():
            if self.custom:
                found = self.custom.score(batch, rows, self.reader, split, self.trainer_state())
            else:
                found = self._by_rules(batch, rows) if self.uses_rules else []
        found = distributed.gather_lists(found)
        if self.custom:
            return self.custom.combined(found, batch)
        by_row = dict(found)
        return [by_row.get(row, Result({"score": 0.0})) for row in range(len(batch))]

    def _by_rules(self, batch: Batch, share: range) -> list[tuple[int, Result]]:
        def settled(run: retries.Run, rows: list[int]) -> list[tuple[int, Result]]:
            samples = samples_of(batch, rows, self.reader, with_answers=True)
            results = retries.settled(run, samples, [[x.origin] for x in samples], self.cfg)
            return list(zip(rows, results, strict=True))

        is_code = [prompt.data_source in self.code_sources for prompt in batch.prompts]
        # One rank sends all programs, so that the limit on open requests holds for the job.
        programs = [row for row in range(len(batch)) if is_code[row] and 0 in share]
        others = [row for row in share if not is_code[row]]
        found = settled(
            sandbox.Sandbox(self.cfg.sandbox_fusion, self.cfg.timeout).outcomes, programs
        )
        return found + settled(lambda some: self.pool.outcomes(some, self.cfg.timeout), others)

    def _by_rule(self, sample: Sample) -> list[Result]:
        """Runs in a worker process."""
        rule = rule_for(sample.data_source)
        if rule is None or sample.ground_truth is None:  # `check` has allowed that
            return [Result({"score": 0.0})]
        rule = gsm8k_strict if rule is gsm8k and self.cfg.gsm8k_method == "strict" else rule
        mark = rule(sample.answer, sample.ground_truth, sample.truncated)
        return [Result(as_parts(mark or 0.0) | {"unparsable": float(mark is None)})]


def score_part(batch: Batch, name: str, setting: str) -> Tensor:
    """[B]: a key of the scorer's results that a setting names, which every sample must have."""
    if name == "reward":
        return batch.scores
    part = batch.score_parts.get(name, batch.scores * math.nan)
    has_failed = batch.score_parts["timed_out"] + batch.score_parts.get("errors", 0) > 0
    part = torch.where(has_failed, batch.score_parts["score"], part)
    if not part.isfinite().all():
        origin = batch.prompts[int((~part.isfinite()).nonzero()[0])].origin
        raise ConfigError(
            f"{setting}: the scorer gave no number as {name!r} for {origin}. "
            f"Its keys are {', '.join(batch.score_parts)}."
        )
    return part


_compat.add_old_names("rewards", globals())  # for code that was written against a release
