"""A run's curves, one line of text each."""

import math
from collections.abc import Sequence

import numpy as np

from distrain.console.formatting import number
from distrain.results.series import EPOCH, TRAIN, History, Series, is_engine_metric, needs_log_scale

BLOCKS, PLAIN, GAP = "▁▂▃▄▅▆▇█", "_.-=*#", "?"
WIDTH = 40
MAX_CURVES = 12
MAX_LABEL = 32


def curves(history: History, metric: str, encoding: str) -> list[str]:
    """A line for each series. `encoding` is that of the output, which may lack the block characters."""
    levels = BLOCKS if BLOCKS.encode(encoding, "replace").decode(encoding) == BLOCKS else PLAIN
    rows = [
        (_label(group, name), series)
        for name in history.metrics(metric)
        for group, series in history.of(name).items()
        if name != "batch_rows" and name not in history.totals and (group != EPOCH or not history.get(TRAIN, name))
    ]
    shown = rows[:MAX_CURVES]
    width = max((len(label) for label, _ in shown), default=0)
    lines = [f"  {label:<{width}}  {_sparkline(series, levels)}" for label, series in shown]
    if len(rows) > MAX_CURVES:
        lines.append(f"  and {len(rows) - MAX_CURVES} more, which `distrain report` draws")
    return lines


def _label(group: str, name: str) -> str:
    label = " ".join((name if is_engine_metric(name) else f"{group} {name}").split())
    return label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL - 3]}..."


def _ends(series: Series) -> str:
    first, last = number(series.values[0]), number(series.values[-1])
    return f"{first} -> {last}" if len(series.values) > 1 else last


def _sparkline(series: Series, levels: str) -> str:
    cells = [_mean(values) for values in _buckets(series)]
    if needs_log_scale(np.array([cell for cell in cells if not math.isnan(cell)])):
        return f"{_blocks([math.log(cell) for cell in cells], levels)}  {_ends(series)} (log)"
    return f"{_blocks(cells, levels)}  {_ends(series)}"


def _blocks(cells: list[float], levels: str) -> str:
    finite = [cell for cell in cells if not math.isnan(cell)]
    low, high = min(finite, default=0), max(finite, default=0)
    span = high / 2 - low / 2  # halved, as the difference of two large values may overflow
    if span <= 1e-9 * abs(high):
        return "".join(GAP if math.isnan(cell) else levels[0] for cell in cells)
    top = len(levels) - 1
    return "".join(GAP if math.isnan(cell) else levels[round((cell / 2 - low / 2) / span * top)] for cell in cells)


def _buckets(series: Series) -> list[list[float]]:
    """The values that each character stands for."""
    if len(series.steps) <= WIDTH:
        return [[series.values[index * len(series.steps) // WIDTH]] for index in range(WIDTH)]
    first, length = series.steps[0], series.steps[-1] - series.steps[0] + 1
    buckets: list[list[float]] = [[] for _ in range(WIDTH)]
    for step, value in zip(series.steps, series.values, strict=True):
        buckets[(step - first) * WIDTH // length].append(value)
    for index in range(1, WIDTH):
        buckets[index] = buckets[index] or buckets[index - 1][-1:]
    return buckets


def _mean(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(value / len(finite) for value in finite) if finite else math.nan
