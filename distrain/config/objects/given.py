"""Finds the objects among a config's values. A run works on copies of them, and stores only a description."""

import os
import re
import types
from collections.abc import Mapping
from functools import cached_property, partial
from numbers import Number
from typing import Any, Literal

from distrain.config.schema import Readable, Section
from distrain.errors import InputError

DESCRIPTION = "<object>"  # the key beside `use` in a stored config; no argument can have this name

Role = Literal["task", "callback", "rows", "function"]

_SOURCE = r"data\.(train(\.mix\.[^.]+)?|valid(\.[^.]+)?)"
_KEYS: dict[Role, re.Pattern[str]] = {
    "task": re.compile(r"task(\.use)?"),
    "callback": re.compile(r"callbacks(\.\d+)?(\.use)?"),
    "function": re.compile(rf"(data\.(collate|transform|map)|{_SOURCE}\.map)(\.use)?"),
    "rows": re.compile(rf"{_SOURCE}(\.from)?(\.use)?"),
}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_WRITTEN = (type(None), str, bytes, Number, os.PathLike, Mapping, Section, Readable)


class GivenObject:
    """The user's own object, which is never changed. It stands where a `use` has a class, and a call gives a copy."""

    def __init__(self, value: Any, role: Role) -> None:
        self.value, self.role = value, role

    def __repr__(self) -> str:
        return f"{type(self.value).__name__} object"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GivenObject):
            return NotImplemented
        return self.value is other.value or self.digest() == other.digest()

    def digest(self) -> str:
        """Of all that it holds."""
        from distrain.config.objects.content import content_digest

        return content_digest(self.value)

    def __call__(self, instead: Mapping[int, Any] | None = None) -> Any:
        """`instead` has, by the id of a part, what the copy is to hold in its place."""
        from distrain.config.objects.copies import copy_of

        return copy_of(self.value, instead or {}, shares_data=self.role in ("rows", "function"))

    @cached_property
    def description(self) -> dict[str, Any]:
        """A Dataset's is empty, as a run knows it by its rows."""
        from distrain.config.objects.descriptions import describe_object

        return {} if self.role == "rows" else describe_object(self.value)


def with_objects_marked(value: Any, key: str = "") -> Any:
    """Part of a config, at a dotted `key`, with a `GivenObject` around each object."""
    role = next((role for role, keys in _KEYS.items() if keys.fullmatch(key)), None)
    if key and key.partition(".")[0] not in ("task", "callbacks", "data"):
        return value
    if key == "callbacks" and isinstance(value, list | tuple):
        return [with_objects_marked(item, f"{key}.{index}") for index, item in enumerate(value)]
    if isinstance(value, Section):
        value = vars(value)
    if isinstance(value, Mapping) and "use" in value:  # its arguments are passed as they are
        return {**value, "use": with_objects_marked(value["use"], f"{key}.use")}
    if isinstance(value, Mapping) and key.count(".") < 5:
        return {name: with_objects_marked(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if role is None or not _is_object(value, role):
        return value
    if _derives_from(value, "ray.data.dataset.Dataset"):
        raise InputError(f"{key}: a Ray Dataset is known by the code that makes it; give a function that returns it")
    return GivenObject(value, role)


def _is_object(value: Any, role: Role) -> bool:
    """As against a setting's value, or a class or function that makes the thing."""
    if isinstance(value, (GivenObject, *_CODE, *_WRITTEN)):
        return False
    if isinstance(value, list | tuple):
        return role == "rows" and not all(map(_could_be_setting, value))
    if role == "function":
        return callable(value)
    if role == "rows":
        return hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return not callable(value) or _derives_from(value, "torch.nn.modules.module.Module", "distrain.task.Callback")


def _could_be_setting(item: Any) -> bool:
    """A list of paths or of uses is a mistake to report, and no Dataset."""
    if isinstance(item, Mapping):
        return "use" in item or isinstance(item.get("from"), str | os.PathLike)
    return isinstance(item, os.PathLike) or (isinstance(item, str) and " " not in item)


def _derives_from(value: Any, *classes: str) -> bool:
    """By name, so that reading a config imports no library."""
    return any(f"{kind.__module__}.{kind.__name__}" in classes for kind in type(value).__mro__)


def code_of(value: Any) -> Any:
    """The function or class whose name an object goes by."""
    while isinstance(value, partial):
        value = value.func
    return value if isinstance(value, (*_CODE, types.MethodType)) else type(value)
