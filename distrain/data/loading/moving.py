"""Copies a batch of any shape, or takes it to a device."""

import copy
import functools
from typing import Any

import torch

from distrain.trees import is_movable, map_leaves


def to_device(batch: Any, device: torch.device) -> Any:
    """The same batch with its tensors on `device`. The copies are queued, not waited for."""

    def move(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item.to(device) if is_movable(item) else item
        if device.type == "cuda" and item.is_cpu and item.layout == torch.strided and not item.requires_grad:
            return _copy_beside_compute(item, device)
        return item.to(device, non_blocking=True)

    return map_leaves(batch, move)


def unshared(batch: Any, device: torch.device) -> Any:
    """The same batch with copies of whatever `to_device` might not copy. Some objects' `to` works in place."""

    def clone(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.clone() if item.device.type == device.type else item
        return copy.deepcopy(item) if is_movable(item) else item

    return map_leaves(batch, clone)


def _copy_beside_compute(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy on a stream of its own, which overlaps the kernels that are queued already. Later ones wait for it."""
    compute, copies = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copies):
        moved = tensor.to(device, non_blocking=True)
    compute.wait_stream(copies)
    moved.record_stream(compute)  # or its memory could go to the next copy while a kernel still reads it
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
