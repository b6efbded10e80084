"""The actor, the critic, the reference and the teachers, under FSDP.

A worker takes the whole batch, runs its rank's micro-batches, and gathers the outputs before it
returns. So its callers, and the losses in algos.py, never see a rank. Shapes are named in data.py.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import algos
from algos import Tensors
from config import Config, CriticConfig, FsdpConfig, UpdateConfig
from data import Batch
from picoverl import distributed, interrupt, lora, perf, sequence_parallel, sharding
from picoverl.errors import ConfigError, notice
from picoverl.forward import PolicyModel, ValueModel
from picoverl.models import ModelSource, prefixed
from picoverl.offload import Offload
from picoverl.packing import Budget, Pack, Sample, default_tokens, plan_micro_batches
from picoverl.weight_files import Weights

Objective = Callable[[Batch, Tensors], tuple[Tensor, Tensors]]  # a loss and its metrics
MicroLoss = Callable[[list[int], Tensors], Tensor]  # of some rows, and their outputs

# These outputs have K entries for each token, one for each of a teacher's likeliest tokens.
ABOUT_THE_TOP = {
    "top_ids": torch.int64,
    "top_log_probs": torch.float32,
    "log_probs_at_top": torch.float32,
}


class Worker:
    """A sharded model that turns a batch into [B, T] outputs.

    A team of ranks runs each micro-batch. Without sequence parallelism, a team is one rank.
    """

    role = "actor"  # the section with its settings

    def __init__(self, model: Any, offload: Offload, config: Config, team_size: int) -> None:
        self.model, self.offload, self.config = model, offload, config
        self.device = distributed.device()
        self.team_size = team_size
        if team_size > 1 and not model.is_packed:
            raise ConfigError(
                f"{self.role}.ulysses_sequence_parallel_size needs the packed pass, which this "
                "model cannot take. Set it to 1."
            )

    def budget(self, batch: Batch, max_tokens: int | None) -> Budget:
        longest = max(len(prompt.ids) for prompt in batch.prompts)
        per_rank = max_tokens or default_tokens(self.role, self.device.type == "cuda", longest)
        return Budget(per_rank * self.team_size)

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
        micro_batches = self._own_micro_batches(batch, budget, rows)
        results = []
        with self.offload.on_device(), nullcontext() if loss else torch.no_grad():
            for index, own_rows in enumerate(micro_batches, start=1):
                interrupt.check()
                if index in (1, len(micro_batches)):  # replicas meet only after the last
                    self.model.set_requires_all_reduce(index == len(micro_batches))
                results.append(self._run_micro_batch(batch, own_rows, names, loss))
            sharding.reshard(self.model)

        outputs = {name: self._zeros(name, *batch.mask.shape) for name in names}
        if distributed.rank() % self.team_size == 0:  # one rank reports for its team
            for own_rows, result in zip(micro_batches, results, strict=True):
                for name, value in result.items():
                    outputs[name][own_rows] = value.cpu()
        is_token = batch.is_token()
        return {name: distributed.gather_tokens(each, is_token) for name, each in outputs.items()}

    def _zeros(self, name: str, *shape: int, device: torch.device | None = None) -> Tensor:
        if name in ABOUT_THE_TOP:
            shape = (*shape, self.config.distillation.top_k)
        return torch.zeros(shape, dtype=ABOUT_THE_TOP.get(name), device=device)

    def _own_micro_batches(
        self, batch: Batch, budget: Budget, rows: Tensor | None
    ) -> list[list[int]]:
        groups, lengths = batch.group.tolist(), batch.lengths.tolist()
        samples = [
            Sample(row, groups[row], len(batch.prompts[row].ids), lengths[row])
            for row in (range(len(batch)) if rows is None else rows.nonzero()[:, 0].tolist())
        ]
        budget = budget if self.model.is_packed else Budget(1, counts_tokens=False)
        teams, own_team = distributed.size() // self.team_size, distributed.rank() // self.team_size
        return plan_micro_batches(samples, budget, teams)[own_team::teams]

    def _pack(self, batch: Batch, rows: list[int], with_candidates: bool) -> Pack:
        if rows:
            groups, prompts = batch.group[rows].tolist(), [batch.prompts[row].ids for row in rows]
            responses = [batch.response(row) for row in rows]
            ids = batch.teacher_top_ids[rows][batch.is_token(rows)] if with_candidates else None
        else:  # a rank without samples must still join FSDP's collectives
            token = torch.zeros(1, dtype=torch.int64)
            groups, prompts, responses = [0], [token], [token]
            ids = self._zeros("top_ids", 1) if with_candidates else None
        part = distributed.rank() % self.team_size
        return Pack(groups, prompts, responses, self.device, part, self.team_size, ids)

    def _run_micro_batch(
        self, batch: Batch, rows: list[int], names: tuple[str, ...], loss: MicroLoss | None
    ) -> Tensors:
        pack = self._pack(batch, rows, with_candidates="log_probs_at_top" in names)
        own = self.model(pack, names)
        self.model.flops.add(pack)
        # An entry for each response token, and then the same as [rows, T].
        flat = {name: sequence_parallel.with_the_other_slices(own[name], pack) for name in names}
        if not rows:
            if loss:
                (0 * flat[names[0]].sum()).backward()
            return {}
        is_token = batch.is_token(rows)
        places = tuple(is_token.nonzero().T.to(self.device, non_blocking=True))
        outputs = {
            name: self._zeros(name, *is_token.shape, device=self.device).index_put(places, x)
            for name, x in flat.items()
        }
        if loss:
            # FSDP averages gradients over the ranks, and the loss is a sum over them.
            (loss(rows, outputs) * distributed.size()).backward()
        return {name: output.detach() for name, output in outputs.items()}


class Learner(Worker, ABC):
    """A worker with an optimizer. Weights and Adam's moments are float32."""

    def __init__(
        self, model: Any, weights: Weights, config: Config, cfg: UpdateConfig, steps: int
    ) -> None:
        fsdp = cfg.fsdp if isinstance(cfg, CriticConfig) else config.actor.fsdp_config
        offload = sharding.shard(model, weights, config, fsdp)
        super().__init__(model, offload, config, cfg.ulysses_sequence_parallel_size)
        self.cfg = cfg
        self.total_steps = steps
        self.matrix_rate = perf.matrix_rate(distributed.dtype_of(config.model.dtype))
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        optim = cfg.optim
        self.optimizer = torch.optim.AdamW(
            self.parameters, optim.lr, optim.betas, optim.eps, optim.weight_decay, fused=True
        )
        moments = sharding.adam_moments(self.parameters, self.optimizer)
        self.adam_offload = Offload(
            moments if fsdp.optimizer_offload and not fsdp.offload_policy else ()
        )
        self.skipped_in_a_row = torch.zeros(1, dtype=torch.int64)

    def state(self) -> Tensors:
        """The live tensors that a checkpoint saves and restores."""
        sharding.reshard(self.model)  # a signal may have cut a pass short
        state = sharding.training_state(self.model, self.optimizer)
        state = self.offload.wherever_they_are(self.adam_offload.wherever_they_are(state))
        state["skipped_in_a_row"] = self.skipped_in_a_row
        return {f"{self.role}/{name}": tensor for name, tensor in state.items()}

    def update_budget(self, batch: Batch) -> Budget:
        cfg = self.cfg
        if cfg.use_dynamic_bsz:
            return self.budget(batch, cfg.ppo_max_token_len_per_gpu)
        per_team = (cfg.ppo_micro_batch_size or 0) * self.team_size // distributed.size()
        return Budget(cfg.ppo_micro_batch_size_per_gpu or per_team, counts_tokens=False)

    def mini_batches(self, batch: Batch) -> Iterator[Batch]:
        """Cut by prompt order, before any rank is involved."""
        cfg = self.cfg
        scale_factor = cfg.loss_scale_factor or self.config.data.max_response_length
        size = cfg.ppo_mini_batch_size * self.config.rollout.n
        for _ in range(cfg.ppo_epochs):
            for rows in torch.arange(len(batch)).split(size):
                mini = batch.select(rows.tolist())
                weights = algos.loss_weights(
                    mini.mask, cfg.loss_agg_mode, scale_factor, torch.float32
                )
                yield replace(mini, loss_weights=weights)

    def backward(
        self, mini: Batch, names: tuple[str, ...], objective: Objective, rows: Tensor
    ) -> tuple[Tensors, Tensors]:
        """Add the gradient of a loss that is a sum over samples. Returns outputs and metrics.

        Only `rows` can have a gradient. The others take a forward pass alone, for the metrics.
        """

        def loss(own_rows: list[int], outputs: Tensors) -> Tensor:
            return objective(mini.select(own_rows).to(self.device), outputs)[0]

        budget = self.update_budget(mini)
        sharding.reserve_gradients(self.parameters)
        outputs = self.run(mini, names, budget, loss, rows)
        if not rows.all():
            rest = self.run(mini, names, budget, rows=~rows)
            outputs = {name: outputs[name] + rest[name] for name in names}
        return outputs, objective(mini, outputs)[1]

    def backward_whole_batch(
        self, mini: Batch, names: tuple[str, ...], objective: Objective
    ) -> tuple[Tensors, Tensors]:
        """The same for any loss at all, by the chain rule in two passes.

        The first gives all outputs, and so the loss's slope at each of them. The second sends
        those slopes back through the model, a micro-batch at a time.
        """
        budget = self.update_budget(mini)
        outputs = self.run(mini, names, budget)
        leaves = {name: output.clone().requires_grad_() for name, output in outputs.items()}
        whole_loss, metrics = objective(mini, leaves)
        whole_loss.backward()
        slopes = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}

        def loss(own_rows: list[int], own: Tensors) -> Tensor:
            terms = [own[name] * slopes[name][own_rows].to(self.device) for name in slopes]
            return torch.stack([term.sum() for term in terms]).sum()

        has_slope = torch.cat([slope.flatten(1) != 0 for slope in slopes.values()], 1).any(1)
        sharding.reserve_gradients(self.parameters)
        self.run(mini, names, budget, loss, has_slope)
        return outputs, {name: value.detach() for name, value in metrics.items()}

    def optimizer_step(self, steps_done: int) -> dict[str, float]:
        """Clip and apply the gradient, unless it is not finite."""
        interrupt.hold()
        rate = algos.learning_rate(self.cfg.optim, steps_done, self.total_steps)
        self.optimizer.param_groups[0]["lr"] = rate
        norm = sharding.clip_gradients(self.parameters, self.cfg.optim.clip_grad)
        is_finite = math.isfinite(norm)  # one number for all ranks, so all decide alike
        if is_finite:
            self.optimizer.step()
            self.skipped_in_a_row.zero_()
        else:
            notice(f"warning: the {self.role}'s gradient is not finite. Skipping this update.")
            self.skipped_in_a_row += 1
        self.optimizer.zero_grad()
        if self.skipped_in_a_row >= self.config.trainer.max_skipped_updates:
            raise FloatingPointError(
                f"The {self.role}'s gradient was not finite {int(self.skipped_in_a_row)} times in "
                f"a row. Lower {self.role}.optim.lr, or check a new loss with `python algos.py`."
            )
        metrics = {"lr": rate, "grad_norm": norm, "skipped_updates": float(not is_finite)}
        return {f"{self.role}/{name}": value for name, value in metrics.items()}

    @abstractmethod
    def _updates(self, batch: Batch, step: int) -> Iterator[dict[str, Any]]:
        """Take an optimizer step for each mini-batch, and yield its metrics."""

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Returns each metric's mean over the updates, but the count of the skipped ones."""
        series, start, flops = defaultdict(list), perf.now(), self.model.flops.total
        with self.offload.on_device(), self.adam_offload.on_device():
            for metrics in self._updates(batch, step):
                for name, value in metrics.items():
                    series[name].append(float(value))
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

    def with_old_policy(self, batch: Batch) -> tuple[Batch, Tensors]:
        """Score the responses before any update has moved the policy."""
        needs = algos.chosen_estimator(self.config).needs
        extra = ("sum_pi_squared",) if "sum_pi_squared" in needs else ()
        budget = self.budget(batch, self.config.rollout.log_prob_max_token_len_per_gpu)
        outputs = self.run(batch, ("log_probs", "entropy", *extra), budget)
        metrics = self.compare_with_engine(batch, outputs)
        fields: dict[str, Any] = {"old_log_probs": outputs.pop("log_probs"), **outputs}
        return replace(batch, **fields), metrics

    def _updates(self, batch: Batch, step: int) -> Iterator[dict[str, Any]]:
        method = algos.chosen_loss(self.config)
        for_teacher = ("log_probs_at_top",) if self.config.distillation.top_k else ()
        names = ("log_probs", "entropy", *for_teacher)
        generator = distributed.generator(self.config.trainer.seed, "loss", step)
        steps_done = step - max(1, self.config.trainer.critic_warmup)

        def objective(some: Batch, outputs: Tensors) -> tuple[Tensor, Tensors]:
            return algos.actor_loss(some, outputs, self.config, generator)

        for index, mini in enumerate(self.mini_batches(batch)):
            if method.whole_batch:
                outputs, metrics = self.backward_whole_batch(mini, names, objective)
            else:
                rows = (mini.advantages != 0 if method.skippable else mini.mask).any(-1)
                outputs, metrics = self.backward(mini, names, objective, rows)
            is_first_look = batch.old_log_probs is None and index == 0
            gap = self.compare_with_engine(mini, outputs) if is_first_look else {}
            yield {**metrics, **gap, **self.optimizer_step(steps_done)}

    def compare_with_engine(self, batch: Batch, outputs: Tensors) -> Tensors:
        """Metrics of the policy that drew the samples. A wide gap means a broken engine."""
        metrics = algos.engine_gap(outputs["log_probs"], batch.rollout_log_probs, batch.mask)
        gap = metrics["rollout_corr/logprob_diff_mean"]
        if gap > self.config.rollout.max_logprob_gap:
            raise RuntimeError(
                f"Engine and trainer log-probabilities differ by {gap:.3g} on average, so the "
                "samples are not the policy's. Try model.dtype=float32 or the other rollout.name; "
                "rollout.max_logprob_gap sets this limit."
            )
        return metrics | {"actor/entropy": algos.mean(outputs["entropy"], batch.mask)}


