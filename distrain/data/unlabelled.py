"""The settings under which a run's task gets new rows to predict for: one by one, in order, and with no labels."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from distrain.config.references import Use
from distrain.config.sections.data import Data, From, Origin
from distrain.config.sections.run import BatchBudget, Config
from distrain.data.arrow.batches import cut
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import conform
from distrain.data.arrow.from_python import record_batch
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.schemas import is_bytes, item_type, plain_schema
from distrain.data.datasets.identification import probe
from distrain.data.datasets.map_style import comes_from
from distrain.data.formats.files import find_files
from distrain.data.formats.footers import survey
from distrain.data.formats.parquet import ParquetTable
from distrain.data.formats.scanned import ScannedFiles
from distrain.data.loading import stand_ins
from distrain.data.loading.forks import in_fork
from distrain.data.loading.functions import bind
from distrain.data.preparing import as_prepared, lazy_dataset, path_of
from distrain.data.sets import sets_of
from distrain.data.streams import open_by_length
from distrain.errors import InputError, MissingColumn
from distrain.storage import Location

_PIECE_BYTES, _SEARCHED_BYTES = 1 << 20, 256 << 20


def for_prediction(data: Data, origin: Origin, trained_on: Data, seed: int, typed: Collection[str]) -> Data:
    """`data` as it holds for `origin`, less what it says of absent columns. `typed` are settings to leave alone."""
    if data.pack and not data.map and isinstance(origin, Use):
        data = replace(data, map=Use(_unchanged))  # training read it as a table too
    data = replace(data, valid=origin, pack=None, weights=None, group_by_length=None, exclude=None, drop_last=False)
    if data.collate and (data.map or isinstance(origin, str)):
        raise InputError(
            "data.collate: the run made its batches from a Dataset's rows, and a table's come ready made; give a "
            "Dataset as the data or, if the task's predict takes a table's batches, add data.collate=null"
        )
    if isinstance(origin, Use):
        present = _columns_of_dataset(origin, seed) if data.columns else None
        wanted = present and [name for name in data.columns or () if name in present]
        data = data if "columns" in typed else replace(data, columns=wanted or None)
    else:
        data, present = _fitted_to_table(data, origin, typed)
    return _with_stand_ins(data, trained_on, present or (), seed) if data.map or data.transform else data


def _unchanged(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return columns


def _columns_of_dataset(use: Use, seed: int) -> list[str] | None:
    if (lazy := probe("data.valid", use, seed)) is None:
        return None
    row = dict.fromkeys(lazy.dataset.column_names) if comes_from("datasets", lazy.dataset) else lazy.dataset[0]
    return list(row) if isinstance(row, dict) else None


def _fitted_to_table(data: Data, path: str, typed: Collection[str]) -> tuple[Data, list[str]]:
    """Also the columns that have any values."""
    while True:
        try:
            schema, pieces = _scan(path, data)
            break
        except MissingColumn as error:
            others = [name for name in data.columns or () if not f".{name}".endswith(f".{error.name}")]
            if "columns" in typed or not others or others == data.columns:
                raise
            data = replace(data, columns=others)
    empty = set(schema.names)
    while empty and (piece := next(pieces, None)) is not None:
        empty = {name for name in empty if piece[name].null_count == len(piece)}
    present = [name for name in schema.names if name not in empty]
    if data.map:  # it is given nulls as they are, and `dtypes` and `fill` may name its output
        return data, present
    unreadable = {name for name in empty - set(data.fill) if not is_bytes(item_type(schema.field(name).type))}
    if unreadable and present and "columns" not in typed:
        data = replace(data, columns=[name for name in data.columns or schema.names if name not in unreadable])
    read = set(schema.names) - unreadable
    dtypes = data.dtypes if "dtypes" in typed else _of_columns(data.dtypes, read)
    fill = data.fill if "fill" in typed else _of_columns(data.fill, read)
    return replace(data, dtypes=dtypes, fill=fill), present


def _of_columns(by_name: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if name in names or name.partition(".")[0] in names}


def _scan(path: str, data: Data, max_files: int | None = None) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """A table's rows as a map would get them. This writes nothing."""
    (kind, files), budget = find_files(path), Budget(int(data.memory))
    files, options = files[:max_files], ReadOptions(data.columns, data.csv, raw=True)
    if kind == "parquet":
        table = ParquetTable(files, survey(files, options), options, budget)
        return table.schema, table.scan(_PIECE_BYTES)
    scanned = ScannedFiles(kind, files, options, budget)
    return scanned.schema, scanned.scan()


