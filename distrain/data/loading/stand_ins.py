"""Lets a `map` or a `transform` that reads labels run on rows that have none.

If it fails on the rows as they are, it is called several times with values from the training data in place of the
absent columns. Whatever comes out alike each time does not depend on them, and only that is kept.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distrain.errors import InputError
from distrain.schedule.plan import ceil_div
from distrain.trees import map_tensors

ARGUMENT = "<stand-ins>"  # where a `use` carries them, among its arguments
ROWS = 64


@dataclass(frozen=True)
class StandIns:
    """Columns of a few training rows, in the form that the function is given."""

    columns: dict[str, Any]
    rows: int

    def at(self, names: list[str], places: list[int]) -> dict[str, Any]:
        return {name: _picked(self.columns[name], places) for name in names}


class WithStandIns:
    """The function itself, wherever that works. Within `alike`, each call draws the same random numbers."""

    def __init__(
        self, function: Callable[[Any], Any], stand_ins: StandIns, alike: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._function, self._stand_ins, self._alike = function, stand_ins, alike

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, dict):
            return self._function(batch)
        absent = [name for name in self._stand_ins.columns if _is_absent(batch.get(name))]
        if not absent:
            return self._function(batch)
        try:
            return self._function(_copied(batch))
        except Exception as error:
            outputs = []
            with suppress(Exception):  # then the first error says more
                outputs = [self._call(batch, absent, places) for places in self._choices(_count_rows(batch))]
            if not outputs:
                raise
            if (kept := _common(outputs)) is None:
                raise InputError(
                    f"data: all that a map or transform gives depends on {' or '.join(absent)}, which this data "
                    f"lacks, and without that it raises {type(error).__name__}: {error}"
                ) from None
            return kept

    def _choices(self, rows: int) -> list[list[int]]:
        """Which stand-in each row gets, in each call. The fewer the rows, the more calls it takes to be sure."""
        count = self._stand_ins.rows
        shifts = range(1, 1 + min(count, ceil_div(ROWS, rows)))
        return [[0] * rows, *([(row + shift) % count for row in range(rows)] for shift in shifts)]

    def _call(self, batch: dict[str, Any], absent: list[str], places: list[int]) -> Any:
        with self._alike():
            return self._function(_copied(batch) | self._stand_ins.at(absent, places))


def _is_absent(column: Any) -> bool:
    return column is None or (isinstance(column, list) and all(value is None for value in column))


def _count_rows(column: Any) -> int:
    return _count_rows(next(iter(column.values()))) if isinstance(column, dict) else len(column)


def _picked(column: Any, places: list[int]) -> Any:
    if isinstance(column, dict):
        return {name: _picked(each, places) for name, each in column.items()}
    return column[places] if torch.is_tensor(column) else [copy.deepcopy(column[place]) for place in places]


def _copied(batch: dict[str, Any]) -> dict[str, Any]:
    """The function may change its input."""
    return dict(map_tensors(batch, torch.clone))


def _common(outputs: list[Any]) -> Any:
    """The first, without the entries in which any other differs. In a tuple, None takes their place."""
    first = outputs[0]
    if all(_same(first, other) for other in outputs[1:]):
        return first
    if isinstance(first, MutableMapping):
        for name in list(first):
            first[name] = _common([each.get(name) for each in outputs])
            if first[name] is None:
                del first[name]
        return first or None
    if isinstance(first, tuple):
        items = [_common(list(each)) for each in zip(*outputs, strict=False)]
        if any(item is not None for item in items):
            return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    return None


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if torch.is_tensor(a):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple):
        is_of_atoms = bool(a) and type(a[0]) in (int, str)
        return a == b if is_of_atoms else len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b or (a != a and b != b))
