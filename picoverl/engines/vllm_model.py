"""The model as vLLM gets it: the folder with its config, and its weights under vLLM's names."""

from typing import Any

from torch import Tensor

from picoverl.engines.vllm_setup import config_folder, language_model
from picoverl.models import wrappers
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights, as_stored


class VllmModel:
    def __init__(self, source: ModelSource) -> None:
        self.prefix = (
            wrappers.decoder_prefix(source.meta_model()) if source.is_wrapped else "model."
        )
        self.source = language_model(source)
        self.meta_model = self.source.meta_model()

    def folder(self) -> str:
        return self.source.path if self.source.is_as_stored else config_folder(self.source)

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
