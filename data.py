"""Files to prompts, and the records that the stages pass on.

Shapes, here and in every other file:
    B  samples in a batch: prompts times rollout.n, in prompt order and then sample order
    T  tokens of the batch's longest response; shorter ones are padded on the right
    K  a teacher's likeliest tokens
Entry [b, t] is about choosing token t of response b, given the prompt and the tokens before t.

Each prompt is tokenised once, into an Arrow table on disk that all ranks of a machine share.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import Config, DataConfig
from picoverl import distributed, tables, user_code, validation
from picoverl.chat import Messages
from picoverl.errors import ConfigError, Problems, did_you_mean, first_line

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
        return self.response_ids[row, : self.lengths[row]]

    def is_token(self, rows: list[int] | slice = slice(None)) -> Tensor:
        """False on padding alone, whereas `mask` may leave out real tokens too."""
        return torch.arange(self.mask.shape[1]) < self.lengths[rows, None]

    def select(self, rows: list[int]) -> "Batch":
        index = torch.tensor(rows, dtype=torch.int64)
        lists: dict[str, Any] = {k: [x[row] for row in rows] for k, x in self._fields(list).items()}
        return replace(self._map(lambda x: x[index]), **lists)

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

    def metrics(self) -> dict[str, Tensor]:
        """A summary of a batch with its advantages, under verl's names."""
        mask = self.mask.numpy()  # NumPy picks by a mask several times faster

        def tokens(x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy()[mask])

        series = {
            "critic/score": self.scores,
            "critic/rewards": self.rewards.sum(-1),
            "critic/advantages": tokens(self.advantages),
            "critic/returns": tokens(self.returns),
            "response_length": self.lengths.float(),
            "prompt_length": torch.tensor([float(len(prompt.ids)) for prompt in self.prompts]),
        }
        metrics = {f"reward/{name}/mean": x.nanmean() for name, x in self.score_parts.items()}
        metrics["reward/timeouts"] = self.score_parts["timed_out"].sum()
        metrics["perf/total_num_tokens"] = series["prompt_length"].sum() + self.lengths.sum()
        # With one sample a prompt, the batch is the group.
        size = int(self.group.bincount().max())
        peers = self.scores.view(-1, size if size > 1 else len(self))
        metrics["critic/score/equal_groups"] = (peers == peers[:, :1]).all(-1).float().mean()
        metrics["response_length/clip_ratio"] = self.truncated.float().mean()
        metrics |= {f"multi_turn/{name}": x.sum() for name, x in self.turn_totals.items()}
        if self.turn_totals:
            del metrics["multi_turn/reward"], metrics["multi_turn/num_turns"]
            series["num_turns"] = self.turn_totals["num_turns"]
        if self.values is not None and self.mask.sum() > 1:
            values = series["critic/values"] = tokens(self.values)
            returns = series["critic/returns"]
            metrics["critic/vf_explained_var"] = 1 - (returns - values).var() / (
                returns.var() + 1e-5
            )
        for name, x in series.items():
            if len(x):  # rejection may leave no token
                metrics |= {
                    f"{name}/mean": x.mean(),
                    f"{name}/max": x.max(),
                    f"{name}/min": x.min(),
                }
        return metrics

    def summary(self, row: int, tokenizer: Any, step: int) -> dict[str, Any]:
        """A sample as text, with how it did."""
        prompt, score = self.prompts[row], float(self.scores[row])
        parts = {name: float(x[row]) for name, x in self.score_parts.items() if name != "score"}
        parts = {name: value for name, value in parts.items() if math.isfinite(value)}
        question, answer = decode(tokenizer, [prompt.ids, self.response(row)])
        return {
            "input": question,
            "output": answer,
            **({"messages": prompt.messages + self.messages[row]} if self.messages else {}),
            "gts": prompt.ground_truth,
            "score": score,
            "step": step,
            "data_source": prompt.data_source,
            "problem": validation.problem_id(prompt),
            "outcome": validation.outcome(score, parts, bool(self.truncated[row])),
            "parts": parts,
        }

    def record(self, row: int, tokenizer: Any, step: int) -> dict[str, Any]:
        """A line of a rollout file."""
        per_token = {
            "response_ids": self.response_ids[row],
            "response_mask": self.mask[row].int(),
            "rollout_log_probs": self.rollout_log_probs[row],
            "advantages": self.advantages[row],
            **({} if self.values is None else {"values": self.values[row]}),
        }
        return self.summary(row, tokenizer, step) | {
            "group": int(self.group[row]),
            "finish_reason": "length" if self.truncated[row] else "stop",
            "prompt_ids": self.prompts[row].ids.tolist(),
            **{name: x[: self.lengths[row]].tolist() for name, x in per_token.items()},
        }


