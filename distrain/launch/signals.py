"""SIGTERM and Ctrl-C: finish the step and save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from distrain.errors import Interrupted


class Signals:
    """The handler of SIGTERM and SIGINT.

    `received` is the first signal. While not `patient`, or at a second Ctrl-C, it is raised at once.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.patient = False
        self._pid = os.getpid()

    def __bool__(self) -> bool:
        return self.received is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child inherits the handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        again, self.received = self.received is not None, self.received or number
        if not self.patient or (again and number == signal.SIGINT):
            raise Interrupted(number)

    @contextlib.contextmanager
    def caught(self, patient: bool = False) -> Iterator["Signals"]:
        """Only the main thread may set handlers; elsewhere this does nothing."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before, self.patient = self.patient, patient
        handlers = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            self.patient = before
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
