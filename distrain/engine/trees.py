"""The tensors in nested state: visiting them, and copying them to the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from distrain.runs.packing import is_plain


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Visits the tensors of a packed tree in a fixed order."""
    if is_plain(tree):
        return tree
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(item, change) for key, item in tree.items()}
    return type(tree)(map_tensors(item, change) for item in tree) if isinstance(tree, list | tuple) else tree


def _download(pairs: list[tuple[torch.Tensor, torch.Tensor]], gpu: torch.device) -> torch.cuda.Event:
    """Where the GPU has plenty of room, training waits only for a copy within it, which then goes to the host."""
    compute, aside = torch.cuda.current_stream(gpu), _download_stream(gpu)
    roomy = torch.cuda.mem_get_info(gpu)[0] > 2 * sum(tensor.nbytes for _, tensor in pairs)
    aside.wait_stream(compute)
    with torch.cuda.stream(aside):
        if roomy:
            pairs = [(buffer, tensor.clone()) for buffer, tensor in pairs]
            compute.wait_stream(aside)
        for buffer, tensor in pairs:
            buffer.copy_(tensor, non_blocking=True)
    if not roomy:
        compute.wait_stream(aside)
    return aside.record_event()


@functools.cache
def _download_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


class HostCopy:
    """Copies trees into the same host memory each time: touching fresh pages costs more than the copy itself."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []
        self._arrived: torch.cuda.Event | None = None

    @property
    def is_empty(self) -> bool:
        return not self._buffers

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
            self._arrived.synchronize()

    def make_room(self, tree: Any) -> None:
        """Get and touch the memory for such a tree ahead of time. It reads only the tensors' shapes."""
        self._fill(tree, lambda buffer, _: buffer.zero_())

    def _fill(self, tree: Any, fill: Callable[[torch.Tensor, torch.Tensor], object]) -> Any:
        buffers: dict[Any, torch.Tensor] = {}

        def place(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided:
                return tensor.to("cpu", copy=True)
            key = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
            if key not in buffers:
                buffers[key] = self._buffer(len(buffers), tensor)
                fill(buffers[key], tensor)
            return buffers[key]

        filled = map_tensors(tree, place)
        del self._buffers[len(buffers) :]
        return filled

    def _buffer(self, index: int, like: torch.Tensor) -> torch.Tensor:
        known = self._buffers[index] if index < len(self._buffers) else None
        if known is None or known.shape != like.shape or known.dtype != like.dtype:
            with torch.cuda.device_of(like):  # or pinning from another thread would open the first GPU
                known = torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
            self._buffers[index : index + 1] = [known]
        return known
