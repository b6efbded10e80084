"""Files to prompts, and the records that the stages pass on.

Shapes, here and in every other file:
    B  samples in a batch: prompts times rollout.n, in prompt order and then sample order
    T  tokens of the batch's longest response; shorter ones are padded on the right
    K  a teacher's likeliest tokens
Entry [b, t] is about choosing token t of response b, given the prompt and the tokens before t.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from config import Config, DataConfig
from picoverl import user_code
from picoverl.errors import ConfigError, Problems, did_you_mean
from picoverl.prompts import from_tokens
from picoverl.prompts import columns
from picoverl.extensions import custom_sampler
from picoverl.prompts import subsets
from picoverl.prompts import tables
from picoverl.prompts import tokens
from picoverl.prompts.cache import PromptCache
from picoverl.extensions.media.rows import MediaRows
from picoverl.prompts.rows import as_conversation, as_messages, column, parse_nested
from picoverl.protocols import Messages

LATER: Any = None  # a later stage fills it in, if the run needs it

GSM8K = "openai/gsm8k"
# The wording of verl's published run, so that the curves can be compared.
GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


# Records


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Tensor  # with the chat template applied; below 0 for media: see picoverl/media/store.py
    messages: Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str  # its file and row
    teacher_key: str = ""  # chooses among several teachers
    position: int = -1  # among its split's prompts
    columns: dict[str, Any] = field(default_factory=dict)  # its whole row


@dataclass(frozen=True, eq=False)
class Batch:
    """A row for each sample, in host memory. Every rank holds all of it."""

    # From the engine
    prompts: list[Prompt]  # [B]; the samples of a group share one object
    group: Tensor  # [B]; from 0, and equal for the samples that share a baseline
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
    # Optional
    token_rewards: Tensor | None = None  # [B, T]; paid where they stand, besides the score
    policy_version: Tensor | None = None  # [B]; the actor's `version` when it was begun
    policy_versions: Tensor | None = None  # [B, T]; the same for each token, where those differ
    tool_rewards: list[list[float]] | None = None  # [B]; for the scorer
    info: list[dict[str, Any]] | None = None  # [B]; the scorer's text and lists

    @classmethod
    def from_tokens(cls, prompts: Any, responses: Any, scores: Any, **fields: Any) -> Self:
        """A batch by hand, from lists with an entry a sample. Equal neighbours are a group."""
        return cls(**from_tokens.batch_fields(Prompt, prompts, responses, scores, fields))

    def __len__(self) -> int:
        return len(self.prompts)

    def response(self, row: int) -> Tensor:
        return self.response_ids[row, : self.lengths[row]]

    def is_token(self, rows: list[int] | slice = slice(None)) -> Tensor:
        """False on padding alone, whereas `mask` may leave out real tokens too."""
        return torch.arange(self.mask.shape[1]) < self.lengths[rows, None]

    def select(self, rows: list[int]) -> Self:
        return columns.select(self, rows)

    def to(self, device: torch.device) -> Self:
        return columns.map_tensors(self, lambda x: x.to(device, non_blocking=True))

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """One batch of several. Their groups stay apart, and a field that one lacks is dropped."""
        parts, groups = [], 0
        for batch in batches:
            labels, group = batch.group.unique(return_inverse=True)
            parts.append(replace(batch, group=groups + group))
            groups += len(labels)
        return columns.join(parts, zero_where_absent=["token_rewards"])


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
    messages_key: str | None = None

    @classmethod
    def of(cls, config: Config) -> "RowSettings":
        known = vars(config.data) | {"teacher_key": config.distillation.teacher_key}
        return cls(*(known[name] for name in cls._fields))


def parse_row(row: dict[str, Any], cfg: RowSettings) -> dict[str, Any]:
    """The fields of a `Prompt`, as values that JSON can hold.

    The row is in verl's schema, in the user's own columns, or of GSM8K as it was published.
    """
    prompt_key, suffix = cfg.prompt_key, cfg.prompt_suffix
    source = column(row, cfg.reward_fn_key) or cfg.default_source
    truth = column(row, cfg.answer_key)
    solution = str(column(row, "answer"))
    extra_info = parse_nested(column(row, "extra_info"), "extra_info") or {}
    is_gsm8k = column(row, "question") is not None and "####" in solution
    if is_gsm8k and (prompt_key == "question" or column(row, prompt_key) is None):
        prompt_key, source = "question", source or GSM8K
        suffix = GSM8K_INSTRUCTION if suffix is None else suffix
        if truth is None and (cfg.answer_key == DataConfig.answer_key or len(row) == 2):
            truth = solution
        if "####" in str(truth):
            truth = str(truth).rpartition("####")[2].strip().replace(",", "")

    if column(row, prompt_key) is None and not cfg.messages_key:
        raise ValueError(
            f"column {prompt_key} is missing or null; the row has {', '.join(row) or 'nothing'}."
            f"{did_you_mean(prompt_key, row)} Set data.prompt_key and data.answer_key, or fix it"
        )
    if not isinstance(source, str | None):
        raise ValueError(f"column {cfg.reward_fn_key} must hold a scorer's name, not {source!r}")
    if not isinstance(extra_info, dict):
        raise ValueError("column extra_info must hold an object with named fields")
    teacher_key = source if cfg.teacher_key == "data_source" else column(row, cfg.teacher_key)
    if cfg.messages_key:
        messages = as_conversation(row, cfg.messages_key, cfg.system_prompt)
    else:
        messages = as_messages(column(row, prompt_key), prompt_key, cfg.system_prompt, suffix)
    return {
        "teacher_key": "" if teacher_key is None else str(teacher_key),
        "messages": messages,
        "data_source": source or "default",
        "ground_truth": truth,
        "extra_info": extra_info,
        "columns": row,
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
    header_words = (cfg.messages_key or cfg.prompt_key, "question")
    held_out = cfg.val_files if split == "train" else ()
    for source in sources:
        with problems.collect():
            found += tables.find(key, source, split, header_words, held_out)
    problems.raise_if_any()
    return found


class Sampler:
    """Chooses the training prompts. This one shuffles them each epoch, by the seed alone.

    As in verl, the prompts that do not fill a last batch sit that epoch out.
    """

    def __init__(self, count: int, seed: int, shuffle: bool = True) -> None:
        self.count, self.seed, self.shuffle = count, seed, shuffle

    def sample(self, step: int, size: int) -> Sequence[int]:
        """The positions of the prompts in the run's batch number `step`, from 0."""
        epoch, batch = divmod(step, self.count // size)
        order = subsets.order(self.count, self.shuffle, self.seed, "epoch", epoch)
        return order[batch * size : (batch + 1) * size].tolist()

    def update(self, indices: list[int], scores: list[list[float]]) -> None:
        """Hears the scores of each prompt's samples, as a curriculum needs to."""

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
        tokenizer: Any,
        tools: list[Any],
        media: MediaRows | None = None,
    ) -> None:
        self.cfg = cfg = config.data
        if cfg.messages_key:  # a row holds its responses too
            both = cfg.max_prompt_length + cfg.max_response_length
            self.cfg = cfg = replace(cfg, max_prompt_length=both)
        self.seed = config.trainer.seed if cfg.seed is None else cfg.seed
        self.bos = tokens.leading_ids(tokenizer)
        options = tokens.template_options(cfg, tools)
        settings, limit = RowSettings.of(config), cfg.max_prompt_length
        self.cache = PromptCache(found, parse_row, settings, tokenizer, options, limit, media)
        self.rows, self.summary = subsets.choose_rows(self.cache, cfg, split, self.seed)
        self.sampler: Sampler | custom_sampler.CustomSampler
        self.sampler = Sampler(len(self), self.seed, cfg.shuffle)
        if cfg.sampler.path and split == "train":
            self.sampler = custom_sampler.CustomSampler(cfg.sampler, self.cache, self.rows, self.seed)
        self.longest = min(int(self.cache.lengths[self.rows].max(initial=0)), limit)

        is_refilled = config.algorithm.filter_groups.enable and cfg.gen_batch_size
        size_key = "gen_batch_size" if is_refilled else "train_batch_size"
        self.batch_size: int = getattr(cfg, size_key)
        if len(self) == 0:
            raise ConfigError(f"data.{split}_files: {self.summary}. Raise data.max_prompt_length.")
        if split == "train" and len(self) < self.batch_size and not cfg.sampler.path:
            raise ConfigError(
                f"data.{size_key} is {self.batch_size}, which is more prompts than "
                f"there are: {self.summary}. Lower it."
            )

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        cfg, prompts = self.cfg, []
        for index in indices:
            row = self.cache.row(self.rows[index])
            ids = row.pop("ids")
            if len(ids) > cfg.max_prompt_length:
                start, end = tokens.truncate(ids, cfg.max_prompt_length, cfg.truncation, len(self.bos))
                ids = start + end
            prompts.append(Prompt(torch.tensor(ids), position=int(index), **row))
        return prompts

    @property
    def batches_per_epoch(self) -> int:
        return max(1, len(self) // self.batch_size)

    def batch(self, number: int) -> list[Prompt]:
        """The run's batch with this number, from 0."""
        return self.take(self.sampler.sample(number, self.batch_size))

    def update_sampler(self, batch: Batch) -> None:
        scores: dict[Prompt, list[float]] = {}
        for prompt, score in zip(batch.prompts, batch.scores.tolist(), strict=True):
            if prompt.position >= 0:  # or it is from elsewhere
                scores.setdefault(prompt, []).append(score)
        self.sampler.update([prompt.position for prompt in scores], list(scores.values()))

    def check_teachers(self, keys: Collection[str]) -> None:
        for origin, key in self.cache.columns("origin", "teacher_key") if len(keys) > 1 else ():
            if key not in keys:
                raise ConfigError(
                    f"{origin}: the column that distillation.teacher_key names holds {key!r}, and "
                    f"the teachers' keys are {', '.join(keys)}. Add a teacher, or fix the row."
                )
