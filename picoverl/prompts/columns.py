"""Row operations on a dataclass of columns, such as `data.Batch`, whatever fields it has.

A column is a tensor, an array, a list or a tuple with an entry for each row, or a dict of columns.
Any other value belongs to the whole, and is kept as it is.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from picoverl.protocols import Dataclass

T = TypeVar("T", bound=Dataclass)


def select(table: T, rows: Sequence[int]) -> T:
    index = torch.as_tensor(rows, dtype=torch.int64)

    def pick(column: Any) -> Any:
        if isinstance(column, list | tuple):
            return type(column)(column[row] for row in rows)
        if isinstance(column, np.ndarray):
            return column[index.numpy()]
        return column.index_select(0, index) if _is_tensor_column(column) else column

    return _map(table, pick)


def map_tensors(table: T, change: Callable[[Tensor], Tensor]) -> T:
    return _map(table, lambda column: change(column) if isinstance(column, Tensor) else column)


def _map(table: T, change: Callable[[Any], Any]) -> T:
    def visit(value: Any) -> Any:
        return {k: visit(x) for k, x in value.items()} if isinstance(value, dict) else change(value)

    return replace(table, **{f.name: visit(getattr(table, f.name)) for f in fields(table)})


def join(tables: Sequence[T], zero_where_absent: Collection[str] = ()) -> T:
    """Matrices are padded on the right. An entry that a dict lacks is NaN in those rows."""
    sizes = [len(getattr(table, fields(table)[0].name)) for table in tables]

    def joined(parts: list[Any], filler: float | None) -> Any:
        present: Any = next((part for part in parts if part is not None), None)
        if isinstance(present, dict):
            keys = sorted({key for part in parts for key in part or ()})
            return {key: joined([(x or {}).get(key) for x in parts], torch.nan) for key in keys}
        if filler is not None and _is_tensor_column(present):
            parts = [
                torch.full((size, *present.shape[1:]), filler) if part is None else part
                for part, size in zip(parts, sizes, strict=True)
            ]
        return None if any(part is None for part in parts) else _concatenate(parts)

    columns = {}
    for name in (field.name for field in fields(tables[0])):
        filler = 0.0 if name in zero_where_absent else None
        columns[name] = joined([getattr(table, name) for table in tables], filler)
    return replace(tables[0], **columns)


def _concatenate(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, list | tuple):
        return type(first)(itertools.chain(*parts))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if not _is_tensor_column(first):
        return first
    if first.dim() > 1:
        width, inner = max(part.shape[1] for part in parts), (0, 0) * (first.dim() - 2)
        parts = [F.pad(part, (*inner, 0, width - part.shape[1])) for part in parts]
    return torch.cat(parts)


def _is_tensor_column(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
