"""Turns data files into prompts, and defines the two records that the stages pass on.

`read_splits` finds the files, `parse_row` turns each row into the fields of a `Prompt`, and
`Prompts.batch` returns a step's prompts. The engine then makes a `Batch` of samples, and each later
stage fills in more of its fields.

Shapes, here and in every other file:
    B  samples in a batch: prompts times rollout.n, in prompt order and then sample order
    T  tokens of the batch's longest response; shorter ones are padded on the right
    K  some likeliest tokens: a teacher's, or those that rollout.top_k keeps
Entry [b, t] is about choosing token t of response b, given the prompt and the tokens before t.
"""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from config import Config, DataConfig
from picoverl import user_code
from picoverl.errors import ConfigError, Problems, did_you_mean
from picoverl.prompts import checks, from_tokens, tables, tokens
from picoverl.prompts.cache import PromptCache, Renderer
from picoverl.prompts.epochs import Epochs, Stream, order
from picoverl.prompts.media_columns import MediaColumns
from picoverl.prompts.rows import as_messages, column, parse_nested
from picoverl.prompts.tokens import Messages
from picoverl.settings import schema

if TYPE_CHECKING:
    from picoverl.extensions.agents.loop import Agent
    from picoverl.extensions.custom_sampler import CustomSampler
    from picoverl.extensions.multi_turn.interaction import Interaction
    from picoverl.models.roles import Models
    from picoverl.models.source import ModelSource

LATER: Any = None  # the default of a field that a later stage fills in, if the run needs it

# With one of these columns, a row's prompt is made of several: see extensions/conversations.
LAYOUT_COLUMNS = ("instruction", "system", "system_prompt")
INPUT_COLUMNS = ("chat_template_kwargs", "functions", "agent_name")

GSM8K = "openai/gsm8k"
# This is the wording of verl's published run, so that the curves can be compared.
GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


