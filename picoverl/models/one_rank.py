"""Spares one rank FSDP's copies. There a shard is the whole weight, and nothing need be gathered.

The parameters stay `DTensor`s for the optimizer and the checkpoints. During the passes, the modules
hold plain parameters instead, which share their memory and that of their gradients.
"""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from picoverl.models.offload import local


class InPlace:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.swapped: list[tuple[nn.Module, str, Any]] = []
        for module in (each for each in model.modules() if isinstance(each, FSDPModule)):
            state = module._get_fsdp_state()
            state._pre_forward_hook_handle.remove()
            state._post_forward_hook_handle.remove()
        model.register_forward_pre_hook(lambda *_: self.unshard(), prepend=True)
        for module in (model, *model.children()):
            module.register_state_dict_pre_hook(lambda *_: self.reshard())

    def unshard(self) -> None:
        plain: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
        for module in () if self.swapped else self.model.modules():
            for name, sharded in list(module._parameters.items()):
                if not isinstance(sharded, DTensor):
                    continue
                if id(sharded) not in plain:
                    plain[id(sharded)] = nn.Parameter(local(sharded), sharded.requires_grad)
                    plain[id(sharded)].grad = None if sharded.grad is None else local(sharded.grad)
                self.swapped.append((module, name, sharded))
                module._parameters[name] = plain[id(sharded)]

    def reshard(self) -> None:
        while self.swapped:
            module, name, sharded = self.swapped.pop()
            gradient = getattr(module, name).grad
            module._parameters[name] = sharded
            if sharded.grad is None and gradient is not None:
                sharded.grad = DTensor.from_local(gradient, sharded.device_mesh, sharded.placements)
