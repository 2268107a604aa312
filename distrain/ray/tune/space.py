"""The search space as Tune's domains, and the default search."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.sample import Domain, Function

from distrain.config.sections.tune import LISTS, Axis, Tune
from distrain.redaction import secrets_in
from distrain.seeding import Purpose, derive

Point = dict[str, Any]
DEFAULT_TRIALS = 10


class Space:
    """The values that a sweep may try, and the way from a searcher's point to a trial's params.

    A point has a value for each key. Where a list holds more than numbers and text, it has the value's index instead.
    That goes for secrets too, since points are stored in sweep.json, and logged by Tune.
    """

    def __init__(self, axes: Mapping[str, Axis]) -> None:
        self.axes = axes
        self._indexed = {key for key, axis in axes.items() if axis.kind in LISTS and not _is_plain(key, axis.values)}
        self.domains = {key: self._domain(key) for key in axes}
        self.grid = {key: self.listed(key) for key, axis in axes.items() if axis.kind == "grid"}

    def listed(self, key: str) -> list[Any]:
        values = self.axes[key].values
        return list(range(len(values))) if key in self._indexed else values

    def _domain(self, key: str) -> Domain:
        kind, values = self.axes[key].kind, self.axes[key].values
        if kind in LISTS:
            return tune.choice(self.listed(key))
        if kind == "integers":
            return tune.randint(values[0], values[1] + 1)
        return values[0] if kind == "tune" else getattr(tune, kind)(*values)

    def params(self, point: Point) -> dict[str, Any]:
        indexes = {key: value for key, value in point.items() if key in self._indexed and not isinstance(value, str)}
        return point | {key: self.axes[key].values[index] for key, index in indexes.items()}

    def clamp(self, point: Point) -> Point:
        """The point within its ranges. PBT multiplies a value by 0.8 or 1.2, whatever its range."""
        ranges = {key: axis.values for key, axis in self.axes.items() if axis.kind not in (*LISTS, "tune")}
        return point | {key: min(max(point[key], low), high) for key, (low, high) in ranges.items()}

    def max_trials(self, options: Tune) -> float:
        cells = math.prod(map(len, self.grid.values()))
        is_all_grid = len(self.grid) == len(self.axes)
        tries_each_cell_once = is_all_grid and options.search == "random" and not options.is_pbt
        if tries_each_cell_once:
            return min(options.trials or cells, cells)
        if options.trials:
            return options.trials
        if is_all_grid and self.axes:
            return cells
        endless = options.budget and options.scheduler in ("auto", "asha", "median", "none")
        return math.inf if endless else max(cells, DEFAULT_TRIALS)


def _is_plain(key: str, values: list[Any]) -> bool:
    is_scalar = all(isinstance(value, int | float | str) for value in values)
    return is_scalar and not secrets_in({key: values}, arguments=True)


class SeededSearch(Searcher):
    """The default searcher. Trial n's point depends on the seed and n alone, so there is no state to save."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__()
        self._space, self._seed = space, seed

    def suggest(self, trial_id: str) -> Point:
        number, point = int(trial_id), {}
        generator = np.random.default_rng(derive(self._seed, Purpose.SEARCH, number))
        for key, values in reversed(self._space.grid.items()):
            number, index = divmod(number, len(values))
            point[key] = values[index]
        for key, domain in sorted(self._space.domains.items(), key=lambda item: isinstance(item[1], Function)):
            if key not in point:
                point[key] = domain.sample(dict(point), random_state=generator)
        return {key: point[key] for key in self._space.axes}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        pass
