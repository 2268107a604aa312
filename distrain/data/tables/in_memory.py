"""A table that fits in memory."""

from collections.abc import Generator, Iterable
from functools import cached_property
from typing import Any

import pyarrow as pa

from distrain.data.arrow.batches import cut
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.chunks import chunks
from distrain.data.arrow.columns import joined, measure, take
from distrain.data.arrow.table import Table
from distrain.data.sampling.orders import Order, OrderSpec
from distrain.schedule.plan import MicroBatch


class InMemorySource:
    """A source whose batches have these `columns`. The table may have more, for the order's sake."""

    def __init__(self, table: Table, spec: OrderSpec, columns: list[str], budget: Budget, pin: bool) -> None:
        self.rows, self.fingerprint = spec.selection.rows, spec.fingerprint(table.digest)
        self._table, self._columns, self._budget, self._pin = table, columns, budget, pin
        # The order must not refer back to this object, or the rows would outlive a trial until a collection.
        self._lazy = lazy = _LazyRows(table, budget)
        self._order = Order(spec, lambda name: measure(lazy.rows.column(name)))

    def check(self) -> None:
        """Read every row, and fail now on what training would fail on."""
        _ = self._lazy.rows
        self._order.check()

    def row_ids(self, epoch: int, start: int, stop: int) -> list[int]:
        return self._order.ids(epoch)[start:stop].tolist()

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        for chunk in chunks(wanted, self._table, self._budget):
            places, sizes = chunk.places()
            rows = take(self._lazy.rows.select(self._columns), self._order.ids(chunk.epoch)[places])
            yield from cut(rows, sizes, self._pin)


class _LazyRows:
    def __init__(self, table: Table, budget: Budget) -> None:
        self._table, self._budget = table, budget

    @cached_property
    def rows(self) -> pa.RecordBatch:
        return joined(list(self._table.scan(self._budget.window(16))), self._table.schema)
