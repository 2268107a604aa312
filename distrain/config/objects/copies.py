"""Copies of the user's objects: `copy.deepcopy`, but for what that would get wrong, refuse, or waste memory on."""

import copy
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from distrain.installed import is_users_file
from distrain.objects import MAX_ITEMS, reachable

_LARGE_BYTES = 16 << 20

Memo = dict[int, Any]  # deepcopy's: each copy by the id of its original


def copy_of(value: Any, instead: Mapping[int, Any], shares_data: bool) -> Any:
    """With `shares_data`, large arrays and the rows in long lists stay the original's."""
    parts = list(reachable(value, descend=lambda part: id(part) not in instead))
    memo = {**(_shared_data(parts) if shares_data else {}), **instead}
    try:
        return _deep_copy(value, parts, dict(memo))
    except Exception:  # finding what cannot be copied takes as long as the copy, so it is not done at first
        return _deep_copy(value, parts, {id(part): part for part in parts if _is_handle(part)} | memo)


def counterparts(original: nn.Module, live: nn.Module) -> Memo:
    """The modules and tensors of a task's copy, by the ids of the same in the task."""

    def named(task: nn.Module) -> dict[str, Any]:
        return dict([*task.named_modules(), *task.named_parameters(), *task.named_buffers()])

    copies = named(live)
    return {id(part): copies[name] for name, part in named(original).items() if name in copies}


def _deep_copy(value: Any, parts: list[Any], memo: Memo) -> Any:
    parts = [part for part in parts if id(part) not in memo]
    # deepcopy keeps a function as it is, so a lambda or a hook that names `self` would go on using the original.
    closures = [part for part in parts if _is_users_closure(part)]
    cells = {id(cell): cell for function in closures for cell in function.__closure__ if cell != types.CellType()}
    memo |= {key: types.CellType() for key in cells}
    memo |= {id(function): _with_cells(function, memo) for function in closures}
    for part in parts:
        if issubclass(type(part), torch.Tensor) and not part.is_leaf:  # as weight_norm and a stored output leave
            memo[id(part)] = part.detach().clone()
    copied = copy.deepcopy(value, memo)
    for key, cell in cells.items():
        is_module = isinstance(cell.cell_contents, types.ModuleType)
        memo[key].cell_contents = cell.cell_contents if is_module else copy.deepcopy(cell.cell_contents, memo)
    for part in parts:
        if type(part) is nn.Parameter and id(part) in memo:  # it loses attributes such as `no_decay` (torch 2.13)
            memo[id(part)].__dict__.update(copy.deepcopy(vars(part), memo))
    for parameter in copied.parameters() if isinstance(copied, nn.Module) else ():
        if not parameter.is_leaf:  # a scripted module's are cloned with their gradients flowing back (torch 2.13)
            parameter.detach_().requires_grad_()
    return copied


def _is_users_closure(part: Any) -> bool:
    return type(part) is types.FunctionType and bool(part.__closure__) and is_users_file(part.__code__.co_filename)


def _with_cells(function: types.FunctionType, memo: Memo) -> types.FunctionType:
    cells = tuple(memo.get(id(cell), cell) for cell in function.__closure__ or ())
    twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(twin).update(vars(function))
    return twin


def _is_handle(part: Any) -> bool:
    """Whether it cannot be copied, as an open file, a lock or a connection cannot. The copy then shares it."""
    if issubclass(type(part), (torch.Tensor, np.ndarray, dict, list, tuple, types.FunctionType, types.CellType)):
        return False
    try:
        part.__reduce_ex__(4)
    except Exception:
        return True
    return False


def _shared_data(parts: list[Any]) -> Memo:
    """A `set_epoch` may reorder indices or redraw rows in place, so with one those are copied after all."""
    is_constant = not any(hasattr(type(part), "set_epoch") for part in parts)
    shared: Memo = {}
    for part in parts:
        kind = type(part)
        if issubclass(kind, np.memmap):
            shared[id(part)] = part
        elif issubclass(kind, np.ndarray) or (kind is torch.Tensor and part.layout == torch.strided):
            if part.nbytes > _LARGE_BYTES and (is_constant or part.ndim > 1):
                shared[id(part)] = part
        elif kind in (list, tuple, dict) and len(part) > MAX_ITEMS and is_constant:
            shared[id(part)] = copy.copy(part)
    return shared
