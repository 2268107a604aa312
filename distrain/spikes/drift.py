"""Slow divergence: a rise too gradual for any one step to be a spike."""

import math
from typing import Any

from distrain.spikes.readings import Alarm, Reading, quantile

RECENT = 32
EARLIER = 128


class Drift:
    """Every 32 steps, compares their median with the best earlier window of 128."""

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
        q50, q97 = quantile(losses, 0.5), quantile(losses, 0.975)
        if q50 < self._best[0]:
            loss_limit = q50 * max(1.25, math.pow(min(q97 / q50, 1e80), 1.5)) if q50 > 0 else math.inf
            self._best = [q50, loss_limit, 10 * quantile(norms, 0.5) or math.inf]
        found = None
        for name, values, limit in (("grad_norm", self._norms, self._best[2]), ("loss", self._losses, self._best[1])):
            if (median := quantile(sorted(values[EARLIER:]), 0.5)) > limit:
                found = Alarm(name, median, limit, reading.worst_worker())
            del values[:RECENT]
        repeated, self._warned = self._warned, found is not None
        return None if repeated else found

    def state(self) -> dict[str, Any]:
        return {"loss": list(self._losses), "norm": list(self._norms), "best": list(self._best), "warned": self._warned}

    def restore(self, state: dict[str, Any]) -> None:
        self._losses, self._norms, self._best = list(state["loss"]), list(state["norm"]), list(state["best"])
        self._warned = state["warned"]
