"""PPO, GRPO and their relatives: `torchrun train_ppo.py --model-engine dp --rollout.name vllm`.

Read `Trainer` from the top: `run` repeats `step`, which samples, scores, estimates advantages and
updates. Every rank runs this loop on the whole batch. Each stage works on its rank's share and
gathers the results before it returns, so the loop reads as single-process code.

Models and passes that cannot change the update are left out: see `config.make_plan`. An import
inside an `if` brings in an optional extension, which a first reading can skip.
"""

import sys

import config as settings
from picoverl.errors import ConfigError, Problems, exit_on_config_error, notice

if __name__ == "__main__":
    # Extensions import this file by its name, and must not run it a second time.
    sys.modules["train_ppo"] = sys.modules["__main__"]
    # Parse before the slow imports, so that --help, --cfg and a mistyped setting answer at once.
    with exit_on_config_error():
        command = settings.from_command_line(sys.argv[1:])

import itertools
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

import algos
import data
import rewards
import rollout
from config import Config, Plan
from data import Batch, Prompt, Prompts
from picoverl import distributed, interrupt, user_code
from picoverl.metrics import loggers, summaries
from picoverl.metrics.timing import profiled, timed, with_memory_advice
from picoverl.models import roles
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights
from picoverl.run import history, launch, memory, paths, provenance, resume, val_only
from picoverl.run.autosave import Autosave
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.describe import describe
from picoverl.run.failures import save_on_failure
from picoverl.run.folder import RunFolder
from picoverl.run.monitor import Monitor
from picoverl.run.stateful import Snapshot, Stateful, rolled_back_on_failure
from picoverl.settings import unused
from picoverl.settings.loader import Command
from rewards import Scorer
from rollout import Engine, Sampling
from workers import Actor, Critic, Reference, Teachers

if TYPE_CHECKING:
    from picoverl.extensions.agents.loop import Agent
    from picoverl.extensions.multi_turn.interaction import Interaction

RECORDS = (Batch, Prompt)  # the dataclasses that a checkpoint can store


@dataclass(frozen=True)
class Progress:
    """How far the run has come."""

    step: int  # steps completed
    batches_drawn: int  # batches of prompts used; more than `step` under dynamic sampling
    kl_coef: float  # the weight of the KL in the reward, which may adapt


@dataclass(frozen=True)
class Setup:
    """Everything that `prepare` can read and check without loading weights."""

    config: Config
    plan: Plan
    policy: ModelSource  # a model's config and tokenizer, and where its weights are
    critic: ModelSource | None
    teachers: dict[str, ModelSource]
    interaction: "Interaction | None"  # the tools or the environment of a multi-turn run
    agent: "Agent | None"  # a program with its own loop of turns
    prompts: Prompts | None  # None only with trainer.val_only
    val_prompts: Prompts | None
    scorer: Scorer
    steps: int
    ranks: int
    on_gpu: bool


class OutOfPrompts(Exception):
    """Dynamic sampling has reached the end of the last epoch with no group to train on."""


