"""Values that follow the step number. A curve has no state, so there is nothing to save or to get out of step."""

import math
from dataclasses import dataclass
from typing import Any

ONE_ENDED = ("constant", "inverse_sqrt")
TWO_ENDED = ("linear", "cosine", "exponential")


@dataclass(frozen=True)
class Curve:
    """A value that changes over the run, such as a learning rate.

    `warmup` is a number of steps, or below 1 a share of the run. `eval` is the value during validation.
    """

    shape: str
    first: float
    last: float
    warmup: float = 0
    eval: float | None = None

    def at(self, step: int, length: int) -> float:
        """The value at a step (from 0) of a run of `length` steps. Past the end it holds its last value."""
        step = min(step, length - 1)
        warmup = round(self.warmup * length) if self.warmup < 1 else int(self.warmup)
        if step < warmup:
            return self.first * (step + 1) / warmup
        if self.shape == "inverse_sqrt":
            return self.first * math.sqrt(max(warmup, 1) / (step + 1))
        done = (step - warmup) / max(length - 1 - warmup, 1)
        if self.shape == "exponential":
            return float(self.first * (self.last / self.first) ** done)
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.last if done == 1 else self.first + (self.last - self.first) * done

    def as_plain(self) -> Any:
        options = {"warmup": self.warmup} if self.warmup else {}
        options |= {} if self.eval is None else {"eval": self.eval}
        if self.shape == "constant" and not options:
            return self.first
        return {self.shape: self.first if self.shape in ONE_ENDED else [self.first, self.last], **options}
