"""From the config to sources: the driver prepares them once, and each worker opens them."""

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from distrain.config.references import Use
from distrain.data import fingerprint
from distrain.data.arrow.table import Table
from distrain.data.datasets.identification import known_outline, sketch_of, wants_ray
from distrain.data.datasets.map_style import DatasetSource, LazyDataset
from distrain.data.loading.fetching import Fetcher
from distrain.data.loading.functions import bind
from distrain.data.loading.repeatable import require_repeatable
from distrain.data.sampling.orders import OrderSpec
from distrain.data.sampling.selection import Selection, Split
from distrain.data.sets import RowSet, sets_of
from distrain.data.source import Source
from distrain.data.tables import ray_tables
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.held_out import HeldOutTable
from distrain.data.tables.in_memory import InMemorySource
from distrain.data.tables.streamed import StreamedSource, weigh_blocks
from distrain.data.tables.transformed import TransformedSource, first_rows
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.config.sections.run import Config

_preparing = threading.Lock()  # a sweep's trials may ask at the same time


def needs_ray(config: "Config") -> bool:
    """Whether some `use` gives a Ray Dataset."""
    return any(
        isinstance(item.origin, Use) and wants_ray(item.key, item.origin, config.seed) for item in sets_of(config)
    )


def prepare(config: "Config", cache: Location, write_dataset: ray_tables.Write | None = None) -> None:
    """Do in `cache` all the work that is needed only once. Whatever it finds done, it leaves."""
    with _preparing:
        for item in sets_of(config):
            table_cache = item.table_cache(cache, writes=True)
            if isinstance(item.origin, Use) and not item.held_out:
                ray_tables.write_once(item.key, item.origin, config.seed, table_cache, write_dataset)
            if (path := _path(item, table_cache)) is not None:
                _open_table(item, path, table_cache)
                if item.config.data.transform:
                    _try_transform(item, table_cache.table(path))


def open_train(config: "Config", cache: Location, *, pin: bool = False) -> Source:
    return _open(sets_of(config)[0], cache, pin)


def open_valid(config: "Config", cache: Location, *, pin: bool = False) -> dict[str | None, Source]:
    """The validation sources by name, which is None for the only set if that has none."""
    return {item.name: _open(item, cache, pin) for item in sets_of(config)[1:]}


def fingerprints(config: "Config", cache: Location) -> dict[str, str]:
    """What a run records of each set, by its setting. The data must have been prepared."""
    return {key: _fingerprint(item, cache) for key, item in zip(config.data.sets, sets_of(config), strict=True)}


def _fingerprint(item: RowSet, cache: Location) -> str:
    table_cache, content = item.table_cache(cache, writes=True), dict[str, Any]()
    if (path := _path(item, table_cache)) is not None:
        with item.named_in_errors():
            content["bytes"] = table_cache.inner_digest(path)
    else:
        assert isinstance(item.origin, Use)
        content["rows"] = sketch_of(item.key, item.origin, item.config.seed)
    return fingerprint.join(_open(item, cache, False).fingerprint, item.config.data.revision, content)


def _path(item: RowSet, table_cache: TableCache) -> str | None:
    """Where its table is; None for a Dataset."""
    return ray_tables.written(item.key, item.origin, table_cache) if isinstance(item.origin, Use) else item.origin


def _open(item: RowSet, cache: Location, pin: bool) -> Source:
    data, seed, table_cache = item.config.data, item.config.seed, item.table_cache(cache)
    if (path := _path(item, table_cache)) is None:
        assert isinstance(item.origin, Use)
        lazy = LazyDataset(item.key, item.origin, seed, known_outline(item.origin, seed))
        return DatasetSource(lazy, item.order_spec(lazy.outline.rows), data, item.training, pin)
    if data.transform is None:
        return _open_table(item, path, table_cache, pin)
    return TransformedSource(_open_table(item, path, table_cache), partial(_transformer, item), data.loaders, pin)


def _transformer(item: RowSet) -> Fetcher:
    use, seed = item.config.data.transform, item.config.seed
    assert use
    return Fetcher("data.transform", None, [(use.name, bind(use, seed, item.training))], seed)


def _try_transform(item: RowSet, table: Table) -> None:
    with item.named_in_errors():
        samples = first_rows(table, _batch_columns(item, table))
    require_repeatable("data.transform", partial(_transformer, item), samples, item.training)


def _batch_columns(item: RowSet, table: Table) -> list[str]:
    return [name for name in table.schema.names if not item.config.data.columns or name not in item.order_columns]


def _open_table(item: RowSet, path: str, table_cache: TableCache, pin: bool = False) -> Source:
    data, budget = item.config.data, table_cache.budget
    with item.named_in_errors():
        table = table_cache.table(path)
        spec = item.table_order_spec(table, path)
        columns = _batch_columns(item, table)
        split, weights = spec.selection.split, None
        if item.held_out:
            held_out = HeldOutTable(table, split)
            # Spread over a streamed table, these rows would have each validation read all of it.
            name = name_for("valid", held_out.digest, table.schema.names, budget, data.csv)
            table = held_out if budget.fits(table) else table_cache.copy(held_out, name)
            spec = OrderSpec(Selection(Split(table.rows)), spec.seed, spec.batch_size)
        if budget.fits(table):
            return InMemorySource(table, spec, columns, budget, pin)
        if spec.weights:
            fingerprint = spec.fingerprint(table.digest, table.starts.tobytes())
            name = name_for("weights", fingerprint, split, spec.weights)
            weights = table_cache.cached(name, lambda: weigh_blocks(table, spec))
        return StreamedSource(table, spec, columns, budget, pin, weights)
