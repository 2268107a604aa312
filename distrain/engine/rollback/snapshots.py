"""Copies of the training state, spread over the workers' host memory: as many as fit, and at most two."""

from typing import Any, NamedTuple

import torch

from distrain.checkpoint.encoding import Description
from distrain.checkpoint.lazy import LazyTensor, ResidentTensor
from distrain.checkpoint.parts import Part, PiecedTensor, assemble, is_divided
from distrain.checkpoint.safetensors_file import DTYPES
from distrain.checkpoint.shards import is_sharded, local_part
from distrain.checkpoint.staging import StagingBuffers
from distrain.engine.parallel.world import World

MAX_SNAPSHOTS = 2
SPARE = 1.25  # of a snapshot's size: what must stay free, since a rollback makes one more copy


class _Snapshot(NamedTuple):
    part: Part
    memory: StagingBuffers


class Snapshots:
    """This worker's part of each snapshot, by step. All workers have the same steps.

    `capacity` falls below `MAX_SNAPSHOTS` when any host turns out to have no room. `on_host` counts the workers that
    share this one's.
    """

    def __init__(self, world: World, on_host: int = 1) -> None:
        self._world, self._on_host = world, on_host
        self._by_step: dict[int, _Snapshot] = {}
        self._unused: list[StagingBuffers] = []
        self.capacity = MAX_SNAPSHOTS

    @property
    def steps(self) -> list[int]:
        return sorted(self._by_step)

    def add(self, step: int, part: Part) -> None:
        """A collective. With no room for another, it takes the oldest one's place."""
        memory = self._unused.pop() if self._unused else StagingBuffers(self._on_host)
        while self._world.any(not memory.make_room(part.pieces, SPARE)):
            self.capacity = len(self._by_step)
            if not self._by_step:
                return
            memory = self._by_step.pop(self.steps[0]).memory
        self._by_step[step] = _Snapshot(part._replace(pieces=memory.take(part.pieces)), memory)

    def adopt(self, step: int, part: Part) -> None:
        """Hold a part that is in host memory already."""
        self._by_step[step] = _Snapshot(part, StagingBuffers(self._on_host))

    def keep_only(self, steps: list[int]) -> None:
        for step in self._by_step.keys() - steps:
            self._unused.append(self._by_step.pop(step).memory)

    def get(self, step: int) -> Part | None:
        """None if it is not held."""
        if step not in self._by_step:
            return None
        self._by_step[step].memory.wait()
        return self._by_step[step].part


def rejoin(part: Part, world: World, keeps_own: bool = False) -> Any:
    """A collective: the tree that the workers' parts make up. All must read its lazy tensors in the same order.

    If the parts were cut so that each worker `keeps_own`, each has a tree of its own again.
    """

    def piece(description: Description, worker: int, rows: range) -> LazyTensor:
        own = part.pieces.get(description["tensor"])
        if keeps_own and not is_divided(description):
            assert own is not None
            return ResidentTensor(own)
        return _SentPiece(description, world, worker, own)

    outline = part.outline if keeps_own else world.gather(part.outline if world.is_rank_zero else None)[0]
    return assemble(outline, lambda description: _HeldTensor(description, piece, part.pieces, world))


class _HeldTensor(PiecedTensor):
    """A sharded target finds its rows with this very worker. Any other gets each block from the worker that has it."""

    def __init__(self, description: Description, piece: Any, pieces: dict[str, torch.Tensor], world: World) -> None:
        super().__init__(description, piece)
        self._own = pieces.get(description["tensor"])
        self._is_chunked = description.get("shards") == world.size

    def copy_into(self, target: torch.Tensor) -> None:
        if not is_sharded(target):
            super().copy_into(target)
        elif not self._is_chunked:
            ResidentTensor(self.read()).copy_into(target)
        elif self._own is not None:
            local_part(target).copy_(self._own)


class _SentPiece(LazyTensor):
    """The rows that one worker has, which it sends to all the others as they are read."""

    def __init__(self, description: Description, world: World, holder: int, own: torch.Tensor | None) -> None:
        super().__init__((), DTYPES[description["dtype"]])
        self._world, self._holder, self._own = world, holder, own

    def values(self, start: int, stop: int) -> torch.Tensor:
        block = torch.empty(stop - start, dtype=self.dtype)
        if self._own is not None and self._world.rank == self._holder:
            block.copy_(ResidentTensor(self._own).values(start, stop))
        self._world.overwrite([block], self._holder)
        return block