# Records


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data file, tokenised."""

    ids: Tensor  # with the chat template applied; negative ids stand for images, video and audio
    messages: Messages
    data_source: str  # chooses the scorer
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str  # its file and row, which identify it, also in error messages
    teacher_key: str = ""  # chooses among several teachers
    position: int = -1  # among its split's prompts
    columns: dict[str, Any] = field(default_factory=dict)  # the whole row, as it was read
    template_inputs: dict[str, Any] = field(default_factory=dict)  # the row's own, such as tools
    has_text: bool = True  # false if the row leaves it to an agent or an environment's reset
    seed: int | None = None  # such a row's own, which replaces the one that its group would get


@dataclass(frozen=True, eq=False)
class Batch:
    """A table with one row per sample, in host memory. Every rank holds all of it.

    A field is a tensor, array, list or tuple with one entry per row, or a dict of those. `select`,
    `join` and `to` handle any such field that a fork adds, and keep other values as they are.
    """

    # From the engine
    prompts: list[Prompt]  # [B]; the samples of a group share one object
    group: Tensor  # [B]; from 0, and equal for the samples that share a baseline
    response_ids: Tensor  # [B, T]; as sampled, never decoded and encoded again
    lengths: Tensor  # [B]
    mask: Tensor  # [B, T]; the tokens to learn from: no padding, and no observations
    truncated: Tensor  # [B]; true if cut off at the length limit
    rollout_log_probs: Tensor  # [B, T]
    kept_ids: Tensor | None = None  # [B, T, K]; what top-k and top-p chose among, padded with -1
    experts: list[Any] | None = None  # [B]; the engine's routes, under routing replay R3
    messages: list[Messages] = LATER  # [B]; in a multi-turn run, the messages after the prompt
    # [B] each: "reward", counts for the metrics, and an agent's flags "cut_off" and "has_score".
    turn_totals: dict[str, Tensor] = field(default_factory=dict)
    turns: Tensor | None = None  # [B, T]; numbers the model's turns from 0, and is -1 elsewhere
    turn_rewards: Tensor | None = None  # [B, T]; on each turn's last token. Scores hold their sum
    reported: list[dict[str, Any]] | None = None  # [B]; an environment's or agent's parts and info
    # An agent's episode is one row, with its turns in order, but may be several token sequences.
    sequences: Tensor | None = None  # [B, T]; numbers the sequence that each token is in, from 0
    sequence_prompts: list[list[Tensor]] | None = None  # [B]; the ids that each one starts with
    # From the scorer
    scores: Tensor = LATER  # [B]; NaN if the sample could not be scored
    score_parts: dict[str, Tensor] = field(default_factory=dict)  # [B] each; NaN where absent
    failure: list[str] | None = None  # [B]; "error" or "timeout" if scoring failed, else ""
    scored: Tensor | None = None  # [B]; false after a failure for which the user set no score
    baseline_scores: Tensor = LATER  # [B]; the score of the prompt's greedy response
    # From the models, before the update; all [B, T]
    old_log_probs: Tensor = LATER
    old_unfiltered_log_probs: Tensor | None = None  # with `kept_ids`: over the whole vocabulary
    entropy: Tensor = LATER
    sum_pi_squared: Tensor = LATER  # the sum of squared probabilities over the vocabulary
    ref_log_probs: Tensor = LATER
    values: Tensor = LATER
    teacher_log_probs: Tensor = LATER
    teacher_top_ids: Tensor = LATER  # [B, T, K]
    teacher_top_log_probs: Tensor = LATER  # [B, T, K]
    # From algos.py; all [B, T]
    rewards: Tensor = LATER
    is_weights: Tensor | None = None  # importance-sampling weights, with rollout correction
    advantages: Tensor = LATER
    returns: Tensor = LATER
    loss_weights: Tensor = LATER  # each token's share of its mini-batch's loss
    # Optional
    token_rewards: Tensor | None = None  # [B, T]; per-token rewards, in addition to the score
    policy_version: Tensor | None = None  # [B]; the actor's `version` when sampling began
    policy_versions: Tensor | None = None  # [B, T]; per token, if it changed during a response
    tool_rewards: list[list[float]] | None = None  # [B]; the reward of each tool call
    info: list[dict[str, Any]] | None = None  # [B]; results that are not numbers, or an "error"

    @classmethod
    def from_tokens(cls, prompts: Any, responses: Any, scores: Any, **given: Any) -> Self:
        """Build a batch from lists with an entry per sample. Equal adjacent prompts are a group."""
        return cls(**from_tokens.batch_fields(Prompt, prompts, responses, scores, given))

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def is_from_agent(self) -> bool:
        """Return whether the rows are an agent's episodes. Only those have `sequences`."""
        return self.sequences is not None

    def has_failed(self) -> Tensor:
        """Return [B]: true where a sample's scorer, environment or agent has failed."""
        if not self.failure:
            return torch.zeros(len(self), dtype=torch.bool)
        return torch.tensor([bool(failure) for failure in self.failure])

    def response(self, row: int) -> Tensor:
        """Return one response's ids, without padding."""
        return self.response_ids[row, : self.lengths[row]]

    def conversation(self, row: int) -> Messages:
        """Return all the messages of a multi-turn sample, or those of an agent's last call."""
        if self.is_from_agent:
            return self.messages[row]
        return self.prompts[row].messages + self.messages[row]

    def sequences_of(self, row: int) -> list[tuple[Tensor, Tensor]]:
        """Return each of a sample's sequences: its prompt's ids, and its columns of [B, T]."""
        columns = torch.arange(int(self.lengths[row]))
        if self.sequences is None or self.sequence_prompts is None:
            return [(self.prompts[row].ids, columns)]
        numbers = self.sequences[row, columns]
        prompts = self.sequence_prompts[row]
        return [(ids, columns[numbers == number]) for number, ids in enumerate(prompts)]

    def is_token(self, rows: list[int] | slice = slice(None)) -> Tensor:
        """Return a mask that is false only on padding. `mask` may leave out real tokens too."""
        return torch.arange(self.mask.shape[1]) < self.lengths[rows, None]

    def with_turns(self) -> Self:
        """Return the batch with `turns` and `turn_rewards`, which a single-turn run leaves out."""
        turns, turn_rewards = self.turns, self.turn_rewards
        if turns is None:
            turns = torch.where(self.is_token(), 0, -1)
        if turn_rewards is None:
            turn_rewards = torch.zeros(turns.shape)
        return replace(self, turns=turns, turn_rewards=turn_rewards)

    def select(self, rows: Sequence[int]) -> Self:
        """Return a batch of these rows, in this order. A row may be repeated."""
        index = torch.as_tensor(rows, dtype=torch.int64)

        def pick(values: Any) -> Any:
            if isinstance(values, list | tuple):
                return type(values)(values[row] for row in rows)
            if isinstance(values, np.ndarray):
                return values[index.numpy()]
            if _is_tensor_with_rows(values):
                return values.index_select(0, index)
            return values

        return self._map(pick)

    def to(self, device: torch.device) -> Self:
        """Return the batch with its tensors on this device."""

        def move(values: Any) -> Any:
            if isinstance(values, Tensor):
                return values.to(device, non_blocking=True)
            return values

        return self._map(move)

    def _map(self, change: Callable[[Any], Any]) -> Self:
        """Apply `change` to every field, and to every entry of a field that is a dict."""

        def visit(values: Any) -> Any:
            if isinstance(values, dict):
                return {key: visit(entry) for key, entry in values.items()}
            return change(values)

        changed = {spec.name: visit(getattr(self, spec.name)) for spec in fields(self)}
        return replace(self, **changed)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Concatenate batches, and keep their groups apart. A field that one lacks is dropped."""
        if any(batch.turns is not None for batch in batches):
            batches = [batch.with_turns() for batch in batches]
        renumbered = []
        groups_so_far = 0
        for batch in batches:
            labels, group = batch.group.unique(return_inverse=True)
            renumbered.append(replace(batch, group=groups_so_far + group))
            groups_so_far += len(labels)

        sizes = [len(batch) for batch in batches]
        joined = {}
        for spec in fields(batches[0]):
            parts = [getattr(batch, spec.name) for batch in renumbered]
            if spec.name in _IF_ABSENT:
                parts = _fill_missing(parts, sizes, _IF_ABSENT[spec.name])
            joined[spec.name] = _concatenate(parts, sizes, _PADDING.get(spec.name, 0))
        return replace(batches[0], **joined)


# Name here the teacher's fields that your fork fills itself. The run then needs no teacher model.
FILLED_BY_FORK: set[str] = set()

# A batch that lacks one of these fields has earned no such rewards, has had no failure, or leaves
# the routing free.
_IF_ABSENT = {
    "token_rewards": 0.0,
    "scored": True,
    "failure": "",
    "info": {},
    "reported": {},
    "experts": None,
}
_PADDING = {"turns": -1, "sequences": -1, "kept_ids": -1}  # it is 0 in every other field


def _is_tensor_with_rows(values: Any) -> bool:
    return isinstance(values, Tensor) and values.dim() > 0


def _first_present(parts: list[Any]) -> Any:
    for part in parts:
        if part is not None:
            return part
    return None


def _fill_missing(parts: list[Any], sizes: list[int], value: Any) -> list[Any]:
    """Replace each None among the parts of a field with rows that hold `value`."""
    example = _first_present(parts)
    filled = []
    for part, size in zip(parts, sizes, strict=True):
        if part is None and _is_tensor_with_rows(example):
            part = torch.full((size, *example.shape[1:]), value)
        elif part is None and isinstance(example, list):
            part = [copy.copy(value) for _ in range(size)]
        filled.append(part)
    return filled


def _concatenate(parts: list[Any], sizes: list[int], padding: int = 0) -> Any:
    """Join one field of several batches, which have `sizes` rows."""
    example = _first_present(parts)
    if isinstance(example, dict):  # an entry is NaN in the rows of a batch that lacks it
        dicts = [part or {} for part in parts]
        joined = {}
        for key in sorted(set().union(*dicts)):
            entries = _fill_missing([part.get(key) for part in dicts], sizes, torch.nan)
            joined[key] = _concatenate(entries, sizes)
        return joined
    if any(part is None for part in parts):
        return None
    if isinstance(example, list | tuple):
        return type(example)(itertools.chain(*parts))
    if isinstance(example, np.ndarray):
        return np.concatenate(parts)
    if not _is_tensor_with_rows(example):
        return example
    if example.dim() > 1:  # pad T on the right
        width = max(part.shape[1] for part in parts)
        inner_dims = (0, 0) * (example.dim() - 2)
        parts = [
            F.pad(part, (*inner_dims, 0, width - part.shape[1]), value=padding) for part in parts
        ]
    return torch.cat(parts)


# One row to one prompt


class RowSettings(NamedTuple):
    """The settings that `parse_row` may read. The prompt cache is rebuilt when one changes."""

    prompt_key: str
    answer_key: str
    reward_fn_key: str
    default_source: str | None
    system_prompt: str | None
    prompt_suffix: str | None
    teacher_key: str
    messages_key: str | None
    tools_key: str | None
    enable_thinking_key: str | None
    needs_text: bool  # false if an agent or an environment's reset can give a row its text

    @classmethod
    def of(cls, config: Config, needs_text: bool = True) -> "RowSettings":
        """Look the fields up by name, so that a fork can add any setting of `data` to them."""
        known: dict[str, Any] = vars(config.data) | {"needs_text": needs_text}
        known["teacher_key"] = config.distillation.teacher_key
        return cls(*(known[name] for name in cls._fields))


def parse_row(row: dict[str, Any], cfg: RowSettings) -> dict[str, Any]:
    """Return the fields of a `Prompt`, as values that JSON can hold.

    The row may follow verl's schema, have the user's own columns, or be GSM8K as published. Raise
    ValueError for a bad row: the caller adds the file and the row's number to the message.
    """
    prompt_key = cfg.prompt_key
    suffix = cfg.prompt_suffix
    source = column(row, cfg.reward_fn_key) or cfg.default_source
    truth = column(row, cfg.answer_key)
    extra_info = parse_nested(column(row, "extra_info"), "extra_info") or {}
    if _is_published_gsm8k(row, cfg):
        prompt_key = "question"
        source = source or GSM8K
        truth = _gsm8k_answer(row, cfg)
        if suffix is None:
            suffix = GSM8K_INSTRUCTION

    messages = _messages(row, cfg, prompt_key, suffix)
    without_text = {}
    if messages is None:
        from picoverl.extensions.conversations import forms

        messages = forms.blank_prompt(row, cfg.system_prompt, suffix)
        without_text = {"has_text": False, "seed": forms.own_seed(row)}
    if not isinstance(source, str | None):
        raise ValueError(f"column {cfg.reward_fn_key} must hold a scorer's name, not {source!r}")
    if not isinstance(extra_info, dict):
        raise ValueError("column extra_info must hold an object with named fields")

    teacher_key = source if cfg.teacher_key == "data_source" else column(row, cfg.teacher_key)
    return {
        "teacher_key": "" if teacher_key is None else str(teacher_key),
        "messages": messages,
        "data_source": source or "default",
        "ground_truth": truth,
        "extra_info": extra_info,
        "columns": row,
        "template_inputs": _template_inputs(row, cfg),
        **without_text,
    }


def _messages(
    row: dict[str, Any], cfg: RowSettings, key: str, suffix: str | None
) -> Messages | None:
    """Return the prompt in the column `key`, for SFT the whole conversation, or None."""
    prompt = column(row, key)
    has_layout = any(column(row, name) is not None for name in LAYOUT_COLUMNS)
    if cfg.messages_key or prompt is None or has_layout:
        from picoverl.extensions.conversations import forms

        if cfg.messages_key:
            return forms.conversation(row, cfg.messages_key, key, cfg.system_prompt)
        prompt = forms.prompt(row, key)
    if prompt is None and not cfg.needs_text:
        return None
    if prompt is None:
        raise ValueError(
            f"column {key} is missing or null; the row has {', '.join(row) or 'nothing'}."
            f"{did_you_mean(key, row)} Set data.prompt_key and data.answer_key, or fix it"
        )
    return as_messages(prompt, key, cfg.system_prompt, suffix)


def _template_inputs(row: dict[str, Any], cfg: RowSettings) -> dict[str, Any]:
    """Return the arguments that the row gives the chat template, such as its tools."""
    keys = (cfg.tools_key, cfg.enable_thinking_key, *INPUT_COLUMNS)
    if all(column(row, key) is None for key in keys if key):
        return {}
    from picoverl.extensions.conversations import forms

    return forms.template_inputs(row, cfg)


def _is_published_gsm8k(row: dict[str, Any], cfg: RowSettings) -> bool:
    """Return whether the prompt is in `question`, and `answer` is like "... #### 18"."""
    if column(row, "question") is None or "####" not in str(column(row, "answer")):
        return False
    return cfg.prompt_key == "question" or column(row, cfg.prompt_key) is None


def _gsm8k_answer(row: dict[str, Any], cfg: RowSettings) -> Any:
    truth = column(row, cfg.answer_key)
    # A row with just GSM8K's two columns may be mixed with files for which answer_key was set.
    if truth is None and (cfg.answer_key == DataConfig.answer_key or len(row) == 2):
        truth = column(row, "answer")
    if "####" in str(truth):
        truth = str(truth).rpartition("####")[2].strip().replace(",", "")
    return truth


# Files to prompts


class SamplerFinished(Exception):
    """A sampler raises this when it has no prompt left. The run ends with its last whole step."""


class Sampler:
    """Chooses the training prompts. By default, each epoch takes each prompt once."""

    def __init__(self, epochs: Epochs) -> None:
        self.epochs = epochs

    def sample(self, step: int, size: int) -> Sequence[int]:
        """Return the positions of the prompts in the run's batch number `step`, from 0."""
        return self.epochs.batch(step)

    def update(self, indices: list[int], scores: list[list[float]]) -> None:
        """Receive each prompt's scores, for a curriculum."""

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Prompts:
    """The prompts of one split, "train" or "val". They stay on disk until they are asked for."""

    def __init__(
        self,
        found: list[tables.Table],
        config: Config,
        split: str,
        policy: "ModelSource",
        tools: list[Any],
        needs_text: bool,
    ) -> None:
        cfg = config.data
        if cfg.messages_key:  # in SFT, a row holds its responses too
            cfg = replace(cfg, max_prompt_length=cfg.max_prompt_length + cfg.max_response_length)
        self.cfg = cfg
        self.split = split
        self.is_for_agent = bool(config.rollout.agent.path)
        self.seed = config.trainer.seed if cfg.seed is None else cfg.seed
        self.bos = tokens.leading_ids(policy.tokenizer)
        checks.check_template_arguments(cfg.apply_chat_template_kwargs, policy.tokenizer)
        self.cache = PromptCache(
            found,
            parse=parse_row,
            settings=RowSettings.of(config, needs_text),
            tokenizer=policy.tokenizer,
            renderer=_renderer(cfg, policy, tools),
            options=tokens.template_options(cfg, tools),
            max_length=cfg.max_prompt_length,
            media=MediaColumns(config, policy),
        )
        self.rows, self.summary = self._choose_rows()
        if len(self) == 0:
            raise ConfigError(f"data.{split}_files: {self.summary}. Raise data.max_prompt_length.")
        self.longest = min(int(self.cache.lengths[self.rows].max()), cfg.max_prompt_length)
        if not needs_text:  # the model is asked more than the rows show
            self.longest = cfg.max_prompt_length
        self.fingerprint = self.cache.fingerprint(self.rows)

        size_key, self.batch_size = "data.train_batch_size", cfg.train_batch_size
        if config.algorithm.filter_groups.enable and cfg.gen_batch_size:
            size_key, self.batch_size = "data.gen_batch_size", cfg.gen_batch_size

        size = min(self.batch_size, len(self))  # a custom sampler may repeat prompts in a batch
        total_epochs = None if config.trainer.total_training_steps else config.trainer.total_epochs
        stream = Stream(self.fingerprint, len(self), size, self.seed, cfg.shuffle, total_epochs)
        self.epochs = Epochs(stream, draws_ahead=config.is_async)
        self.sampler: Sampler | CustomSampler
        self.sampler = Sampler(self.epochs)
        if split == "train" and cfg.sampler.path:
            from picoverl.extensions import custom_sampler

            self.sampler = custom_sampler.CustomSampler(cfg.sampler, self)
        elif split == "train" and cfg.sampler.retire_pass_rate:
            from picoverl.extensions import solved_prompts

            self.sampler = solved_prompts.RetiringSampler(self.epochs, cfg.sampler.retire_pass_rate)
        elif split == "train" and len(self) < self.batch_size:
            raise ConfigError(
                f"{size_key} is {self.batch_size}, which is more prompts than there are: "
                f"{self.summary}. Lower it."
            )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(len(self) / self.batch_size)

    def batch(self, number: int) -> list[Prompt]:
        """Return the run's batch of prompts with this number, from 0."""
        return self.take(self.sampler.sample(number, self.batch_size))

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        """Read the prompts at these positions, and truncate any that are too long."""
        limit = self.cfg.max_prompt_length
        prompts = []
        for index in indices:
            row = self.cache.row(self.rows[index])
            ids = row.pop("ids")
            if len(ids) > limit:
                start, end = tokens.truncate(ids, limit, self.cfg.truncation, keep=len(self.bos))
                ids = start + end
            if self.is_for_agent and not row.get("has_text", True):  # only a reset fills the blank
                row["messages"] = [message for message in row["messages"] if message["content"]]
            prompts.append(Prompt(torch.tensor(ids), position=int(index), **row))
        return prompts

    def update_sampler(self, batch: Batch) -> None:
        """Pass the batch's scores to the sampler, grouped by prompt."""
        values = batch.scores
        if self.cfg.sampler.retire_pass_rate:
            from picoverl.extensions import solved_prompts

            values = solved_prompts.passes(batch, self.cfg.sampler)
        scores: dict[Prompt, list[float]] = {}
        for prompt, score in zip(batch.prompts, values.tolist(), strict=True):
            # A prompt that a fork made itself has no position, and an unscored sample no score.
            if prompt.position >= 0 and not math.isnan(score):
                scores.setdefault(prompt, []).append(score)
        if scores:
            self.sampler.update([prompt.position for prompt in scores], list(scores.values()))

    def _choose_rows(self) -> tuple[NDArray[Any], str]:
        """Return the indices of the cache's rows to use, and a line that accounts for them all."""
        cfg, lengths = self.cfg, self.cache.lengths
        if self.split == "train":
            max_samples, seed = cfg.train_max_samples, self.seed
        else:  # runs with different seeds are validated on the same rows
            max_samples, seed = cfg.val_max_samples, 0
        rows = np.arange(len(lengths))
        if max_samples > 0:
            rows = np.sort(order(len(rows), cfg.shuffle, seed, "subset")[:max_samples])

        overlong = rows[lengths[rows] > cfg.max_prompt_length]
        kept = rows
        truncated_note = ""
        if cfg.filter_overlong_prompts:
            kept = np.setdiff1d(rows, overlong)
        elif len(overlong):
            self._check_can_truncate(overlong)
            truncated_note = f"; {len(overlong)} of those kept are truncated"
        summary = (
            f"{len(lengths)} rows read, {len(kept)} kept, {len(rows) - len(kept)} dropped as "
            f"overlong, {len(lengths) - len(rows)} beyond data.{self.split}_max_samples"
        )
        return kept, summary + truncated_note

    # Checks

    def _check_can_truncate(self, overlong: NDArray[Any]) -> None:
        cfg, cache = self.cfg, self.cache
        if cfg.truncation == "error":
            length = cache.lengths[overlong[0]]
            or_more = " or more" if length == cache.cut_length else ""
            key = "data.max_prompt_length"
            if cfg.messages_key:
                key += " plus data.max_response_length"
            raise ConfigError(
                f"{cache.row(overlong[0])['origin']}: the prompt has {length} tokens{or_more}, and "
                f"{key} is {cfg.max_prompt_length} ({len(overlong)} rows are over it). Raise it, "
                "or set data.filter_overlong_prompts or data.truncation."
            )
        if cfg.messages_key:
            from picoverl.extensions.sft import encoding

            encoding.check_truncation(self, overlong)
        if not cache.has_media():
            return
        for row in map(cache.row, overlong):
            if min(row["ids"]) < 0:
                raise ConfigError(
                    f"{row['origin']}: the prompt has {len(row['ids'])} tokens with its media, and "
                    "is never cut. Raise data.max_prompt_length, set data.filter_overlong_prompts, "
                    "or choose a smaller size in data.mm_processor_kwargs."
                )

    def check_teachers(self, keys: Collection[str]) -> None:
        """Check that every row names one of these teachers. A single teacher serves all rows."""
        if len(keys) <= 1:
            return
        for origin, key in self.cache.columns("origin", "teacher_key"):
            if key not in keys:
                raise ConfigError(
                    f"{origin}: the column that distillation.teacher_key names holds {key!r}, and "
                    f"the teachers' keys are {', '.join(keys)}. Add a teacher, or fix the row."
                )


