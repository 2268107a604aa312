"""From a set's files or code to the table that its rows are drawn from: read, mapped, held out and packed.

The driver does the work once, in a shared cache. A worker goes the same way, and finds it done.
"""

from typing import Any

from distrain.config.references import Use
from distrain.config.sections.run import Config
from distrain.data.arrow.table import Table
from distrain.data.datasets.identification import known_outline, wants_ray
from distrain.data.datasets.map_style import LazyDataset
from distrain.data.sampling.selection import Selection
from distrain.data.sets import RowSet, all_row_sets
from distrain.data.stages.map_input import DatasetInput, MapInput, TableInput
from distrain.data.stages.mapping import Mapper
from distrain.data.stages.packing import packed_table
from distrain.data.tables import ray_tables
from distrain.data.tables.cache import TableCache, name_for
from distrain.errors import InputError


def needs_ray(config: Config) -> bool:
    """Whether some `use` gives a Ray Dataset."""
    uses = ((item.key, item.origin) for item in all_row_sets(config) if isinstance(item.origin, Use))
    return any(wants_ray(key, use, config.seed) for key, use in uses)


def run_users_code(item: RowSet, cache: TableCache, write_dataset: ray_tables.Write | None) -> None:
    """On the driver: writes out a Ray Dataset, and applies `data.map`. Only it can tell if they must be made again."""
    if isinstance(item.origin, Use) and not item.held_out:
        ray_tables.write_once(item.key, item.origin, item.config.seed, cache, write_dataset)
    path, data = path_of(item, cache), item.data
    if not _is_mapped(item, path):
        return
    with item.named_in_errors():
        rows: MapInput
        if path is None:
            rows = DatasetInput(lazy_dataset(item), data.columns, item.config.seed, data.revision)
        else:
            rows = TableInput(path, cache)
        output = _map(item, Mapper(item.key, data.map, rows, item.training), cache)
    if cache.find(_pointer(item)) != output:
        (cache.folder / _pointer(item)).write_json(output)


def _map(item: RowSet, mapper: Mapper, cache: TableCache) -> dict[str, Any]:
    """Validation rows are held out of the output, unless one row's crops or copies could then end up on both sides."""
    part = Selection(item.split(mapper.rows.rows), held_out=item.held_out)
    if not (part.split.count and (mapper.asks_for_phase or mapper.trial.adds_rows)):
        whole = mapper.output(mapper.all_rows, cache)
        if not part.split.count or cache.written(whole, None).rows <= mapper.rows.rows:
            return {"table": whole, "is_part": False}
    return {"table": mapper.output(part, cache), "is_part": True}


def as_prepared(item: RowSet, cache: TableCache) -> RowSet:
    """The set, with what the driver has noted of its map's output."""
    if not _is_mapped(item, path_of(item, cache)):
        return item
    if (output := cache.find(_pointer(item))) is None:
        raise InputError(f"data.map: its output is not in {cache.folder}; is `dir` shared by all hosts?")
    return item._replace(mapped=output["table"], is_part=output["is_part"])


def table_of(item: RowSet, cache: TableCache, to_scan: bool = False) -> Table | None:
    """The table that a set `as_prepared` is drawn from, or None for a Dataset that is read as it is."""
    pack = item.data.pack
    if item.mapped:
        table = cache.written(item.mapped, None)
    elif path := path_of(item, cache):
        table = cache.table(path, to_scan=to_scan or pack is not None)
    else:
        return None
    if pack is None:
        return table
    return packed_table(item.key, table, content_of(item, cache), item.selection(table.rows), pack, cache)


def content_of(item: RowSet, cache: TableCache) -> object:
    """What stands for a table's rows besides its digest, in the names of the copies that are made from it."""
    path = path_of(item, cache)
    return None if path is None or item.mapped else cache.identity(path)


def path_of(item: RowSet, cache: TableCache) -> str | None:
    """Where its stored table is; None for a Dataset."""
    return ray_tables.written(item.key, item.origin, cache) if isinstance(item.origin, Use) else item.origin


def lazy_dataset(item: RowSet) -> LazyDataset:
    assert isinstance(item.origin, Use)
    return LazyDataset(item.key, item.origin, item.config.seed, known_outline(item.origin, item.config.seed))


def _is_mapped(item: RowSet, path: str | None) -> bool:
    """A Dataset that is to be packed is first stored, as if by a map that changes nothing."""
    return item.data.map is not None or (path is None and item.data.pack is not None)


def _pointer(item: RowSet) -> str:
    """The file in which the driver tells one run's workers which output is theirs."""
    return f"{name_for('mapped', item.config.dir, item.key, item.held_out)}.json"
