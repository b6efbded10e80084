"""Starts vLLM inside this rank: on a GPU as it comes, and on a CPU with stand-in kernels."""

from __future__ import annotations

import atexit
import importlib.metadata
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from picoverl import distributed
from picoverl.extensions.vllm_cpu import kernels
from picoverl.errors import ConfigError, did_you_mean
from picoverl.models import wrappers
from picoverl.models.source import ModelSource

from typing import Any

import torch
from torch import Tensor

from picoverl.engines import vllm_setup
from picoverl.models import wrappers
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights, as_stored
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

CPU_CACHE_BYTES = 1 << 30
_EXPERTS = "vllm.model_executor.layers.fused_moe"
_MISSING_TRITON = (  # loggers that complain of it, though a CPU has no use for it
    "torch._library.triton",
    f"{_EXPERTS}.config",
    f"{_EXPERTS}.oracle.mxfp4",
    f"{_EXPERTS}.experts.gpt_oss_triton_kernels_moe",
)

# Kept until exit: an engine that is garbage-collected destroys the trainer's process group too.
_engines: dict[str, Any] = {}  # by their options, since a later run in this process can use one


def version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def has_own_kernels(on_gpu: bool) -> bool:
    installed = version()
    return installed is not None and (on_gpu or "cpu" in installed)


