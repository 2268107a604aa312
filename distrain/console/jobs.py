"""An evaluation or a prediction as it goes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from distrain.console.progress import Console
from distrain.data.stages.progress import progress
from distrain.runs.attempt import Attempt


class JobConsole(Console):
    """Shows warnings and the rows that a prediction has done, on stderr."""

    def __init__(self, signals: object = None) -> None:
        super().__init__(signals, quiet=True)
        self._rows = self._shown = 0

    @contextlib.contextmanager
    def showing(self, attempt: Attempt, device: str) -> Iterator[None]:
        if not (attempt.evaluating and attempt.evaluating.predicting):
            yield
            return
        self._rows, self._shown = attempt.evaluating.predicting.rows, 0
        with progress("Predicting", self._rows) as self._add_rows:
            yield

    def emit(self, event: dict[str, Any]) -> None:
        if event["kind"] == "predicted":
            self._show(min(event["rows"], self._rows - 1))  # worker 0 may be through before the others
        elif event["kind"] == "ended" and event["status"] == "finished":
            self._show(self._rows)
        else:
            super().emit(event)

    def _show(self, rows: int) -> None:
        if rows > self._shown:
            with contextlib.suppress(OSError):  # a closed pipe or terminal must not end the prediction
                self._add_rows(rows - self._shown)
            self._shown = rows
