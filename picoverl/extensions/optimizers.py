"""The optimizers besides the default: any class by its name, as in verl, and Muon."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from picoverl import distributed, user_code
from picoverl.errors import ConfigError, did_you_mean, first_line
from picoverl.models import shards
from picoverl.models.offload import local
from picoverl.models.optimizer import make_blank_state
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import OptimConfig

_NO_ARGUMENTS = """fused foreach optimizer_cpu_offload optimizer_offload_fraction
    overlap_cpu_optimizer_d2h_h2d use_precision_aware_optimizer"""




def _overrides(cfg: OptimConfig) -> dict[str, Any]:
    """Less those that only choose between ways to the same numbers."""
    given = cfg.override_optimizer_config or {}
    return {name: value for name, value in given.items() if name not in _NO_ARGUMENTS.split()}


def is_plain_adamw(cfg: OptimConfig) -> bool:
    return (cfg.optimizer_impl, cfg.optimizer) == ("torch.optim", "AdamW") and not _overrides(cfg)


def make(model: nn.Module, cfg: OptimConfig, key: str = "optim") -> Optimizer:
    module = user_code.import_module(f"{key}.optimizer_impl", cfg.optimizer_impl)
    if not callable(cls := getattr(module, cfg.optimizer, None)):
        hint = did_you_mean(cfg.optimizer, (k for k, x in vars(module).items() if callable(x)))
        raise ConfigError(f"{key}.optimizer: {cfg.optimizer_impl} has no {cfg.optimizer}.{hint}")
    parameters = [each for each in model.parameters() if each.requires_grad]
    basic: dict[str, Any] = {"lr": cfg.lr, "weight_decay": cfg.weight_decay}
    adams = basic | {"betas": cfg.betas, "eps": cfg.eps}
    if cls is torch.optim.Muon:
        in_blocks = {x for block in shards.blocks_of(model) for x in block.parameters()}
        matrices = {each: None for each in parameters if each in in_blocks and each.dim() == 2}
        others = [each for each in parameters if each not in matrices]
        options = basic | {"adjust_lr_fn": "match_rms_adamw"} | _overrides(cfg)
        return Muon(list(matrices), options, others, adams)
    is_adam = any(word in cfg.optimizer.lower() for word in ("adam", "ademamix"))
    taken = inspect.signature(cls).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    options = {k: x for k, x in (adams if is_adam else basic).items() if takes_all or k in taken}
    optimizer: Optimizer = cls(parameters, **options | _overrides(cfg))
    return optimizer


def problems(cfg: OptimConfig, key: str) -> Iterator[str]:
    """From a step on a tiny model."""
    if is_plain_adamw(cfg):
        return
    with torch.random.fork_rng(devices=[]):
        model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(2, 2)])})
    try:
        make_blank_state(make(model, cfg, key))
    except ConfigError as error:
        yield str(error)
    except Exception as error:  # whatever an unknown class makes of these arguments
        yield (
            f"{key}.optimizer: {cfg.optimizer} cannot take a step with {key}."
            f"override_optimizer_config={_overrides(cfg)}: {first_line(error)}"
        )


class Muon(Optimizer):
    """torch's Muon for `matrices`, and AdamW for the `others`. https://arxiv.org/abs/2502.16982

    Orthogonalising needs a whole matrix, so each is gathered in its turn. The state stays sharded.
    """

    def __init__(
        self,
        matrices: list[nn.Parameter],
        options: dict[str, Any],
        others: list[nn.Parameter],
        adams: dict[str, Any],
    ) -> None:
        self.options = options
        self.adamw = torch.optim.AdamW([{"params": others}], **adams, fused=True)
        super().__init__([{"params": matrices, "lr": options["lr"]}, *self.adamw.param_groups], {})
        self.adamw.state = self.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.adamw.step()
        group = self.param_groups[0]
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            whole, whole_momentum = _whole(matrix), _whole(momentum)
            whole.grad = _whole(matrix.grad)
            own = torch.optim.Muon([whole], **self.options | {"lr": group["lr"]})
            own.state[whole]["momentum_buffer"] = whole_momentum
            own.step()
            for shard, updated in ((matrix, whole), (momentum, whole_momentum)):
                local(shard).copy_(shards.local_part(updated, shard))


def _whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor.detach().to(distributed.device()).full_tensor().clone()  # type: ignore[attr-defined]
    return tensor.detach().clone()
