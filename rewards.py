"""Responses to scores.

`Scorer.score` is the entry point. A sample is scored by the built-in rule for its data source, or
by the user's reward functions. A reward model and an environment may add to that score.

Each sample is scored once, on one rank, and the scores are then gathered, so a scorer may be random
or costly. Calls run in worker processes, and one that raises is retried.

A failure is not a score. `Batch.failure` marks a sample whose scorer or environment failed. Its
score is NaN, and it is not trained on, unless the user has set a score for that kind of failure.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pickle import PicklingError
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from config import Config, DataConfig, RewardConfig, RewardShapingConfig
from data import GSM8K, Batch, Prompt, Prompts
from picoverl import distributed, interrupt
from picoverl.errors import ConfigError, Problems, first_line, notice
from picoverl.metrics.timing import timed
from picoverl.prompts import media_columns
from picoverl.prompts.responses import Reader, continues_prompts
from picoverl.prompts.rows import has_plain_prompt
from picoverl.runner.calls import Outcome
from picoverl.runner.pool import CannotStart, Pool
from picoverl.scoring import answers
from picoverl.scoring.answers import as_number
from picoverl.scoring.failures import RunCalls, failed_result, with_retries
from picoverl.scoring.functions import KEY, Call, RewardFunction, Source, TrainerState, dispatch
from picoverl.scoring.results import Result, Sample, as_parts, weighted_sum

if TYPE_CHECKING:
    from picoverl.extensions.reward_model import RewardModel
    from picoverl.extensions.reward_server import RewardServer
    from picoverl.extensions.sandbox import Sandbox
    from picoverl.extensions.verl_sources import Source as VerlSource

# Built-in rules

# A rule takes the response (with any prefill, and without its reasoning), the ground truth, and
# whether it was truncated. It returns whether the answer is right, or None if it finds no answer.
Rule = Callable[[str, Any, bool], float | None]
TruthCheck = Callable[[Any], Any]  # it raises ValueError for a ground truth of the wrong form


def gsm8k(response: str, truth: Any, truncated: bool) -> bool | None:
    """Compare the number after the last #### with the ground truth, by value."""
    if truncated:  # a number that touches the cut may have lost digits
        response = response.rstrip("0123456789,./")
    # The second group keeps the start of something else, such as 1,23 or 2e5, from being a number.
    found = re.findall(rf"####\s*[$*]*\s*({answers.NUMBER})([,.:e^*/+-]\d)?", response)
    if not found:
        return None
    return as_number("".join(found[-1])) == as_number(truth)


def gsm8k_strict(response: str, truth: Any, truncated: bool) -> bool | None:
    """Compare as verl does: as text, in the last 300 characters. So `#### 18.` is not 18."""
    found = re.findall(r"#### (-?[0-9.,]+)", response[-300:])
    if not found:
        return None
    return found[-1].replace(",", "") == str(truth)


def gsm8k_first(response: str, truth: Any, truncated: bool) -> bool | None:
    """Compare as verl did up to 0.4.0: as text, after the first ####, whatever follows."""
    found = re.search(r"#### (-?[0-9.,]+)", response)
    if not found:
        return None
    return found[1].replace(",", "") == str(truth)


GSM8K_METHODS: dict[str, Rule] = {"value": gsm8k, "strict": gsm8k_strict, "first": gsm8k_first}


