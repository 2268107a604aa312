"""The table to which a Ray Dataset is written once. The writing itself is passed in, as only `ray/` imports Ray."""

import json
from collections.abc import Callable
from typing import Any

from distrain.config.references import Use
from distrain.data.datasets.identification import build, known_outline, wants_ray
from distrain.data.datasets.map_style import LazyDataset, comes_from
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.lineage import lineage_of
from distrain.errors import InputError
from distrain.redaction import redacted
from distrain.storage import Location

Write = Callable[[Any, Location], None]


def written(key: str, use: Use, cache: TableCache) -> str | None:
    """The table's path, if it is complete."""
    name = _name(key, use)
    folder = (cache.find(f"{name}.json") or {}).get("current", name)
    return None if cache.find(f"{folder}/_written.json") is None else str(cache.folder / folder)


def write_once(key: str, use: Use, seed: int, cache: TableCache, write: Write | None) -> None:
    """Does nothing unless `use` gives a Ray Dataset, whose code or input has no table yet.

    Earlier tables are kept: Ray might not give the same bytes again, and undoing an edit must let a run go on.
    """
    if known_outline(use, seed) or not (written(key, use, cache) or wants_ray(key, use, seed)):
        return
    name, lineage = _name(key, use), lineage_of(use, cache.folder)
    index = cache.find(f"{name}.json") or {"current": name, "tables": {}}
    tables: dict[str, list[str]] = index["tables"]
    input_is_gone = not lineage.files and tables.get(index["current"], [None])[0] == lineage.code
    if input_is_gone or not tables:
        folder = index["current"]
    else:
        folder = next((each for each in tables if tables[each] == list(lineage)), f"{name}-{len(tables)}")
    if cache.find(f"{folder}/_written.json") is None:
        if write is None:
            raise InputError(f"{key}: {use.name} needs Ray, and this run has none; set cluster.workers to 1 or more")
        built = build(LazyDataset(key, use, 0))  # not the run's seed: trials of any seed share the table
        if not comes_from("ray.data", built):
            return
        _write(key, use, built, cache.folder / folder, write)
        tables = tables | {folder: list(lineage_of(use, cache.folder))}  # it may have fetched its own input
    if (updated := {"current": folder, "tables": {folder: list(lineage)} | tables}) != index:
        (cache.folder / f"{name}.json").write_json(updated)


def _write(key: str, use: Use, built: Any, folder: Location, write: Write) -> None:
    folder.remove()
    write(built, folder)
    if not folder.names():
        raise InputError(f"{key}: {use.name} gives an empty Ray Dataset")
    (folder / "_written.json").write_json({"use": use.name})


def _name(key: str, use: Use) -> str:
    """It must be the same in every process, so an object among the arguments counts only by its type.

    A secret does not count, as it may change while a run goes on.
    """
    return name_for("ray", key, use.name, json.dumps(_stable(redacted(use.args, arguments=True))))


def _stable(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted(([str(name), _stable(item)] for name, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    plain = value is None or isinstance(value, bool | int | float | str)
    return value if plain else getattr(value, "__qualname__", type(value).__qualname__)
