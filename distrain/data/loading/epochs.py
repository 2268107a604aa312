"""Calls `set_epoch` on a Dataset, a collate or a transform, and on whatever they wrap."""

import inspect
import types
import weakref
from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from distrain.data.loading.functions import building
from distrain.data.loading.generators import Generators, run_seeded, seed_all
from distrain.data.loading.variables import ATOMS, UNSET, Identity, Variable, name_of, variables
from distrain.errors import InputError
from distrain.objects import attributes
from distrain.seeding import Purpose, derive

_live: "weakref.WeakSet[EpochSetter]" = weakref.WeakSet()


class EpochSetter:
    """Calls `set_epoch` once for each epoch and in order, as a plain loop does, since it may build on its last call.

    So a resumed run goes through the earlier epochs first, and going back takes objects that were built anew.
    """

    def __init__(self, key: str, roots: list[Any], seed: int) -> None:
        self._key, self._roots, self._seed = key, roots, seed
        self.epoch, self._overwritten = -1, False
        reached = self._variables()
        found = {id(each): each for each in [*roots, *(each.value for each in reached)] if _has_set_epoch(each)}
        self._targets = list(found.values())
        if self._targets:
            self._owners = {id(each.owner): each.owner for each in reached}
            self._lengths = [(each, len(each)) for each in (*roots, *self._targets) if _is_dataset(each)]
            _live.add(self)

    def __bool__(self) -> bool:
        return bool(self._targets)

    def advance(self, epoch: int) -> bool:
        """Go on to `epoch`, and return whether anything was called."""
        if not self._targets or (epoch == self.epoch and not self._overwritten):
            return False
        before = {each.identity: each.value for each in self._variables()} if len(_live) > 1 else None
        for each in range(min(self.epoch + 1, epoch), epoch + 1):
            self._set_epoch(each)
        self.epoch, self._overwritten = epoch, False
        if before is not None:
            self._invalidate_others(before)
        return True

    def _variables(self) -> list[Variable]:
        seen: dict[int, Any] = {}
        return [each for root in self._roots for each in variables(root, name_of(root), seen)]

    def _invalidate_others(self, before: dict[Identity, Any]) -> None:
        """Make other setters call again: training and validation may share an object, and are at different epochs."""
        written = {
            id(each.owner)
            for each in self._variables()
            if each.is_named and before.get(each.identity, UNSET) is not each.value
        }
        for other in list(_live):
            other._overwritten |= other is not self and not written.isdisjoint(other._owners)

    def _set_epoch(self, epoch: int) -> None:
        generators = Generators(self._roots)
        with building(self._seed):
            run_seeded(partial(self._call_each, epoch, generators), [generators], repeat=False)
        for dataset, length in self._lengths:
            if len(dataset) != length:
                raise InputError(
                    f"{self._key}: set_epoch({epoch}) changed the length of {name_of(dataset)} from {length} to "
                    f"{len(dataset)}, but a run's steps are laid out by it. Keep the length, and let set_epoch "
                    "choose what each index stands for"
                )

    def _call_each(self, epoch: int, generators: Generators) -> None:
        """Call each target, outermost first, leaving out those to which a wrapper has passed the call on."""
        seed_all(derive(self._seed, Purpose.EPOCH, epoch), generators)
        called: set[int] = set()
        spied = [each for each in self._targets[1:] if "set_epoch" not in (attributes(each) or {})]
        spied = [each for each in spied if attributes(each) is not None]
        for each in spied:
            vars(each)["set_epoch"] = partial(_record_call, called, id(each), each.set_epoch)
        try:
            for each in self._targets:
                if id(each) not in called:
                    self._call(each, epoch)
        finally:
            for each in spied:
                del vars(each)["set_epoch"]

    def _call(self, target: Any, epoch: int) -> None:
        method = target.set_epoch
        try:
            inspect.signature(method.args[2] if getattr(method, "func", None) is _record_call else method).bind(epoch)
        except TypeError:
            raise InputError(
                f"{self._key}: {name_of(target)}.set_epoch needs more than the epoch; give its other parameters "
                "defaults, or call it from a set_epoch(epoch) of the object that holds it"
            ) from None
        method(epoch)


def _record_call(called: set[int], identity: int, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    called.add(identity)
    return method(*args, **options)


def _has_set_epoch(item: Any) -> bool:
    kind = type(item)
    if kind in ATOMS or issubclass(kind, type | types.ModuleType):
        return False
    return callable(getattr(kind, "set_epoch", None)) or callable((attributes(item) or {}).get("set_epoch"))


def _is_dataset(item: Any) -> bool:
    return isinstance(item, Sized) and hasattr(type(item), "__getitem__")
