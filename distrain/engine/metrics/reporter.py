"""Gathers what a worker has to tell the hub, between one report and the next."""

import math
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from distrain.config.sections.run import ENGINE_METRICS, Config
from distrain.engine.metrics.loss_outputs import LossOutputs
from distrain.engine.metrics.pace import Pace
from distrain.engine.parallel.world import World
from distrain.hub.messages import Mark, Report
from distrain.metrics.totals import Totals


class Reporter:
    """The metrics, events and timings that a worker has gathered since its last report."""

    def __init__(self, config: Config, world: World) -> None:
        self._world = world
        self.outputs = LossOutputs(config.task.name, frozenset([*ENGINE_METRICS, *config.params, *config.derived]))
        self.events: list[dict[str, Any]] = []
        self.skips: list[dict[str, Any]] = []
        self.index = 0
        self.data_seconds = 0.0
        self._seconds, self._steps = 0.0, 0
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._spent: dict[str, float] = {}
        self.pace = Pace(world.device)
        self.on_report: Callable[[Report], None] | None = None  # gets each, with only what every worker knows

    def log(self, name: str, value: float) -> None:
        """A value of the step as a whole. Every worker knows it, so worker 0 reports it."""
        if (self._world.is_rank_zero or self.on_report) and math.isfinite(value):
            self._values[name].append(value)

    def count_step(self, seconds: float) -> None:
        self._seconds += seconds
        self._steps += 1

    def spend(self, activity: str, began: float) -> None:
        """The time since `began` went on validating or on saving."""
        self._spent[activity] = self._spent.get(activity, 0.0) + perf_counter() - began

    def report(self, mark: Mark, valid: dict[str | None, Totals] | None = None) -> Report:
        world, train, common, time = self._world, self.outputs.drain(), Totals(), Totals()
        for name, values in self._values.items():
            common.add_plain(name, values)
        if world.is_rank_zero:
            train.merge(common)
        if self._steps:
            time.add("data_seconds", [self.data_seconds], [self._steps])
            time.add("compute_seconds", [self._seconds - self.data_seconds], [self._steps])
        memory = torch.cuda.max_memory_reserved(world.device) if world.device.type == "cuda" else 0
        mark.events, mark.skips, mark.spent = self.events, self.skips, self._spent
        own_mark = mark if world.is_rank_zero else None
        report = Report(self.index, world.rank, train, time, memory, valid, own_mark, self.pace.drain())
        if self.on_report:
            self.on_report(Report(self.index, 0, common, time, memory, None, mark))
        self.index += 1
        self.events, self.skips, self._values, self._spent = [], [], defaultdict(list), {}
        self.data_seconds, self._seconds, self._steps = 0.0, 0.0, 0
        return report
