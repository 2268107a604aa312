"""A small tree that each worker sends along in the step's all-reduce, so that whoever has the gradients has it too.

Its bytes go in pairs, as whole numbers, which a sum with the others' zeros and a division leave recognisable. They are
read only if a worker is lost, so on a GPU they neither wait for the device nor come to the host.
"""

import pickle
from typing import Any

import torch
import torch.nn.functional as F

from distrain.engine.parallel.strategy import PIGGYBACK_WORDS
from distrain.trees import map_leaves, map_tensors

Received = torch.Tensor | list[Any]  # all workers' words, or the trees themselves if one was too large for its words
_LENGTH_BYTES = 2


class _Form:
    """Stands for a tensor, whose bytes follow the tree's."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _Form, (self.dtype, self.shape)


def encode(tree: Any, device: torch.device) -> torch.Tensor | None:
    """Up to `PIGGYBACK_WORDS` numbers, or None if it needs more."""
    tensors: list[torch.Tensor] = []

    def set_aside(tensor: torch.Tensor) -> _Form:
        tensors.append(tensor)
        return _Form(tensor.dtype, tuple(tensor.shape))

    outline = pickle.dumps(map_tensors(tree, set_aside))
    size = _LENGTH_BYTES + len(outline) + sum(tensor.nbytes for tensor in tensors)
    if size > 2 * PIGGYBACK_WORDS:
        return None
    start = bytearray(len(outline).to_bytes(_LENGTH_BYTES) + outline)
    if not tensors:
        return torch.frombuffer(start + bytes(size % 2), dtype=torch.int16).to(device, non_blocking=True)
    parts = [torch.frombuffer(start, dtype=torch.uint8), *map(_bytes_of, tensors)]
    joined = torch.cat([part.to(device, non_blocking=True) for part in parts])
    return (F.pad(joined, (0, 1)) if size % 2 else joined).view(torch.int16)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def decode(received: Received) -> list[Any]:
    """Each worker's tree, by rank, with its tensors on the host."""
    if isinstance(received, list):
        return received
    return [_decode_one(words) for words in received.cpu().round().to(torch.int16).view(-1, PIGGYBACK_WORDS)]


def _decode_one(words: torch.Tensor) -> Any:
    data = words.view(torch.uint8)
    at = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].numpy().tobytes())
    outline = pickle.loads(data[_LENGTH_BYTES:at].numpy().tobytes())

    def fill(leaf: Any) -> Any:
        nonlocal at
        if not isinstance(leaf, _Form):
            return leaf
        tensor = torch.empty(leaf.shape, dtype=leaf.dtype)
        _bytes_of(tensor).copy_(data[at : at + tensor.nbytes])
        at += tensor.nbytes
        return tensor

    return map_leaves(outline, fill)
