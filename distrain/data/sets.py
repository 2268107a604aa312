"""The sets of rows that a config names, and what it asks of each: its columns and its order."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pyarrow import types

from distrain.config.sections.data import Data, From, Mix, Origin
from distrain.config.sections.run import BatchBudget, Config
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.schemas import is_bytes, is_list, require_columns
from distrain.data.arrow.table import Table
from distrain.data.sampling.orders import OrderSpec
from distrain.data.sampling.selection import Selection, Split, read_excluded, split_of
from distrain.data.tables.cache import TableCache
from distrain.errors import InputError
from distrain.seeding import Purpose, derive
from distrain.storage import Location


class RowSet(NamedTuple):
    """The rows of one table or Dataset. `key` is its setting, and `data` the section with its own settings in force.

    One that is `held_out` is part of the training rows. One in a mixture has a `source` name, and a `share` of steps.
    """

    config: Config
    key: str
    origin: Origin
    data: Data
    training: bool = False
    held_out: bool = False
    source: str | None = None
    share: float = 1.0
    mapped: str | None = None  # the name of its map's output in the cache
    is_part: bool = False  # whether that output is of only the rows on this side of `data.valid`

    @property
    def budget(self) -> Budget:
        """The sources of a mixture have equal parts of `data.memory`."""
        whole = Budget(int(self.data.memory))
        return whole.share(1 / len(self._sources)) if self.source else whole

    @property
    def _sources(self) -> list[str]:
        train = self.config.data.train
        return list(train.sources) if isinstance(train, Mix) else []

    @property
    def order_columns(self) -> list[str]:
        """The columns that are read only for the order's sake."""
        data, size = self.data, self.config.batch_size
        if not data.columns or data.map:
            return []
        names = [data.weights, data.group_by_length] if self.training or self.held_out else []
        names += [size.of] if isinstance(size, BatchBudget) else []
        return [name for name in dict.fromkeys(names) if name and name not in data.columns]

    def batch_columns(self, table: Table) -> list[str]:
        return [name for name in table.schema.names if name not in self.order_columns]

    def split(self, rows: int) -> Split:
        """Which of so many rows, before any packing, `data.valid` holds out."""
        is_split = self.training or self.held_out
        return split_of(rows, self.config.data.valid, self.config.seed) if is_split else Split(rows)

    def selection(self, rows: int) -> Selection:
        """Those of its table's rows that are on its side of `data.valid`."""
        return Selection(Split(rows)) if self.is_part else Selection(self.split(rows), held_out=self.held_out)

    def order_spec(self, rows: int) -> OrderSpec:
        """For so many rows. Packed ones were held out, or not, as documents."""
        data, seed = self.data, self.config.seed
        size = max(1, round(self.config.batch_total * self.share))
        if self.source:
            seed = derive(seed, Purpose.ORDER, zlib.crc32(self.source.encode()))
        selection = Selection(Split(rows)) if data.pack else self.selection(rows)
        if not self.training:
            return OrderSpec(selection, seed, size)
        selection = Selection.without(selection.split, self.excluded(rows))
        if not selection.rows:
            raise InputError(f"data.exclude: {data.exclude} leaves no row of {self.key} to train on")
        return OrderSpec(selection, seed, size, data.shuffle, data.weights, data.group_by_length)

    def excluded(self, rows: int) -> np.ndarray:
        return read_excluded(self.data.exclude, rows, self.source, self._sources)

    def table_order_spec(self, table: Table) -> OrderSpec:
        """The order of a table's rows. It refuses columns that cannot give one."""
        spec, size = self.order_spec(table.rows), self.config.batch_size
        where = self.origin if isinstance(self.origin, str) and not self.data.map else self.key
        measured = {"data.weights": spec.weights, "data.group_by_length": spec.lengths}
        for key, name in (measured | {"batch_size.of": size.of if isinstance(size, BatchBudget) else None}).items():
            if name is not None:
                require_columns([name], table.schema.names, f"{key}: {where}")
                kind = table.schema.field(name).type
                is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
                gives_length = key != "data.weights" and (is_list(kind) or is_bytes(kind))
                if not (is_number or gives_length):
                    needed = "a number" if key == "data.weights" else "a list, text or a length"
                    raise InputError(f"{key}: column {name} of {where} must hold {needed} in each row")
        return spec

    def table_cache(self, cache: Location, writes: bool = False) -> TableCache:
        data = self.data
        columns = data.columns and [*data.columns, *self.order_columns]
        options = ReadOptions(columns, data.csv, data.dtypes, data.fill, raw=data.map is not None)
        return TableCache(cache, self.budget, options, writes)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            is_named = str(error).startswith(("data.", "batch_size."))
            raise (error if is_named else InputError(f"{self.key}: {error}")) from None


def sets_of(config: Config) -> dict[str, list[RowSet]]:
    """The training set and then each validation set, by its setting. A mixture has several sources, by name."""
    sets: dict[str, list[RowSet]] = {}
    for key, given in config.data.sets.items():
        training = key == "data.train"
        if isinstance(given, float):
            sets[key] = [each._replace(training=False, held_out=True) for each in sets["data.train"]]
        elif isinstance(given, Mix):
            total = sum(each.weight or 0 for each in given.sources.values())
            sets[key] = [
                _row_set(config, f"{key}.mix.{name}", each, training)._replace(source=name, share=each.weight / total)
                for name, each in sorted(given.sources.items())
            ]
        else:
            sets[key] = [_row_set(config, key, given, training)]
    return sets


def _row_set(config: Config, key: str, given: Origin | From, training: bool) -> RowSet:
    if isinstance(given, From):
        return RowSet(config, key, given.origin, replace(config.data, **given.settings), training)
    return RowSet(config, key, given, config.data, training)


def all_row_sets(config: Config) -> list[RowSet]:
    return [item for items in sets_of(config).values() for item in items]
