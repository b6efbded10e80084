"""Requests to a `vllm.LLM`, through its own step loop, so that new ones can join running ones."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from picoverl import interrupt
from picoverl.engines.stop_strings import StopStrings
from picoverl.media import store

STEPS_BETWEEN_CHECKS = 32  # for a signal, for stop strings, and for tools that have answered
_names = map(str, itertools.count())


class Request(Protocol):
    @property
    def prompt_ids(self) -> Tensor: ...
    @property
    def max_tokens(self) -> int: ...
    @property
    def seed(self) -> int: ...


class Sampling(Protocol):
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...


def parameters(request: Request, sampling: Sampling, stop_ids: Collection[int]) -> dict[str, Any]:
    return {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "ignore_eos": True,  # stop at our ids, and at none of vLLM's choosing
        "stop_token_ids": list(stop_ids),
        "logprobs": 0,  # the sampled token's alone
    }


class VllmRequests:
    """`group` is that of a tensor-parallel engine, whose ranks must heed a signal together."""

    def __init__(
        self, llm: Any, stop_strings: StopStrings, group: torch.distributed.ProcessGroup | None
    ) -> None:
        self.engine, self.stop_strings, self.group = llm.llm_engine, stop_strings, group
        self.running: dict[tuple[int, int], str] = {}  # by seed, and a count among equal seeds

    def complete(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: Collection[int], wait: bool
    ) -> list[tuple[Tensor, Tensor, bool] | None]:
        """Ids, log-probabilities and whether it was cut off. Unless told to `wait`, it soon comes
        back, with None for those that go on running and must be asked for again."""
        seen, keys = Counter[int](), []
        for request in requests:
            seen[request.seed] += 1
            keys.append((request.seed, seen[request.seed]))
            if keys[-1] not in self.running:
                self.running[keys[-1]] = self._add(request, sampling, stop_ids)
        finished: dict[str, Any] = {}
        try:
            while self.engine.has_unfinished_requests():
                finished |= self._some_steps()
                if not wait:
                    break
        except BaseException:
            self.engine.abort_request(list(self.running.values()))
            self.running.clear()
            raise
        results = [finished.get(self.running[key]) for key in keys]
        self.running = {key: x for key, x in self.running.items() if x not in finished}
        return results

    def _add(self, request: Request, sampling: Sampling, stop_ids: Collection[int]) -> str:
        from vllm.sampling_params import RequestOutputKind as Kind
        from vllm.sampling_params import SamplingParams

        own = SamplingParams(
            **parameters(request, sampling, stop_ids),
            flat_logprobs=True,  # not a dict for each token
            detokenize=False,
            output_kind=Kind.CUMULATIVE if self.stop_strings.texts else Kind.FINAL_ONLY,
        )
        renderer, ids = self.engine.renderer, request.prompt_ids
        if store.is_marked(ids):
            from picoverl.engines import vllm_media

            rendered = vllm_media.rendered(renderer, ids)
        else:
            (rendered,) = renderer.render_cmpl([{"prompt_token_ids": ids.tolist()}])
        self.engine.add_request(name := next(_names), rendered, own)
        return name

    def _some_steps(self) -> dict[str, tuple[Tensor, Tensor, bool]]:
        if self.group:
            interrupt.check_within(self.group)
        latest: dict[str, Any] = {}
        for _ in range(STEPS_BETWEEN_CHECKS):
            if self.engine.has_unfinished_requests():
                latest |= {each.request_id: each.outputs[0] for each in self.engine.step()}
        finished = {}
        for name, output in latest.items():
            if output.finish_reason not in ("stop", "length", None):
                raise RuntimeError(f"vLLM ended a request with: {output.finish_reason}.")
            if output.finish_reason is None:
                if not self.stop_strings.are_in_the_last(STEPS_BETWEEN_CHECKS, output.token_ids):
                    continue
                self.engine.abort_request([name])
            ids, log_probs = torch.tensor(output.token_ids), torch.tensor(output.logprobs.logprobs)
            finished[name] = (ids, log_probs, output.finish_reason == "length")
        return finished
