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

from distrain.outputs import words
from distrain.redaction import redact
from distrain.runs import events
from distrain.runs.attempt import Attempt


class Console:
    def __init__(self, signals: object = None, quiet: bool = False) -> None:
        """`signals` becomes true when the user asks the run to end. If `quiet`, only warnings get out, on stderr."""
        self._quiet = quiet
        self.screen = rich.console.Console(highlight=False, soft_wrap=True, force_jupyter=False, stderr=quiet)
        self._lock = threading.RLock()
        self._bar: Progress | None = None
        self._steps = 0
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=100)
        self._signals = signals

    def say(self, message: str, style: str = "") -> None:
        if not self._quiet:
            self._write(message, style)

    def _write(self, message: str, style: str) -> None:
        with self._lock, contextlib.suppress(OSError):  # a closed pipe or terminal must not end the run
            if self.screen.is_terminal:
                self.screen.print(Text(words.printable(message), style))
            else:
                print(words.printable(message), file=self.screen.file, flush=True)

    def warn(self, message: str) -> None:
        self._write(message, "yellow")

    @contextlib.contextmanager
    def showing(self, attempt: Attempt, device: str) -> Iterator[None]:
        plan, start = attempt.plan, attempt.checkpoint.step if attempt.checkpoint else 0
        what = f"{attempt.config.task.name} on {words.counted(attempt.workers, 'worker')} ({device})"
        size = f"{words.counted(plan.length, 'step')} over {words.counted(plan.rows, 'row')}"
        doing = f"Resuming at step {start:,}:" if start else "Training"
        self.say(f"{doing} {what}, {size}, in {words.short_path(str(attempt.folder))}", "bold")
        self._steps = plan.length
        self._recent.clear()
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

    def tell(self, news: dict[str, Any]) -> None:
        """Takes the hub's news."""
        match news["kind"]:
            case "progress":
                self._advance(news)
            case "line" if not self._bar or news["line"]["phase"] == "valid" or news["line"].get("summary"):
                line = words.history_line(news["line"], self._steps)
                self.say(f"{line}  (best)" if news["best"] else line, "green" if news["best"] else "")
            case "event":
                self.warn(events.describe(news["event"]))
            case "warning":
                self.warn(news["message"])
            case "output":
                with self._lock, contextlib.suppress(OSError):
                    print(
                        redact(news["text"]),
                        file=sys.stderr if self._quiet or news["stream"] == "stderr" else sys.stdout,
                        flush=True,
                    )

    def _advance(self, news: dict[str, Any]) -> None:
        if self._signals:
            self._signals = None
            self.warn("finishing this step and saving; Ctrl-C now quits without that")
        if not (bar := self._bar):
            return
        if not self._recent or news["step"] > self._recent[-1][1]:
            self._recent.append((news["seconds"], news["step"], news["rows_seen"]))
        figures = [] if news["loss"] is None else [f"loss {words.number(news['loss'])}"]
        seconds, steps, rows = (now - then for then, now in zip(self._recent[0], self._recent[-1], strict=True))
        if seconds > 0 and steps:
            left = (self._steps - news["step"]) * seconds / steps
            figures += [f"{rows / seconds:,.0f} rows/s", f"{words.duration(left)} left"]
        label = "validating" if news["doing"] == "validating" else f"epoch {news['epoch']}"
        bar.update(bar.task_ids[0], description=label, completed=news["step"], figures="  ".join(figures))
