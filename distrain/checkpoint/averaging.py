"""The mean of several checkpoints' weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from distrain.checkpoint.serialization import is_late_buffer, pack_late_buffer
from distrain.trees import has_plain_storage

_VALUES_AT_ONCE = 1 << 20


class AveragedWeights(Mapping[str, Any]):
    """Packed weights, each of which is averaged when it is asked for.

    What has no mean is the first checkpoint's: integers, extra state, sparse and quantized tensors, and a buffer whose
    shape changed in between.
    """

    def __init__(self, weights: Sequence[Mapping[str, Any]]) -> None:
        self._first, *self._others = weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)

    def __contains__(self, name: object) -> bool:
        return name in self._first

    def __getitem__(self, name: str) -> Any:
        stored = self._first[name]
        first = _tensor_in(stored)
        if name.rpartition(".")[2] == "_extra_state" or not _has_a_mean(first):
            return stored
        others = [_tensor_in(each.get(name)) for each in self._others]
        if not all(_has_a_mean(other) and other.shape == first.shape for other in others):
            return stored
        averaged = mean(first, others)
        return pack_late_buffer(averaged) if is_late_buffer(stored) else averaged


def _tensor_in(stored: Any) -> Any:
    return stored["tensor"] if is_late_buffer(stored) else stored


def _has_a_mean(value: Any) -> bool:
    return torch.is_tensor(value) and has_plain_storage(value) and (value.is_floating_point() or value.is_complex())


def mean(first: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """In the type of `first`, rounded once. A value that is the same in all, as a frozen one is, keeps its bits."""
    wide = torch.complex128 if first.is_complex() else torch.float64
    result = first.clone(memory_format=torch.contiguous_format)
    pieces = [each.reshape(-1).split(_VALUES_AT_ONCE) for each in (result, *others)]
    for own, *rest in zip(*pieces, strict=True):
        widened = own.to(wide)
        total, differs = widened.clone(), torch.zeros(own.shape, dtype=torch.bool)
        for piece in rest:
            total += (piece := piece.to(wide))
            differs |= piece != widened
        own.copy_(torch.where(differs, (total / len(pieces)).to(own.dtype), own))
    return result