class Trainer:
    """The training loop. SFT and the asynchronous modes are subclasses: see `trainer_class`."""

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        config = setup.config
        self.setup = setup
        self.config = config
        self.folder = folder
        self.log = Monitor(config, folder, setup.steps, setup.scorer.gives_scores)
        self.progress = Progress(step=0, batches_drawn=0, kl_coef=config.algorithm.kl_ctrl.kl_coef)
        self.sampler_has_finished = False

        self.actor = actor_class(config)(config, setup.policy, setup.steps)
        self.critic = Critic(config, setup.critic, setup.steps) if setup.critic else None
        self.reference = (
            Reference(config, setup.policy, self.actor) if setup.plan.reference else None
        )
        self.teachers = Teachers(config, setup.teachers, setup.policy) if setup.teachers else None
        memory.set_activation_budget(setup, self.actor, self.critic)
        self.engine = self.make_engine()
        if self.actor.has_lora:
            from picoverl.extensions.lora import sync

            sync.attach(self.actor, self.engine)
        if config.router_replay_mode != "disabled":
            from picoverl.extensions import routing_replay

            routing_replay.attach(self.actor, config.router_replay_mode)

        # Each checkpoint holds the `state_dict()` of these objects, besides the tensors of `state`.
        self.stateful: dict[str, Stateful] = {"actor": self.actor}
        self.stateful["outage"] = self.log.outage  # how many batches in a row got no score
        if self.critic:
            self.stateful["critic"] = self.critic
        if setup.prompts:
            self.stateful["epochs"] = setup.prompts.epochs
            self.stateful["sampler"] = setup.prompts.sampler
        self.autosave = Autosave(self.actor, self.critic)
        self.schedule: Schedule | None = None
        if schedule_class := SCHEDULES.get(config.trainer.v1.trainer_mode):
            self.stateful["schedule"] = self.schedule = schedule_class(self)

    def make_engine(self) -> Engine:
        setup = self.setup
        is_packed = self.actor.model.is_packed
        return rollout.make_engine(self.config, setup.policy, is_packed, setup.interaction)

    # The loop

    def run(self) -> None:
        """Take steps until the run is finished, and export the final model."""
        # An error or a signal saves the last completed step. If the next one has already changed
        # the weights, they are saved apart, as an unfinished step.
        with save_on_failure(self):
            self.validate_if_due()
            while not self.is_finished():
                self.take_step()
                self.validate_if_due()
                self.save_if_due()
            self.folder.checkpoints.wait()
            if not self.config.trainer.val_only:
                self.export("hf")
                self.folder.mark_finished(self.progress.step)
                self.log.summarise()

    def step(self, before: Progress) -> Progress:
        """Sample, run the models that the algorithm needs, estimate advantages, and update."""
        step = before.step + 1
        if self.schedule:  # None by default: see `Schedule` below
            batch, batches_drawn = self.schedule.next(before)
        else:
            batch, batches_drawn = self.collect(before.batches_drawn)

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

    def collect(self, drawn: int) -> tuple[Batch, int]:
        """Return a step's scored samples, and the new count of prompt batches drawn."""
        if self.config.algorithm.filter_groups.enable:
            return self.dynamic_sampling(drawn)
        return self.draw(drawn), drawn + 1

    def draw(self, number: int) -> Batch:
        """Return scored samples for the run's batch of prompts with this number, from 0."""
        with timed("data"):
            prompts = self.prompts.batch(number)
        sampling = Sampling.for_training(self.config.rollout)
        batch = self.sample(prompts, sampling, "train", number)
        self.log.add(self.engine.metrics)
        return self.after_scoring(batch, number)

    def sample(self, prompts: list[Prompt], sampling: Sampling, split: str, number: int) -> Batch:
        """Load the actor's current weights into the engine, generate, and score."""
        seed = distributed.derive_seed(self.config.trainer.seed, split, number)
        weights = self.engine_weights()
        if self.setup.agent:  # the user's own program calls the engine
            batch = self.setup.agent.generate(self.engine, prompts, sampling, seed, weights, split)
        else:
            batch = self.engine.generate(prompts, sampling, seed, weights)
        batch = replace(batch, policy_version=torch.full([len(batch)], self.actor.version))
        return self.setup.scorer.score(batch, training=split == "train", step=self.progress.step)

    def engine_weights(self) -> Weights:
        """Yield the weights that the engine lacks. Each is gathered only as the engine loads it."""
        if self.engine.lora:
            from picoverl.extensions.lora import sync

            yield from sync.weights_for(self.engine, self.actor)
        else:
            yield from self.actor.weights(self.engine.dtype)
        if self.config.model.mtp.enable_rollout:
            yield from self.actor.draft_head(self.engine.dtype)

    def after_scoring(self, batch: Batch, number: int) -> Batch:
        """Count the failures, add ReMax's baseline if it is read, and update the sampler."""
        self.log.add_drawn(batch)
        if self.setup.plan.greedy_baseline:
            prompts = list(dict.fromkeys(batch.prompts))
            greedy = self.sample(prompts, Sampling(n=1, temperature=0.0), "train", number)
            self.log.add_drawn(greedy, "greedy responses")
            row_of = {prompt.origin: row for row, prompt in enumerate(greedy.prompts)}
            rows = [row_of[prompt.origin] for prompt in batch.prompts]
            batch = replace(batch, baseline_scores=greedy.scores[rows])
        self.prompts.update_sampler(batch)
        self.log.add(self.prompts.sampler.metrics())
        return batch

    def needs_old_policy(self, batch: Batch, step: int) -> bool:
        """Return whether the actor must compute log-probabilities before the update."""
        # The plan knows what the settings need, and the actor what this batch needs. During the
        # critic's warm-up, no other pass would compare the actor with the engine.
        if self.setup.plan.old_policy_pass or step < self.config.trainer.critic_warmup:
            return True
        return self.actor.lacks_old_policy(batch)

    @timed("adv")
    def advantages(self, batch: Batch, kl_coef: float) -> tuple[Batch, float]:
        """Return the batch with its rewards and advantages, and the next KL coefficient."""
        cfg = self.config.algorithm
        batch, kl_coef, kl_metrics = algos.with_rewards(batch, kl_coef, cfg)
        batch, correction_metrics = algos.with_rollout_correction(batch, cfg.rollout_correction)
        batch = algos.with_advantages(batch, self.config)
        self.log.add({**kl_metrics, **correction_metrics, **summaries.metrics(batch)})
        return batch, kl_coef

    def dynamic_sampling(self, drawn: int) -> tuple[Batch, int]:
        """Draw until the batch is full of groups whose rewards differ.

        DAPO: https://arxiv.org/abs/2503.14476
        """
        cfg = self.config.algorithm.filter_groups
        max_tries = cfg.max_num_gen_batches
        if max_tries <= 0:
            max_tries = max(10, self.prompts.batches_per_epoch)
        max_tries = min(max_tries, self.max_batches - drawn)

        missing = self.config.data.train_batch_size * self.config.rollout.n
        kept: list[Batch] = []
        tries = 0
        while missing > 0 and tries < max_tries:
            batch = self.draw(drawn + tries)
            tries += 1
            scores = rewards.filter_metric(batch, cfg.metric)
            rows = algos.in_unequal_group(scores, batch.group).nonzero()[:, 0].tolist()
            if rows:
                kept.append(batch.select(rows[:missing]))
            missing -= len(rows)

        if not kept and drawn > 0 and drawn + tries == self.max_batches:
            raise OutOfPrompts
        if not kept:
            self.log.outage.raise_if_ongoing()
            raise ConfigError(
                f"algorithm.filter_groups: in {tries} batches, no group had rewards that differ. "
                "The prompts are all too hard or too easy: change them, or raise rollout.n."
            )
        if missing > 0:
            notice(f"warning: after {tries} tries, the batch is still {missing} samples short.")
        self.log.add({"train/num_gen_batches": tries})
        return Batch.join(kept), drawn + tries

    # Keeping count

    def take_step(self) -> None:
        """Run `step` and report it. A step that is cut short leaves no trace in `stateful`."""
        trace = profiled(self.config.global_profiler, self.progress.step + 1)
        try:
            with trace, timed("step"), rolled_back_on_failure(self.stateful, RECORDS):
                self.progress = self.step(self.progress)
                interrupt.release()  # signals have waited since the first optimizer step
            self.log.report(self.progress.step)
        except OutOfPrompts:
            self.progress = replace(self.progress, batches_drawn=self.max_batches)
            self.log.metrics.clear()
        except data.SamplerFinished:
            self.sampler_has_finished = True
            self.log.metrics.clear()

    @property
    def prompts(self) -> Prompts:
        assert self.setup.prompts is not None, "a run that trains has training prompts"
        return self.setup.prompts

    @property
    def max_batches(self) -> int:
        """Return the limit on prompt batches. Epochs count these, and not steps."""
        # A schedule may draw for later steps, and must not end the run by it.
        may_draw_ahead = self.schedule and not self.config.algorithm.filter_groups.enable
        if self.config.trainer.total_training_steps or may_draw_ahead:
            return sys.maxsize
        return self.setup.steps

    @property
    def fraction_done(self) -> float:
        if self.setup.steps == 0 or self.sampler_has_finished:  # with 0, the job only validates
            return 1.0
        progress = self.progress
        return max(progress.step / self.setup.steps, progress.batches_drawn / self.max_batches)

    def is_finished(self) -> bool:
        return self.fraction_done >= 1

    def is_due(self, every: settings.Frequency) -> bool:
        """Return true every so many steps or after each epoch, and after the last step."""
        if every == "after_each_epoch":
            size = self.config.data.train_batch_size
            return self.is_finished() or self.progress.step * size % len(self.prompts) < size
        return self.is_finished() or (every > 0 and self.progress.step % every == 0)

    # Validation

    def validate_if_due(self) -> None:
        trainer, step = self.config.trainer, self.progress.step
        is_due = self.is_due(trainer.test_freq) if step else trainer.val_before_train
        if is_due and self.folder.has_validation(step):  # it was validated before a resume
            is_due = False
        if not self.setup.val_prompts or not (is_due or trainer.val_only):
            return
        self.validate(self.setup.val_prompts, step)
        history.add_validation(self.folder, self.setup, step)
        if trainer.metric_for_best_model and not trainer.val_only:
            from picoverl.extensions import best_model

            best_model.export_if_best(self)
        self.log.report(step)

    def validate(self, prompts: Prompts, step: int) -> None:
        """Sample and score these prompts, with the same seeds at every step."""
        cfg = self.config.rollout.val_kwargs
        sampling = Sampling(cfg.n, self.config.rollout.val_temperature, cfg.top_k, cfg.top_p)
        size = max(1024, self.config.data.train_batch_size)
        records = []
        with self.log.phase("testing", hide_inner=True):
            for start in range(0, len(prompts), size):
                chunk = prompts.take(range(start, min(start + size, len(prompts))))
                batch = self.sample(chunk, sampling, "val", start)
                if self.teachers:
                    batch = self.teachers.with_log_probs(batch)
                    kl = self.actor.log_probs(batch) - batch.teacher_log_probs
                    batch.score_parts["teacher_kl"] = algos.row_mean(kl, batch.mask)[:, 0]
                records += summaries.samples(batch, self.setup.scorer.reader, step)
        self.log.add_validation(step, records)

    # Checkpoints

    def state(self) -> dict[str, torch.Tensor]:
        """Return the sharded tensors that a checkpoint holds. Loading into them restores them."""
        state = self.actor.state()
        if self.critic:
            state |= self.critic.state()
        return state

    def save_if_due(self) -> None:
        trainer = self.config.trainer
        every, step = trainer.save_freq, self.progress.step
        if every is None:
            is_due = self.is_finished() or self.autosave.is_due(self.fraction_done)
        else:
            is_due = trainer.saves and self.is_due(every)
        if is_due and step > self.folder.saved_step:
            self.save(self.folder.checkpoint_path(step))
            self.autosave.restart(self.fraction_done)

    def save(self, path: Path) -> None:
        self.log.metrics.clear()  # any that are left belong to a step that was cut short
        with timed("save_checkpoint"):
            snapshot = Snapshot(self.stateful, RECORDS)
            self.folder.save_checkpoint(path, asdict(self.progress), self.state(), snapshot)
        self.log.report(self.progress.step)

    def resume(self, checkpoint: Checkpoint) -> None:
        Snapshot.read(checkpoint.path, RECORDS).restore(self.stateful)
        if self.setup.prompts:
            self.prompts.epochs.resume(checkpoint)
        checkpoint.load(self.state())
        self.progress = Progress(**checkpoint.progress)
        self.autosave.restart(self.fraction_done)

        changes = checkpoint.identity.changes_to(self.folder.identity)
        lines = [*changes.values(), *provenance.changes_since(checkpoint.path)]
        notice("\n  ".join([f"Resuming from {checkpoint.path}.", *lines]))
        kl_ctrl = self.config.algorithm.kl_ctrl
        if kl_ctrl.type == "fixed" or "algorithm.kl_ctrl.kl_coef" in changes:
            self.progress = replace(self.progress, kl_coef=kl_ctrl.kl_coef)

    def export(self, name: str, extra_files: dict[str, str] | None = None) -> None:
        """Write the actor as a Hugging Face model, in this subfolder of the run."""
        dtype = distributed.dtype_of(self.config.trainer.export_dtype)
        widest = torch.float32 if self.actor.has_lora else dtype  # or the adapter would be lost
        weights: Weights = itertools.chain(
            self.actor.weights(widest), self.actor.draft_head(widest)
        )
        if widest != dtype:
            from picoverl.extensions import lora

            weights = lora.narrowed(self.actor.model.model, weights, dtype)
        self.folder.export(name, weights, widest, self.actor.adapter(), extra_files or {})

    def close(self) -> None:
        """Release whatever a subclass holds. It is called however the run ends."""


