"""An exponential moving average of the trained weights."""

import torch
from torch import nn

from distrain.checkpoint.shards import local_part
from distrain.torch_internals import foreach_lerp_


class Ema:
    """The average, with a bias correction like that of Adam's moments, so the first weights do not linger in it."""

    def __init__(self, parameters: list[nn.Parameter], decay: float) -> None:
        self._decay = decay
        self.values = [parameter.detach().clone() for parameter in parameters]
        self.updates = 0
        self._own_rows = [*map(local_part, self.values)], [*map(local_part, parameters)]

    def update(self) -> None:
        self.updates += 1
        foreach_lerp_(*self._own_rows, (1 - self._decay) / (1 - self._decay**self.updates))

    def load(self, values: list[torch.Tensor], updates: int) -> None:
        for own, value in zip(self.values, values, strict=True):
            own.copy_(value)
        self.updates = updates
