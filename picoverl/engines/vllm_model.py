"""The model as vLLM gets it: the folder with its config, and its weights under vLLM's names."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from picoverl.engines.vllm_setup import config_folder
from picoverl.errors import ConfigError
from picoverl.models import wrappers
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights, as_stored


class VllmModel:
    """Of a wrapper, vLLM runs the language model alone, which needs no processor."""

    def __init__(self, source: ModelSource) -> None:
        self.prefix = "model."
        if source.is_wrapped:
            trained = source.meta_model()
            if (config := wrappers.language_config(trained)) is None:
                raise ConfigError(
                    f"rollout.name: vLLM cannot run the language model of {source.path} without "
                    "its wrapper. Set rollout.name=hf."
                )
            self.prefix = wrappers.decoder_prefix(trained)
            source = replace(source, config=config, adapter=None, is_as_stored=False)
        self.source, self.meta_model = source, source.meta_model()

    def folder(self) -> str:
        return self.source.path if self.source.is_as_stored else config_folder(self.source)

    def weights(self, weights: Weights, llm: Any) -> Weights:
        """For the `reload_weights` of this `vllm.LLM`."""
        (model,) = llm.apply_model(lambda own: own)
        # A tied head is sent too, as vLLM may repack it. But some of its models have none.
        has_head = any(name.endswith("lm_head") for name, _ in model.named_modules())
        if not has_head and self.source.text_config.tie_word_embeddings:
            weights = (each for each in weights if each[0] != "lm_head.weight")
        weights = ((name.replace(self.prefix, "model.", 1), tensor) for name, tensor in weights)
        weights = as_stored(weights, self.meta_model)
        if self.source.config.model_type == "gpt_oss":
            return _for_gpt_oss(weights, dict(model.named_parameters()))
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
