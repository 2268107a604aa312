"""The parameters of other optimizers, which get no gradients during one optimizer's turn."""

from collections.abc import Iterable

from torch import nn


class OtherParameters:
    def __init__(self, task: nn.Module, own: Iterable[nn.Parameter]) -> None:
        self._parameters = [each for each in set(task.parameters()) - set(own) if each.requires_grad]
        self._are_frozen = False

    def freeze(self) -> None:
        self._are_frozen = True
        for parameter in self._parameters:
            parameter.requires_grad_(False)

    def thaw(self) -> None:
        for parameter in self._parameters if self._are_frozen else ():
            parameter.requires_grad_(True)
        self._are_frozen = False
