"""One set's rows in their order, as a single stream or as one for each bucket of lengths."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from distrain.config.sections.run import BatchBudget
from distrain.data.arrow.table import Table
from distrain.data.datasets.map_style import DatasetRows, measure_dataset
from distrain.data.preparing import content_of, lazy_dataset, table_of
from distrain.data.sampling.lengths import count_lengths
from distrain.data.sampling.orders import OrderSpec
from distrain.data.sampling.selection import Selection, Split
from distrain.data.sets import RowSet
from distrain.data.source import TableRows
from distrain.data.stages.bucketing import ID_COLUMN, StreamedLengths
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.held_out import HeldOutTable
from distrain.data.tables.in_memory import InMemoryRows, LoadedTable
from distrain.data.tables.streamed import StreamedRows, weigh_blocks
from distrain.schedule.buckets import Buckets, Histogram

Stream = TableRows | DatasetRows


def open_stream(item: RowSet, cache: TableCache) -> Stream:
    table, budget = table_of(item, cache), cache.budget
    if table is None:
        lazy = lazy_dataset(item)
        return DatasetRows(lazy, item.order_spec(lazy.outline.rows), item.data)
    spec, columns = item.table_order_spec(table), item.batch_columns(table)
    split, weights = spec.selection.split, None
    if spec.selection.held_out:
        held_out = HeldOutTable(table, split)
        # Spread over a streamed table, these rows would have each validation read all of it.
        name = name_for("valid", held_out.digest, table.schema.names, budget, item.data.csv, *cache.options.conversions)
        table = held_out if budget.fits(table) else cache.copy(held_out, name)
        spec = OrderSpec(Selection(Split(table.rows)), spec.seed, spec.batch_size)
    if budget.fits(table):
        return InMemoryRows(LoadedTable(table, budget), spec, columns)
    if spec.weights:
        fingerprint = spec.fingerprint(table.digest, table.starts.tobytes())
        weights = cache.cached(name_for("weights", fingerprint, split, spec.weights), lambda: weigh_blocks(table, spec))
    return StreamedRows(table, spec, columns, budget, weights)


class ByLength(Protocol):
    """A set whose lengths are known, and which can be parted into buckets once those are formed."""

    histogram: Histogram

    def streams(self, buckets: Buckets) -> dict[int, Stream]:
        """One for each bucket that has any of its rows."""


def open_by_length(item: RowSet, cache: TableCache, size: BatchBudget) -> ByLength:
    table = table_of(item, cache, to_scan=True)
    if table is None or cache.budget.fits(table):
        return _AtHand(item, table, size)
    return _Streamed(item, table, cache, size)


class _AtHand:
    """A Dataset, or a table in memory: any row can be had at any time, so a bucket is only a list of indices."""

    def __init__(self, item: RowSet, table: Table | None, size: BatchBudget) -> None:
        self._item, self._loaded = item, table and LoadedTable(table, item.budget)
        if self._loaded:
            self._spec, lengths = item.table_order_spec(self._loaded.table), self._loaded.measure(size.of)
        else:
            self._lazy = lazy_dataset(item)
            self._spec = item.order_spec(self._lazy.outline.rows)
            lengths = measure_dataset(self._lazy.dataset, size.of, "batch_size.of")
        self._ids = self._spec.selection.between(0, len(lengths))
        self._lengths = lengths[self._ids]
        self.histogram = count_lengths([(self._ids, self._lengths)], size, item.training)

    def streams(self, buckets: Buckets) -> dict[int, Stream]:
        owners = buckets.bucket_of(self._lengths)
        return {bucket: self._stream(self._ids[owners == bucket]) for bucket in np.unique(owners).tolist()}

    def _stream(self, ids: np.ndarray) -> Stream:
        spec = replace(self._spec, selection=replace(self._spec.selection, only=ids))
        if self._loaded:
            return InMemoryRows(self._loaded, spec, self._item.batch_columns(self._loaded.table))
        return DatasetRows(self._lazy, spec, self._item.data)


class _Streamed:
    def __init__(self, item: RowSet, table: Table, cache: TableCache, size: BatchBudget) -> None:
        self._spec, self._columns, self._of = item.table_order_spec(table), item.batch_columns(table), size.of
        rows = self._spec.selection
        identity = (self._spec.fingerprint(table.digest), content_of(item, cache), rows.split, rows.held_out)
        self._lengths = StreamedLengths(item.key, table, rows, identity, cache)
        self.histogram = self._lengths.histogram(size, item.training)

    def streams(self, buckets: Buckets) -> dict[int, Stream]:
        streams: dict[int, Stream] = {}
        for number, (table, budget) in self._lengths.tables(self._of, buckets).items():
            per_batch = max(1, table.rows // buckets.buckets[number].batches)
            spec = replace(self._spec, selection=Selection(Split(table.rows)), batch_size=per_batch)
            streams[number] = StreamedRows(table, spec, self._columns, budget, None, ID_COLUMN)
        return streams
