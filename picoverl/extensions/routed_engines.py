"""The engines that report each token's experts, for routing replay R3."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from config import Config
from picoverl import distributed
from picoverl.engines import vllm_setup
from picoverl.engines.decoding import PrefillLayout, SharedPromptDecoder
from picoverl.errors import ConfigError
from picoverl.extensions.model_parallel.sharding import routers_of
from picoverl.extensions.routing_replay import intercept
from rollout import BuiltinEngine, Engine, Request, Response, Sampling, VllmEngine

# vLLM

# The values that these arguments of `vllm.LLM` must have, if the user gives them.
VLLM_NEEDS = {
    "enable_return_routed_experts": True,
    "enable_prefix_caching": True,
    "aux_output_config": None,
    "speculative_config": None,
}


class RoutedVllmEngine(VllmEngine):
    """Reads vLLM's own record of the experts.

    vLLM keeps that record beside its prefix cache, so it is whole after a hit or a preemption. It
    has a row for each token that was an input, and a place in the row for each layer, dense or not.
    """

    def __init__(self, *arguments: Any) -> None:
        self.prompt_lengths: dict[str, int] = {}  # of the running requests that report experts
        super().__init__(*arguments)
        self.routed_layers = _routed_layers(self.meta_model)
        self.experts_per_token = routers_of(self.meta_model)[0].top_k

    def options(self) -> dict[str, Any]:
        return super().options() | {"enable_return_routed_experts": True}

    def start(self) -> Any:
        with vllm_setup.imported_for(self.model.folder()), ExitStack() as patches:
            from vllm.distributed.aux_output_connector import worker

            if not distributed.has_gpu():
                from picoverl.extensions.vllm_cpu import routes

                patches.enter_context(routes.reported_by_the_older_runner())
            # vLLM keeps the record only on a tensor-parallel group's first rank. Here every rank
            # has a scheduler of its own, and each scheduler asserts that it gets one.
            as_first_rank = SimpleNamespace(is_first_rank=True)
            patches.enter_context(mock.patch.object(worker, "get_tp_group", lambda: as_first_rank))
            return super().start()

    def sleep(self) -> None:
        # On a GPU, vLLM has begun one more pass by the time that it sees a request end. Its record
        # must take that pass in before the prefix cache is reset.
        self.llm.llm_engine.step()
        super().sleep()

    def submit(self, request: Request, sampling: Sampling) -> str:
        request_id = super().submit(request, sampling)
        if sampling.reports_experts:
            self.prompt_lengths[request_id] = len(request.prompt_ids)
        return request_id

    def as_response(self, request_id: str, output: Any) -> Response:
        response = super().as_response(request_id, output)
        if request_id not in self.prompt_lengths:
            return response
        record = output.routed_experts
        if output.finish_reason is None:
            record = self.record_so_far(request_id)
        experts = torch.from_numpy(record[:, self.routed_layers].astype(np.int16))
        self.check(experts, inputs=self.prompt_lengths.pop(request_id) + len(response.ids) - 1)
        return response._replace(experts=experts)

    def record_so_far(self, request_id: str) -> np.ndarray:
        """Return the record of a request that is about to be aborted, which vLLM would drop."""
        outputs = self.llm.llm_engine.output_processor
        (internal_id,) = outputs.external_req_ids[request_id]
        return np.concatenate(outputs.request_states[internal_id].routed_experts_chunks)

    def check(self, experts: Tensor, inputs: int) -> None:
        """Raise if vLLM has laid out this model's record in another way than the trainer needs."""
        shape = (inputs, len(self.routed_layers), self.experts_per_token)
        # A layer that vLLM does not record holds zeros, and no router takes an expert twice.
        has_repeats = bool((experts[..., 1:] == experts[..., :1]).any())
        if experts.shape != shape or (has_repeats and self.mesh.rank("tp") == 0):
            raise ConfigError(
                "router_replay.mode=R3: vLLM does not report the experts of each of this model's "
                "tokens and routers. Use R2, or rollout.name=hf."
            )


