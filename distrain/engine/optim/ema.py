"""An exponential moving average of the trained weights."""

import torch
from torch import nn

from distrain.torch_internals import foreach_lerp_


class Ema:
    """The average, with a bias correction like that of Adam's moments, so the first weights do not linger in it."""

    def __init__(self, parameters: list[nn.Parameter], decay: float) -> None:
        self._parameters, self._decay = [parameter.detach() for parameter in parameters], decay
        self.values = [parameter.clone() for parameter in self._parameters]
        self.updates = 0

    def update(self) -> None:
        self.updates += 1
        foreach_lerp_(self.values, self._parameters, (1 - self._decay) / (1 - self._decay**self.updates))

    def load(self, values: list[torch.Tensor], updates: int) -> None:
        for own, value in zip(self.values, values, strict=True):
            own.copy_(value)
        self.updates = updates
