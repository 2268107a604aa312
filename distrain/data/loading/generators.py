"""Makes all the random numbers that loading code draws follow from one seed."""

import functools
import itertools
import random
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy.random.bit_generator as numpy_entropy
from torch import nn

from distrain.data.loading.variables import (
    ATOMS,
    Identity,
    Variable,
    is_users_class,
    name_of,
    names_in,
    namespace,
    variables,
    variables_in,
)
from distrain.installed import is_users_file
from distrain.seeding import OwnGenerators, Purpose, as_generator, derive, likeness, seed_globals

T = TypeVar("T")

_MAX_WATCHED = 256  # the nearest; further off lie the records of the data itself


class Generators:
    """The generators that `root` can reach, including those that it makes only when it is first called.

    A stream belongs to the name of its variable, so it does not matter when the generator was found.
    """

    def __init__(self, root: Any) -> None:
        self._streams: dict[int, OwnGenerators] = {}
        self._holders: dict[int, Identity] = {}  # by stream
        self._known: dict[int, Any] = {}
        self._seen: dict[int, Any] = {}
        self._watched: dict[Identity, Variable] = {}  # those that hold a generator, or nothing yet
        self._sizes: dict[int, tuple[str, Any, int]] = {}  # of what may gain an attribute or its first item
        self.asks_for_worker = False
        name = name_of(root)
        self._register([Variable(name, None, None, root), *variables(root, name, self._seen)])

    def __bool__(self) -> bool:
        return bool(self._streams)

    def seed(self, seed: int) -> None:
        for stream, generators in self._streams.items():
            generators.seed(seed ^ stream)

    def hold(self, stack: ExitStack) -> None:
        for generators in self._streams.values():
            stack.enter_context(generators.held())

    def refresh(self, again: bool = False) -> bool:
        """Take in what has appeared, and say whether making it may have had a bearing on the numbers drawn.

        What changes `again`, when the same work is repeated, is made anew for each call, and is left to the user.
        """
        changed = [each for each in self._watched.values() if each.read() is not each.value]
        fresh = [self._watched.pop(each.identity)._replace(value=each.read()) for each in changed]
        for name, owner, size in list(self._sizes.values()):
            if len(namespace(owner) or _items(owner)) != size:
                del self._sizes[id(owner)]
                fresh += self._gained(name, owner, size)
        if again or not fresh:
            return False
        found = [*fresh, *(inner for each in fresh for inner in variables(each.value, each.name, self._seen))]
        has_flag = any(type(each.value) in (bool, int) for each in fresh)  # as in `if not self.seeded`
        has_model = any(issubclass(type(each.value), nn.Module) for each in found)  # making one draws numbers
        return self._register(found) or has_flag or has_model

    def _gained(self, name: str, owner: Any, size: int) -> list[Variable]:
        added = list(namespace(owner))[size:]
        gained = [each for each in variables_in(owner, name) if not each.is_named or each.key in added]
        is_cache = isinstance(owner, dict | list) and all(as_generator(each.value) is None for each in gained)
        if is_cache:
            return [each for each in gained if type(each.value) not in ATOMS]
        self._watch_size(name, owner)
        return gained

    def _register(self, found: Iterable[Variable]) -> bool:
        alike: dict[bytes, list[Variable]] = {}
        for variable in found:
            if (generator := as_generator(variable.value)) is not None:
                if variable.is_named:
                    self._watched[variable.identity] = variable
                if id(generator) not in self._known:
                    self._known[id(generator)] = generator
                    alike.setdefault(likeness(generator), []).append(variable)
            elif type(variable.value) is types.FunctionType:
                self.asks_for_worker |= "get_worker_info" in names_in(variable.value.__code__)
            if len(self._watched) + len(self._sizes) < _MAX_WATCHED:
                self._watch(variable)
        for group in alike.values():
            first = min(group, key=lambda each: each.name)
            stream = zlib.crc32(first.name.encode(errors="replace"))
            while self._holders.setdefault(stream, first.identity) != first.identity:
                stream += 1
            self._streams[stream] = OwnGenerators(*(as_generator(each.value) for each in group))
        return bool(alike)

    def _watch(self, variable: Variable) -> None:
        value = variable.value
        kind: Any = type(value)
        if variable.is_named and (value is None or value is False):
            self._watched[variable.identity] = variable
        if issubclass(kind, dict | list):
            may_gain = kind.__module__ in ("builtins", "collections") and not value
        else:
            is_called = kind is not types.FunctionType and (callable(value) or hasattr(kind, "__getitem__"))
            may_gain = issubclass(kind, threading.local) or is_users_class(kind) or (is_called and namespace(value))
        if may_gain:
            self._watch_size(variable.name, value)

    def _watch_size(self, name: str, owner: Any) -> None:
        self._sizes.setdefault(id(owner), (name, owner, len(namespace(owner) or _items(owner))))


def _items(owner: Any) -> list[Any]:
    return owner if type(owner) is list else []


def run_seeded(work: Callable[[], T], reached: list[Generators], repeat: bool = True) -> T:
    """The result of `work`, which seeds these generators as it goes. It leaves them as they were.

    If it made a generator, it drew from that one unseeded, and so is done once more.
    """
    for again in (False, True):
        with ExitStack() as stack:
            for generators in reached:
                generators.hold(stack)
            stack.callback(setattr, _entropy, "seeds", _entropy.seeds)
            result = work()
        if not repeat or not sum(generators.refresh(again) for generators in reached):
            break
    return result


def seed_all(seed: int, generators: Generators) -> None:
    """Seed the global generators, the user's own and any new ones. Call it only within `run_seeded`."""
    seed_globals(seed)
    generators.seed(seed)
    _entropy.start(seed)


@contextmanager
def seeded_entropy(seed: int) -> Iterator[None]:
    """Within it, a generator that is made with no seed gets one from this."""
    outer = _entropy.seeds
    _entropy.start(seed)
    try:
        yield
    finally:
        _entropy.seeds = outer


class _Entropy(threading.local):
    """Stands in for the operating system's randomness while this thread runs loading code."""

    seeds: Iterator[int] | None = None

    def start(self, seed: int) -> None:
        self.seeds = (derive(seed, Purpose.ENTROPY, count) for count in itertools.count())


_entropy = _Entropy()
_system_bits, _python_seed = vars(numpy_entropy)["randbits"], random.Random.seed


def _bits(count: int) -> int:
    return _system_bits(count) if _entropy.seeds is None else next(_entropy.seeds)


@functools.wraps(_python_seed)
def _seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    if a is None and _entropy.seeds is not None:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "__init__" and caller.f_back:
            caller = caller.f_back
        if is_users_file(caller.f_code.co_filename):  # tempfile's names must stay unlike those of other processes
            a = next(_entropy.seeds)
    _python_seed(self, a, version)


# Neither NumPy 2.4 nor Python 3.11 has a hook for this. Outside loading code, both do as before.
vars(numpy_entropy)["randbits"] = _bits
random.Random.seed = _seed  # type: ignore[method-assign]
random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]  # it was bound when `random` was imported
