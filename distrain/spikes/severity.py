"""How bad an alarm is, judged against the whole run.

The rule's limits follow the recent steps, so they tighten as the loss falls, until ordinary events cross them.
"""

import math
from collections import deque
from typing import Any, NamedTuple

from distrain.spikes.readings import Reading

FIRST_STEPS = 8
RATE_STEPS = 32
RATE_RISE = 2.0
LARGE_SHARE = 0.25
SEVERE_TIMES = 9.0
NORM_TIMES = 5.0
# A model that is sure and wrong, as of a class that it has never met, has a cross-entropy of up to about 30, however
# low fine-tuning began. A loss on a far smaller scale than that keeps a bound on its own scale.
WRONG_AND_SURE = 30.0
WRONG_AND_SURE_TIMES = 3000.0


class Levels(NamedTuple):
    """The losses at which an alarm becomes serious.

    A loss past `large` has lost much of what was learned, and one past `severe` is far worse than no training.

    A gradient norm past `norm` is out of all proportion to the run's.
    """

    large: float
    severe: float
    norm: float


class Baseline:
    """What is remembered beyond the rule's window: the run's first steps, and the recent learning rates."""

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._rates: deque[float] = deque(maxlen=RATE_STEPS)

    @property
    def has_start(self) -> bool:
        return len(self._losses) == FIRST_STEPS

    def observe(self, reading: Reading) -> None:
        """Take in a step whose update is applied."""
        self._rates.append(reading.rate)
        if not self.has_start:
            self._losses.append(reading.loss)
            self._norms.append(reading.norm)

    def start_over(self) -> None:
        """The objective has changed, so its first steps are still to come."""
        self._losses.clear()
        self._norms.clear()

    def rate_has_risen(self) -> bool:
        """As at a warm restart or in a warm-up, which are meant to shake the weights."""
        return bool(self._rates) and self._rates[-1] > RATE_RISE * min(self._rates)

    def levels(self, loss_limit: float, norm_limit: float) -> Levels:
        """From the rule's present limits, which are infinite while it has too little to go on."""
        start, limit = _scales(self._losses, loss_limit)
        size = max(abs(start), abs(limit))
        norm = NORM_TIMES * max(_scales(self._norms, norm_limit)) or math.inf
        if not 0 < size < math.inf:
            return Levels(math.inf, math.inf, norm)
        large = limit + LARGE_SHARE * max(start - limit, abs(limit))
        leeway = max(SEVERE_TIMES * size, min(WRONG_AND_SURE, WRONG_AND_SURE_TIMES * size))
        return Levels(large, max(start, limit) + leeway, norm)

    def state_dict(self) -> dict[str, Any]:
        return {"loss": list(self._losses), "norm": list(self._norms), "rate": list(self._rates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._norms = list(state["loss"]), list(state["norm"])
        self._rates = deque(state["rate"], RATE_STEPS)


def _scales(first: list[float], limit: float) -> tuple[float, float]:
    """A signal's start and its limit. Either stands in for the other while that is unknown."""
    if not first:
        return limit, limit
    start = sorted(first)[-2:][0]  # the second largest, so that one bad batch does not set the scale
    return start, limit if math.isfinite(limit) else start
