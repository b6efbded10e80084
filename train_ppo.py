"""PPO, GRPO and their relatives: `torchrun train_ppo.py --model-engine dp --rollout.name vllm`.

Start reading at `Trainer.sample` and `Trainer.step`. Every rank runs them on the whole batch: each
stage works on its rank's share and gathers the results, so the loop is single-process code.
Models and passes that cannot change the update are left out; `config.make_plan` says which.
"""

import sys

import config as settings
from picoverl.errors import ConfigError, Problems, exit_on_config_error, notice

if __name__ == "__main__":
    # Before the slow imports, so that --help, --cfg and a mistyped setting answer at once.
    with exit_on_config_error():
        command = settings.from_command_line(sys.argv[1:])

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import transformers

import algos
import data
import rollout
from config import Config, Plan
from data import Batch, Prompt, Prompts
from picoverl import _compat, distributed, interrupt, user_code
from picoverl.metrics import loggers, perf, summaries
from picoverl.metrics.out_of_memory import advice_on_memory
from picoverl.metrics.timing import timed
from picoverl.models import optimizers, roles
from picoverl.models.source import ModelSource
from picoverl.multi_turn.interaction import Interaction
from picoverl.prompts.media_rows import MediaRows
from picoverl.run import final_model, sweeps
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.describe import describe
from picoverl.run.folder import RunFolder, find_checkpoint, flat_settings
from picoverl.run.memory import allow_activations, refuse_what_vllm_would
from picoverl.run.monitor import Monitor
from picoverl.run.stateful import Snapshot, Stateful, restored_on_stop
from picoverl.run.way_out import way_out
from picoverl.schedules import seam as schedules
from picoverl.scoring.functions import TrainerState
from picoverl.settings import fit, modes, schema, unused, verl
from picoverl.settings.loader import Command
from rewards import Scorer, score_part
from rollout import Sampling
from workers import Actor, Critic, Reference, Teachers

RECORDS = (Batch, Prompt)  # the classes that a saved state may hold


@dataclass(frozen=True)
class Progress:
    """With the models and `Trainer.stateful`, this is all that a resumed run needs."""

    step: int  # steps done
    batches_drawn: int  # more than `step` under dynamic sampling
    kl_coef: float


class OutOfPrompts(Exception):
    """Under dynamic sampling, the last epoch has ended with no group to train on."""


@dataclass(frozen=True)
class Setup:
    """Everything that can be had, and checked, without loading weights."""

    config: Config
    plan: Plan
    policy: ModelSource
    critic: ModelSource | None
    teachers: dict[str, ModelSource]
    interaction: Interaction | None  # tools or an environment
    prompts: Prompts | None  # None only with trainer.val_only
    val_prompts: Prompts | None
    scorer: Scorer
    steps: int
    ranks: int
    on_gpu: bool


