"""Slow divergence: a rise too gradual for any one step to be a spike."""

import math
from typing import Any

from distrain.spikes.readings import Alarm, Reading, quantile

RECENT = 32
EARLIER = 128


def _loss_limit(ordered: list[float]) -> float:
    q50, q97 = quantile(ordered, 0.5), quantile(ordered, 0.975)
    if q50 == 0:
        return math.inf
    if ordered[0] < 0:  # ratios mean nothing around zero
        return q50 + max(0.25 * abs(q50), 1.5 * (q97 - q50))
    return q50 * max(1.25, math.pow(min(q97 / q50, 1e80), 1.5))


class Drift:
    """The detector of slow divergence. Every 32 steps, compares their median with the best earlier window of 128."""

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._best = [math.inf, math.inf, math.inf]  # the lowest median loss, and that window's limits
        self._warned = False

    def observe(self, reading: Reading) -> Alarm | None:
        """Speaks once for each rise."""
        self._losses.append(reading.loss)
        self._norms.append(reading.norm)
        if len(self._losses) < EARLIER + RECENT:
            return None
        losses, norms = sorted(self._losses[:EARLIER]), sorted(self._norms[:EARLIER])
        if (q50 := quantile(losses, 0.5)) < self._best[0]:
            self._best = [q50, _loss_limit(losses), 10 * quantile(norms, 0.5) or math.inf]
        found = None
        for name, values, limit in (("grad_norm", self._norms, self._best[2]), ("loss", self._losses, self._best[1])):
            if (median := quantile(sorted(values[EARLIER:]), 0.5)) > limit:
                found = Alarm(name, median, limit, reading.worst_worker())
            del values[:RECENT]
        repeated, self._warned = self._warned, found is not None
        return None if repeated else found

    def state_dict(self) -> dict[str, Any]:
        return {"loss": list(self._losses), "norm": list(self._norms), "best": list(self._best), "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._norms, self._best = list(state["loss"]), list(state["norm"]), list(state["best"])
        self._warned = state["warned"]
