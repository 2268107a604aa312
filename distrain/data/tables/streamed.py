"""A table that is read window by window, ahead of training, within `data.memory`."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.chunks import row_bytes
from distrain.data.arrow.columns import joined, measure, take
from distrain.data.arrow.table import Table
from distrain.data.sampling.lanes import Lanes, Window
from distrain.data.sampling.orders import OrderSpec, check_weights, require_weight
from distrain.data.source import Gather

_WINDOWS_AHEAD = 4  # of a stored order's one lane; each lane of a shuffled order has room for one


def weigh_blocks(table: Table, spec: OrderSpec) -> list[float]:
    """The weight of each block's training rows. It takes one pass over that column."""
    name = str(spec.weights)

    def weigh(block: int) -> float:
        ids = spec.selection.between(table.starts[block], table.starts[block + 1])
        weights = measure(table.read(block, name).column(0))[ids - table.starts[block]]
        return float(check_weights(weights, ids, name).sum(dtype=np.float64))

    sums = list(table.in_turn(weigh, range(len(table.sizes))))
    require_weight(max(sums), name)
    return sums


class StreamedRows:
    """The table's `columns` in an order, for whose sake it may have more. `id_column` overrules the rows' indices."""

    def __init__(
        self,
        table: Table,
        spec: OrderSpec,
        columns: list[str],
        budget: Budget,
        weights: list[float] | None,
        id_column: str | None = None,
    ) -> None:
        self._lanes = Lanes(table, spec, budget, None if weights is None else np.array(weights))
        self._table, self._id_column = table, id_column
        shape = (self._lanes.count, self._lanes.room, table.starts.tobytes(), table.sizes.tobytes())
        self.rows, self.fingerprint = spec.selection.rows, spec.fingerprint(table.digest, spec.shuffle and shape)
        self.schema, self.row_bytes = pa.schema(map(table.schema.field, columns)), row_bytes(table)
        self.readers = budget.readers(table)

    def ids(self, epoch: int, places: np.ndarray) -> np.ndarray:
        order, ids = self._lanes.epoch(epoch), np.empty(len(places), np.int64)
        found = order.locate(places)
        for window, (low, high) in zip(found.windows, pairwise(found.bounds), strict=True):
            blocks = order.blocks(window)
            arranged = order.arrange(window, partial(self._measure, blocks))
            ids[found.order[low:high]] = self._stored_ids(blocks)[arranged[found.rows[low:high]]]
        return ids

    def _stored_ids(self, blocks: list[int]) -> np.ndarray:
        if self._id_column:
            return self._measure(blocks, self._id_column)
        return np.concatenate([np.arange(*self._table.starts[block : block + 2]) for block in blocks])

    def _measure(self, blocks: list[int], name: str) -> np.ndarray:
        return np.concatenate([measure(self._table.read(block, name).column(0)) for block in blocks])

    def open(self, readers: Executor) -> Gather:
        return _WindowReader(self._lanes, self.schema, readers).gather


class _WindowReader:
    """Gathers rows from the windows that it keeps in memory. A lane is read only once a place in it is wanted."""

    def __init__(self, lanes: Lanes, schema: pa.Schema, readers: Executor) -> None:
        self._lanes, self._schema, self._columns, self._readers = lanes, schema, schema.names, readers
        self._windows: dict[int, dict[Window, Future[pa.RecordBatch]]] = {}
        self._ahead = _WINDOWS_AHEAD if lanes.count == 1 else 1

    def gather(self, epoch: int, places: np.ndarray, more: bool) -> pa.RecordBatch:
        windows, bounds, rows, order = self._lanes.epoch(epoch).locate(places)
        stored = self._lanes.count == 1
        for window in {window.lane: window for window in reversed(windows)}.values():
            self._request(window, ahead=False)  # asks for every lane before waiting for any
        gaps = np.cumsum(np.diff(rows, prepend=0) != 1)
        unbroken = (gaps[bounds[:-1]] == gaps[np.subtract(bounds[1:], 1)]).tolist()
        pieces = []
        for window, (low, high), whole in zip(windows, pairwise(bounds), unbroken, strict=True):
            loaded = self._request(window, ahead=stored and more).result()
            pieces.append(loaded.slice(rows[low], high - low) if whole else take(loaded, rows[low:high]))
        gathered = joined(pieces, self._schema)
        del pieces, loaded  # slices would keep spent windows alive beside those asked for next
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        gathered = take(gathered, back)
        if more:
            for window in {window.lane: window for window in windows}.values():
                self._request(window, ahead=True)
        return gathered

    def _request(self, window: Window, ahead: bool) -> Future[pa.RecordBatch]:
        """The rows of `window`, which becomes its lane's current one. With `ahead`, the next are asked for too."""
        requested = self._windows.setdefault(window.lane, {})
        if next(iter(requested), None) == window and (not ahead or len(requested) > self._ahead):
            return requested[window]
        kept = {}
        for key in islice(self._from(window), 1 + self._ahead):
            if key in requested:
                kept[key] = requested.pop(key)
            elif ahead or key == window:
                kept[key] = self._readers.submit(self._load, key)
        for spent in requested.values():
            spent.cancel()
        self._windows[window.lane] = kept
        return kept[window]

    def _from(self, window: Window) -> Iterator[Window]:
        epoch, lane, first = window
        yield from (Window(epoch, lane, number) for number in range(first, self._lanes.epoch(epoch).windows(lane)))
        if epoch >= 0:  # a validation pass has no next epoch
            yield Window(epoch + 1, lane, 0)

    def _load(self, window: Window) -> pa.RecordBatch:
        order = self._lanes.epoch(window.epoch)
        table = self._lanes.table
        rows = joined([table.read(block) for block in order.blocks(window)], table.schema)
        picks = order.arrange(window, lambda name: measure(rows.column(name)))
        in_place = not self._lanes.spec.shuffle and len(picks) == len(rows)
        return rows.select(self._columns) if in_place else take(rows.select(self._columns), picks)
