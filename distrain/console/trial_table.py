"""A sweep's trials as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from distrain.config.changes import Change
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


def change(record: Mapping[str, Any]) -> str:
    """One of a sweep's `changes`."""
    if record["key"] == "code":
        return f"the code in {record['file']}"
    return str(Change(record["key"], record["old"], record["new"]))


def outcome(sweep: Sweep) -> list[str]:
    trials = sweep.ranking()
    rows = [
        [
            trial.name,
            trial.status.replace("_", " "),
            score(trial.value),
            str(trial.best_step or "-"),
            f"{trial.run.step}/{trial.run.steps}" if trial.run and trial.run.steps else "-",
            *(param(trial.params.get(key)) for key in sweep.keys),
        ]
        for trial in trials[:MAX_SHOWN]
    ]
    lines = ["", *table(["trial", "status", f"best {sweep.metric}", "at step", "steps", *sweep.keys], rows)]
    lines += [f"... and {len(trials) - MAX_SHOWN} more; `distrain show --json` has all"] * (len(trials) > MAX_SHOWN)
    status = sweep.status + (f" ({sweep.reason})" if sweep.reason else "")
    count = formatting.counted(len(trials), "trial")
    lines += ["", f"{formatting.short_path(sweep.dir)}: {status}, {count} in {formatting.duration(sweep.seconds)}"]
    lines += [f"  changed {change(each)}, after {named(each['trials'])} began" for each in sweep.changes[-10:]]
    lines += [f"  failed  trial {trial.name}: {trial.reason}" for trial in trials if trial.status == "failed"][:10]
    if sweep.best and sweep.best.run and (best := sweep.best.run.best):
        lines.append(f"  best    {formatting.short_path(best.path)}  ({sweep.metric} {score(best.value)})")
    return lines
