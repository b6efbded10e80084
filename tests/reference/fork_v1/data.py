"""Files to prompts, and the records that the stages pass on.

Shapes, here and in every other file:
    B  samples in a batch: prompts times rollout.n, in prompt order and then sample order
    T  tokens of the batch's longest response; shorter ones are padded on the right
    K  a teacher's likeliest tokens
Entry [b, t] is about choosing token t of response b, given the prompt and the tokens before t.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import Config, DataConfig
from picoverl import distributed, tables, tokens, user_code
from picoverl.errors import ConfigError, Problems, did_you_mean
from picoverl.prompt_cache import PromptCache
from picoverl.tokens import Messages

LATER: Any = None  # a later stage fills it in, if the run needs it

GSM8K = "openai/gsm8k"
# The wording of verl's published run, so that the curves can be compared.
GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


# Records


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Tensor  # with the chat template applied
    messages: Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str  # its file and row
    teacher_key: str = ""  # chooses among several teachers


@dataclass(frozen=True, eq=False)
class Batch:
    """A row for each sample, in host memory. Every rank holds all of it."""

    # From the engine
    prompts: list[Prompt]  # [B]; the samples of a group share one object
    group: Tensor  # [B]; equal for the samples of one prompt
    response_ids: Tensor  # [B, T]; as sampled, never decoded and encoded again
    lengths: Tensor  # [B]
    mask: Tensor  # [B, T]; the tokens to learn from: no padding, and no observations
    truncated: Tensor  # [B]; cut off at the length limit
    rollout_log_probs: Tensor  # [B, T]
    messages: list[Messages] = LATER  # [B]; with several turns, those after the prompt
    turn_totals: dict[str, Tensor] = field(default_factory=dict)  # [B] each; reward, and counts
    # From the scorer
    scores: Tensor = LATER  # [B]
    score_parts: dict[str, Tensor] = field(default_factory=dict)  # [B] each; NaN where absent
    baseline_scores: Tensor = LATER  # [B]; the score of the prompt's greedy response
    # From the models, before the update; all [B, T]
    old_log_probs: Tensor = LATER
    entropy: Tensor = LATER
    sum_pi_squared: Tensor = LATER  # over the vocabulary
    ref_log_probs: Tensor = LATER
    values: Tensor = LATER
    teacher_log_probs: Tensor = LATER
    teacher_top_ids: Tensor = LATER  # [B, T, K]
    teacher_top_log_probs: Tensor = LATER  # [B, T, K]
    # From algos.py; all [B, T]
    rewards: Tensor = LATER
    is_weights: Tensor | None = None  # importance weights, with rollout correction
    advantages: Tensor = LATER
    returns: Tensor = LATER
    loss_weights: Tensor = LATER  # each token's share of its mini-batch's loss

    def __len__(self) -> int:
        return len(self.prompts)

    def response(self, row: int) -> Tensor:
        """Cut in NumPy, which costs less than torch for each of a step's many rows."""
        return torch.from_numpy(self.response_ids.numpy()[row, : self.lengths.numpy()[row]])

    def is_token(self, rows: list[int] | slice = slice(None)) -> Tensor:
        """False on padding alone, whereas `mask` may leave out real tokens too."""
        return torch.arange(self.mask.shape[1]) < self.lengths[rows, None]

    def select(self, rows: list[int]) -> "Batch":
        index = torch.tensor(rows, dtype=torch.int64)
        lists: dict[str, Any] = {k: [x[row] for row in rows] for k, x in self._fields(list).items()}
        return replace(self._map(lambda x: x.index_select(0, index)), **lists)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda x: x.to(device, non_blocking=True))

    def _fields(self, kind: type) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {name: change(x) for name, x in self._fields(Tensor).items()}
        for name, columns in self._fields(dict).items():
            changed[name] = {key: change(x) for key, x in columns.items()}
        return replace(self, **changed)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """One batch of several, whose groups all have the same size."""
        first, width = batches[0], max(batch.mask.shape[1] for batch in batches)
        parts = [
            vars(batch._map(lambda x: F.pad(x, (0, width - x.shape[1])) if x.dim() == 2 else x))
            for batch in batches
        ]
        joined: dict[str, Any] = {}
        for name in first._fields(Tensor):
            joined[name] = torch.cat([part[name] for part in parts])
        for name in first._fields(list):
            joined[name] = [each for part in parts for each in part[name]]
        for name in first._fields(dict):
            joined[name] = {
                key: torch.cat([part[name].get(key, part["scores"] * torch.nan) for part in parts])
                for key in sorted({key for part in parts for key in part[name]})
            }
        joined["group"] = torch.arange(len(joined["group"])) // first.group.bincount().max()
        return Batch(**joined)


