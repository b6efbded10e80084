"""Routing replay: a mixture of experts reuses the experts that an earlier pass chose.

Otherwise rounding, or a small update, sends some tokens to other experts, and their ratios jump.
    R2  the update reuses the choices of the old policy's pass: https://arxiv.org/abs/2507.18071
    R3  both reuse those of the engine: https://arxiv.org/abs/2510.11370

Only the result of each router's `topk` is replaced, so the experts' weights keep their gradients.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from picoverl import distributed
from picoverl.engines.decoding import PrefillLayout, SharedPromptDecoder
from picoverl.errors import ConfigError
from picoverl.extensions.model_parallel.sharding import routers_of
from picoverl.forward.packing import Pack, prompt_key

# Takes a router's number and its own choice of experts, [tokens, k]. Returns the choice to use.
Choose = Callable[[int, Tensor], Tensor]

# The experts of some tokens, as [tokens, routers, k]. A prompt's are under (prompt, None), and a
# response's under (prompt, response). The keys are tokens, not rows, so a fork may edit the batch.
Key = tuple[bytes, bytes | None]
Routes = dict[Key, Tensor]


def attach(actor: Any, engine: Any, mode: str) -> None:
    """Make the actor replay routes, and under R3 make the built-in engine report them."""
    from_engine: Routes = {}
    if mode == "R3":
        if not actor.model.is_packed:
            raise ConfigError(
                "router_replay.mode=R3 needs the packed forward pass, which this model cannot "
                "take. Use R2."
            )
        recorder = Recorder(engine.meta_model)
        engine.make_decoder = functools.partial(RoutedDecoder, recorder, from_engine)

    replay = Replay(actor.model, from_engine)
    during_old_policy = replay.recording if mode == "R2" else replay.replaying
    actor.with_old_policy = during_old_policy()(actor.with_old_policy)
    actor.update = replay.updating()(actor.update)


# Intercepting the routers


def intercept(model: nn.Module, choose: Choose) -> None:
    """Pass the choice of each of the model's routers through `choose`."""

    def forward(number: int, router: Any, original_forward: Any, *arguments: Any) -> Any:
        with _ReplaceTopK(router, functools.partial(choose, number)):
            return original_forward(*arguments)

    for number, router in enumerate(routers_of(model)):
        intercepted = functools.partial(forward, number, router, router.forward)
        router.forward = torch.compiler.disable(intercepted)


