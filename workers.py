"""The actor, the critic, the reference and the teachers, under FSDP2.

A worker takes the whole batch, runs its rank's micro-batches, and gathers the outputs before it
returns. So its callers, and the losses in algos.py, never see a rank. Shapes are named in data.py.

In order: `shard` spreads a model over the ranks, `Worker.run` makes a forward and a backward pass,
and `Learner.update` turns a batch into optimizer steps.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate

import algos
from algos import Tensors
from config import ActorConfig, Config, CriticConfig, FsdpConfig, OptimConfig
from data import Batch
from picoverl import distributed, interrupt
from picoverl.errors import ConfigError, notice
from picoverl.forward import fusing, objectives, packing
from picoverl.forward.model import PolicyModel, ValueModel
from picoverl.forward.packing import Budget, Pack
from picoverl.metrics import timing
from picoverl.metrics.timing import timed
from picoverl.models.offload import Offload
from picoverl.models.optimizer import OptimizerState, parameters_of, training_state
from picoverl.models.recompute import separable_blocks, wrap_blocks
from picoverl.models.shards import local, local_part, replicas_of
from picoverl.models.source import ModelSource, prefixed
from picoverl.models.weight_files import Weights

if TYPE_CHECKING:
    from picoverl.extensions.precision import LossScale

Objective = Callable[[Batch, Tensors], tuple[Tensor, Tensors]]  # returns a loss and its metrics
MicroLoss = Callable[[list[int], Tensors], Tensor]  # takes a micro-batch's rows and their outputs

# A copy to the host waits for the device, so the outputs of this many micro-batches go together.
MICRO_BATCHES_PER_COPY = 16


# Sharding


@functools.cache
def device_mesh(shards: int, inner: int = 1) -> DeviceMesh:
    """Lay the ranks out for FSDP: groups of `shards` ranks, each with one copy of the model.

    With several groups this is HSDP. The `inner` axis is for tensor or expert parallelism.
    """
    device_type = distributed.device().type
    replicas = distributed.size() // (shards * inner)
    if replicas == 1 and inner == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    # The groups are made here, since those that torch makes would lack the run's time-out.
    sizes, groups = {}, []
    for name, size, stride in (
        ("replicate", replicas, shards * inner),
        ("shard", shards, inner),
        ("inner", inner, 1),
    ):
        if size > 1 or name == "shard":
            sizes[name] = size
            groups.append(distributed.new_group(size, stride))
    ranks = torch.arange(distributed.size()).view(*sizes.values())
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=tuple(sizes))


def shard(
    model: Any, weights: Weights, config: Config, fsdp: FsdpConfig, role: str = ""
) -> Offload:
    """Shard a model that is on the meta device, and fill each rank's shards from `weights`.

    Weights are read one at a time, so a rank holds only its shards; under DDP those are the whole
    model. `ModelSource` builds it in float32, so the shards are the master weights. FSDP casts each
    block to the compute type as it gathers it. `role` names the section of the config that may ask
    for tensor or expert parallelism. Run the model inside the `on_device()` of the result.
    """
    device = distributed.device()
    if fusing.is_on(config.model.fuse, device.type):
        fusing.fuse(model)
    compute_dtype = distributed.dtype_of(config.model.dtype)
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    }
    if fsdp.offload_policy:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")

    shards = config.shard_group_size(role, fsdp, distributed.size())
    blocks: list[Any] = separable_blocks(model)
    if config.layout(role).splits_blocks:
        from picoverl.extensions.model_parallel import sharding

        sharding.shard(model, config.layout(role), shards, fsdp, options)
    else:
        mesh = device_mesh(shards)
        for block in blocks:
            fully_shard(
                block, mesh=mesh, reshard_after_forward=fsdp.reshard_after_forward, **options
            )
        # The root takes the embeddings and the head, so that tied ones stay one parameter.
        fully_shard(model, mesh=mesh, **options)
    if fsdp.forward_prefetch:
        for block, next_block in itertools.pairwise(blocks):
            block.set_modules_to_forward_prefetch([next_block])

    fill(model, weights, torch.device("cpu") if fsdp.offload_policy else device)
    if fsdp.param_offload and not fsdp.offload_policy:
        return Offload(model.parameters())
    return Offload()  # it holds nothing, so the weights stay on the device


@torch.no_grad()
def fill(model: nn.Module, weights: Weights, device: torch.device) -> None:
    """Allocate this rank's shards, and copy its part of each full tensor into them."""
    # `to_empty` wipes the buffers too, and most of them, such as RoPE's, are in no file.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        module_name, _, buffer_name = name.rpartition(".")
        setattr(model.get_submodule(module_name), buffer_name, buffer.to(distributed.device()))

    state = model.state_dict(keep_vars=True)
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, full in weights:
        sharded = state[name]
        local(sharded).copy_(local_part(full, sharded))
        unfilled.pop(id(sharded), None)
    if unfilled:
        raise RuntimeError(f"There are no values for {sorted(unfilled.values())}.")


