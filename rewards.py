"""Responses to scores.

A scorer sees the response without the prompt. Each sample is scored once, on one rank, and the
scores are then shared, so a scorer may be random or costly. A scorer that fails ends the run, and
one that runs out of time is counted: neither may pass for a wrong answer.
"""

import inspect
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from config import Config, DataConfig, RewardShapingConfig
from data import GSM8K, Batch, Prompts, decode
from picoverl import distributed, interrupt, sharding, user_code
from picoverl.chat import Messages
from picoverl.errors import ConfigError, notice
from picoverl.models import ModelSource
from picoverl.pool import TIMED_OUT, CallError, Pool

Parts = dict[str, float]  # "score", and whatever else the scorer reports


# Rules. Each says whether the answer is right, or gives None if it finds no answer.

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
    answers = re.findall(rf"####\s*[$*]*\s*({_NUMBER})([,.:e^*/+-]\d)?", response)
    return as_number("".join(answers[-1])) == as_number(truth) if answers else None


def gsm8k_strict(response: str, truth: Any, truncated: bool) -> bool | None:
    """verl's rule: the same characters, within the last 300. It marks `#### 18.` wrong."""
    answers = re.findall(r"#### (-?[0-9.,]+)", response[-300:])
    return answers[-1].replace(",", "") == str(truth) if answers else None


def arithmetic(response: str, truth: Any, truncated: bool) -> bool | None:
    """The demo's rule: the response ends by itself, and its last number is right."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response)
    return (not truncated and as_number(numbers[-1]) == as_number(truth)) if numbers else None


def competition_maths(response: str, truth: Any, truncated: bool) -> bool | None:
    """The final expression is equivalent to the answer."""
    from math_verify import parse, verify

    # Its own time limits would turn a slow check into a wrong answer, so they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    gold = parse(rf"\boxed{{{str(truth).strip('$ ')}}}", parsing_timeout=None)
    answer = parse(response, parsing_timeout=None)
    return bool(verify(gold, answer, timeout_seconds=None)) if answer else None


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
    """0 until the buffer before max_resp_len begins, and linear from there. DAPO."""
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


def as_parts(result: Any) -> Parts:
    """A scorer's result, checked. Keys whose values are not numbers are left out."""
    entries = result if isinstance(result, Mapping) else {"score": result, "acc": result}
    parts = {
        str(key): float(value)
        for key, value in entries.items()
        if hasattr(value, "__float__")
        and not isinstance(value, str)
        and not getattr(value, "ndim", 0)
    }
    if not math.isfinite(parts.get("score", math.nan)):
        raise ValueError(
            f"The scorer returned {result!r}. Return a finite number, or a dict with a 'score'."
        )
    return parts