class _ReplaceTopK(TorchFunctionMode):
    def __init__(self, router: Any, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.experts = len(router.weight)
        self.k = router.top_k
        self.choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        # Some routers have another `topk` first, which chooses among groups of experts.
        if scores.shape[-1] != self.experts or result.indices.shape[-1] != self.k:
            return result
        indices = self.choose(result.indices.view(-1, self.k)).view_as(result.indices)
        return type(result)((scores.gather(-1, indices), indices))


def _keys(prompt: Tensor, response_inputs: Tensor) -> tuple[Key, Key]:
    """Return the keys of a prompt and a response. No pass reads a response's last token."""
    return (prompt_key(prompt), None), (prompt_key(prompt), prompt_key(response_inputs))


def _store(routes: Routes, prompt: Tensor, response_inputs: Tensor, experts: Tensor) -> None:
    """Add the experts of one sample's input tokens, split where `Pack` splits the sample."""
    of_prompt, of_response = _keys(prompt, response_inputs)
    experts = experts.to("cpu", torch.int16)
    routes[of_prompt] = experts[: len(prompt) - 1].clone()
    routes[of_response] = experts[len(prompt) - 1 :].clone()


# In the actor


class Replay:
    """Records the choices of the actor's routers, and forces recorded choices on them."""

    def __init__(self, model: nn.Module, from_engine: Routes) -> None:
        self.from_engine = from_engine  # this rank's engine adds to it, under R3
        self.known: Routes = {}  # the same on all ranks
        self.is_replaying = False
        self.recorded: Routes | None = None  # this rank's, while it is recording

        # For this rank's tokens of the current micro-batch:
        self.forced: Tensor | None = None  # [tokens, routers, k]; -1 where no route is known
        self.chosen: list[Tensor] = []  # [tokens, k] for each router

        intercept(model, self._choose)
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward)

    @contextmanager
    def recording(self) -> Iterator[None]:
        recorded: Routes = {}
        self.recorded = recorded
        try:
            yield
        finally:
            self.recorded = None
        self.known = dict(distributed.gather_lists(list(recorded.items())))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        self.known.update(distributed.gather_lists(list(self.from_engine.items())))
        self.from_engine.clear()
        was_replaying = self.is_replaying  # an update may run the old policy's pass itself
        self.is_replaying = True
        try:
            yield
        finally:
            self.is_replaying = was_replaying
            self.forced = None

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Replay the routes for the last time."""
        with self.replaying():
            yield
        self.known = {}

    def _before_forward(self, _model: nn.Module, arguments: tuple[Pack, Any]) -> None:
        """Look up the pack's routes. They stay for the backward pass, which may recompute."""
        self.forced = None
        self.chosen = []
        if self.recorded is not None or not self.is_replaying or not self.known:
            return
        pack = arguments[0]
        example = next(iter(self.known.values()))
        forced = example.new_full((int(pack.row.lengths.sum()), *example.shape[1:]), -1)
        for prompt, response, places in pack.samples():
            of_prompt, of_response = _keys(prompt, response[:-1])
            if of_prompt in self.known and of_response in self.known:
                forced[places] = torch.cat([self.known[of_prompt], self.known[of_response]])
        self.forced = forced[pack.local_slice].to(pack.input_ids.device)

    def _choose(self, router: int, choice: Tensor) -> Tensor:
        if self.recorded is not None:
            self.chosen.append(choice)
        if self.forced is None:
            return choice
        forced = self.forced[:, router]
        return torch.where(forced < 0, choice, forced)

    def _after_forward(self, _model: nn.Module, arguments: tuple[Pack, Any], _output: Any) -> None:
        if self.recorded is None:
            return
        pack = arguments[0]
        chosen = torch.stack(self.chosen, 1).int()
        if pack.sp_size > 1:
            slices = [torch.empty_like(chosen) for _ in range(pack.sp_size)]
            dist.all_gather(slices, chosen, group=pack.mesh.group("sp"))
            chosen = torch.cat(slices)
        chosen = chosen.cpu()
        for prompt, response, places in pack.samples():
            _store(self.recorded, prompt, response[:-1], chosen[places])


# In the built-in engine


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
        chosen = torch.stack(self.chosen, 1).cpu()
        self.chosen.clear()
        return chosen


class RoutedDecoder(SharedPromptDecoder):
    """A decoder that adds the experts of each finished row to `routes`."""

    def __init__(self, recorder: Recorder, routes: Routes, *decoder_arguments: Any) -> None:
        super().__init__(*decoder_arguments)
        self.recorder = recorder
        self.routes = routes
        self.experts_of_prompt: dict[int, Tensor] = {}
        self.experts_of_row: list[list[Tensor]] = [[] for _ in self.prompt_of_row]

    def prefill(self, layout: PrefillLayout) -> Tensor:
        hidden = super().prefill(layout)
        chosen = self.recorder.take()
        for index, places in zip(layout.indices, layout.row.places(), strict=True):
            self.experts_of_prompt[index] = chosen[places]
        return hidden

    def advance(self, tokens: Tensor) -> Tensor:
        logits = super().advance(tokens)
        for experts, new in zip(self.experts_of_row, self.recorder.take().split(1), strict=True):
            experts.append(new)
        return logits

    def keep(self, is_live: Tensor) -> Tensor:
        for row in (~is_live).nonzero()[:, 0].tolist():
            index = int(self.prompt_of_row[row])
            response_inputs = self.tokens[row, : self.written].cpu()
            experts = torch.cat([self.experts_of_prompt[index], *self.experts_of_row[row]])
            _store(self.routes, self.prompts[index], response_inputs, experts)
        kept = super().keep(is_live)
        self.experts_of_row = [self.experts_of_row[row] for row in kept.tolist()]
        return kept
