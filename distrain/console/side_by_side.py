"""A comparison as a table with a column for each run: its cells, which the report shows too, and its lines of text."""

import json
from collections.abc import Sequence
from typing import Any

from distrain.console import formatting
from distrain.results.comparison import ComparedRun, Comparison

Row = tuple[str, list[str]]  # a label, and a cell for each run

MAX_CELL = 44
ABSENT = "-"


def result_rows(comparison: Comparison) -> list[Row]:
    """How far each run has come, and how well it has done."""
    runs = [each.run for each in comparison.runs]
    rows = [
        ("steps", [f"{run.step:,} of {run.steps:,}" if run.steps else f"{run.step:,}" for run in runs]),
        ("time", [formatting.duration(run.seconds) for run in runs]),
    ]
    for label, counts in (("skipped", [run.skipped for run in runs]), ("rollbacks", [run.rollbacks for run in runs])):
        if any(counts):
            rows.append((label, [f"{count:,}" for count in counts]))
    rows += _metric_rows("last train", [each.train for each in comparison.runs])
    if any(run.best for run in runs):
        rows.append(("best", [_best(each) for each in comparison.runs]))
    return rows + _metric_rows("valid", [each.valid for each in comparison.runs], " at best")


def _best(compared: ComparedRun) -> str:
    best = compared.run.best
    return f"{compared.run.metric} {formatting.number(best.value)} at step {best.step:,}" if best else ABSENT


def _metric_rows(before: str, metrics: Sequence[dict[str, float | None]], after: str = "") -> list[Row]:
    names = dict.fromkeys(name for each in metrics for name in each)
    return [
        (f"{before} {name}{after}", [formatting.number(each[name]) if name in each else ABSENT for each in metrics])
        for name in names
    ]


def setting_rows(comparison: Comparison) -> list[Row]:
    rows = [(key, [_value(each) for each in values]) for key, values in comparison.settings.items()]
    for file, digests in comparison.code.items():
        versions = list(dict.fromkeys(filter(None, digests)))
        rows.append(
            (f"code in {file}", [f"version {versions.index(each) + 1}" if each else ABSENT for each in digests])
        )
    return rows


def _value(value: Any) -> str:
    """In full, since rounding could make two that differ look alike."""
    if value is None:
        return "unset"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return formatting.short_path(value) if isinstance(value, str) and value else json.dumps(value)


def lines(comparison: Comparison, width: int) -> list[str]:
    """Runs that do not fit into `width` characters go into a further table below."""
    rows: list[Row] = [
        ("", [each.name for each in comparison.runs]),
        ("status", [formatting.status(each.run.status) for each in comparison.runs]),
        *result_rows(comparison),
    ]
    results, settings = len(rows), setting_rows(comparison)
    labels = [_on_one_line(label) for label, _ in (*rows, *settings)]
    cells = [_shortened([_on_one_line(cell) for cell in row]) for _, row in (*rows, *settings)]
    heading = "Settings that differ:" if settings else "The settings are the same."
    found: list[str] = []
    for columns in _fitting(_padded(labels), [_padded(column) for column in zip(*cells, strict=True)], width):
        table = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        found += ["", *table[:results], "", heading, *table[results:]]
    return found[1:]


def _on_one_line(text: str) -> str:
    return formatting.printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _shortened(cells: list[str]) -> list[str]:
    """Of long cells, what is kept begins a little before the place where they part."""
    long = [cell for cell in cells if len(cell) > MAX_CELL]
    differing = (place for place, letters in enumerate(zip(*long, strict=False)) if len(set(letters)) > 1)
    parting = next(differing, min(map(len, long), default=0))

    def cut(cell: str) -> str:
        start = min(parting - MAX_CELL // 4, len(cell) - MAX_CELL + 3)
        cell = f"...{cell[start:]}" if start > 3 else cell
        return cell if len(cell) <= MAX_CELL else f"{cell[: MAX_CELL - 3]}..."

    return [cut(cell) if cell in long else cell for cell in cells]


def _padded(column: Sequence[str]) -> list[str]:
    return [cell.ljust(max(map(len, column))) for cell in column]


def _fitting(labels: list[str], columns: list[list[str]], width: int) -> list[list[list[str]]]:
    """Tables, each of the labels and at least one column."""
    tables: list[list[list[str]]] = []
    for column in columns:
        if not tables or sum(len(each[0]) + 2 for each in tables[-1]) + len(column[0]) > width:
            tables.append([labels])
        tables[-1].append(column)
    return tables
