"""The link to a hub that runs in a thread of worker 0. Other workers reach it through torch's key-value store."""

import contextlib
import pickle
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from distrain.checkpoint.manifest import Saved
from distrain.errors import RunFailed
from distrain.hub.hub import Hub
from distrain.hub.messages import Decision, Heartbeat, Link, Report
from distrain.runs.outcome import Outcome

BEAT_SECONDS = 0.2
POLL_SECONDS = 0.02
PEER_SECONDS = 1800.0  # as long as gloo waits in a collective


class HostLink(Link):
    """Worker 0's link to the hub, whose thread it runs."""

    def __init__(self, hub: Hub, halted: Callable[[], bool], workers: int, store: dist.Store | None) -> None:
        self._hub, self._halted, self._workers, self._store = hub, halted, workers, store
        self.heartbeat = Heartbeat()
        self._inbox: queue.SimpleQueue[tuple[Report | Saved, queue.SimpleQueue[Any] | None] | None] = (
            queue.SimpleQueue()
        )
        self._abandoned = False
        self._awaited: list[str] = []  # the keys under which other workers will tell of their files
        self._thread = threading.Thread(target=self._serve, name="distrain-hub", daemon=True)
        self._thread.start()

    @property
    def halt(self) -> bool:
        return self._hub.failure is not None or self._halted()

    def send(self, report: Report) -> None:
        self._inbox.put((report, None))

    def ask(self, report: Report) -> Decision:
        decision: Decision = self._call(report)
        return decision

    def saved(self, saved: Saved) -> None:
        self._call(saved)

    def close(self, crashed: bool) -> None:
        """After a crash, reports that the others will never send are not waited for."""
        self._abandoned = crashed
        self._inbox.put(None)
        self._thread.join()
        self._hub.close(self.heartbeat if crashed else None)

    def _call(self, message: Report | Saved) -> Any:
        reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._inbox.put((message, reply))
        return reply.get()

    def _serve(self) -> None:
        beaten = 0.0
        while True:
            if time.monotonic() - beaten >= BEAT_SECONDS:
                beaten = time.monotonic()
                self._hub.beat(self.heartbeat)
            self._collect_saved()
            try:
                item = self._inbox.get(timeout=POLL_SECONDS if self._awaited else BEAT_SECONDS)
            except queue.Empty:
                continue
            if item is None:
                self._collect_saved(patient=True)
                return
            message, reply = item
            answer = None
            if isinstance(message, Report):
                answer = self._merge(message)
            else:
                self._hub.saved(message)
                self._awaited += [f"saved/{message.index}/{rank}" for rank in message.writers if rank]
            if reply:
                reply.put(answer)

    def _merge(self, own: Report) -> Decision | None:
        self._hub.receive(own)
        for rank in range(1, 1 if own.is_alone else self._workers):
            if report := self._collect(f"report/{own.index}/{rank}"):
                self._hub.receive(report)
        decision = self._hub.decisions.pop(own.index, None)
        if own.valid is not None and not decision:  # a peer's share never came
            decision = Decision({}, None, halt=True)
        for rank in range(1, self._workers if decision and self._store else 1):
            self._store.set(f"decision/{own.index}/{rank}", pickle.dumps(decision))  # type: ignore[union-attr, arg-type]
        return decision

    def _collect_saved(self, patient: bool = False) -> None:
        """Only at the end does it wait: a worker cannot tell of its files while it waits for a decision."""
        while self._store and self._awaited and (patient or self._store.check(self._awaited[:1])):
            if saved := self._collect(self._awaited.pop(0)):
                self._hub.saved(saved)

    def _collect(self, key: str) -> Any:
        """None if the worker that it ends with is lost."""
        assert self._store
        rank, pause, deadline = key.rpartition("/")[2], 0.001, time.monotonic() + PEER_SECONDS
        while not self._store.check([key]):  # not a blocking get, which could not be abandoned
            if time.monotonic() > deadline:  # torchrun does not end this worker when another host is lost
                lost = RunFailed(f"lost contact with worker {rank}; run the command again to go on")
                self._hub.failure, self._abandoned = self._hub.failure or Outcome.failure(lost), True
            if self._abandoned:
                return None
            time.sleep(pause := min(pause * 1.5, 0.05))
        return _take(self._store, key)


class GuestLink(Link):
    """Any other worker's link to the hub, through the key-value store."""

    def __init__(self, halted: Callable[[], bool], store: dist.Store) -> None:
        self._halted, self._store = halted, store
        self.heartbeat = Heartbeat()

    @property
    def halt(self) -> bool:
        return self._halted()

    def send(self, report: Report) -> None:
        self._store.set(f"report/{report.index}/{report.rank}", pickle.dumps(report))  # type: ignore[arg-type]

    def ask(self, report: Report) -> Decision:
        self.send(report)
        decision: Decision = _take(self._store, f"decision/{report.index}/{report.rank}")
        return decision

    def saved(self, saved: Saved) -> None:
        with contextlib.suppress(dist.DistError):  # the store has died with its host, which a collective will say
            self._store.set(f"saved/{saved.index}/{saved.rank}", pickle.dumps(saved))  # type: ignore[arg-type]


def _take(store: dist.Store, key: str) -> Any:
    """Messages are pickled between the processes of one job, as by torch's own object collectives; never on disk."""
    message = pickle.loads(store.get(key))
    store.delete_key(key)
    return message
