"""The actor, the critic, the reference and the teachers, under FSDP.

A worker takes the whole batch, runs its rank's micro-batches, and gathers the outputs before it
returns. So its callers, and the losses in algos.py, never see a rank. Shapes are named in data.py.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import algos
from algos import Tensors
from config import ActorConfig, Config, CriticConfig, FsdpConfig, OptimConfig, UpdateConfig
from data import Batch
from picoverl import _compat, distributed, interrupt
from picoverl.errors import ConfigError, notice
from picoverl.forward import micro_batches, objectives, pieces, routing
from picoverl.forward.model import PolicyModel, ValueModel
from picoverl.forward.packing import Budget
from picoverl.metrics import perf
from picoverl.metrics.timing import timed
from picoverl.models import lora, optimizers, sharding
from picoverl.models.offload import Offload
from picoverl.models.optimizer import OptimizerState, parameters_of, training_state
from picoverl.models.source import ModelSource, prefixed
from picoverl.models.weight_files import Weights
from picoverl.settings import layouts

Objective = Callable[[Batch, Tensors], tuple[Tensor, Tensors]]  # a loss and its metrics
MicroLoss = Callable[[list[int], Tensors], Tensor]  # of some rows, and their outputs


class Worker:
    """A sharded model that turns a batch into [B, T] outputs.

    One rank runs each micro-batch, or with sequence or tensor parallelism a group of ranks.
    """

    role = "actor"  # the section with its settings

    def __init__(self, model: Any, offload: Offload, config: Config, sp_size: int) -> None:
        self.model, self.offload, self.config = model, offload, config
        self.device = distributed.device()
        self.mesh = distributed.Mesh(sp=sp_size, tp=model.tensor_parallel_size)
        if sp_size > 1 and not model.is_packed:
            raise ConfigError(
                f"{self.role}.ulysses_sequence_parallel_size needs the packed pass, which this "
                "model cannot take. Set it to 1."
            )

    def budget(self, batch: Batch, max_tokens: int | None) -> Budget:
        per_rank = max_tokens or micro_batches.default_budget(self.role, batch)
        return Budget(per_rank * self.mesh.size("sp"))

    def run(
        self,
        batch: Batch,
        names: tuple[str, ...],
        budget: Budget,
        loss: MicroLoss | None = None,
        rows: Tensor | None = None,
    ) -> Tensors:
        """The named outputs for `rows`, by default all, and zeros for the other rows.

        With a `loss`, its gradient is added to the parameters' gradients.
        """
        budget = budget if self.model.is_packed else Budget(1, counts_tokens=False)
        local = micro_batches.local_rows(batch, rows, budget, self.mesh)
        outputs = micro_batches.Outputs(batch, names, self.config.distillation.top_k, self.mesh)
        with self.offload.on_device(), nullcontext() if loss else torch.no_grad():
            for index, some in enumerate(local, start=1):
                interrupt.check()
                if index in (1, len(local)):  # replicas meet only after the last
                    self.model.set_requires_all_reduce(index == len(local))
                outputs.add(some, self._run_micro_batch(batch, some, names, loss))
            sharding.reshard(self.model)
        return outputs.gathered()

    def _run_micro_batch(
        self, batch: Batch, rows: list[int], names: tuple[str, ...], loss: MicroLoss | None
    ) -> Tensors:
        pack = micro_batches.pack(batch, rows, "log_probs_at_top" in names, self.mesh)
        outputs = micro_batches.unpack(self.model(pack, names), pack, batch.is_token(rows))
        self.model.flops.add(pack, self.mesh.size("tp"))
        if loss:
            # FSDP averages gradients over the ranks, and the loss is a sum over them. A rank
            # without samples adds nothing, but must take part.
            total = loss(rows, outputs) if rows else outputs[names[0]].sum()
            (total * distributed.size()).backward()
        return {name: output.detach() for name, output in outputs.items()}


def make_optimizer(model: nn.Module, cfg: OptimConfig) -> torch.optim.Optimizer:
    """Any optimizer will do. Each parameter group's `lr` is its peak rate."""
    if not optimizers.is_plain_adamw(cfg):
        return optimizers.make(model, cfg)
    parameters = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW(parameters, cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)


