"""The state of any optimizer, for checkpoints and for offloading.

An optimizer creates its state in its first step, but a checkpoint is loaded into tensors that
already exist. So a blank state of the right shape is made at the start. If it is still blank at the
first real step, it is dropped, and the optimizer initialises its state in its own way.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from picoverl import distributed
from picoverl.models.offload import Offload
from picoverl.models.shards import local


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    """Return the parameters that the optimizer trains."""
    parameters = []
    for group in optimizer.param_groups:
        parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    return parameters


def _state_tensors(optimizer: Optimizer) -> list[Tensor]:
    tensors = []
    for state in optimizer.state.values():
        for entry in state.values():
            if isinstance(entry, Tensor):
                tensors.append(entry)
    return tensors


@torch.no_grad()
def make_blank_state(optimizer: Optimizer) -> None:
    """Create the optimizer's state by a step that changes no weight, and fill it with zeros."""
    saved_groups = [dict(group) for group in optimizer.param_groups]
    for parameter in parameters_of(optimizer):
        parameter.grad = torch.zeros_like(parameter)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    optimizer.zero_grad()
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        group.update(saved)
    for tensor in _state_tensors(optimizer):
        tensor.zero_()


def training_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the trained weights and their optimizer state. Loading into these restores them."""
    # This call also makes FSDP put its shards back, even in the middle of a pass.
    persistent = model.state_dict()
    state: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            state[f"weight/{name}"] = parameter.detach()
        for key, entry in optimizer.state.get(parameter, {}).items():
            if isinstance(entry, Tensor):
                state[f"{key}/{name}"] = entry if entry.dim() else entry.view(1)
    for name, buffer in model.named_buffers():
        if name in persistent:
            state[f"weight/{name}"] = buffer
    return state


class OptimizerState:
    """Creates, offloads and saves an optimizer's state. Make it with the weights on the device.

    An offloaded state is on the device only during `optimizer.step`.
    """

    def __init__(self, optimizer: Optimizer, is_offloaded: bool) -> None:
        self.optimizer = optimizer
        make_blank_state(optimizer)
        self.may_be_blank = True  # until the first step, or until a trained state is loaded
        self.initial_groups = [dict(group) for group in optimizer.param_groups]
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]

        self.offload = Offload()
        self.step_depth = 0  # a subclass's `step` may call its parent's, which runs the hooks again
        if is_offloaded:
            self._move_to_host()
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)

    def _before_step(self, *_: Any) -> None:
        self.step_depth += 1
        self.offload.fetch()

    def _after_step(self, *_: Any) -> None:
        self.step_depth -= 1
        if self.step_depth == 0:
            self._move_to_host()

    def _move_to_host(self) -> None:
        # The tensors are looked up each time, since a step may have replaced them.
        tensors = [tensor for tensor in _state_tensors(self.optimizer) if tensor.dim()]
        self.offload = Offload(tensors, previous=self.offload)

    def with_offloaded_views(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.offload.with_offloaded_views(tensors)

    def drop_if_blank(self) -> None:
        """Drop the state if no checkpoint has filled it. Call this on all ranks before a step."""
        # Adam starts from zeros anyway, and allocating them again would fragment the memory.
        is_adam = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if self.may_be_blank and not is_adam and self._is_zero_on_all_ranks():
            self.optimizer.state.clear()
            self.offload.discard_host_copies()
        self.may_be_blank = False

    def _is_zero_on_all_ranks(self) -> bool:
        tensors = _state_tensors(self.optimizer)
        has_values = any(local(self.offload.view(tensor)).any() for tensor in tensors)
        return not distributed.any_rank(has_values)

    def state_dict(self) -> dict[str, Any]:
        """Return the entries that are not tensors, and the optimizer's changes to its groups."""
        if self.may_be_blank:
            return {}
        entries: dict[int, dict[str, Any]] = {}
        for index, parameter in enumerate(parameters_of(self.optimizer)):
            for key, entry in self.optimizer.state.get(parameter, {}).items():
                if not isinstance(entry, Tensor):
                    entries.setdefault(index, {})[key] = entry
        groups = []
        for group, initial in zip(self.optimizer.param_groups, self.initial_groups, strict=True):
            changes = {}
            for key, value in group.items():
                if key != "lr" and value is not initial.get(key):
                    changes[key] = value
            groups.append(changes)
        return {"entries": entries, "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.may_be_blank = not state
        if self.may_be_blank:
            return
        parameters = parameters_of(self.optimizer)
        for index, entries in state["entries"].items():
            self.optimizer.state[parameters[index]].update(entries)
        for group, changes in zip(self.optimizer.param_groups, state["groups"], strict=False):
            group.update(changes)
