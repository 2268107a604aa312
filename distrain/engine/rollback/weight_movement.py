"""Tells, with no forward pass, whether the weights have moved further than training has been moving them."""

from typing import Any

import torch
from torch import nn

from distrain.torch_internals import foreach_norm

SAMPLES = 64
TIMES = 3.0


class WeightMovement:
    """Compares an outline of the trained weights with the one at the last mark. Only `is_unusual` waits for a GPU."""

    def __init__(self, task: nn.Module) -> None:
        self._trained = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self._step, self._marked = 0, self._outline()
        self._distance: torch.Tensor | None = None  # from the mark before, which was `_steps` earlier
        self._steps = 0

    @torch.no_grad()
    def _outline(self) -> torch.Tensor:
        """Each tensor's norm shows a few weights that blew up, and a sample of it shows all of them moving a little."""
        real = [torch.view_as_real(each) if each.is_complex() else each for each in self._trained]
        samples = [each.reshape(-1)[:: each.numel() // SAMPLES + 1] for each in real]
        return torch.cat([torch.stack(foreach_norm(real)), *samples]).float()

    def mark(self, step: int) -> None:
        """These weights are sound, so the way here shows how fast training moves them."""
        outline = self._outline()
        if step > self._step:
            self._distance, self._steps = torch.dist(outline, self._marked), step - self._step
        self._step, self._marked = step, outline

    def start_from(self, step: int) -> None:
        """The weights were replaced, which says nothing of their pace."""
        self._step, self._marked = step, self._outline()

    def is_unusual(self, step: int) -> bool:
        distance = torch.dist(self._outline(), self._marked)
        if self._distance is None:
            return not distance.isfinite()
        return not distance <= TIMES * self._distance * max((step - self._step) / self._steps, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "marked": self._marked, "distance": self._distance, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device, distance = self._marked.device, state["distance"]
        self._step, self._marked, self._steps = state["step"], state["marked"].to(device), state["steps"]
        self._distance = None if distance is None else distance.to(device)