def _import_vllm() -> Any:
    defaults = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    needs_stand_ins = not has_own_kernels(torch.cuda.is_available())
    if needs_stand_ins:
        defaults["VLLM_TARGET_DEVICE"] = "cpu"
        defaults["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # that one is written in Triton
        defaults["TORCH_COMPILE_DISABLE"] = "1"  # compiling the sampler takes over a minute
        torch._dynamo.config.disable = True
        # It would report the kernels that are being replaced as missing.
        logging.getLogger("vllm.platforms.cpu").addFilter(lambda r: r.levelno > logging.WARNING)
        for name in _MISSING_TRITON:
            logging.getLogger(name).addFilter(lambda record: "Triton" not in str(record.msg))
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    import vllm

    if needs_stand_ins:
        kernels.install()
    return vllm


def prepare_to_serve() -> list[str]:
    """In each process of `vllm serve`. Returns the options that this machine needs."""
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    _import_vllm()
    if has_own_kernels(torch.cuda.is_available()):
        return []
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    kernels.allow_chunked_prompts()
    options = f"""--enforce-eager --kv-cache-memory-bytes {CPU_CACHE_BYTES} --dtype float32
        --distributed-executor-backend uni --compilation-config {{"custom_ops":["none"]}}"""
    return options.split()


def problems(arguments: Collection[str]) -> Iterator[str]:
    """`arguments` are the user's own, for vllm.LLM."""
    if version() is None:
        yield (
            "rollout.name=vllm, but vLLM is not installed. With a GPU, run `pip install "
            "vllm==0.32.0`; without one, `make setup` in a checkout. Or use rollout.name=hf."
        )
    elif arguments:
        try:
            check_arguments("rollout.engine_kwargs.vllm", arguments)
        except ConfigError as error:
            yield from error.args


def check_arguments(key: str, names: Collection[str]) -> None:
    vllm = _import_vllm()
    known = [*vllm.EngineArgs.__dataclass_fields__, *vllm.LLM.__init__.__annotations__]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(
            *(f"{key}.{n}: vllm.LLM has no such argument.{did_you_mean(n, known)}" for n in unknown)
        )


def language_model(model: ModelSource) -> ModelSource:
    """On text, vLLM runs a wrapper's language model alone, which needs no processor."""
    if model.media or not model.is_wrapped:
        return model
    if (config := wrappers.language_config(model.empty_policy())) is None:
        raise ConfigError(
            f"rollout.name: vLLM cannot run the language model of {model.path} without its "
            "wrapper. Set rollout.name=hf."
        )
    return replace(model, config=config, adapter=None, config_is_as_stored=False)


def config_folder(model: ModelSource) -> str:
    """Where vLLM can read the config that the trainer uses. It needs no weights there."""
    folder = tempfile.mkdtemp(prefix="picoverl-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    language_model(model).save(Path(folder))
    return folder


def start(options: dict[str, Any], user_options: dict[str, Any], cache_bytes: int) -> Any:
    """A `vllm.LLM`. `cache_bytes` is what one full-length request needs for keys and values."""
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        options = options | {"kv_cache_memory_bytes": max(CPU_CACHE_BYTES, 2 * cache_bytes)}
    if not has_own_kernels(on_gpu):
        options |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    config, _ = PreTrainedConfig.get_config_dict(options["model"])
    key = repr([options | {"model": config}, user_options])
    if key in _engines:
        return _engines[key]
    with _keeping_process_settings(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        vllm = _import_vllm()
        if not on_gpu:
            kernels.allow_chunked_prompts()
            if config.get("model_type", "").startswith("qwen3_5"):
                kernels.import_qwen3_5()
            kernels.import_models(config.get("architectures") or ())
        _engines[key] = vllm.LLM(**options | user_options)
    atexit.register(_wake, _engines[key])
    return _engines[key]


def _wake(llm: Any) -> None:
    """vLLM's shutdown would unmap a sleeping engine's memory a second time."""
    with suppress(RuntimeError):  # there is no room for it, after an error
        if llm.llm_engine.is_sleeping():
            torch.cuda.empty_cache()
            llm.wake_up()


@contextmanager
def _keeping_process_settings() -> Iterator[None]:
    """On a CPU, vLLM overwrites these for the whole process."""
    variables = {name: os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "LD_PRELOAD", "RANK")}
    os.environ["RANK"] = str(distributed.rank())  # among those that generate
    set_num_threads, threads = torch.set_num_threads, torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)
        for name, value in variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value




class VllmModel:
    def __init__(self, source: ModelSource) -> None:
        is_unwrapped = source.is_wrapped and not source.media
        self.prefix = wrappers.decoder_prefix(source.meta_model()) if is_unwrapped else "model."
        self.source = language_model(source)
        self.meta_model = self.source.meta_model()

    def folder(self) -> str:
        return self.source.path if self.source.config_is_as_stored else config_folder(self.source)

    def start(self, config: Config, dtype: torch.dtype, seed: int) -> Any:
        """A `vllm.LLM` with no weights yet."""
        rollout, source = config.rollout, self.source
        max_length = config.data.max_prompt_length + config.data.max_response_length
        options = {
            "model": self.folder(),
            "trust_remote_code": source.trust_remote_code,
            "dtype": str(dtype).removeprefix("torch."),
            "load_format": "dummy",  # the weights come from the trainer
            "skip_tokenizer_init": True,  # token ids in, token ids out
            "generation_config": "vllm",  # inherit no sampling settings from the checkpoint
            "logprobs_mode": "processed_logprobs",  # after the temperature
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": rollout.tensor_model_parallel_size,
            "distributed_timeout_seconds": config.trainer.nccl_timeout,
            "seed": seed,
            "max_model_len": max_length,
            "max_num_seqs": rollout.max_num_seqs,
            "enable_sleep_mode": torch.cuda.is_available(),
            "gpu_memory_utilization": rollout.gpu_memory_utilization,
            "enforce_eager": rollout.enforce_eager,
        }
        if source.media:
            from picoverl.extensions.media import for_vllm

            options |= for_vllm.options(source.media)
        cache_bytes = source.cache_elements_per_token * dtype.itemsize * max_length
        torch.cuda.empty_cache()
        return vllm_setup.start(options, rollout.engine_kwargs.vllm, cache_bytes)

    def skips_head(self, llm: Any) -> bool:
        """A tied head is sent too, as vLLM may repack it. But some of its models have none."""
        (modules,) = llm.apply_model(lambda own: [name for name, _ in own.named_modules()])
        has_head = any(name.endswith("lm_head") for name in modules)
        return not has_head and self.source.text_config.tie_word_embeddings

    def weights(self, weights: Weights, llm: Any) -> Weights:
        """For the `reload_weights` of this `vllm.LLM`."""
        if self.skips_head(llm):
            weights = (each for each in weights if each[0] != "lm_head.weight")
        weights = ((name.replace(self.prefix, "model.", 1), tensor) for name, tensor in weights)
        weights = as_stored(weights, self.meta_model)
        if self.source.media:
            from picoverl.extensions.media import for_vllm

            llm.llm_engine.reset_encoder_cache()  # or it would count on features that are dropped
            llm.apply_model(for_vllm.take_the_trainers_positions)
            return for_vllm.renamed(weights)
        if self.source.config.model_type == "gpt_oss":
            return _for_gpt_oss(weights, *llm.apply_model(lambda own: dict(own.named_parameters())))
        return weights


def _for_gpt_oss(weights: Weights, parameters: dict[str, Tensor]) -> Weights:
    """vLLM's loader copies its sinks and its stacks of experts straight into the parameters.

    In a reload those are stand-ins on the meta device, so both would be lost without a word.
    """
    from vllm.distributed import get_tensor_model_parallel_rank

    for name, tensor in weights:
        module, _, kind = name.rpartition(".")
        if kind == "sinks":
            own = parameters[name.replace(".self_attn.", ".attn.")]
            own.data.copy_(tensor.split(len(own))[get_tensor_model_parallel_rank()])
        elif module.endswith(".experts"):
            yield from ((f"{module}.{index}.{kind}", each) for index, each in enumerate(tensor))
        else:
            yield name, tensor