class Learner(Worker, ABC):
    """A worker with an optimizer. Weights and the optimizer's state are float32."""

    def __init__(
        self, model: Any, weights: Weights, config: Config, cfg: UpdateConfig, steps: int
    ) -> None:
        fsdp = cfg.fsdp if isinstance(cfg, CriticConfig) else config.actor.fsdp_config
        offload = sharding.shard(model, weights, config, fsdp, self.role)
        super().__init__(model, offload, config, cfg.ulysses_sequence_parallel_size)
        self.cfg = cfg
        self.total_steps = steps
        self.matrix_rate = perf.matrix_rate(distributed.dtype_of(config.model.dtype))
        self.optimizer = make_optimizer(model, cfg.optim)
        self.parameters = parameters_of(self.optimizer)
        is_offloaded = fsdp.optimizer_offload and not fsdp.offload_policy
        with offload.on_device():
            self.optimizer_state = OptimizerState(self.optimizer, is_offloaded)
        self.version = 0  # counts the calls of `update`
        self.skipped_in_a_row = torch.zeros(1, dtype=torch.int64)

    def state(self) -> Tensors:
        """The live tensors that a checkpoint saves and restores."""
        state = training_state(self.model, self.optimizer)
        state = self.offload.wherever_they_are(self.optimizer_state.wherever_they_are(state))
        state["skipped_in_a_row"] = self.skipped_in_a_row
        return {f"{self.role}/{name}": tensor for name, tensor in state.items()}

    def state_dict(self) -> dict[str, Any]:
        """The rest of what a checkpoint holds."""
        counts = {"version": self.version, "skipped": int(self.skipped_in_a_row)}
        return {**counts, "optimizer": self.optimizer_state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version, self.skipped_in_a_row[0] = state["version"], state["skipped"]
        self.optimizer_state.load_state_dict(state["optimizer"])

    def update_budget(self, batch: Batch) -> Budget:
        cfg = self.cfg
        if cfg.use_dynamic_bsz:
            return self.budget(batch, cfg.ppo_max_token_len_per_gpu)
        share = (cfg.ppo_micro_batch_size or 0) // self.mesh.size("dp")
        return Budget(cfg.ppo_micro_batch_size_per_gpu or share, counts_tokens=False)

    def mini_batches(self, batch: Batch) -> Iterator[Batch]:
        """Cut by prompt order, before any rank is involved."""
        cfg = self.cfg
        scale_factor = cfg.loss_scale_factor or self.config.data.max_response_length
        size = cfg.ppo_mini_batch_size * self.config.rollout.n
        masks_truncated = isinstance(cfg, ActorConfig) and cfg.mask_truncated_completions
        for epoch in range(cfg.ppo_epochs):
            order = torch.arange(len(batch))
            if cfg.shuffle:  # whole groups
                lots = distributed.generator(self.config.trainer.seed, "deal", self.version, epoch)
                order = torch.randperm(len(batch), generator=lots)[batch.group].argsort(stable=True)
            for rows in order.split(size):
                mini = batch.select(rows.tolist()) if size < len(batch) else batch
                mask = mini.mask & ~mini.truncated[:, None] if masks_truncated else mini.mask
                weights = algos.loss_weights(mask, cfg.loss_agg_mode, scale_factor, torch.float32)
                yield replace(mini, loss_weights=weights)

    def backward(
        self, mini: Batch, names: tuple[str, ...], objective: Objective, rows: Tensor
    ) -> tuple[Tensors, Tensors]:
        """Add the gradient of the mini-batch's loss. Returns the outputs and the loss's metrics.

        `rows` are expected to have a gradient. Each micro-batch of them takes its own part of the
        loss, in one pass. The others take a forward pass alone, and a second pass if they turn out
        to have a gradient. So do all rows of a loss that is no sum over samples.
        """
        top_k, budget = self.config.distillation.top_k, self.update_budget(mini)
        rows = rows & objectives.is_sum_over_samples(objective, mini, rows, names, top_k)

        def own_part(some: list[int], outputs: Tensors) -> Tensor:
            return objective(mini.select(some).to(self.device), outputs)[0]

        sharding.reserve_gradients(self.parameters)
        outputs = self.run(mini, names, budget, own_part, rows)
        if not rows.all():
            for name, rest in self.run(mini, names, budget, rows=~rows).items():
                outputs[name] += rest
        metrics, missing, part = objectives.review(objective, mini, outputs, rows)
        if missing.any():
            self.run(mini, names, budget, part or own_part, missing)
        return outputs, metrics

    def optimizer_step(self, steps_done: int) -> dict[str, float]:
        """Clip and apply the gradient, unless it is not finite."""
        groups = self.optimizer.param_groups
        for group, peak in zip(groups, self.optimizer_state.peak_rates, strict=True):
            schedule = replace(self.cfg.optim, lr=peak)
            group["lr"] = algos.learning_rate(schedule, steps_done, self.total_steps)
        norm = sharding.clip_gradients(self.parameters, self.cfg.optim.clip_grad)
        is_finite = math.isfinite(norm)  # one number for all ranks, so all decide alike
        if is_finite:
            interrupt.hold()
            self.optimizer_state.drop_if_blank()
            self.optimizer.step()
            self.skipped_in_a_row.zero_()
        else:
            notice(f"warning: the {self.role}'s gradient is not finite. Skipping this update.")
            self.skipped_in_a_row += 1
        self.model.zero_grad()
        if self.skipped_in_a_row >= self.config.trainer.max_skipped_updates:
            raise FloatingPointError(
                f"The {self.role}'s gradient was not finite {int(self.skipped_in_a_row)} times in "
                f"a row. Lower {self.role}.optim.lr, or check a new loss with `python algos.py`."
            )
        metrics = {
            "lr": groups[0]["lr"],
            "grad_norm": norm,
            "skipped_updates": float(not is_finite),
        }
        return {f"{self.role}/{name}": value for name, value in metrics.items()}

    @abstractmethod
    def _updates(self, batch: Batch, step: int) -> Iterator[dict[str, Any]]:
        """Take an optimizer step for each mini-batch, and yield its metrics."""

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Returns each metric's mean over the updates, but the count of the skipped ones."""
        series, start, flops = defaultdict(list), perf.now(), self.model.flops.total
        with timed(f"update_{self.role}"), self.offload.on_device():
            for metrics in self._updates(batch, step):
                for name, value in metrics.items():
                    series[name].append(float(value))
        self.version += 1
        rate = (self.model.flops.total - flops) / (perf.now() - start)
        series[f"perf/mfu/{self.role}"] = [rate / self.matrix_rate]
        skipped = f"{self.role}/skipped_updates"
        return {name: (sum if name == skipped else fmean)(each) for name, each in series.items()}


class Actor(Learner):
    def __init__(self, config: Config, source: ModelSource, steps: int) -> None:
        cfg, dtype = config.model, distributed.dtype_of(config.model.dtype)
        model = PolicyModel(source.empty_policy(), config.rollout.temperature)
        if source.config.dtype == dtype:  # so no digit of the weights under a LoRA adapter is lost
            sharding.store_frozen_as(model, dtype)
        sharding.wrap_blocks(model, cfg, cfg.compile)
        weights = prefixed("model.", source.policy_weights(config.trainer.seed))
        super().__init__(model, weights, config, config.actor, steps)
        self.routes = routing.Replay(model, layouts.replay_mode(config))

    def weights(self, dtype: torch.dtype) -> Weights:
        """The language model's tensors, gathered one at a time, with any adapter merged in."""
        adapter = self.adapter()
        base = sharding.full_tensors(self._shards()[0], None if adapter else dtype)
        return lora.merged(self.model.model, base, adapter, dtype)

    def adapter(self) -> Tensors:
        return dict(sharding.full_tensors(self._shards()[1]))

    def _shards(self) -> tuple[Tensors, Tensors]:
        state = self.model.model.state_dict(keep_vars=True)
        return lora.split(self.offload.wherever_they_are(state))

    def log_probs(self, batch: Batch) -> Tensor:
        budget = self.budget(batch, self.config.rollout.log_prob_max_token_len_per_gpu)
        return self.run(batch, ("log_probs",), budget)["log_probs"]

    def is_fresh(self, batch: Batch) -> Tensor:
        """[B]: whether the present weights drew the sample."""
        if batch.policy_version is None:
            return torch.ones_like(batch.truncated)
        return batch.policy_version == self.version

    @timed("old_log_prob")
    def with_old_policy(self, batch: Batch) -> tuple[Batch, Tensors]:
        """Score the responses before any update has moved the policy."""
        needs = algos.chosen_estimator(self.config).needs
        extra = ("sum_pi_squared",) if "sum_pi_squared" in needs else ()
        budget = self.budget(batch, self.config.rollout.log_prob_max_token_len_per_gpu)
        with self.routes.old_policy():
            outputs = self.run(batch, ("log_probs", "entropy", *extra), budget)
        metrics = self.compare_with_engine(batch, outputs)
        fields: dict[str, Any] = {"old_log_probs": outputs.pop("log_probs"), **outputs}
        return replace(batch, **fields), metrics

    def needs_old_policy(self, batch: Batch) -> bool:
        """With one update on fresh samples, the old policy is the one that is being updated."""
        if batch.old_log_probs is not None or self.config.algorithm.rollout_correction.bypass_mode:
            return False
        updates = sum(1 for _ in itertools.islice(self.mini_batches(batch), 2))
        return updates > 1 or not self.is_fresh(batch).all()

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        with self.routes.update():
            return super().update(batch, step)

    def _updates(self, batch: Batch, step: int) -> Iterator[dict[str, Any]]:
        if self.needs_old_policy(batch):  # the batch or the weights changed after `step` asked
            if self.is_fresh(batch).all():
                batch, metrics = self.with_old_policy(batch)
                yield metrics
            else:
                batch = replace(batch, old_log_probs=batch.rollout_log_probs)
        method, needs = algos.chosen_loss(self.config), algos.loss_needs(self.config)
        needs |= {"log_probs", "entropy"}
        needs |= {"log_probs_at_top"} if self.config.distillation.top_k else set()
        names = tuple(name for name in algos.MODEL_OUTPUTS if name in needs)
        generator = distributed.generator(self.config.trainer.seed, "loss", step)
        steps_done = step - max(1, self.config.trainer.critic_warmup)

        def objective(some: Batch, outputs: Tensors) -> tuple[Tensor, Tensors]:
            return algos.actor_loss(some, outputs, self.config, generator)

        for index, mini in enumerate(self.mini_batches(batch)):
            rows = (mini.advantages != 0 if method.skippable else mini.mask).any(-1)
            rows &= mini.loss_weights.any(-1) & (not method.whole_batch)
            outputs, metrics = self.backward(mini, names, objective, rows)
            is_first_look = batch.old_log_probs is None and index == 0
            gap = self.compare_with_engine(mini, outputs) if is_first_look else {}
            yield {**metrics, **gap, **self.optimizer_step(steps_done)}

    def compare_with_engine(self, batch: Batch, outputs: Tensors) -> Tensors:
        """Metrics of the policy that drew the samples. A wide gap means a broken engine."""

        def measure(some: Batch, own: Tensors) -> Tensors:
            fresh = some.mask & self.is_fresh(some)[:, None]
            if some.policy_versions is not None:
                fresh = some.mask & (some.policy_versions == self.version)
            gaps = algos.mismatch_metrics(own["log_probs"], some.rollout_log_probs, fresh)
            return gaps | {"actor/entropy": algos.masked_mean(own["entropy"], some.mask)}

        metrics = pieces.metrics(measure, batch, outputs)
        gap = metrics["rollout_corr/logprob_diff_mean"]
        if gap > self.config.rollout.max_logprob_gap:
            raise RuntimeError(
                f"Engine and trainer log-probabilities differ by {gap:.3g} on average, so the "
                "samples are not the policy's. Try model.dtype=float32 or the other rollout.name; "
                "rollout.max_logprob_gap sets this limit."
            )
        return metrics


class Critic(Learner):
    role = "critic"

    def __init__(self, config: Config, source: ModelSource, steps: int) -> None:
        generator = distributed.generator(config.trainer.seed, "value head")
        backbone, head, weights = source.critic(generator)
        model = ValueModel(backbone, head)
        sharding.wrap_blocks(model, config.critic.model, config.model.compile)
        super().__init__(model, weights, config, config.critic, steps)

    @timed("values")
    def values(self, batch: Batch) -> Tensor:
        return self.run(batch, ("values",), self.update_budget(batch))["values"]

    def _updates(self, batch: Batch, step: int) -> Iterator[dict[str, Any]]:
        def objective(some: Batch, outputs: Tensors) -> tuple[Tensor, Tensors]:
            return algos.critic_loss(some, outputs, self.config.critic)

        for mini in self.mini_batches(batch):
            _, metrics = self.backward(mini, ("values",), objective, mini.mask.any(-1))
            yield {**metrics, **self.optimizer_step(step - 1)}


class Reference(Worker):
    """The policy as it was before training, also after a resume. With LoRA it needs no copy."""

    role = "ref"

    def __init__(self, config: Config, source: ModelSource, actor: Actor) -> None:
        self.is_in_actor = source.adapter is not None
        if self.is_in_actor:
            model, offload = actor.model, actor.offload
        else:
            model = PolicyModel(source.empty_policy(), config.rollout.temperature)
            offload = load_frozen(model, source, config, config.ref.fsdp_config, self.role)
        super().__init__(model, offload, config, config.ref.ulysses_sequence_parallel_size)

    @timed("ref")
    def log_probs(self, batch: Batch) -> Tensor:
        budget = self.budget(batch, self.config.ref.log_prob_max_token_len_per_gpu)
        with lora.as_at_the_start(self.model) if self.is_in_actor else nullcontext():
            return self.run(batch, ("log_probs",), budget)["log_probs"]


class Teachers:
    """Frozen models that score the policy's tokens. As in verl, their temperature is 1."""

    def __init__(
        self, config: Config, sources: dict[str, ModelSource], student: ModelSource
    ) -> None:
        self.cfg = cfg = config.distillation
        self.workers = {}
        for key, source in sources.items():
            model = PolicyModel(
                source.empty_policy(), 1.0, cfg.top_k, student.text_config.vocab_size
            )
            offload = load_frozen(model, source, config, cfg.fsdp_config)
            sp_size = config.actor.ulysses_sequence_parallel_size
            self.workers[key] = Worker(model, offload, config, sp_size)

    @timed("teacher")
    def with_log_probs(self, batch: Batch) -> Batch:
        names = ("log_probs", "top_ids", "top_log_probs") if self.cfg.top_k else ("log_probs",)
        parts, is_alone = [], len(self.workers) == 1
        for key, worker in self.workers.items():
            rows = torch.tensor([is_alone or each.teacher_key == key for each in batch.prompts])
            budget = worker.budget(batch, self.cfg.log_prob_max_token_len_per_gpu)
            parts.append(worker.run(batch, names, budget, rows=rows))
        fields: dict[str, Any] = {f"teacher_{n}": sum(part[n] for part in parts) for n in names}
        return replace(batch, **fields)


def load_frozen(
    model: PolicyModel, source: ModelSource, config: Config, fsdp: FsdpConfig, role: str = ""
) -> Offload:
    sharding.store_frozen_as(model.requires_grad_(False), distributed.dtype_of(config.model.dtype))
    weights = prefixed("model.", source.policy_weights(config.trainer.seed))
    return sharding.shard(model, weights, config, fsdp, role)


_compat.add_old_names("workers", globals())  # for code that was written against a release
