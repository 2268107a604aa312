"""A table's rows as batches of tensors: gathered a chunk at a time, and cut. Streamed ones are read ahead."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distrain.data.arrow.batches import cut
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.chunks import Chunk, chunks
from distrain.data.arrow.columns import joined, take
from distrain.data.sampling.interleaving import Interleaving
from distrain.data.source import Gather, RowId, TableRows
from distrain.schedule.plan import Extent, MicroBatch

_CHUNKS_AHEAD = 2


class TableSource:
    """The source for a table, or for several that are interleaved. `hidden` keys are left out of each batch."""

    def __init__(self, rows: TableRows, extent: Extent, budget: Budget, hidden: list[str], pin: bool) -> None:
        self.rows, self.extent, self.fingerprint = rows.rows, extent, rows.fingerprint
        self._rows, self._budget, self._hidden, self._pin = rows, budget, hidden, pin

    def row_ids(self, epoch: int, start: int, stop: int) -> list[RowId]:
        return self._rows.ids(epoch, np.arange(start, stop)).tolist()

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        in_chunks = chunks(wanted, self._budget.chunk / self._rows.row_bytes)
        if self._rows.readers:
            yield from self._read_ahead(in_chunks)
            return
        gather = self._rows.open(Executor())
        for chunk in in_chunks:
            yield from self._batches(gather, chunk)

    def _read_ahead(self, in_chunks: Iterable[Chunk]) -> Generator[Any, None, None]:
        # Each thread starts on CUDA device 0, and pinning memory there would give every worker a context on it.
        start = partial(torch.cuda.set_device, torch.cuda.current_device()) if self._pin else None
        self._budget.choose_allocator()
        readers = ThreadPoolExecutor(self._rows.readers, "distrain-read")
        cutter = ThreadPoolExecutor(1, "distrain-cut", start)
        gather = self._rows.open(readers)
        ready: deque[Future[list[dict[str, Any]]]] = deque()
        try:
            for number, chunk in enumerate(in_chunks):
                ready.append(cutter.submit(self._batches, gather, chunk))
                if len(ready) > _CHUNKS_AHEAD or not number:  # the first batch shares no core with later work
                    yield from ready.popleft().result()
            while ready:
                yield from ready.popleft().result()
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
            cutter.shutdown(cancel_futures=True)
            readers.shutdown()

    def _batches(self, gather: Gather, chunk: Chunk) -> list[dict[str, Any]]:
        places, sizes = chunk.places()
        batches = cut(gather(chunk.epoch, places, chunk.following is not None), sizes, self._pin)
        for key in self._hidden:
            for batch in batches:
                batch.pop(key, None)
        return batches


class InterleavedRows:
    """Several tables as one. `schema` covers all of theirs."""

    def __init__(self, order: Interleaving[TableRows], schema: pa.Schema, readers: int) -> None:
        self.rows, self.fingerprint, self.ids = order.rows, order.fingerprint, order.ids
        self.schema, self.readers, self._order = schema, readers, order
        self.row_bytes = max(stream.row_bytes for stream in order.streams.values())

    def open(self, readers: Executor) -> Gather:
        return partial(self._gather, {number: stream.open(readers) for number, stream in self._order.streams.items()})

    def _gather(self, gathers: dict[int, Gather], epoch: int, places: np.ndarray, more: bool) -> pa.RecordBatch:
        draws = list(self._order.draws(epoch, places))
        pieces = []
        for draw in draws:
            rows = gathers[draw.stream](draw.epoch, draw.places, more)
            is_alike = self._order.streams[draw.stream].schema == self.schema
            pieces.append(rows if is_alike else rows.select(self.schema.names).cast(self.schema))
        return take(joined(pieces, self.schema), np.argsort(np.concatenate([draw.where for draw in draws])))