class Critic(Learner):
    role = "critic"

    def __init__(self, config: Config, source: ModelSource, steps: int) -> None:
        generator = distributed.generator(config.trainer.seed, "value head")
        backbone, head, weights = source.critic(generator)
        model = ValueModel(backbone, head)
        sharding.wrap_blocks(model, config.critic.model, config.model.compile)
        super().__init__(model, weights, config, config.critic, steps)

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
            offload = load_frozen(model, source, config, config.ref.fsdp_config)
        super().__init__(model, offload, config, config.ref.ulysses_sequence_parallel_size)

    def log_probs(self, batch: Batch) -> Tensor:
        budget = self.budget(batch, self.config.ref.log_prob_max_token_len_per_gpu)
        with lora.as_at_the_start(self.model) if self.is_in_actor else nullcontext():
            return self.run(batch, ("log_probs",), budget)["log_probs"]


class Teachers:
    """Frozen models that grade the policy's tokens. As in verl, their temperature is 1."""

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
            team_size = config.actor.ulysses_sequence_parallel_size
            self.workers[key] = Worker(model, offload, config, team_size)

    def grade(self, batch: Batch) -> Batch:
        names = ("log_probs", "top_ids", "top_log_probs") if self.cfg.top_k else ("log_probs",)
        parts, is_alone = [], len(self.workers) == 1
        for key, worker in self.workers.items():
            rows = torch.tensor([is_alone or each.teacher_key == key for each in batch.prompts])
            budget = worker.budget(batch, self.cfg.log_prob_max_token_len_per_gpu)
            parts.append(worker.run(batch, names, budget, rows=rows))
        fields: dict[str, Any] = {f"teacher_{n}": sum(part[n] for part in parts) for n in names}
        return replace(batch, **fields)


def load_frozen(
    model: PolicyModel, source: ModelSource, config: Config, fsdp: FsdpConfig
) -> Offload:
    sharding.store_frozen_as(model.requires_grad_(False), distributed.dtype_of(config.model.dtype))
    weights = prefixed("model.", source.policy_weights(config.trainer.seed))
    return sharding.shard(model, weights, config, fsdp)
