"""Responses to scores.

A scorer sees the response without the prompt. Each sample is scored once, on one rank, and the
scores are then shared, so a scorer may be random or costly. A scorer that fails ends the run, and
one that runs out of time is counted: neither may pass for a wrong answer.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from config import Config, DataConfig, RewardShapingConfig
from data import GSM8K, Batch, Prompts
from picoverl import distributed, interrupt
from picoverl.errors import ConfigError, notice
from picoverl.metrics.timing import timed
from picoverl.prompts.responses import Reader
from picoverl.protocols import Messages
from picoverl.scoring import answers
from picoverl.scoring.custom import CustomScorer, Parts, as_parts
from picoverl.scoring.reward_model import RewardModel
from picoverl.subprocesses.pool import Pool

# Rules. Each says whether the answer is right, or gives None if it finds no answer. It is given
# the response without its reasoning.

Rule = Callable[[str, Any, bool], float | None]
_NUMBER = r"[-−]?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"


def as_number(value: Any) -> Fraction | None:
    """The exact value of 18, 18.0, "018", "$1,234" or "1/2". None if it is no number."""
    text = str(value).strip()
    if isinstance(value, str) and not re.fullmatch(_NUMBER, text):
        return None
    try:
        return Fraction(re.sub(r"[$,]", "", text).replace("−", "-"))
    except (ValueError, ZeroDivisionError):
        return None


def gsm8k(response: str, truth: Any, truncated: bool) -> bool | None:
    """The number after the last #### equals the answer."""
    # The second group makes no number of the start of something else, such as 1,23 or 2e5.
    found = re.findall(rf"####\s*[$*]*\s*({_NUMBER})([,.:e^*/+-]\d)?", response)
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


class Sample(NamedTuple):
    # A custom scorer's arguments
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    # For rules and reward models
    prompt: Messages
    turns: Messages
    truncated: bool
    origin: str
    answer: str = ""  # what the model said outside its reasoning