def arithmetic(response: str, truth: Any, truncated: bool) -> bool | None:
    """Require that the response ends by itself, and that its last number is right."""
    numbers = re.findall(r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?", response)
    if not numbers:
        return None
    return not truncated and as_number(numbers[-1]) == as_number(truth)


def competition_maths(response: str, truth: Any, truncated: bool) -> bool | None:
    """Require that the final expression is equivalent to the ground truth."""
    if truncated:  # its last expression is only working
        response = answers.up_to_stated_answer(response)
    answer = answers.final_answer(response)
    if not answer:
        return None
    return answers.are_equal(truth, answer)


# A pattern for data_source, and its rule. Add yours here, or use reward.custom_reward_function.
RULES: dict[str, Rule] = {
    f"{GSM8K}|gsm8k": gsm8k,
    "arithmetic": arithmetic,
    "math|MATH|math_dapo(_reasoning)?|aime.*|numina_.*|lighteval/MATH|HuggingFaceH4/MATH-500"
    "|DigitalLearningGmbH/MATH-lighteval": competition_maths,
}


def rule_for(data_source: str) -> Rule | None:
    for pattern, rule in RULES.items():
        if re.fullmatch(pattern, data_source):
            return rule
    return None


def verl_source(data_source: str) -> "VerlSource | None":
    """Return the scorer of a data source that has no rule here, if verl has one for it."""
    if not rule_for(data_source):
        with suppress(ModuleNotFoundError):  # a fork may have deleted its extensions
            from picoverl.extensions import verl_sources

            return verl_sources.source_for(data_source)
    return None


def overlong_penalty(lengths: Tensor, cfg: RewardShapingConfig) -> Tensor:
    """Return a penalty that grows linearly over the last tokens before max_resp_len.

    DAPO: https://arxiv.org/abs/2503.14476
    """
    buffer = cfg.overlong_buffer_cfg
    excess = (lengths - (cfg.max_resp_len - buffer.len)).clamp(min=0)
    return excess / buffer.len * buffer.penalty_factor


# Scoring a batch


class Scorer:
    """Scores batches. The constructor only checks settings: `start` loads workers and models."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.cfg = cfg = config.reward
        self.total_steps = 0  # of the run, which a TRL function may ask for

        multi_turn = config.rollout.multi_turn
        # The name of the score's part that is earned while a sample is generated, if any is.
        self.earned_part = ""
        if config.rollout.agent.path:
            self.earned_part = "agent"
        elif multi_turn.enable and multi_turn.environment.path:
            self.earned_part = "environment"

        self.custom: CustomScorer | None = None
        if cfg.custom_reward_function.path:
            has_other_terms = bool(self.earned_part) or cfg.reward_model.is_classifier
            self.custom = CustomScorer(cfg, config.data.prompt_key, has_other_terms)
        self.model: RewardModel | None = None
        if cfg.reward_model.is_classifier and cfg.reward_model.model_path:
            from picoverl.extensions import reward_model

            self.model = reward_model.RewardModel(config)
        self.uses_rules = not self.custom  # whether the built-in rules are applied at all
        if cfg.reward_model.enable and not cfg.reward_model.add_rule_reward:
            self.uses_rules = False
        self.sandbox: Sandbox | None = None
        if cfg.sandbox_fusion.url and self.uses_rules:
            from picoverl.extensions import sandbox

            self.sandbox = sandbox.Sandbox(cfg.sandbox_fusion, cfg.timeout)

        # Whether a row without a rule is an error. An agent, environment or teacher needs none.
        self.needs_rules = self.uses_rules and config.uses_task_rewards and not self.earned_part
        # Whether there are scores to show. Pure distillation has none, unless `check` finds a rule.
        has_other_scorer = bool(self.custom or self.model or self.earned_part)
        self.gives_scores = config.uses_task_rewards or has_other_scorer

    def start(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self.reader = Reader(tokenizer, stop_ids, continues_prompts(self.config.data))
        if self.custom:
            self.pool = self.custom.start(self.reader)
        else:
            self.pool = Pool(self._apply_rule, self.cfg.num_workers if self.uses_rules else 0)
        if self.model:
            self.model.load()

    def close(self) -> None:
        self.pool.close()

    @timed("reward")
    def score(self, batch: Batch, training: bool, step: int = 0) -> Batch:
        """Return the batch with its `scores` and `score_parts`, after `step` completed steps."""
        results = self._results(batch, training, step)
        parts = self._score_parts(batch, results)
        scores = parts["score"]
        if training and self.cfg.reward_kwargs.overlong_buffer_cfg.enable:
            scores = scores - overlong_penalty(batch.lengths, self.cfg.reward_kwargs)
        batch = replace(
            batch,
            scores=scores,
            score_parts=parts,
            failure=[result.failure for result in results],
            # Pure distillation only shows its scores, so it can train on a sample without one.
            scored=~scores.isnan() if self.config.uses_task_rewards else None,
            token_rewards=summed_token_rewards(batch, results),
            info=[result.info for result in results],
        )
        if training and self.config.algorithm.adv_estimator == "gdpo":
            for key in self.config.algorithm.gdpo_reward_keys:
                batch.score_parts[key] = score_part(batch, key, "algorithm.gdpo_reward_keys")
        return batch

    def _score_parts(self, batch: Batch, results: list[Result]) -> dict[str, Tensor]:
        """Return the results' numbers, with the earned reward and any stand-in scores."""
        parts = parts_by_name(results)
        if self.earned_part and batch.turn_totals:
            has_no_score = parts["score"].isnan()
            earned = batch.turn_totals["reward"].masked_fill(has_no_score, math.nan)
            parts["score"] = parts["score"] + earned
            parts.setdefault(self.earned_part, earned)  # the scorer may have a key of that name

        if "acc" in parts:
            parts["acc"][cut_off(batch)] = 0.0

        stand_ins = {"timeout": self.cfg.timeout_score, "error": self.cfg.error_score}
        for row, result in enumerate(results):
            stand_in = stand_ins.get(result.failure)
            if stand_in is not None and batch.lengths[row] > 0:  # an agent may have made no call
                parts["score"][row] = stand_in
        return parts

    def _results(self, batch: Batch, training: bool, step: int) -> list[Result]:
        """Return each sample's result. No scorer sees a sample whose environment has failed."""
        results = engine_failures(batch)
        for row in cut_off(batch).nonzero()[:, 0].tolist():
            results[row] = Result({"score": 0.0})
        rows = [row for row in range(len(batch)) if row not in results]
        if rows:
            intact = batch.select(rows) if results else batch
            found = self._by_function(intact, training, step)
            if self.model:
                outcomes = self.model.outcomes(intact, self.reader)
                found = list(map(self._with_reward_model, found, outcomes, intact.prompts))
            results.update(zip(rows, found, strict=True))
        for row, reported in enumerate(batch.reported or []):
            results[row] = results[row].with_defaults(reported)
        return [results[row].redacted() for row in range(len(batch))]

    def _with_reward_model(self, result: Result, outcome: Outcome, prompt: Prompt) -> Result:
        """Add the reward model's weighted score to a result. If either has failed, both have."""
        if result.failure:
            return result
        if outcome.error:
            return failed_result(outcome, [prompt.origin], self.cfg)
        parts = result.parts | outcome.value
        parts["score"] += self.cfg.reward_model.weight * parts["reward_model"]
        return replace(result, parts=parts)

    def _by_function(self, batch: Batch, training: bool, step: int) -> list[Result]:
        """Score each sample with the custom reward functions, or with its built-in rule."""
        rows = distributed.share(len(batch))
        local_results: dict[int, Result] = {}
        with interrupt.interruptible():
            if self.custom:
                state = TrainerState(step, self.total_steps)
                local_results = self.custom.score(batch, rows, training, state)
            elif self.uses_rules:
                local_results = self._by_rules(batch, rows)
        results = dict(distributed.gather_lists(list(local_results.items())))
        return [results.get(row, Result({"score": 0.0})) for row in range(len(batch))]

    def _by_rules(self, batch: Batch, share: range) -> dict[int, Result]:
        """Score this rank's share of the rows, with the rules or in the sandbox."""
        results: dict[int, Result] = {}

        def score_rows(rows: list[int], run: RunCalls) -> None:
            samples = samples_of(batch, rows, self.reader, with_answers=True)
            origins = [[sample.origin] for sample in samples]
            results.update(zip(rows, with_retries(run, samples, origins, self.cfg), strict=True))

        to_score = set((~scored_by_agent(batch)).nonzero()[:, 0].tolist())
        if self.sandbox:
            programs = to_score.intersection(self.sandbox.rows_in(batch))
            to_score -= programs
            if distributed.rank() == 0:  # so that max_concurrent holds for the whole job
                score_rows(sorted(programs), self.sandbox.outcomes)
        local_rows = [row for row in share if row in to_score]
        score_rows(local_rows, lambda samples: self.pool.outcomes(samples, self.cfg.timeout))
        return results

    def has_rule(self, data_source: str) -> bool:
        is_program = self.sandbox and data_source in self.sandbox.sources
        return bool(is_program or rule_for(data_source) or verl_source(data_source))

    def _apply_rule(self, sample: Sample) -> list[Result]:
        """Score one sample. This runs in a worker process."""
        rule = rule_for(sample.data_source)
        if sample.ground_truth is not None and (source := verl_source(sample.data_source)):
            return [Result(source.score(sample))]
        if rule is None or sample.ground_truth is None:  # `check` has allowed that
            return [Result({"score": 0.0})]
        if rule is gsm8k:
            rule = GSM8K_METHODS[self.cfg.gsm8k_method]
        score = rule(sample.answer, sample.ground_truth, sample.truncated)
        return [Result(as_parts(score or 0.0) | {"unparsable": float(score is None)})]

    # Checks of the data, before any weights load

    def check(self, prompts: Prompts) -> None:
        """Refuse the rows that could only fail when they are scored."""
        if self.model:
            self.model.check(prompts)
        key = self.config.data.answer_key
        checks: dict[str, TruthCheck | None] = {}  # by data source, if it has a built-in scorer
        answered: set[str] = set()  # the data sources in which a row has a ground truth
        first_unanswered: dict[str, str] = {}  # a row without one, by data source
        for origin, source, truth in prompts.cache.columns("origin", "data_source", "ground_truth"):
            if source not in checks:
                checks[source] = self._truth_check(source, origin)
            if truth is None or truth == "" or truth != truth:  # the last means NaN
                first_unanswered.setdefault(source, origin)
                continue
            answered.add(source)
            try:
                if check_truth := checks[source]:
                    check_truth(truth)
            except (ValueError, TypeError) as error:
                raise ConfigError(
                    f"{origin}: column {key} holds {repr(truth)[:200]}, which the scorer for "
                    f"{source} cannot compare: {error}. Fix it."
                ) from None

        # A scorer may need no ground truth. But if other rows have one, a gap is a mistake.
        is_required = self.needs_rules or key != DataConfig.answer_key
        for source, origin in first_unanswered.items():
            if is_required or source in answered:
                raise ConfigError(
                    f"{origin}: column {key} is missing or null. Fill it, or set data.answer_key."
                )
        if any(checks[source] for source in answered):
            self.gives_scores = True

    def _truth_check(self, source: str, origin: str) -> TruthCheck | None:
        """Return the check of a data source's ground truths. Raise if its scorer is missing."""
        if not self.uses_rules:
            return None
        if self.sandbox and source in self.sandbox.sources:
            return self.sandbox.check
        try:
            if rule := rule_for(source):
                rule("1", "1", False)
                return functools.partial(check_rules_truth, rule)
            if other := verl_source(source):
                other.check_truth("1")
                return other.check_truth
        except ImportError as error:
            raise ConfigError(
                f"{origin}: the scorer for {source} needs {error.name}. "
                "Run `pip install math-verify`."
            ) from None
        if self.needs_rules:
            problem = "is missing" if source == "default" else f"is {source!r}, which has no scorer"
            raise ConfigError(
                f"{origin}: column {self.config.data.reward_fn_key} {problem}. Use gsm8k or math, "
                "there or in data.default_source; or set reward.custom_reward_function.path, or "
                "for programs reward.sandbox_fusion.url."
            )
        return None


def check_rules_truth(rule: Rule, truth: Any) -> None:
    """Raise ValueError for a ground truth that a rule cannot compare."""
    if isinstance(truth, list | dict):
        raise ValueError("it is no single value")
    if rule in (gsm8k, arithmetic) and as_number(truth) is None:
        raise ValueError("it is no number")


def make_scorer(config: Config, splits: Mapping[str, Prompts], problems: Problems) -> Scorer | None:
    """Return a scorer that is checked against the data, or None if `problems` says why not."""
    scorer = None
    with problems.collect():
        scorer = Scorer(config)
    if scorer is None:
        return None

    columns: set[str] = set()
    for prompts in splits.values():
        columns |= prompts.cache.column_names()
        with problems.collect():
            scorer.check(prompts)
    if scorer.custom and not problems.found:  # after a problem, a split may be missing
        for function in scorer.custom.functions:
            with problems.collect():
                function.check_columns(columns)
    return scorer


# From a batch to samples, and from results back to tensors


def samples_of(
    batch: Batch, rows: Sequence[int], reader: Reader, with_answers: bool = False
) -> list[Sample]:
    """Return these rows as text, for a scorer."""
    samples = []
    for row, text in zip(rows, reader.texts(batch, rows), strict=True):
        prompt = batch.prompts[row]
        extra_info = dict(prompt.extra_info)
        turns = [{"role": "assistant", "content": text}]
        if batch.messages:  # a conversation of several turns
            turns = batch.messages[row]
            if batch.is_from_agent:  # an episode is scored by its last reply
                turns = turns[-1:]
            extra_info["messages"] = batch.conversation(row)
            extra_info["num_turns"] = int(batch.turn_totals["num_turns"][row])
        if batch.tool_rewards:
            extra_info["tool_rewards"] = batch.tool_rewards[row]
        said = reader.turns(batch, row, text) if with_answers else []
        sample = Sample(
            data_source=prompt.data_source,
            solution_str=text,
            ground_truth=prompt.ground_truth,
            extra_info=extra_info,
            prompt=prompt.messages,
            turns=turns,
            truncated=bool(batch.truncated[row]),
            origin=prompt.origin,
            said=said,
            answer=reader.answer(said),
            prefill=reader.prefill(prompt.messages),
        )
        samples.append(sample)
    return samples


def engine_failures(batch: Batch) -> dict[int, Result]:
    """Return a result for each row that failed while it was generated, as in an environment."""
    results = {}
    for row, failure in enumerate(batch.failure or []):
        info = batch.info[row] if batch.info else {}
        # A batch that is scored again, such as a dump's, gives the scorer another try.
        if failure and info.get("failed_in") != "scorer":
            results[row] = Result({}, {"error": failure} | info, failure=failure)
    return results


def cut_off(batch: Batch) -> Tensor:
    """Return [B]: true where a limit has ended an agent's episode. No scorer sees it: it has 0."""
    return batch.turn_totals.get("cut_off", torch.zeros(len(batch))).bool()


def scored_by_agent(batch: Batch) -> Tensor:
    """Return [B]: true where an agent has returned a score. A rule would count its answer twice."""
    return batch.turn_totals.get("has_score", torch.zeros(len(batch))).bool()


def parts_by_name(results: Sequence[Result]) -> dict[str, Tensor]:
    """Return a [B] tensor for each number that any result has. It is NaN where one lacks it."""
    names = {"score"}
    for result in results:
        names.update(result.parts)
    parts = {}
    for name in sorted(names):
        values = [result.parts.get(name, math.nan) for result in results]
        parts[name] = torch.tensor(values, dtype=torch.float64)
    return parts


def summed_token_rewards(batch: Batch, results: Sequence[Result]) -> Tensor | None:
    """Return the batch's token rewards plus the scorer's, or None if neither has any."""
    if all(result.token_rewards is None for result in results):
        return batch.token_rewards
    rewards = torch.zeros(batch.response_ids.shape)
    for row, result in enumerate(results):
        if result.token_rewards:
            rewards[row, : len(result.token_rewards)] = torch.tensor(result.token_rewards)
    return rewards if batch.token_rewards is None else batch.token_rewards + rewards


def score_part(batch: Batch, name: str, setting: str) -> Tensor:
    """Return the [B] part of the scores that a setting names. Every result must have it."""
    if name == "reward":
        return batch.scores
    part = batch.score_parts.get(name, torch.full_like(batch.scores, math.nan))
    has_no_parts = batch.has_failed() | cut_off(batch)
    is_missing = ~part.isfinite() & ~has_no_parts
    if is_missing.any():
        origin = batch.prompts[int(is_missing.nonzero()[0])].origin
        raise ConfigError(
            f"{setting}: the scorer gave no number as {name!r} for {origin}. "
            f"Its keys are {', '.join(batch.score_parts)}."
        )
    # Such a sample has no parts. Its stand-in score, or else NaN, takes their place.
    return torch.where(has_no_parts, batch.score_parts["score"], part)


def filter_metric(batch: Batch, name: str) -> Tensor:
    """Return the [B] values that must differ within a group for dynamic sampling to keep it."""
    values = score_part(batch, name, "algorithm.filter_groups.metric")
    if name == "reward" and batch.token_rewards is not None:
        values = values + batch.token_rewards.where(batch.is_token(), 0.0).sum(-1)
    return values


# The user's reward functions


class CustomScorer:
    """Calls the functions that reward.custom_reward_function names, and sums their scores."""

    def __init__(self, cfg: RewardConfig, prompt_key: str, has_other_terms: bool) -> None:
        self.cfg = cfg
        self.prompt_key = prompt_key
        self.has_other_terms = has_other_terms  # whether something else adds to the scores
        custom, manager = cfg.custom_reward_function, cfg.reward_manager.name
        self.path = str(custom.path)
        self.names = [custom.name] if isinstance(custom.name, str) else list(custom.name)
        if not self.names or len(set(self.names)) < len(self.names):
            raise ConfigError(f"{KEY}.name must list one function or more, each once.")
        if cfg.reward_weights and len(cfg.reward_weights) != len(self.names):
            raise ConfigError(f"reward.reward_weights needs one weight for each of {KEY}.name.")

        self.server: RewardServer | None = None
        if cfg.reward_model.is_served:
            from picoverl.extensions import reward_server

            self.server = reward_server.RewardServer(cfg)
        offered = self.server.arguments if self.server else {}

        self.functions: list[RewardFunction] = []
        self.judges: dict[str, Any] = {}  # for the functions that wait on a service, by name
        for name in self.names:
            function = RewardFunction(self.path, name, manager, custom.reward_kwargs, offered)
            function.check_server_arguments(cfg.reward_model.enable)
            self.functions.append(function)
            if function.is_async or manager == "rate_limited" or cfg.max_rpm:
                from picoverl.extensions.judges import Judge

                self.judges[name] = Judge(function, cfg)
        if self.server:
            self.server.check_is_used_by(self.functions)

    def start(self, reader: Reader) -> Pool:
        """Start the workers, each of which imports the user's file for itself."""
        self.reader = reader
        if self.server:
            self.server.wait_until_alive()
        targets: dict[Any, Any] = dict(zip(self.names, self.functions, strict=True))
        for judge in self.judges.values():
            targets[judge.name] = judge
        call_target = functools.partial(dispatch, targets)
        try:
            self.pool = Pool(call_target, self.cfg.num_workers, user_files=[self.path])
        except (CannotStart, PicklingError, AttributeError, TypeError) as error:
            # A file that takes a port or a lock, say, can be imported only once.
            notice(
                f"warning: {KEY}: {first_line(error)} The workers are forks of the rank instead, "
                "and so have none of the threads that the import has started."
            )
            self.pool = Pool(call_target, self.cfg.num_workers)
        return self.pool

    def score(
        self, batch: Batch, share: range, training: bool, state: TrainerState
    ) -> dict[int, Result]:
        """Make this rank's calls, and return the results of their rows."""
        rows_of_calls = [self._rows_of_calls(function, batch, share) for function in self.functions]
        rows = sorted(set().union(*rows_of_calls[0]))  # every function has the same rows in all
        samples = dict(zip(rows, samples_of(batch, rows, self.reader), strict=True))
        per_call = {  # these inputs are never lists
            "split": "train" if training else "val",
            "step": state.global_step + int(training),
            "trainer_state": state,
            "log_extra": None,  # the worker fills in these two
            "log_metric": None,
        }

        results: dict[int, list[Result]] = {row: [] for row in rows}  # one for each function
        for function, call_rows in zip(self.functions, rows_of_calls, strict=True):
            calls, origins, rows_in_order = [], [], []
            for some_rows in call_rows:
                calls.append(self._make_call(function, batch, some_rows, samples, per_call))
                origins.append([samples[row].origin for row in some_rows])
                rows_in_order += some_rows
            run = functools.partial(self._outcomes, function)
            with self.server.watched() if self.server else nullcontext():
                function_results = with_retries(run, calls, origins, self.cfg)
            for row, result in zip(rows_in_order, function_results, strict=True):
                results[row].append(result)
        return {row: self._sum(results[row], samples[row].origin) for row in rows}

    def _rows_of_calls(
        self, function: RewardFunction, batch: Batch, share: range
    ) -> list[list[int]]:
        """Return the rows of each call that this rank makes: those that start in its share."""
        calls: dict[int, list[int]] = {}
        for row, prompt in enumerate(batch.prompts):
            call_id = {"sample": row, "group": id(prompt), "batch": 0}[function.scope]
            calls.setdefault(call_id, []).append(row)
        # One rank makes all calls if a judge's limits must hold for the whole job, or if the
        # functions would otherwise score one row on different ranks.
        scopes_differ = any(other.scope != function.scope for other in self.functions)
        if self.judges or scopes_differ:
            return list(calls.values()) if distributed.rank() == 0 else []
        return [rows for rows in calls.values() if rows[0] in share]

    def _make_call(
        self,
        function: RewardFunction,
        batch: Batch,
        rows: list[int],
        samples: dict[int, Sample],
        per_call: dict[str, Any],
    ) -> Call:
        """Collect the arguments that a function asks for, to score these rows."""
        columns: set[str] = set()
        for row in rows:
            columns.update(batch.prompts[row].columns)
        arguments = {}
        for name, source in function.sources(columns).items():
            if source.name in per_call and not source.is_column:
                arguments[name] = per_call[source.name]
                continue
            values = [self._input(source, batch, row, samples[row]) for row in rows]
            arguments[name] = values[0] if function.scope == "sample" else values
        return Call(arguments, batch.lengths[rows].tolist())

    def _input(self, source: Source, batch: Batch, row: int, sample: Sample) -> Any:
        """Return one sample's value for an argument."""
        prompt = batch.prompts[row]
        if source.is_column:
            return prompt.columns.get(source.name)
        match source.name:
            case "prompt_ids":
                return media_columns.with_placeholders(prompt.ids).tolist()
            case "response_ids" | "completion_ids":
                return batch.response(row).tolist()
            case "finish_reason":
                return "length" if sample.truncated else "stop"
            # TRL passes text if the row's prompt is text, and otherwise messages.
            case "prompts" if has_plain_prompt(prompt.columns, self.prompt_key):
                return sample.prompt[-1]["content"]
            case "prompts":
                return sample.prompt
            case "completions" if has_plain_prompt(prompt.columns, self.prompt_key):
                return sample.solution_str
            case "completions":
                return sample.turns
        return getattr(sample, source.name)

    def _outcomes(
        self, function: RewardFunction, calls: list[Call]
    ) -> Iterator[tuple[int, Outcome]]:
        if not calls:
            return
        timeout = self.cfg.timeout * max(len(call.lengths) for call in calls)
        if function.name in self.judges:
            yield from self.judges[function.name].outcomes(self.pool, calls, timeout)
        else:
            yield from self.pool.outcomes([(function.name, call) for call in calls], timeout)

    def _sum(self, results: list[Result], origin: str) -> Result:
        """Combine the functions' results for one sample."""
        for result in results:
            if result.failure:
                return result
        total = results[0]
        if self.cfg.reward_weights or len(results) > 1 or self.functions[0].is_trl:
            weights = self.cfg.reward_weights or [1.0] * len(results)
            total = weighted_sum(dict(zip(self.names, results, strict=True)), weights)
        if len(results) > 1 and all(r.parts.get("acc") == r.parts.get("score") for r in results):
            total.parts.pop("acc", None)  # bare numbers do not say whether the answer is right
        if "score" in total.parts:
            return total

        reason = f"{', '.join(self.names)} returned None."
        if not any(function.is_trl for function in self.functions):  # it may lack a `return`
            raise RuntimeError(
                f"Scoring failed on {origin}: {reason} "
                "Return a finite number, or a dict with a 'score'."
            )
        if self.has_other_terms:
            return replace(total, parts=total.parts | {"score": 0.0})
        # This is how TRL's functions pass over a sample, as for a solution that they cannot parse.
        skipped = Result.failed("skipped", reason)
        return replace(skipped, info=total.info | skipped.info)