def _renderer(cfg: DataConfig, policy: "ModelSource", tools: list[Any]) -> Renderer:
    if not cfg.messages_key:
        return checks.PromptRenderer(policy.tokenizer, cfg.drop_earlier_reasoning, tools)
    from picoverl.extensions.sft import encoding

    return encoding.for_policy(policy)


def find_tables(cfg: DataConfig, split: str, tokenizer: Any) -> list[tables.Table]:
    """Return the tables that data.train_files or data.val_files names."""
    if split == "train":
        key, sources, held_out = "data.train_files", cfg.train_files, cfg.val_files
    else:
        key, sources, held_out = "data.val_files", cfg.val_files, ()

    custom = cfg.custom_cls
    if sources and custom.path and custom.name:
        dataset_class = user_code.load("data.custom_cls", custom.path, custom.name)
        rows = dataset_class(data_files=list(sources), tokenizer=tokenizer, config=cfg)
        return [tables.in_memory(f"{custom.name}({key})", rows)]

    try:
        "text".encode(cfg.encoding or "utf-8")
    except (LookupError, ValueError):
        raise ConfigError(
            f"data.encoding: Python knows no text encoding {cfg.encoding!r}. Name one like cp1252."
        ) from None

    header_words = (cfg.messages_key or cfg.prompt_key, "question", "instruction", "completion")
    problems = Problems()
    found = []
    for source in sources:
        with problems.collect():
            found += tables.find(key, source, split, header_words, held_out, cfg.encoding)
    problems.raise_if_any()
    return found


