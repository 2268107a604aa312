"""The sets of rows that a config names, and what it asks of each: its columns and its order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from pyarrow import types

from distrain.config.sections.data import Origin
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.schemas import is_bytes, is_list, require_columns
from distrain.data.arrow.table import Table
from distrain.data.sampling.orders import OrderSpec
from distrain.data.sampling.selection import Selection, Split, read_excluded, split_of
from distrain.data.tables.cache import TableCache
from distrain.errors import InputError
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.config.sections.run import Config


class RowSet(NamedTuple):
    """A training or validation set. `key` is its setting. One that is `held_out` is part of the training rows."""

    config: "Config"
    key: str
    origin: Origin
    training: bool = False
    name: str | None = None
    held_out: bool = False

    @property
    def order_columns(self) -> list[str]:
        """The columns that are read only for the order's sake."""
        data = self.config.data
        names = (data.weights, data.group_by_length) if self.training or self.held_out else ()
        return [name for name in dict.fromkeys(names) if name and name not in (data.columns or ())]

    @property
    def columns(self) -> list[str] | None:
        return self.config.data.columns and [*self.config.data.columns, *self.order_columns]

    def order_spec(self, rows: int) -> OrderSpec:
        data, seed, size = self.config.data, self.config.seed, self.config.batch_size
        split = split_of(rows, data.valid, seed) if self.training or self.held_out else Split(rows)
        if not self.training:
            return OrderSpec(Selection(split, held_out=self.held_out), seed, size)
        selection = Selection.without(split, read_excluded(data.exclude, rows))
        if not selection.rows:
            raise InputError(f"data.exclude: {data.exclude} leaves no row to train on")
        return OrderSpec(selection, seed, size, data.shuffle, data.weights, data.group_by_length)

    def table_order_spec(self, table: Table, path: str) -> OrderSpec:
        """The order of a table's rows. It refuses columns that cannot give one."""
        spec = self.order_spec(table.rows)
        for key, name in (("data.weights", spec.weights), ("data.group_by_length", spec.lengths)):
            if name is not None:
                require_columns([name], table.schema.names, f"{key}: {path}")
                kind = table.schema.field(name).type
                is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
                gives_length = key == "data.group_by_length" and (is_list(kind) or is_bytes(kind))
                if not (is_number or gives_length):
                    needed = "a number" if key == "data.weights" else "a list, text or a length"
                    raise InputError(f"{key}: column {name} of {path} must hold {needed} in each row")
        return spec

    def table_cache(self, cache: Location, writes: bool = False) -> TableCache:
        data = self.config.data
        options = ReadOptions(self.columns, data.csv, data.dtypes, data.fill)
        return TableCache(cache, Budget(int(self.config.data.memory)), options, writes)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise (error if str(error).startswith("data.") else InputError(f"{self.key}: {error}")) from None


def sets_of(config: "Config") -> list[RowSet]:
    """The config's sets of rows, the training set first."""
    sets: list[RowSet] = []
    for key, origin in config.data.sets.items():
        if isinstance(origin, float):
            sets.append(sets[0]._replace(training=False, held_out=True))
        else:
            name = key.removeprefix("data.valid.") if key.startswith("data.valid.") else None
            sets.append(RowSet(config, key, origin, training=key == "data.train", name=name))
    return sets
