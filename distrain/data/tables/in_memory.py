"""A table that fits in memory."""

from concurrent.futures import Executor
from functools import cached_property

import numpy as np
import pyarrow as pa

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.chunks import row_bytes
from distrain.data.arrow.columns import joined, measure, take
from distrain.data.arrow.table import Table
from distrain.data.sampling.orders import Order, OrderSpec
from distrain.data.source import Gather


class LoadedTable:
    """All of a table's rows, read when they are first needed. Several orders may share them."""

    def __init__(self, table: Table, budget: Budget) -> None:
        self.table, self._budget = table, budget

    @cached_property
    def rows(self) -> pa.RecordBatch:
        return joined(list(self.table.scan(self._budget.window(16))), self.table.schema)

    def measure(self, column: str) -> np.ndarray:
        return measure(self.rows.column(column))


class InMemoryRows:
    """The table's `columns` in an order, for whose sake it may have more."""

    readers = 0

    def __init__(self, loaded: LoadedTable, spec: OrderSpec, columns: list[str]) -> None:
        table = loaded.table
        self.rows, self.fingerprint = spec.selection.rows, spec.fingerprint(table.digest)
        self.schema, self.row_bytes = pa.schema(map(table.schema.field, columns)), row_bytes(table)
        self._loaded, self._order = loaded, Order(spec, loaded.measure)

    def check(self) -> None:
        """Read every row, and fail now on what training would fail on."""
        _ = self._loaded.rows
        self._order.check()

    def ids(self, epoch: int, places: np.ndarray) -> np.ndarray:
        return self._order.ids(epoch)[places]

    def open(self, readers: Executor) -> Gather:
        return self._gather

    def _gather(self, epoch: int, places: np.ndarray, more: bool) -> pa.RecordBatch:
        return take(self._loaded.rows.select(self.schema.names), self.ids(epoch, places))
