"""Prepares vLLM for `rollout.VllmEngine`: importing it, and fitting a model and its weights to it.

Whatever only a CPU needs is in picoverl/extensions/vllm_cpu.
"""

import atexit
import copy
import importlib.metadata
import os
import re
import shutil
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from picoverl import distributed
from picoverl.errors import ConfigError, did_you_mean
from picoverl.models import corrections, wrappers
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights, as_stored
from picoverl.prompts.media_columns import has_media

if TYPE_CHECKING:
    from config import Config

OLDEST, NEWEST = (0, 32), (0, 36)  # the releases that are accepted
INSTALL = "pip install 'vllm>=0.32,<0.37'"
# vLLM's top-k also keeps the tokens that tie with the k-th, which in bfloat16 are often several.
PLACES_FOR_TIES = 16
# Their files hold each expert apart. vLLM also takes the trainer's stacks, and in less time.
TAKE_STACKED_EXPERTS = ("qwen3_moe", "qwen3_next")

_instances: list[tuple[dict[str, Any], Any]] = []  # each `vllm.LLM`, after what identifies it

# The installed package


def version() -> str | None:
    """Return the installed version of vLLM, if there is one, without importing it."""
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def release() -> tuple[int, ...]:
    """Return the installed release as (major, minor), or () if there is none."""
    return tuple(map(int, re.findall(r"\d+", version() or "")[:2]))


def release_problem() -> str:
    """Return a message if the installed release is not an accepted one, and else ""."""
    if OLDEST <= release() <= NEWEST:
        return ""
    return f"vLLM {version()} is not supported. Run `{INSTALL}`, or use rollout.name=hf."


def has_real_kernels(on_gpu: bool) -> bool:
    """Return whether vLLM is installed with compiled kernels for this kind of device."""
    installed = version()
    return installed is not None and (on_gpu or "cpu" in installed)


def problems(config: "Config") -> Iterator[str]:
    """Yield a message if vLLM is missing, and one for each setting that it would refuse."""
    if version() is None:
        yield (
            f"rollout.name=vllm, but vLLM is not installed. With a GPU, run `{INSTALL}`; without "
            "one, `make setup` in a checkout. Or use rollout.name=hf."
        )
        return
    if problem := release_problem():
        yield problem
        return
    cfg = config.rollout
    if cfg.max_num_batched_tokens and cfg.max_num_batched_tokens < cfg.max_num_seqs:
        yield (
            f"rollout.max_num_batched_tokens is below rollout.max_num_seqs ({cfg.max_num_seqs}), "
            "and each sample needs a token in a pass. Raise the first, or lower the second."
        )
    arguments = cfg.engine_kwargs.vllm
    if not arguments:  # importing vLLM is slow
        return
    yield from _overruled_settings(config)
    vllm = import_vllm()
    known = [*vllm.EngineArgs.__dataclass_fields__, *vllm.LLM.__init__.__annotations__]
    for name in arguments:
        if name not in known:
            hint = did_you_mean(name, known)
            yield f"rollout.engine_kwargs.vllm.{name}: vllm.LLM has no such argument.{hint}"


def _overruled_settings(config: "Config") -> Iterator[str]:
    """Yield a message for each of the user's arguments that would undo one of our settings."""
    key, cfg, model = "rollout.engine_kwargs.vllm", config.rollout, config.model
    arguments = cfg.engine_kwargs.vllm
    is_unmerged = model.has_lora and not model.lora.merge
    for setting, is_on, names in (
        ("rollout.top_k", cfg.is_filtered, ("logprobs_mode", "max_logprobs")),
        ("model.mtp.enable_rollout", model.mtp.enable_rollout, ("speculative_config",)),
        ("model.lora.merge=false", is_unmerged, ("enable_lora", "max_lora_rank")),
    ):
        for name in names:
            if is_on and name in arguments:
                yield f"{key}.{name} is decided by {setting}. Drop it."
    if arguments.get("quantization") and not cfg.quantization:
        yield f"{key}.quantization needs rollout.quantization=fp8 too, for its checks."


def import_vllm() -> Any:
    """Import vLLM, set up to run its engine inside this process."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    if not has_real_kernels(distributed.has_gpu()):
        from picoverl.extensions.vllm_cpu import startup

        return startup.import_with_stand_in_kernels()
    import vllm

    return vllm


def prepare_to_serve(model: str = "") -> list[str]:
    """Prepare a process of `vllm serve`, and return the options that this machine needs."""
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    import_vllm()
    if has_real_kernels(distributed.has_gpu()):
        return []
    from picoverl.extensions.vllm_cpu import startup

    config = {}
    if model and not model.startswith("-"):
        with suppress(OSError, ValueError):  # vLLM says what is wrong with it
            config = read_config(model)
    startup.prepare_for_model(config)
    return list(startup.SERVER_OPTIONS)


def check_can_run(model: ModelSource, dtype: torch.dtype, on_gpu: bool) -> None:
    """Refuse a model that vLLM's kernels for this kind of device would fail on."""
    if not has_real_kernels(on_gpu):
        from picoverl.extensions.vllm_cpu import startup

        startup.check_installed()
    layer_types = getattr(model.text_config, "layer_types", None) or ()
    if on_gpu and dtype == torch.float32 and "linear_attention" in layer_types:
        raise ConfigError(
            "rollout.dtype: on a GPU, vLLM cannot run this model's linear attention in float32. "
            "Set rollout.dtype=bfloat16, or rollout.name=hf."
        )


