"""The rows of a tensor that one worker holds: all of them, or those of a DTensor that is cut as FSDP cuts it."""

from typing import Any

import torch

from distrain.errors import InputError


def is_sharded(tensor: Any) -> bool:
    """It does not import DTensor, which takes a second that an unsharded run need not spend."""
    return hasattr(tensor, "device_mesh") and not all(each.is_replicate() for each in tensor.placements)


def local_part(tensor: Any) -> torch.Tensor:
    """An ordinary tensor in the same memory."""
    part: torch.Tensor = tensor.detach().to_local() if hasattr(tensor, "device_mesh") else tensor.detach()
    return part


def rows_of(shape: tuple[int, ...]) -> int:
    """A single number counts as one row."""
    return shape[0] if shape else 1


def chunk(rows: int, worker: int, workers: int) -> range:
    """One worker's rows, as `torch.chunk` deals them. The last workers may get none."""
    each = -(-rows // workers)
    return range(min(worker * each, rows), min((worker + 1) * each, rows))


def held_rows(tensor: Any, name: str = "a tensor") -> range:
    if not is_sharded(tensor):
        return range(rows_of(tensor.shape))
    mesh, placements = tensor.device_mesh, tensor.placements
    if len(placements) != 1 or not placements[0].is_shard(0):
        raise InputError(f"{name} is a DTensor placed as {placements}, which cannot be saved; keep its full_tensor()")
    return chunk(len(tensor), mesh.get_local_rank(), mesh.size())
