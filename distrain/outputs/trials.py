"""A sweep's trials as a table: live while it runs, and afterwards."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distrain.config.settings import Validate
from distrain.metrics.ranking import badness, ranked
from distrain.outputs import words
from distrain.runs import events
from distrain.runs.attempt import Attempt, Ending
from distrain.runs.sweep import Sweep

if TYPE_CHECKING:
    from distrain.outputs.console import Console
    from distrain.sweeps.ledger import Entry

MOST_SHOWN = 40


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = words.short_path(value) if isinstance(value, str) else json.dumps(value).replace('"', "")
    return text if len(text) <= 32 else f"...{text[-29:]}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows)]


def _score(value: float | None) -> str:
    return "-" if value is None else words.number(value)


def outcome(sweep: Sweep) -> list[str]:
    trials = sweep.ranking()
    rows = [
        [
            trial.name,
            trial.status.replace("_", " "),
            _score(trial.value),
            str(trial.step or "-"),
            f"{trial.run.step}/{trial.run.steps}" if trial.run and trial.run.steps else "-",
            *(_value(trial.params.get(key)) for key in sweep.keys),
        ]
        for trial in trials[:MOST_SHOWN]
    ]
    lines = ["", *_table(["trial", "status", f"best {sweep.metric}", "at step", "steps", *sweep.keys], rows)]
    lines += [f"... and {len(trials) - MOST_SHOWN} more; `distrain show --json` has all"] * (len(trials) > MOST_SHOWN)
    status = sweep.status + (f" ({sweep.reason})" if sweep.reason else "")
    count = words.counted(len(trials), "trial")
    lines += ["", f"{words.short_path(sweep.dir)}: {status}, {count} in {words.duration(sweep.seconds)}"]
    lines += [f"  failed  trial {trial.name}: {trial.reason}" for trial in trials if trial.status == "failed"][:10]
    if sweep.best and sweep.best.run and (best := sweep.best.run.best):
        lines.append(f"  best    {words.short_path(best.path)}  ({sweep.metric} {_score(best.value)})")
    return lines


@dataclass
class _Row:
    """One trial's watcher."""

    board: "Board"
    entry: "Entry"
    status: str = "starting"
    step: int = 0
    steps: int = 0
    best: float | None = None

    @contextlib.contextmanager
    def showing(self, attempt: Attempt, device: str) -> Iterator[None]:
        self.step, self.steps = attempt.checkpoint.step if attempt.checkpoint else 0, attempt.plan.length
        yield

    def tell(self, news: dict[str, Any]) -> None:
        rule = self.board.rule
        if news["kind"] == "progress":
            self.status, self.step = "running", news["step"]
        elif news["kind"] == "line":
            self.step, value = news["line"]["step"], news["line"]["metrics"].get(rule.metric)
            if news["best"] and badness(value, rule.mode) < badness(self.best, rule.mode):
                self.best = value
        elif news["kind"] == "output":
            self.board.console.tell(news | {"text": f"[trial {self.entry.name}] {news['text']}"})
        elif news["kind"] == "warning":
            self.warn(news["message"])
        elif news["kind"] == "event" and news["event"]["kind"] != "alarm":
            self.warn(events.describe(news["event"]))

    def warn(self, message: str) -> None:
        self.board.console.warn(f"trial {self.entry.name}: {message}")


class Board:
    """On a terminal, a table that redraws itself. Elsewhere, a line as each trial ends."""

    def __init__(self, console: "Console", rule: Validate) -> None:
        self.console, self.rule = console, rule
        self._rows: dict[str, _Row] = {}
        self._errors: set[str] = set()
        self._lock = threading.Lock()

    def say(self, message: str) -> None:
        self.console.say(message)

    def watcher(self, entry: "Entry") -> _Row:
        with self._lock:
            row = self._rows.setdefault(entry.name, _Row(self, entry))
        row.status = "starting"
        return row

    def ended(self, entry: "Entry", ending: Ending) -> None:
        row = self.watcher(entry)
        row.status = "paused" if ending.status == "interrupted" else ending.status.replace("_", " ")
        params = ", ".join(f"{key}={_value(value)}" for key, value in entry.params.items())
        if ending.status == "failed":
            known, self._errors = ending.reason in self._errors, self._errors | {ending.reason}
            self.console.warn(
                f"trial {entry.name} failed ({params}): {ending.reason if known else ending.message.rstrip()}"
            )
        elif ending.status != "interrupted" and not self.console.screen.is_interactive:
            best = f"best {self.rule.metric} {_score(row.best)}"
            self.say(f"trial {entry.name} {row.status} at step {row.step}/{row.steps}, {best} ({params})")

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        from rich.live import Live

        screen = self.console.screen
        with (
            Live(console=screen, get_renderable=self._draw, transient=True)
            if screen.is_interactive
            else contextlib.nullcontext()
        ):
            yield

    def _draw(self) -> Any:
        from rich.text import Text

        with self._lock:
            rows = ranked(self._rows.values(), lambda row: row.best, self.rule.mode)
        rows.sort(key=lambda row: row.status not in ("starting", "running"))
        keys = list(dict.fromkeys(key for row in rows for key in row.entry.params))
        cells = [
            [row.entry.name, row.status, _score(row.best), f"{row.step}/{row.steps}"]
            + [_value(row.entry.params.get(key)) for key in keys]
            for row in rows[: max(self.console.screen.height - 4, 1)]
        ]
        lines = _table(["trial", "status", f"best {self.rule.metric}", "steps", *keys], cells)
        return Text(words.printable("\n".join(lines)), no_wrap=True)