def store_frozen_as(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the frozen weights, which need no float32 master copy. Buffers keep their precision."""
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def reshard(model: nn.Module) -> None:
    """Free the weights that FSDP keeps gathered after a pass. An update would leave them stale."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def full_tensors(state: Tensors, dtype: torch.dtype | None = None) -> Weights:
    """Yield each tensor unsharded, one at a time. Every rank must iterate to the end.

    On a GPU the next all-gather is under way while the caller works on the current tensor.
    """
    previous = None
    for started in _start_all_gathers(state, dtype):
        if previous:
            yield _wait_for(*previous)
        previous = started
    if previous:
        yield _wait_for(*previous)


def _wait_for(name: str, full: Tensor) -> tuple[str, Tensor]:
    if isinstance(full, AsyncCollectiveTensor):
        full = full.wait()
    return name, full


def _start_all_gathers(state: Tensors, dtype: torch.dtype | None) -> Weights:
    """Yield each tensor as soon as its all-gather has been started."""
    last_name = {id(tensor): name for name, tensor in state.items()}
    tied: dict[int, Tensor] = {}  # a tensor with two names is gathered once
    for name, tensor in state.items():
        if id(tensor) in tied:
            full = tied.pop(id(tensor))
        elif isinstance(tensor, DTensor):
            sharded = cast(DTensor, tensor.detach().to(distributed.device(), dtype))
            replicated = [Replicate()] * sharded.device_mesh.ndim
            # The asynchronous form can crash over gloo.
            full = sharded.redistribute(placements=replicated, async_op=sharded.is_cuda).to_local()
        else:
            full = tensor  # a buffer
        if name != last_name[id(tensor)]:
            tied[id(tensor)] = full
        yield name, full


# The forward and backward passes


class Worker:
    """A sharded model that turns a batch into [B, T] outputs, such as "log_probs" or "values".

    One rank runs each micro-batch. With sequence or tensor parallelism, a group of ranks does.
    """

    role = "actor"  # the section of the config that holds its settings
    loss_scale: "LossScale | None" = None  # only for training in float16

    def __init__(self, model: Any, offload: Offload, config: Config, sp_size: int) -> None:
        self.model = model
        self.offload = offload
        self.config = config
        self.device = distributed.device()
        # Its axes are "sp" for sequence, "tp" for tensor and "dp" for data parallelism.
        self.mesh = distributed.Mesh(sp=sp_size, tp=model.tensor_parallel_size)
        if sp_size > 1 and not model.is_packed:
            raise ConfigError(
                f"{self.role}.ulysses_sequence_parallel_size needs the packed forward pass, which "
                "this model cannot take. Set it to 1."
            )

    def run(
        self,
        batch: Batch,
        names: tuple[str, ...],
        budget: Budget,
        loss: MicroLoss | None = None,
        rows: Tensor | None = None,
    ) -> Tensors:
        """Return the named outputs of the rows where `rows` is true, and zeros for the others.

        By default all rows run. With a `loss`, its gradient is added to the parameters' gradients.
        """
        if batch.sequences is not None:  # an agent's episode may be several token sequences
            from picoverl.extensions.agents import sequences

            return sequences.run(self, batch, names, budget, loss, rows)

        micro_batches = self.micro_batches(batch, rows, budget)
        top_k = self.config.distillation.top_k
        outputs = {name: packing.zero_output(name, batch, top_k) for name in names}
        # The ranks that share a micro-batch have the same outputs, so only the first keeps them.
        keeps_outputs = self.mesh.rank("sp") == 0 and self.mesh.rank("tp") == 0
        on_device: list[tuple[list[int], Tensors]] = []

        with self.offload.on_device(), torch.set_grad_enabled(loss is not None):
            for number, micro_rows in enumerate(micro_batches, start=1):
                interrupt.check()
                is_last = number == len(micro_batches)
                # Under HSDP and DDP, all-reduce the gradients only after the last micro-batch.
                self.model.set_requires_all_reduce(is_last)
                micro_outputs = self.run_micro_batch(batch, micro_rows, names, loss)
                if keeps_outputs:
                    on_device.append((micro_rows, micro_outputs))
                if is_last or len(on_device) == MICRO_BATCHES_PER_COPY:
                    copy_to_host(on_device, outputs)
                    on_device.clear()
            reshard(self.model)

        # Each rank has zeros in the others' rows, so an all-reduce of the real tokens gathers them.
        is_token = batch.is_token()
        return {name: distributed.gather_tokens(outputs[name], is_token) for name in names}

    def run_micro_batch(
        self, batch: Batch, rows: list[int], names: tuple[str, ...], loss: MicroLoss | None
    ) -> Tensors:
        """Pack the rows into one sequence, run the model on it, and backpropagate any loss."""
        pack = Pack.of_rows(batch, rows, self.mesh, with_top_ids="log_probs_at_top" in names)
        outputs = pack.unpack(self.model(pack, names), batch.is_token(rows))
        self.model.flops.add(pack, self.mesh.size("tp"))
        if loss:
            # A rank without samples must still join FSDP's collectives. Its outputs have no rows,
            # so their sum is 0, and so is its gradient.
            if rows:
                micro_loss = loss(rows, outputs)
            else:
                micro_loss = torch.stack([output.sum() for output in outputs.values()]).sum()
            # The mini-batch's loss is the sum over all micro-batches, but FSDP averages the
            # gradients over the ranks. This factor turns its mean into that sum.
            factor: float = distributed.size()
            if self.loss_scale:
                factor *= self.loss_scale.value
            (micro_loss * factor).backward()
        return {name: output.detach() for name, output in outputs.items()}

    def micro_batches(self, batch: Batch, rows: Tensor | None, budget: Budget) -> list[list[int]]:
        """Return the rows of each of this rank's micro-batches. All ranks get equally many."""
        if rows is None:
            rows = torch.ones(len(batch), dtype=torch.bool)
        if not self.model.is_packed:
            budget = Budget(1, counts_tokens=False)
        ranks = self.mesh.size("dp")
        # Every rank makes the same plan, which keeps a prompt's samples together.
        plan = packing.plan_micro_batches(packing.sizes_of(batch, rows), budget, ranks)
        return plan[self.mesh.rank("dp") :: ranks]

    def budget(self, batch: Batch, max_tokens: int | None) -> Budget:
        """Return the size of a micro-batch, given a setting for the tokens on each rank."""
        per_rank = max_tokens or packing.default_budget(self.role, batch)
        return Budget(per_rank * self.mesh.size("sp"))


def copy_to_host(micro_batches: list[tuple[list[int], Tensors]], outputs: Tensors) -> None:
    """Write each micro-batch's outputs into its rows of `outputs`."""
    if not micro_batches:
        return
    rows = [row for micro_rows, _ in micro_batches for row in micro_rows]
    for name, output in outputs.items():
        parts = [micro_outputs[name] for _, micro_outputs in micro_batches]
        output[rows] = torch.cat(parts).cpu()


# The update


def make_optimizer(model: nn.Module, cfg: OptimConfig) -> torch.optim.Optimizer:
    """Return any optimizer. The `lr` of each parameter group is its peak learning rate."""
    if not cfg.is_default_optimizer:
        from picoverl.extensions import optimizers

        return optimizers.make(model, cfg)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)