class Schedule:
    """Subclass this in your fork of picoverl to change when samples are drawn: docs/forking.md."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def next(self, before: Progress) -> tuple[Batch, int]:
        """Return the samples for the step after `before`, and the new count of batches drawn."""
        return self.trainer.collect(before.batches_drawn)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


# A fork's schedules, by the value of trainer.v1.trainer_mode that chooses each.
SCHEDULES: dict[str, type[Schedule]] = {}


# From a command line to a finished run


def main(command: Command, sweep_folder: str | None = None) -> Path | None:
    """Check the settings, print the plan, and train. Return the run folder, if there is one."""
    transformers.logging.disable_progress_bar()
    if command.sweep:
        from picoverl.extensions import sweeps

        sweeps.run(command.sweep)
        return None

    setup = prepare_on_all_ranks(command)
    config = setup.config
    engine = rollout.engine_name(config, setup.on_gpu)
    for warning in unused.warnings(command, setup.plan, engine, setup.on_gpu):
        notice(f"warning: {warning}")
    if command.check_only or config.trainer.logger:
        notice(describe(setup, engine), sys.stdout)
    if engine == "vllm":
        memory.check_vllm_memory(setup)

    if not command.check_only:
        return train(setup, sweep_folder)
    notice(resume.check(setup), sys.stdout)
    return None


def prepare_on_all_ranks(command: Command) -> Setup:
    """Call `prepare`, and tell every machine of a problem on any one."""
    timeout = command.config.trainer.nccl_timeout
    return distributed.collect_problems(timeout, lambda: prepare(command))


def prepare(command: Command) -> Setup:
    """Read everything but the weights, and report all problems at once."""
    user_code.LOADED.clear()  # each run imports users' files afresh
    command = val_only.with_exported_model(command)
    command = resume.with_former_defaults(command)
    config = command.config
    if config.model.external_lib:  # it may register estimators and losses
        user_code.import_module("model.external_lib", config.model.external_lib)
    estimator = algos.chosen_estimator(config)
    plan = settings.make_plan(config, estimator.needs, algos.loss_needs(config))

    problems = Problems()
    ranks = launch.training_ranks(command, problems)
    on_gpu = launch.uses_gpus(command, problems)
    problems.add(*settings.problems(config, plan, ranks))
    problems.add(*algos.problems(config, plan))
    problems.add(*rollout.problems(config, on_gpu))
    problems.add(*unused.problems(command, plan, rollout.engine_name(config, on_gpu), on_gpu))
    problems.add(*paths.problems(command))
    problems.add(*loggers.problems(config.trainer.logger))
    problems.check_choice(
        "trainer.v1.trainer_mode",
        config.trainer.v1.trainer_mode,
        ["sync", *settings.ASYNC_MODES, *SCHEDULES],
    )

    models = roles.read_models(config, plan, problems)
    interaction = rollout.make_interaction(config, models.policy, problems)
    agent = rollout.make_agent(config, models.policy, problems)
    splits = data.read_splits(config, models, interaction or agent, problems)
    scorer = rewards.make_scorer(config, splits, problems)
    problems.raise_if_any()

    models = roles.with_media_towers(config, models, splits)
    assert models.policy and scorer
    if config.model.mtp.is_mentioned:
        from picoverl.extensions.mtp import checks

        checks.check(config, models.policy, rollout.engine_name(config, on_gpu))
    steps = 0
    if prompts := splits.get("train"):
        steps = config.trainer.total_training_steps or prompts.epochs.total_batches()
        problems.add(*settings.step_problems(config, steps))
        problems.raise_if_any()
    scorer.total_steps = steps
    return Setup(
        config=config,
        plan=plan,
        policy=models.policy,
        critic=models.critic,
        teachers=models.teachers,
        interaction=interaction,
        agent=agent,
        prompts=prompts,
        val_prompts=splits.get("val"),
        scorer=scorer,
        steps=steps,
        ranks=ranks,
        on_gpu=on_gpu,
    )


def train(setup: Setup, sweep_folder: str | None = None) -> Path | None:
    """Load the models, resume if there is a checkpoint, and run. Return the run folder."""
    distributed.start(setup.config.trainer.nccl_timeout)
    if finished_run := distributed.on_first_rank(lambda: resume.finished_run(setup)):
        return finished_run
    if setup.config.generating_ranks:
        from picoverl.extensions.asynchronous import generators

        if generators.serve(setup):  # the last ranks stay in there, and only generate
            return None

    with ExitStack() as cleanup:
        folder = cleanup.enter_context(closing(RunFolder(setup, sweep_folder)))
        setup = replace(setup, config=folder.config)  # it names the folder, if that is a new one
        checkpoint = distributed.on_first_rank(lambda: resume.Start(setup).checkpoint())
        setup = resume.with_steps_after(checkpoint, setup)
        if setup.interaction:
            cleanup.callback(setup.interaction.close)
        if setup.agent:
            cleanup.callback(setup.agent.close)
        with with_memory_advice("load"):
            setup.scorer.start(setup.policy.tokenizer, setup.policy.stop_ids)
            cleanup.callback(setup.scorer.close)
            trainer = trainer_class(setup.config)(setup, folder)
        cleanup.callback(trainer.close)

        if checkpoint:
            trainer.resume(checkpoint)
        folder.begin(checkpoint)
        history.begin(folder, setup, checkpoint)
        with trainer.log.opened(trainer.progress.step), interrupt.handling_signals():
            trainer.run()
    return folder.path


def actor_class(config: Config) -> type[Actor]:
    """Return `Actor`, or the extension's subclass that has a head for multi-token prediction."""
    if config.model.mtp.enable:
        from picoverl.extensions.mtp.actor import MtpActor

        return MtpActor
    return Actor


def trainer_class(config: Config) -> type[Trainer]:
    """Return `Trainer`, or the extension's subclass that gets its samples in another way."""
    if config.is_sft:
        from picoverl.extensions.sft.trainer import SftTrainer

        return SftTrainer
    if config.skip.rollout.enable and not config.trainer.val_only:
        from picoverl.extensions.reuse import ReusingTrainer

        return ReusingTrainer
    if config.generating_ranks:
        from picoverl.extensions.asynchronous.separate import SeparateAsyncTrainer

        return SeparateAsyncTrainer
    if config.is_async:
        from picoverl.extensions.asynchronous.colocated import AsyncTrainer

        return AsyncTrainer
    return Trainer


if __name__ == "__main__":
    with distributed.exiting_together(), exit_on_config_error():
        main(command)