class Scorer:
    """Making one only checks the settings. `start` takes processes and memory."""

    def __init__(self, config: Config) -> None:
        self.config, self.cfg = config, config.reward
        custom, model = self.cfg.custom_reward_function, self.cfg.reward_model
        self.is_batched = self.cfg.reward_manager.name == "batch"
        self.uses_rules = not custom.path and (model.add_rule_reward or not model.enable)
        # Then a row that no rule can score is no mistake.
        self.rules_are_optional = not config.uses_task_rewards or (
            config.rollout.multi_turn.enable and bool(config.rollout.multi_turn.environment.path)
        )
        self.model = RewardModel(config) if model.enable and model.model_path else None
        self.function = None
        if custom.path:
            self.function = user_code.load(
                "reward.custom_reward_function", custom.path, custom.name
            )
            try:
                signature = inspect.signature(self.function)
                signature.bind(**self._arguments([None] * 4), **custom.reward_kwargs)
            except TypeError as error:
                raise ConfigError(
                    f"reward.custom_reward_function: {custom.name} must take "
                    f"{', '.join(self._arguments([None] * 4))} and its reward_kwargs, but: {error}."
                ) from None

    def check(self, prompts: Prompts) -> None:
        """Refuse now the rows that could only fail later."""
        key, rules = self.config.data.answer_key, {}
        # A scorer of the user's may need no answers. But one that is named, or that other rows of
        # the source have, is not missing on purpose.
        is_required = (
            self.uses_rules and not self.rules_are_optional
        ) or key != DataConfig.answer_key
        answered, unanswered = set(), dict[str, str]()
        for origin, source, truth in prompts.columns("origin", "data_source", "ground_truth"):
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
                    "cannot compare. Mend it."
                )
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
            rule("1", "1", False)  # also warms it up before the workers are forked
        except ImportError as error:
            raise ConfigError(
                f"{origin}: the scorer for {source} needs {error.name}. "
                "Run `pip install math-verify`."
            ) from None
        return rule

    def start(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        has_function = self.function or self.uses_rules
        self.pool = Pool(self._call, self.cfg.num_workers if has_function else 0)
        if self.model:
            self.model.load()

    def close(self) -> None:
        self.pool.close()

    def score(self, batch: Batch, training: bool) -> Batch:
        rows = distributed.share(len(batch))
        texts = decode(self.tokenizer, [batch.response(row) for row in rows])
        samples = [self._sample(batch, *each) for each in zip(rows, texts, strict=True)]
        own = [{"score": 0.0} for _ in rows]
        if self.function or self.uses_rules:
            with interrupt.abandonable():
                own = self._by_function(samples)
        if self.model:
            for parts, more in zip(own, self.model.score(samples, len(batch)), strict=True):
                parts |= more
                parts["score"] += self.cfg.reward_model.weight * more["reward_model"]

        everyone = distributed.gather_lists(own)
        names = sorted({name for parts in everyone for name in parts})
        columns = {
            name: torch.tensor(
                [parts.get(name, math.nan) for parts in everyone], dtype=torch.float64
            )
            for name in names
        }
        if "timed_out" in columns:
            notice(
                f"warning: scoring {int(columns['timed_out'].nansum())} samples took over "
                f"reward.timeout ({self.cfg.timeout:g} s). They score {self.cfg.timeout_score:g}."
            )
        columns["timed_out"] = columns.get("timed_out", torch.zeros(len(batch))).nan_to_num()
        if self.config.rollout.multi_turn.environment.path and batch.turn_totals:
            columns["environment"] = batch.turn_totals["reward"]
            columns["score"] = columns["score"] + columns["environment"]
        scores = columns["score"]
        if training and self.cfg.reward_kwargs.overlong_buffer_cfg.enable:
            scores = scores - overlong_penalty(batch.lengths, self.cfg.reward_kwargs)
        batch = replace(batch, scores=scores, score_parts=columns)
        if training and self.config.algorithm.adv_estimator == "gdpo":
            for key in self.config.algorithm.gdpo_reward_keys:
                batch.score_parts[key] = score_part(batch, key, "algorithm.gdpo_reward_keys")
        return batch

    def _sample(self, batch: Batch, row: int, text: str) -> Sample:
        prompt = batch.prompts[row]
        turns, extra_info = [{"role": "assistant", "content": text}], dict(prompt.extra_info)
        if batch.messages:
            turns = batch.messages[row]
            extra_info["messages"] = prompt.messages + turns
            extra_info["num_turns"] = int(batch.turn_totals["num_turns"][row])
        arguments = (prompt.data_source, text, prompt.ground_truth, extra_info)
        return Sample(*arguments, prompt.messages, turns, bool(batch.truncated[row]), prompt.origin)

    def _by_function(self, samples: list[Sample]) -> list[Parts]:
        size = max(1, len(samples)) if self.is_batched else 1
        calls = [samples[start : start + size] for start in range(0, len(samples), size)]
        try:
            results = self.pool.map(calls, self.cfg.timeout * size)
        except CallError as error:
            where = "the batch that starts at " * self.is_batched + samples[error.index].origin
            raise RuntimeError(f"Scoring failed on {where}:\n{error}") from None
        late = {"score": self.cfg.timeout_score, "timed_out": 1.0}
        return [
            parts
            for result in results
            for parts in ([dict(late) for _ in range(size)] if result is TIMED_OUT else result)
        ]

    def _arguments(self, values: Any) -> dict[str, Any]:
        names = [name + "s" * self.is_batched for name in Sample._fields[:4]]
        return dict(zip(names, values, strict=False))

    def _call(self, samples: list[Sample]) -> Any:
        """Runs in a worker process. Returns a list of `Parts`, or an awaitable of one."""
        if self.function is None:
            (sample,) = samples
            rule = rule_for(sample.data_source)
            if rule is None or sample.ground_truth is None:  # `check` has allowed that
                return [{"score": 0.0}]
            rule = gsm8k_strict if rule is gsm8k and self.cfg.gsm8k_method == "strict" else rule
            # A tool that echoes the answer earns nothing.
            said = "\n".join(m["content"] for m in sample.turns if m["role"] == "assistant")
            mark = rule(said, sample.ground_truth, sample.truncated)
            return [as_parts(mark or 0.0) | {"unparsable": float(mark is None)}]

        def checked(result: Any) -> list[Parts]:
            results = list(result) if self.is_batched else [result]
            if len(results) != len(samples):
                raise ValueError(
                    f"The scorer gave {len(results)} scores for {len(samples)} samples."
                )
            return [as_parts(each) for each in results]

        async def awaited(result: Any) -> list[Parts]:
            return checked(await result)

        values = map(list, zip(*samples, strict=True)) if self.is_batched else samples[0]
        extra = self.cfg.custom_reward_function.reward_kwargs
        result = self.function(**self._arguments(values), **extra)
        return awaited(result) if inspect.isawaitable(result) else checked(result)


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


class RewardModel:
    """A frozen, sharded classifier. It reads text, so its vocabulary may be any."""

    def __init__(self, config: Config) -> None:
        self.config, self.cfg = config, config.reward.reward_model
        key = "reward.reward_model"
        self.source = ModelSource.read(
            f"{key}.model_path",
            str(self.cfg.model_path),
            trust_remote_code=self.cfg.trust_remote_code,
        )
        if self.source.head_kind != "SequenceClassification":
            raise ConfigError(f"{key}.model_path: {self.source.path} is no sequence classifier.")
        labels = {name: index for index, name in self.source.config.id2label.items()}
        if len(labels) > 1 and self.cfg.label not in labels:
            raise ConfigError(f"{key}.label must be one of the model's: {', '.join(labels)}.")
        self.label = labels[self.cfg.label] if len(labels) > 1 else None

    def load(self) -> None:
        self.model = self.source.empty(self.source.auto_class).requires_grad_(False)
        sharding.store_frozen_as(self.model, distributed.dtype_of(self.config.model.dtype))
        weights = self.source.weights(self.source.auto_class)
        self.offload = sharding.shard(self.model, weights, self.config, self.cfg.fsdp_config)

    def encode(self, sample: Sample) -> tuple[Tensor, bool]:
        """The ids, and whether their start had to be cut off to fit the model's context."""
        tokenizer = self.source.tokenizer
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(sample.prompt + sample.turns, tokenize=False)
        else:
            text = "\n\n".join(m.get("content", "") for m in sample.prompt) + sample.solution_str
        options = {"add_special_tokens": not tokenizer.chat_template}
        context = getattr(self.source.text_config, "max_position_embeddings", None) or math.inf
        limit = min(context, tokenizer.model_max_length)
        ids = tokenizer(text, **options)["input_ids"]
        if len(ids) <= limit:
            return torch.tensor(ids), False
        tokenizer.truncation_side = "left"
        ids = tokenizer(text, truncation=True, max_length=limit, **options)["input_ids"]
        return torch.tensor(ids), True

    @torch.no_grad()
    def score(self, samples: list[Sample], total: int) -> list[Parts]:
        """For this rank's share of `total` samples."""
        encoded = [self.encode(sample) for sample in samples]
        has_padding = self.source.text_config.pad_token_id is not None
        size = self.cfg.micro_batch_size_per_gpu if has_padding else 1
        scores: list[float] = []
        # Every rank runs as many passes as the largest share needs, so that FSDP pairs up.
        with self.offload.on_device():
            for start in range(0, math.ceil(total / distributed.size()), size):
                interrupt.check()
                rows = [ids for ids, _ in encoded[start : start + size]]
                scores += self._forward(rows or [torch.zeros(1, dtype=torch.int64)])[: len(rows)]
            sharding.reshard(self.model)
        if not all(map(math.isfinite, scores)):
            raise RuntimeError("The reward model gave a score that is not finite.")
        return [
            {"reward_model": score, "reward_model_truncated": float(is_cut)}
            for score, (_, is_cut) in zip(scores, encoded, strict=True)
        ]

    def _forward(self, rows: list[Tensor]) -> list[float]:
        pad_id, device = self.source.text_config.pad_token_id or 0, distributed.device()
        ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits: Tensor = self.model(ids.to(device), attention_mask=mask.to(device)).logits.float()
        return (logits[:, 0] if self.label is None else logits.softmax(-1)[:, self.label]).tolist()
