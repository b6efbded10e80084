"""Reads and writes a Hugging Face folder's weights a few tensors at a time.

Files and models do not always agree on names and shapes: a model may hold all its experts in one
tensor, and its files one tensor for each. transformers has the rules, and these functions use them.
"""

import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import cached_file

Weights = Iterator[tuple[str, Tensor]]
Readers = dict[str, Callable[[], Tensor]]

FILE_BYTES = 2 * 10**9  # about the most that an export holds in memory


def find(path: str, name: str) -> Path | None:
    """A file of a local folder or of a model on the hub."""
    found = cached_file(path, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def readers(path: str, names: tuple[str, ...]) -> Readers:
    """A function for each tensor in the first of these files, or sets of files, that exists."""
    for name in names:
        if file := find(path, name):
            return _readers_of(file)
        if index := find(path, f"{name}.index.json"):
            found: Readers = {}
            for part in sorted(set(json.loads(index.read_text())["weight_map"].values())):
                if (file := find(path, part)) is None:
                    raise OSError(f"It has no {part}.")
                found |= _readers_of(file)
            return found
    raise OSError(f"It has no {names[0]}.")


def _readers_of(file: Path) -> Readers:
    """Tensors are mapped from the file, so only the parts that are used are ever read."""
    if file.suffix == ".bin":
        state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
        return {key: functools.partial(state.__getitem__, key) for key in state}

    def read(key: str) -> Tensor:
        with safe_open(file, "pt") as handle:
            tensor: Tensor = handle.get_tensor(key)
        return tensor

    return {key: functools.partial(read, key) for key in safe_open(file, "pt").keys()}  # noqa: SIM118


def read(path: str, model: Any) -> Weights:
    """The weights at `path` under the names of `model`, which may be empty. Tied ones come once."""
    wanted = model.state_dict(keep_vars=True)
    first_copy: dict[int, Tensor] = {}
    tied = {id(p) for name, p in wanted.items() if name in model.all_tied_weights_keys}
    missing = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, tensor in _as_the_model_has_them(path, model):
        if tensor.shape != wanted[name].shape:
            shapes = f"{list(tensor.shape)}, and its config asks for {list(wanted[name].shape)}"
            raise ValueError(f"Its {name} has the shape {shapes}.")
        identity = id(wanted[name])
        if identity in first_copy:
            if not torch.equal(first_copy[identity], tensor):
                raise ValueError(f"Its config ties {name} to another tensor, but they differ.")
            continue
        if identity in tied:
            first_copy[identity] = tensor
        missing.pop(identity, None)
        yield name, tensor
    if missing:  # these would be random numbers
        raise ValueError(f"Its weights lack {', '.join(sorted(missing.values())[:3])}.")


def stored_at(path: str) -> Readers:
    """A model's tensors. Those in MXFP4, as gpt-oss's experts are, come unpacked."""
    stored = readers(path, ("model.safetensors", "pytorch_model.bin"))
    for name in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        if f"{name}_scales" in stored:
            parts = (stored.pop(f"{name}_{part}") for part in ("blocks", "scales"))
            stored[name] = functools.partial(_unpacked, *parts)
    return stored


def _unpacked(blocks: Callable[[], Tensor], scales: Callable[[], Tensor]) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks(), scales())


class _Names:
    """transformers' rules for the stored names of a model's tensors."""

    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self.renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]
        self.prefix, self.wanted = model.base_model_prefix, model.state_dict(keep_vars=True)

    def in_model(self, key: str) -> tuple[str | None, str | None]:
        """The model's name for it, if any, and a converter's pattern if it needs converting."""
        for rules in ((self.renamings, self.converters), ([], [])):
            name, pattern = conversion.rename_source_key(key, *rules, self.prefix, self.wanted)
            if name in self.wanted:
                return name, pattern
        return None, None

    def renamed(self, key: str) -> str:
        return conversion.rename_source_key(key, self.renamings, [])[0].removeprefix(
            f"{self.prefix}."
        )


