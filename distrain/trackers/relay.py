"""The run's side of tracking: it starts one attempt's feeders, spools its history, and waits for them at the end."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

from distrain.checkpoint.store import Checkpoint
from distrain.config.loading import storable
from distrain.config.sections.run import Config
from distrain.hub.hub import HubEvent
from distrain.redaction import redacted
from distrain.storage import Location
from distrain.trackers.spool import Spool

PATIENCE_SECONDS = 30.0  # how long an attempt's end waits for a tracker that shows no sign of progress
NOTICE_SECONDS = 10.0
LATER = "metrics.jsonl is complete, and the tracker catches up if the command is run again"


class Relay:
    """Passes the hub's events to the feeders, from entering it to leaving it."""

    def __init__(
        self, config: Config, folder: Location, checkpoint: Checkpoint | None, warn: Callable[[str], None]
    ) -> None:
        self._config, self._folder, self._checkpoint, self._warn = config, folder, checkpoint, warn
        self._spool: Spool | None = None
        self._feeders: list[_Feeder] = []
        self._status = "interrupted"

    def __enter__(self) -> "Relay":
        kept = self._checkpoint.manifest.lengths.metrics if self._checkpoint else 0
        start = {"dir": str(self._folder), "config": redacted(storable(self._config)), "kept": kept}
        try:
            self._spool = Spool()
            self._spool.append(start)
            for name in dict.fromkeys(self._config.log.to):
                self._feeders.append(_Feeder(name, self._spool, self._warn))
        except OSError as error:
            self._abandon(error)
        return self

    def emit(self, event: HubEvent) -> None:
        if event["kind"] == "ended":
            self._status = "finished" if event["status"] == "stopped_early" else event["status"]
        elif event["kind"] == "line":
            self._append({"line": event["line"], "at": time.time()})

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._append({"end": "failed" if isinstance(error, Exception) else self._status})
            began = time.monotonic()
            for feeder in self._feeders:
                feeder.wait(began)
        finally:
            self._close()

    def _append(self, record: HubEvent) -> None:
        try:
            if self._spool:
                self._spool.append(record)
        except OSError as error:
            self._abandon(error)

    def _abandon(self, error: OSError) -> None:
        self._warn(f"log.to: training goes on without its trackers: {error}; {LATER}")
        self._close()

    def _close(self) -> None:
        while self._feeders:
            self._feeders.pop().kill()
        if spool := self._spool:
            self._spool = None
            spool.close()


class _Feeder:
    """One feeder's process. It prints a line at each sign of progress: a warning as a JSON string, or null."""

    def __init__(self, name: str, spool: Spool, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._last_progress = time.monotonic()
        self._killed = False
        arguments = [name, str(spool.descriptor), str(os.getpid())]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "distrain.trackers.feeder", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[spool.descriptor],
            start_new_session=True,  # Ctrl-C is for the run, which then still has lines to hand over
        )
        self._listener = threading.Thread(target=self._listen, name=f"distrain-{name}", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._last_progress = time.monotonic()
                with contextlib.suppress(ValueError):
                    if message := json.loads(line):
                        self._warn(f"{self._name}: {message}")
        if (status := self._process.wait()) and not self._killed:
            self._warn(f"{self._name}: its client's process ended with status {status}; {LATER}")

    def wait(self, began: float) -> None:
        noticed = False
        while self._listener.is_alive():
            silence = time.monotonic() - max(self._last_progress, began)
            if silence > PATIENCE_SECONDS:
                self._warn(f"{self._name}: gave up after {PATIENCE_SECONDS:g} seconds with no answer; {LATER}")
                return
            if not noticed and time.monotonic() - began > NOTICE_SECONDS:
                noticed = True
                self._warn(f"{self._name}: waiting for it to take the rest of the history")
            self._listener.join(0.1)

    def kill(self) -> None:
        self._killed = True
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._listener.join(5)
