"""From the config to sources: what the driver checks and prepares, and what each worker opens."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distrain.config.references import Use
from distrain.data.dataset import Built, DatasetSource
from distrain.data.files import find_files
from distrain.data.footers import survey
from distrain.data.held import HeldSource
from distrain.data.orders import Recipe
from distrain.data.parquet import ParquetTable
from distrain.data.selection import Selection, Split
from distrain.data.source import Source
from distrain.data.table import Budget
from distrain.errors import InputError
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.config.settings import Config


def inspect(config: "Config") -> None:
    open_train(config, Location(config.dir))
    open_valid(config, Location(config.dir))


def needs_ray(config: "Config") -> bool:
    return False


def prepare(config: "Config", cache: Location, write_dataset: Callable[[Any, Location], None] | None = None) -> None:
    pass


def open_train(config: "Config", cache: Location, *, pin: bool = False) -> Source:
    return _open(config, "data.train", config.data.train, True, pin)


def open_valid(config: "Config", cache: Location, *, pin: bool = False) -> dict[str | None, Source]:
    valid: Any = config.data.valid
    named = {} if valid is None else valid if isinstance(valid, dict) else {None: valid}
    return {name: _open(config, "data.valid", origin, False, pin) for name, origin in named.items()}


def _open(config: "Config", key: str, origin: Any, training: bool, pin: bool) -> Source:
    def recipe(rows: int) -> Recipe:
        return Recipe(Selection(Split(rows)), config.seed, config.batch_size, training and config.data.shuffle)

    if isinstance(origin, Use):
        built = Built(key, origin, config.seed)
        return DatasetSource(built, recipe(built.rows), config.data, training, pin)
    try:
        files, budget = find_files(origin)[1], Budget(config.data.memory)
        table = ParquetTable(files, survey(files, config.data.columns), budget)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    return HeldSource(table, recipe(table.rows), table.schema.names, budget, pin)
