"""Takes a row or a batch of any shape apart into arrays and bytes, so that two can be compared.

Unlike `trees.map_leaves`, it looks into any object. The names and the order of the leaves go into stored fingerprints.
"""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from distrain.objects import attributes

Leaf = np.ndarray | bytes | str | None

_MAX_DEPTH = 8
_RECORD = 8  # a tuple of up to this many is a record, whose fields are judged one by one
_PRINTED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, enum.Enum)


def leaves(item: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Leaf]]:
    """Each leaf, with the name of its field, such as `['image']` or `[0].mask`. Arrays hold only numbers."""
    if item is None or isinstance(item, str | bytes):
        yield name, item
    elif isinstance(item, os.PathLike):
        yield name, os.fspath(item)
    elif isinstance(item, bytearray | memoryview):
        yield name, bytes(item)
    elif isinstance(item, _PRINTED):
        yield name, str(item)
    elif (array := _array(item)) is not None and array.dtype.kind in "biufc":
        yield name, np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
    elif depth < _MAX_DEPTH:
        for label, field in fields(item if array is None else array.tolist()):
            yield from leaves(field, name + label, depth + 1)


def fields(item: Any) -> list[tuple[str, Any]]:
    """What a container or a record holds, with how each is reached from it."""
    if not isinstance(item, Mapping) and callable(getattr(type(item), "to_dict", None)):  # as a graph has
        item = item.to_dict()
    if isinstance(item, Mapping):
        return sorted(((f"[{key!r}]", value) for key, value in item.items()), key=lambda field: field[0])
    if isinstance(item, list | tuple):
        return [(f"[{place}]", value) for place, value in enumerate(item)]
    if isinstance(item, set | frozenset):
        return fields(sorted(item, key=str))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(f".{field.name}", getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    if isinstance(item, int | str | bytes):  # too large for an array, or taken from one of text
        return [("", item if isinstance(item, bytes) else str(item))]
    return [(f".{name}", value) for name, value in sorted((attributes(item) or {}).items()) if name[0] != "_"]


def _array(item: Any) -> np.ndarray | None:
    if isinstance(item, torch.Tensor):
        return _from_tensor(item)
    if isinstance(item, list | tuple):
        if isinstance(item, tuple) and len(item) <= _RECORD:
            return None
        alike = len(set(map(type, item))) == 1 and type(item[0]) in (bool, int, float)
        return np.asarray(item) if alike else None
    if isinstance(item, bool | int | float | complex) or hasattr(type(item), "__array_interface__"):
        return np.asarray(item)
    if hasattr(type(item), "__array__"):
        with contextlib.suppress(TypeError, ValueError):
            return np.asarray(item)
    return None


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_nested:
        tensor = torch.cat([piece.flatten() for piece in tensor.unbind()])
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        tensor = torch.cat([sparse.indices().flatten(), sparse.values().flatten()])
    elif tensor.is_quantized:
        tensor = tensor.int_repr()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has only this one of the narrow types
        tensor = tensor.half()
    return tensor.numpy(force=True)