class Trainer:
    def __init__(self, setup: Setup, folder: RunFolder[Config]) -> None:
        config, policy, steps = setup.config, setup.policy, setup.steps
        self.setup, self.config, self.folder = setup, config, folder
        self.log = Monitor(config, folder, steps, setup.scorer.gives_scores, self.export)
        self.actor = Actor(config, policy, steps)
        self.critic = Critic(config, setup.critic, steps) if setup.critic else None
        self.reference = Reference(config, policy, self.actor) if setup.plan.reference else None
        self.teachers = Teachers(config, setup.teachers, policy) if setup.teachers else None
        allow_activations(setup, self.actor, self.critic)
        self.schedule = schedules.make(self, SCHEDULES, data, rollout)
        for_engine = (config, policy, self.actor.model.is_packed, setup.interaction)
        self.engine = self.schedule.make_engine(lambda: rollout.make_engine(*for_engine))
        # Under dynamic sampling a step may draw several batches, and epochs count those.
        is_dynamic = config.algorithm.filter_groups.enable
        by_epochs = is_dynamic and not config.trainer.total_training_steps
        self.most_batches = steps if by_epochs else sys.maxsize
        # What is in here is saved with each checkpoint.
        self.stateful: dict[str, Stateful] = {"actor": self.actor, "schedule": self.schedule}
        self.stateful |= {"critic": self.critic} if self.critic else {}
        self.stateful |= {"sampler": setup.prompts.sampler} if setup.prompts else {}

    def sample(self, prompts: list[Prompt], sampling: Sampling, split: str, number: int) -> Batch:
        """Generate from the actor's present weights, and score."""
        seed = distributed.derive_seed(self.config.trainer.seed, split, number)
        batch = self.engine.generate(prompts, sampling, seed, self.actor.weights(self.engine.dtype))
        batch = replace(batch, policy_version=torch.full([len(batch)], self.actor.version))
        return self.setup.scorer.score(batch, training=split == "train")

    def step(self, before: Progress) -> Progress:
        """Take scored samples, work out their advantages, and update."""
        step = before.step + 1
        batch, batches_drawn = self.schedule.next(before)  # which calls `sample`
        if self.needs_old_policy(batch, step):
            batch, metrics = self.actor.with_old_policy(batch)
            self.log.add(metrics)
        if self.reference:
            batch = replace(batch, ref_log_probs=self.reference.log_probs(batch))
        if self.teachers:
            batch = self.teachers.with_log_probs(batch)
        if self.critic:
            batch = replace(batch, values=self.critic.values(batch))
        batch, kl_coef = self.advantages(batch, before.kl_coef)
        self.folder.write_rollouts(step, batch, self.setup.scorer.reader)
        if self.critic:
            self.log.add(self.critic.update(batch, step))
        if step >= self.config.trainer.critic_warmup:
            self.log.add(self.actor.update(batch, step))
        return Progress(step, batches_drawn, kl_coef)

    def needs_old_policy(self, batch: Batch, step: int) -> bool:
        """In the critic's warm-up, no other pass would compare the actor with the engine."""
        is_warm_up = step < self.config.trainer.critic_warmup
        return (
            bool(self.setup.plan.old_policy_pass)
            or is_warm_up
            or self.actor.needs_old_policy(batch)
        )

    @timed("adv")
    def advantages(self, batch: Batch, kl_coef: float) -> tuple[Batch, float]:
        """Also returns the next KL coefficient."""
        cfg = self.config.algorithm
        batch, kl_coef, kl_metrics = algos.with_rewards(batch, kl_coef, cfg)
        batch, corrections = algos.with_rollout_correction(batch, cfg.rollout_correction)
        batch = algos.with_advantages(batch, self.config)
        self.log.add({**kl_metrics, **corrections, **summaries.metrics(batch)})
        return batch, kl_coef

    def draw(self, number: int) -> Batch:
        """Scored samples for the run's batch of prompts with this number."""
        assert self.setup.prompts is not None
        with timed("data"):
            cfg, prompts = self.config.rollout, self.setup.prompts.batch(number)
        batch = self.sample(prompts, Sampling(cfg.n, cfg.temperature), "train", number)
        return self.after_scoring(batch, number)

    def after_scoring(self, batch: Batch, number: int) -> Batch:
        assert self.setup.prompts is not None
        if self.setup.plan.greedy_baseline:
            greedy = self.sample(list(dict.fromkeys(batch.prompts)), Sampling(), "train", number)
            scores = {
                x.origin: score for x, score in zip(greedy.prompts, greedy.scores, strict=True)
            }
            baseline = torch.stack([scores[prompt.origin] for prompt in batch.prompts])
            batch = replace(batch, baseline_scores=baseline)
        self.setup.prompts.update_sampler(batch)
        return batch

    def collect(self, drawn: int, draw: Callable[[int], Batch] | None = None) -> tuple[Batch, int]:
        """A step's samples, and the new count of batches drawn.

        With DAPO's dynamic sampling, draw until the batch is full of groups whose rewards differ.
        https://arxiv.org/abs/2503.14476
        """
        cfg, draw = self.config.algorithm.filter_groups, draw or self.draw
        if not cfg.enable:
            return draw(drawn), drawn + 1
        assert self.setup.prompts is not None
        wanted = self.config.data.train_batch_size * self.config.rollout.n
        epoch = max(10, self.setup.prompts.batches_per_epoch)
        most_tries = cfg.max_num_gen_batches if cfg.max_num_gen_batches > 0 else epoch
        kept: list[Batch] = []
        for tries in range(1, min(most_tries, self.most_batches - drawn) + 1):
            batch = draw(drawn + tries - 1)
            scores = score_part(batch, cfg.metric, "algorithm.filter_groups.metric")
            rows = algos.in_unequal_group(scores, batch.group).nonzero()[:, 0].tolist()
            kept += [batch.select(rows[:wanted])] if rows else []
            wanted -= len(rows)
            if wanted <= 0:
                break
        if not kept and drawn and drawn + tries == self.most_batches:
            raise OutOfPrompts
        if not kept:
            raise ConfigError(
                f"algorithm.filter_groups: in {tries} batches, no group had rewards that differ. "
                "The prompts are all too hard or too easy: change them, or raise rollout.n."
            )
        if wanted > 0:
            notice(f"warning: after {tries} tries, the batch is still {wanted} samples short.")
        self.log.add({"train/num_gen_batches": tries})
        return Batch.join(kept), drawn + tries

    def validate(self, prompts: Prompts, step: int) -> None:
        """The seeds are the same every time, so that steps compare."""
        cfg, size = self.config.rollout.val_kwargs, max(1024, self.config.data.train_batch_size)
        temperature = unused.validation_temperature(schema.values(self.config))
        sampling = Sampling(cfg.n, temperature, cfg.top_k, cfg.top_p)
        records, reader = [], self.setup.scorer.reader
        with self.log.phase("testing", whole=True):
            for start in range(0, len(prompts), size):
                some = prompts.take(range(start, min(start + size, len(prompts))))
                batch = self.sample(some, sampling, "val", start)
                if self.teachers:
                    batch = self.teachers.with_log_probs(batch)
                    kl = self.actor.log_probs(batch) - batch.teacher_log_probs
                    batch.score_parts["teacher_kl"] = algos.row_mean(kl, batch.mask)[:, 0]
                records += summaries.samples(batch, reader, step)
        self.log.add_validation(step, records)
        self.log.report(step)

    def run(self, progress: Progress) -> None:
        trainer = self.config.trainer
        self.setup.scorer.trainer_state = lambda: TrainerState(progress.step, self.setup.steps)

        def is_over() -> bool:
            return progress.step >= self.setup.steps or progress.batches_drawn >= self.most_batches

        def is_due(every: int) -> bool:
            return is_over() or (every > 0 and progress.step % every == 0)

        def validate_if_due() -> None:
            is_time = is_due(trainer.test_freq) if progress.step else trainer.val_before_train
            is_wanted = is_time and not self.folder.has_validation(progress.step)
            if self.setup.val_prompts and (is_wanted or trainer.val_only):
                self.schedule.validate(self.setup.val_prompts, progress.step)

        with way_out(self.folder, lambda: progress, self.save):  # for any error or signal
            validate_if_due()
            while not is_over():
                trace = perf.profiling(self.config.global_profiler, progress.step + 1)
                try:
                    with trace, timed("step"), restored_on_stop(self.stateful, RECORDS):
                        progress = self.step(progress)
                        interrupt.release()
                    self.log.report(progress.step)
                except OutOfPrompts:
                    progress = replace(progress, batches_drawn=self.most_batches)
                    self.log.metrics.clear()
                validate_if_due()
                if trainer.save_freq > 0 and is_due(trainer.save_freq):
                    self.save(progress)
            self.folder.checkpoints.wait()
            if not trainer.val_only:
                self.export("hf", {})
                self.log.summarise()

    def export(self, name: str, more_files: dict[str, str]) -> None:
        dtype = distributed.dtype_of(self.config.trainer.export_dtype)
        self.folder.export(self.actor.weights(dtype), dtype, self.actor.adapter(), name, more_files)

    def state(self) -> dict[str, torch.Tensor]:
        critic = self.critic.state() if self.critic else {}
        return self.actor.state() | critic | self.schedule.state()

    def save(self, progress: Progress) -> None:
        if progress.step > self.folder.saved_step:
            self.log.metrics.clear()  # those of a step that was cut short
            with timed("save_checkpoint"):
                snapshot = Snapshot(self.stateful, RECORDS)
                self.folder.save_checkpoint(asdict(progress), self.state(), snapshot)
            self.log.report(progress.step)

    def resume(self, checkpoint: Checkpoint | None) -> Progress:
        kl_ctrl = self.config.algorithm.kl_ctrl
        if checkpoint is None:
            return Progress(step=0, batches_drawn=0, kl_coef=kl_ctrl.kl_coef)
        Snapshot.read(checkpoint.path, RECORDS).restore(self.stateful)
        checkpoint.load(self.state())
        changes = checkpoint.changes(flat_settings(self.config))
        notice("\n  ".join([f"Resuming from {checkpoint.path}.", *changes.values()]))
        progress = Progress(**checkpoint.progress)
        if kl_ctrl.type == "fixed" or "algorithm.kl_ctrl.kl_coef" in changes:
            progress = replace(progress, kl_coef=kl_ctrl.kl_coef)
        return progress


