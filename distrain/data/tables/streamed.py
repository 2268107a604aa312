"""A table that is read window by window, ahead of training, within `data.memory`."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distrain.data.arrow.batches import cut
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.chunks import Chunk, chunks
from distrain.data.arrow.columns import joined, measure, take
from distrain.data.arrow.table import Table
from distrain.data.sampling.lanes import Lanes, Window
from distrain.data.sampling.orders import OrderSpec, check_weights, require_weight
from distrain.schedule.plan import MicroBatch

_CHUNKS_AHEAD = 2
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


class StreamedSource:
    """A source whose batches have these `columns`. The table may have more, for the order's sake."""

    def __init__(
        self, table: Table, spec: OrderSpec, columns: list[str], budget: Budget, pin: bool, weights: list[float] | None
    ) -> None:
        self._lanes = Lanes(table, spec, budget, None if weights is None else np.array(weights))
        self._table, self._columns, self._budget, self._pin = table, columns, budget, pin
        shape = (self._lanes.count, self._lanes.room, table.starts.tobytes(), table.sizes.tobytes())
        self.rows, self.fingerprint = spec.selection.rows, spec.fingerprint(table.digest, spec.shuffle and shape)

    def row_ids(self, epoch: int, start: int, stop: int) -> list[int]:
        order, starts, ids = self._lanes.epoch(epoch), self._table.starts, np.empty(stop - start, np.int64)
        found = order.locate(np.arange(start, stop))
        for window, (low, high) in zip(found.windows, pairwise(found.bounds), strict=True):
            where, rows = found.order[low:high], found.rows[low:high]
            blocks = order.blocks(window)
            stored = np.concatenate([np.arange(starts[block], starts[block + 1]) for block in blocks])
            ids[where] = stored[order.arrange(window, partial(self._measure, blocks))[rows]]
        return ids.tolist()

    def _measure(self, blocks: list[int], name: str) -> np.ndarray:
        return np.concatenate([measure(self._table.read(block, name).column(0)) for block in blocks])

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        # Each thread starts on CUDA device 0, and pinning memory there would give every worker a context on it.
        start = partial(torch.cuda.set_device, torch.cuda.current_device()) if self._pin else None
        self._budget.choose_allocator()
        readers = ThreadPoolExecutor(self._budget.readers(self._table), "distrain-read")
        cutter = ThreadPoolExecutor(1, "distrain-cut", start)
        window_reader = _WindowReader(self._lanes, self._columns, readers, self._pin)
        ready: deque[Future[list[dict[str, Any]]]] = deque()
        try:
            for number, chunk in enumerate(chunks(wanted, self._table, self._budget)):
                ready.append(cutter.submit(window_reader.batches, chunk))
                if len(ready) > _CHUNKS_AHEAD or not number:  # the first batch shares no core with later work
                    yield from ready.popleft().result()
            while ready:
                yield from ready.popleft().result()
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
            cutter.shutdown(cancel_futures=True)
            readers.shutdown()


class _WindowReader:
    """Makes batches from the windows that it keeps in memory. A lane is read only once a place in it is wanted."""

    def __init__(self, lanes: Lanes, columns: list[str], readers: ThreadPoolExecutor, pin: bool) -> None:
        self._lanes, self._columns, self._readers, self._pin = lanes, columns, readers, pin
        self._windows: dict[int, dict[Window, Future[pa.RecordBatch]]] = {}
        self._schema = pa.schema(map(lanes.table.schema.field, columns))
        self._ahead = _WINDOWS_AHEAD if lanes.count == 1 else 1

    def batches(self, chunk: Chunk) -> list[dict[str, Any]]:
        places, sizes = chunk.places()
        windows, bounds, rows, order = self._lanes.epoch(chunk.epoch).locate(places)
        more, stored = chunk.following is not None, self._lanes.count == 1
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
        made = cut(gathered, sizes, self._pin)
        if more:
            for window in {window.lane: window for window in windows}.values():
                self._request(window, ahead=True)
        return made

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
