"""What the driver checks of the data before anything starts."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from distrain import layout
from distrain.config.references import Use
from distrain.data.arrow.schemas import require_columns
from distrain.data.datasets.identification import probe
from distrain.data.datasets.map_style import DatasetRows, LazyDataset, comes_from, fetcher_of
from distrain.data.loading.content import spread
from distrain.data.loading.dropped import RowList
from distrain.data.loading.fetching import Fetcher
from distrain.data.loading.functions import check_function
from distrain.data.loading.repeatable import Sample, require_repeatable
from distrain.data.sets import RowSet, all_row_sets
from distrain.data.stages.packing import packed_schema
from distrain.data.tables.in_memory import InMemoryRows, LoadedTable
from distrain.errors import InputError
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.config.sections.run import Config

_FEW_BYTES, _FEW_BLOCKS = 16 << 20, 256  # up to these, every row of a table is read
_TRIED = 33  # rows of a Dataset that are read twice


def inspect(config: "Config") -> None:
    """Refuse what can quickly be seen to be wrong. It writes nothing, and starts no Ray."""
    data = config.data
    for use in data.functions:
        check_function(use)
    kinds = {item.key: _inspect_set(item) for item in all_row_sets(config) if not item.held_out}
    if data.collate and set(kinds.values()) == {"table"}:
        raise InputError("data.collate: it is for Datasets, as a table's batches come ready made; use data.transform")
    if data.columns and set(kinds.values()) == {"dataset"}:
        raise InputError("data.columns: it is for tables, and this data is a Dataset; remove the setting")


def _inspect_set(item: RowSet) -> str:
    """Check one set, and return what its batches are made from: a table, a dataset or a Hugging Face one."""
    if isinstance(item.origin, Use):
        lazy = probe(item.key, item.origin, item.config.seed)
        return "table" if lazy is None or item.data.map or item.data.pack else _inspect_dataset(item, lazy)
    with item.named_in_errors():
        _inspect_table(item, item.origin)
    return "table"


def _inspect_table(item: RowSet, path: str) -> None:
    data, table_cache = item.data, item.table_cache(Location(str(item.config.dir)) / layout.PREPARED)
    table = table_cache.peek(path)
    if table and data.pack and not data.map:
        packed_schema(table.schema, data.pack, item.key)
    if table is None or data.map or data.pack:
        item.excluded(2**63)
        return
    spec = item.table_order_spec(table)
    if table.sizes.sum() <= min(_FEW_BYTES, max(data.memory, 1 << 20)) and len(table.sizes) <= _FEW_BLOCKS:
        InMemoryRows(LoadedTable(table, table_cache.budget), spec, table.schema.names).check()


def _inspect_dataset(item: RowSet, lazy: LazyDataset) -> str:
    dataset, data, seed = lazy.dataset, item.data, item.config.seed
    DatasetRows(lazy, item.order_spec(len(dataset)), data).check()
    is_hugging_face = comes_from("datasets", dataset)
    if is_hugging_face:
        require_columns(data.columns or (), dataset.column_names, item.key)
    if item.source and not data.collate:  # how its rows are joined depends on the other sources
        data = replace(data, collate=Use(_as_they_are), transform=None)
    if not lazy.has_threads:  # the copies that are compared would have none
        build = partial(fetcher_of, lazy, data, seed, item.training)
        require_repeatable(item.key, build, _samples(len(dataset)), item.training)
    return "Hugging Face" if is_hugging_face else "dataset"


def _as_they_are(rows: list[Any]) -> list[Any]:
    return rows


def _samples(rows: int) -> list[Sample]:
    """The rows to read twice: a single one first, as they may be slow, then pairs, which more collates can join."""
    ids = spread(rows)[:_TRIED]
    groups = [ids[:1], *(ids[start : start + 2] for start in range(1, len(ids), 2))]
    return [Sample(partial(_read, group), group) for group in groups]


def _read(ids: list[int], fetcher: Fetcher, epoch: int) -> RowList:
    return RowList(fetcher.rows(epoch, ids))
