"""Numbers, times and history lines in a few words."""

import json
import os
from collections.abc import Mapping
from typing import Any

from distrain.config.changes import Change
from distrain.config.sections.run import ENGINE_METRICS
from distrain.metrics.totals import rate_of
from distrain.redaction import MASK, redact


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    if value == 0 or (value % 1 == 0 and abs(value) < 1e7):
        return f"{value:.0f}"
    return f"{value:#.4g}".rstrip(".") if 1e-3 <= abs(value) < 1e4 else f"{value:.3e}"


def amount(value: float | None) -> str:
    """A total or a rate, with all its digits if it is large."""
    return f"{value:,.0f}" if value and abs(value) >= 1000 else number(value)


def setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}min {seconds:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}min"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def clock(stamp: str) -> str:
    return stamp.replace("T", " ").replace("+00:00", " UTC")


def status(name: str) -> str:
    return name.replace("_", " ")


def short_path(path: str) -> str:
    """The path relative to the current folder, if it lies below that."""
    return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def printable(text: str) -> str:
    """The text with its secrets masked, and its control characters escaped, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in redact(text))


def metrics(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def totals(line: Mapping[str, Any]) -> list[str]:
    """Each sum's total since the first step, and its rate over the line's steps."""
    found = []
    for name, total in line.get("totals", {}).items():
        rate = line["time"].get(rate_of(name))
        found.append(f"{amount(total)} {name}" if rate is None else f"{amount(total)} {name} at {amount(rate)}/s")
    return found


def run_change(record: Mapping[str, Any]) -> str:
    """One of a run's `changes`."""
    if record["key"] == "code":
        return f"{record['file']} is edited"
    if record["key"] == "curve_steps":
        return f"the curves span {record['new']:,} steps, not {record['old']:,}"
    if record["new"] is None:
        return f"{record['key']} is unset"
    return f"{record['key']} is {'another secret' if record['new'] == MASK else record['new']}"


def sweep_change(record: Mapping[str, Any]) -> str:
    """One of a sweep's `changes`."""
    if record["key"] == "code":
        return f"the code in {record['file']}"
    return str(Change(record["key"], record["old"], record["new"]))


def history_line(line: Mapping[str, Any], steps: int) -> str:
    label = "epoch mean" if line.get("summary") else f"{line['phase']} {line.get('set', '')}".strip()
    hidden = ENGINE_METRICS if line.get("summary") else ("batch_rows",)
    shown = {name: value for name, value in line["metrics"].items() if name.rpartition("/")[2] not in hidden}
    shown = {name: value for name, value in shown.items() if name not in line.get("totals", {})}
    speed = line.get("time", {}).get("rows_per_second")
    where = f"epoch {line['epoch']:<3} step {line['step']:>{len(str(steps))}}/{steps}"
    text = "  ".join([where, f"{label:<10}", metrics(shown), *totals(line)])
    return f"{text}  {speed:,.0f} rows/s" if speed else text
