"""`extends`: finds the files that a config builds on, and merges them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from distrain.config import text
from distrain.config.decoding import read_value
from distrain.config.merging import Merged
from distrain.config.schema import ListOf, Place, describe
from distrain.errors import InputError
from distrain.storage import is_url

MAX_FILES = 32


class ConfigFile(NamedTuple):
    """A file's own `values`, and the files that it `extends`. Paths are absolute."""

    path: str
    values: dict[Any, Any]
    extends: list[str]


def read(file: Path) -> tuple[Any, Place]:
    """A config file's values, on top of all that it extends, and the place that knows which file gave each."""
    return with_extended(text.read_file(file), Place(file=str(file), base=file.absolute().parent))


def with_extended(values: Any, place: Place) -> tuple[Any, Place]:
    if not isinstance(values, Mapping) or "extends" not in values:
        return values, place
    *extended, own = lineage(values, place)
    merged = Merged()
    for each in (*extended, own):
        merged.add(each.values, each.path)
    names = {each.path: os.path.relpath(each.path, place.base) for each in extended}
    origins = tuple((key, names.get(path, "")) for key, path in merged.origins.items())
    return merged.values, replace(place, extended=tuple(names.values()), origins=origins)


def lineage(values: Mapping[Any, Any], place: Place) -> list[ConfigFile]:
    """Each file once, after all that it extends. The last is the config itself, which was written at `place`."""
    found: dict[str, ConfigFile] = {}

    def visit(path: str, values: Mapping[Any, Any], place: Place, chain: list[str]) -> None:
        at, chain = place / "extends", [*chain, path]
        extends = _extended_paths(values.get("extends"), at)
        for other in extends:
            if os.path.realpath(other) in map(os.path.realpath, chain):
                at.fail(f"these extend each other in a circle: {' -> '.join(map(os.path.relpath, [*chain, other]))}")
            if other in found:
                continue
            if len(found) + len(chain) >= MAX_FILES:
                at.fail(f"a config may be made of at most {MAX_FILES} files")
            visit(other, _read_extended(other, at), Place(file=other, base=Path(other).parent), chain)
        found[path] = ConfigFile(path, {name: item for name, item in values.items() if name != "extends"}, extends)

    visit(os.path.abspath(place.base / (os.path.basename(place.file) or "<Python>")), values, place, [])
    return list(found.values())


def _extended_paths(given: Any, place: Place) -> list[str]:
    paths = []
    for each in read_value(ListOf[Any], [] if given is None else given, place):
        if not isinstance(each, str | os.PathLike) or not os.fspath(each) or is_url(os.fspath(each)):
            place.fail(f"expected the path of a config file on this machine, or a list of them, not {describe(each)}")
        paths.append(place.resolve(each))
    return paths


def _read_extended(path: str, place: Place) -> dict[Any, Any]:
    try:
        values = text.read_file(Path(path))
    except InputError as error:
        place.fail(str(error))
    if not isinstance(values, dict):
        place.fail(f"{path} must hold a mapping of settings, not {describe(values)}")
    return values
