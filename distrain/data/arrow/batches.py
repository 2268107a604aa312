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


@dataclass(frozen=True)
class _Layout:
    """Where the items at one depth of a column go."""

    pin: bool
    shapes: np.ndarray  # of each micro-batch's padded tensor
    counts: np.ndarray  # of real items in each micro-batch
    slots: np.ndarray | None = None  # each item's place in its flattened tensor; None while nothing needs padding
    nesting: tuple[np.ndarray, ...] = ()  # the lengths of the lists above

    def inside(self, sizes: np.ndarray) -> "_Layout":
        """One list deeper, given each list's length."""
        nesting = (*self.nesting, sizes)
        if self.slots is None and (not len(sizes) or sizes.min() == sizes.max()):
            width = int(sizes[0]) if len(sizes) else 0
            shapes = np.column_stack([self.shapes, np.full(len(self.shapes), width)])
            return _Layout(self.pin, shapes, self.counts * width, None, nesting)
        firsts, ends = np.cumsum(self.counts) - self.counts, np.concatenate([[0], np.cumsum(sizes)])
        widths = np.where(self.counts > 0, np.maximum.reduceat(np.append(sizes, 0), firsts), 0)
        slots = np.arange(len(sizes)) - np.repeat(firsts, self.counts) if self.slots is None else self.slots
        slots = np.repeat(slots * np.repeat(widths, self.counts) - ends[:-1], sizes) + np.arange(ends[-1])
        counts = ends[firsts + self.counts] - ends[firsts]
        return _Layout(self.pin, np.column_stack([self.shapes, widths]), counts, slots, nesting)


def cut(rows: pa.RecordBatch, sizes: list[int], pin: bool = False) -> list[dict[str, Any]]:
    """Batches of `sizes` rows, which share no memory with `rows`. The columns must be plain and without nulls."""
    counts = np.array(sizes)
    return _records(rows.schema.names, rows.columns, _Layout(pin, counts[:, None], counts))


def _records(names: list[str], arrays: list[pa.Array], layout: _Layout) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {}
    for name, array in zip(names, arrays, strict=True):
        inner, depth = layout, 1
        while is_list(array.type):
            sizes = lengths(array)
            key = f"{name}_length" if depth == 1 else f"{name}_length_{depth}"
            if key not in names and (depth == 1 or not types.is_fixed_size_list(array.type)):
                columns[key] = _tensors(sizes, inner)
            array, inner, depth = array.flatten(), inner.inside(sizes), depth + 1
        columns[name] = _values(array, inner)
    keys = [*names, *(key for key in columns if key not in names)]
    if not keys:
        return [{} for _ in layout.counts]
    return list(map(dict, map(zip, repeat(keys), zip(*(columns[key] for key in keys), strict=True))))


def _values(array: pa.Array, layout: _Layout) -> Any:
    if types.is_struct(array.type):
        return _records(array.type.names, array.flatten(), layout)
    if is_bytes(array.type):
        items = array.to_pylist()
        for sizes in (*reversed(layout.nesting), layout.shapes[:, 0]):
            items = [items[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]
        return items
    if types.is_null(array.type):  # the items of lists that are all empty
        array = array.cast(pa.float32())
    return _tensors(numbers(array), layout)


def _tensors(values: np.ndarray, layout: _Layout) -> Any:
    # NumPy does the copying: torch would wake its thread pool, from a thread that is not the training one.
    dtype = {"f": torch.float32, "b": torch.bool}.get(values.dtype.kind, torch.int64)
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
