"""Routing replay: a pass of a mixture of experts uses the experts that an earlier pass chose.

Rounding, or a small update, otherwise sends some tokens to other experts, and their ratios jump.
R2: https://arxiv.org/abs/2507.18071. R3: https://arxiv.org/abs/2510.11370

Only the router's `topk` is replaced, so the experts' shares and their gradients stay as they are.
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
from picoverl.errors import ConfigError
from picoverl.forward.packing import Pack, prompt_key
from picoverl.extensions.model_parallel.sharding import routers_of

Choose = Callable[[int, Tensor], Tensor]  # from a router's number and its own choice, [tokens, k]
Routes = dict[tuple[bytes, bytes | None], Tensor]  # [tokens, routers, k]; see `entries`

# What the built-in engine of this process has chosen, until the actor takes it.
reported: Routes = {}


class _Choosing(TorchFunctionMode):
    def __init__(self, router: Any, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.experts, self.k, self.choose = len(router.weight), router.top_k, choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_choice = func in (torch.topk, Tensor.topk) and args[0].shape[-1] == self.experts
        if not (is_choice and result.indices.shape[-1] == self.k):  # some choose groups first
            return result
        indices = self.choose(result.indices.view(-1, self.k)).view_as(result.indices)
        return type(result)((args[0].gather(-1, indices), indices))


def intercept(model: nn.Module, choose: Choose) -> None:
    def forward(number: int, router: Any, own: Any, *arguments: Any) -> Any:
        with _Choosing(router, functools.partial(choose, number)):
            return own(*arguments)

    for number, router in enumerate(routers_of(model)):
        own = functools.partial(forward, number, router, router.forward)
        router.forward = torch.compiler.disable(own)


def entries(prompt: Tensor, fed: Tensor, routes: Tensor) -> Routes:
    """`fed` is a response less its last token, which no pass reads. A prompt's are kept once."""
    parts = routes.to("cpu", torch.int16).split([len(prompt) - 1, len(fed) + 1])
    return {key: part.clone() for key, part in zip(_keys(prompt, fed), parts, strict=True)}


def _keys(prompt: Tensor, fed: Tensor) -> list[tuple[bytes, bytes | None]]:
    return [(prompt_key(prompt), None), (prompt_key(prompt), prompt_key(fed))]


class Replay:
    """For the actor's model. Routes are kept by their tokens, so a fork may edit the batch."""

    def __init__(self, model: Any, mode: str) -> None:
        self.mode, self.known = mode, Routes()
        self.is_replaying = False
        self.recorded: Routes | None = None
        self.forced: Tensor | None = None  # for this rank's tokens; -1 where none is known
        self.chosen: list[Tensor] = []
        if mode == "R3" and not model.is_packed:
            raise ConfigError("router_replay.mode=R3 needs a model that takes the packed pass.")
        if mode != "disabled":
            intercept(model, self._choose)
            model.register_forward_pre_hook(self._before)
            model.register_forward_hook(self._after)

    @contextmanager
    def old_policy(self) -> Iterator[None]:
        if self.mode != "R2":
            with self._replaying():
                yield
            return
        self.recorded = recorded = Routes()
        try:
            yield
        finally:
            self.recorded = None
        self.known = dict(distributed.gather_lists(list(recorded.items())))

    @contextmanager
    def update(self) -> Iterator[None]:
        with self._replaying():
            yield
        self.known = {}

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        if self.mode == "R3":
            self.known |= distributed.gather_lists(list(reported.items()))
            reported.clear()
        before, self.is_replaying = self.is_replaying, True
        try:
            yield
        finally:
            self.is_replaying, self.forced = before, None

    def _before(self, _model: Any, arguments: tuple[Pack, Any]) -> None:
        """What it sets stays for the backward pass, which may run the routers again."""
        pack, self.forced, self.chosen = arguments[0], None, []
        if not (self.is_replaying and self.known) or self.recorded is not None:
            return
        any_routes = next(iter(self.known.values()))
        row = any_routes.new_full((pack.input_ids.numel() * pack.parts, *any_routes.shape[1:]), -1)
        for prompt, response, places in pack.samples():
            if all(key in self.known for key in _keys(prompt, response[:-1])):
                row[places] = torch.cat([self.known[key] for key in _keys(prompt, response[:-1])])
        self.forced = row.chunk(pack.parts)[pack.part].to(pack.input_ids.device)

    def _choose(self, number: int, own: Tensor) -> Tensor:
        if self.recorded is not None:
            self.chosen.append(own)
        if self.forced is None:
            return own
        return torch.where(self.forced[:, number] < 0, own, self.forced[:, number])

    def _after(self, _model: Any, arguments: tuple[Pack, Any], _outputs: Any) -> None:
        if self.recorded is None:
            return
        pack, own = arguments[0], torch.stack(self.chosen, 1).int()
        slices = [torch.empty_like(own) for _ in range(pack.parts)] if pack.parts > 1 else [own]
        if pack.parts > 1:
            dist.all_gather(slices, own, group=pack.mesh.group("sp"))
        row = torch.cat(slices).cpu()
        for prompt, response, places in pack.samples():
            self.recorded |= entries(prompt, response[:-1], row[places])
