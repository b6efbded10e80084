"""The model as vLLM gets it: its config and options, and its weights under vLLM's names."""

from typing import Any

import torch
from torch import Tensor

from picoverl import protocols
from picoverl.engines import vllm_setup
from picoverl.engines.vllm_setup import config_folder, language_model
from picoverl.models import wrappers
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights, as_stored


class VllmModel:
    def __init__(self, source: ModelSource) -> None:
        is_unwrapped = source.is_wrapped and not source.media
        self.prefix = wrappers.decoder_prefix(source.meta_model()) if is_unwrapped else "model."
        self.source = language_model(source)
        self.meta_model = self.source.meta_model()

    def folder(self) -> str:
        return self.source.path if self.source.is_as_stored else config_folder(self.source)

    def start(self, config: protocols.Config, dtype: torch.dtype, seed: int) -> Any:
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
            from picoverl.engines import vllm_media

            options |= vllm_media.options(source.media)
        cache_bytes = source.cache_numbers_per_token * dtype.itemsize * max_length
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
            from picoverl.engines import vllm_media

            llm.llm_engine.reset_encoder_cache()  # or it would count on features that are dropped
            llm.apply_model(vllm_media.take_the_trainers_positions)
            return vllm_media.renamed(weights)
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
