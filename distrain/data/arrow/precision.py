"""Judges whether float32 keeps a table's numbers apart.

The judgement is of the whole table: a stretch of a sorted column has too narrow a range to go by.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from distrain.data.arrow.columns import numbers, stored_leaves
from distrain.data.arrow.options import DEFAULTS, ReadOptions
from distrain.data.arrow.schemas import is_number, leaf_types
from distrain.errors import InputError

_EXACT = 2**24  # up to here, float32 holds every whole number
_KEPT = 4096  # values beyond that, of each column
_MAX_ERROR = 1 / 500  # of the range, which is as coarse as 8 bits
_NOISE = 1e-12  # of the values: a range below this is float64's own rounding
_MAX_MERGED = 0.01  # of distinct whole numbers; amounts of money merge by chance, but far more rarely
_UNIX_SECONDS = (8e8, 2.2e9)  # 1995 to 2039


class PrecisionCheck:
    """What rounding to float32 does to the columns of `schema`. `add` some or all rows as stored, and then `check`."""

    def __init__(self, schema: pa.Schema, options: ReadOptions = DEFAULTS) -> None:
        self.names = set() if options.raw else _float32_leaves(schema) - set(options.dtypes)
        self._columns = {column.name for column in schema if self.names & _float32_leaves([column])}
        self._seen: dict[str, _Rounding] = defaultdict(_Rounding)

    def add(self, batch: pa.RecordBatch) -> None:
        for column, stored in zip(batch.schema.names, batch.columns, strict=True):
            if column not in self._columns:
                continue
            for name, values in stored_leaves(column, stored).items():
                if name in self.names and is_number(values.type) and values.type != pa.float32():
                    self._seen[name].add(numbers(values.drop_null()).astype(np.float64, copy=False))

    def add_bounds(self, name: str, low: float, high: float) -> None:
        """Take in the range of rows that were not read, by the dotted name of their column."""
        if name in self._seen:
            self._seen[name].add(np.array([low, high]))

    def check(self, where: object) -> None:
        for name, rounding in self._seen.items():
            if loss := rounding.loss():
                raise InputError(
                    f"{where}: column {name} {loss}: float32 turns {rounding.worst!r} into "
                    f"{float(np.float32(rounding.worst))!r}; set data.dtypes={{{name}: float64}} "
                    "to keep the values, or float32 to round them"
                )


def _float32_leaves(columns: Iterable[pa.Field]) -> set[str]:
    return {name for column in columns for name, kind in leaf_types(column.name, column.type) if kind == pa.float32()}


@dataclass
class _Rounding:
    """What has been seen of one column's finite values."""

    low: float = np.inf
    high: float = -np.inf
    error: float = 0.0
    worst: float = 0.0  # the value with that error
    nonzero: int = 0
    inexact: int = 0  # values beyond `_EXACT`
    large: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the first of those

    def add(self, values: np.ndarray) -> None:
        values = values[np.abs(values) <= np.finfo(np.float32).max]
        if not len(values):
            return
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        errors = np.abs(values - values.astype(np.float32))
        if errors.max() > self.error:
            self.error, self.worst = errors.max(), float(values[errors.argmax()])
        large = values[np.abs(values) > _EXACT]
        self.nonzero += int(np.count_nonzero(values))
        self.inexact += len(large)
        self.large = np.concatenate([self.large, large[: _KEPT - len(self.large)]])

    @property
    def is_whole(self) -> bool:
        return len(self.large) > 0 and bool(np.all(self.large % 1 == 0))

    def loss(self) -> str | None:
        """What would be lost, if anything."""
        if not self.error:
            return None
        if self._are_unix_times():
            return "seems to hold Unix times"
        distinct = np.unique(self.large)
        if self.is_whole and len(np.unique(distinct.astype(np.float32))) < (1 - _MAX_MERGED) * len(distinct):
            return "holds whole numbers that would become equal"
        spread = self.high - self.low
        if spread > _NOISE * abs(self.worst) and self.error > _MAX_ERROR * spread:
            return f"spans only {spread:.3g}"
        return None

    def _are_unix_times(self) -> bool:
        """In seconds, or in any finer unit. Zeros may stand for times that are not known."""
        if 2 * self.inexact <= self.nonzero:
            return False
        first, last = _UNIX_SECONDS
        shares = (np.mean((first * unit < self.large) & (self.large < last * unit)) for unit in (1, 1e3, 1e6, 1e9))
        return bool(max(shares) > 0.95)
