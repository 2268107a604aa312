"""Sorts a streamed table into its buckets, once, so that each bucket can be streamed as a table of its own."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distrain.config.sections.run import BatchBudget
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import measure, take
from distrain.data.arrow.table import Table
from distrain.data.sampling.lengths import count_lengths
from distrain.data.sampling.selection import Selection
from distrain.data.stages.progress import progress
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.copies import in_blocks, write_blocks
from distrain.data.tables.held_out import selected
from distrain.schedule.buckets import Buckets, Histogram

ID_COLUMN = "__distrain_row__"


class StreamedLengths:
    """The lengths of a selection of a table's rows. `identity` stands for those rows, in the names of what is kept."""

    def __init__(self, key: str, table: Table, rows: Selection, identity: object, cache: TableCache) -> None:
        self._key, self._table, self._rows, self._identity, self._cache = key, table, rows, identity, cache

    def histogram(self, budget: BatchBudget, training: bool) -> Histogram:
        def count() -> list[list[float]]:
            pieces = ((ids, measure(batch.column(budget.of))) for ids, batch in self._scan("Measuring"))
            return [each.tolist() for each in count_lengths(pieces, budget, training)]

        lengths, counts = self._cache.cached(name_for("lengths", self._identity, budget.of, budget.total), count)
        return Histogram(np.array(lengths), np.array(counts))

    def tables(self, column: str, buckets: Buckets) -> dict[int, tuple[Table, Budget]]:
        """Each bucket that has any of the rows, with its share of the memory. `ID_COLUMN` has the rows' indices."""
        tops = [bucket.longest for bucket in buckets.buckets]
        # Longer rows are mostly larger too.
        budgets = [self._cache.budget.share((top / sum(tops) + 1 / len(tops)) / 2) for top in tops]
        schema = self._table.schema.append(pa.field(ID_COLUMN, pa.int64()))
        name = name_for("buckets", self._identity, column, tops, self._cache.budget)

        def blocks() -> Iterator[pa.RecordBatch]:
            owners = []
            for bucket, block in self._sorted_blocks(column, buckets, budgets):
                owners.append(bucket)
                yield block
            (self._cache.folder / name / "buckets.json").write_json(owners)

        copy = self._cache.written(name, lambda folder: write_blocks(folder, schema, blocks(), self._cache.budget))
        owners = np.array(self._cache.find(f"{name}/buckets.json"))
        return {
            bucket: (_SomeBlocks(copy, np.flatnonzero(owners == bucket)), budgets[bucket])
            for bucket in np.unique(owners).tolist()
        }

    def _sorted_blocks(
        self, column: str, buckets: Buckets, budgets: list[Budget]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        waiting: dict[int, list[pa.RecordBatch]] = {}
        for ids, batch in self._scan("Sorting"):
            batch = batch.append_column(ID_COLUMN, pa.array(ids))
            owners = buckets.bucket_of(measure(batch.column(column)))
            for bucket in np.unique(owners).tolist():
                rows = [*waiting.get(bucket, ()), take(batch, np.flatnonzero(owners == bucket))]
                *full, last = in_blocks(rows, budgets[bucket])
                waiting[bucket] = [last]
                yield from ((bucket, block) for block in full)
        yield from ((bucket, last) for bucket, [last] in waiting.items())

    def _scan(self, doing: str) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
        with progress(f"{doing} {self._key} by length", self._rows.rows) as advance:
            for ids, batch in selected(self._table, self._rows, self._cache.budget.chunk):
                yield ids, batch
                advance(len(batch))


class _SomeBlocks(Table):
    def __init__(self, whole: Table, blocks: np.ndarray) -> None:
        super().__init__(whole.schema, np.diff(whole.starts)[blocks], whole.sizes[blocks], whole.digest)
        self._whole, self._blocks, self.remote = whole, blocks, whole.remote

    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        return self._whole.read(int(self._blocks[block]), column)
