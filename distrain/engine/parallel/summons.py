"""Tells idle workers whether the task's forward pass calls a collective, as SyncBatchNorm and codebooks do.

That shows only once worker 0 is waiting in it, so a thread watches its count of collectives, and the answer goes
through the group's store. Nothing is intercepted, since a dispatch mode would change which kernels run.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

from distrain.engine.parallel.world import World
from distrain.torch_internals import collectives_begun

POLL_SECONDS = 0.005


class Summons:
    """Making one is a collective. Every worker opens the same calls, in the same order."""

    def __init__(self, world: World) -> None:
        self._world, self._calls = world, 0
        self._store = world.private_store() if world.size > 1 else None

    def open(self, idle: range) -> "Call":
        assert self._store is not None
        self._calls += 1
        return Call(dist.PrefixStore(str(self._calls), self._store), self._world, idle)


class Call:
    """One round's question. Worker 0 answers it, and its first answer stands."""

    def __init__(self, store: dist.Store, world: World, idle: range) -> None:
        self._store, self._world, self._idle = store, world, idle
        self._unanswered = threading.Lock()

    def is_summoned(self) -> bool:
        """Waits for the answer."""
        key = str(self._world.rank)
        answer = self._store.get(key)
        self._store.delete_key(key)
        return answer == b"True"

    def answer(self, needed: bool) -> None:
        if self._unanswered.acquire(blocking=False):
            self._store.multi_set([str(rank) for rank in self._idle], [str(needed)] * len(self._idle))

    @contextlib.contextmanager
    def if_collective(self) -> Iterator[None]:
        """Summons them if one begins within."""
        before, ended = collectives_begun(), threading.Event()

        def watch() -> None:
            while not ended.wait(POLL_SECONDS):
                if collectives_begun() != before:
                    return self.answer(True)

        threading.Thread(target=watch, name="distrain-summons", daemon=True).start()
        try:
            yield
        finally:
            self.answer(collectives_begun() != before)  # on a GPU, the pass does not wait for its collective
            ended.set()
