"""The tensors in nested state: visiting them, and copying them to the host."""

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


class HostCopy:
    """Copies trees into the same host memory each time: touching fresh pages costs more than the copy itself."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def take(self, tree: Any, wait: bool = True) -> Any:
        """The copy is good until the next call. Tied tensors stay tied.

        Without `wait`, a GPU's tensors are copied before its later work, and may be read after the next wait for it.
        """
        devices = set()

        def copy(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
            devices.add(tensor.device)
            buffer.copy_(tensor, non_blocking=True)

        copied = self._fill(tree, copy)
        for device in devices:
            if wait and device.type == "cuda":
                torch.cuda.synchronize(device)
        return copied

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
