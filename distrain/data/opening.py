"""From the config to sources: the driver prepares them once, and each worker opens them."""

import threading
from functools import partial
from typing import Any

import pyarrow as pa

from distrain.config.references import Use
from distrain.config.sections.data import Mix
from distrain.config.sections.run import BatchBudget, Config
from distrain.data import fingerprint
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.schemas import common_schema
from distrain.data.datasets.identification import sketch_of
from distrain.data.datasets.interleaved import InterleavedSource, Loading
from distrain.data.datasets.map_style import DatasetRows, DatasetSource
from distrain.data.loading.fetching import Fetcher
from distrain.data.loading.functions import bind
from distrain.data.loading.repeatable import require_repeatable
from distrain.data.preparing import as_prepared, path_of, run_users_code, table_of
from distrain.data.sampling.interleaving import Concatenation, Interleaving, Sampler
from distrain.data.sets import RowSet, all_row_sets, sets_of
from distrain.data.source import Source, TableRows
from distrain.data.streams import Stream, open_by_length, open_stream
from distrain.data.tables import ray_tables
from distrain.data.tables.source import InterleavedRows, TableSource
from distrain.data.tables.transformed import TransformedSource, first_rows
from distrain.runs.attempt import plan_of
from distrain.schedule.buckets import form_buckets
from distrain.schedule.mixture import Mixture
from distrain.schedule.plan import FROM_SCRATCH, Extent, Share, Start
from distrain.seeding import Purpose, derive
from distrain.storage import Location

_preparing = threading.Lock()  # a sweep's trials may ask at the same time


def prepare(config: Config, cache: Location, write_dataset: ray_tables.Write | None = None) -> None:
    """Do in `cache` all the work that is needed only once. Whatever it finds done, it leaves."""
    with _preparing:
        for item in all_row_sets(config):
            run_users_code(item, item.table_cache(cache, writes=True), write_dataset)
        for key, items in sets_of(config).items():
            if isinstance(_open(key, items, cache, writes=True), TransformedSource):
                _try_transform(items[0], cache)


def open_train(config: Config, cache: Location, *, pin: bool = False, start: Start = FROM_SCRATCH) -> Source:
    """A source that goes on from `start` keeps its order, which for a streamed table depends on its share."""
    shares: dict[str | None, float] = {source.name: source.share for source in start.sources}
    items = [item._replace(share=shares.get(item.source, item.share)) for item in sets_of(config)["data.train"]]
    return _open("data.train", items, cache, pin, start=start)


def open_valid(config: Config, cache: Location, *, pin: bool = False) -> dict[str | None, Source]:
    """The validation sources by name, which is None for the only set if that has none."""
    return {
        None if key == "data.valid" else key.removeprefix("data.valid."): _open(key, items, cache, pin)
        for key, items in sets_of(config).items()
        if key != "data.train"
    }


def fingerprints(config: Config, cache: Location) -> dict[str, str]:
    """What a run records of each set, and of each source of a mixture, by its setting. The data must be prepared."""
    found, revision = dict[str, str](), config.data.revision
    for key, items in sets_of(config).items():
        if items[0].source and items[0].training:  # first, so that a refusal begins by naming the source
            found |= {item.key: fingerprint.join("source", revision, _content(item, cache)) for item in items}
        content = {} if items[0].source else _content(items[0], cache)
        found[key] = fingerprint.join(_open(key, items, cache).fingerprint, revision, content)
    return found


def _content(item: RowSet, cache: Location) -> dict[str, Any]:
    """What stands for the rows besides their order's fingerprint. A map's output is wholly in that."""
    table_cache = item.table_cache(cache, writes=True)
    if (path := path_of(item, table_cache)) is None:
        assert isinstance(item.origin, Use)
        return {"rows": sketch_of(item.key, item.origin, item.config.seed)}
    with item.named_in_errors():
        return {"bytes": None if item.data.map or item.data.pack else table_cache.inner_digest(path)}


