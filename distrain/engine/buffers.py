"""The state that forward passes change, such as BatchNorm's statistics: taken back after a skip, or else shared."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from distrain.engine.attributes import Attributes
from distrain.engine.team import Team

Place = tuple[str, str]  # a module's path, and the buffer's name in it


class Buffers:
    """Persistent buffers, which may appear, vanish or change shape. `remember` comes before all the other calls."""

    def __init__(self, task: nn.Module, attributes: Attributes) -> None:
        self._modules, self._attributes = dict(task.named_modules()), attributes
        self._norms = [each for each in self._modules.values() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        self._as_built = {place: buffer is not None for place, buffer in self._find().items()}
        self._live: dict[Place, torch.Tensor | None] = {}
        self._copies: dict[Place, torch.Tensor] = {}
        self._by_type: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []
        self._extra_state: dict[str, Any] = {}

    def _find(self) -> dict[Place, torch.Tensor | None]:
        return {
            (path, name): buffer
            for path, module in self._modules.items()
            if module._buffers
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set and (buffer is None or buffer.layout == torch.strided)
        }

    def registered_late(self) -> list[str]:
        """The names of those that a newly built task does not know of."""
        return [".".join(place).lstrip(".") for place in self._find() if place not in self._as_built]

    def forget_late(self) -> None:
        """Before an earlier state is loaded, which may not have had the buffers that have appeared since."""
        for place in self._find():
            if not self._as_built.get(place):
                self._unset(place, keep_name=place in self._as_built)

    def remember(self) -> None:
        self._extra_state = self._attributes.copy_of_extra_state()
        live = self._find()
        if not live and not self._live:
            return
        with torch.no_grad():
            if self._has_forms_of(live) and all(buffer is self._live[place] for place, buffer in live.items()):
                for copies, buffers in self._by_type:
                    torch._foreach_copy_(copies, buffers)  # one kernel, if the list is of one dtype
                return
            tensors = {place: buffer for place, buffer in live.items() if buffer is not None}
            self._live, self._copies = live, {place: buffer.clone() for place, buffer in tensors.items()}
        self._by_type = list(zip(_by_type(self._copies.values()), _by_type(tensors.values()), strict=True))

    def _has_forms_of(self, live: dict[Place, torch.Tensor | None]) -> bool:
        return live.keys() == self._live.keys() and all(
            _form(buffer) == _form(self._copies.get(place)) for place, buffer in live.items()
        )

    def restore(self) -> None:
        self._attributes.load_extra_state(copy.deepcopy(self._extra_state))
        self._restore([*self._live, *self._find()])

    def undoing(self) -> Callable[[], None]:
        """A function that takes back what has changed so far, and nothing that changes only later."""
        places, extra_state = self._changed(), self._attributes.outdated(self._extra_state)

        def undo() -> None:
            self._attributes.load_extra_state(extra_state)
            self._restore(places)

        return undo

    def _restore(self, places: Iterable[Place]) -> None:
        for place in set(places):
            if (buffer := self._live.get(place)) is None:
                self._unset(place, keep_name=place in self._live)
                continue
            if _form(buffer) == _form(self._copies[place]):
                buffer.detach().copy_(self._copies[place])
            else:
                buffer.data = self._copies[place].clone()
            self._modules[place[0]]._buffers[place[1]] = buffer

    def _unset(self, place: Place, keep_name: bool) -> None:
        buffers = self._modules[place[0]]._buffers
        buffers[place[1]] = None
        if not keep_name:
            del buffers[place[1]]

    def _changed(self) -> list[Place]:
        """Since they were remembered. It waits for the device."""

        def differs(buffer: torch.Tensor | None, before: torch.Tensor | None) -> bool:
            if buffer is None or before is None:
                return buffer is not before
            return _form(buffer) != _form(before) or not torch.equal(buffer, before)

        return [place for place, buffer in self._find().items() if differs(buffer, self._copies.get(place))]

    def movement(self) -> tuple[bool | torch.Tensor, bool]:
        """Whether any has new values, and whether any has a new shape. It does not wait for the device."""
        live: dict[Place, Any] = self._find()
        if not self._has_forms_of(live):
            return True, True
        if not self._copies:
            return False, False
        if any(norm.training and norm.track_running_stats for norm in self._norms):
            return True, False
        moved = torch.stack([before.ne(live[place]).any() for place, before in self._copies.items()]).any()
        return bool(moved) if moved.is_cpu else moved, False

    @torch.no_grad()
    def broadcast(self, team: Team, reshaped: bool) -> None:
        """Every worker takes worker 0's, as under DDP. If `reshaped`, they may not agree on what there is."""
        if reshaped:
            self._broadcast_with_shapes(team)
            return
        for buffers in _by_type(buffer for _, buffer in sorted(self._find().items()) if buffer is not None):
            joined = torch.cat([buffer.reshape(-1).to(team.device) for buffer in buffers])
            team.overwrite([joined])
            if not team.leads:
                for buffer, part in zip(buffers, joined.split([each.numel() for each in buffers]), strict=True):
                    buffer.copy_(part.view(buffer.shape))

    def _broadcast_with_shapes(self, team: Team) -> None:
        own = self._find()
        # A module may keep a buffer's length in a plain attribute, which has to travel with it.
        theirs, attributes = team.share((own, self._attributes.changed()))
        if team.leads:
            return
        resized = {
            path for path, name in {*own, *theirs} if _form(own.get((path, name))) != _form(theirs.get((path, name)))
        }
        self._attributes.reset(resized)
        self._attributes.load_changed({path: values for path, values in attributes.items() if path in resized})
        for place in own.keys() - theirs.keys():
            self._unset(place, keep_name=False)
        for (path, name), buffer in theirs.items():
            if (mine := own.get((path, name))) is not None and _form(mine) == _form(buffer):
                mine.copy_(buffer)
            else:
                self._modules[path]._buffers[name] = None if buffer is None else buffer.to(team.device)


def _form(buffer: torch.Tensor | None) -> tuple[torch.dtype, torch.Size] | None:
    return None if buffer is None else (buffer.dtype, buffer.shape)


def _by_type(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())
