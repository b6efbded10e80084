"""The optimizers other than the default: any class by its name, as in verl, and Muon."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from picoverl import distributed, user_code
from picoverl.errors import ConfigError, did_you_mean, first_line
from picoverl.models.optimizer import make_blank_state
from picoverl.models.recompute import blocks_of
from picoverl.models.shards import local, local_part

if TYPE_CHECKING:
    from config import OptimConfig

# These keys of override_optimizer_config choose how a step is computed, and not its result.
_IGNORED_OVERRIDES = (
    "fused",
    "foreach",
    "optimizer_cpu_offload",
    "optimizer_offload_fraction",
    "overlap_cpu_optimizer_d2h_h2d",
    "use_precision_aware_optimizer",
)


def _overrides(cfg: "OptimConfig") -> dict[str, Any]:
    overrides = dict(cfg.override_optimizer_config or {})
    for name in _IGNORED_OVERRIDES:
        overrides.pop(name, None)
    return overrides


def make(model: nn.Module, cfg: "OptimConfig", key: str = "optim") -> Optimizer:
    """Build the optimizer that the settings name. `key` is their section, for messages."""
    module = user_code.import_module(f"{key}.optimizer_impl", cfg.optimizer_impl)
    cls = getattr(module, cfg.optimizer, None)
    if not callable(cls):
        known = [name for name, value in vars(module).items() if callable(value)]
        hint = did_you_mean(cfg.optimizer, known)
        raise ConfigError(f"{key}.optimizer: {cfg.optimizer_impl} has no {cfg.optimizer}.{hint}")

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    overrides = _overrides(cfg)
    options: dict[str, Any] = {"lr": cfg.lr, "weight_decay": cfg.weight_decay}
    adam_options: dict[str, Any] = options | {"betas": cfg.betas, "eps": cfg.eps}
    if cls is torch.optim.AdamW and not overrides:  # this is the default optimizer after all
        return torch.optim.AdamW(parameters, **adam_options, fused=True)
    if cls is torch.optim.Muon:
        options |= {"adjust_lr_fn": "match_rms_adamw"} | overrides
        return Muon(model, parameters, options, adam_options)

    if "adam" in cfg.optimizer.lower() or "ademamix" in cfg.optimizer.lower():
        options = adam_options
    accepted = {name: options[name] for name in user_code.accepted_names(cls, options)}
    optimizer: Optimizer = cls(parameters, **accepted | overrides)
    return optimizer


def problems(cfg: "OptimConfig", key: str) -> Iterator[str]:
    """Take a step on a tiny model, and yield a message if that fails."""
    with torch.random.fork_rng(devices=[]):
        model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(2, 2)])})
    try:
        make_blank_state(make(model, cfg, key))
    except ConfigError as error:
        yield str(error)
    except Exception as error:  # an unknown class may raise anything
        yield (
            f"{key}.optimizer: {cfg.optimizer} cannot take a step with {key}."
            f"override_optimizer_config={_overrides(cfg)}: {first_line(error)}"
        )


class Muon(Optimizer):
    """Runs torch's Muon on the blocks' matrices, and AdamW on all other parameters.

    Orthogonalising needs a full matrix, so they are gathered one at a time. The state stays
    sharded. https://arxiv.org/abs/2502.16982
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        options: dict[str, Any],
        adam_options: dict[str, Any],
    ) -> None:
        in_blocks = set(nn.ModuleList(blocks_of(model)).parameters())
        matrices, others = [], []
        for parameter in parameters:
            if parameter in in_blocks and parameter.dim() == 2:
                matrices.append(parameter)
            else:
                others.append(parameter)
        self.options = options
        self.adamw = torch.optim.AdamW([{"params": others}], **adam_options, fused=True)
        # AdamW's group and state are shared with this optimizer, so they are scheduled and saved.
        super().__init__([{"params": matrices, "lr": options["lr"]}, *self.adamw.param_groups], {})
        self.adamw.state = self.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.adamw.step()
        group = self.param_groups[0]
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            full_matrix, full_momentum = _full_copy(matrix), _full_copy(momentum)
            full_matrix.grad = _full_copy(matrix.grad)
            muon = torch.optim.Muon([full_matrix], **self.options | {"lr": group["lr"]})
            muon.state[full_matrix]["momentum_buffer"] = full_momentum
            muon.step()
            local(matrix).copy_(local_part(full_matrix, matrix))
            local(momentum).copy_(local_part(full_momentum, momentum))


def _full_copy(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        on_device: Any = tensor.detach().to(distributed.device())
        tensor = on_device.full_tensor()
    return tensor.detach().clone()
