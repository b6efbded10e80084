"""Save and restore objects with a `state_dict`, such as a sampler or a replay buffer.

A state may hold numbers, text, None, lists, tuples, sets, deques, dicts, tensors, NumPy arrays,
batches and prompts. It is stored as JSON and safetensors, so loading it runs no code. Only rank 0
writes it, so it must be the same on every rank, as anything that is computed from the batch is.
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

JSON_FILE = "stateful.json"
TENSOR_FILE = "stateful.safetensors"
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Snapshot:
    """A deep copy of some objects' states. `records` lists the dataclasses that they may hold."""

    def __init__(self, objects: Mapping[str, Stateful], records: Sequence[type]) -> None:
        self.records = {record.__name__: record for record in records}
        self.tensors: dict[str, Tensor] = {}
        self.trees: dict[str, Any] = {}  # each object's state as JSON, which refers to `tensors`
        for name, stateful in objects.items():
            self.trees[name] = self._encode(stateful.state_dict(), name)

    @classmethod
    def read(cls, folder: Path, records: Sequence[type]) -> "Snapshot":
        snapshot = cls({}, records)
        if (folder / JSON_FILE).exists():
            snapshot.trees = json.loads((folder / JSON_FILE).read_text())
        if (folder / TENSOR_FILE).exists():
            snapshot.tensors = load_file(folder / TENSOR_FILE)
        return snapshot

    def write(self, folder: Path) -> None:
        (folder / JSON_FILE).write_text(json.dumps(self.trees))
        if self.tensors:
            save_file(self.tensors, folder / TENSOR_FILE)

    def restore(self, objects: Mapping[str, Stateful]) -> None:
        """Load each object's state. An object that the snapshot lacks is left as it is."""
        for name, stateful in objects.items():
            if name in self.trees:
                stateful.load_state_dict(self._decode(self.trees[name]))

    def _encode(self, value: Any, owner: str) -> Any:
        """Return a scalar as it is, and anything else as a list that starts with its type."""
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            return ["tensor", self._add_tensor(value)]
        if isinstance(value, np.ndarray):
            return ["array", self._add_tensor(torch.as_tensor(value))]
        if isinstance(value, deque):
            return ["deque", self._encode(list(value), owner), value.maxlen]
        # A defaultdict is refused, since its factory is code.
        if isinstance(value, dict) and not isinstance(value, defaultdict):
            pairs = self._encode(list(map(list, value.items())), owner)
            return ["Counter" if isinstance(value, Counter) else "dict", pairs]

        kind = type(value).__name__
        if kind in _COLLECTIONS:
            return [kind, *(self._encode(item, owner) for item in value)]
        if is_dataclass(value) and kind in self.records:
            by_name = {field.name: getattr(value, field.name) for field in fields(value)}
            return [kind, self._encode(by_name, owner)]
        raise ConfigError(
            f"The state of {owner} holds a {kind}, which a checkpoint cannot store. "
            "Have its state_dict return plain values and tensors."
        )

    def _add_tensor(self, tensor: Tensor) -> str:
        key = str(len(self.tensors))
        contiguous = torch.contiguous_format
        self.tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=contiguous)
        return key

    def _decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind = node[0]
        items = [self._decode(item) for item in node[1:]]
        if kind == "tensor":
            return self.tensors[items[0]]
        if kind == "array":
            return self.tensors[items[0]].numpy()
        if kind == "deque":
            return deque(items[0], maxlen=items[1])
        if kind == "dict":
            return dict(items[0])
        if kind == "Counter":
            return Counter(dict(items[0]))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](items)
        return self.records[kind](**items[0])


@contextmanager
def rolled_back_on_failure(
    objects: Mapping[str, Stateful], records: Sequence[type]
) -> Iterator[None]:
    """Restore the objects' states if the block raises, so that a half-done step is not saved."""
    before = Snapshot(objects, records)
    try:
        yield
    except BaseException:
        before.restore(objects)
        raise
