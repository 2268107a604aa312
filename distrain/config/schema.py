"""Declares a setting once, and turns plain values into typed sections and back."""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from distrain.errors import InputError, suggest
from distrain.redaction import redact, secrets_in
from distrain.storage import is_url

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """Where a value was written. `overridden` are the keys given on the command line."""

    key: str = ""
    file: str = ""
    base: Path = field(default_factory=Path.cwd)
    overridden: tuple[str, ...] = ()

    def __truediv__(self, name: object) -> "Place":
        return dataclasses.replace(self, key=f"{self.key}.{name}" if self.key else str(name))

    @property
    def typed(self) -> bool:
        return any(f"{self.key}.".startswith(f"{key}.") for key in self.overridden)

    @property
    def holds_typed(self) -> bool:
        return self.typed or any(key.startswith(f"{self.key}.") for key in self.overridden)

    def fail(self, problem: str) -> NoReturn:
        parts = ("" if self.typed else self.file, self.key, problem)
        raise InputError(": ".join(part for part in parts if part)) from None

    def resolve(self, path: str | os.PathLike[str]) -> str:
        """A URL as it is. A path made absolute: from the file's folder, or from the current one if it was typed."""
        text = os.fspath(path)
        if is_url(text):
            return text
        return os.path.abspath((Path.cwd() if self.typed else self.base) / os.path.expanduser(text))


Reader = Callable[[Any, Place], Any]


@dataclass(frozen=True)
class Declared:
    doc: str
    may_change: bool
    at_least: float | None
    read: Reader | None
    kind: str | None


def setting(
    default: Any = MISSING,
    *,
    doc: str,
    may_change: bool = False,
    at_least: float | None = None,
    read: Reader | None = None,
    kind: str | None = None,
) -> Any:
    """A dataclass field. `may_change` is about resuming; `read` and `kind` stand in for what the annotation says.

    A default that is a class, such as `dict` or a section, is called for each config.
    """
    metadata = {"setting": Declared(doc, may_change, at_least, read, kind)}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def settings_of(section: Any) -> dict[str, tuple[dataclasses.Field[Any], Any, Declared]]:
    """By name: the field, its annotation, and what was declared."""
    return _settings_of(section)


@cache
def _settings_of(section: Any) -> dict[str, tuple[dataclasses.Field[Any], Any, Declared]]:
    hints = typing.get_type_hints(section)
    fields = [item for item in dataclasses.fields(section) if "setting" in item.metadata]
    return {item.name: (item, hints[item.name], item.metadata["setting"]) for item in fields}


def is_section(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint) and bool(settings_of(hint))


def is_required(item: dataclasses.Field[Any]) -> bool:
    return item.default is MISSING and item.default_factory is MISSING


def split_optional(hint: Any) -> tuple[Any, bool]:
    """The annotation without its `| None`, and whether it had one."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint, False
    kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
    return kinds[0] if len(kinds) == 1 else hint, type(None) in typing.get_args(hint)


def describe(value: Any) -> str:
    if isinstance(value, str):
        return f"the text {redact(value)[:60]!r}"
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)[:60]


def read_section(section: type[T], value: Any, place: Place) -> T:
    """Build a section from a mapping, then run its `check(place)` if it has one."""
    value = read_mapping({} if value is None else value, place)
    known = settings_of(section)
    for name in value:
        if name not in known:
            (place / name).fail(f"there is no such setting; {suggest(name, known)}")
    given = {}
    for name, (item, hint, declared) in known.items():
        if name in value:
            given[name] = _read_setting(hint, declared, value[name], place / name)
        elif is_required(item):
            (place / name).fail(f"this setting is required. {declared.doc}")
    built = section(**given)
    if check := getattr(built, "check", None):
        check(place)
    return built


def _read_setting(hint: Any, declared: Declared, value: Any, place: Place) -> Any:
    hint, optional = split_optional(hint)
    if value is None and optional:
        return None
    result = declared.read(value, place) if declared.read else read_value(hint, value, place)
    if declared.at_least is not None and result < declared.at_least:
        place.fail(f"it is {result}; it must be at least {declared.at_least:g}")
    return result


def read_value(hint: Any, value: Any, place: Place) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin is Literal:
        if value not in arguments:
            place.fail(f"it is {describe(value)}; {suggest(value, arguments)}")
        return value
    if origin is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [read_value(arguments[0], item, place / index) for index, item in enumerate(items)]
    if origin is dict:
        pairs = read_mapping(value, place).items()
        return {str(name): read_value(arguments[1], item, place / name) for name, item in pairs}
    if hasattr(hint, "read"):
        return hint.read(value, place)
    if is_section(hint):
        return read_section(hint, value, place)
    return {int: read_int, float: read_float, bool: _read_bool, str: _read_text}[hint](value, place)


def read_mapping(value: Any, place: Place) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        place.fail(f"expected a mapping of names to values, not {describe(value)}")
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def read_int(value: Any, place: Place) -> int:
    if not is_number(value) or abs(value) >= 2**63 or not math.isfinite(value) or value != int(value):
        place.fail(f"expected a whole number, not {describe(value)}")
    return int(value)


def read_float(value: Any, place: Place) -> float:
    if not is_number(value) or abs(value) > 1e300 or math.isnan(value):
        place.fail(f"expected a number, not {describe(value)}")
    return float(value)


def read_path(value: Any, place: Place) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        place.fail(f"expected a path or a URL, not {describe(value)}")
    if is_url(path := place.resolve(value)) and secrets_in(path):
        place.fail("the URL holds a secret, which would be stored with the run; give it in the environment instead")
    return path


def _read_bool(value: Any, place: Place) -> bool:
    if not isinstance(value, bool):
        place.fail(f"expected true or false, not {describe(value)}")
    return value


def _read_text(value: Any, place: Place) -> str:
    if not isinstance(value, str):
        place.fail(f"expected text, not {describe(value)}; put it in quotes")
    return value


def plain(value: Any) -> Any:
    """A config, or part of one, as new dicts and lists that `read_section` takes back. Other objects are kept."""
    if hasattr(value, "as_plain") and not isinstance(value, type):
        return plain(value.as_plain())
    if is_section(type(value)):
        return {name: plain(getattr(value, name)) for name in settings_of(type(value))}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value