# One row to one prompt


class RowSettings(NamedTuple):
    """All that `parse_row` may read, since the cache must know when to parse again."""

    prompt_key: str
    answer_key: str
    reward_fn_key: str
    default_source: str | None
    system_prompt: str | None
    prompt_suffix: str | None
    teacher_key: str

    @classmethod
    def of(cls, config: Config) -> "RowSettings":
        known = vars(config.data) | {"teacher_key": config.distillation.teacher_key}
        return cls(*(known[name] for name in cls._fields))


def _column(row: Any, key: str) -> Any:
    """A dot reaches into a nested column. Case counts only where two columns differ by it."""
    if not isinstance(row, dict):
        return None
    if key in row:
        return row[key]
    alike = [value for name, value in row.items() if name.lower() == key.lower()]
    if len(alike) == 1:
        return alike[0]
    outer, _, inner = key.partition(".")
    return _column(_column(row, outer), inner) if inner else None


def _messages(value: Any, key: str, cfg: RowSettings, suffix: str | None) -> Messages:
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content", "" if "tool_calls" in message else None), str)
        for message in messages
    ):
        raise ValueError(f"column {key} must hold text, or messages with a role and text content")
    if not any(message.get("content", "").strip() for message in messages):
        raise ValueError(f"column {key} is empty. Fill it, or delete the row")
    messages = [dict(message) for message in messages]
    if suffix:
        from_user = [message for message in messages if message["role"] == "user"]
        (from_user or messages)[-1]["content"] += f" {suffix}"
    if cfg.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": cfg.system_prompt})
    return messages


def parse_row(row: dict[str, Any], cfg: RowSettings) -> dict[str, Any]:
    """A row in verl's schema, in the user's own columns, or of GSM8K as it was published."""
    prompt_key, suffix = cfg.prompt_key, cfg.prompt_suffix
    source = _column(row, cfg.reward_fn_key) or cfg.default_source
    truth = _column(row, cfg.answer_key)
    solution, extra_info = str(_column(row, "answer")), _column(row, "extra_info") or {}
    is_gsm8k = _column(row, "question") is not None and "####" in solution
    if is_gsm8k and (prompt_key == "question" or _column(row, prompt_key) is None):
        prompt_key, source = "question", source or GSM8K
        suffix = GSM8K_INSTRUCTION if suffix is None else suffix
        truth = solution.rpartition("####")[2].strip().replace(",", "")

    if _column(row, prompt_key) is None:
        raise ValueError(
            f"column {prompt_key} is missing or null; the row has {', '.join(row) or 'nothing'}."
            f"{did_you_mean(prompt_key, row)} Set data.prompt_key and data.answer_key, or mend it"
        )
    if not isinstance(source, str | None):
        raise ValueError(f"column {cfg.reward_fn_key} must hold a scorer's name, not {source!r}")
    if not isinstance(extra_info, dict):
        raise ValueError("column extra_info must hold an object with named fields")
    teacher_key = source if cfg.teacher_key == "data_source" else _column(row, cfg.teacher_key)
    return {
        "teacher_key": "" if teacher_key is None else str(teacher_key),
        "messages": _messages(_column(row, prompt_key), prompt_key, cfg, suffix),
        "data_source": source or "default",
        "ground_truth": truth,
        "extra_info": extra_info,
    }


# Files to prompts


def find_tables(cfg: DataConfig, split: str, tokenizer: Any) -> list[tables.Table]:
    key, sources = f"data.{split}_files", cfg.train_files if split == "train" else cfg.val_files
    custom = cfg.custom_cls
    if sources and custom.path and custom.name:
        dataset = user_code.load("data.custom_cls", custom.path, custom.name)
        rows = dataset(data_files=list(sources), tokenizer=tokenizer, config=cfg)
        return [tables.in_memory(f"{custom.name}({key})", rows)]
    problems, found = Problems(), []
    for source in sources:
        with problems.collect():
            found += tables.find(key, source, split, header_words=(cfg.prompt_key, "question"))
    problems.raise_if_any()
    return found


