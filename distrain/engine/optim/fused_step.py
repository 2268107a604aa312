"""An update that is queued before the host has seen the step's numbers, so that the GPU need not stand idle.

The device compares the loss and the norm with limits that the guard has set beforehand, and a fused Adam either
updates or does nothing. Whatever it leaves undone goes to the guard as usual.
"""

from typing import Any, NamedTuple

import torch

from distrain.torch_internals import has_step_hooks, step_unless_vetoed

_HUGE = 1e300
_MARGIN = 1e-9  # the host adds the same numbers up in another order, and must never be the one to find an alarm


def can_veto_on_device(optimizer: Any) -> bool:
    """Fused Adam takes a divisor and a veto as tensors, for GradScaler's sake. A hook would see unscaled gradients."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and all(group["fused"] for group in optimizer.param_groups)
        and not has_step_hooks(optimizer)
    )


class FusedStep(NamedTuple):
    """One early update. A step whose loss and norm are within the limits raises no alarm, so it may go ahead."""

    optimizer: Any
    loss_limit: float
    norm_limit: float
    clip: float | None

    def judge(self, loss: torch.Tensor, norm: torch.Tensor, excess: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradients are `excess` times those of the mean loss. Returns what to divide them by, and the veto."""
        calm = (loss > -_HUGE) & (loss < _inside(self.loss_limit)) & (norm < _inside(self.norm_limit))
        divisor = (excess * (norm / self.clip).clamp(min=1) if self.clip else excess).float()
        return divisor, (~(calm & (divisor > 0) & (divisor < torch.inf))).float()

    def update(self, divisor: torch.Tensor, veto: torch.Tensor) -> None:
        """The mean, clipping and the update are one pass over the gradients."""
        step_unless_vetoed(self.optimizer, divisor, veto)


def _inside(limit: float) -> float:
    limit = min(limit, _HUGE)
    return limit - _MARGIN * abs(limit)
