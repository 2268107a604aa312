"""Copies nested state to host memory, holding up training as little as it can."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from distrain.checkpoint.host_memory import free_bytes, is_out_of_memory, transient_bytes
from distrain.checkpoint.shards import identity
from distrain.trees import map_tensors


def _download(pairs: list[tuple[torch.Tensor, torch.Tensor]], gpu: torch.device) -> torch.cuda.Event:
    """Where the GPU has plenty of room, training waits only for a copy within it, which then goes to the host."""
    compute, aside = torch.cuda.current_stream(gpu), _download_stream(gpu)
    sources, staged = [tensor for _, tensor in pairs], False
    aside.wait_stream(compute)
    with torch.cuda.stream(aside):
        if _is_roomy(gpu, sum(tensor.nbytes for tensor in sources)):
            with contextlib.suppress(torch.OutOfMemoryError):  # a process may be held to a share of the GPU
                sources, staged = [tensor.clone() for tensor in sources], True
                compute.wait_stream(aside)
        for (buffer, _), tensor in zip(pairs, sources, strict=True):
            buffer.copy_(tensor, non_blocking=True)
    if not staged:
        compute.wait_stream(aside)
    return aside.record_event()


@functools.cache
def _is_roomy(gpu: torch.device, size: int) -> bool:
    """Asked once: afterwards the memory that torch keeps for these copies would count as taken."""
    return torch.cuda.mem_get_info(gpu)[0] > 2 * size


@functools.cache
def _download_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def bytes_of(tree: Any) -> int:
    """The host memory that a copy of a tree takes. torch rounds what it pins up to a power of two (torch 2.13)."""
    sizes: dict[Any, int] = {}

    def count(tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided:
            sizes[identity(tensor)] = 1 << (tensor.nbytes - 1).bit_length() if tensor.is_cuda else tensor.nbytes

    map_tensors(tree, count)
    return sum(sizes.values())


class StagingBuffers:
    """Copies trees into the same host memory each time: touching fresh pages costs more than the copy itself.

    The trees hold no DTensor, but a worker's own rows. `on_host` counts the workers that make such copies at once.
    """

    def __init__(self, on_host: int = 1) -> None:
        self._on_host = on_host
        self._buffers: list[torch.Tensor] = []
        self._forms: list[tuple[Any, ...]] = []
        self._size = 0
        self._arrived: torch.cuda.Event | None = None

    def take(self, tree: Any) -> Any:
        """The tree as it is now, to be read after `wait` and until the next call. Tied tensors stay tied."""
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        copied = self._fill(tree, lambda buffer, tensor: pairs.append((buffer, tensor)))
        gpu = next((tensor.device for _, tensor in pairs if tensor.is_cuda), None)
        for buffer, tensor in pairs:
            if tensor.device != gpu:
                buffer.copy_(tensor)
        if gpu:
            self._arrived = _download([pair for pair in pairs if pair[1].device == gpu], gpu)
        return copied

    def wait(self) -> None:
        if self._arrived:
            with torch.cuda.device(self._arrived.device):  # or another thread's wait would open the first GPU
                self._arrived.synchronize()

    def make_room(self, tree: Any, spare: float) -> bool:
        """Get and touch the memory for such a tree, if `spare` times as much stays free, and what training needs.

        It reads only the tensors' shapes. It asks first, since past a cgroup's limit or the host's memory no
        allocation fails: the process is killed.
        """
        size = bytes_of(tree)
        if (missing := size - self._size) > 0:
            fits = missing + max(spare * missing, transient_bytes()) <= free_bytes() // self._on_host
            if not (fits and self._allocate(tree)):
                return False
        self._size = size
        return True

    def _allocate(self, tree: Any) -> bool:
        try:
            self._fill(tree, lambda buffer, tensor: None)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._buffers, self._forms, self._size = [], [], 0
            return False
        return True

    def _fill(self, tree: Any, fill: Callable[[torch.Tensor, torch.Tensor], object]) -> Any:
        buffers: dict[Any, torch.Tensor] = {}

        def place(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided:
                return tensor.to("cpu", copy=True)
            key = identity(tensor)
            if key not in buffers:
                buffers[key] = self._buffer(len(buffers), tensor)
                fill(buffers[key], tensor)
            return buffers[key]

        filled = map_tensors(tree, place)
        del self._buffers[len(buffers) :], self._forms[len(buffers) :]
        return filled

    def _buffer(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """It keeps the strides: a fused optimizer needs its moments laid out as their parameters are."""
        form = (like.dtype, like.shape, like.stride())
        if self._forms[index : index + 1] != [form]:
            with torch.cuda.device_of(like):  # or pinning from another thread would open the first GPU
                buffer = torch.empty_like(like, device="cpu", pin_memory=like.is_cuda).zero_()  # touches it
            self._buffers[index : index + 1], self._forms[index : index + 1] = [buffer], [form]
        return self._buffers[index]
