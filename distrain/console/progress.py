"""A run as it goes: a progress bar on a terminal, plain lines elsewhere."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from distrain.console import formatting
from distrain.redaction import redact
from distrain.runs import events
from distrain.runs.attempt import Attempt


class Console:
    """The watcher that prints a run's progress.

    `signals` becomes true when the user asks the run to end. If `quiet`, only warnings get out, on stderr.
    """

    def __init__(self, signals: object = None, quiet: bool = False) -> None:
        self._quiet = quiet
        self.screen = rich.console.Console(highlight=False, soft_wrap=True, force_jupyter=False, stderr=quiet)
        self._lock = threading.RLock()
        self._bar: Progress | None = None
        self._steps = 0
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=100)
        self._totals: list[str] = []  # as of the last training window
        self._signals = signals

    def log(self, message: str, style: str = "") -> None:
        if not self._quiet:
            self._write(message, style)

    def _write(self, message: str, style: str) -> None:
        with self._lock, contextlib.suppress(OSError):  # a closed pipe or terminal must not end the run
            if self.screen.is_terminal:
                self.screen.print(Text(formatting.printable(message), style))
            else:
                print(formatting.printable(message), file=self.screen.file, flush=True)

    def warn(self, message: str) -> None:
        self._write(message, "yellow")

    @contextlib.contextmanager
    def showing(self, attempt: Attempt, device: str) -> Iterator[None]:
        plan, start = attempt.plan, attempt.checkpoint.step if attempt.checkpoint else 0
        what = f"{attempt.config.task.name} on {formatting.counted(attempt.workers, 'worker')} ({device})"
        size = f"{formatting.counted(plan.length, 'step')} over {formatting.counted(plan.rows, 'row')}"
        doing = f"Resuming at step {start:,}:" if start else "Training"
        self.log(f"{doing} {what}, {size}, in {formatting.short_path(str(attempt.folder))}", "bold")
        self._steps = plan.length
        self._recent.clear()
        self._totals = []
        if self._quiet or not self.screen.is_interactive:
            yield
            return
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
        figures = TextColumn("{task.fields[figures]}", markup=False)
        bar = Progress(*columns, figures, console=self.screen, transient=True, refresh_per_second=4)
        bar.add_task("starting", total=plan.length, completed=start, figures="")
        with bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def emit(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "progress":
                self._advance(event)
            case "line":
                self._log_line(event["line"], event["best"])
            case "event":
                self.warn(events.describe(event["event"]))
            case "warning":
                self.warn(event["message"])
            case "output":
                stream = sys.stderr if self._quiet or event["stream"] == "stderr" else sys.stdout
                with self._lock, contextlib.suppress(OSError):
                    print(redact(event["text"]), file=stream, flush=True)

    def _log_line(self, line: dict[str, Any], is_best: bool) -> None:
        is_window = line["phase"] != "valid" and not line.get("summary")
        if is_window and self._bar:  # the bar shows the loss
            self._totals = [formatting.printable(each) for each in formatting.totals(line)]
            return
        text = formatting.history_line(line, self._steps)
        if is_best:
            self.log(f"{text}  (best)", "green")
        else:
            self.log(text)

    def _advance(self, event: dict[str, Any]) -> None:
        if self._signals:
            self._signals = None
            self.warn("finishing this step and saving; Ctrl-C now quits without that")
        if not (bar := self._bar):
            return
        if not self._recent or event["step"] > self._recent[-1][1]:
            self._recent.append((event["seconds"], event["step"], event["rows_seen"]))
        figures = [] if event["loss"] is None else [f"loss {formatting.number(event['loss'])}"]
        figures += self._totals
        seconds, steps, rows = (now - then for then, now in zip(self._recent[0], self._recent[-1], strict=True))
        if seconds > 0 and steps:
            left = (self._steps - event["step"]) * seconds / steps
            figures += [f"{rows / seconds:,.0f} rows/s", f"{formatting.duration(left)} left"]
        label = "validating" if event["doing"] == "validating" else f"epoch {event['epoch']}"
        bar.update(bar.task_ids[0], description=label, completed=event["step"], figures="  ".join(figures))
