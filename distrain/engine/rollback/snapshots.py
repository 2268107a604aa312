"""Copies of the training state in worker 0's host memory: as many as fit, and at most two."""

from typing import Any, NamedTuple

from distrain.checkpoint.staging import StagingBuffers

MAX = 2
SPARE = 1.25  # of a snapshot's size: what must stay free, since a rollback makes one more copy


class _Held(NamedTuple):
    tree: Any
    memory: StagingBuffers


class Snapshots:
    """`most` falls below `MAX` when the host turns out to have no room."""

    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._unused: list[StagingBuffers] = []
        self.most = MAX

    @property
    def steps(self) -> list[int]:
        return sorted(self._held)

    def add(self, step: int, state: Any) -> None:
        """With no room for another, it takes the oldest one's place."""
        memory = self._unused.pop() if self._unused else StagingBuffers()
        while not memory.make_room(state, SPARE):
            self.most = len(self._held)
            if not self._held:
                return
            memory = self._held.pop(self.steps[0]).memory
        self._held[step] = _Held(memory.take(state), memory)

    def adopt(self, step: int, state: Any) -> None:
        """Hold a state that is in host memory already."""
        self._held[step] = _Held(state, StagingBuffers())

    def keep_only(self, steps: list[int]) -> None:
        for step in self._held.keys() - steps:
            self._unused.append(self._held.pop(step).memory)

    def get(self, step: int) -> Any:
        """None if it is not held."""
        if step not in self._held:
            return None
        self._held[step].memory.wait()
        return self._held[step].tree