# Starting and stopping an instance


def start(options: dict[str, Any]) -> Any:
    """Return a `vllm.LLM` with these options. It may be that of an earlier run in this process.

    An instance is kept until exit, since collecting it would destroy the trainer's process group.
    """
    # vLLM reads no weights from the model's folder, so the config there stands for the folder.
    identity = copy.deepcopy(options) | {"model": read_config(options["model"])}
    for earlier, llm in _instances:
        if earlier == identity:
            return llm
    if _instances and distributed.has_gpu():  # they would share the allocator that sleeps
        first, _ = _instances[0]
        changed = [name for name in first | identity if first.get(name) != identity.get(name)]
        raise ConfigError(
            "rollout.name: on a GPU a process can start only one vLLM, and this run needs another "
            f"{', '.join(changed)} than an earlier one. Run it in a new process."
        )

    distributed.empty_cache()
    # Tensor-parallel ranks map the buffers of each other's CUDA graphs, which are captured here.
    with imported_for(options["model"]) as vllm, distributed.segments_that_do_not_expand():
        llm = vllm.LLM(**options)
    _instances.append((identity, llm))
    atexit.register(wake_for_shutdown, llm)
    return llm


@contextmanager
def imported_for(model_folder: str) -> Iterator[Any]:
    """Yield the `vllm` module, ready to start this model inside the block."""
    with _process_settings_restored(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        # vLLM reads this. Under separate_async it must count only the ranks that generate.
        os.environ["RANK"] = str(distributed.rank())
        vllm = import_vllm()
        _leave_transformers_classes_alone()
        if not distributed.has_gpu():
            from picoverl.extensions.vllm_cpu import startup

            startup.prepare_for_model(read_config(model_folder))
        try:
            yield vllm
        except (ValueError, NotImplementedError) as error:  # this is how vLLM refuses a model
            reason = textwrap.shorten(str(error), 600)
            raise ConfigError(
                "rollout.name: vLLM cannot start this model. Fix the cause, or set "
                f"rollout.name=hf. ({reason})"
            ) from None


def _leave_transformers_classes_alone() -> None:
    """Keep vLLM from compiling a family that it runs through transformers, such as SmolLM3.

    To do that it would replace methods of transformers' class, which the trainer's model has too.
    """
    from vllm.model_executor.models.transformers.base import Base

    Base._decorate_cls_for_torch_compile = lambda *_, **__: None


@contextmanager
def _process_settings_restored() -> Iterator[None]:
    """Undo what starting vLLM changes for the whole process. On a CPU it even patches torch."""
    variables = {name: os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "LD_PRELOAD", "RANK")}
    set_num_threads = torch.set_num_threads
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def optional_settings(config: "Config", model: ModelSource) -> dict[str, Any]:
    """Return the options of `vllm.LLM` that depend on its release, or on optional settings."""
    cfg = config.rollout
    options: dict[str, Any] = {}
    if release() >= (0, 34):
        # That cache would cap torch's allocator for the whole process, which is the trainer's too.
        options["enable_extensible_kv_cache"] = False
    if cfg.is_filtered:
        options["max_logprobs"] = kept_places(cfg.top_k, model)
    if cfg.quantization:
        options["quantization"] = "fp8_per_tensor"
    if cfg.max_num_batched_tokens:
        options["max_num_batched_tokens"] = cfg.max_num_batched_tokens
    if cfg.expert_parallel_size > 1:
        options["enable_expert_parallel"] = True
    return options


def read_config(model_folder: str) -> dict[str, Any]:
    config, _ = PreTrainedConfig.get_config_dict(model_folder)
    return config


def wake_for_shutdown(llm: Any) -> None:
    """Wake a sleeping engine, or vLLM's shutdown would unmap its memory a second time."""
    with suppress(RuntimeError):  # after an error, there may be no room to wake up in
        if llm.llm_engine.is_sleeping():
            distributed.empty_cache()
            llm.wake_up()


def rendered_prompt(llm: Any, ids: Tensor) -> Any:
    """Return a prompt in the form that vLLM's `add_request` takes."""
    renderer = llm.llm_engine.renderer
    if has_media(ids):
        from picoverl.extensions.media import for_vllm

        return for_vllm.rendered(renderer, ids)
    (prompt,) = renderer.render_cmpl([{"prompt_token_ids": ids.tolist()}])
    return prompt


def kept_places(top_k: int, model: ModelSource) -> int:
    """Return how many of the likeliest tokens to ask vLLM for, to learn which top-k has kept."""
    return min(top_k + PLACES_FOR_TIES, int(model.text_config.vocab_size))


