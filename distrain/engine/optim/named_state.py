"""An optimizer's state under its parameters' names, as it is stored, and under torch's numbers again."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distrain.checkpoint.lazy import LazyTensor, read_like
from distrain.checkpoint.shards import is_sharded
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer


def by_name(optimizer: ScheduledOptimizer, state: dict[str, Any]) -> dict[str, Any]:
    """`state` is the torch optimizer's. One that is not laid out as torch's are stays as it is."""
    if not _is_usual(state, optimizer.inner) or _keys(state) != list(range(len(_keys(state)))):
        return state
    names = _names(optimizer)
    keys = {
        number: names.get(parameter, number)  # a callback may have added a group
        for saved, group in zip(state["param_groups"], optimizer.inner.param_groups, strict=True)
        for number, parameter in zip(saved["params"], group["params"], strict=True)
    }
    groups = [group | {"params": [keys[key] for key in group["params"]]} for group in state["param_groups"]]
    return state | {"state": {keys.get(key, key): each for key, each in state["state"].items()}, "param_groups": groups}


def by_number(optimizer: ScheduledOptimizer, stored: dict[str, Any], mesh: Any) -> dict[str, Any]:
    """For the torch optimizer to load, with its lazy tensors read. It also takes a state that has numbers already.

    A new optimizer has no state to show the layout, so each tensor of its parameter's shape is laid out as that is.
    """
    if not _is_usual(stored, optimizer.inner):
        return dict(read_like(stored, None, mesh))
    parameters = [each for group in optimizer.inner.param_groups for each in group["params"]]
    keys, rest = _keys(stored), read_like(stored | {"state": None}, None, mesh)
    numbers = dict(zip(keys, keys, strict=True))
    if any(isinstance(key, str) for key in keys):
        names, counter = _names(optimizer), itertools.count()
        keys = [names.get(each, number) for number, each in enumerate(parameters)]
        numbers = {key: number for number, key in enumerate(keys)}
        for group in rest["param_groups"]:
            group["params"] = [next(counter) for _ in group["params"]]
    owners, state = dict(zip(keys, parameters, strict=True)), {}
    for key, entry in stored["state"].items():
        if key in owners:
            state[numbers[key]] = _read_entry(optimizer, owners[key], entry, mesh)
        else:
            state[key] = read_like(entry, None, mesh)
    return dict(rest, state=state)


def _read_entry(optimizer: ScheduledOptimizer, parameter: nn.Parameter, entry: Any, mesh: Any) -> Any:
    """The parameter's present moments go first, so that a rollback does not hold both."""
    if type(entry) is not dict:
        return read_like(entry, None, mesh)
    is_replaced = all(type(each).load_state_dict is Optimizer.load_state_dict for each in optimizer.optimizers)
    read = {}
    for key, value in entry.items():
        if not (isinstance(value, LazyTensor) and value.shape and value.shape == parameter.shape):
            read[key] = read_like(value, None, mesh)
            continue
        if is_replaced and parameter in optimizer.inner.state:
            optimizer.inner.state[parameter].pop(key, None)
        read[key] = read_like(value, parameter.detach()) if is_sharded(parameter) else value.read(parameter.device)
    return read


def _names(optimizer: ScheduledOptimizer) -> dict[torch.Tensor, str]:
    return {optimizer.masters.of(parameter): name for name, parameter in optimizer.parameters.items()}


def _is_usual(state: Mapping[str, Any], optimizer: Optimizer) -> bool:
    groups = state.get("param_groups")
    if not isinstance(state.get("state"), dict) or not isinstance(groups, list):
        return False
    sizes = [len(group.get("params", ())) if isinstance(group, dict) else None for group in groups]
    if sizes != [len(group["params"]) for group in optimizer.param_groups]:
        return False
    return all(type(key) in (int, str) for key in _keys(state))


def _keys(state: Mapping[str, Any]) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]
