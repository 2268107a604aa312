"""The validation rows of `data.valid: 0.1`, as a table of their own."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distrain.data.arrow.columns import take
from distrain.data.arrow.table import Table
from distrain.data.sampling.selection import Selection, Split


class HeldOutTable(Table):
    """The validation rows that a split takes from another table."""

    def __init__(self, whole: Table, split: Split) -> None:
        counts = np.diff(split.before(whole.starts))
        self._whole, self._split, self._blocks = whole, split, np.flatnonzero(counts)
        sizes = np.ceil(whole.sizes * (counts / np.diff(whole.starts)))[self._blocks].tolist()
        super().__init__(whole.schema, counts[self._blocks].tolist(), sizes, f"{whole.digest} {split!r}")

    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        block = int(self._blocks[block])
        first, end = self._whole.starts[block : block + 2].tolist()
        return take(self._whole.read(block, column), self._split.between(first, end) - first)

    def scan(self, piece: int) -> Iterator[pa.RecordBatch]:
        return (rows for _, rows in selected(self._whole, Selection(self._split, held_out=True), piece))


def selected(table: Table, selection: Selection, piece: int) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    """A scan of the selected rows, with their indices."""
    first = 0
    for rows in table.scan(piece):
        ids = selection.between(first, first + len(rows))
        if len(ids):
            yield ids, rows if len(ids) == len(rows) else take(rows, ids - first)
        first += len(rows)
