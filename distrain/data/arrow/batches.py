"""Cuts a run of Arrow rows into micro-batches of tensors: each column is converted once, and handed out in slices."""

from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import types

from distrain.data.arrow.columns import lengths, numbers
from distrain.data.arrow.schemas import is_bytes, is_list

# BLAS may add in another order when its input starts off a 64-byte line. Where a micro-batch lies in its run
# depends on where reading began, so each must start on such a line for a resumed run to repeat bit for bit.
_LINE = 64
_DTYPES = {np.dtype("float32"): torch.float32, np.dtype("float64"): torch.float64, np.dtype("bool"): torch.bool}


@dataclass(frozen=True)
class _Layout:
    """Where the items at one depth of a column go."""

    pin: bool
    shapes: np.ndarray  # of each micro-batch's padded tensor
    counts: np.ndarray  # of real items in each micro-batch
    slots: np.ndarray | None = None  # each item's place in its flattened tensor; None while nothing needs padding
    nesting: tuple[np.ndarray, ...] = ()  # the lengths of the lists above
    nulls: tuple[np.ndarray | None, ...] = ()  # which of those lists are null, if any are

    def inside(self, sizes: np.ndarray, null_lists: np.ndarray | None) -> "_Layout":
        """One list deeper, given each list's length."""
        nesting, nulls = (*self.nesting, sizes), (*self.nulls, null_lists)
        if self.slots is None and (not len(sizes) or sizes.min() == sizes.max()):
            width = int(sizes[0]) if len(sizes) else 0
            shapes = np.column_stack([self.shapes, np.full(len(self.shapes), width)])
            return _Layout(self.pin, shapes, self.counts * width, None, nesting, nulls)
        firsts, ends = np.cumsum(self.counts) - self.counts, np.concatenate([[0], np.cumsum(sizes)])
        widths = np.where(self.counts > 0, np.maximum.reduceat(np.append(sizes, 0), firsts), 0)
        slots = np.arange(len(sizes)) - np.repeat(firsts, self.counts) if self.slots is None else self.slots
        slots = np.repeat(slots * np.repeat(widths, self.counts) - ends[:-1], sizes) + np.arange(ends[-1])
        counts = ends[firsts + self.counts] - ends[firsts]
        return _Layout(self.pin, np.column_stack([self.shapes, widths]), counts, slots, nesting, nulls)

    def holding(self, items: np.ndarray) -> np.ndarray:
        """The micro-batch that each of these items lies in."""
        return np.searchsorted(np.cumsum(self.counts), items, side="right")


def cut(rows: pa.RecordBatch, sizes: list[int], pin: bool = False) -> list[dict[str, Any]]:
    """Batches of `sizes` rows, which share no memory with `rows`. The columns must be as `conform` gives them."""
    counts = np.array(sizes)
    return _records(rows.schema.names, rows.columns, _Layout(pin, counts[:, None], counts))


def _records(names: list[str], arrays: list[pa.Array], layout: _Layout) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {}
    for name, array in zip(names, arrays, strict=True):
        inner, depth, with_nulls = layout, 1, set[int]()
        while is_list(array.type):
            sizes = lengths(array)
            key = f"{name}_length" if depth == 1 else f"{name}_length_{depth}"
            if key not in names and (depth == 1 or not types.is_fixed_size_list(array.type)):
                columns[key] = _tensors(sizes, inner)
            null_lists = _null_places(array) if array.null_count else None
            if null_lists is not None:
                with_nulls.update(inner.holding(null_lists).tolist())
            array, inner, depth = array.flatten(), inner.inside(sizes, null_lists), depth + 1
        columns[name] = _values(array, inner, with_nulls)
    keys = [*names, *(key for key in columns if key not in names)]
    if not keys:
        return [{} for _ in layout.counts]
    return list(map(dict, map(zip, repeat(keys), zip(*(columns[key] for key in keys), strict=True))))


def _null_places(array: pa.Array) -> np.ndarray:
    return np.flatnonzero(numbers(array.is_null()))


def _values(array: pa.Array, layout: _Layout, with_nulls: set[int]) -> Any:
    """Each micro-batch's values. Numbers are a tensor, but lists where they have a null or lie in a null list."""
    if types.is_struct(array.type):
        return _records(array.type.names, array.flatten(), layout)
    if is_bytes(array.type):
        return _lists(array, layout)
    if array.null_count:
        with_nulls = with_nulls.union(layout.holding(_null_places(array)).tolist())
    if types.is_null(array.type):  # as the items of lists that are all empty are
        array = array.cast(pa.float32())
    pieces = _tensors(numbers(array), layout)
    if with_nulls:
        if types.is_temporal(array.type):
            array = array.view(pa.type_for_alias(f"int{array.type.bit_width}"))
        lists = _lists(array, layout)
        for index in with_nulls:
            pieces[index] = lists[index]
    return pieces


def _lists(array: pa.Array, layout: _Layout) -> list[Any]:
    items = array.to_pylist()
    for sizes, nulls in (*reversed(list(zip(layout.nesting, layout.nulls, strict=True))), (layout.shapes[:, 0], None)):
        items = [items[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]
        if nulls is not None:
            for index in nulls.tolist():
                items[index] = None
    return items


def _tensors(values: np.ndarray, layout: _Layout) -> Any:
    # NumPy does the copying: torch would wake its thread pool, from a thread that is not the training one.
    dtype = _DTYPES.get(values.dtype, torch.int64)
    if layout.slots is None:
        sizes = layout.shapes[:, 0]
        whole = torch.empty((sizes.sum(), *layout.shapes[0, 1:]), dtype=dtype, device="cpu", pin_memory=layout.pin)
        whole.numpy().reshape(-1)[:] = values
        # Unlike those of split(), these slices do not share a version counter, so one may be changed in place
        # while autograd still needs another.
        pieces = list(whole.unsafe_split_with_sizes(sizes.tolist()))
        if not layout.pin:
            starts = (np.cumsum(layout.counts) - layout.counts) * dtype.itemsize
            for index in np.flatnonzero(starts % _LINE).tolist():
                pieces[index] = pieces[index].clone()
        return pieces
    room = -(-layout.shapes.prod(axis=1) // _LINE) * _LINE
    whole = torch.empty(int(room.sum()), dtype=dtype, device="cpu", pin_memory=layout.pin)
    flat = whole.numpy()
    flat.fill(0)
    flat[np.repeat(np.cumsum(room) - room, layout.counts) + layout.slots] = values
    spans = np.column_stack([layout.shapes.prod(axis=1), room - layout.shapes.prod(axis=1)])
    filled = whole.unsafe_split_with_sizes(spans.reshape(-1).tolist())[::2]
    return [piece.view(shape) for piece, shape in zip(filled, layout.shapes.tolist(), strict=True)]