def _needs_text(config: Config, interaction: "Interaction | Agent | None") -> bool:
    """Return whether each row needs a prompt, since no agent or environment can write one."""
    multi_turn = config.rollout.multi_turn
    if multi_turn.enable and multi_turn.environment.path:
        # An environment that has failed to load may have a reset.
        return not getattr(interaction, "calls_reset", True)
    return not config.rollout.agent.path


def read_splits(
    config: Config, models: "Models", interaction: "Interaction | Agent | None", problems: Problems
) -> dict[str, Prompts]:
    """Return the prompts of each split that has files. What is wrong is added to `problems`."""
    policy = models.policy
    tokenizer = policy.tokenizer if policy else None
    tools = interaction.schemas if interaction else []
    needs_text = _needs_text(config, interaction)
    has_valid_numbers = not schema.limit_problems(config)

    splits = {}
    for split in ("train", "val"):
        if split == "train" and config.trainer.val_only:
            continue
        with problems.collect():
            # Missing files are reported even if another problem rules out tokenising.
            found = find_tables(config.data, split, tokenizer)
            if found and policy and has_valid_numbers:
                splits[split] = Prompts(found, config, split, policy, tools, needs_text)
                splits[split].check_teachers(models.teachers)

    if problems.found or not splits:  # after a problem, some columns may be unknown
        return splits
    caches = [prompts.cache for prompts in splits.values()]
    problems.add(*checks.unused_settings(config, caches))
    if interaction:
        columns = set().union(*(cache.column_names() for cache in caches))
        with problems.collect():
            interaction.check_columns(columns)
    return splits
