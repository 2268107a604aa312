"""The validation rows of `data.valid: 0.1`, as a table of their own."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distrain.data.arrow.columns import take
from distrain.data.arrow.table import Table
from distrain.data.sampling.selection import Split


class HeldOutTable(Table):
    """The validation rows that a split takes from another table."""

    def __init__(self, whole: Table, split: Split) -> None:
        counts = np.diff(split.before(whole.starts))
        self._whole, self._split, self._blocks = whole, split, np.flatnonzero(counts)
        sizes = np.ceil(whole.sizes * (counts / np.diff(whole.starts)))[self._blocks].tolist()
        super().__init__(whole.schema, counts[self._blocks].tolist(), sizes, f"{whole.digest} {split!r}")

    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        block = int(self._blocks[block])
        return self._thinned(self._whole.read(block, column), int(self._whole.starts[block]))

    def scan(self, piece: int) -> Iterator[pa.RecordBatch]:
        first = 0
        for rows in self._whole.scan(piece):
            yield self._thinned(rows, first)
            first += len(rows)

    def _thinned(self, rows: pa.RecordBatch, first: int) -> pa.RecordBatch:
        return take(rows, self._split.between(first, first + len(rows)) - first)
