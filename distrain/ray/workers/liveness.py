"""Tells a frozen worker from a busy one: a state machine on plain values, with no Ray and no clock.

A worker that does not answer may be stopped, cut off, or in a long C call that holds the GIL. So its host is asked.
"""

from dataclasses import dataclass
from enum import Enum, auto

SILENT_SECONDS = 14.0
ASK_HOST_EVERY = 4.0  # seconds of silence


class Finding(Enum):
    NOTHING = auto()
    ASK_HOST = auto()
    FROZEN = auto()
    HOST_IS_SILENT = auto()


@dataclass
class Silence:
    """One that has lasted `since` a call to the worker."""

    since: float
    _asked_at: float | None = None  # while the host has not answered
    _answered_at: float | None = None
    _is_running = True

    def on_answer(self, is_running: bool, now: float) -> None:
        self._asked_at, self._answered_at, self._is_running = None, now, is_running

    def judge(self, now: float) -> Finding:
        is_long = now - self.since >= SILENT_SECONDS
        if is_long and not self._is_running:
            return Finding.FROZEN
        if self._asked_at is not None:
            has_had_time = now - self._asked_at >= SILENT_SECONDS - ASK_HOST_EVERY
            return Finding.HOST_IS_SILENT if is_long and has_had_time else Finding.NOTHING
        if now - (self._answered_at or self.since) >= ASK_HOST_EVERY:
            self._asked_at = now
            return Finding.ASK_HOST
        return Finding.NOTHING
