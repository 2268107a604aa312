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


class Shares(NamedTuple):
    """The `parts` of a snapshot that this worker has, by their number, and the rank that is to supply each of them all.

    At first the nth part is worker n's. `memory` is what these are in.
    """

    parts: dict[int, Part]
    holders: list[int]
    memory: list[StagingBuffers]

    @classmethod
    def dealt(cls, part: Part, world: World, *memory: StagingBuffers) -> "Shares":
        return cls({world.rank: part}, list(range(world.size)), list(memory))


class Snapshots:
    """This worker's shares of each snapshot, by step. All workers have the same steps.

    `capacity` falls below `MAX_SNAPSHOTS` when any host turns out to have no room. `on_host` counts the workers that
    share this one's.
    """

    def __init__(self, world: World, on_host: int = 1) -> None:
        self._world, self._on_host = world, on_host
        self._by_step: dict[int, Shares] = {}
        self._unused: list[StagingBuffers] = []
        self._second: tuple[int, int, Part] | None = None  # a snapshot's step, and another worker's number and part
        self._second_memory = StagingBuffers(on_host)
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
            memory = next(iter(self._by_step.pop(self.steps[0]).memory), memory)
        self._by_step[step] = Shares.dealt(part._replace(pieces=memory.take(part.pieces)), self._world, memory)

    def add_second(self, step: int, number: int, part: Part) -> None:
        """Holds another worker's part of the newest snapshot too, in case that worker is lost, if there is room."""
        self._second = None
        if step in self._by_step and self._second_memory.make_room(part.pieces, 2 * SPARE):
            self._second = (step, number, part._replace(pieces=self._second_memory.take(part.pieces)))

    def add_whole(self, step: int, whole: Part) -> None:
        """Holds all of a snapshot alone, if there is room, as a worker was lost while it was being dealt."""
        memory = StagingBuffers(self._on_host)
        if memory.make_room(whole.pieces, SPARE):
            self._by_step[step] = Shares({0: whole._replace(pieces=memory.take(whole.pieces))}, [0], [memory])

    def adopt(self, step: int, part: Part) -> None:
        """Hold a part that is in host memory already."""
        self._by_step[step] = Shares.dealt(part, self._world)

    def keep_only(self, steps: list[int]) -> None:
        for step in self._by_step.keys() - steps:
            self._unused += self._by_step.pop(step).memory[:1]

    def get(self, step: int) -> Shares | None:
        """None if it is not held."""
        for memory in self._by_step[step].memory if step in self._by_step else ():
            memory.wait()
        return self._by_step.get(step)

    def own_part(self, step: int | None) -> Part | None:
        """None unless that snapshot is dealt over just these workers, as a checkpoint has to be."""
        shares = None if step is None else self.get(step)
        is_dealt = shares is not None and shares.holders == list(range(self._world.size))
        return shares.parts[self._world.rank] if shares and is_dealt else None

    def shares(self) -> dict[int, Shares]:
        """All that this worker holds, for the next group of workers."""
        held = dict(self._by_step)
        if self._second and (own := held.get(step := self._second[0])):
            _, number, part = self._second
            held[step] = Shares(own.parts | {number: part}, own.holders, [*own.memory, self._second_memory])
        return held

    def take_over(self, held: dict[int, Shares], steps: list[int]) -> None:
        """A collective that keeps those of an earlier group's snapshots of which every part is still somewhere."""
        everyones = self._world.gather({step: (len(own.holders), list(own.parts)) for step, own in held.items()})
        for step in steps:
            having: dict[int, dict[int, list[int]]] = {}  # by the number of parts, and by part: the ranks that have it
            for rank, each in enumerate(everyones):
                count, numbers = each.get(step, (0, ()))
                for number in numbers:
                    having.setdefault(count, {}).setdefault(number, []).append(rank)
            if count := max((count for count, parts in having.items() if len(parts) == count), default=0):
                own = held[step] if step in held and len(held[step].holders) == count else Shares({}, [], [])
                self._by_step[step] = self._deal_again(own, having[count], twice=step == steps[-1])

    def _deal_again(self, own: Shares, having: dict[int, list[int]], twice: bool) -> Shares:
        """Sends each part to the worker that should hold it, and for the newest snapshot to a second one."""
        world, parts = self._world, dict(own.parts)
        for memory in own.memory:
            memory.wait()
        for number, ranks in sorted(having.items()):
            first = number % world.size
            if lacking := {first, (first - world.size // 2) % world.size if twice else first} - set(ranks):
                sent = parts[number] if world.rank == ranks[0] else None
                if part := world.share(sent, ranks[0], keeps=world.rank in lacking):
                    parts[number] = part
        return Shares(parts, [number % world.size for number in sorted(having)], own.memory)


def rejoin(shares: Shares, world: World, keeps_own: bool = False) -> Any:
    """A collective: the tree that the workers' parts make up. All must read its lazy tensors in the same order.

    If the parts were cut so that each worker `keeps_own`, each has a tree of its own again.
    """
    own = shares.parts.get(world.rank, Part(None, {}))

    def piece(description: Description, number: int, rows: range) -> LazyTensor:
        name = description["tensor"]
        if keeps_own and not is_divided(description):
            return ResidentTensor(own.pieces[name])
        held = shares.parts[number].pieces.get(name) if number in shares.parts else None
        return _SentPiece(description, world, shares.holders[number], held)

    first = shares.holders[0]
    outline = (
        own.outline if keeps_own else world.gather(shares.parts[0].outline if world.rank == first else None)[first]
    )
    return assemble(outline, lambda description: _HeldTensor(description, piece, own.pieces, world))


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
