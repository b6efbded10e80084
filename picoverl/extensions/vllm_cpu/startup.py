"""The settings and patches that vLLM needs in order to start on a CPU."""

import functools
import importlib
import importlib.util
import logging
import os
import sys
from typing import Any
from unittest.mock import MagicMock

import torch

from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError
from picoverl.extensions.vllm_cpu import kernels, old_runner

KV_CACHE_BYTES = 1 << 30
SERVER_OPTIONS = (  # of `vllm serve` with the stand-in kernels
    "--enforce-eager",
    *("--kv-cache-memory-bytes", str(KV_CACHE_BYTES)),
    *("--dtype", "float32"),
    *("--distributed-executor-backend", "uni"),
    *("--compilation-config", '{"custom_ops":["none"]}'),
    *("--kernel-config", '{"enable_jit_warmup":false}'),
)
_MOE = "vllm.model_executor.layers.fused_moe"
_LOGGERS_THAT_MISS_TRITON = (
    "torch._library.triton",
    f"{_MOE}.config",
    f"{_MOE}.oracle.mxfp4",
    f"{_MOE}.experts.gpt_oss_triton_kernels_moe",
)


def _has_old_runner() -> bool:
    return vllm_setup.release() < (0, 34)


def check_installed() -> None:
    """Raise if the stand-ins cannot serve the installed vLLM."""
    if problem := vllm_setup.release_problem():
        raise ConfigError(problem)
    if not _has_old_runner() and not importlib.util.find_spec("triton"):
        raise ConfigError(
            f"rollout.name=vllm without a GPU runs vLLM {vllm_setup.version()} in Triton's "
            "interpreter. Run `pip install triton`, or use rollout.name=hf."
        )


def import_with_stand_in_kernels() -> Any:
    """Import vLLM's GPU wheel for use on a CPU, and return the module."""
    check_installed()
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    if _has_old_runner():
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")  # that runner is written in Triton
    else:
        _interpret_triton()
    os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # compiling the sampler takes a minute
    torch._dynamo.config.disable = True

    # Silence the warnings about the kernels that are being replaced, and about Triton.
    platform_logger = logging.getLogger("vllm.platforms.cpu")
    platform_logger.addFilter(lambda record: record.levelno > logging.WARNING)
    for name in _LOGGERS_THAT_MISS_TRITON:
        logging.getLogger(name).addFilter(lambda record: "Triton" not in str(record.msg))

    import vllm

    kernels.install()
    if _has_old_runner():
        old_runner.install()
    return vllm


def _interpret_triton() -> None:
    """Run the Triton kernels of vLLM's model runner, which is the one that a GPU uses, in NumPy."""
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM drops a Triton that finds no GPU
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    # torch has imported Triton before that was set, so Triton's own functions await a compiler.
    interpreted = functools.cache(InterpretedFunction)

    def interpret(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(function.fn)(*args, **kwargs)

    JITFunction.__call__ = interpret


def options(request_bytes: int, has_real_kernels: bool) -> dict[str, Any]:
    """Return options for `vllm.LLM`. `request_bytes` is the KV cache of a full-length request."""
    result: dict[str, Any] = {"kv_cache_memory_bytes": max(KV_CACHE_BYTES, 2 * request_bytes)}
    if not has_real_kernels:
        result["enforce_eager"] = True
        result["compilation_config"] = {"custom_ops": ["none"]}
        result["kernel_config"] = {"enable_jit_warmup": False}
    return result


def prepare_for_model(config: dict[str, Any]) -> None:
    """Prepare the imported vLLM to start a model, given the contents of its config.json."""
    from vllm import ModelRegistry

    if _has_old_runner():
        old_runner.allow_chunked_prefill()
    if config.get("model_type", "").startswith("qwen3_5"):
        _register_qwen3_5()
    # vLLM inspects a class that is not imported yet in a new process. That is slow, and the
    # process would lack the stand-in kernels.
    for name in config.get("architectures") or ():
        if name not in ModelRegistry.models:
            continue
        try:
            model_class = ModelRegistry.models[name].load_model_cls()
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"rollout.name: vLLM needs the package {error.name} for {name}. "
                "Install it, or set rollout.name=hf."
            ) from None
        ModelRegistry.register_model(name, model_class)


def _register_qwen3_5() -> None:
    """Import Qwen3.5 even without torchvision, which only the vision model in its file uses."""
    from vllm import ModelRegistry

    mocked = []
    if importlib.util.find_spec("torchvision") is None:
        mocked = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    for name in mocked:
        sys.modules[name] = MagicMock()
    try:
        module = importlib.import_module("vllm.model_executor.models.qwen3_5")
        drafters = importlib.import_module("vllm.model_executor.models.qwen3_5_mtp")
    finally:
        for name in mocked:
            del sys.modules[name]
    for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):
        ModelRegistry.register_model(name, getattr(module, name))
    for name in ("Qwen3_5MTP", "Qwen3_5MoeMTP"):
        ModelRegistry.register_model(name, getattr(drafters, name))
