"""The mean of several checkpoints' weights, worked out a block at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distrain.checkpoint.lazy import LazyTensor
from distrain.checkpoint.serialization import is_late_buffer

_VALUES_AT_ONCE = 1 << 19


class MeanTensor(LazyTensor):
    """In the type of the first part, rounded once. A value that all parts share, as a frozen one is, keeps its bits."""

    def __init__(self, parts: Sequence[LazyTensor]) -> None:
        self._first, *self._others = parts
        super().__init__(self._first.shape, self._first.dtype, self._first.order)

    def values(self, start: int, stop: int) -> torch.Tensor:
        block = torch.empty(stop - start, dtype=self.dtype)
        for low in range(start, stop, _VALUES_AT_ONCE):
            high = min(low + _VALUES_AT_ONCE, stop)
            block[low - start : high - start] = self._mean(low, high)
        return block

    def _mean(self, start: int, stop: int) -> torch.Tensor:
        first = self._first.values(start, stop)
        wide = first.to(torch.complex128 if self.dtype.is_complex else torch.float64)
        total, differs = wide.clone(), torch.zeros(len(first), dtype=torch.bool)
        for part in self._others:
            other = part.values(start, stop).to(wide.dtype)
            total += other
            differs |= other != wide
        return torch.where(differs, (total / (1 + len(self._others))).to(self.dtype), first)


def averaged(weights: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Packed weights with lazy tensors, from several such. Those that were tied still are.

    What has no mean is the first checkpoint's: integers, extra state, sparse and quantized tensors, and a buffer whose
    shape changed in between.
    """
    found = dict(weights[0])
    means: dict[tuple[LazyTensor, ...], MeanTensor] = {}
    for name, stored in weights[0].items():
        parts = tuple(_tensor_in(each.get(name)) for each in weights)
        if name.rpartition(".")[2] != "_extra_state" and _have_a_mean(parts):
            mean = means.setdefault(parts, MeanTensor(parts))
            found[name] = stored | {"tensor": mean} if is_late_buffer(stored) else mean
    return found


def _tensor_in(stored: Any) -> Any:
    return stored["tensor"] if is_late_buffer(stored) else stored


def _have_a_mean(parts: Sequence[Any]) -> bool:
    if not all(isinstance(part, LazyTensor) for part in parts):
        return False
    return all(
        part.shape == parts[0].shape and (part.dtype.is_floating_point or part.dtype.is_complex) for part in parts
    )
