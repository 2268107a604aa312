"""`data.transform` on the batches of a table."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import torch

from distrain.data.arrow.batches import cut
from distrain.data.arrow.table import Table
from distrain.data.loading.content import spread
from distrain.data.loading.dropped import Columns, Undecided
from distrain.data.loading.fetching import Fetcher, FetcherByEpoch
from distrain.data.loading.loaders import load
from distrain.data.loading.repeatable import Sample
from distrain.data.source import Source
from distrain.schedule.plan import MicroBatch, ceil_div
from distrain.trees import map_leaves

Job = tuple[MicroBatch, Any]

_TRIED, _TRIED_AT_ONCE = 64, 64  # stretches, and rows in each, among which some that a transform keeps are looked for
_SAMPLES, _SAMPLE_ROWS = 8, 2


@dataclass(frozen=True)
class _SentBack:
    """A job that gave no batch in a loader, which cannot read the other rows that would tell why."""

    job: Job


class TransformedSource:
    def __init__(self, inner: Source, build: Callable[[], Fetcher], loaders: int, pin: bool) -> None:
        self.rows, self.fingerprint, self.row_ids = inner.rows, inner.fingerprint, inner.row_ids
        self.extent = inner.extent
        self._inner, self._loaders, self._pin = inner, loaders, pin
        self._fetchers = FetcherByEpoch[Job](build, loaders)

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        parts, ahead = tee(wanted)
        with closing(self._inner.read(ahead)) as batches:
            # A tensor would be sent to a loader with the whole chunk that it is a slice of; an array goes alone.
            sent = (map_leaves(batch, torch.Tensor.numpy) for batch in batches) if self._loaders else batches
            yield from self._fetchers.read(zip(parts, sent, strict=True), self._load)

    def _load(self, fetcher: Fetcher, jobs: Iterable[Job]) -> Generator[Any, None, None]:
        here = partial(_apply, fetcher, self._inner)
        work = partial(_apply_in_loader, fetcher) if self._loaders else here
        with closing(load(work, jobs, self._loaders, self._pin)) as batches:
            for batch in batches:
                if isinstance(batch, _SentBack):
                    part, arrays = batch.job
                    at_epoch = partial(_apply, self._fetchers.at(part.epoch), self._inner)
                    yield from load(at_epoch, [(part, map_leaves(arrays, _tensor))], 0, self._pin)
                else:
                    yield batch


def _apply(fetcher: Fetcher, table: Source, job: Job) -> Any:
    part, batch = job
    return fetcher.batch(part, Columns(batch, part.rows), partial(_others, table, part.epoch))


def _apply_in_loader(fetcher: Fetcher, job: Job) -> Any:
    part, arrays = job
    try:
        return fetcher.batch(part, Columns(map_leaves(arrays, _tensor), part.rows), None)
    except Undecided:
        return _SentBack(job)


def _others(table: Source, epoch: int) -> Iterator[Columns]:
    for stretch in spread(ceil_div(table.rows, _TRIED_AT_ONCE))[:_TRIED]:
        part = MicroBatch(0, 0, epoch, stretch * _TRIED_AT_ONCE, min((stretch + 1) * _TRIED_AT_ONCE, table.rows))
        [batch] = table.read([part])
        yield Columns(batch, part.rows)


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array)


def first_rows(table: Table, columns: list[str]) -> list[Sample]:
    """A few small batches to try a transform on."""
    rows = next(table.scan(1 << 20)).select(columns)
    pieces = [rows.slice(start, _SAMPLE_ROWS) for start in range(0, len(rows), _SAMPLE_ROWS)[:_SAMPLES]]
    return [Sample(partial(_given, Columns(cut(piece, [len(piece)])[0], len(piece)))) for piece in pieces]


def _given(rows: Columns, fetcher: Fetcher, epoch: int) -> Columns:
    return rows