def decode(tokenizer: Any, rows: Sequence[Tensor]) -> list[str]:
    """A model may have more ids than its tokenizer. They can be sampled, and read as nothing."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # it uses all the cores
        chunks = ([ids.tolist() for ids in rows[i : i + 256]] for i in range(0, len(rows), 256))
        return [text for chunk in chunks for text in backend.decode_batch(chunk)]
    known = (ids[ids < len(tokenizer)].tolist() for ids in rows)
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in known]


# One row to one prompt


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


def _messages(value: Any, key: str, cfg: DataConfig, suffix: str | None) -> Messages:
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


def parse_row(row: dict[str, Any], cfg: DataConfig, teacher_column: str) -> dict[str, Any]:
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
    teacher_key = source if teacher_column == "data_source" else _column(row, teacher_column)
    return {
        "teacher_key": "" if teacher_key is None else str(teacher_key),
        "messages": _messages(_column(row, prompt_key), prompt_key, cfg, suffix),
        "data_source": source or "default",
        "ground_truth": truth,
        "extra_info": extra_info,
    }


def render(messages: Messages, tokenizer: Any, cfg: DataConfig) -> str:
    if not tokenizer.chat_template:  # a base model simply continues the text
        return "\n\n".join(message.get("content", "") for message in messages)
    options = {"add_generation_prompt": True, **cfg.apply_chat_template_kwargs, "tokenize": False}
    try:
        text = str(tokenizer.apply_chat_template(messages, **options))
        text.encode()  # JSON can hold half a surrogate pair, which a tokenizer cannot
    except (jinja2.TemplateError, TypeError, UnicodeError) as error:
        raise ValueError(f"the chat template fails on its prompt: {first_line(error)}") from None
    if not text:
        raise ValueError("the chat template makes nothing of its prompt")
    return text


def leading_ids(tokenizer: Any) -> list[int]:
    """The BOS, if this tokenizer starts a text with one."""
    bos = [tokenizer.bos_token_id]
    return bos if tokenizer("a")["input_ids"][:1] == bos else []


def encode(texts: list[str], tokenizer: Any) -> list[list[int]]:
    """Exactly one BOS where the model uses one, whether or not its template writes it."""
    bos = leading_ids(tokenizer)
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
    return [ids if ids[: len(bos)] == bos else bos + ids for ids in encoded]


def truncate(ids: list[int], limit: int, side: str, bos: list[int]) -> list[int]:
    if len(ids) <= limit:
        return ids
    head = {"left": len(bos), "middle": max(limit // 2, len(bos)), "right": limit}[side]
    return ids[:head] + ids[len(ids) - (limit - head) :]


# Files to prompts

_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    length=datasets.Value("int32"),
    origin=datasets.Value("string"),
    data_source=datasets.Value("string"),
    teacher_key=datasets.Value("string"),
    # As JSON text, since Arrow would make all rows' values the same type.
    ground_truth=datasets.Value("string"),
    messages=datasets.Value("string"),
    extra_info=datasets.Value("string"),
)
_AS_JSON = ("ground_truth", "messages", "extra_info")


def _tokenised(
    table: tables.Table, tokenizer: Any, cfg: DataConfig, teacher_column: str
) -> datasets.Dataset:
    """From the cache, which is keyed by everything that goes into it, this file's code included."""

    def generate() -> Iterator[dict[str, Any]]:
        rows = table.rows()
        chunk = list(itertools.islice(rows, 1000))
        if not chunk:
            raise ConfigError(f"{table.name} has no rows. Fill it, or leave it out.")
        while chunk:
            records, texts = [], []
            for number, row in chunk:
                origin = f"{table.name}, row {number}"
                try:
                    record = parse_row(row, cfg, teacher_column)
                    texts.append(render(record["messages"], tokenizer, cfg))
                except ValueError as error:
                    raise ConfigError(f"{origin}: {error}.") from None
                as_json = {name: json.dumps(record[name]) for name in _AS_JSON}
                records.append(record | as_json | {"origin": origin})
            for record, ids in zip(records, encode(texts, tokenizer), strict=True):
                yield record | {"ids": ids, "length": len(ids)}
            chunk = list(itertools.islice(rows, 1000))

    backend = getattr(tokenizer, "backend_tokenizer", None)
    inputs = (
        (
            table.name,
            table.fingerprint,
            Path(__file__).read_text(),
            Path(tables.__file__).read_text(),
        ),
        backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
        (tokenizer.chat_template, tokenizer.special_tokens_map, leading_ids(tokenizer)),
        (cfg.prompt_key, cfg.answer_key, cfg.reward_fn_key, cfg.default_source, teacher_column),
        (cfg.system_prompt, cfg.prompt_suffix, cfg.apply_chat_template_kwargs),
    )
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    try:  # datasets locks the cache, so one rank does the work while the others wait
        return datasets.Dataset.from_generator(generate, features=_FEATURES, fingerprint=key)
    except datasets.exceptions.DatasetGenerationError as error:
        raise (error.__cause__ or error) from None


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
        options = config.data.apply_chat_template_kwargs | ({"tools": tools} if tools else {})
        self.cfg = cfg = replace(config.data, apply_chat_template_kwargs=options)
        self.seed = config.trainer.seed if cfg.seed is None else cfg.seed
        self.bos = leading_ids(tokenizer)
        is_refilled = config.algorithm.filter_groups.enable and cfg.gen_batch_size
        size_key = "gen_batch_size" if is_refilled else "train_batch_size"
        self.batch_size: int = getattr(cfg, size_key)
        self.table = datasets.concatenate_datasets(
            [_tokenised(each, tokenizer, cfg, config.distillation.teacher_key) for each in found]
        )

        rows = np.arange(len(self.table))
        wanted = cfg.train_max_samples if split == "train" else cfg.val_max_samples
        if wanted > 0:
            # Runs with different seeds are still validated on the same rows.
            order = self._order(len(rows), self.seed if split == "train" else 0, "subset")
            rows = np.sort(order[:wanted])
        lengths = self.table.data["length"].to_numpy()
        overlong = rows[lengths[rows] > cfg.max_prompt_length]
        if len(overlong) and not cfg.filter_overlong_prompts and cfg.truncation == "error":
            raise ConfigError(
                f"{self.table[int(overlong[0])]['origin']}: the prompt has {lengths[overlong[0]]} "
                f"tokens, and data.max_prompt_length is {cfg.max_prompt_length} ({len(overlong)} "
                "rows are over it). Raise it, or set data.filter_overlong_prompts or "
                "data.truncation."
            )
        self.rows = np.setdiff1d(rows, overlong) if cfg.filter_overlong_prompts else rows
        self.longest = min(int(lengths[self.rows].max(initial=0)), cfg.max_prompt_length)
        self.summary = (
            f"{len(self.table)} rows read, {len(self)} kept, {len(rows) - len(self)} dropped as "
            f"overlong, {len(self.table) - len(rows)} beyond data.{split}_max_samples"
        )
        if len(overlong) and not cfg.filter_overlong_prompts:
            self.summary += f"; {len(overlong)} of those kept are truncated"
        if len(self) == 0:
            raise ConfigError(f"data.{split}_files: {self.summary}. Raise data.max_prompt_length.")
        if split == "train" and len(self) < self.batch_size:
            raise ConfigError(
                f"data.{size_key} is {self.batch_size}, which is more prompts than "
                f"there are: {self.summary}. Lower it."
            )

    def __len__(self) -> int:
        return len(self.rows)

    def _order(self, count: int, *seed: int | str) -> Any:
        if not self.cfg.shuffle:
            return np.arange(count)
        return torch.randperm(count, generator=distributed.generator(*seed)).numpy()

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        cfg, prompts = self.cfg, []
        for index in indices:
            row = self.table[int(self.rows[index])]
            ids = truncate(row["ids"], cfg.max_prompt_length, cfg.truncation, self.bos)
            fields = {name: json.loads(row[name]) for name in _AS_JSON}
            fields |= {name: row[name] for name in ("data_source", "origin", "teacher_key")}
            prompts.append(Prompt(torch.tensor(ids), **fields))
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

    def columns(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """These fields of every row that was read."""
        for chunk in self.table.select_columns(list(names)).iter(batch_size=10_000):
            columns = [map(json.loads, chunk[n]) if n in _AS_JSON else chunk[n] for n in names]
            yield from zip(*columns, strict=True)

    def check_teachers(self, keys: Collection[str]) -> None:
        for origin, key in self.columns("origin", "teacher_key") if len(keys) > 1 else ():
            if key not in keys:
                raise ConfigError(
                    f"{origin}: the column that distillation.teacher_key names holds {key!r}, and "
                    f"the teachers' keys are {', '.join(keys)}. Add a teacher, or mend the row."
                )
