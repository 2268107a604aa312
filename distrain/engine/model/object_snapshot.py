"""Puts Python objects back as they were, so that trying a user's code leaves no trace on it."""

import contextlib
import functools
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from distrain.checkpoint.serialization import has_state_dict
from distrain.checkpoint.shards import is_sharded
from distrain.installed import is_users_file
from distrain.objects import reachable
from distrain.seeding import OwnGenerators
from distrain.torch_internals import gradient_hooks
from distrain.trees import has_plain_storage

SMALL_BYTES = 1 << 20
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_PLAIN = (
    *_DICTS,
    list,
    tuple,
    deque,
    types.SimpleNamespace,
    types.CellType,
    types.FunctionType,
    types.MethodType,
    partial,
)
_Cached = type(functools.cache(print))
_ABSENT = object()


class ObjectSnapshot:
    """A copy of all that the roots hold, and of the global variables that the user's code among them names.

    If `lazy`, a parameter or a large tensor is copied only once `before_write` is called for it.
    """

    def __init__(self, *roots: Any, lazy: bool = False) -> None:
        self._undo: list[Callable[[], object]] = []
        self._uncopied: dict[int, list[torch.Tensor]] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._aliases: dict[int, torch.Tensor] = {}
        variables = _variables_named_by([*roots, *reachable(*roots, descend=_is_state)])
        for owner, name, value in variables:
            self._undo.append(partial(_rebind, owner, name, value))
            if isinstance(value, _Cached):
                self._undo.append(partial(_clear_if_filled, value, value.cache_info().currsize))
        roots = (*roots, *(value for *_, value in variables))
        for item in reachable(*roots, descend=_is_state):
            self._note(item, lazy)
        self._generators = OwnGenerators(*roots)

    def _note(self, item: Any, lazy: bool) -> None:
        kind = type(item)
        if kind in _DICTS:
            self._undo.append(partial(_refill_dict, item, dict(item)))
        elif kind in (list, deque, set):
            self._undo.append(partial(_refill, item, list(item)))
        elif kind is types.CellType and item != types.CellType():
            self._undo.append(partial(setattr, item, "cell_contents", item.cell_contents))
        elif kind is np.ndarray and item.flags.writeable and not (lazy and item.nbytes > 64 * SMALL_BYTES):
            self._undo.append(partial(np.copyto, item, item.copy()))
        elif kind in (torch.Tensor, nn.Parameter) and has_plain_storage(item):
            self._note_tensor(item, lazy)
        elif issubclass(kind, torch.Tensor) and is_sharded(item) and item.is_leaf:  # a pass writes only to its copy
            self._undo.append(partial(item.requires_grad_, item.requires_grad))
        elif issubclass(kind, torch.jit.ScriptModule):  # its state is in C++
            self._undo += [partial(setattr, each, "training", each.training) for each in item.modules()]
            for tensor in filter(has_plain_storage, (*item.parameters(), *item.buffers())):
                self._note_tensor(tensor, lazy)

    def _note_tensor(self, tensor: torch.Tensor, lazy: bool) -> None:
        if id(tensor) in self._aliases:
            return
        alias = self._aliases[id(tensor)] = tensor.data
        if tensor.is_leaf:
            self._undo.append(
                partial(_drop_new_hooks, tensor, {key for hooks in gradient_hooks(tensor) for key in hooks})
            )
            self._undo.append(partial(_reset, tensor, alias, tensor.grad, tensor.requires_grad))
        if lazy and (type(tensor) is nn.Parameter or tensor.nbytes > SMALL_BYTES):
            self._uncopied.setdefault(alias.untyped_storage().data_ptr(), []).append(alias)
        else:  # some kernels, such as BatchNorm's, do not declare what they write to
            self._copies.append((alias, alias.clone()))

    def before_write(self, tensor: torch.Tensor) -> None:
        if has_plain_storage(tensor):
            for alias in self._uncopied.pop(tensor.untyped_storage().data_ptr(), ()):
                self._copies.append((alias, alias.clone()))

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """One that was not there at first has."""
        if (alias := self._aliases.get(id(tensor))) is None:
            return has_plain_storage(tensor)
        before = next((copy for each, copy in self._copies if each is alias), alias)
        return not (before is alias and tensor.data_ptr() == alias.data_ptr()) and not torch.equal(tensor, before)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Whatever happens within is undone."""
        try:
            with self._generators.held():
                yield
        finally:
            for alias, copy in self._copies:
                if not torch.equal(alias, copy):  # an expanded tensor cannot be written to
                    alias.copy_(copy)
            for undo in self._undo:
                undo()


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (isinstance(file, str) and is_users_file(file))


def _is_state(item: Any) -> bool:
    """Other objects of libraries, such as a tracker's client, may have threads that go on meanwhile."""
    kind = type(item)
    return kind in _PLAIN or issubclass(kind, nn.Module | torch.Tensor) or has_state_dict(item) or _is_users(kind)


def _variables_named_by(items: list[Any]) -> list[tuple[Any, str, Any]]:
    """The user's global variables and class attributes that are data, each with its module's dict or its class."""
    kinds = {item if issubclass(type(item), type) else type(item) for item in items}
    classes = {base for kind in kinds for base in kind.__mro__ if _is_users(base)}
    members = [(kind, name, value) for kind in classes for name, value in vars(kind).items()]
    found = [member for member in members if member[1][:2] != "__" and not _is_method(member[2])]
    waiting, seen = [*items, *(value for *_, value in members)], set()
    while waiting:
        function = waiting.pop()
        if (
            type(function) is types.FunctionType
            and function not in seen
            and is_users_file(function.__code__.co_filename)
        ):
            seen.add(function)
            for name in function.__globals__.keys() & set(function.__code__.co_names):
                found.append((function.__globals__, name, function.__globals__[name]))
                waiting.append(function.__globals__[name])
    return found


def _is_method(member: Any) -> bool:
    return hasattr(type(member), "__get__") and not isinstance(member, _Cached)


def _clear_if_filled(function: Any, size: int) -> None:
    if function.cache_info().currsize > size:
        function.cache_clear()


def _drop_new_hooks(tensor: torch.Tensor, known: set[int]) -> None:
    for hooks in gradient_hooks(tensor):
        for key in hooks.keys() - known:
            del hooks[key]


def _rebind(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif vars(owner).get(name, _ABSENT) is not value:
        setattr(owner, name, value)


def _refill_dict(live: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in live.keys() - before.keys():
        del live[key]
    for key, value in before.items():
        if live.get(key, _ABSENT) is not value:
            live[key] = value


def _refill(live: Any, before: list[Any]) -> None:
    if len(live) != len(before) or any(now is not then for now, then in zip(live, before, strict=True)):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(before)


def _reset(tensor: torch.Tensor, alias: torch.Tensor, gradient: torch.Tensor | None, requires_grad: bool) -> None:
    tensor.grad = None
    if (tensor.data_ptr(), tensor.shape, tensor.dtype) != (alias.data_ptr(), alias.shape, alias.dtype):
        tensor.data = alias
    tensor.grad = gradient
    tensor.requires_grad_(requires_grad)
