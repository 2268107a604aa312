"""A task's weights under their plain names, and loading such weights into it."""

from collections.abc import Mapping
from typing import Any

import torch

from distrain.checkpoint.encoding import is_dense
from distrain.checkpoint.lazy import LazyTensor, copy_into, read_all, read_like
from distrain.checkpoint.serialization import is_late_buffer, unpack_into
from distrain.checkpoint.shards import is_sharded, mesh_of
from distrain.errors import InputError

_TENSORS = (torch.Tensor, LazyTensor)


def plain_name(name: str) -> str:
    """torch.compile wraps a module, and puts `_orig_mod` into the names of all within it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def weights_of(task: torch.nn.Module) -> dict[str, Any]:
    return {plain_name(name): value for name, value in task.state_dict().items()}


def modules_of(task: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By plain name. A module that the task holds twice is there under both."""
    return {plain_name(path): module for path, module in task.named_modules(remove_duplicate=False)}


def load_into(task: torch.nn.Module, weights: Mapping[str, Any], source: str) -> None:
    """Strictly, except that a tied tensor may be stored under only one name, and extra state may be absent.

    Lazy tensors go straight into the task's own, a block at a time. A sharded task reads only this worker's rows.
    """
    late = {name for name, value in weights.items() if is_late_buffer(value)}
    live, weights = weights_of(task), dict(weights)
    nested = {name: value for name, value in weights.items() if not isinstance(value, LazyTensor)}
    weights |= read_like(nested, live, mesh_of(task))
    weights = unpack_into(live, weights, "the task's state_dict")
    _make_room_for_buffers(task, weights, late)
    own = task.state_dict(keep_vars=True)
    own = {name: value for name, value in own.items() if isinstance(value, torch.Tensor) or plain_name(name) in weights}
    given = {id(value): weights[plain_name(name)] for name, value in own.items() if plain_name(name) in weights}
    problems = [f"it lacks {plain_name(name)}" for name, value in own.items() if id(value) not in given]
    known = set(map(plain_name, own))
    problems += [f"the task has no {name}" for name in weights if name not in known]
    for name, value in own.items():
        found = given.get(id(value))
        if isinstance(value, torch.Tensor) and isinstance(found, _TENSORS) and found.shape != value.shape:
            problems.append(f"{plain_name(name)} is {list(found.shape)} there and {list(value.shape)} in the task")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"the weights in {source} do not fit the task: {'; '.join(problems[:5])}{more}")
    state = task.state_dict()  # for the version notes that it carries
    held, filled = {id(each) for each in (*task.parameters(), *task.buffers())}, set()
    for name, value in own.items():
        found = weights.get(plain_name(name), given[id(value)])
        if id(value) in held and _can_fill(value, found):
            if id(value) not in filled:
                copy_into(value, given[id(value)])
                filled.add(id(value))
            found = value.detach()  # the task's own hooks still get to see it
        state[name] = read_like(found, value) if isinstance(found, LazyTensor) else found
    task.load_state_dict(state)


def _can_fill(own: torch.Tensor, found: Any) -> bool:
    is_whole_for_a_shard = isinstance(found, torch.Tensor) and is_sharded(own) and not is_sharded(found)
    return is_dense(own) and (isinstance(found, LazyTensor) or is_whole_for_a_shard)


def _make_room_for_buffers(task: torch.nn.Module, weights: Mapping[str, Any], late: set[str]) -> None:
    """In training, a buffer may have changed its shape, been None at first, or been registered `late`."""
    modules = modules_of(task)
    device = next((parameter.device for parameter in task.parameters()), torch.device("cpu"))
    for key, stored in weights.items():
        path, _, name = key.rpartition(".")
        if path not in modules or not isinstance(stored, _TENSORS):
            continue
        buffers = modules[path]._buffers
        if name in buffers or key in late:
            buffer = buffers.get(name)
            if buffer is None or buffer.shape != stored.shape:
                vars(modules[path]).pop(name, None)  # a placeholder, which the task would have replaced
                like = read_all(stored)
                buffers[name] = torch.empty_like(like, device=device if buffer is None else buffer.device)