def local_gradient(parameter: nn.Parameter) -> Tensor:
    """Return this rank's shard of the gradient, which becomes zeros if there is none yet."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return local(parameter.grad)


@torch.no_grad()
def clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> float:
    """Clip by the norm of the full gradient, and return that norm. All ranks get the same one."""
    gradients = [local_gradient(parameter) for parameter in parameters]
    squares = []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        # Row by row, because a float32 sum over a whole embedding table loses digits.
        row_norms = torch.linalg.vector_norm(gradient, dim=-1).double()
        squares.append(row_norms.square().sum() / replicas_of(parameter))
    local_sum = torch.stack(squares).sum().cpu()
    norm = math.sqrt(distributed.total(local_sum))  # `total` all-reduces: it sums over the ranks
    if norm > max_norm:
        torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
    return norm


def as_floats(metrics: Tensors) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}


def scored_parts(mini_batches: Iterator[Batch]) -> Iterator[Batch]:
    """Drop the samples that could not be scored, and any mini-batch that has only those.

    A step on such a mini-batch would still move the weights, by momentum and weight decay.
    """
    for mini in mini_batches:
        if mini.scored is None or mini.scored.all():
            yield mini
        elif mini.scored.any():
            yield mini.select(mini.scored.nonzero()[:, 0].tolist())


class Learner(Worker, ABC):
    """A worker with an optimizer. Its weights and the optimizer's state are float32."""

    # The run's first step that updates it. The learning rate's schedule starts there, but keeps the
    # length of the whole run: a critic's warm-up shifts the actor's, and does not shorten it.
    first_step = 1

    def __init__(
        self,
        model: Any,
        weights: Weights,
        config: Config,
        cfg: ActorConfig | CriticConfig,
        steps: int,
    ) -> None:
        fsdp = cfg.fsdp if isinstance(cfg, CriticConfig) else cfg.fsdp_config
        offload = shard(model, weights, config, fsdp, self.role)
        super().__init__(model, offload, config, cfg.ulysses_sequence_parallel_size)
        self.cfg = cfg
        self.total_steps = steps
        self.peak_flops = timing.peak_flops(distributed.dtype_of(config.model.dtype))
        self.optimizer = make_optimizer(model, cfg.optim)
        self.parameters = parameters_of(self.optimizer)
        self.clipped_together = {"grad_norm": self.parameters}  # by the name of their norm's metric
        is_offloaded = fsdp.optimizer_offload and not fsdp.offload_policy
        with offload.on_device():
            self.optimizer_state = OptimizerState(self.optimizer, is_offloaded)
        self.version = 0  # counts the calls of `update`, to tell stale samples from fresh ones
        self.skipped_in_a_row = torch.zeros(1, dtype=torch.int64)  # a tensor, for `state`
        if config.model.dtype == "float16":
            from picoverl.extensions import precision

            self.loss_scale = precision.LossScale()

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Take an optimizer step on each mini-batch, and return the metrics' means."""
        series = defaultdict(list)
        start_time, start_flops = timing.now(), self.model.flops.total
        with timed(f"update_{self.role}"), self.offload.on_device():
            for index, mini in enumerate(scored_parts(self.mini_batches(batch))):
                if self.loss_scale:
                    loss_metrics = self.loss_scale.add_gradient(self, mini, is_first=index == 0)
                else:
                    loss_metrics = self.add_gradient(mini, is_first=index == 0)
                step_metrics = self.optimizer_step(steps_done=step - self.first_step)
                for name, value in (as_floats(loss_metrics) | step_metrics).items():
                    series[name].append(value)
        self.version += 1

        metrics = {name: fmean(values) for name, values in series.items()}
        metrics[f"{self.role}/skipped_updates"] = sum(series[f"{self.role}/skipped_updates"])
        flops_per_second = (self.model.flops.total - start_flops) / (timing.now() - start_time)
        metrics[f"perf/mfu/{self.role}"] = flops_per_second / self.peak_flops
        return metrics

    def mini_batches(self, batch: Batch) -> Iterator[Batch]:
        """Cut the batch between groups, and give each token its weight in its mini-batch's loss.

        This happens before any split over ranks or micro-batches, so the update depends on neither.
        """
        cfg = self.cfg
        rows_by_group: dict[int, list[int]] = {}
        for row, group in enumerate(batch.group.tolist()):
            rows_by_group.setdefault(group, []).append(row)
        groups = list(rows_by_group.values())
        size = len(groups) if self.config.is_sft else cfg.ppo_mini_batch_size  # SFT updates once
        scale_factor = cfg.loss_scale_factor or self.config.data.max_response_length
        for epoch in range(cfg.ppo_epochs):
            order = torch.arange(len(groups))
            if cfg.shuffle:
                seed = self.config.trainer.seed
                generator = distributed.generator(seed, "deal", self.version, epoch)
                # A plain randperm of the groups would change the order of a stored run.
                random_keys = torch.randperm(len(batch), generator=generator)
                order = random_keys[: len(groups)].argsort()
            for chosen in order.split(size):
                rows = [row for index in chosen.tolist() for row in groups[index]]
                mini = batch.select(rows) if size < len(groups) else batch
                mask = mini.mask
                if isinstance(cfg, ActorConfig) and cfg.mask_truncated_completions:
                    mask = mask & ~mini.truncated[:, None]
                weights = algos.loss_weights(
                    mask, cfg.loss_agg_mode, scale_factor, torch.float32, mini.group
                )
                yield replace(mini, loss_weights=weights)

    @abstractmethod
    def add_gradient(self, mini: Batch, is_first: bool) -> Tensors:
        """Call `backward` with this model's loss, and return the metrics."""

    def backward(
        self, mini: Batch, names: tuple[str, ...], objective: Objective, at_once: Tensor
    ) -> tuple[Tensors, Tensors]:
        """Add the gradient of the mini-batch's loss. Return the outputs and the loss's metrics.

        Where `at_once` is true, a sample's forward pass is followed by its backward pass. The other
        samples are deferred, not dropped: they are backpropagated if they prove to have a gradient.
        """
        # Allocate the gradients now: among the activations, they would fragment the memory.
        # Replicated parameters are left out, since FSDP accumulates those in buffers of its own.
        for parameter in self.parameters:
            if replicas_of(parameter) == 1:
                local_gradient(parameter)

        if mini.sequences is not None:  # an agent's episodes, as in `run`
            from picoverl.extensions.agents import sequences

            return sequences.backward(self, mini, names, objective, at_once)

        # A micro-batch can take its own part of the loss only if that is a sum over samples.
        top_k = self.config.distillation.top_k
        is_sum = objectives.is_sum_over_samples(objective, mini, at_once, names, top_k)
        if not is_sum or not at_once.any():
            return self.backward_in_two_passes(mini, names, objective)

        def micro_loss(rows: list[int], outputs: Tensors) -> Tensor:
            loss, _ = objective(mini.select(rows).to(self.device), outputs)
            return loss

        outputs = self.run(mini, names, self.update_budget(mini), micro_loss, at_once)
        if not at_once.all():
            self.run_deferred(mini, ~at_once, outputs, objective, micro_loss)
        return outputs, objectives.loss_metrics(objective, mini, outputs, algos.METRIC_REDUCTIONS)

    def run_deferred(
        self, mini: Batch, rows: Tensor, outputs: Tensors, objective: Objective, loss: MicroLoss
    ) -> None:
        """Fill in the outputs of rows that should have no gradient, and check that they have none.

        A term that a fork adds to the loss may give some a gradient. Those take a second pass.
        """
        names, budget = tuple(outputs), self.update_budget(mini)
        for name, output in self.run(mini, names, budget, rows=rows).items():
            outputs[name] += output
        missed_rows = objectives.search_for_gradients(objective, mini, outputs, among=rows)
        if missed_rows.any():
            self.run(mini, names, budget, loss, missed_rows)

    def backward_in_two_passes(
        self, mini: Batch, names: tuple[str, ...], objective: Objective
    ) -> tuple[Tensors, Tensors]:
        """Do what `backward` does, for a loss that needs all of the mini-batch's outputs at once.

        The first pass computes the outputs, and from them the loss's gradient at each output. By
        the chain rule, the second can then backpropagate sum(output * that gradient) in any parts.
        """
        budget = self.update_budget(mini)
        outputs = self.run(mini, names, budget)
        gradients, metrics = objectives.output_gradients(objective, mini, outputs)

        def micro_loss(rows: list[int], micro_outputs: Tensors) -> Tensor:
            terms = []
            for name, gradient in gradients.items():
                on_device = gradient[rows].to(self.device, non_blocking=True)
                terms.append((micro_outputs[name] * on_device).sum())
            return torch.stack(terms).sum()

        rows = objectives.has_gradient(gradients, mini)
        if rows.any():
            self.run(mini, names, budget, micro_loss, rows)
        return outputs, metrics

    def optimizer_step(self, steps_done: int) -> dict[str, float]:
        """Set the learning rate, clip the gradient, and apply it unless it is not finite."""
        groups = self.optimizer.param_groups
        for group, peak_rate in zip(groups, self.optimizer_state.peak_rates, strict=True):
            schedule = replace(self.cfg.optim, lr=peak_rate)
            group["lr"] = algos.learning_rate(schedule, steps_done, self.total_steps)

        norms = {}
        for name, parameters in self.clipped_together.items():
            norms[f"{self.role}/{name}"] = clip_gradients(parameters, self.cfg.optim.clip_grad)
        is_finite = math.isfinite(sum(norms.values()))  # all ranks have the same, and decide alike
        if is_finite:
            interrupt.check()
            interrupt.hold()  # the weights change now, so a signal must wait for the step's end
            # A blank state was made for checkpoints to load into. If none did, the optimizer
            # makes its own, which need not start from zeros.
            self.optimizer_state.drop_if_blank()
            self.optimizer.step()
            self.skipped_in_a_row.zero_()
        else:
            notice(f"warning: the {self.role}'s gradient is not finite. Skipping this update.")
            self.skipped_in_a_row += 1
        self.model.zero_grad()

        skipped = int(self.skipped_in_a_row)
        if skipped >= self.config.trainer.max_skipped_updates:
            self.skipped_in_a_row.zero_()  # a resumed run gets as many tries again
            raise FloatingPointError(
                f"The {self.role}'s gradient was not finite {skipped} times in a row. "
                f"Lower {self.role}.optim.lr, or check a new loss with `python algos.py`."
            )
        return {
            f"{self.role}/lr": groups[0]["lr"],
            **norms,
            f"{self.role}/skipped_updates": float(not is_finite),
        }

    def update_budget(self, batch: Batch) -> Budget:
        """Return the size of the update's micro-batches, in tokens or in samples."""
        cfg = self.cfg
        if cfg.use_dynamic_bsz:
            return self.budget(batch, cfg.ppo_max_token_len_per_gpu)
        per_rank = (cfg.ppo_micro_batch_size or 0) // self.mesh.size("dp")
        return Budget(cfg.ppo_micro_batch_size_per_gpu or per_rank, counts_tokens=False)

    def state(self) -> Tensors:
        """Return the live weights and optimizer tensors, which a checkpoint saves and fills."""
        state = training_state(self.model, self.optimizer)
        state = self.optimizer_state.with_offloaded_views(state)
        state = self.offload.with_offloaded_views(state)
        state["skipped_in_a_row"] = self.skipped_in_a_row
        return {f"{self.role}/{name}": tensor for name, tensor in state.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the part of the state that is not a tensor."""
        state = {"version": self.version, "optimizer": self.optimizer_state.state_dict()}
        if self.loss_scale:
            state["loss_scale"] = asdict(self.loss_scale)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version = state["version"]
        self.optimizer_state.load_state_dict(state["optimizer"])
        if self.loss_scale:  # the checkpoint may be from a run in another type
            self.loss_scale = replace(self.loss_scale, **state.get("loss_scale", {}))


# The four models


class Actor(Learner):
    """The policy that is trained."""

    model_class = PolicyModel

    def __init__(self, config: Config, source: ModelSource, steps: int) -> None:
        model, weights = self.build(config, source)
        dtype = distributed.dtype_of(config.model.dtype)
        if source.config.dtype == dtype:  # then the weights under a LoRA adapter lose no digits
            store_frozen_as(model, dtype)
        wrap_blocks(model, config.model, config.model.compile)
        super().__init__(model, weights, config, config.actor, steps)
        self.first_step = max(1, config.trainer.critic_warmup)
        self.has_lora = source.adapter is not None
        self.loss_generator = torch.Generator()  # for losses that draw random numbers

    def build(self, config: Config, source: ModelSource) -> tuple[Any, Weights]:
        """Return the empty model, and the weights that fill it."""
        model = self.model_class(source.empty_policy(), config.rollout.temperature)
        return model, prefixed("model.", source.policy_weights(config.trainer.seed))

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Make sure that the batch has an old policy if it needs one, and run `Learner.update`."""
        old_policy_metrics: Tensors = {}
        if self.lacks_old_policy(batch):  # only if a fork changed the batch, or updates twice
            if self.is_fresh(batch).all():
                batch, old_policy_metrics = self.with_old_policy(batch)
            else:
                # `Trainer.step` runs that pass before any update. By now the weights have moved,
                # and a pass would reset the clipping, so the engine's record stands in for it.
                batch = replace(batch, old_log_probs=batch.rollout_log_probs)
        self.loss_generator = distributed.generator(self.config.trainer.seed, "loss", step)
        metrics = super().update(batch, step)
        return metrics | as_floats(old_policy_metrics)

    def add_gradient(self, mini: Batch, is_first: bool) -> Tensors:
        def objective(batch: Batch, outputs: Tensors) -> tuple[Tensor, Tensors]:
            return algos.actor_loss(batch, outputs, self.config, self.loss_generator)

        needs = algos.loss_needs(self.config) | {"log_probs", "entropy"}
        if self.config.distillation.top_k:
            needs.add("log_probs_at_top")
        if mini.kept_ids is not None:
            needs.add("unfiltered_log_probs")
        names = tuple(name for name in algos.MODEL_OUTPUTS if name in needs)

        outputs, metrics = self.backward(mini, names, objective, self.rows_at_once(mini))
        if is_first and mini.old_log_probs is None:  # no earlier pass has made this comparison
            metrics |= self.compare_with_engine(mini, outputs)
        return metrics

    def rows_at_once(self, mini: Batch) -> Tensor:
        """Return [B]: true where a sample should have a gradient, and its own outputs decide it."""
        loss = algos.chosen_loss(self.config)
        if loss.whole_batch:  # it needs every output first, so every backward pass is deferred
            return torch.zeros(len(mini), dtype=torch.bool)
        rows = mini.mask.any(-1) & mini.loss_weights.any(-1)
        if loss.skippable:  # it has no gradient where the advantage is 0
            rows &= (mini.advantages != 0).any(-1)
        return rows

    def lacks_old_policy(self, batch: Batch) -> bool:
        """Return whether this batch still needs `with_old_policy`.

        It does not for one update on fresh samples, where the old policy is the current one.
        """
        if batch.old_log_probs is not None or self.config.algorithm.rollout_correction.bypass_mode:
            return False
        # The plan foresees the count from the settings, but a fork may cut its own mini-batches.
        has_several_updates = len(list(itertools.islice(self.mini_batches(batch), 2))) > 1
        return has_several_updates or not self.is_fresh(batch).all()

    def is_fresh(self, batch: Batch) -> Tensor:
        """Return [B]: true where the current weights drew the sample."""
        if batch.policy_version is None:
            return torch.ones(len(batch), dtype=torch.bool)
        return batch.policy_version == self.version

    @timed("old_log_prob")
    def with_old_policy(self, batch: Batch) -> tuple[Batch, Tensors]:
        """Add the log-probabilities from before the update. Return the batch and metrics."""
        names: tuple[str, ...] = ("log_probs", "entropy")
        if "sum_pi_squared" in algos.chosen_estimator(self.config).needs:
            names += ("sum_pi_squared",)
        if batch.kept_ids is not None:
            names += ("unfiltered_log_probs",)
        budget = self.budget(batch, self.config.rollout.log_prob_max_token_len_per_gpu)
        outputs = self.run(batch, names, budget)
        batch = replace(batch, old_log_probs=outputs["log_probs"], entropy=outputs["entropy"])
        batch = replace(batch, old_unfiltered_log_probs=outputs.get("unfiltered_log_probs"))
        if "sum_pi_squared" in outputs:
            batch = replace(batch, sum_pi_squared=outputs["sum_pi_squared"])
        return batch, self.compare_with_engine(batch, outputs)

    def log_probs(self, batch: Batch) -> Tensor:
        budget = self.budget(batch, self.config.rollout.log_prob_max_token_len_per_gpu)
        return self.run(batch, ("log_probs",), budget)["log_probs"]

    def compare_with_engine(self, batch: Batch, outputs: Tensors) -> Tensors:
        """Measure the gap to the engine's log-probabilities. A wide one means a broken sync."""

        def measure(chunk: Batch, outputs: Tensors) -> Tensors:
            return algos.mismatch_metrics(outputs["log_probs"], chunk.rollout_log_probs, chunk.mask)

        # Only the tokens that the current weights drew are expected to agree.
        if batch.policy_versions is None:
            is_fresh = self.is_fresh(batch)[:, None]
        else:
            is_fresh = batch.policy_versions == self.version
        fresh = replace(batch, mask=batch.mask & is_fresh)
        metrics = objectives.metrics_in_chunks(measure, fresh, outputs, algos.METRIC_REDUCTIONS)
        gap = metrics["rollout_corr/logprob_diff_mean"]
        if gap > self.config.rollout.max_logprob_gap:
            raise RuntimeError(
                f"Engine and trainer log-probabilities differ by {gap:.3g} on average, so the "
                "samples are not the policy's. Try model.dtype=float32 or the other rollout.name; "
                "rollout.max_logprob_gap sets this limit."
            )
        if not fresh.mask.any():  # a gap of 0 would claim a check that was not made
            metrics = {}
        return metrics | {"actor/entropy": algos.masked_mean(outputs["entropy"], batch.mask)}

    def weights(self, dtype: torch.dtype) -> Weights:
        """Yield the language model's full tensors one at a time, for an engine or an export."""
        if not self.has_lora:
            return full_tensors(self.sharded_weights(), dtype)
        from picoverl.extensions import lora

        base, _ = lora.split(self.sharded_weights())
        return lora.merged(self.model.model, full_tensors(base), self.adapter(), dtype)

    def draft_head(self, dtype: torch.dtype) -> Weights:
        """Yield the full tensors of the head for multi-token prediction, if there is one."""
        yield from ()

    def adapter(self) -> Tensors:
        """Return the full tensors of the LoRA adapter, if there is one."""
        if not self.has_lora:
            return {}
        from picoverl.extensions import lora

        _, adapter = lora.split(self.sharded_weights())
        return dict(full_tensors(adapter))

    def sharded_weights(self) -> Tensors:
        return self.offload.with_offloaded_views(self.model.model.state_dict(keep_vars=True))


class Critic(Learner):
    """The value function: a language model's backbone with a linear head."""

    role = "critic"

    def __init__(self, config: Config, source: ModelSource, steps: int) -> None:
        generator = distributed.generator(config.trainer.seed, "value head")
        backbone, head, weights = source.critic(generator)
        model = ValueModel(backbone, head)
        wrap_blocks(model, config.critic.model, config.model.compile)
        super().__init__(model, weights, config, config.critic, steps)

    @timed("values")
    def values(self, batch: Batch) -> Tensor:
        return self.run(batch, ("values",), self.update_budget(batch))["values"]

    def add_gradient(self, mini: Batch, is_first: bool) -> Tensors:
        def objective(batch: Batch, outputs: Tensors) -> tuple[Tensor, Tensors]:
            return algos.critic_loss(batch, outputs, self.config.critic)

        _, metrics = self.backward(mini, ("values",), objective, at_once=mini.mask.any(-1))
        return metrics


class Reference(Worker):
    """The policy as it was before training, also after a resume."""

    role = "ref"

    def __init__(self, config: Config, source: ModelSource, actor: Actor) -> None:
        # With LoRA the actor's own weights never change, so the reference needs no copy.
        self.is_in_actor = actor.has_lora
        if self.is_in_actor:
            model, offload = actor.model, actor.offload
        else:
            model = PolicyModel(source.empty_policy(), config.rollout.temperature)
            offload = load_frozen(model, source, config, config.ref.fsdp_config, self.role)
        super().__init__(model, offload, config, config.ref.ulysses_sequence_parallel_size)

    @timed("ref")
    def log_probs(self, batch: Batch) -> Tensor:
        batch = replace(batch, kept_ids=None)  # only the policy is filtered
        budget = self.budget(batch, self.config.ref.log_prob_max_token_len_per_gpu)
        if not self.is_in_actor:
            return self.run(batch, ("log_probs",), budget)["log_probs"]
        from picoverl.extensions import lora

        with lora.initial_adapter(self.model.model):
            return self.run(batch, ("log_probs",), budget)["log_probs"]


class Teachers:
    """Frozen models that score the policy's tokens, for distillation."""

    def __init__(
        self, config: Config, sources: dict[str, ModelSource], student: ModelSource
    ) -> None:
        self.cfg = config.distillation
        self.workers = {}
        for key, source in sources.items():
            model = PolicyModel(
                source.empty_policy(),
                temperature=1.0,  # as in verl, whatever the policy's is
                top_k=self.cfg.top_k,
                top_among=student.text_config.vocab_size,
            )
            offload = load_frozen(model, source, config, self.cfg.fsdp_config)
            sp_size = config.actor.ulysses_sequence_parallel_size
            self.workers[key] = Worker(model, offload, config, sp_size)

    @timed("teacher")
    def with_log_probs(self, batch: Batch) -> Batch:
        """Have each sample scored by the teacher that its prompt names, or by the only one."""
        names: tuple[str, ...] = ("log_probs",)
        if self.cfg.top_k:
            names += ("top_ids", "top_log_probs")
        fields: dict[str, Any] = defaultdict(int)
        unfiltered = replace(batch, kept_ids=None)
        for key, worker in self.workers.items():
            rows = None
            if len(self.workers) > 1:
                rows = torch.tensor([prompt.teacher_key == key for prompt in batch.prompts])
            budget = worker.budget(batch, self.cfg.log_prob_max_token_len_per_gpu)
            for name, output in worker.run(unfiltered, names, budget, rows=rows).items():
                fields[f"teacher_{name}"] += output  # it is 0 in the other teachers' rows
        if fields["teacher_log_probs"].isnan().any():  # a clamp would make its gradient 0
            raise ConfigError(
                "The teacher's logits are not finite. A model may overflow in float16: then set "
                "model.dtype=bfloat16."
            )
        return replace(batch, **fields)


def load_frozen(
    model: PolicyModel, source: ModelSource, config: Config, fsdp: FsdpConfig, role: str = ""
) -> Offload:
    """Shard and fill a model that is never trained, in the compute type."""
    model.requires_grad_(False)
    store_frozen_as(model, distributed.dtype_of(config.model.dtype))
    weights = prefixed("model.", source.policy_weights(config.trainer.seed))
    return shard(model, weights, config, fsdp, role)
