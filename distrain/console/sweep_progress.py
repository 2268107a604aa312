"""A sweep as it goes."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.live import Live
from rich.text import Text

from distrain.config.sections.run import Validate
from distrain.console import formatting
from distrain.console.progress import Console
from distrain.console.trial_table import param, score, table
from distrain.metrics.ranking import badness, ranked
from distrain.runs import events
from distrain.runs.attempt import Attempt
from distrain.runs.metadata import TrialRecord
from distrain.runs.outcome import Outcome


@dataclass
class _Row:
    """One trial's row in the table, which is its watcher."""

    sweep: "SweepProgress"
    trial: TrialRecord
    status: str = "starting"
    step: int = 0
    steps: int = 0
    best: float | None = None

    @contextlib.contextmanager
    def showing(self, attempt: Attempt, device: str) -> Iterator[None]:
        self.step, self.steps = attempt.checkpoint.step if attempt.checkpoint else 0, attempt.plan.length
        if attempt.checkpoint:
            self._keep_if_best(attempt.checkpoint.manifest.hub.standing.value)
        yield

    def _keep_if_best(self, value: float | None) -> None:
        if badness(value, self.sweep.rule.mode) < badness(self.best, self.sweep.rule.mode):
            self.best = value

    def emit(self, event: dict[str, Any]) -> None:
        if event["kind"] == "progress":
            self.status, self.step = "running", event["step"]
        elif event["kind"] == "line":
            self.step = event["line"]["step"]
            if event["best"]:
                self._keep_if_best(event["line"]["metrics"].get(self.sweep.rule.metric))
        elif event["kind"] == "output":
            self.sweep.console.emit(event | {"text": f"[trial {self.trial.name}] {event['text']}"})
        elif event["kind"] == "warning":
            self.warn(event["message"])
        elif event["kind"] == "event" and event["event"]["kind"] != "alarm":
            self.warn(events.describe(event["event"]))

    def warn(self, message: str) -> None:
        self.sweep.console.warn(f"trial {self.trial.name}: {message}")


class SweepProgress:
    """A sweep's progress: on a terminal a table that redraws itself, and elsewhere a line as each trial ends."""

    def __init__(self, console: Console, rule: Validate) -> None:
        self.console, self.rule = console, rule
        self._rows: dict[str, _Row] = {}
        self._errors: set[str] = set()
        self._lock = threading.Lock()

    def log(self, message: str) -> None:
        self.console.log(message)

    def watcher(self, trial: TrialRecord) -> _Row:
        with self._lock:
            row = self._rows.setdefault(trial.name, _Row(self, trial))
        row.status = "starting"
        return row

    def ended(self, trial: TrialRecord, outcome: Outcome) -> None:
        row = self.watcher(trial)
        row.status = "paused" if outcome.status == "interrupted" else formatting.status(outcome.status)
        params = ", ".join(f"{key}={param(value)}" for key, value in trial.params.items())
        if outcome.status == "failed":
            error = outcome.reason if outcome.reason in self._errors else outcome.message.rstrip()  # in full only once
            self._errors.add(outcome.reason)
            self.console.warn(f"trial {trial.name} failed ({params}): {error}")
        elif outcome.status != "interrupted" and not self.console.screen.is_interactive:
            best = f"best {self.rule.metric} {score(row.best)}"
            self.log(f"trial {trial.name} {row.status} at step {row.step}/{row.steps}, {best} ({params})")

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        if not self.console.screen.is_interactive:
            yield
            return
        with Live(console=self.console.screen, get_renderable=self._draw, transient=True):
            yield

    def _draw(self) -> Any:
        with self._lock:
            rows = ranked(self._rows.values(), lambda row: row.best, self.rule.mode)
        rows.sort(key=lambda row: row.status not in ("starting", "running"))
        keys = list(dict.fromkeys(key for row in rows for key in row.trial.params))
        cells = [
            [row.trial.name, row.status, score(row.best), f"{row.step}/{row.steps}"]
            + [param(row.trial.params.get(key)) for key in keys]
            for row in rows[: max(self.console.screen.height - 4, 1)]
        ]
        lines = table(["trial", "status", f"best {self.rule.metric}", "steps", *keys], cells)
        return Text(formatting.printable("\n".join(lines)), no_wrap=True)
