"""From the config to sources: what the driver checks and prepares, and what each worker opens."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pyarrow import types

from distrain.config.data import Origin
from distrain.config.references import Use
from distrain.data.columns import is_bytes, is_list, require_columns
from distrain.data.dataset import Built, DatasetSource, comes_from, measure_dataset
from distrain.data.functions import check_function
from distrain.data.held import HeldSource
from distrain.data.orders import Order, Recipe
from distrain.data.probe import build, known_outline, probe, wants_ray
from distrain.data.selection import Selection, Split, read_excluded, split_of
from distrain.data.shelf import Shelf, name_for
from distrain.data.source import Source
from distrain.data.streamed import StreamedSource, weigh_blocks
from distrain.data.table import Budget, HeldOutTable, Table
from distrain.data.transformed import TransformedSource
from distrain.errors import InputError
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.config.settings import Config

_FEW_BYTES, _FEW_BLOCKS = 16 << 20, 256  # up to these, `inspect` reads every row of a table
_preparing = threading.Lock()  # a sweep's trials may ask at the same time


class _Set(NamedTuple):
    key: str
    origin: Origin
    training: bool = False
    name: str | None = None
    held_out: bool = False


def inspect(config: "Config") -> None:
    """Refuse what can quickly be seen to be wrong. It writes nothing, and starts no Ray."""
    data, opener = config.data, _Opener(config, Location(str(config.dir)) / "prepared")
    for use in filter(None, (data.collate, data.transform)):
        check_function(use)
    kinds = {opener.inspect(item) for item in _sets(config) if not item.held_out}
    if data.collate and kinds == {"table"}:
        raise InputError("data.collate: it is for Datasets, as a table's batches come ready made; use data.transform")
    if data.columns and kinds == {"dataset"}:
        raise InputError("data.columns: it is for tables, and this data is a Dataset; remove the setting")


def needs_ray(config: "Config") -> bool:
    """Whether some `use` gives a Ray Dataset."""
    return any(isinstance(item.origin, Use) and wants_ray(item.key, item.origin, config.seed) for item in _sets(config))


def prepare(config: "Config", cache: Location, write_dataset: Callable[[Any, Location], None] | None = None) -> None:
    """Do in `cache` all the work that is needed only once. Whatever it finds done, it leaves."""
    opener = _Opener(config, cache, writes=True)
    with _preparing:
        for item in _sets(config):
            if isinstance(item.origin, Use) and not item.held_out:
                opener.write_ray_dataset(item.key, item.origin, write_dataset)
            if (path := opener.path(item)) is not None:
                opener.open_table(item, path)


def open_train(config: "Config", cache: Location, *, pin: bool = False) -> Source:
    return _Opener(config, cache, pin=pin).open(_sets(config)[0])


def open_valid(config: "Config", cache: Location, *, pin: bool = False) -> dict[str | None, Source]:
    """By name, which is None for the only set if that has none."""
    return {item.name: _Opener(config, cache, pin=pin).open(item) for item in _sets(config)[1:]}


def _sets(config: "Config") -> list[_Set]:
    train, valid = _Set("data.train", config.data.train, training=True), config.data.valid
    if isinstance(valid, float):
        return [train, train._replace(training=False, held_out=True)]
    if isinstance(valid, dict):
        return [train, *(_Set(f"data.valid.{name}", origin, name=name) for name, origin in valid.items())]
    return [train] if valid is None else [train, _Set("data.valid", valid)]


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (error if str(error).startswith("data.") else InputError(f"{key}: {error}")) from None


@dataclass(frozen=True)
class _Opener:
    config: "Config"
    cache: Location
    pin: bool = False
    writes: bool = False

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.cache, Budget(int(self.config.data.memory)), self.config.data.csv, self.writes)

    def inspect(self, item: _Set) -> str:
        """Check one set, and say what kind it is."""
        if isinstance(item.origin, Use):
            dataset = probe(item.key, item.origin, self.config.seed)
            return "table" if dataset is None else self._inspect_dataset(item, dataset)
        with _about(item.key):
            table = self.shelf.glance(item.origin, self._columns(item))
            if table is None:
                read_excluded(self.config.data.exclude, 2**63)
                return "table"
            recipe = self._recipe(item, table.rows)
            _check_order_columns(table, recipe, item.origin)
            small = min(_FEW_BYTES, max(self.config.data.memory, 1 << 20))
            if table.sizes.sum() <= small and len(table.sizes) <= _FEW_BLOCKS:
                HeldSource(table, recipe, table.schema.names, self.shelf.budget, False).check()
        return "table"

    def _inspect_dataset(self, item: _Set, dataset: Any) -> str:
        data, recipe = self.config.data, self._recipe(item, len(dataset))
        Order(recipe, lambda name: measure_dataset(dataset, name, recipe)).check()
        if not comes_from("datasets", dataset):
            return "dataset"
        require_columns(data.columns or (), dataset.column_names, item.key)
        return "Hugging Face"

    def write_ray_dataset(self, key: str, use: Use, write: Callable[[Any, Location], None] | None) -> None:
        if known_outline(use, self.config.seed) or self._written(key, use) or not wants_ray(key, use, self.config.seed):
            return
        if write is None:
            raise InputError(f"{key}: {use.name} needs Ray, and this run has none; set cluster.workers to 1 or more")
        built = build(key, use, 0)  # not the run's seed: trials of any seed share the table
        if comes_from("ray.data", built):
            folder = self.cache / _ray_name(key, use)
            folder.remove()
            write(built, folder)
            if not folder.names():
                raise InputError(f"{key}: {use.name} gives an empty Ray Dataset")
            (folder / "_written.json").write_json({"use": use.name})

    def _written(self, key: str, use: Use) -> bool:
        return self.shelf.find(f"{_ray_name(key, use)}/_written.json") is not None

    def path(self, item: _Set) -> str | None:
        """Where its table is; None for a Dataset."""
        if not isinstance(item.origin, Use):
            return item.origin
        return str(self.cache / _ray_name(item.key, item.origin)) if self._written(item.key, item.origin) else None

    def open(self, item: _Set) -> Source:
        data, seed = self.config.data, self.config.seed
        if (path := self.path(item)) is None:
            assert isinstance(item.origin, Use)
            built = Built(item.key, item.origin, seed, known_outline(item.origin, seed))
            return DatasetSource(built, self._recipe(item, built.outline.rows), data, item.training, self.pin)
        if data.transform is None:
            return self.open_table(item, path, self.pin)
        return TransformedSource(
            self.open_table(item, path), data.transform, seed, item.training, data.loaders, self.pin
        )

    def open_table(self, item: _Set, path: str, pin: bool = False) -> Source:
        shelf, budget, columns = self.shelf, self.shelf.budget, self.config.data.columns
        with _about(item.key):
            table = shelf.table(path, self._columns(item))
            recipe = self._recipe(item, table.rows)
            _check_order_columns(table, recipe, path)
            shown = [name for name in table.schema.names if not columns or name not in self._order_columns(item)]
            split, weights = recipe.selection.split, None
            if item.held_out:
                held_out = HeldOutTable(table, split)
                # Spread over a streamed table, these rows would have each validation read all of it.
                name = name_for("valid", held_out.digest, table.schema.names, budget, self.config.data.csv)
                table = held_out if budget.holds(table) else shelf.copy(held_out, name)
                recipe = Recipe(Selection(Split(table.rows)), recipe.seed, recipe.batch_size)
            if budget.holds(table):
                source: HeldSource | StreamedSource = HeldSource(table, recipe, shown, budget, pin)
            else:
                if recipe.weights:
                    name = name_for(
                        "weights", recipe.fingerprint(table.digest, table.starts.tobytes()), split, recipe.weights
                    )
                    weights = shelf.note(name, lambda: weigh_blocks(table, recipe))
                source = StreamedSource(table, recipe, shown, budget, pin, weights)
        return _Renumbered(source, split) if item.held_out else source

    def _order_columns(self, item: _Set) -> list[str]:
        """Those that are read only for the order's sake."""
        data = self.config.data
        names = (data.weights, data.group_by_length) if item.training or item.held_out else ()
        return [name for name in dict.fromkeys(names) if name and name not in (data.columns or ())]

    def _columns(self, item: _Set) -> list[str] | None:
        return self.config.data.columns and [*self.config.data.columns, *self._order_columns(item)]

    def _recipe(self, item: _Set, rows: int) -> Recipe:
        data, seed, size = self.config.data, self.config.seed, self.config.batch_size
        split = split_of(rows, data.valid, seed) if item.training or item.held_out else Split(rows)
        if not item.training:
            return Recipe(Selection(split, held_out=item.held_out), seed, size)
        selection = Selection.without(split, read_excluded(data.exclude, rows))
        if not selection.rows:
            raise InputError(f"data.exclude: {data.exclude} leaves no row to train on")
        return Recipe(selection, seed, size, data.shuffle, data.weights, data.group_by_length)


