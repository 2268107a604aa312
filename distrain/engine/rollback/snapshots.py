"""Copies of the training state in worker 0's host memory: as many as fit, and at most two."""

from typing import Any, NamedTuple

from distrain.checkpoint.staging import StagingBuffers

MAX_SNAPSHOTS = 2
SPARE = 1.25  # of a snapshot's size: what must stay free, since a rollback makes one more copy


class _Snapshot(NamedTuple):
    tree: Any
    memory: StagingBuffers


class Snapshots:
    """The snapshots, by step. `capacity` falls below `MAX_SNAPSHOTS` when the host turns out to have no room."""

    def __init__(self) -> None:
        self._by_step: dict[int, _Snapshot] = {}
        self._unused: list[StagingBuffers] = []
        self.capacity = MAX_SNAPSHOTS

    @property
    def steps(self) -> list[int]:
        return sorted(self._by_step)

    def add(self, step: int, state: Any) -> None:
        """With no room for another, it takes the oldest one's place."""
        memory = self._unused.pop() if self._unused else StagingBuffers()
        while not memory.make_room(state, SPARE):
            self.capacity = len(self._by_step)
            if not self._by_step:
                return
            memory = self._by_step.pop(self.steps[0]).memory
        self._by_step[step] = _Snapshot(memory.take(state), memory)

    def adopt(self, step: int, state: Any) -> None:
        """Hold a state that is in host memory already."""
        self._by_step[step] = _Snapshot(state, StagingBuffers())

    def keep_only(self, steps: list[int]) -> None:
        for step in self._by_step.keys() - steps:
            self._unused.append(self._by_step.pop(step).memory)

    def get(self, step: int) -> Any:
        """None if it is not held."""
        if step not in self._by_step:
            return None
        self._by_step[step].memory.wait()
        return self._by_step[step].tree
