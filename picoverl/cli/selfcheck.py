"""The self-check that `python algos.py` runs: the mistakes that new methods usually make.

Each registered estimator and loss is run on a small batch, and again on a changed batch that
must give the same advantages or the same gradient.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from picoverl.errors import first_line
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

SCORE_PARTS = ("accuracy", "format")
OUTPUTS = ("log_probs", "entropy", "sum_pi_squared")  # a loss has a gradient at these
ROWS, WIDTH = 12, 9

Inputs = dict[str, Any]


def example(seed: int) -> Inputs:
    """Three groups of ragged responses with holes, off-policy enough for the clips to act."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape or (ROWS, WIDTH), generator=generator, dtype=torch.float64)

    lengths = torch.randint(1, WIDTH + 1, (ROWS, 1), generator=generator)
    mask = (torch.arange(WIDTH) < lengths) & (normal() > -1.2)
    mask[:, 0] = True
    old_log_probs = -0.1 - 2 * normal().abs()
    matrices = {
        "rewards": normal(),
        "values": normal(),
        "old_log_probs": old_log_probs,
        "log_probs": (old_log_probs + 0.4 * normal()).clamp(max=-0.01),
        "entropy": normal().abs(),
        "sum_pi_squared": old_log_probs.exp() ** 2 + 0.1,
        "is_weights": (0.3 * normal()).exp(),
        "advantages": normal(ROWS, 1) + 0.3 * normal(),
    }
    others = {
        "mask": mask,
        "group": torch.arange(ROWS) // 4,
        "baseline_scores": normal(ROWS),
        "score_parts": {name: normal(ROWS) for name in SCORE_PARTS},
        "scores": normal(ROWS),
        "lengths": lengths[:, 0],
        "truncated": lengths[:, 0] == WIDTH,
        "response_ids": torch.randint(100, (ROWS, WIDTH), generator=generator),
    }
    for name in ("rollout_log_probs", "ref_log_probs", "teacher_log_probs"):
        matrices[name] = (old_log_probs + 0.4 * normal()).clamp(max=-0.01)
    matrices |= {"returns": normal(), "token_rewards": normal()}
    return {name: matrix * mask for name, matrix in matrices.items()} | others


def changed(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return {
        name: changed(x, change) if isinstance(x, dict) else change(x) for name, x in inputs.items()
    }


def padded(inputs: Inputs) -> Inputs:
    return changed(inputs, lambda x: F.pad(x, (0, 5)) if x.dim() == 2 else x)


def with_junk(inputs: Inputs) -> Inputs:
    """Rewards are left alone: one on a masked token counts."""
    mask = inputs["mask"]
    junk = torch.linspace(-3, -0.5, mask.numel(), dtype=torch.float64).view_as(mask)

    def fill(x: Tensor) -> Tensor:
        return torch.where(mask, x, junk) if x.dim() == 2 and x.is_floating_point() else x

    return changed(inputs, fill) | {name: inputs[name] for name in ("rewards", "token_rewards")}


def extremes(inputs: Inputs) -> list[Inputs]:
    """In float32, as in a run: huge ratios, huge and equal rewards, and hardly any tokens."""
    inputs = changed(inputs, lambda x: x.float() if x.is_floating_point() else x)
    mask = inputs["mask"]
    unlikely, certain = -100.0 * mask, torch.zeros(mask.shape)
    equal = F.pad(torch.full((ROWS, 1), 0.7), (0, WIDTH - 1))
    one_token = torch.zeros_like(mask)
    one_token[0, 0] = True
    return [
        inputs | {"log_probs": unlikely, "old_log_probs": certain},
        inputs | {"log_probs": certain, "old_log_probs": unlikely},
        inputs | {"advantages": inputs["advantages"] * 1e4, "rewards": inputs["rewards"] * 1e6},
        inputs | {"advantages": certain, "rewards": equal, "values": certain},
        inputs | {"mask": one_token},
    ]


def same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second[:, :WIDTH], rtol=1e-6, atol=1e-9)


