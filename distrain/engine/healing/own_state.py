"""What one worker has and the others may not: its task's plain attributes and extra state, and its callbacks' state.

All workers hear of each other's at every all-reduce, and in an exchange after the rarer hooks. Of a large item they
hear only whether it is the same everywhere.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from distrain.engine.callbacks import Call, Callbacks
from distrain.engine.healing import piggyback
from distrain.engine.healing.cannot_heal import CannotHeal
from distrain.engine.healing.piggyback import Received
from distrain.engine.model.attributes import are_equal
from distrain.engine.model.model import Model
from distrain.engine.parallel.replicas import checksum
from distrain.engine.parallel.world import World
from distrain.trees import has_plain_storage, map_tensors

STEP_BYTES = 512  # of an item that may change in every step
EXCHANGE_BYTES = 64 << 10  # of any other
ATTRIBUTES, EXTRA_STATE = "the task's attributes", "the task's extra state"

Name = str | int  # one of those two, or a callback's place in the config
Items = dict[Name, Any]  # packed trees. One that is too large to send is None


class Inheritance(NamedTuple):
    """What a worker needs in order to stand where another did.

    `before` are states for its callbacks. It then runs the last hook of those that have `missed` it, and takes the
    donor's state for all but the `private` ones.
    """

    attributes: Any
    extra_state: Any
    before: dict[int, Any]
    missed: list[int]
    private: set[int]


class OwnState:
    """This worker's items, and what it has last heard of everyone's."""

    def __init__(self, model: Model, callbacks: Callbacks, world: World) -> None:
        self._attributes, self._callbacks, self._world = model.attributes, callbacks, world
        self._shares_extra_state = model.buffers.shares_extra_state
        self._in_every_step = set(callbacks.having("on_step")).intersection(callbacks.stateful)
        self._watched: dict[str, dict[str, Any]] = {}  # the attributes that had changed by the last exchange
        self._remembered: Any = None
        self._changing: list[Name] = []  # the items that a step may change
        self._large: set[Name] = set()
        self._table: list[Items] = []
        self._common: set[Name] = set()
        self._latest: Received | None = None
        self.times_heard = 0

    def _read(self, name: Name) -> Any:
        """None if it cannot be saved, which the next checkpoint will say."""
        with contextlib.suppress(Exception):
            if name == ATTRIBUTES:
                return self._attributes.present_values(self._watched)
            if name == EXTRA_STATE:
                return {} if self._shares_extra_state else self._attributes.copy_of_extra_state()
            return self._callbacks.packed_state(int(name))
        return None

    def of_step(self) -> Items:
        """For the piggyback. It does not wait for a GPU."""
        items = {name: None if name in self._large else self._read(name) for name in self._changing}
        self._large.update(name for name, tree in items.items() if _size(tree) > STEP_BYTES)
        return {name: None if name in self._large else tree for name, tree in items.items()}

    def hear(self, received: Received) -> None:
        """An all-reduce has brought everyone's `of_step`."""
        self._latest = received
        self._note_hearing()

    def exchange(self) -> None:
        """A collective."""
        self._watched = self._attributes.changed()
        own: dict[Name, tuple[Any, bytes]] = {}
        large: set[Name] = set()
        names: list[Name] = [ATTRIBUTES, EXTRA_STATE, *self._callbacks.stateful]
        for name in names:
            tree, is_rare = self._read(name), isinstance(name, int) and name not in self._in_every_step
            if _size(tree) > (EXCHANGE_BYTES if is_rare else STEP_BYTES):
                large.add(name)
            own[name] = (None if name in large else _on_host(tree), _fingerprint(tree))
        everyones = self._world.gather(own)
        self._table = [{name: tree for name, (tree, _) in each.items()} for each in everyones]
        self._common = {name for name, (_, mine) in own.items() if all(each[name][1] == mine for each in everyones)}
        of_task = [name for name in (ATTRIBUTES, EXTRA_STATE) if own[name][0] != {}]
        self._changing, self._large, self._latest = [*of_task, *self._in_every_step], large, None
        self._note_hearing()

    def _note_hearing(self) -> None:
        self.times_heard += 1
        self._callbacks.unconfirmed = None

    def remember(self, all_of_them: bool = False) -> None:
        """Before forward passes that may have to be made again. A step has no time to look for new attributes."""
        if all_of_them:
            self._watched = self._attributes.changed()
        self._remembered = map_tensors(self._read(ATTRIBUTES), torch.clone) if self._watched else {}

    def has_changed(self) -> bool:
        return not are_equal(_values(self._attributes.changed()), _values(self._remembered))

    def restore(self, all_of_them: bool = False) -> None:
        self._attributes.reset(self._attributes.changed() if all_of_them else ())
        self._attributes.load_changed(self._remembered or {})

    def unwatched(self) -> list[str]:
        """Attributes that have begun to change since the last exchange, and whose earlier values are gone."""
        changed = self._attributes.changed().items()
        return [name for path, values in changed for name in values if name not in self._watched.get(path, ())]

    def estate(self) -> "Estate":
        table = [dict(each) for each in self._table]
        latest = piggyback.decode(self._latest) if self._latest is not None else []
        for known, (_, items) in zip(table, latest, strict=False):
            known |= items
        callbacks = self._callbacks
        now = {name: self._read(name) for name in (ATTRIBUTES, EXTRA_STATE, *range(len(callbacks.all)))}
        call = callbacks.unconfirmed
        called = [number for number in callbacks.having(call.hook) if number < call.done] if call else []
        names = [type(each).__name__ for each in callbacks.all]
        return Estate(self._world.rank, table, self._common, now, call, called, callbacks.has_communicated, names)