def _open(
    key: str, items: list[RowSet], cache: Location, pin: bool = False, writes: bool = False, start: Start = FROM_SCRATCH
) -> Source:
    """The stages in order: each set's streams of rows, the sampler that interleaves them, and collation."""
    items = [as_prepared(item, item.table_cache(cache)) for item in items]
    first, config = items[0], items[0].config
    streams, names, sampler, extent = _sampled(items, cache, writes, start)
    tables = {number: stream for number, stream in streams.items() if not isinstance(stream, DatasetRows)}
    datasets = [stream for stream in streams.values() if isinstance(stream, DatasetRows)]
    schema = _common_schema({names[number]: stream.schema for number, stream in tables.items()}, first)
    readers = max((stream.readers for stream in tables.values()), default=0)

    if datasets and sampler is None:
        return DatasetSource(datasets[0], first.training, pin)
    if datasets and sampler:
        loading = Loading(key, datasets, config.data, config.seed, first.training, pin)
        return InterleavedSource(Interleaving(streams, names, sampler, extent.rows), extent, schema, loading, readers)
    rows: TableRows = (
        tables[0]
        if sampler is None
        else InterleavedRows(Interleaving(tables, names, sampler, extent.rows), schema, readers)
    )
    hidden = [f"{item.data.pack.position_column}_length" for item in items if item.data.pack]
    transform, budget = config.data.transform, Budget(int(config.data.memory))
    source = TableSource(rows, extent, budget, hidden, pin and not transform)
    return TransformedSource(source, partial(_transformer, first), config.data.loaders, pin) if transform else source


def _sampled(
    items: list[RowSet], cache: Location, writes: bool, start: Start
) -> tuple[dict[int, Stream], dict[int, str | None], Sampler | None, Extent]:
    """The streams and the name of each one's source, by their numbers in the sampler. A lone stream needs none."""
    config = items[0].config
    if isinstance(config.batch_size, BatchBudget):
        return _sampled_by_length(items, cache, writes, config.batch_size)
    streams = {}
    for number, item in enumerate(items):
        with item.named_in_errors():
            streams[number] = open_stream(item, item.table_cache(cache, writes))
    rows, names = [stream.rows for stream in streams.values()], dict(enumerate(item.source for item in items))
    extent = Extent(sum(rows), _shares(items, rows))
    if extent.shares:
        return streams, names, Mixture(plan_of(config, extent, start)), extent
    return streams, names, Concatenation(rows) if items[0].source else None, extent


def _sampled_by_length(
    items: list[RowSet], cache: Location, writes: bool, size: BatchBudget
) -> tuple[dict[int, Stream], dict[int, str | None], Sampler, Extent]:
    measured = []
    for item in items:
        with item.named_in_errors():
            measured.append(open_by_length(item, item.table_cache(cache, writes), size))
    rows = [int(each.histogram.counts.sum()) for each in measured]
    shares = _shares(items, rows)
    passes = [item.share * sum(rows) / own if shares else 1 for item, own in zip(items, rows, strict=True)]
    seed = derive(items[0].config.seed, Purpose.ORDER)
    buckets = form_buckets(size.total, [each.histogram for each in measured], passes, seed)
    streams, names = {}, {}
    for source, (item, each) in enumerate(zip(items, measured, strict=True)):
        with item.named_in_errors():
            for bucket, stream in each.streams(buckets).items():
                number = bucket * len(items) + source
                streams[number], names[number] = stream, item.source
    return streams, names, buckets, Extent(buckets.rows, shares, buckets)


def _shares(items: list[RowSet], rows: list[int]) -> tuple[Share, ...]:
    """Those of a mixture that is trained on. Validation takes each row once, whatever its source."""
    train = items[0].config.data.train
    if not (items[0].training and isinstance(train, Mix)):
        return ()
    return tuple(
        Share(name, own, train.sources[name].weight) for name, own in zip(sorted(train.sources), rows, strict=True)
    )


def _common_schema(schemas: dict[str | None, pa.Schema], first: RowSet) -> pa.Schema | None:
    """One that covers each source's, if there are any."""
    common = None
    for name, schema in schemas.items():
        with first._replace(key="data.train.mix").named_in_errors():
            common = common_schema(common or schema, next(iter(schemas)), schema, name)
    return common


def _transformer(item: RowSet) -> Fetcher:
    use, seed = item.data.transform, item.config.seed
    assert use
    return Fetcher("data.transform", None, [(use.name, bind(use, seed, item.training))], seed)


def _try_transform(item: RowSet, cache: Location) -> None:
    with item.named_in_errors():
        table_cache = item.table_cache(cache)
        table = table_of(as_prepared(item, table_cache), table_cache, to_scan=True)
        assert table
        samples = first_rows(table, item.batch_columns(table))
    require_repeatable("data.transform", partial(_transformer, item), samples, item.training)