class Checks(ABC):
    SPLIT: str  # what a failure of `split` means

    def __init__(self, algos: ModuleType, method: Any, cfg: Config) -> None:
        self.algos, self.method, self.cfg = algos, method, cfg

    @abstractmethod
    def result(self, inputs: Inputs) -> Tensor: ...

    @abstractmethod
    def split(self, inputs: Inputs) -> bool: ...

    def failures(self) -> list[str]:
        checks: dict[str, Callable[[Inputs], bool]] = {
            self.SPLIT: self.split,
            "padding changes it: count tokens with the mask, not by the tensor's shape": (
                lambda x: same(self.result(x), self.result(padded(x)))
            ),
            "values at masked positions change it: use masked, masked_mean or row_mean": (
                lambda x: same(self.result(x), self.result(with_junk(x)))
            ),
            "it is not finite on extreme inputs: clamp before exp, and guard each division": (
                lambda x: all(self.result(each).isfinite().all() for each in extremes(x))
            ),
            **self.own_checks(),
        }
        try:
            examples = [example(seed) for seed in range(3)]
            return [problem for problem, holds in checks.items() if not all(map(holds, examples))]
        except Exception as error:
            return [f"it raised {type(error).__name__}: {first_line(error)}"]

    def own_checks(self) -> dict[str, Callable[[Inputs], bool]]:
        return {}


class EstimatorChecks(Checks):
    # An estimator always sees the whole batch, so of a split only the rows' order could matter.
    SPLIT = "the order of the samples changes it: find a group's rows with `group`"

    def result(self, inputs: Inputs) -> Tensor:
        advantages: Tensor = self.algos.estimate(self.method, inputs | {"cfg": self.cfg})[0]
        return advantages

    def split(self, inputs: Inputs) -> bool:
        order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
        return same(self.result(inputs)[order], self.result(changed(inputs, lambda x: x[order])))


class LossChecks(Checks):
    SPLIT = "splitting the batch changes its gradient: register it with whole_batch=True"

    def result(self, inputs: Inputs, pieces: int = 1) -> Tensor:
        """The gradient, summed over micro-batches as the trainer would."""
        outputs = {name: inputs[name].clone().requires_grad_() for name in OUTPUTS}
        dtype = inputs["log_probs"].dtype
        weights = self.algos.loss_weights(inputs["mask"], "token-mean", None).to(dtype)
        extra = {"cfg": self.cfg, "generator": torch.Generator().manual_seed(0)}
        loss = weights.new_zeros(())
        for rows in torch.arange(ROWS).chunk(1 if self.method.whole_batch else pieces):
            own = changed(inputs | outputs, lambda x: x[rows])  # noqa: B023
            losses, _ = self.algos.token_losses(self.method, own | extra)
            loss = loss + self.algos.weighted_sum(losses, weights[rows])
        gradients = torch.autograd.grad(loss, list(outputs.values()), materialize_grads=True)
        masked = [torch.where(inputs["mask"], gradient, 0.0) for gradient in gradients]
        return torch.cat(masked) + 0 * loss.detach()  # keeps a NaN loss

    def split(self, inputs: Inputs) -> bool:
        return all(same(self.result(inputs), self.result(inputs, pieces)) for pieces in (2, ROWS))

    def own_checks(self) -> dict[str, Callable[[Inputs], bool]]:
        def may_skip(inputs: Inputs) -> bool:
            gradient = self.result(inputs | {"advantages": 0 * inputs["advantages"]})
            return not (self.method.skippable and gradient.any())

        return {"it has a gradient where the advantage is 0: drop skippable=True": may_skip}


def main(algos: ModuleType, actor_config: Config, algorithm_config: Config) -> int:
    """Print a line for each method of the module `algos`. Returns the exit status."""
    failed = 0
    for kind, checks, registry, cfg in (
        ("estimator", EstimatorChecks, algos.ESTIMATORS, algorithm_config),
        ("loss", LossChecks, algos.LOSSES, actor_config),
    ):
        for name, method in registry.items():
            if lacking := set(method.needs) - {"cfg", "generator", *example(0)}:
                print(
                    f"skip  {kind:9}  {name}: there is no example of {', '.join(sorted(lacking))}"
                )
                continue
            failures = checks(algos, method, cfg).failures()
            print(f"{'FAIL' if failures else 'ok':4}  {kind:9}  {name}")
            for failure in failures:
                print(f"        {failure}")
            failed += bool(failures)
    print(f"{failed} of {len(algos.ESTIMATORS) + len(algos.LOSSES)} methods have a problem.")
    return 1 if failed else 0
