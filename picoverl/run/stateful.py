"""Objects whose state goes into checkpoints, such as a sampler or a replay buffer.

A state is made of numbers, text, None, lists, tuples, sets, deques, dicts, tensors, NumPy arrays
and the run's own records. It is stored as JSON and safetensors, so loading it runs no code. It
must be the same on every rank, as whatever is worked out from the batch is.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from picoverl.errors import ConfigError

TREE, TENSORS = "stateful.json", "stateful.safetensors"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Snapshot:
    """A copy of the objects' states. `records` are the dataclasses that those may hold."""

    def __init__(self, objects: Mapping[str, Stateful], records: Sequence[type]) -> None:
        self.records = {each.__name__: each for each in records}
        self.tensors: dict[str, Tensor] = {}
        self.trees = {name: self._encode(x.state_dict(), name) for name, x in objects.items()}

    @classmethod
    def read(cls, folder: Path, records: Sequence[type]) -> "Snapshot":
        snapshot = cls({}, records)
        if (folder / TREE).exists():
            snapshot.trees = json.loads((folder / TREE).read_text())
        if (folder / TENSORS).exists():
            snapshot.tensors = load_file(folder / TENSORS)
        return snapshot

    def write(self, folder: Path) -> None:
        (folder / TREE).write_text(json.dumps(self.trees))
        if self.tensors:
            save_file(self.tensors, folder / TENSORS)

    def restore(self, objects: Mapping[str, Stateful]) -> None:
        """An object that has no entry starts fresh."""
        for name, each in objects.items():
            if name in self.trees:
                each.load_state_dict(self._decode(self.trees[name]))

    def _encode(self, value: Any, owner: str) -> Any:
        """A scalar is itself, and anything else a list that starts with its kind."""
        value = value.item() if isinstance(value, np.generic) else value
        kind = type(value).__name__
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor | np.ndarray):
            key, tensor = str(len(self.tensors)), torch.as_tensor(value).detach()
            self.tensors[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return ["tensor" if isinstance(value, Tensor) else "array", key]
        if isinstance(value, deque):
            return ["deque", self._encode(list(value), owner), value.maxlen]
        if isinstance(value, dict) and not isinstance(value, defaultdict):
            kind = "Counter" if isinstance(value, Counter) else "dict"
            return [kind, self._encode([list(pair) for pair in value.items()], owner)]
        if kind in _SEQUENCES:
            return [kind, *(self._encode(each, owner) for each in value)]
        if is_dataclass(value) and kind in self.records:
            columns = {field.name: getattr(value, field.name) for field in fields(value)}
            return [kind, self._encode(columns, owner)]
        raise ConfigError(
            f"The state of {owner} holds a {kind}, which a checkpoint cannot. "
            "Have its state_dict give plain values and tensors."
        )

    def _decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *items = node
        if kind in ("tensor", "array"):
            return self.tensors[items[0]] if kind == "tensor" else self.tensors[items[0]].numpy()
        items = [self._decode(each) for each in items]
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](items)
        if kind == "deque":
            return deque(*items)
        if kind in ("dict", "Counter"):
            return dict(items[0]) if kind == "dict" else Counter(dict(items[0]))
        return self.records[kind](**items[0])


@contextmanager
def rolled_back_on_failure(objects: Mapping[str, Stateful], records: Sequence[type]) -> Iterator[None]:
    """Around a step. If that is cut short, what gets saved is the state from before it."""
    before = Snapshot(objects, records)
    try:
        yield
    except BaseException:
        before.restore(objects)
        raise