def read_log_probs(flat: Any) -> tuple[Tensor, Tensor | None]:
    """Return the sampled tokens' log-probabilities, and the kept ids if those were asked for.

    vLLM's `FlatLogprobs` hold, for each position, the sampled token and then the likeliest ones.
    """
    log_probs = torch.tensor(flat.logprobs).view(len(flat), -1)
    if log_probs.shape[1] == 1:
        return log_probs[:, 0], None
    ids = torch.tensor(flat.token_ids, dtype=torch.int32).view_as(log_probs)
    was_dropped = log_probs[:, 1:].isneginf()
    return log_probs[:, 0].clone(), ids[:, 1:].masked_fill(was_dropped, -1)


# The model and its weights


def language_model(model: ModelSource) -> ModelSource:
    """Return the model that vLLM runs.

    For a multimodal model on text alone, that is its language model, which needs no processor.
    """
    if model.max_length:  # or vLLM would choose LongRoPE's factors by its own limit
        config = corrections.with_fixed_rope(model.config, model.max_length)
        model = replace(model, config=config, config_is_as_stored=False)
    if model.media or not model.is_wrapped:
        return model
    config = wrappers.language_config(model.empty_policy())
    if config is None:
        raise ConfigError(
            f"rollout.name: vLLM cannot run the language model of {model.path} without its "
            "wrapper. Set rollout.name=hf."
        )
    return replace(model, config=config, adapter=None, config_is_as_stored=False)


class VllmModel:
    """The policy as vLLM sees it."""

    def __init__(self, policy: ModelSource) -> None:
        self.source = language_model(policy)
        self.meta_model = self.source.meta_model()
        self.decoder_prefix = "model."  # what the trainer's names for the decoder start with
        if policy.is_wrapped and not policy.media:
            self.decoder_prefix = wrappers.decoder_prefix(policy.meta_model())

    def folder(self) -> str:
        """Return a folder where vLLM can read the config that the trainer uses."""
        if self.source.config_is_as_stored:
            return self.source.path
        folder = tempfile.mkdtemp(prefix="picoverl-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        self.source.save(Path(folder))
        return folder

    def extra_options(self, dtype: torch.dtype, max_length: int) -> dict[str, Any]:
        """Return the options of `vllm.LLM` that media or a CPU need."""
        check_can_run(self.source, dtype, distributed.has_gpu())
        options: dict[str, Any] = {}
        if self.source.media:
            from picoverl.extensions.media import for_vllm

            options |= for_vllm.options(self.source.media)
        if not distributed.has_gpu():
            from picoverl.extensions.vllm_cpu import startup

            request_bytes = max_length * self.source.cache_elements_per_token * dtype.itemsize
            options |= startup.options(request_bytes, has_real_kernels(on_gpu=False))
        return options

    def with_vllm_names(self, weights: Weights, llm: Any) -> Weights:
        """Return the trainer's weights in the names and layout that `reload_weights` expects."""
        weights = self._renamed(weights, skip_head=self.skips_head(llm))
        if self.source.config.model_type not in TAKE_STACKED_EXPERTS:
            weights = as_stored(weights, self.meta_model)
        if self.source.media:
            from picoverl.extensions.media import for_vllm

            llm.llm_engine.reset_encoder_cache()  # or vLLM would rely on features that are dropped
            llm.apply_model(for_vllm.take_the_trainers_positions)
            return for_vllm.renamed(weights)
        if self.source.config.model_type == "gpt_oss":
            (parameters,) = llm.apply_model(lambda model: dict(model.named_parameters()))
            return _for_gpt_oss(weights, parameters)
        return weights

    def skips_head(self, llm: Any) -> bool:
        """Return whether the head is tied and vLLM's model has no module for it.

        Otherwise even a tied head is sent, since vLLM may keep a repacked copy.
        """
        (names,) = llm.apply_model(lambda model: list(dict(model.named_modules())))
        has_head = any(name.endswith("lm_head") for name in names)
        return not has_head and self.source.text_config.tie_word_embeddings

    def _renamed(self, weights: Weights, skip_head: bool) -> Weights:
        for name, tensor in weights:
            if not (skip_head and name == "lm_head.weight"):
                yield name.replace(self.decoder_prefix, "model.", 1), tensor


def _for_gpt_oss(weights: Weights, parameters: dict[str, Tensor]) -> Weights:
    """Copy the attention sinks directly, and send the experts one by one.

    vLLM's loader copies sinks and stacked experts straight into its parameters. During a reload
    those are placeholders on the meta device, so both would be silently lost.
    """
    from vllm.distributed import get_tensor_model_parallel_rank

    for name, tensor in weights:
        module, _, kind = name.rpartition(".")
        if kind == "sinks":
            local_sinks = parameters[name.replace(".self_attn.", ".attn.")]
            shards = tensor.split(len(local_sinks))
            local_sinks.data.copy_(shards[get_tensor_model_parallel_rank()])
        elif module.endswith(".experts"):
            for index, expert in enumerate(tensor):
                yield f"{module}.{index}.{kind}", expert
        else:
            yield name, tensor
