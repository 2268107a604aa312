"""The sets of rows that a config names, and what it asks of each: its columns and its order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from pyarrow import types

from distrain.config.sections.data import Origin
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.schemas import is_bytes, is_list, require_columns
from distrain.data.arrow.table import Table
from distrain.data.sampling.orders import Recipe
from distrain.data.sampling.selection import Selection, Split, read_excluded, split_of
from distrain.data.tables.cache import TableCache
from distrain.errors import InputError
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.config.sections.run import Config


class RowSet(NamedTuple):
    """`key` is its setting. One that is `held_out` is a fraction of the training rows."""

    config: "Config"
    key: str
    origin: Origin
    training: bool = False
    name: str | None = None
    held_out: bool = False

    @property
    def order_columns(self) -> list[str]:
        """Those that are read only for the order's sake."""
        data = self.config.data
        names = (data.weights, data.group_by_length) if self.training or self.held_out else ()
        return [name for name in dict.fromkeys(names) if name and name not in (data.columns or ())]

    @property
    def columns(self) -> list[str] | None:
        return self.config.data.columns and [*self.config.data.columns, *self.order_columns]

    def recipe(self, rows: int) -> Recipe:
        data, seed, size = self.config.data, self.config.seed, self.config.batch_size
        split = split_of(rows, data.valid, seed) if self.training or self.held_out else Split(rows)
        if not self.training:
            return Recipe(Selection(split, held_out=self.held_out), seed, size)
        selection = Selection.without(split, read_excluded(data.exclude, rows))
        if not selection.rows:
            raise InputError(f"data.exclude: {data.exclude} leaves no row to train on")
        return Recipe(selection, seed, size, data.shuffle, data.weights, data.group_by_length)

    def table_recipe(self, table: Table, path: str) -> Recipe:
        """Refuses columns that cannot give the order."""
        recipe = self.recipe(table.rows)
        for key, name in (("data.weights", recipe.weights), ("data.group_by_length", recipe.lengths)):
            if name is not None:
                require_columns([name], table.schema.names, f"{key}: {path}")
                kind = table.schema.field(name).type
                number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
                if not number and (key == "data.weights" or not (is_list(kind) or is_bytes(kind))):
                    needed = "a number" if key == "data.weights" else "a list, text or a length"
                    raise InputError(f"{key}: column {name} of {path} must hold {needed} in each row")
        return recipe

    def table_cache(self, cache: Location, writes: bool = False) -> TableCache:
        return TableCache(cache, Budget(int(self.config.data.memory)), self.config.data.csv, writes)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise (error if str(error).startswith("data.") else InputError(f"{self.key}: {error}")) from None


def sets_of(config: "Config") -> list[RowSet]:
    """The training set comes first."""
    sets: list[RowSet] = []
    for key, origin in config.data.sets.items():
        if isinstance(origin, float):
            sets.append(sets[0]._replace(training=False, held_out=True))
        else:
            name = key.removeprefix("data.valid.") if key.startswith("data.valid.") else None
            sets.append(RowSet(config, key, origin, training=key == "data.train", name=name))
    return sets
