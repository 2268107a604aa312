"""Finds the Python objects that a user's object holds, however they are nested."""

import functools
import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from distrain.installed import is_users_file

MAX_ITEMS = 2000  # of one container: a longer one holds data, such as file names or a vocabulary
MAX_OBJECTS = 200_000
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_SHARED = (type, types.ModuleType, logging.Logger, logging.Handler)  # these belong to the process


def reachable(*roots: Any, descend: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """The roots and all that they hold, once each, nearest first, and in the same order in every process.

    It looks only into those objects of which `descend` is true.
    """
    waiting = deque(roots)
    seen: set[int] = set()
    while waiting and len(seen) < MAX_OBJECTS:
        item = waiting.popleft()
        if type(item) in _ATOMS or issubclass(type(item), _SHARED) or id(item) in seen:
            continue
        seen.add(id(item))
        yield item
        if descend is None or descend(item):
            waiting.extend(_children(item))


def attributes(item: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`. Its `__getattr__`, which may do anything, is not asked."""
    try:
        found = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def _children(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is types.FunctionType:
        if not is_users_file(item.__code__.co_filename):
            return ()
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
    if kind is types.CellType:
        return [item.cell_contents] if item != types.CellType() else []
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [item.__self__]
    children = [attributes(item)]
    if issubclass(kind, functools.partial):
        children += [item.func, item.args, item.keywords]
    for container, iterate in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__), (deque, iter)):
        if issubclass(kind, container):
            children += itertools.islice(iterate(item), MAX_ITEMS)
    return children
