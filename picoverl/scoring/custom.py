"""The scorers that reward.custom_reward_function names: which rank calls them, and with what."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from pickle import PicklingError
from typing import Any, Protocol

from picoverl.errors import ConfigError, first_line, notice
from picoverl.media import store
from picoverl.prompts import rows as row_tools
from picoverl.prompts.responses import Reader
from picoverl.protocols import Batch
from picoverl.scoring import judges, retries
from picoverl.scoring.functions import KEY, Call, RewardFunction, TrainerState
from picoverl.scoring.results import Result, weighted_sum
from picoverl.scoring.samples import Sample, samples_of
from picoverl.subprocesses.pool import CannotStart, Pool, as_outcome
from picoverl.user_code import Outcome


class FunctionSettings(Protocol):
    @property
    def path(self) -> str | None: ...
    @property
    def name(self) -> str | tuple[str, ...]: ...
    @property
    def reward_kwargs(self) -> dict[str, Any]: ...


class ScoringSettings(retries.RetrySettings, Protocol):
    @property
    def custom_reward_function(self) -> FunctionSettings: ...
    @property
    def reward_weights(self) -> tuple[float, ...]: ...
    @property
    def num_workers(self) -> int: ...
    @property
    def timeout(self) -> float: ...
    @property
    def max_concurrent(self) -> int: ...
    @property
    def max_rpm(self) -> float | None: ...


class CustomScorer:
    def __init__(self, cfg: ScoringSettings, prompt_key: str) -> None:
        self.cfg, self.prompt_key = cfg, prompt_key
        own, manager = cfg.custom_reward_function, cfg.reward_manager.name
        names = [own.name] if isinstance(own.name, str) else own.name
        if not names or len(set(names)) < len(names):
            raise ConfigError(f"{KEY}.name must list one function or more, each once.")
        if cfg.reward_weights and len(cfg.reward_weights) != len(names):
            raise ConfigError(f"reward.reward_weights needs one weight for each of {KEY}.name.")
        self.path = str(own.path)
        self.functions = [RewardFunction(self.path, x, manager, own.reward_kwargs) for x in names]
        self.is_limited = manager == "rate_limited" or bool(cfg.max_rpm)

    def check_columns(self, columns: Collection[str]) -> None:
        """`columns` are those of all the data."""
        for function in self.functions:
            function.columns.update(columns)
            function.check_inputs()

    def start(self) -> Pool:
        cfg, size = self.cfg, self.cfg.num_workers
        limits = judges.Limits(cfg.max_concurrent, cfg.max_rpm, cfg.timeout if size else None)
        caller = functools.partial(judges.call, [judges.Judge(x, limits) for x in self.functions])
        try:
            self.pool = Pool(caller, size, user_files=[self.path])
        except (CannotStart, PicklingError, AttributeError, TypeError) as error:
            # A file that takes a port or a lock, say, can be imported only once.
            notice(
                f"warning: {KEY}: {first_line(error)} The workers are forks of the rank instead, "
                "and so have none of the threads that the import has started."
            )
            self.pool = Pool(caller, size)
        return self.pool

    def score(
        self, batch: Batch, share: Sequence[int], reader: Reader, split: str, state: TrainerState
    ) -> list[tuple[int, Result]]:
        """Rows with their results. A call is made by the rank that has its first row in `share`."""
        calls = {
            index: self._rows_of_calls(x, batch, share) for index, x in enumerate(self.functions)
        }
        rows = sorted({row for own in calls.values() for call in own for row in call})
        samples = dict(zip(rows, samples_of(batch, rows, reader), strict=True))
        step = state.global_step + (split == "train")
        of_the_call = {"split": split, "step": step, "trainer_state": state}
        of_the_call |= {"log_extra": None, "log_metric": None}  # the worker makes these
        found: list[tuple[int, Result]] = []
        for index, own in calls.items():
            made = [self._call(index, batch, {x: samples[x] for x in y}, of_the_call) for y in own]
            origins = [[samples[row].origin for row in call] for call in own]
            run = functools.partial(self._outcomes, index)
            results = retries.settled(run, made, origins, self.cfg)
            found += zip((row for call in own for row in call), results, strict=True)
        return found

    def _is_judge(self, function: RewardFunction) -> bool:
        return function.is_async or self.is_limited

    def _rows_of_calls(
        self, function: RewardFunction, batch: Batch, share: Sequence[int]
    ) -> list[list[int]]:
        """If the functions differ in this, all go to one rank, which must add up their results."""
        calls: dict[int, list[int]] = {}
        for row, prompt in enumerate(batch.prompts):
            key = {"sample": row, "group": id(prompt), "batch": 0}[function.scope]
            calls.setdefault(key, []).append(row)
        scopes = {each.scope for each in self.functions}
        if len(scopes) > 1 or any(map(self._is_judge, self.functions)):
            return list(calls.values()) if 0 in share else []
        return [rows for rows in calls.values() if rows[0] in share]

    def _call(
        self, index: int, batch: Batch, samples: dict[int, Sample], of_the_call: dict[str, Any]
    ) -> Call:
        function, arguments = self.functions[index], {}
        columns = [getattr(batch.prompts[row], "columns", {}) for row in samples]
        for name, (source, is_column) in function.sources(set().union(*columns)).items():
            if not is_column and source in of_the_call:
                arguments[name] = of_the_call[source]
                continue
            values = [
                own.get(source) if is_column else self._input(source, batch, row, sample, own)
                for (row, sample), own in zip(samples.items(), columns, strict=True)
            ]
            arguments[name] = values[0] if function.scope == "sample" else values
        return Call(arguments, [int(batch.lengths[row]) for row in samples])

    def _input(
        self, name: str, batch: Batch, row: int, sample: Sample, columns: dict[str, Any]
    ) -> Any:
        match name:
            case "prompt_ids":
                return store.plain_ids(batch.prompts[row].ids).tolist()
            case "response_ids" | "completion_ids":
                return batch.response(row).tolist()
            case "finish_reason":
                return "length" if sample.truncated else "stop"
            case "prompts" if row_tools.has_plain_prompt(columns, self.prompt_key):
                return sample.prompt[-1]["content"]
            case "completions" if row_tools.has_plain_prompt(columns, self.prompt_key):
                return sample.solution_str
        return getattr(sample, {"prompts": "prompt", "completions": "turns"}.get(name, name))

    def _outcomes(self, index: int, calls: list[Call]) -> Iterator[tuple[int, Outcome]]:
        timeout = self.cfg.timeout * max(len(call.lengths) for call in calls)
        if self._is_judge(self.functions[index]):
            ((_, whole),) = self.pool.outcomes([(index, calls)], math.inf, keys=[0])
            if whole.error is None:
                for place, each in enumerate(whole.value):
                    yield place, Outcome.late(timeout) if each is None else as_outcome(place, each)
                return
            notice(
                f"warning: a call of {self.functions[index].name} blocked or ended its process. "
                "Each worker now takes one call at a time, regardless of reward.max_rpm."
            )
        yield from self.pool.outcomes([(index, call) for call in calls], timeout)

    def combined(self, found: Sequence[tuple[int, Result]], batch: Batch) -> list[Result]:
        """A result for each row, from what `score` gave on all the ranks."""
        by_row: list[list[Result]] = [[] for _ in range(len(batch))]
        for row, result in found:
            by_row[row].append(result)
        return [self._sum(*each, batch) for each in enumerate(by_row)]

    def _sum(self, row: int, results: list[Result], batch: Batch) -> Result:
        names, weights = [each.name for each in self.functions], self.cfg.reward_weights
        total = results[0]
        failures = [x for x in results if x.parts.get("errors") or x.parts.get("timed_out")]
        if failures:
            return failures[0]
        if weights or len(names) > 1 or self.functions[0].is_trl:
            by_name = dict(zip(names, results, strict=True))
            total = weighted_sum(by_name, weights or [1.0] * len(names))
            if len(names) > 1 and all(x.parts.get("acc") == x.parts.get("score") for x in results):
                total.parts.pop("acc", None)  # a bare number says nothing of being right
        if "score" not in total.parts:
            raise RuntimeError(
                f"Scoring failed on {batch.prompts[row].origin}: {', '.join(names)} returned None. "
                "Return a finite number, or a dict with a 'score'."
            )
        return total
