"""Checks that the workers hold one model. DDP only makes their gradients the same."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from distrain.checkpoint.weights import plain_name
from distrain.engine.parallel.world import World
from distrain.errors import InputError, RunFailed
from distrain.trees import has_plain_storage

ROUNDING = 1e-4  # as between processors of different kinds
_CAUSE = (
    "Most likely the forward pass or a callback writes to it, as an initialisation from the first batch and "
    "Embedding's max_norm do. Keep such a value in a buffer, give it the same value on every worker, or use one worker."
)


def align(task: nn.Module, world: World) -> None:
    """At the start, all take worker 0's values, even if the task was built with numbers that no seed decides."""
    tensors = dict(task.named_parameters()) | dict(task.named_buffers())
    shapes = [list(each.shape) for each in task.parameters() if not is_lazy(each)]
    if world.any(shapes != world.share(shapes)):
        raise InputError("the workers have built tasks whose parameters differ in number or shape")
    world.overwrite(tensors[name] for name in _with_other_checksums(tensors, world))


def require_one_model(task: nn.Module, world: World, step: int, is_first: bool = False) -> None:
    """A collective. `is_first` says that this is the first step since the workers started, with equal weights."""
    difference = _first_difference(task, world)
    if difference and is_first:
        raise InputError(f"{difference} after step {step}, so the workers are training different models. {_CAUSE}")
    if difference:
        raise RunFailed(
            f"{difference} after step {step}, so these weights were not saved. {_CAUSE} If nothing does, a device "
            "is faulty: go on from the last checkpoint without that host."
        )


def _first_difference(task: nn.Module, world: World) -> str | None:
    """Says which parameter differs by more than rounding. Where it is less, all take worker 0's."""
    parameters: dict[str, torch.Tensor] = dict(task.named_parameters())
    for name in _with_other_checksums(parameters, world):
        own = parameters[name].detach()
        first = own.clone()
        world.overwrite([first])
        wide = torch.promote_types(own.dtype, torch.float32)
        gaps = torch.zeros(world.size, device=world.device)
        gap = (own.to(wide) - first.to(wide)).norm() / first.to(wide).norm().clamp(min=1e-30)
        gaps[world.rank] = gap.nan_to_num(torch.inf) if world.rank else 0
        dist.all_reduce(gaps)
        worst = float(gaps.max())
        world.check()
        tolerance = max(ROUNDING, torch.finfo(own.dtype).eps / 4) if own.is_floating_point() else ROUNDING
        if worst > tolerance:
            return f"{plain_name(name)} on worker {int(gaps.argmax())} is not what it is on worker 0"
        own.copy_(first)
    return None


def _with_other_checksums(tensors: dict[str, torch.Tensor], world: World) -> list[str]:
    names = [name for name, each in tensors.items() if has_plain_storage(each)]
    if world.size == 1 or not names:
        return []
    own = torch.stack([checksum(tensors[name]).to(world.device) for name in names])
    extremes = torch.stack([own, ~own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return [name for name, differs in zip(names, (extremes[0] != ~extremes[1]).tolist(), strict=True) if differs]


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its bits, as integers that wrap around, which does not depend on the order of adding."""
    word = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.detach().flatten().contiguous().view(word).sum(dtype=torch.int32)
