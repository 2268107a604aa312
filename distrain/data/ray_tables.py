"""The table to which a Ray Dataset is written once. The writing itself is passed in, as only `ray/` imports Ray."""

import json
from collections.abc import Callable
from typing import Any

from distrain.config.references import Use
from distrain.data.dataset import comes_from
from distrain.data.probe import build, known_outline, wants_ray
from distrain.data.shelf import Shelf, name_for
from distrain.errors import InputError
from distrain.storage import Location

Write = Callable[[Any, Location], None]


def written(key: str, use: Use, shelf: Shelf) -> str | None:
    """The table's path, if it is complete."""
    name = _name(key, use)
    return None if shelf.find(f"{name}/_written.json") is None else str(shelf.folder / name)


def write_once(key: str, use: Use, seed: int, shelf: Shelf, write: Write | None) -> None:
    """Does nothing unless `use` gives a Ray Dataset."""
    if known_outline(use, seed) or written(key, use, shelf) or not wants_ray(key, use, seed):
        return
    if write is None:
        raise InputError(f"{key}: {use.name} needs Ray, and this run has none; set cluster.workers to 1 or more")
    built = build(key, use, 0)  # not the run's seed: trials of any seed share the table
    if comes_from("ray.data", built):
        folder = shelf.folder / _name(key, use)
        folder.remove()
        write(built, folder)
        if not folder.names():
            raise InputError(f"{key}: {use.name} gives an empty Ray Dataset")
        (folder / "_written.json").write_json({"use": use.name})


def _name(key: str, use: Use) -> str:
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