class Schedule(schedules.Hooks):
    """Says when a step's samples are generated. This one does it at the step's start."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def next(self, before: Progress) -> tuple[Batch, int]:
        """The samples for the step after `before`, and the new count of batches drawn."""
        return self.trainer.collect(before.batches_drawn)


SCHEDULES: dict[str, type[Schedule]] = {"sync": Schedule}


# Before any weights load


def prepare(command: Command[Config]) -> Setup:
    """Read the data and the models' configs, and raise every problem that shows, all at once."""
    command = final_model.if_that_is_to_be_validated(command)
    config, trainer, problems = command.config, command.config.trainer, Problems()
    if config.model.external_lib:
        user_code.import_module("model.external_lib", config.model.external_lib)
    plan = settings.make_plan(
        config, algos.chosen_estimator(config).needs, algos.loss_needs(config)
    )
    with problems.collect():
        schema.check_limits(config)
    has_valid_numbers = not problems.found
    ranks, on_gpu = check_settings(command, problems)
    policy, critic, teachers, interaction = read_models(config, plan, problems)
    scorer = None
    with problems.collect():
        scorer = Scorer(config)

    splits: dict[str, Prompts] = {}
    for split in ["val"] if trainer.val_only else ["train", "val"]:
        with problems.collect():
            tables = data.find_tables(config.data, split, policy and policy.tokenizer)
            if tables and policy and has_valid_numbers:
                tools = interaction.schemas if interaction else []
                media = MediaRows(config, policy)
                splits[split] = Prompts(tables, config, split, policy.tokenizer, tools, media)
                splits[split].check_teachers(teachers)
            if scorer and split in splits:
                scorer.check(splits[split])
    problems.raise_if_any()
    assert policy and scorer
    columns = {name for each in splits.values() for name in each.cache.column_names()}
    for reader in filter(None, [scorer.custom, interaction]):
        reader.check_columns(columns)

    prompts, val_prompts, steps = splits.get("train"), splits.get("val"), 0
    if prompts:
        steps = trainer.total_training_steps or trainer.total_epochs * prompts.batches_per_epoch
    caches = [each.cache for each in splits.values()]
    models = (*roles.with_towers(config, caches, policy, critic, teachers), interaction)
    return Setup(config, plan, *models, prompts, val_prompts, scorer, steps, ranks, on_gpu)


