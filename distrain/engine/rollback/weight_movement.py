"""Tells, with no forward pass, whether the weights have moved further than training has been moving them."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distrain.checkpoint.shards import held_rows, is_sharded, local_part
from distrain.schedule.plan import ceil_div
from distrain.torch_internals import foreach_norm

SAMPLES = 64
TIMES = 3.0


class WeightMovement:
    """Compares an outline of the trained weights with the one at the last mark. Only `is_unusual` waits for a GPU.

    Under `shard`, all workers must make the same calls.
    """

    def __init__(self, task: nn.Module) -> None:
        self._trained = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self._step, self._marked = 0, self._outline()
        self._distance: torch.Tensor | None = None  # from the mark before, which was `_steps` earlier
        self._steps = 0

    @torch.no_grad()
    def _outline(self) -> torch.Tensor:
        """Each tensor's norm shows a few weights that blew up, and a sample of it shows all of them moving a little."""
        if any(map(is_sharded, self._trained)):
            return self._outline_of_shards()
        real = [torch.view_as_real(each) if each.is_complex() else each for each in self._trained]
        samples = [each.reshape(-1)[:: each.numel() // SAMPLES + 1] for each in real]
        return torch.cat([torch.stack(foreach_norm(real)), *samples]).float()

    def _outline_of_shards(self) -> torch.Tensor:
        """A collective that gives the same, with each worker filling in what it holds."""
        mesh: Any = next(getattr(each, "device_mesh") for each in self._trained if is_sharded(each))  # noqa: B009
        squares, samples = [], []
        for each in self._trained:
            own, every = local_part(each).reshape(-1), each.numel() // SAMPLES + 1
            if not is_sharded(each) and mesh.get_local_rank():
                own = own[:0]
            first = held_rows(each).start * math.prod(each.shape[1:])
            sample, held = (
                own.new_zeros(ceil_div(each.numel(), every), dtype=torch.float32),
                own[-first % every :: every],
            )
            sample[ceil_div(first, every) :][: len(held)] = held
            squares.append(torch.linalg.vector_norm(own).float().square())
            samples.append(sample)
        outline = torch.cat([torch.stack(squares), *samples])
        dist.all_reduce(outline, group=mesh.get_group())
        outline[: len(squares)].sqrt_()
        return outline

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
