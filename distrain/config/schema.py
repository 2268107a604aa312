"""How a setting is declared: once, as a field of a frozen dataclass, with its type, default and meaning.

pydantic validates these declarations (see `decoding`). The config reference and the JSON Schema are made from them.
"""

import dataclasses
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from distrain.errors import InputError
from distrain.redaction import redact
from distrain.storage import is_url

T = TypeVar("T")

STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


def is_within(key: str, outer_keys: Iterable[str]) -> bool:
    """Whether a dotted key is one of the others, or lies under one."""
    return any(f"{key}.".startswith(f"{outer}.") for outer in outer_keys)


@dataclass(frozen=True)
class Place:
    """Where a value was written. `overridden` are the keys given on the command line.

    `extended` are the files that the config extends, as they lead from `base`. `origins` pairs keys with the one that
    gave them, or with "" for the config itself.
    """

    key: str = ""
    file: str = ""
    base: Path = field(default_factory=Path.cwd)
    overridden: tuple[str, ...] = ()
    extended: tuple[str, ...] = ()
    origins: tuple[tuple[str, str], ...] = ()

    def __truediv__(self, name: object) -> "Place":
        return dataclasses.replace(self, key=f"{self.key}.{name}" if self.key else str(name))

    @property
    def typed(self) -> bool:
        """Whether the value came from the command line, not from the file."""
        return is_within(self.key, self.overridden)

    @property
    def holds_typed(self) -> bool:
        """Whether the value, or any part of it, came from the command line."""
        return self.typed or any(is_within(key, [self.key]) for key in self.overridden)

    @property
    def origin(self) -> str:
        """The extended file that gave the value, or "" if none did."""
        around = [(len(key), file) for key, file in self.origins if is_within(self.key, [key])]
        return max(around)[1] if around and not self.typed else ""

    @property
    def folder(self) -> Path:
        """Where a relative path starts: in the folder of the file that gives it, or the current one if it was typed."""
        return Path.cwd() if self.typed else self.base / os.path.dirname(self.origin)

    def fail(self, problem: str) -> NoReturn:
        file = os.path.normpath(os.path.join(os.path.dirname(self.file), self.origin)) if self.origin else self.file
        parts = ("" if self.typed else file, self.key, problem)
        raise InputError(": ".join(part for part in parts if part)) from None

    def resolve(self, path: str | os.PathLike[str]) -> str:
        """A URL as it is. A path made absolute."""
        text = os.fspath(path)
        if is_url(text):
            return text
        return os.path.abspath(self.folder / os.path.expanduser(text))


class Section:
    """The base of each dataclass whose fields are settings."""

    __pydantic_config__ = STRICT

    def check(self, place: Place) -> None:
        """Refuse what the types let through, such as settings that do not go together."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        dataclass_schema: Any = handler.resolve_ref_schema(schema)
        dataclass_schema["strict"] = False  # or it would take only an instance, not a mapping; its fields stay strict
        return core_schema.no_info_before_validator_function(lambda value: {} if value is None else value, schema)


def setting(default: Any = MISSING, *, doc: str, may_change: bool = False, at_least: float | None = None) -> Any:
    """A field of a section. `may_change` is about resuming.

    A default that is a class, such as `dict` or a section, is called for each config.
    """
    metadata = {"description": doc, "ge": at_least, "may_change": may_change}  # pydantic reads the first two
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Setting:
    """What was declared. `hint` is the annotation without any `| None`."""

    hint: Any
    default: Any
    is_required: bool
    doc: str
    may_change: bool


@cache
def settings_of(section: Any) -> dict[str, Setting]:
    """A section's settings by name. Any other type has none."""
    if not is_section(section):
        return {}
    hints = typing.get_type_hints(section, include_extras=True)
    return {
        each.name: Setting(
            hint=without_none(hints[each.name]),
            default=None if each.default is MISSING else each.default,
            is_required=each.default is MISSING and each.default_factory is MISSING,
            doc=each.metadata["description"],
            may_change=each.metadata["may_change"],
        )
        for each in dataclasses.fields(section)
    }


def is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Section)


def without_none(hint: Any) -> Any:
    """`X` for `X | None`. Any other annotation as it is."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint
    kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
    return kinds[0] if len(kinds) == 1 else hint


@dataclass(frozen=True)
class Reader:
    """An annotation for a value with a notation of its own, which `read` parses. `kind` names it in the reference.

    A path or a `use` depends on where it was written, which pydantic does not tell a validator. So pydantic leaves
    such a value `Unread`, and `decoding` then reads it with its place.
    """

    read: Callable[[Any, Place], Any]
    kind: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(partial(Unread, self), core_schema.any_schema())


@dataclass(frozen=True)
class Unread:
    reader: Reader
    written: Any


class Readable:
    """The base of a type that is its own `Reader`."""

    KIND: ClassVar[str] = "mapping"

    @classmethod
    def read(cls, value: Any, place: Place) -> Self:
        raise NotImplementedError

    def as_plain(self) -> Any:
        """What `read` takes back."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return Reader(cls.read, cls.KIND).__get_pydantic_core_schema__(source, handler)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _as_int(value: Any) -> Any:
    """`1e3` is a float in YAML, but a fine number of steps."""
    if not is_number(value) or value % 1 != 0:
        return value
    if abs(value) >= 2**63:
        raise ValueError(f"it is {describe(value)}, which does not fit in a 64-bit integer")
    return int(value)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


Integer = Annotated[int, BeforeValidator(_as_int)]
ListOf = Annotated[list[T], BeforeValidator(_as_list)]  # one item needs no brackets
ByName = dict[Annotated[str, BeforeValidator(str)], T]  # YAML reads a name such as 2024 as a number


def describe(value: Any) -> str:
    """A value as a message shows it."""
    if isinstance(value, str):
        return f"the text {redact(value)[:60]!r}"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else repr(value)[:60]


def plain(value: Any) -> Any:
    """A config, or part of one, as new dicts and lists that `read_value` takes back. Other objects are kept."""
    if hasattr(value, "as_plain") and not isinstance(value, type):
        return plain(value.as_plain())
    if isinstance(value, Section):
        return {name: plain(item) for name, item in vars(value).items()}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    is_numpy_scalar = type(value).__module__ == "numpy" and not value.shape
    return value.item() if is_numpy_scalar else value
