"""A norm that has the same bits however the values are divided among tensors and workers.

Each square is rounded down to a whole number of units, which follow from the largest value. Integers add up alike in
any order.
"""

import math
from collections.abc import Sequence

import torch

BITS = 20  # of the largest value
_STRETCH = {"cpu": 1 << 17, "cuda": 1 << 22}  # values at a time: to stay in the cache; the most that int64 can add


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def largest_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor | float:
    """The largest magnitude, or NaN if there is one."""
    extremes = [extreme.double() for each in tensors if each.numel() for extreme in _real(each).aminmax()]
    return torch.stack(extremes).abs().max() if extremes else 0.0


def _scale(largest: float) -> float:
    return math.ldexp(1, min(BITS - math.frexp(largest)[1], 120))  # fp32 must hold it


def sum_of_squares(tensors: Sequence[torch.Tensor], largest: float) -> int:
    """In units. `largest` is that of all workers."""
    if not math.isfinite(largest):
        return 0
    scale = _scale(largest)
    stretches = [part for each in tensors for part in _real(each).split(_STRETCH[each.device.type])]
    sums = [(part * scale).square_().long().sum() for part in stretches]
    return sum(torch.stack(sums).tolist()) if sums else 0


def norm_from(squares: int, largest: float) -> float:
    return math.sqrt(squares) / _scale(largest) if math.isfinite(largest) else largest
