"""A worker's connection to the hub actor: its reports, its heartbeat, and what the user's code prints."""

import contextlib
import select
import threading
import time
from typing import Any

import ray

from distrain.checkpoint.manifest import Saved
from distrain.hub.messages import Decision, Heartbeat, Report
from distrain.ray.workers.outbox import Outbox
from distrain.ray.workers.stdout_capture import StdoutCapture


class ActorLink:
    """The engine's `Link` on Ray. It lasts as long as the worker, and `begin` and `end` bracket each job."""

    def __init__(self, hub: Any, rank: int, workers: int) -> None:
        self._hub, self._outbox = hub, Outbox(hub, rank, workers)
        self.heartbeat = Heartbeat()
        self._job = self._halted_job = 0
        self._lock = threading.Lock()
        self._captures = [StdoutCapture("stdout"), StdoutCapture("stderr")]
        self._closed = False
        threading.Thread(target=self._keep_beating, name="distrain-heartbeat", daemon=True).start()

    @property
    def halt(self) -> bool:
        return self._halted_job == self._job

    def send(self, report: Report) -> None:
        self._outbox.send(report)

    def ask(self, report: Report) -> Decision:
        return ray.get(self._outbox.ask(report))

    def saved(self, saved: Saved) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):  # the driver will start the run again
            ray.get(self._hub.saved.remote(saved))

    def begin(self, job: int) -> None:
        with self._lock:
            self.heartbeat, self._job = Heartbeat(), job

    def start_clock(self) -> None:
        """Starts the watchdog at once, as the worker might freeze before its next heartbeat."""
        self.heartbeat.tick()
        self._beat()

    def end(self) -> None:
        """Waits until the hub has all that was sent and printed."""
        for capture in self._captures:
            capture.flush()
        self._beat(last=True)

    def close(self) -> None:
        self._closed = True
        for capture in self._captures:
            capture.close()

    def _keep_beating(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # the driver notices a dead hub too
            while not self._closed:
                if select.select([capture.pipe for capture in self._captures], [], [], self._outbox.pause)[0]:
                    time.sleep(0.02)  # a burst of lines goes as one message
                self._beat()

    def _beat(self, last: bool = False) -> None:
        with self._lock:
            output = [(capture.stream, line) for capture in self._captures for line in capture.lines(last)]
            halt, *_ = ray.get(self._outbox.beat(self._job, self.heartbeat, output))
            if halt:
                self._halted_job = self._job
