"""fp16 loss scaling."""

import math
from dataclasses import dataclass
from typing import Any

GROW_AFTER = 2000


@dataclass
class LossScale:
    """torch's GradScaler policy on plain numbers, so that the verdict needs no second wait for the device."""

    scale: float = 65536.0
    good_steps: int = 0
    count_per_row: float = 1.0

    def multiplier(self, rows: int) -> float:
        """For a loss sum. The true count is known only after the all-reduce, so the last step's stands in for it.

        A power of two changes no rounding.
        """
        return math.ldexp(self.scale, -round(math.log2(rows * self.count_per_row)))

    def overflowed(self, loss: float, norm: float, count_per_row: float) -> bool:
        """Take in a step, and say whether it must be skipped for the scale's sake, with no alarm."""
        if 0 < count_per_row < math.inf:
            self.count_per_row = count_per_row
        if not math.isfinite(loss):
            return False
        if math.isfinite(norm):
            self.good_steps += 1
            if self.good_steps == GROW_AFTER:
                self.scale, self.good_steps = min(self.scale * 2, 2.0**40), 0
            return False
        if self.scale <= 1:
            return False
        self.scale, self.good_steps = self.scale / 2, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self.good_steps, "count_per_row": self.count_per_row}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "LossScale":
        return cls(state["scale"], state["good_steps"], state["count_per_row"])
