"""A history, sorted into one series of points for each metric of each group of lines."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from distrain.config.sections.run import ENGINE_METRICS
from distrain.metrics.totals import rate_of

TRAIN, EPOCH, TIME = "train", "epoch mean", "time"


class Series:
    """The steps and values of one metric. A value that was not finite is NaN."""

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")

    def append(self, step: int, value: float | None) -> None:
        self.steps.append(step)
        self.values.append(math.nan if value is None else value)


class History:
    """A run's series by group: train, epoch mean, time, and valid or `valid SET`. `watched` is the first valid one.

    `totals` has each sum's total since the first step.
    """

    def __init__(self, lines: Iterable[dict[str, Any]]) -> None:
        self.groups: dict[str, dict[str, Series]] = {}
        self.watched: str | None = None
        self.totals: dict[str, Series] = defaultdict(Series)
        for line in lines:
            if line["phase"] == "valid":
                group = f"valid {line['set']}" if "set" in line else "valid"
                self.watched = self.watched or group
            else:
                group = EPOCH if line.get("summary") else TRAIN
            self._add(group, line["step"], line["metrics"])
            if group == TRAIN:
                self._add(TIME, line["step"], line.get("time", {}))
                for name, total in line.get("totals", {}).items():
                    self.totals[name].append(line["step"], total)

    def _add(self, group: str, step: int, values: dict[str, float | None]) -> None:
        if group not in self.groups:
            self.groups[group] = defaultdict(Series)
        known = self.groups[group]
        for name, value in values.items():
            known[name].append(step, value)

    def get(self, group: str | None, name: str) -> Series | None:
        return self.groups.get(group or "", {}).get(name)

    def usual_rate(self, name: str) -> float | None:
        """The median over the windows of how much a sum grew in a second."""
        series = self.get(TIME, rate_of(name))
        rates = [rate for rate in series.values if not math.isnan(rate)] if series else []
        return float(np.median(rates)) if rates else None

    def of(self, name: str) -> dict[str, Series]:
        """A metric's series by group, training first."""
        groups = dict.fromkeys([TRAIN, EPOCH, *self.groups])
        return {group: series for group in groups if group != TIME and (series := self.get(group, name))}

    def metrics(self, first: str) -> list[str]:
        """Every metric's name: `first`, the losses, the task's others, and then those that distrain adds."""
        names = dict.fromkeys(name for group, known in self.groups.items() if group != TIME for name in known)
        return sorted(names, key=lambda name: (name != first, not is_loss(name), is_engine_metric(name)))


def is_loss(name: str) -> bool:
    return name.rpartition("/")[2] == "loss"


def is_engine_metric(name: str) -> bool:
    """Whether distrain logs it, and not the task."""
    return name.rpartition("/")[2] in ENGINE_METRICS


def needs_log_scale(values: np.ndarray) -> bool:
    """Whether a few large values would press the rest flat, unless drawn on a log scale. All must be finite."""
    return bool(values.size and values.min() > 0 and values.max() / 20 > np.median(values))
