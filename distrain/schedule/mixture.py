"""Which source of a mixture each place of an epoch draws from. Arithmetic only, with random access by step."""

import math
from collections import Counter
from fractions import Fraction
from functools import lru_cache

import numpy as np

from distrain.schedule.plan import Plan

MAX_CYCLE = 10_000  # steps; shares that would need a longer cycle are rounded to a row in this many


class Mixture:
    """A sampler that gives each source its due of every step's rows, rounded up or down, with no drift.

    A source's draws are numbered from the start of the run, so its passes are independent of the epochs.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._weights = plan, tuple(share.weight for share in plan.shares)
        earlier = {source.name: source.drawn for source in plan.start.sources}
        self._drawn_at_start = np.array([earlier.get(share.name, 0) for share in plan.shares], np.int64)

    def locate(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source of each place, and which of that source's draws it is."""
        size, earlier = self._step_rows(epoch), self._steps_before(epoch)
        steps, offsets = np.divmod(places % self._plan.epoch_rows, size)
        sources, draws = np.empty_like(places), np.empty_like(places)
        for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(steps)) + 1):
            start = int(steps[run[0]]) * size
            before, after = (self._drawn(earlier, size, place) for place in (start, start + size))
            step_sources, ranks = _interleaving(tuple((after - before).tolist()))
            sources[run] = step_sources[offsets[run]]
            draws[run] = before[sources[run]] + ranks[offsets[run]]
        return sources, draws

    def drawn(self, epoch: int, place: int) -> list[int]:
        """How many rows each source has given up to `place`, which is where a step begins or ends."""
        size = self._step_rows(epoch)
        return self._drawn(self._steps_before(epoch), size, place).tolist()

    def _step_rows(self, epoch: int) -> int:
        """The rows of a full step in that epoch."""
        return self._plan.batch_size * self._plan.factor(epoch)

    def _drawn(self, earlier: Counter[int], size: int, place: int) -> np.ndarray:
        """Steps of each size go through a cycle of their own, so an epoch's short last step is in proportion too."""
        whole, rest = divmod(min(place, self._plan.epoch_rows), size)
        drawn = self._drawn_at_start.copy()
        for rows, steps in (earlier + Counter({size: whole, rest: 1})).items():
            if rows:
                cycle = _cycle(self._weights, rows)
                rounds, within = divmod(steps, len(cycle) - 1)
                drawn += rounds * cycle[-1] + cycle[within]
        return drawn

    def _steps_before(self, epoch: int) -> Counter[int]:
        """How many steps of each size the earlier epochs had."""
        steps = Counter[int]()
        for first, end in self._plan.stretches_before(epoch):
            size = self._step_rows(first)
            whole, rest = divmod(self._plan.epoch_rows, size)
            steps.update({size: whole * (end - first), rest: end - first})
        return steps


@lru_cache(maxsize=64)
def _cycle(weights: tuple[float, ...], size: int) -> np.ndarray:
    """Each source's rows before each step of one cycle, and then in all of it.

    Every step gives a source the whole part of its due. The rows left over go to those whose next is due soonest.
    """
    fractions = [Fraction(str(weight)) for weight in weights]
    dues = [size * each / sum(fractions) for each in fractions]
    period = min(math.lcm(*(due.denominator for due in dues)), MAX_CYCLE)
    wholes = [math.floor(due) for due in dues]
    spare = size - sum(wholes)
    owed = apportion([due % 1 * period for due in dues], spare * period)
    given, rows = [0] * len(weights), np.tile(np.array(wholes), (period, 1))

    def urgency(source: int, step: int) -> tuple[bool, bool, float]:
        can_wait = owed[source] - given[source] < period - step
        is_ahead = given[source] * period >= owed[source] * (step + 1)
        return can_wait, is_ahead, (given[source] + 1) / owed[source]

    for step in range(period):
        waiting = [(urgency(source, step), source) for source, count in enumerate(owed) if given[source] < count]
        for _, source in sorted(waiting)[:spare]:
            given[source] += 1
            rows[step, source] += 1
    return np.concatenate([np.zeros_like(rows[:1]), rows.cumsum(axis=0)])


def apportion(dues: list[Fraction], total: int) -> list[int]:
    """Whole numbers that add up to `total`, as the dues do. Those with the largest remainders are rounded up."""
    counts = [math.floor(due) for due in dues]
    for index in sorted(range(len(dues)), key=lambda index: counts[index] - dues[index])[: total - sum(counts)]:
        counts[index] += 1
    return counts


@lru_cache(maxsize=256)
def _interleaving(counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The source of each of a step's places, and its rank among that source's. Micro-batches come out mixed too."""
    sources = np.repeat(np.arange(len(counts)), counts)
    ranks = np.concatenate([np.arange(count) for count in counts])
    order = np.argsort((ranks + 0.5) / np.repeat(counts, counts), kind="stable")
    return sources[order], ranks[order]