def _with_stand_ins(data: Data, trained_on: Data, present: Collection[str], seed: int) -> Data:
    """There are none unless one of the run's training tables is within reach."""
    if (rows := _training_rows(trained_on, present)) is None:
        return data
    transform = data.transform
    if transform:
        with contextlib.suppress(InputError):
            transform = _transform_carrying(transform, data, rows, present, seed)
    return replace(data, map=data.map and _carrying(data.map, rows.to_pydict(), rows, present), transform=transform)


def _training_rows(trained_on: Data, present: Collection[str]) -> pa.RecordBatch | None:
    for key, source in trained_on.sources.items():
        path = source.origin if isinstance(source, From) else source
        if key.startswith("data.train") and isinstance(path, str):
            with contextlib.suppress(InputError, OSError):
                return _varied_rows(path, trained_on.in_force[key], present)
    return None


def _transform_carrying(transform: Use, data: Data, rows: pa.RecordBatch, present: Collection[str], seed: int) -> Use:
    """Its stand-ins are a batch of tensors, made of any map's output."""
    if data.map:
        rows, present = in_fork(partial(_mapped, data.map, rows, seed)), ()
        if rows is None:
            return transform
    names = rows.schema.names
    options = ReadOptions(dtypes=_of_columns(data.dtypes, names), fill=_of_columns(data.fill, names))
    rows = conform(rows, plain_schema(rows.schema, "data.train", options), "data.train", 0, options)
    [batch] = cut(rows, [len(rows)])
    return _carrying(transform, batch, rows, present)


def _mapped(use: Use, rows: pa.RecordBatch, seed: int) -> pa.RecordBatch:
    return record_batch(bind(use, seed, False)(rows.to_pydict()), "data.map")


def _varied_rows(path: str, data: Data, present: Collection[str]) -> pa.RecordBatch | None:
    """A few rows that differ in the columns which are not `present`. A table may well be sorted by its label."""
    schema, pieces = _scan(path, data, max_files=64)
    if not (absent := [name for name in schema.names if name not in present]):
        return None
    seen: dict[str, set[str]] = {name: set() for name in absent}
    found, searched = [], 0
    for piece in pieces:
        for name, values in seen.items():
            column = piece[name] if not pa.types.is_nested(piece[name].type) else piece[name][: stand_ins.ROWS]
            firsts = {repr(value): row for row, value in enumerate(column.to_pylist()) if value is not None}
            for text in itertools.islice((text for text in firsts if text not in values), stand_ins.ROWS - len(values)):
                values.add(text)
                found.append(piece.take([firsts[text]]))
        searched += piece.nbytes
        if searched > _SEARCHED_BYTES or all(len(values) > 1 for values in seen.values()):
            break
    return pa.concat_batches(found) if found else None


def _carrying(use: Use, columns: dict[str, Any], rows: pa.RecordBatch, present: Collection[str]) -> Use:
    """A column that never varies is left out, as nothing could show what depends on it."""
    varied = [name for name in rows.schema.names if name not in present and len(set(map(repr, rows[name]))) > 1]
    own = {key: values for key, values in columns.items() if key in varied or key.partition("_length")[0] in varied}
    return replace(use, args=use.args | {stand_ins.ARGUMENT: stand_ins.StandIns(own, len(rows))}) if own else use


def count_unmapped(config: Config, cache: Location) -> int:
    """The rows that the prepared `data.valid` had before its map."""
    [item] = sets_of(config)["data.valid"]
    table_cache = item.table_cache(cache, writes=True)
    path = path_of(item, table_cache)
    return table_cache.table(path, to_scan=True).rows if path else lazy_dataset(item).outline.rows


def longest_row(config: Config, budget: BatchBudget, cache: Location) -> float | None:
    """The greatest length in the prepared `data.valid`. None if it lacks what the budget measures, as a label."""
    [item] = sets_of(replace(config, batch_size=budget))["data.valid"]
    table_cache = item.table_cache(cache, writes=True)
    try:
        return float(open_by_length(as_prepared(item, table_cache), table_cache, budget).histogram.lengths[-1])
    except MissingColumn:
        return None
