"""Lists, by name, the variables that loading code can reach: attributes, items, closures, and the user's globals."""

import functools
import itertools
import logging
import os
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from distrain.installed import is_users, is_users_file
from distrain.objects import MAX_ITEMS, MAX_OBJECTS, attributes
from distrain.seeding import as_generator

Identity = tuple[int, Any]

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
UNSET = object()
_FEW = 32
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque)
_DATA = (list, tuple, dict, np.ndarray, np.generic, torch.Tensor)
_OF_THE_PROCESS = (logging.Logger, logging.Handler, threading.Thread)


class Variable(NamedTuple):
    """A place that holds a value. `name` reads like `Photos.transform.steps[2].rng`, the same in every process."""

    name: str
    owner: Any
    key: Any
    value: Any

    def read(self) -> Any:
        """What it holds now. Only for one that `is_named`."""
        if type(self.owner) is types.CellType:
            return self.owner.cell_contents if self.owner != types.CellType() else UNSET
        if type(self.key) is types.MemberDescriptorType:
            return getattr(self.owner, self.key.__name__, UNSET)
        return namespace(self.owner).get(self.key, UNSET)

    def write(self, value: Any) -> None:
        if type(self.owner) is types.CellType:
            self.owner.cell_contents = value
        elif type(self.owner) is dict:
            self.owner[self.key] = value
        else:
            setattr(self.owner, getattr(self.key, "__name__", self.key), value)

    @property
    def identity(self) -> Identity:
        """What tells it from any other. Its name does not: an object's attribute and its class's have the same."""
        return id(self.owner), id(self.value) if self.key is None else self.key

    @property
    def is_named(self) -> bool:
        """Whether it has a key, which an item of a list or a part of a function has not."""
        return self.key is not None


def namespace(owner: Any) -> Any:
    kind = type(owner)
    if issubclass(kind, dict):
        return owner
    return vars(owner) if issubclass(kind, type | threading.local) else attributes(owner) or {}


def name_of(root: Any) -> str:
    while isinstance(root, functools.partial):
        root = root.func
    return str(root.__name__ if isinstance(root, types.FunctionType | type) else type(root).__name__)


def variables(root: Any, name: str, seen: dict[int, Any] | None = None) -> Iterator[Variable]:
    """What `root` reaches, nearest first. What is in `seen` is not entered, and what is entered is added to it."""
    seen = {} if seen is None else seen
    waiting = deque([(name, root)])
    while waiting and len(seen) < MAX_OBJECTS:
        name, item = waiting.popleft()
        if id(item) in seen or as_generator(item) is not None:
            continue
        seen[id(item)] = item
        for variable in variables_in(item, name):
            yield variable
            if type(variable.value) not in ATOMS:
                waiting.append((variable.name, variable.value))


def variables_in(item: Any, name: str) -> Iterator[Variable]:
    kind: Any = type(item)
    if issubclass(kind, (types.ModuleType, *_OF_THE_PROCESS)):
        return
    if issubclass(kind, type):
        yield from _of_class(item)
        return
    if kind is types.FunctionType:
        yield from _of_function(item, name)
    yield from (Variable(name, item, None, part) for part in _parts(item))
    if issubclass(kind, dict):
        private = (os.getpid(), threading.get_ident())  # a generator for each process may be kept under these
        for key, value in _worth_entering(dict.items(item), dict.__len__(item)):
            shown = repr(key) if type(key) in ATOMS and key not in private else ""
            yield Variable(f"{name}[{shown}]", item, key, value)
    for sequence in _SEQUENCES:
        if issubclass(kind, sequence):
            for place, value in _worth_entering(enumerate(sequence.__iter__(item)), sequence.__len__(item)):
                if type(value) not in ATOMS:
                    yield Variable(f"{name}[{place}]", item, None, value)
    own = (attributes(item) or {}) if issubclass(kind, dict) else namespace(item)
    for key, value in list(own.items()):
        yield Variable(f"{name}.{key}", item, None if issubclass(kind, dict) else key, value)
    for slot in _slots(kind):
        yield Variable(f"{name}.{slot.__name__}", item, slot, getattr(item, slot.__name__, None))
    if is_users_class(kind):
        yield Variable(kind.__name__, item, None, kind)


def _worth_entering(pairs: Iterable[tuple[Any, Any]], count: int) -> list[tuple[Any, Any]]:
    """The items to look into. A long container mostly holds the data itself, which is slow to go through."""
    if count <= _FEW:
        return list(pairs)
    rest = iter(pairs)
    found = [pair for pair in itertools.islice(rest, MAX_ITEMS) if _holds_code(pair[1])]
    return found and [*found, *(pair for pair in rest if _holds_code(pair[1]))]


def _holds_code(item: Any) -> bool:
    if type(item) in (tuple, list, dict) and len(item) <= _FEW:
        return any(map(_is_code, item.values() if type(item) is dict else item))
    return _is_code(item)


def _is_code(item: Any) -> bool:
    """Whether it is a generator, a transform or a Dataset."""
    kind: Any = type(item)
    if kind in ATOMS or issubclass(kind, _DATA):
        return False
    is_dataset = hasattr(kind, "__getitem__") and (is_users_class(kind) or issubclass(kind, Dataset))
    return is_dataset or callable(item) or as_generator(item) is not None


def _parts(item: Any) -> list[Any]:
    """What a wrapper around a function is made of."""
    kind = type(item)
    if issubclass(kind, functools.partial):
        return [item.func, item.args, item.keywords]
    if kind in (staticmethod, classmethod):
        return [item.__func__]
    if kind is types.MethodType:
        return [item.__self__, item.__func__]
    if kind is types.BuiltinMethodType:
        return [item.__self__]
    return [item.fget] if kind is property else []


def _of_class(kind: type) -> Iterator[Variable]:
    for base in filter(is_users_class, kind.__mro__):
        for key, value in list(vars(base).items()):
            if callable(value) or not key.startswith("__"):
                yield Variable(f"{base.__name__}.{key}", base, key, value)


def _of_function(function: types.FunctionType, name: str) -> Iterator[Variable]:
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield Variable(f"{name}.{key}", cell, key, cell.cell_contents)
    if not is_users_file(function.__code__.co_filename):
        return
    yield Variable(f"{name}.defaults", function, None, (function.__defaults__, function.__kwdefaults__))
    used, spaces = names_in(function.__code__), [("", function.__globals__)]
    for prefix, space in spaces:  # it grows by the user's other modules, as for `noise.rng`
        for key in used:
            if key in space and not key.startswith("__"):
                value = space[key]
                yield Variable(prefix + key, space, key, value)
                is_module = type(value) is types.ModuleType and is_users(value)
                if is_module and all(vars(value) is not known for _, known in spaces):
                    spaces.append((f"{prefix}{key}.", vars(value)))


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that it mentions."""
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in names_in(each)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@functools.lru_cache(4096)
def _slots(kind: type) -> list[Any]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if type(member) is types.MemberDescriptorType]


@functools.lru_cache(4096)
def is_users_class(kind: type) -> bool:
    """Whether the user wrote it. Its methods are asked first, as a class sent to a worker may have no module there."""
    methods = [each for each in vars(kind).values() if type(each) is types.FunctionType]
    written = [each for each in methods if not each.__code__.co_filename.startswith("<string>")]
    if any(is_users_file(each.__code__.co_filename) for each in written):
        return True
    module = sys.modules.get(kind.__module__)
    return module is not None and (kind.__module__ == "__main__" or is_users(module))
