"""The process that brings one tracker up to date with a run's history, and keeps it so during one attempt.

It always offers the whole history, and the client takes what its tracker lacks. So one path serves a new run, a
resumed one, a tracker that was added later, and one that has been out of reach.
"""

import contextlib
import importlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from distrain import layout
from distrain.redaction import redact
from distrain.runs import journal
from distrain.storage import Location
from distrain.trackers import spool
from distrain.trackers.client import Client, LoggedValues, TrackedRun

BATCH = 500
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 1.0, 300.0

Log = Callable[[str | None], None]  # takes a warning, or None as a sign of progress


def _earlier(folder: Location, kept: int) -> Iterator[list[LoggedValues]]:
    """The history up to the attempt's checkpoint. It has no clock times, so they are counted back from now."""

    def timed() -> Iterator[tuple[dict[str, Any], float]]:
        seconds = 0.0
        for line in itertools.islice(journal.read(folder, layout.METRICS), kept):
            seconds += 0 if line.get("summary") else line.get("time", {}).get("seconds") or 0
            yield line, seconds

    began = time.time() - max((seconds for _, seconds in timed()), default=0)
    lines = (LoggedValues(line, began + seconds) for line, seconds in timed())
    while batch := list(itertools.islice(lines, BATCH)):
        yield batch


def _feed(name: str, descriptor: int, log: Log) -> None:
    client_class: type[Client] = importlib.import_module(f"distrain.trackers.to_{name}").Client
    spooled = spool.follow(descriptor)
    start, *first = next(filter(None, spooled))
    folder, status = Location(start["dir"]), ""

    def live() -> Iterator[list[LoggedValues]]:
        nonlocal status
        for records in itertools.chain([first], spooled):
            yield [LoggedValues(record["line"], record["at"]) for record in records if "line" in record]
            if status := next((record["end"] for record in records if "end" in record), ""):
                return

    log(None)
    client: Client | None = None
    try:
        for batch in itertools.chain(_earlier(folder, start["kept"]), live()):
            if batch and not client:
                tracked = TrackedRun(name, folder, start["config"], batch[0].line, resumed=start["kept"] > 0)
                client = client_class(tracked)
            if client:
                client.send(batch)
            if batch:
                log(None)
    except Exception:
        if client:
            with contextlib.suppress(Exception):
                client.close("interrupted")
        raise
    if client:
        client.close(status)


def describe(error: Exception) -> str:
    """The error on one line, masked: MLflow quotes its URI, password and all, and a log has many readers."""
    return " ".join(redact(f"{type(error).__name__}: {error}").split())[:600]


def _feed_with_retries(name: str, descriptor: int, log: Log) -> None:
    pause, warned = FIRST_PAUSE_SECONDS, set[type]()
    while True:
        last_try = spool.is_complete(descriptor)
        try:
            _feed(name, descriptor, log)
        except Exception as error:
            problem = describe(error)
            if last_try:
                log(f"it lacks some of the history, which is complete in {layout.METRICS}. {problem}")
                return
            if type(error) not in warned and not spool.is_complete(descriptor):
                warned.add(type(error))
                log(f"training goes on, and the tracker catches up when it works again. {problem}")
        else:
            return
        until = time.monotonic() + pause
        while time.monotonic() < until and not spool.is_complete(descriptor):
            time.sleep(spool.POLL_SECONDS)
        pause = min(2 * pause, MAX_PAUSE_SECONDS)


def _die_with(parent: int) -> None:
    """End with the run, and end the client's processes too: the next attempt's feeder must be the only writer."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    name, descriptor, parent = sys.argv[1:]
    threading.Thread(target=_die_with, args=[int(parent)], daemon=True).start()
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a client prints is not a message
    _feed_with_retries(name, int(descriptor), lambda message: print(json.dumps(message), file=channel, flush=True))
    os._exit(0)  # the run is waiting, and a client's exit handlers may take seconds


if __name__ == "__main__":
    main()
