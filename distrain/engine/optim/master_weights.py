"""fp32 master weights for trained parameters that are narrower, in which a small update would round to nothing."""

from collections.abc import Iterable

import torch
from torch import nn

from distrain.checkpoint.shards import local_part


class MasterWeights:
    """The copies that the optimizer updates. The task keeps its own dtypes, and so computes as it would elsewhere."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._masters = {
            parameter: nn.Parameter(parameter.detach().float())
            for parameter in parameters
            if parameter.is_floating_point() and parameter.element_size() < 4
        }

    def __bool__(self) -> bool:
        return bool(self._masters)

    def of(self, parameter: nn.Parameter) -> nn.Parameter:
        """One that is wide enough is its own master."""
        return self._masters.get(parameter, parameter)

    def clear_gradients(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def accumulate_gradients(self) -> None:
        """Moves them to the masters, since a narrow sum of many micro-batches would lose the later ones."""
        for parameter, master in self._masters.items():
            if parameter.grad is not None:
                master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
                parameter.grad = None

    def return_gradients(self) -> None:
        """Moves the sums back, for the last micro-batch and the all-reduce."""
        for parameter, master in self._masters.items():
            if master.grad is not None:
                parameter.grad, master.grad = master.grad.to(parameter.dtype), None

    def widen_gradients(self) -> None:
        for parameter, master in self._masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()

    @torch.no_grad()
    def pull(self) -> None:
        """Takes over the values that the user's code has written to the task, as a callback that clamps does."""
        for parameter, master in self._masters.items():
            narrow, wide = local_part(parameter), local_part(master)
            torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)

    @torch.no_grad()
    def push(self) -> None:
        """Rounds the masters into the task."""
        for parameter, master in self._masters.items():
            local_part(parameter).copy_(local_part(master))

    @torch.no_grad()
    def finish_update(self) -> None:
        """The task gets the new weights and, for a callback to look at, the gradients as the optimizer saw them."""
        self.push()
        for parameter, master in self._masters.items():
            if master.grad is not None and parameter.grad is not None:
                local_part(parameter.grad).copy_(local_part(master.grad))
            master.grad = None
