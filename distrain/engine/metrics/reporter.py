"""Gathers what a worker has to tell the hub, between one report and the next."""

import math
from collections import defaultdict
from typing import Any

import torch

from distrain.config.sections.run import ENGINE_METRICS, Config
from distrain.engine.metrics.loss_outputs import LossOutputs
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

    def log(self, name: str, value: float) -> None:
        """A value of the step as a whole. Every worker knows it, so worker 0 reports it."""
        if self._world.is_rank_zero and math.isfinite(value):
            self._values[name].append(value)

    def count_step(self, seconds: float) -> None:
        self._seconds += seconds
        self._steps += 1

    def report(self, mark: Mark, valid: dict[str | None, Totals] | None = None) -> Report:
        train, time = self.outputs.drain(), Totals()
        for name, values in self._values.items():
            train.add_plain(name, values)
        if self._steps:
            time.add("data_seconds", [self.data_seconds], [self._steps])
            time.add("compute_seconds", [self._seconds - self.data_seconds], [self._steps])
        device = self._world.device
        memory = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
        mark.events, mark.skips = self.events, self.skips
        report = Report(
            self.index, self._world.rank, train, time, memory, valid, mark if self._world.is_rank_zero else None
        )
        self.index += 1
        self.events, self.skips, self._values = [], [], defaultdict(list)
        self.data_seconds, self._seconds, self._steps = 0.0, 0.0, 0
        return report
