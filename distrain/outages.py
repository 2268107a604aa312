"""Waits for an object store that is busy or out of reach. Its own client gives up within seconds."""

import contextlib
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from distrain.redaction import redact

T = TypeVar("T")

PATIENCE_SECONDS = 300.0
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 10.0

# pyarrow 27 raises a bare OSError for all of these: only the words of S3, Google and Azure differ.
_BUSY = re.compile(
    r"SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|REQUEST_TIMEOUT|HTTP status (408|429|50[0234])"
    r"|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|Azure Error: \[\w*\] (408|429|50[0234])"
)
_CUT_OFF = re.compile(r"NETWORK_CONNECTION|curlCode|Fail to get a new connection|Error while (sending|polling|reading)")

_has_answered: set[str] = set()
_given_up: set[str] = set()  # until they answer again
_may_wait = ContextVar("may_wait", default=True)
_jitter = random.SystemRandom()  # the global generator is the task's


class Outage(OSError):
    """The store did not serve a request, and may well do so later."""


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """For a caller that will come back by itself: in this block, `patiently` raises `Outage` at the first failure."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def patiently(store: str, action: Callable[[], T], on_wait: Callable[[], None] = lambda: None) -> T:
    """Repeats `action` until the store at this URL serves it, for minutes.

    A store that cannot be reached is waited for only if it has answered before, so a wrong address fails at once.
    One that has used up the time is not waited for again until it has answered, or a failing run would never end.
    """
    waits = _may_wait.get() and store not in _given_up
    deadline = time.monotonic() + (PATIENCE_SECONDS if waits else 0)
    pause, has_warned = FIRST_PAUSE, False
    while True:
        try:
            with without_waiting():
                result = action()
        except OSError as error:
            is_cut_off = store in _has_answered and _CUT_OFF.search(str(error))
            if not (is_cut_off or _BUSY.search(str(error))):
                raise
            if time.monotonic() >= deadline:
                if waits:
                    _given_up.add(store)
                raise Outage(str(error)) from None
            if not has_warned:
                warning = f"{store} is not serving; trying again for up to {PATIENCE_SECONDS:.0f}s ({error})"
                logging.getLogger("distrain").warning("%s", redact(warning))
                has_warned = True
        else:
            _has_answered.add(store)
            _given_up.discard(store)
            return result
        on_wait()
        time.sleep(pause * _jitter.uniform(0.5, 1))  # or all workers would come back at once
        pause = min(2 * pause, LONGEST_PAUSE)