class _Renumbered:
    """Held-out rows under the indices that they have in the whole table."""

    def __init__(self, source: Source, split: Split) -> None:
        self.rows, self.fingerprint, self.read, self._split = source.rows, source.fingerprint, source.read, split

    def row_ids(self, epoch: int, start: int, stop: int) -> list[int]:
        return self._split.ids(np.arange(start, stop)).tolist()


def _ray_name(key: str, use: Use) -> str:
    """It must be the same in every process, so an object among the arguments counts only by its type."""
    return name_for("ray", key, use.name, json.dumps(_stable(use.args)))


def _stable(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted(([str(name), _stable(item)] for name, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    plain = value is None or isinstance(value, bool | int | float | str)
    return value if plain else getattr(value, "__qualname__", type(value).__qualname__)


def _check_order_columns(table: Table, recipe: Recipe, path: str) -> None:
    for key, name in (("data.weights", recipe.weights), ("data.group_by_length", recipe.lengths)):
        if name is not None:
            require_columns([name], table.schema.names, f"{key}: {path}")
            kind = table.schema.field(name).type
            number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
            if not number and (key == "data.weights" or not (is_list(kind) or is_bytes(kind))):
                needed = "a number" if key == "data.weights" else "a list, text or a length"
                raise InputError(f"{key}: column {name} of {path} must hold {needed} in each row")