def check_settings(command: Command[Config], problems: Problems) -> tuple[int, bool]:
    """Returns the number of ranks that they were checked for, and whether those have GPUs."""
    config, trainer = command.config, command.config.trainer
    # --check plans for the stated size, and for GPUs if that names any, even on a laptop.
    launch = (distributed.launched(), modes.generating_ranks(config), command.check_only)
    ranks, misfits = fit.training_ranks(trainer, *launch)
    on_gpu = torch.cuda.is_available() or (command.check_only and bool(trainer.n_gpus_per_node))
    problems.add(*misfits, *distributed.device_problems(command.device, on_gpu))
    needs = algos.chosen_estimator(config).needs
    problems.add(*settings.problems(config, needs, ranks, algos.loss_needs(config)))
    if (mode := trainer.v1.trainer_mode) not in (known := [*SCHEDULES, *schedules.BUILT_IN]):
        problems.add(verl.unknown_choice("trainer.v1.trainer_mode", mode, known))
    for role in ("actor", "critic"):
        problems.add(*optimizers.problems(getattr(config, role).optim, f"{role}.optim"))
    problems.add(*algos.problems(config), *loggers.problems(trainer.logger))
    with problems.collect():
        rollout.check_engine(config, on_gpu)
    return ranks, on_gpu


