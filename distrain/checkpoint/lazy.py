"""Tensors that are read when they are wanted, a block at a time, so that no second copy of a model is ever held."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from distrain.checkpoint.shards import empty_sharded, held_rows, is_sharded, local_part, rows_of
from distrain.trees import is_plain

BLOCK_BYTES = 16 << 20


class LazyTensor(ABC):
    """A tensor's shape and dtype, and a way to its values. A subclass needs only `values`.

    `order` is the order of its dimensions in memory, where that is not the usual one, as under `channels_last`.
    """

    was_sharded = False

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> None:
        self.shape, self.dtype, self.order = torch.Size(shape), dtype, order

    @abstractmethod
    def values(self, start: int, stop: int) -> torch.Tensor:
        """`tensor.flatten()[start:stop]`, on the CPU. The result is to be read, and not changed."""

    def blocks(self, rows: range | None = None) -> Iterator[torch.Tensor]:
        """All the values, or those of some rows, flat and in order."""
        rows, width = range(rows_of(self.shape)) if rows is None else rows, math.prod(self.shape[1:])
        end, size = rows.stop * width, max(BLOCK_BYTES // self.dtype.itemsize, 1)
        for start in range(rows.start * width, end, size):
            yield self.values(start, min(start + size, end))

    def read(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """The whole tensor, in memory of its own."""
        order = list(self.order or range(len(self.shape)))
        tensor = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        self.copy_into(tensor)
        return tensor

    def read_rows(self, rows: range) -> torch.Tensor:
        tensor = torch.empty((len(rows), *self.shape[1:]), dtype=self.dtype)
        fill(tensor, self.blocks(rows))
        return tensor

    def copy_into(self, target: torch.Tensor) -> None:
        """As `target.copy_`. Of a sharded target, only this worker's rows are read."""
        fill(local_part(target), self.blocks(held_rows(target)))


class ResidentTensor(LazyTensor):
    """An ordinary tensor, for code that takes lazy ones."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype, unusual_order(tensor))
        self._tensor = tensor.detach()

    def values(self, start: int, stop: int) -> torch.Tensor:
        if self._tensor.is_contiguous():
            return self._tensor.view(-1)[start:stop].cpu()
        width = math.prod(self.shape[1:])
        first, skipped = divmod(start, width)
        return self._tensor[first : -(-stop // width)].reshape(-1)[skipped : skipped + stop - start].cpu()


def unusual_order(tensor: torch.Tensor) -> list[int] | None:
    return None if tensor.is_contiguous() else sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def fill(target: torch.Tensor, blocks: Iterator[torch.Tensor]) -> None:
    """Writes flat blocks into a tensor, one after another."""
    dense = target if target.is_contiguous() else torch.empty_like(target, memory_format=torch.contiguous_format)
    flat, start = dense.view(-1), 0
    for block in blocks:
        flat[start : start + len(block)].copy_(block)
        start += len(block)
    if dense is not target:
        target.copy_(dense)


def copy_into(target: torch.Tensor, source: Any) -> None:
    """`source` is lazy, or laid out as the target is, or whole."""
    if isinstance(source, LazyTensor):
        source.copy_into(target)
    elif is_sharded(target) and not is_sharded(source):
        ResidentTensor(source).copy_into(target)
    else:
        local_part(target).copy_(local_part(source))


def read_all(tree: Any) -> Any:
    """A packed tree with ordinary tensors for its lazy ones. Those that were one tensor are one again."""
    return read_like(tree, None)


def read_like(stored: Any, live: Any, mesh: Any = None) -> Any:
    """As `read_all`, but a tensor is sharded if the one at its place in `live`, the present state, is.

    Where `live` has no tensor, one that was sharded when it was saved is sharded over the `mesh`, if there is one.
    """
    return _read(stored, live, mesh, {})


def _read(stored: Any, live: Any, mesh: Any, done: dict[LazyTensor, torch.Tensor]) -> Any:
    if isinstance(stored, LazyTensor):
        if stored not in done:
            done[stored] = _read_tensor(stored, live, mesh)
        return done[stored]
    if isinstance(stored, Mapping):
        known = live if isinstance(live, dict) else {}
        return {key: _read(item, known.get(key), mesh, done) for key, item in stored.items()}
    if isinstance(stored, list | tuple) and not is_plain(stored):
        known = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        return type(stored)(_read(item, known.get(index), mesh, done) for index, item in enumerate(stored))
    return stored


def _read_tensor(stored: LazyTensor, live: Any, mesh: Any) -> torch.Tensor:
    if is_sharded(live) and live.shape == stored.shape:
        tensor = torch.empty_like(live, dtype=stored.dtype)
    elif mesh is not None and stored.was_sharded and not isinstance(live, torch.Tensor):
        tensor = empty_sharded(stored.shape, stored.dtype, mesh)
    else:
        return stored.read()
    stored.copy_into(tensor)
    return tensor