class Prompts:
    """The prompts of one split, "train" or "val". They stay on disk until they are asked for."""

    def __init__(
        self,
        found: list[tables.Table],
        config: Config,
        split: str,
        tokenizer: Any,
        tools: list[Any],
    ) -> None:
        self.cfg = cfg = config.data
        self.seed = config.trainer.seed if cfg.seed is None else cfg.seed
        self.bos = tokens.leading_ids(tokenizer)
        options = cfg.apply_chat_template_kwargs | ({"tools": tools} if tools else {})
        self.cache = PromptCache(found, parse_row, RowSettings.of(config), tokenizer, options)
        self.rows, self.summary = self._choose_rows(split)
        self.longest = min(int(self.cache.lengths[self.rows].max(initial=0)), cfg.max_prompt_length)

        is_refilled = config.algorithm.filter_groups.enable and cfg.gen_batch_size
        size_key = "gen_batch_size" if is_refilled else "train_batch_size"
        self.batch_size: int = getattr(cfg, size_key)
        if len(self) == 0:
            raise ConfigError(f"data.{split}_files: {self.summary}. Raise data.max_prompt_length.")
        if split == "train" and len(self) < self.batch_size:
            raise ConfigError(
                f"data.{size_key} is {self.batch_size}, which is more prompts than "
                f"there are: {self.summary}. Lower it."
            )

    def _choose_rows(self, split: str) -> tuple[Any, str]:
        """The rows to use, and an account of the others."""
        cfg, lengths = self.cfg, self.cache.lengths
        rows = np.arange(len(lengths))
        wanted = cfg.train_max_samples if split == "train" else cfg.val_max_samples
        if wanted > 0:
            # Runs with different seeds are still validated on the same rows.
            order = self._order(len(rows), self.seed if split == "train" else 0, "subset")
            rows = np.sort(order[:wanted])
        overlong = rows[lengths[rows] > cfg.max_prompt_length]
        if len(overlong) and not cfg.filter_overlong_prompts and cfg.truncation == "error":
            raise ConfigError(
                f"{self.cache.row(overlong[0])['origin']}: the prompt has {lengths[overlong[0]]} "
                f"tokens, and data.max_prompt_length is {cfg.max_prompt_length} ({len(overlong)} "
                "rows are over it). Raise it, or set data.filter_overlong_prompts or "
                "data.truncation."
            )
        kept = np.setdiff1d(rows, overlong) if cfg.filter_overlong_prompts else rows
        summary = (
            f"{len(lengths)} rows read, {len(kept)} kept, {len(rows) - len(kept)} dropped as "
            f"overlong, {len(lengths) - len(rows)} beyond data.{split}_max_samples"
        )
        if len(overlong) and not cfg.filter_overlong_prompts:
            summary += f"; {len(overlong)} of those kept are truncated"
        return kept, summary

    def __len__(self) -> int:
        return len(self.rows)

    def _order(self, count: int, *seed: int | str) -> Any:
        if not self.cfg.shuffle:
            return np.arange(count)
        return torch.randperm(count, generator=distributed.generator(*seed)).numpy()

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        cfg, prompts = self.cfg, []
        for index in indices:
            row = self.cache.row(self.rows[index])
            ids = row.pop("ids")
            if len(ids) > cfg.max_prompt_length:
                start, end = tokens.ends(ids, cfg.max_prompt_length, cfg.truncation, len(self.bos))
                ids = start + end
            prompts.append(Prompt(torch.tensor(ids), **row))
        return prompts

    @property
    def batches_per_epoch(self) -> int:
        """As in verl, the prompts that do not fill a last batch sit that epoch out."""
        return len(self) // self.batch_size

    def batch(self, number: int) -> list[Prompt]:
        """The run's batch with this number, from 0. It depends on nothing but the seed."""
        epoch, position = divmod(number, self.batches_per_epoch)
        size = self.batch_size
        order = self._order(len(self), self.seed, "epoch", epoch)
        return self.take(order[position * size : (position + 1) * size])

    def check_teachers(self, keys: Collection[str]) -> None:
        for origin, key in self.cache.columns("origin", "teacher_key") if len(keys) > 1 else ():
            if key not in keys:
                raise ConfigError(
                    f"{origin}: the column that distillation.teacher_key names holds {key!r}, and "
                    f"the teachers' keys are {', '.join(keys)}. Add a teacher, or mend the row."
                )
