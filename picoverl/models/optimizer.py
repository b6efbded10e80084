"""The state of any optimizer, by its own keys: for checkpoints, and for offloading.

An optimizer makes its state in its first step, but a checkpoint is loaded into tensors that exist
already. So a state of the right shape is made at the start, blank. If it is still blank at the
first real step, it is dropped, and the optimizer begins in its own way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from picoverl import distributed
from picoverl.models.offload import Offload, local


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    groups = optimizer.param_groups
    return [each for group in groups for each in group["params"] if each.requires_grad]


def _tensors_of(optimizer: Optimizer) -> list[Tensor]:
    entries = (entry for state in optimizer.state.values() for entry in state.values())
    return [entry for entry in entries if isinstance(entry, Tensor)]


@torch.no_grad()
def make_blank_state(optimizer: Optimizer) -> list[Tensor]:
    """By a step with no gradient and no learning rate. Returns the tensors that take room."""
    groups = [dict(group) for group in optimizer.param_groups]
    for parameter in parameters_of(optimizer):
        parameter.grad = torch.zeros_like(parameter)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    optimizer.zero_grad()
    for group, before in zip(optimizer.param_groups, groups, strict=True):
        group.update(before)
    blanks = [tensor.zero_() for tensor in _tensors_of(optimizer)]
    return [tensor for tensor in blanks if tensor.dim()]


def training_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """The live trained weights and optimizer state by name. Loading into these restores them."""
    persistent = model.state_dict()  # at which FSDP puts its shards back, even in mid-pass
    state: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            state[f"weight/{name}"] = parameter.detach()
        for key, entry in optimizer.state.get(parameter, {}).items():
            if isinstance(entry, Tensor):
                state[f"{key}/{name}"] = entry if entry.dim() else entry.view(1)
    buffers = {name: each for name, each in model.named_buffers() if name in persistent}
    return state | {f"weight/{name}": buffer for name, buffer in buffers.items()}


class OptimizerState:
    """Make it while the weights are on the device. `state_dict` has what is no tensor.

    An offloaded state comes to the device for each step of the optimizer, and for no longer.
    """

    def __init__(self, optimizer: Optimizer, is_offloaded: bool) -> None:
        self.optimizer, self.is_offloaded = optimizer, is_offloaded
        self.may_be_blank = True
        make_blank_state(optimizer)
        self.first_groups = [dict(group) for group in optimizer.param_groups]
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]
        self.offload, self.users = Offload(), 1
        self._leave()
        optimizer.register_step_pre_hook(lambda *_: self._fetch())
        optimizer.register_step_post_hook(lambda *_: self._leave())

    def _fetch(self) -> None:
        self.users += 1
        self.offload.fetch()

    def _leave(self) -> None:
        self.users -= 1
        if self.is_offloaded and not self.users:  # a step may have replaced the tensors
            self.offload = Offload(
                (x for x in _tensors_of(self.optimizer) if x.dim()), self.offload
            )

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self._fetch()
        try:
            yield
        finally:
            self._leave()

    def with_offloaded_views(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.offload.with_offloaded_views(tensors)

    def drop_if_blank(self) -> None:
        """Call it on all ranks before a step."""
        # Adam's own start is all zeros, and making it anew would leave the memory full of gaps.
        if self.may_be_blank and type(self.optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            tensors = {str(index): each for index, each in enumerate(_tensors_of(self.optimizer))}
            is_loaded = any(local(each).any() for each in self.with_offloaded_views(tensors).values())
            if not distributed.total(torch.tensor(int(is_loaded))):
                self.optimizer.state.clear()
                self.offload.forget()
        self.may_be_blank = False

    def state_dict(self) -> dict[str, Any]:
        """Entries such as a count of steps, and what the optimizer has changed in its groups."""
        if self.may_be_blank:
            return {}
        entries = {}
        for index, parameter in enumerate(parameters_of(self.optimizer)):
            state = self.optimizer.state.get(parameter, {})
            if own := {key: x for key, x in state.items() if not isinstance(x, Tensor)}:
                entries[index] = own
        groups = [
            {key: x for key, x in group.items() if key != "lr" and x is not first.get(key)}
            for group, first in zip(self.optimizer.param_groups, self.first_groups, strict=True)
        ]
        return {"entries": entries, "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = parameters_of(self.optimizer)
        for index, entries in state.get("entries", {}).items():
            self.optimizer.state[parameters[index]].update(entries)
        for group, changes in zip(
            self.optimizer.param_groups, state.get("groups", []), strict=False
        ):
            group.update(changes)
        self.may_be_blank = not state