def _routed_layers(model: nn.Module) -> list[int]:
    """Return the number of each router's layer, which is the one number in its name."""
    names = {module: name for name, module in model.named_modules()}
    layers = []
    for router in routers_of(model):
        layers += [int(part) for part in names[router].split(".") if part.isdecimal()]
    return layers


# The built-in engine


class RoutedBuiltinEngine(BuiltinEngine):
    """Notes what the routers of transformers' model choose."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.recorder = Recorder(self.model)

    def decode(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        by_request: dict[int, Tensor] = {}
        self.make_decoder = functools.partial(RoutedDecoder, self.recorder, by_request)
        self.prefix_cache = None  # it holds no experts, so a later turn runs all its tokens again
        responses = super().decode(requests, sampling)
        if not sampling.reports_experts:
            return responses
        return [own._replace(experts=by_request[index]) for index, own in enumerate(responses)]


class Recorder:
    """Notes the choices of a model's routers, and leaves them as they are."""

    def __init__(self, model: nn.Module) -> None:
        self.chosen: list[Tensor] = []
        intercept(model, self._note)

    def _note(self, _router: int, choice: Tensor) -> Tensor:
        self.chosen.append(choice)
        return choice

    def take(self) -> Tensor:
        """Return [tokens, routers, k] for the last forward pass."""
        chosen = torch.stack(self.chosen, 1).to("cpu", torch.int16)
        self.chosen.clear()
        return chosen


class RoutedDecoder(SharedPromptDecoder):
    """A decoder that puts each finished row's experts in `by_request`, under its first number."""

    def __init__(self, recorder: Recorder, by_request: dict[int, Tensor], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.recorder = recorder
        self.by_request = by_request
        self.request_of_row = list(range(len(self.prompt_of_row)))
        self.experts_of_prompt: dict[int, Tensor] = {}
        self.experts_of_response: list[list[Tensor]] = [[] for _ in self.request_of_row]

    def prefill(self, layout: PrefillLayout) -> Tensor:
        hidden = super().prefill(layout)
        chosen = self.recorder.take()
        for index, places in zip(layout.indices, layout.row.places(), strict=True):
            self.experts_of_prompt[index] = chosen[places]
        return hidden

    def advance(self, tokens: Tensor) -> Tensor:
        logits = super().advance(tokens)
        for request, new in zip(self.request_of_row, self.recorder.take().split(1), strict=True):
            self.experts_of_response[request].append(new)
        return logits

    def keep(self, is_live: Tensor) -> Tensor:
        for row in (~is_live).nonzero()[:, 0].tolist():
            request = self.request_of_row[row]
            of_prompt = self.experts_of_prompt[int(self.prompt_of_row[row])]
            self.by_request[request] = torch.cat([of_prompt, *self.experts_of_response[request]])
        kept = super().keep(is_live)
        self.request_of_row = [self.request_of_row[row] for row in kept.tolist()]
        return kept


# Choosing an engine

ENGINES: dict[type[Engine], type[Engine]] = {
    VllmEngine: RoutedVllmEngine,
    BuiltinEngine: RoutedBuiltinEngine,
}


def problems(config: Config, engine: type[Engine]) -> Iterator[str]:
    """Yield a message for each reason why the run's engine could not report its experts."""
    if config.is_sft:
        yield "router_replay.mode=R3 needs sampled responses, and SFT has none. Drop it."
    if engine not in ENGINES:
        yield (
            "router_replay.mode=R3 needs the engine's experts, which only rollout.name=vllm and hf "
            "report, without rollout.server_urls. Use one of those, or R2."
        )
    if engine is not VllmEngine:
        return
    arguments = config.rollout.engine_kwargs.vllm
    for name, needed in VLLM_NEEDS.items():
        if arguments.get(name, needed) != needed:
            yield f"rollout.engine_kwargs.vllm.{name} is decided by router_replay.mode=R3. Drop it."
