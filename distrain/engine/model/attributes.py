"""State that a task's modules keep in plain attributes, which `state_dict` leaves out and a restart would lose."""

import numbers
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from distrain.checkpoint.serialization import has_state_dict, pack, unpack, unpack_into
from distrain.checkpoint.shards import is_sharded
from distrain.engine.parallel.world import World
from distrain.torch_internals import buffer_table, non_persistent_buffers
from distrain.trees import has_plain_storage, map_tensors

MAX_BYTES = 16 << 20  # a larger value is taken for a cache
_OF_EVERY_MODULE = frozenset([*vars(nn.Module()), "_kept_in_eval_mode"])
_DICTS = (dict, OrderedDict)
_ABSENT = object()


class Attributes:
    """The task's state outside its parameters and persistent buffers.

    Three kinds: numbers and tensors that training has changed, objects with a `state_dict`, and extra state.

    Flags and text are left out, since they often say that this process has set something up.
    """

    def __init__(self, task: nn.Module, device: torch.device) -> None:
        self._task, self._device = task, device
        self._modules = {
            path: each for path, each in task.named_modules() if not type(each).__module__.startswith("torchmetrics")
        }
        self._as_built = {path: _attributes(module) for path, module in self._modules.items()}
        weights = self._storages_of_weights()
        self._built_values = {
            (path, name): _copied(value)
            for path, attributes in self._as_built.items()
            for name, value in attributes.items()
            if _is_numeric(value, weights) and _bytes(value) <= MAX_BYTES
        }
        self._with_extra_state = {
            path: module
            for path, module in self._modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }
        self._objects = {
            f"{path}.{name}".lstrip("."): value
            for path, attributes in self._as_built.items()
            for name, value in attributes.items()
            if has_state_dict(value) and not isinstance(value, nn.Module)  # a module there is a link to another
        }
        self._small_objects = {
            name: each for name, each in self._objects.items() if _bytes(pack(each, f"the task's {name}")) <= MAX_BYTES
        }

    def _storages_of_weights(self) -> set[int]:
        buffers = [
            buffer
            for module in self._modules.values()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in non_persistent_buffers(module)
        ]
        dense = [each for each in (*self._task.parameters(), *buffers) if has_plain_storage(each) and each.numel()]
        return {each.untyped_storage().data_ptr() for each in dense}

    def objects_state(self) -> dict[str, Any]:
        return {name: pack(each, f"the task's {name}") for name, each in self._objects.items()}

    def load_objects(self, state: dict[str, Any]) -> None:
        for name in self._objects.keys() & state.keys():
            unpack_into(self._objects[name], state[name], f"the task's {name}")

    def copy_of_extra_state(self) -> dict[str, Any]:
        """With that of the small objects: what a forward pass may change beside the buffers."""
        if not (self._with_extra_state or self._small_objects):
            return {}
        extra = {path: module.get_extra_state() for path, module in self._with_extra_state.items()}
        return dict(_copied({"extra": extra, "objects": self._small_objects}))

    def outdated(self, copy: dict[str, Any]) -> dict[str, Any]:
        """Those parts of an earlier `copy_of_extra_state` that have changed since."""
        now = self.copy_of_extra_state()
        return {kind: {k: v for k, v in part.items() if not are_equal(v, now[kind][k])} for kind, part in copy.items()}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for path, module in self._with_extra_state.items():
            if path in state.get("extra", ()):
                extra = unpack_into(module.get_extra_state(), state["extra"][path], f"the extra state of {path}")
                module.set_extra_state(extra)
        self.load_objects(state.get("objects", {}))

    def changed(self) -> dict[str, dict[str, Any]]:
        """By module. Values that are as they were built are left out, so that an edit to `__init__` takes effect."""
        weights = self._storages_of_weights()
        found = {path: self._changed_in(path, weights) for path in self._modules}
        return {path: values for path, values in found.items() if values}

    def present_values(self, changed: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """An earlier result of `changed`, with the values of now. Unlike that, it does not wait for a GPU."""
        found = {}
        for path, stored in changed.items():
            values = _attributes(self._modules[path])
            found[path] = {name: each | {"value": pack(values.get(name), name)} for name, each in stored.items()}
        return found

    def names(self) -> list[str]:
        """Of those that have changed."""
        return [f"{path}.{name}".lstrip(".") for path, values in self.changed().items() for name in values]

    def _changed_in(self, path: str, weights: set[int]) -> dict[str, Any]:
        values = {}
        for name, value in _attributes(self._modules[path]).items():
            is_new = value is not self._as_built[path].get(name, _ABSENT)
            if is_new and not (_is_data(value) and (_bytes(value) <= MAX_BYTES or not _is_numeric(value, weights))):
                return {}  # the numbers may describe this object or cache, which cannot be saved with them
            before = self._built_values.get((path, name), _ABSENT)
            may_have_changed = (is_new or before is not _ABSENT) and _is_numeric(value, weights)
            if may_have_changed and not are_equal(packed := pack(value, name), before):
                values[name] = {"value": packed, "on_device": _is_on_device(packed), "in_place": not is_new}
        return values

    def load_changed(self, changed: dict[str, dict[str, Any]]) -> None:
        for path in self._modules.keys() & changed.keys():
            for name, stored in changed[path].items():
                copy_to = partial(torch.Tensor.to, device=self._device if stored["on_device"] else "cpu", copy=True)
                self._set(path, name, map_tensors(stored["value"], copy_to), stored["in_place"])

    def reset(self, paths: Iterable[str]) -> None:
        """Back to the values that they were built with."""
        changed = self.changed()
        for path in changed.keys() & set(paths):
            for name in changed[path]:
                if (path, name) in self._built_values:
                    self._set(path, name, map_tensors(self._built_values[path, name], torch.clone), in_place=False)

    def _set(self, path: str, name: str, packed: Any, in_place: bool) -> None:
        """`in_place` is for a value that was changed so, since something else may hold it too."""
        module, value = self._modules[path], unpack(packed)
        holder: Any = buffer_table(module) if name in buffer_table(module) else vars(module)
        if not (in_place and _overwrite(holder.get(name), value)):
            holder[name] = value

    def gather(self, world: World) -> list[dict[str, Any]]:
        """A collective. Worker 0 gets each worker's own, by rank, since each has seen other rows."""
        own: dict[str, Any] = {"changed": self.changed()}
        if not world.is_rank_zero:  # worker 0's is stored with the weights
            for kind, states in self.copy_of_extra_state().items():  # and so are every worker's rows of a sharded one
                own[kind] = {name: state for name, state in states.items() if not _has_shards(state)}
        if world.size == 1 or not world.any(any(own.values())):
            return [own]
        gathered: list[Any] = [None] * world.size
        dist.gather_object(map_tensors(own, torch.Tensor.cpu), gathered if world.is_rank_zero else None, dst=0)
        return gathered

    def scatter(self, gathered: list[dict[str, Any]], world: World) -> None:
        """On another number of workers, all take worker 0's."""
        own = gathered[world.rank if len(gathered) == world.size else 0]
        self.load_changed(own["changed"])
        self.load_extra_state(own)


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
    return plain | {name: buffer_table(module).get(name) for name in non_persistent_buffers(module)}


def _items(value: Any) -> Iterator[Any]:
    """What is left once the plain containers are opened."""
    if type(value) in (list, tuple, deque):
        for item in value:
            yield from _items(item)
    elif type(value) in _DICTS and all(type(key) in (str, int) for key in value):
        yield from _items(list(value.values()))
    else:
        yield value


def _is_data(value: Any) -> bool:
    kinds = numbers.Number | str | torch.Tensor | np.ndarray | np.generic | Mapping | None
    return all(isinstance(item, kinds) for item in _items(value))


def _is_numeric(value: Any, weights: set[int]) -> bool:
    """A tensor in a graph is a result, and one in the storage of the `weights` is only another way to them."""

    def is_number(item: Any) -> bool:
        if type(item) is torch.Tensor and has_plain_storage(item):
            return not item.requires_grad and item.untyped_storage().data_ptr() not in weights
        if isinstance(item, np.ndarray | np.generic):
            return item.dtype.kind in "iufc"
        return item is None or type(item) in (int, float)

    return all(map(is_number, _items(value)))


def _overwrite(live: Any, value: Any) -> bool:
    if type(live) is not type(value):
        return False
    if isinstance(live, torch.Tensor | np.ndarray) and (live.shape, live.dtype) == (value.shape, value.dtype):
        live[...] = value
    elif isinstance(live, dict | list | deque):
        live.clear()
        (live.update if isinstance(live, dict) else live.extend)(value)
    else:
        return False
    return True


def _bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple | deque):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return int(getattr(value, "nbytes", 8 if isinstance(value, numbers.Number) else 0))


def _has_shards(packed: Any) -> bool:
    found: list[bool] = []
    map_tensors(packed, lambda tensor: found.append(is_sharded(tensor)))
    return any(found)


def _copied(value: Any) -> Any:
    return map_tensors(pack(value, "the task's state"), torch.clone)


def _is_on_device(packed: Any) -> bool:
    """Without a GPU it cannot be told, and a tensor that has changed most likely came from a batch."""
    devices: list[bool] = []
    map_tensors(packed, lambda tensor: devices.append(not tensor.is_cpu))
    return any(devices) or not torch.cuda.is_initialized()


def are_equal(one: Any, other: Any) -> bool:
    """Of packed values."""
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return one.device == other.device and one.dtype == other.dtype and torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(item, other[key]) for key, item in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return bool(one == other)
