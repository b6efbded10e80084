"""Recognises weights and tokenizers by their content, wherever they are and however they are split.

Checkpoints store these fingerprints. So nothing here may depend on a library's version, and a
change to a constant, or to what is hashed, would make every stored fingerprint wrong.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

WHOLE_BYTES = 2**30  # weights up to this size are read whole
PIECES = 8  # of each tensor of a larger model, evenly spaced from its first byte to its last
PIECE_BYTES = 2**13
BLOCK_BYTES = 2**22  # the most that is read at once
THREADS = 16  # a network disk answers many small reads at a time
TIED_HEAD = "lm_head.weight"

VOCABULARY_SAMPLE = 2048
# It meets the usual rules for case, accents, digits, white space and punctuation.
PROBE_TEXT = (
    "The quick brown fox's 1234567 + 89.01 = ?\n\n  def F(x):\r\n\treturn x**2  # I'LL SEE\n"
    "Caf\u00e9 cafe\u0301 \ufb01n \u0416\u0443\u043a \u4f60\u597d \U0001f642 "
)
_SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}


def of_values(values: Any) -> str:
    """Return the fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def of_tokenizer(tokenizer: Any) -> str:
    """Return the fingerprint of a vocabulary, and of the ids that some text gets.

    The tokenizer's files will not do, since each version of transformers writes them differently.
    """
    vocabulary = sorted((number, token) for token, number in tokenizer.get_vocab().items())
    stride = max(1, len(vocabulary) // VOCABULARY_SAMPLE)
    # Its own tokens, run together, bring out the order of its merges.
    own_text = "".join(token for _, token in vocabulary[::stride])
    own_text = own_text.replace("\u0120", " ").replace("\u2581", " ")  # two marks for a space
    ids = [tokenizer.encode(text, verbose=False) for text in (PROBE_TEXT, own_text)]
    return of_values([vocabulary, ids])


class _StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    size: int  # in bytes
    read: Callable[[int, int], bytes]  # takes an offset into the tensor, and a number of bytes


def of_weights(files: list[Path]) -> str:
    """Return the fingerprint of every tensor's name, type, shape and bytes.

    Of a large model it reads 64 KiB a tensor. That shows training in any layer, but it can miss an
    edit to a few rows of a matrix.
    """
    tensors: list[_StoredTensor] = []
    for file in files:
        tensors += _in_pickle(file) if file.suffix == ".bin" else _in_safetensors(file)
    is_small = sum(tensor.size for tensor in tensors) <= WHOLE_BYTES

    def digest(tensor: _StoredTensor) -> str:
        content = hashlib.sha256(json.dumps([tensor.dtype, tensor.shape]).encode())
        for offset, count in _spans(tensor.size, is_small):
            content.update(tensor.read(offset, count))
        return content.hexdigest()

    with ThreadPoolExecutor(THREADS) as threads:
        names = [tensor.name for tensor in tensors]
        digests = dict(zip(names, threads.map(digest, tensors), strict=True))
    if list(digests.values()).count(digests.get(TIED_HEAD, "")) > 1:
        del digests[TIED_HEAD]  # only some writers store this copy of the embeddings
    return of_values(digests)


def _spans(size: int, whole: bool) -> Iterator[tuple[int, int]]:
    """Yield the offset and the length of each part to read of a tensor of `size` bytes."""
    if whole or size <= PIECES * PIECE_BYTES:
        for offset in range(0, size, BLOCK_BYTES):
            yield offset, min(BLOCK_BYTES, size - offset)
    else:
        for piece in range(PIECES):
            yield piece * (size - PIECE_BYTES) // (PIECES - 1), PIECE_BYTES


def _in_safetensors(file: Path) -> Iterator[_StoredTensor]:
    """Yield tensors that are read by offset, as a memory map would fetch far more than is asked."""

    def read(start: int, offset: int, count: int) -> bytes:
        with file.open("rb", buffering=0) as stream:
            return os.pread(stream.fileno(), count, start + offset)

    header_bytes = int.from_bytes(read(0, 0, 8), "little")
    if header_bytes > file.stat().st_size:
        raise ValueError(f"{file.name} is not a safetensors file.")
    header = json.loads(read(8, 0, header_bytes))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        reader = partial(read, 8 + header_bytes + start)
        yield _StoredTensor(name, entry["dtype"], entry["shape"], end - start, reader)


def _in_pickle(file: Path) -> Iterator[_StoredTensor]:
    def read(tensor: torch.Tensor, offset: int, count: int) -> bytes:
        content = tensor.detach().reshape(-1).view(torch.uint8)
        return content[offset : offset + count].numpy().tobytes()

    state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    for name, tensor in state.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        dtype = _SAFETENSORS_TYPES.get(dtype, dtype)
        yield _StoredTensor(name, dtype, list(tensor.shape), tensor.nbytes, partial(read, tensor))
