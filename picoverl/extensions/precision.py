"""Three ways to change the precision: float16's loss scale, a float32 head, and FP8 rollouts.

float16 in RL: https://arxiv.org/abs/2510.26788
The float32 head, from MiniMax-M1: https://arxiv.org/abs/2506.13585
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from picoverl import distributed
from picoverl.errors import ConfigError, notice
from picoverl.forward import cpu
from picoverl.models.shards import local
from picoverl.models.weight_files import Weights

if TYPE_CHECKING:
    from algos import Tensors
    from config import Config
    from data import Batch
    from workers import Learner

# float16

UPDATES_BEFORE_DOUBLING = 400
SMALLEST_SCALE = 2.0**-8  # if the gradient is not finite even then, the scale is not the cause


@dataclass
class LossScale:
    """The factor on the loss that keeps small gradients above float16's least number.

    Unlike torch's GradScaler it skips no update: after an overflow, the mini-batch is run again.
    """

    value: float = 2.0**16
    good_updates: int = 0  # since the value last changed

    def add_gradient(self, learner: "Learner", mini: "Batch", is_first: bool) -> "Tensors":
        """Call the learner's `add_gradient` until that is finite, and divide it by the scale."""
        first_value = self.value
        generator = getattr(learner, "loss_generator", torch.Generator())
        random_state = generator.get_state()
        while True:
            metrics = learner.add_gradient(mini, is_first)
            if _unscale(learner.model, self.value):
                break
            if self.value <= SMALLEST_SCALE:
                notice(
                    "warning: no loss scale gives a finite gradient. If the model's activations "
                    "exceed float16's range, set model.dtype=bfloat16."
                )
                self.value = first_value
                return metrics  # the optimizer skips this gradient, and counts that
            self.value /= 2
            self.good_updates = 0
            learner.model.zero_grad()
            generator.set_state(random_state)

        metrics[f"{learner.role}/loss_scale"] = torch.tensor(self.value)
        self.good_updates += 1
        if self.good_updates == UPDATES_BEFORE_DOUBLING:
            self.value *= 2
            self.good_updates = 0
        return metrics


@torch.no_grad()
def _unscale(model: nn.Module, scale: float) -> bool:
    """Divide the gradients by `scale`, and return whether they are finite on every rank."""
    total = torch.zeros((), dtype=torch.float64)
    gradients = [local(weight.grad) for weight in model.parameters() if weight.grad is not None]
    if gradients:
        torch._foreach_div_(gradients, scale)
        total += torch.stack([gradient.sum() for gradient in gradients]).sum().cpu()
    return math.isfinite(distributed.total(total))


# The float32 head


class Float32Head(nn.Linear):
    """An output layer that leaves its product in float32. Its weight keeps the compute type."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self.product(hidden, self.weight, self.bias)

    @staticmethod
    def product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = hidden.flatten(0, -2).to(weight.dtype)
        logits: Tensor = _Float32Product.apply(rows, weight)
        if bias is not None:
            logits = logits + bias
        return logits.unflatten(0, hidden.shape[:-1])


class _Float32Product(torch.autograd.Function):
    """Only the forward pass is exact. The backward pass runs in the compute type, as it would."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden, weight)
        if hidden.is_cpu or hidden.dtype == torch.float32:
            return cpu.linear(hidden.float(), weight.float(), None)
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)  # with no copy of the weight

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight = context.saved_tensors
        needs_hidden, needs_weight = context.needs_input_grad
        grad_logits = grad_outputs[0].to(weight.dtype)
        grad_hidden = grad_logits @ weight if needs_hidden else None
        grad_weight = grad_logits.T @ hidden if needs_weight else None
        return grad_hidden, grad_weight


def use_float32_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise ConfigError(
            f"model.head_dtype: the output layer of {type(model).__name__} is no plain linear "
            "layer. Drop it."
        )
    head.__class__ = Float32Head  # a new module would undo the tie to the embeddings


# FP8 rollouts

FP8 = torch.float8_e4m3fn


def fp8_problems(config: "Config", engine: str, on_gpu: bool) -> Iterator[str]:
    """Yield a message for each setting that rollout.quantization cannot work with."""
    correction = config.algorithm.rollout_correction
    has_ratio = correction.bypass_mode and correction.loss_type == "ppo_clip"
    distillation = config.distillation.distillation_loss
    has_policy_loss = config.uses_task_rewards or distillation.use_policy_gradient
    if has_policy_loss and not (correction.rollout_is or has_ratio or config.trainer.val_only):
        yield (
            "rollout.quantization makes the engine sample from another policy than the trained "
            "one. Set algorithm.rollout_correction.rollout_is=token to correct for that."
        )
    if config.model.has_lora and config.model.lora.merge:
        yield "rollout.quantization would round the adapter away with model.lora.merge. Drop one."
    if engine == "vllm" and config.model.target_parameters:
        yield "rollout.quantization would round away model.target_parameters' adapter. Drop one."
    if engine == "vllm" and config.rollout.dtype == "float32":
        yield "rollout.quantization in vLLM needs a 16-bit rollout.dtype. Drop one."
    if engine == "vllm" and not on_gpu:
        yield (
            "rollout.quantization with rollout.name=vllm needs a GPU. To try its effect on "
            "learning here, set rollout.name=hf."
        )
    elif engine == "servers":
        yield (
            "rollout.quantization cannot reach rollout.server_urls. Drop it, and start each server "
            "with --quantization fp8_per_tensor."
        )
    elif engine not in ("vllm", "hf"):
        yield f"rollout.quantization needs rollout.name=vllm or hf, and not {engine}."


def rounded_to_fp8(model: Any, weights: Weights) -> Weights:
    """Round the blocks' matrices as vLLM does, with a scale for each, and keep their type.

    This saves nothing. It shows FP8's effect on learning, without vLLM's rounding of activations.
    """
    names = _quantized_names(model)
    for name, tensor in weights:
        if name in names:
            largest = tensor.abs().amax((-2, -1), keepdim=True).float()  # one for each expert
            scale = largest.clamp(min=1e-12) / torch.finfo(FP8).max
            tensor = ((tensor / scale).to(FP8).float() * scale).to(tensor.dtype)
        yield name, tensor


def _quantized_names(model: Any) -> set[str]:
    """Return the weights of the linear layers and of the experts, but not the head or a router."""
    names = set()
    for path, module in model.named_modules():
        is_router = path.endswith((".gate", "_gate", ".router"))
        if module is model.get_output_embeddings() or is_router:
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            is_matrix = isinstance(module, nn.Linear | Conv1D) and weight.dim() == 2
            if is_matrix or (path.endswith(".experts") and weight.dim() == 3):
                names.add(name)
    return names
