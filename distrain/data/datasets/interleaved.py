"""A source that interleaves Datasets, and any tables among them, row by row: a mixture, or batches by a budget."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch.utils.data import ConcatDataset

from distrain.config.sections.data import Data
from distrain.data.arrow.batches import cut
from distrain.data.arrow.columns import conform
from distrain.data.arrow.from_python import columns_of, record_batch
from distrain.data.arrow.schemas import common_schema, plain_schema
from distrain.data.datasets.map_style import DatasetRows, batch_steps, other_rows
from distrain.data.loading.dropped import RowList
from distrain.data.loading.fetching import Fetcher, FetcherByEpoch
from distrain.data.loading.loaders import load
from distrain.data.sampling.interleaving import Interleaving
from distrain.data.source import Gather, RowId
from distrain.schedule.plan import Extent, MicroBatch


class _Wanted(NamedTuple):
    """Rows of one stream, and `where` they go in the micro-batch: a table's as they are, and a Dataset's by index."""

    where: list[int]
    rows: list[Any]
    dataset: int | None = None
    epoch: int = 0


Job = tuple[MicroBatch, list[_Wanted]]


class InterleavedSource:
    """`schema` is that of the tables among the streams, if there are any; without a collate, batches are a table's."""

    def __init__(
        self, order: Interleaving[Any], extent: Extent, schema: pa.Schema | None, loading: "Loading", readers: int
    ) -> None:
        self.rows, self.extent, self.fingerprint = order.rows, extent, order.fingerprint
        self._order, self._loading, self._readers = order, loading, readers
        self._fetchers = FetcherByEpoch[Job](partial(loading.build, schema), loading.data.loaders)
        self._schema = schema

    def row_ids(self, epoch: int, start: int, stop: int) -> list[RowId]:
        return self._order.ids(epoch, np.arange(start, stop)).tolist()

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        streams = self._order.streams
        with ThreadPoolExecutor(self._readers, "distrain-read") if self._readers else Executor() as readers:
            gathers = {}
            for number, stream in streams.items():
                if isinstance(stream, DatasetRows):
                    stream.check()  # its weights are those from before any set_epoch
                else:
                    gathers[number] = stream.open(readers)
            jobs = ((part, list(self._wanted(part, gathers))) for part in wanted)
            yield from self._fetchers.read(jobs, partial(self._loading.load, self._schema))

    def _wanted(self, part: MicroBatch, gathers: dict[int, Gather]) -> Iterator[_Wanted]:
        for draw in self._order.draws(part.epoch, np.arange(part.start, part.stop)):
            if draw.stream in gathers:
                yield _Wanted(draw.where.tolist(), gathers[draw.stream](draw.epoch, draw.places, True).to_pylist())
            else:
                stream = self._order.streams[draw.stream]
                ids = stream.ids(draw.epoch, draw.places).tolist()
                yield _Wanted(draw.where.tolist(), ids, self._loading.number_of(stream), draw.epoch)


class Loading:
    """What loader processes need: the Datasets as one, and the functions that make a batch of rows."""

    def __init__(self, key: str, datasets: list[DatasetRows], data: Data, seed: int, training: bool, pin: bool) -> None:
        self._key, self.data, self._seed, self._training, self._pin = key, data, seed, training, pin
        self._datasets = list({id(each.lazy): each for each in datasets}.values())  # buckets share their Dataset
        self._used, self._rebuilt = False, dict[int, Fetcher]()

    def number_of(self, stream: DatasetRows) -> int:
        return next(number for number, each in enumerate(self._datasets) if each.lazy is stream.lazy)

    def build(self, schema: pa.Schema | None) -> Fetcher:
        for each in self._datasets if self._used else ():
            each.lazy.forget()
        self._used = True
        default: Callable[[list[Any]], Any] | None = partial(_as_table, schema, self._key) if schema else None
        steps = batch_steps(self.data, self._seed, self._training, default)
        return Fetcher(self._key, ConcatDataset([each.formatted() for each in self._datasets]), steps, self._seed)

    def load(self, schema: pa.Schema | None, fetcher: Fetcher, jobs: Iterable[Job]) -> Generator[Any, None, None]:
        return load(partial(self._fetch, schema, fetcher), jobs, self.data.loaders, self._pin)

    def _fetch(self, schema: pa.Schema | None, fetcher: Fetcher, job: Job) -> Any:
        part, wanted = job
        if not all(each.lazy.usable for each in self._datasets):
            self._rebuilt[os.getpid()] = self.build(schema)
            self._rebuilt[os.getpid()].advance(part.epoch)
        fetcher = self._rebuilt.get(os.getpid(), fetcher)
        starts, rows = [0, *fetcher.dataset.cumulative_sizes], [None] * part.rows
        for where, own, dataset, epoch in wanted:
            found = own if dataset is None else fetcher.rows(epoch, [starts[dataset] + index for index in own])
            for place, row in zip(where, found, strict=True):
                rows[place] = row
        return fetcher.batch(part, RowList(rows), partial(other_rows, fetcher, part.epoch))


def _as_table(schema: pa.Schema, key: str, rows: list[Any]) -> dict[str, Any] | None:
    """The batch that a table with these rows would give."""
    giver = f"{key}: a Dataset that is mixed with tables"
    if not (columns := columns_of(rows, giver)):
        return None
    batch = record_batch(columns, giver)
    common = common_schema(schema, "the tables", plain_schema(batch.schema, giver), "a Dataset", mix_numbers=True)
    return cut(conform(batch, common, giver, 0), [len(batch)])[0]