class Scorer:
    """Making one only checks the settings. `start` takes processes and memory."""

    def __init__(self, config: Config) -> None:
        self.config, self.cfg = config, config.reward
        custom, model = self.cfg.custom_reward_function, self.cfg.reward_model
        self.is_batched = self.cfg.reward_manager.name == "batch"
        self.uses_rules = not custom.path and (model.add_rule_reward or not model.enable)
        turns = config.rollout.multi_turn
        has_environment = turns.enable and bool(turns.environment.path)
        # Then a row that no rule can score is no mistake.
        self.rules_are_optional = has_environment or not config.uses_task_rewards
        self.model = RewardModel(config) if model.enable and model.model_path else None
        # Only a run that distils may have nothing to score. `check` finds the rules in use.
        has_own_scorer = bool(custom.path or self.model or has_environment)
        self.gives_scores = config.uses_task_rewards or has_own_scorer
        self.function = CustomScorer(custom, self.is_batched) if custom.path else None

    def check(self, prompts: Prompts) -> None:
        """Refuse now the rows that could only fail later."""
        key, rules = self.config.data.answer_key, {}
        # A scorer of the user's may need no answers. But one that is named, or that other rows of
        # the source have, is not missing on purpose.
        needs_answers = self.uses_rules and not self.rules_are_optional
        is_required = needs_answers or key != DataConfig.answer_key
        answered, unanswered = set(), dict[str, str]()
        for origin, source, truth in prompts.cache.columns("origin", "data_source", "ground_truth"):
            if source not in rules:
                rules[source] = self._checked_rule(origin, source) if self.uses_rules else None
            if truth is None or truth == "" or truth != truth:
                unanswered.setdefault(source, origin)
                continue
            answered.add(source)
            is_no_number = rules[source] in (gsm8k, arithmetic) and as_number(truth) is None
            if is_no_number or (rules[source] and isinstance(truth, list | dict)):
                raise ConfigError(
                    f"{origin}: column {key} holds {truth!r}, which the scorer for {source} "
                    "cannot compare. Fix it."
                )
        self.gives_scores |= any(rules[source] for source in answered)
        for source, origin in unanswered.items():
            if is_required or source in answered:
                raise ConfigError(
                    f"{origin}: column {key} is missing or null. Fill it, or set data.answer_key."
                )

    def _checked_rule(self, origin: str, source: str) -> Rule | None:
        rule = rule_for(source)
        if rule is None and self.rules_are_optional:
            return None
        if rule is None:
            problem = "is missing" if source == "default" else f"is {source!r}, which has no scorer"
            raise ConfigError(
                f"{origin}: column {self.config.data.reward_fn_key} {problem}. Use gsm8k or math, "
                "there or in data.default_source, or set reward.custom_reward_function.path."
            )
        try:
            rule("1", "1", False)
        except ImportError as error:
            raise ConfigError(
                f"{origin}: the scorer for {source} needs {error.name}. "
                "Run `pip install math-verify`."
            ) from None
        return rule

    def start(self, tokenizer: Any, stop_ids: Collection[int] | None = None) -> None:
        self.tokenizer, self.reader = tokenizer, Reader(tokenizer, stop_ids)
        size = self.cfg.num_workers if self.function or self.uses_rules else 0
        self.pool = self.function.pool(size) if self.function else Pool(self._by_rule, size)
        if self.model:
            self.model.load()

    def close(self) -> None:
        self.pool.close()

    @timed("reward")
    def score(self, batch: Batch, training: bool) -> Batch:
        parts = self._as_columns(distributed.gather_lists(self._local_scores(batch)))
        if self.config.rollout.multi_turn.environment.path and batch.turn_totals:
            parts["environment"] = batch.turn_totals["reward"]
            parts["score"] = parts["score"] + parts["environment"]
        scores = parts["score"]
        if training and self.cfg.reward_kwargs.overlong_buffer_cfg.enable:
            scores = scores - overlong_penalty(batch.lengths, self.cfg.reward_kwargs)
        batch = replace(batch, scores=scores, score_parts=parts)
        if training and self.config.algorithm.adv_estimator == "gdpo":
            for key in self.config.algorithm.gdpo_reward_keys:
                batch.score_parts[key] = score_part(batch, key, "algorithm.gdpo_reward_keys")
        return batch

    def _local_scores(self, batch: Batch) -> list[Parts]:
        """Of this rank's share: a rule's or a function's score, plus the reward model's."""
        rows = distributed.share(len(batch))
        texts = self.reader.texts(batch, rows)
        samples = [self._sample(batch, *each) for each in zip(rows, texts, strict=True)]
        local = [{"score": 0.0} for _ in rows]
        if self.function or self.uses_rules:
            with interrupt.abandonable():
                local = self._by_function(samples)
        if self.model:
            for parts, more in zip(local, self.model.score(samples, len(batch)), strict=True):
                parts |= more
                parts["score"] += self.cfg.reward_model.weight * more["reward_model"]
        return local

    def _as_columns(self, results: list[Parts]) -> dict[str, Tensor]:
        columns = {}
        for name in sorted({"timed_out"}.union(*results)):
            absent = 0.0 if name == "timed_out" else math.nan
            column = [parts.get(name, absent) for parts in results]
            columns[name] = torch.tensor(column, dtype=torch.float64)
        if late := int(columns["timed_out"].count_nonzero()):
            notice(
                f"warning: scoring {late} samples took over reward.timeout "
                f"({self.cfg.timeout:g} s). They score {self.cfg.timeout_score:g}."
            )
        return columns

    def _sample(self, batch: Batch, row: int, text: str) -> Sample:
        prompt = batch.prompts[row]
        turns, extra_info = [{"role": "assistant", "content": text}], dict(prompt.extra_info)
        if batch.messages:
            turns = batch.messages[row]
            extra_info["messages"] = prompt.messages + turns
            extra_info["num_turns"] = int(batch.turn_totals["num_turns"][row])
        arguments = (prompt.data_source, text, prompt.ground_truth, extra_info)
        answer = self.reader.answer(batch, row, text) if self.uses_rules else ""
        truncated = bool(batch.truncated[row])
        return Sample(*arguments, prompt.messages, turns, truncated, prompt.origin, answer)

    def _by_function(self, samples: list[Sample]) -> list[Parts]:
        size = max(1, len(samples)) if self.is_batched else 1
        given = [sample[:4] if self.function else sample for sample in samples]
        calls = [given[start : start + size] for start in range(0, len(samples), size)]
        late = [{"score": self.cfg.timeout_score, "timed_out": 1.0}] * size
        results = {}
        for index, outcome in self.pool.outcomes(calls, self.cfg.timeout * size):
            if outcome.error and not outcome.timed_out:
                where = "the batch that starts at " * self.is_batched + samples[index].origin
                raise RuntimeError(f"Scoring failed on {where}:\n{outcome.error}")
            results[index] = late if outcome.timed_out else outcome.value
        return [dict(parts) for index in sorted(results) for parts in results[index]]

    def _by_rule(self, samples: list[Sample]) -> list[Parts]:
        """Runs in a worker process."""
        (sample,) = samples
        rule = rule_for(sample.data_source)
        if rule is None or sample.ground_truth is None:  # `check` has allowed that
            return [{"score": 0.0}]
        rule = gsm8k_strict if rule is gsm8k and self.cfg.gsm8k_method == "strict" else rule
        mark = rule(sample.answer, sample.ground_truth, sample.truncated)
        return [as_parts(mark or 0.0) | {"unparsable": float(mark is None)}]


def score_part(batch: Batch, name: str, setting: str) -> Tensor:
    """[B]: a key of the scorer's results that a setting names, which every sample must have."""
    if name == "reward":
        return batch.scores
    part = batch.score_parts.get(name, batch.scores * math.nan)
    part = torch.where(batch.score_parts["timed_out"] > 0, batch.score_parts["score"], part)
    if not part.isfinite().all():
        origin = batch.prompts[int((~part.isfinite()).nonzero()[0])].origin
        raise ConfigError(
            f"{setting}: the scorer gave no number as {name!r} for {origin}. "
            f"Its keys are {', '.join(batch.score_parts)}."
        )
    return part
