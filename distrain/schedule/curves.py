"""Values that follow the step number. A curve has no state, so there is nothing to save or to get out of step."""

import math
from dataclasses import dataclass
from typing import Any

ONE_ENDED = ("constant", "inverse_sqrt")
TWO_ENDED = ("linear", "cosine", "exponential")


@dataclass(frozen=True)
class Curve:
    """A value that changes over the run, such as a learning rate.

    `warmup` and `cooldown` are numbers of steps, or below 1 shares of the run. `eval` is the value during validation.
    """

    shape: str
    first: float
    last: float
    warmup: float = 0
    eval: float | None = None
    cooldown: float = 0

    @property
    def follows_length(self) -> bool:
        return self.shape in TWO_ENDED or 0 < self.warmup < 1 or self.cooldown > 0

    def warmup_steps(self, length: int) -> int:
        return _in_steps(self.warmup, length)

    def cooldown_steps(self, length: int) -> int:
        """In a run that is too short for both, the warm-up comes first. But a cooldown always has the last step."""
        room = length - self.warmup_steps(length)
        return max(min(_in_steps(self.cooldown, length), room), 1) if self.cooldown else 0

    def at(self, step: int, length: int) -> float:
        """The value at a step (from 0) of a run of `length` steps. Past the end it holds its last value.

        A cooldown leaves the steps before it as they are, and goes from the last of them straight down to 0.
        """
        step, cooldown = min(step, length - 1), self.cooldown_steps(length)
        if step < length - cooldown:
            return self._without_cooldown(step, length)
        return self._without_cooldown(max(length - cooldown - 1, 0), length) * (length - 1 - step) / cooldown

    def _without_cooldown(self, step: int, length: int) -> float:
        warmup = self.warmup_steps(length)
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
        options |= {"cooldown": self.cooldown} if self.cooldown else {}
        options |= {} if self.eval is None else {"eval": self.eval}
        if self.shape == "constant" and not options:
            return self.first
        return {self.shape: self.first if self.shape in ONE_ENDED else [self.first, self.last], **options}


def _in_steps(span: float, length: int) -> int:
    return round(span * length) if span < 1 else int(span)
