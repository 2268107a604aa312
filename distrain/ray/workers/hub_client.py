"""A worker's connection to the hub actor: its reports, its heartbeat, and what the user's code prints."""

import contextlib
import select
import threading
import time
from collections import deque
from typing import Any

import ray

from distrain.checkpoint.manifest import Saved
from distrain.engine.parallel.fence import POLL, Fence, GroupBroken
from distrain.hub.messages import Decision, Heartbeat, Link, Report
from distrain.ray.workers.hub_actor import Instructions
from distrain.ray.workers.outbox import HEARTBEAT_SECONDS, Outbox
from distrain.ray.workers.stdout_capture import StdoutCapture

KEPT_WORDS = 16  # on the newest checkpoints, for a hub that takes over


class ActorLink(Link):
    """The engine's `Link` on Ray. It lasts as long as the worker, and `begin` and `end` bracket each generation.

    A dead hub is the driver's to notice. Here it only breaks a wait for an answer.
    """

    def __init__(self) -> None:
        self.heartbeat = Heartbeat()
        self._outbox: Outbox | None = None
        self._fence: Fence | None = None
        self._name, self._halt = "", False
        self._words: deque[Saved] = deque(maxlen=KEPT_WORDS)
        self._lock = threading.Lock()
        self._captures = [StdoutCapture("stdout"), StdoutCapture("stderr")]
        threading.Thread(target=self._keep_beating, name="distrain-heartbeat", daemon=True).start()

    @property
    def halt(self) -> bool:
        return self._halt

    def begin(self, hub: Any, generation: int, rank: int, workers: int, fence: Fence, name: str = "") -> None:
        with self._lock:
            self._outbox, self._fence = Outbox(hub, generation, rank, workers), fence
            self.heartbeat, self._name = Heartbeat(), name or f"worker {rank}"
            self._halt = self.regroup = False
        if self._words:
            self._answer(self._outbox.saved(list(self._words)))

    def forget_job(self) -> None:
        with self._lock:
            self._words.clear()
            self.backed_up = 0
            self._outbox = None

    def send(self, report: Report) -> None:
        assert self._outbox
        self._outbox.send(report)

    def ask(self, report: Report) -> Decision:
        assert self._outbox
        decision: Decision = self._answer(self._outbox.ask(report))
        return decision

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        assert self._outbox
        return list(self._answer(self._outbox.gather(topic, value)))

    def _answer(self, reference: Any) -> Any:
        assert self._fence
        while not ray.wait([reference], timeout=POLL.total_seconds())[0]:
            self._fence.check()
        try:
            answer = ray.get(reference)
        except ray.exceptions.RayActorError:
            raise GroupBroken("the hub was lost") from None
        if answer is None:
            raise GroupBroken("the hub has gone on to another group of workers")
        return answer

    def saved(self, saved: Saved) -> None:
        assert self._outbox
        self._words.append(saved)
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(self._outbox.saved([saved]))

    def start_clock(self) -> None:
        """Starts the watchdog at once, as the worker might get stuck before its next heartbeat."""
        self.heartbeat.tick()
        self._beat()

    def end(self) -> None:
        """Waits until the hub has all that was sent and printed."""
        for capture in self._captures:
            capture.flush()
        self._beat(last=True)

    def _keep_beating(self) -> None:
        while True:
            pause = outbox.pause if (outbox := self._outbox) else HEARTBEAT_SECONDS
            if select.select([capture.pipe for capture in self._captures], [], [], pause)[0]:
                time.sleep(0.02)  # a burst of lines goes as one message
            self._beat()

    def _beat(self, last: bool = False) -> None:
        with self._lock, contextlib.suppress(ray.exceptions.RayError):
            lines = [(each.stream, f"[{self._name}] {line}") for each in self._captures for line in each.lines(last)]
            if not self._outbox:
                return
            told: Instructions = ray.get(self._outbox.beat(self.heartbeat, lines))[0]
            self._halt, self.regroup = self._halt or told.halt, told.regroup
            self.backed_up = max(self.backed_up, told.backed_up)
