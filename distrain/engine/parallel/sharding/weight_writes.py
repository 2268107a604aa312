"""Finds a training pass that writes to a gathered weight. That is a copy, so the write would be lost."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from distrain.checkpoint.shards import local_part
from distrain.engine.parallel.sharding.refusals import refuse
from distrain.engine.parallel.sharding.slots import Slot

PERIOD = 256


class WeightWrites:
    """It looks at the first pass, and ever more rarely at later ones, in which a clamp may begin to bite."""

    def __init__(self, group: Any) -> None:
        self._group, self._passes, self.is_looking = group, 0, False
        self._addresses: dict[str, int] = {}
        self._written: list[str] = []

    def begin(self) -> None:
        self._passes += 1
        self.is_looking, self._written = self._passes.bit_count() == 1 or self._passes % PERIOD == 0, []

    def forget(self) -> None:
        self._passes, self.is_looking = 0, False

    def before(self, gathered: Sequence[Slot]) -> None:
        if self.is_looking:
            self._addresses |= {slot.name: slot.present.data_ptr() for slot in gathered}

    def after(self, gathered: Sequence[Slot]) -> None:
        if self.is_looking:
            self._written += [slot.name for slot in gathered if self._has_changed(slot)]

    def _has_changed(self, slot: Slot) -> bool:
        if slot.present.data_ptr() != self._addresses[slot.name]:
            return True
        now, then = slot.own_rows(slot.present), local_part(slot.shard)
        return not torch.equal(now.flatten().view(torch.uint8), then.flatten().view(torch.uint8))

    def end(self) -> None:
        """A collective, since each worker knows only its own rows."""
        if not self.is_looking:
            return
        self.is_looking = False
        found: list[Any] = [None] * self._group.size()
        dist.all_gather_object(found, self._written, self._group)
        if written := [name for names in found for name in names]:
            refuse(
                f"the forward pass writes to {written[0]}, of which it has only a copy. Change it in place in a "
                "callback's on_step, or keep it in a buffer"
            )
