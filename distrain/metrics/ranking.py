"""Which validation is best, and when patience runs out."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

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


def watched(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The validations of the first set, which is the one that ranks a run."""
    lines = [record for record in records if record["phase"] == "valid"]
    return [line for line in lines if line.get("set") == lines[0].get("set")]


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

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "step": self.step, "stale": self.stale}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Standing":
        return cls(state["value"], state["step"], state["stale"])
