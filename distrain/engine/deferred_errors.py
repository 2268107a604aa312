"""Holds back an exception from validation or a callback until all workers know of it, and training is saved."""

import contextlib
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from distrain.engine.team import Team, is_lost_peer
from distrain.runs.ending import Ending

SILENT_SECONDS = 60.0


class WorkerFailed(Exception):
    """Raised on every worker at the same point, once one of them holds an error."""


class DeferredErrors:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._error: BaseException | None = None
        self._reminder: threading.Timer | None = None

    @property
    def holds_one(self) -> bool:
        return self._error is not None

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if is_lost_peer(error) or isinstance(error, torch.AcceleratorError):
                raise  # nothing can be saved now
            if self._error is None:
                self._error = error
                self._remind_later(type(error).__name__)

    def _remind_later(self, kind: str) -> None:
        """The others may be validating for a long time yet, or be stuck in a collective of the user's own."""
        text = f"worker {self._team.rank} raised {kind}, and is waiting for the others so that training can be saved"
        self._reminder = threading.Timer(SILENT_SECONDS, print, [text], {"file": sys.stderr, "flush": True})
        self._reminder.daemon = True
        self._reminder.start()

    def stop_if_any(self) -> None:
        """A collective."""
        if self._team.any(self.holds_one):
            raise WorkerFailed

    def ending(self) -> Ending:
        """A collective: the error of the lowest worker that has one."""
        if self._reminder:
            self._reminder.cancel()
        where = f"worker {self._team.rank} on {socket.gethostname()}"
        endings: list[Any] = [self._error and Ending.crash(self._error, where)] * self._team.size
        if self._team.size > 1:
            dist.all_gather_object(endings, endings[0])
        first: Ending = next(filter(None, endings))
        return first

    def raise_if_alone(self) -> None:
        """The user's program, or a debugger, gets the exception as it was."""
        if self._error and self._team.size == 1:
            raise self._error
