"""Which validation is best, and when patience runs out."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def usable(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def badness(value: float | None, mode: str) -> float:
    """Lower is better in either mode. What is not finite is worst of all."""
    if value is None or not math.isfinite(value):
        return math.inf
    return value if mode == "min" else -value


def ranked(items: Iterable[T], score: Callable[[T], float | None], mode: str) -> list[T]:
    """Best first. Ties go to the earlier item."""
    return sorted(items, key=lambda item: badness(score(item), mode))


@dataclass
class Standing:
    """The best validation so far, and how many have followed it."""

    value: float | None = None
    step: int | None = None
    stale: int = 0

    def record(self, step: int, value: float, mode: str) -> bool:
        """Returns whether this is a strict improvement."""
        if badness(value, mode) < badness(self.value, mode):
            self.value, self.step, self.stale = value, step, 0
            return True
        self.stale += 1
        return False

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.stale > patience