def _as_the_model_has_them(path: str, model: Any) -> Weights:
    names, stored = _Names(model), stored_at(path)
    pending: dict[str, Any] = {}  # tensors that are made of several stored ones
    for key in sorted(stored, key=conversion.dot_natural_key):  # expert 2 before expert 10
        name, pattern = names.in_model(key)
        if name is None:
            continue  # a tower or a head that this model does not have
        if pattern is None:
            yield name, stored[key]()
            continue
        if name not in pending:
            rule = next(each for each in names.converters if pattern in each.source_patterns)
            pending[name] = copy.deepcopy(rule)
        pending[name].add_tensor(name, key, pattern, stored[key])
    for name, rule in pending.items():
        for target, made in rule.convert(name, model=model, config=model.config).items():
            yield target, made[0] if isinstance(made, list) else made


def block_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name


def as_stored(weights: Iterable[tuple[str, Tensor]], model: Any) -> Weights:
    """The inverse of `read`, a block at a time. vLLM expects the stored names, as files do."""
    if not get_model_conversion_mapping(model, add_legacy=False):
        yield from weights
        return
    for _, block in itertools.groupby(weights, key=lambda pair: block_of(pair[0])):
        yield from conversion.revert_weight_conversion(model, dict(block)).items()


def in_place_of(stored: Readers, original: Any, weights: Weights, model: Any) -> Weights:
    """The `stored` tensors, with the `weights` of `model` in the place of those of `original`.

    Each gets the name or names that it was stored under. What neither model has stays as it is.
    """
    names, own = _Names(original), model.state_dict(keep_vars=True)
    keys_of: dict[int, list[str]] = {}  # by a tensor's identity, as a tied one has several names
    converted, untouched = {}, []
    for key in stored:
        name, pattern = names.in_model(key)
        if name is None:
            untouched.append(key)
        elif pattern:
            converted[names.renamed(key)] = key
        elif name in own:
            keys_of.setdefault(id(own[name]), []).append(key)
    for _, block in itertools.groupby(weights, key=lambda pair: block_of(pair[0])):
        others = []
        for name, tensor in block:
            if name in own and id(own[name]) in keys_of:
                yield from ((key, tensor) for key in keys_of.pop(id(own[name])))
            elif name in own:
                others.append((name, tensor))
        for name, tensor in as_stored(others, model):
            yield converted.get(names.renamed(name), name), tensor
    for key in itertools.chain(untouched, *keys_of.values()):  # the latter are buffers
        yield key, stored[key]()


def exactly_those_of(model: Any, weights: Weights) -> Weights:
    """For an engine. vLLM only warns of a tensor that was left out, and keeps the old one."""
    missing = set(model.state_dict())
    for name, tensor in weights:
        if name not in missing:
            raise RuntimeError(f"The engine was sent an unknown tensor, {name}.")
        missing.remove(name)
        yield name, tensor
    if missing:
        raise RuntimeError(f"The engine was not sent {sorted(missing)}.")


def write(folder: Path, weights: Weights) -> None:
    """One model.safetensors, or several numbered files and their index."""
    held: dict[str, Tensor] = {}
    names_by_file: list[list[str]] = []
    held_bytes = total_bytes = 0

    def flush() -> None:
        save_file(held, folder / f"{len(names_by_file)}.part", metadata={"format": "pt"})
        names_by_file.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and held_bytes + tensor.nbytes > FILE_BYTES:
            flush()
            held_bytes = 0
        # A copy, since safetensors refuses tensors that share their memory.
        held[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        held_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    count, file_of = len(names_by_file), dict[str, str]()
    for index, names in enumerate(names_by_file):
        file = f"model-{index + 1:05}-of-{count:05}" if count > 1 else "model"
        (folder / f"{index}.part").rename(folder / f"{file}.safetensors")
        file_of |= dict.fromkeys(names, f"{file}.safetensors")
    if count > 1:
        listing = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=1))
