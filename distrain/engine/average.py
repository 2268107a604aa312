"""An exponential moving average of the trained weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


class Average:
    """Divided by the weight gathered so far, as Adam's moments are, so the first weights do not linger in it."""

    def __init__(self, parameters: list[nn.Parameter], decay: float) -> None:
        self._parameters, self._decay = [parameter.detach() for parameter in parameters], decay
        wide = (torch.promote_types(parameter.dtype, torch.float32) for parameter in parameters)
        self.values = [each.to(dtype, copy=True) for each, dtype in zip(self._parameters, wide, strict=True)]
        self.updates = 0

    def update(self) -> None:
        self.updates += 1
        targets = [each.to(value.dtype) for each, value in zip(self._parameters, self.values, strict=True)]
        torch._foreach_lerp_(self.values, targets, (1 - self._decay) / (1 - self._decay**self.updates))

    def load(self, values: list[torch.Tensor], updates: int) -> None:
        for own, value in zip(self.values, values, strict=True):
            own.copy_(value)
        self.updates = updates

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The task has the averaged weights for a while."""
        trained = [parameter.clone() for parameter in self._parameters]
        torch._foreach_copy_(self._parameters, self.values)
        try:
            yield
        finally:
            torch._foreach_copy_(self._parameters, trained)
