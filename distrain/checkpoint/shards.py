"""The rows of a tensor that one worker holds: all of them, or those of a DTensor that is cut as FSDP cuts it."""

from collections.abc import Sequence
from typing import Any

import torch

from distrain.errors import InputError


def is_sharded(tensor: Any) -> bool:
    """It does not import DTensor, which takes a second that an unsharded run need not spend."""
    return hasattr(tensor, "device_mesh") and not all(each.is_replicate() for each in tensor.placements)


def local_part(tensor: Any) -> torch.Tensor:
    """An ordinary tensor in the same memory."""
    if hasattr(tensor, "device_mesh"):
        with torch.no_grad():  # faster than to detach the DTensor itself
            tensor = tensor.to_local()
    part: torch.Tensor = tensor.detach()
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


def identity(tensor: Any) -> tuple[Any, ...]:
    """The same for tensors that are one, as tied weights are. A DTensor's own address is 0, like an empty tensor's."""
    part = local_part(tensor)
    if part.layout != torch.strided or not part.numel():
        return (object(),)
    return part.data_ptr(), part.device, part.dtype, tensor.shape, part.stride()


def deal_rows(tensors: Sequence[tuple[int, int]], workers: int, least: int) -> list[list[list[int]]]:
    """Lines tensors up, and cuts the line into equal shares of at `least` so many bytes, so that few are cut at all.

    Each tensor is given as its rows and the bytes in one. It gets the workers that hold it, each with its last row + 1.
    """
    share = max(-(-sum(rows * size for rows, size in tensors) // workers), least, 1)
    dealt, offset = [], 0
    for rows, size in tensors:
        cuts, row = [], 0
        while row < rows:
            worker = (offset + row * size) // share
            row = min(-(-((worker + 1) * share - offset) // size), rows)
            cuts.append([worker, row])
        dealt.append(cuts)
        offset += rows * size
    return dealt


def mesh_of(module: torch.nn.Module) -> Any:
    """None unless it is sharded."""
    return next((each.device_mesh for each in module.parameters() if is_sharded(each)), None)  # type: ignore[attr-defined]


def empty_sharded(shape: torch.Size, dtype: torch.dtype, mesh: Any) -> torch.Tensor:
    from torch.distributed.tensor import Shard, empty

    return empty(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])
