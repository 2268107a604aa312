"""Tells idle workers whether the task's forward pass calls a collective, as SyncBatchNorm and codebooks do.

That shows only once worker 0 is waiting in it, so a thread watches its count of collectives, and sends the answer to
each idle worker. Nothing is intercepted, since a dispatch mode would change which kernels run.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from distrain.engine.parallel.world import World
from distrain.torch_internals import collectives_begun

POLL_SECONDS = 0.005
TAGS = range(0x5D_0000, 0x5D_0008)  # apart from those of the user's own messages


class Summons:
    """Making one is a collective. Every worker opens the same calls, in the same order."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._group = world.cpu_group() if world.size > 1 else None
        self._recent: deque[Call] = deque(maxlen=len(TAGS))  # gloo drops a message whose handle has gone
        self._tags = itertools.cycle(TAGS)  # calls may be nested

    def open(self, idle: range) -> "Call":
        self._recent.append(Call(self._group, next(self._tags), self._world.rank, idle))
        return self._recent[-1]


class Call:
    """One round's question. Worker 0 answers it, and its first answer stands."""

    def __init__(self, group: Any, tag: int, rank: int, idle: range) -> None:
        self._group, self._tag, self._idle = group, tag, idle
        self._unanswered, self._answer = threading.Lock(), torch.zeros(1, dtype=torch.uint8)
        self._messages: list[Any] = [dist.irecv(self._answer, 0, group, tag)] if rank in idle else []

    def is_summoned(self) -> bool:
        """Waits for the answer."""
        self._messages[0].wait()
        return bool(self._answer)

    def answer(self, needed: bool) -> None:
        if self._unanswered.acquire(blocking=False):
            self._answer.fill_(needed)
            self._messages = [dist.isend(self._answer, rank, self._group, self._tag) for rank in self._idle]

    @contextlib.contextmanager
    def if_collective(self) -> Iterator[None]:
        """Summons them if one begins within."""
        before, ended = collectives_begun(), threading.Event()

        def watch() -> None:
            while not ended.wait(POLL_SECONDS):
                if collectives_begun() != before:
                    with contextlib.suppress(RuntimeError):  # a worker was lost, which the collective will say
                        self.answer(True)
                    return

        threading.Thread(target=watch, name="distrain-summons", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self.answer(collectives_begun() != before)  # on a GPU, the pass does not wait for its collective
