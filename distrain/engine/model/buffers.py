"""The state that forward passes change, such as BatchNorm's statistics: taken back after a skip, or else shared."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from distrain.engine.model.attributes import Attributes
from distrain.engine.parallel.world import World
from distrain.torch_internals import BatchNorm, buffer_table, foreach_copy_, non_persistent_buffers

BufferKey = tuple[str, str]  # a module's path, and the buffer's name in it


class Buffers:
    """Persistent buffers, which may appear, vanish or change shape. `remember` comes before all the other calls.

    Each worker keeps its own extra state, unless it `shares_extra_state` as it does buffers.
    """

    def __init__(self, task: nn.Module, attributes: Attributes, shares_extra_state: bool = False) -> None:
        self.shares_extra_state = shares_extra_state
        self._modules, self._attributes = dict(task.named_modules()), attributes
        self._norms = [each for each in self._modules.values() if isinstance(each, BatchNorm)]
        self._as_built = {key: buffer is not None for key, buffer in self._find().items()}
        self._live: dict[BufferKey, torch.Tensor | None] = {}
        self._copies: dict[BufferKey, torch.Tensor] = {}
        self._by_type: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []
        self._extra_state: dict[str, Any] = {}

    def _find(self) -> dict[BufferKey, torch.Tensor | None]:
        return {
            (path, name): buffer
            for path, module in self._modules.items()
            if (table := buffer_table(module))
            for name, buffer in table.items()
            if name not in non_persistent_buffers(module) and (buffer is None or buffer.layout == torch.strided)
        }

    def registered_late(self) -> list[str]:
        """The names of those that a newly built task does not know of."""
        return [".".join(key).lstrip(".") for key in self._find() if key not in self._as_built]

    def forget_late(self) -> None:
        """Before an earlier state is loaded, which may not have had the buffers that have appeared since."""
        for key in self._find():
            if not self._as_built.get(key):
                self._unset(key, keep_name=key in self._as_built)

    def remember(self) -> None:
        self._extra_state = self._attributes.copy_of_extra_state()
        live = self._find()
        if not live and not self._live:
            return
        with torch.no_grad():
            if self._has_forms_of(live) and all(buffer is self._live[key] for key, buffer in live.items()):
                for copies, buffers in self._by_type:
                    foreach_copy_(copies, buffers)  # one kernel, if the list is of one dtype
                return
            tensors = {key: buffer for key, buffer in live.items() if buffer is not None}
            self._live, self._copies = live, {key: buffer.clone() for key, buffer in tensors.items()}
        self._by_type = list(zip(_by_type(self._copies.values()), _by_type(tensors.values()), strict=True))

    def _has_forms_of(self, live: dict[BufferKey, torch.Tensor | None]) -> bool:
        return live.keys() == self._live.keys() and all(
            _form(buffer) == _form(self._copies.get(key)) for key, buffer in live.items()
        )

    def restore(self) -> None:
        self._attributes.load_extra_state(copy.deepcopy(self._extra_state))
        self._restore([*self._live, *self._find()])

    def undoing(self) -> Callable[[], None]:
        """A function that takes back what has changed so far, and nothing that changes only later."""
        keys, extra_state = self._changed(), self._attributes.outdated(self._extra_state)

        def undo() -> None:
            self._attributes.load_extra_state(extra_state)
            self._restore(keys)

        return undo

    def _restore(self, keys: Iterable[BufferKey]) -> None:
        for key in set(keys):
            if (buffer := self._live.get(key)) is None:
                self._unset(key, keep_name=key in self._live)
                continue
            if _form(buffer) == _form(self._copies[key]):
                buffer.data.copy_(self._copies[key])  # unseen by a graph that is waiting for its backward pass
            else:
                buffer.data = self._copies[key].clone()
            buffer_table(self._modules[key[0]])[key[1]] = buffer

    def _unset(self, key: BufferKey, keep_name: bool) -> None:
        buffers = buffer_table(self._modules[key[0]])
        buffers[key[1]] = None
        if not keep_name:
            del buffers[key[1]]

    def _changed(self) -> list[BufferKey]:
        """Since they were remembered. It waits for the device."""

        def differs(buffer: torch.Tensor | None, before: torch.Tensor | None) -> bool:
            if buffer is None or before is None:
                return buffer is not before
            return _form(buffer) != _form(before) or not torch.equal(buffer, before)

        return [key for key, buffer in self._find().items() if differs(buffer, self._copies.get(key))]

    def movement(self) -> tuple[bool | torch.Tensor, bool]:
        """Whether any has new values, and whether any has a new shape. It does not wait for the device."""
        live: dict[BufferKey, Any] = self._find()
        if not self._has_forms_of(live):
            return True, True
        if self.shares_extra_state and any(self._attributes.outdated(self._extra_state).values()):
            return True, True
        if not self._copies:
            return False, False
        if any(norm.training and norm.track_running_stats for norm in self._norms):
            return True, False
        moved = torch.stack([before.ne(live[key]).any() for key, before in self._copies.items()]).any()
        return bool(moved) if moved.is_cpu else moved, False

    @torch.no_grad()
    def broadcast(self, world: World, reshaped: bool) -> None:
        """Every worker takes worker 0's, as under DDP. If `reshaped`, they may not agree on what there is."""
        if reshaped:
            self._broadcast_with_shapes(world)
            return
        for buffers in _by_type(buffer for _, buffer in sorted(self._find().items()) if buffer is not None):
            joined = torch.cat([buffer.reshape(-1).to(world.device) for buffer in buffers])
            world.overwrite([joined])
            if not world.is_rank_zero:
                for buffer, part in zip(buffers, joined.split([each.numel() for each in buffers]), strict=True):
                    buffer.copy_(part.view(buffer.shape))

    def _broadcast_with_shapes(self, world: World) -> None:
        own = self._find()
        # A module may keep a buffer's length in a plain attribute, which has to travel with it.
        extra_state = self._attributes.copy_of_extra_state() if self.shares_extra_state else {}
        theirs, attributes, extra_state = world.share((own, self._attributes.changed(), extra_state))
        if world.is_rank_zero:
            return
        self._attributes.load_extra_state(extra_state)
        resized = {
            path for path, name in {*own, *theirs} if _form(own.get((path, name))) != _form(theirs.get((path, name)))
        }
        self._attributes.reset(resized)
        self._attributes.load_changed({path: values for path, values in attributes.items() if path in resized})
        for key in own.keys() - theirs.keys():
            self._unset(key, keep_name=False)
        for (path, name), buffer in theirs.items():
            if (mine := own.get((path, name))) is not None and _form(mine) == _form(buffer):
                mine.copy_(buffer)
            else:
                buffer_table(self._modules[path])[name] = None if buffer is None else buffer.to(world.device)


def _form(buffer: torch.Tensor | None) -> tuple[torch.dtype, torch.Size] | None:
    return None if buffer is None else (buffer.dtype, buffer.shape)


def _by_type(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())
