"""A sweep's trials as a table."""

from collections.abc import Sequence
from typing import Any

from distrain.console import formatting
from distrain.results.sweep import Sweep, named

MAX_SHOWN = 40


def param(value: Any) -> str:
    text = formatting.short_path(formatting.setting(value))
    return text if len(text) <= 32 else f"...{text[-29:]}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows)]


def score(value: float | None) -> str:
    return "-" if value is None else formatting.number(value)


def outcome(sweep: Sweep) -> list[str]:
    trials = sweep.ranking()
    rows = [
        [
            trial.name,
            formatting.status(trial.status),
            score(trial.value),
            str(trial.best_step or "-"),
            f"{trial.run.step}/{trial.run.steps}" if trial.run and trial.run.steps else "-",
            *(param(trial.params.get(key)) for key in sweep.keys),
        ]
        for trial in trials[:MAX_SHOWN]
    ]
    lines = ["", *table(["trial", "status", f"best {sweep.metric}", "at step", "steps", *sweep.keys], rows)]
    if len(trials) > MAX_SHOWN:
        lines.append(f"... and {len(trials) - MAX_SHOWN} more; `distrain show --json` has all")
    status = f"{sweep.status} ({sweep.reason})" if sweep.reason else sweep.status
    count = formatting.counted(len(trials), "trial")
    lines += ["", f"{formatting.short_path(sweep.dir)}: {status}, {count} in {formatting.duration(sweep.seconds)}"]
    for change in sweep.changes[-10:]:
        lines.append(f"  changed {formatting.sweep_change(change)}, after {named(change['trials'])} began")
    lines += [f"  failed  trial {trial.name}: {trial.reason}" for trial in trials if trial.status == "failed"][:10]
    if sweep.best and sweep.best.run and (best := sweep.best.run.best):
        lines.append(f"  best    {formatting.short_path(best.path)}  ({sweep.metric} {score(best.value)})")
    return lines