class Estate(NamedTuple):
    """What worker `rank` knows at a cut: the `table` of everyone's items as last heard, and its own as they are `now`.

    Since then it has run `call` for the callbacks in `called`. A lost worker may or may not have.
    """

    rank: int
    table: list[Items]
    common: set[Name]
    now: Items
    call: Call | None
    called: list[int]
    has_communicated: bool
    names: list[str]

    def has_one_task_state(self) -> bool:
        return all(self._are_alike(name, rank) for name in (ATTRIBUTES, EXTRA_STATE) for rank in range(len(self.table)))

    def _are_alike(self, name: Name, rank: int) -> bool:
        mine, theirs = self.table[self.rank][name], self.table[rank][name]
        if mine is None or theirs is None:
            return rank == self.rank or name in self.common
        return are_equal(mine, theirs)

    def _has_changed(self, name: Name) -> bool:
        then = self.table[self.rank][name]
        return then is None or not are_equal(then, _on_host(self.now[name]))

    def inheritance(self, rank: int, is_resized: bool) -> Inheritance:
        """For whoever takes the place that worker `rank` had. In a group of another size, any worker's task will do."""
        before, private = {}, set()
        for number in (name for name in self.table[rank] if isinstance(name, int)):
            theirs, has_run = self.table[rank][number], number in self.called
            if theirs is None:
                if rank == 0 and not self._are_alike(number, rank):  # only worker 0's state counts, as in a checkpoint
                    raise CannotHeal(f"{self.names[number]} had a large state that only worker 0 held")
                continue
            before[number] = theirs
            went_alike = self._are_alike(number, rank) and (self._has_changed(number) or self.has_communicated)
            if not (has_run and went_alike):
                private.add(number)
        missed = self.called
        if self.call and self.has_communicated:  # it cannot be called alone
            if private.intersection(missed) or (rank == 0 and self.call.hook != "on_step"):
                raise CannotHeal(f"a callback's {self.call.hook} calls a collective, and was not through")
            before, missed = {number: state for number, state in before.items() if number in private}, []
        whose = self.rank if is_resized else rank
        return Inheritance(self._merged(ATTRIBUTES, whose), self._merged(EXTRA_STATE, whose), before, missed, private)

    def _merged(self, name: str, rank: int) -> Any:
        if self._are_alike(name, rank):
            return self.now[name]
        if self.table[rank][name] is None or self._has_changed(name):
            raise CannotHeal(f"{name} differed between the workers, and no other held those of worker {rank}")
        return self.table[rank][name]


def _values(attributes: dict[str, dict[str, Any]]) -> dict[tuple[str, str], Any]:
    return {(path, name): each["value"] for path, values in attributes.items() for name, each in values.items()}


def _size(tree: Any) -> float:
    """About the bytes that it takes to send. It is infinite if it cannot be sent."""
    if isinstance(tree, torch.Tensor):
        return tree.nbytes if has_plain_storage(tree) else torch.inf
    if isinstance(tree, dict | list | tuple):
        items: Iterable[Any] = tree.values() if isinstance(tree, dict) else tree
        return sum(8 if item is None else _size(item) for item in items)
    if tree is None:
        return torch.inf
    return len(tree) if isinstance(tree, str | bytes) else 8


def _on_host(tree: Any) -> Any:
    return map_tensors(tree, lambda tensor: tensor.to("cpu", copy=True))


def _fingerprint(tree: Any) -> bytes:
    """The same for equal trees, whichever of their parts are one object."""
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update))
    pickler.fast = True
    pickler.dump(map_tensors(tree, lambda tensor: int(checksum(tensor)) if has_plain_storage(tensor) else None))
    return digest.digest()