def read_models(
    config: Config, plan: Plan, problems: Problems
) -> tuple[ModelSource | None, ModelSource | None, dict[str, ModelSource], Interaction | None]:
    """The policy, the critic, the teachers and the interaction, as far as they can be had."""
    policy = critic = interaction = None
    teachers: dict[str, ModelSource] = {}
    with problems.collect():
        policy = roles.read_policy(config.model)
        if plan.critic:
            critic = roles.read_critic(config.critic.model, policy)
        if config.distillation.enabled:
            teachers = roles.read_teachers(config, policy)
        if config.rollout.multi_turn.enable:
            interaction = Interaction(config, policy)
    for model in filter(None, [policy, critic, *teachers.values()]):
        if model is policy or (policy and model.config != policy.config):  # say each thing once
            problems.add(*fit.model_problems(config, model.key, model.text_config))
    problems.add(*roles.layout_problems(config, policy, critic, bool(plan.reference)))
    return policy, critic, teachers, interaction


def checkpoint_to_resume(setup: Setup) -> Checkpoint | None:
    fixed = settings.fixed_on_resume(setup.config, setup.plan)
    return find_checkpoint(setup.config, fixed, bool(setup.critic), setup.steps)


def train(setup: Setup) -> Path | None:
    """Returns the run folder."""
    distributed.start(setup.config.trainer.nccl_timeout)
    if schedules.only_generates(setup, rollout):
        return None
    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(setup.config, setup.policy)))
        setup = replace(setup, config=folder.config)  # which names a fresh folder, if it made one
        checkpoint = distributed.on_first_rank(lambda: checkpoint_to_resume(setup))
        if setup.interaction:
            stack.enter_context(closing(setup.interaction))
        with advice_on_memory("load"):
            setup.scorer.start(setup.policy.tokenizer, setup.policy.stop_ids)
            stack.enter_context(closing(setup.scorer))
            trainer = Trainer(setup, folder)
        stack.enter_context(closing(trainer.schedule))
        progress = trainer.resume(checkpoint)
        folder.begin(progress.step)
        stack.enter_context(trainer.log.watching(progress.step))
        stack.enter_context(interrupt.listening())
        trainer.run(progress)
    return folder.path


def main(command: Command[Config]) -> Path | None:
    def prepared(command: Command[Config]) -> Setup:
        return distributed.together(command.config.trainer.nccl_timeout, lambda: prepare(command))

    transformers.logging.disable_progress_bar()
    if command.sweep:
        sweeps.run(command.sweep, lambda each: checkpoint_to_resume(prepared(each)), main)
        return None
    setup = prepared(command)
    config = setup.config
    engine = rollout.engine_name(config, setup.on_gpu)
    methods = [algos.chosen_estimator(config).function, algos.chosen_loss(config).function]
    for warning in unused.warnings(command, setup.plan, engine, setup.on_gpu, methods):
        notice(f"warning: {warning}")
    if command.check_only or config.trainer.logger:
        notice(describe(setup, engine), sys.stdout)
    if engine == "vllm":
        refuse_what_vllm_would(setup)
    if not command.check_only:
        return train(setup)
    if checkpoint := checkpoint_to_resume(setup):
        notice(f"Resumes from {checkpoint.path}", sys.stdout)
    return None


_compat.add_old_names("train_ppo", globals())  # for code that was written against a release

if __name__ == "__main__":
    with distributed.ending_together(), exit_on_config_error():
        main(command)
