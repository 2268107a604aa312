"""A packed tree, divided among the workers: an outline, which is JSON, and each worker's rows of the tensors in it.

A checkpoint's weights are such a part, and so is a snapshot. The keys that describe a tensor are a stored format:

| Key | Says |
|---|---|
| `tensor`, `dtype`, `shape` | Its name among each worker's pieces, and its form when whole |
| `shards` | That this many workers hold its rows, as `torch.chunk` deals them |
| `cuts` | Otherwise, each worker that holds rows, with the row that it stops before. With neither, worker 0 has all |
| `order`, `sharded` | The order of its dimensions in memory, if unusual; that it was a DTensor |
| `folder` | That its pieces are in that folder of frozen weights, beside the checkpoint's |
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from distrain.checkpoint.encoding import Description, Encoder, decode
from distrain.checkpoint.lazy import LazyTensor, unusual_order
from distrain.checkpoint.safetensors_file import DTYPE_NAMES, DTYPES
from distrain.checkpoint.shards import chunk, deal_rows, held_rows, identity, is_sharded, local_part, rows_of
from distrain.trees import map_tensors

MIN_SHARE_BYTES = 1 << 20  # less is not worth another worker's file


class Part(NamedTuple):
    """One worker's view. Only worker 0's outline counts."""

    outline: Any
    pieces: dict[str, torch.Tensor]


def holders(description: Description) -> list[tuple[int, range]]:
    """The workers that hold any of a tensor, with their rows, in order."""
    if not math.prod(description["shape"]):
        return []
    rows = rows_of(description["shape"])
    if workers := description.get("shards"):
        return [(worker, own) for worker in range(workers) if (own := chunk(rows, worker, workers))]
    cuts = description.get("cuts", [[0, rows]])
    starts = [0, *(stop for _, stop in cuts)]
    return [(worker, range(start, stop)) for start, (worker, stop) in zip(starts, cuts, strict=False)]


class Division:
    """Outlines a tree, and cuts it. `common` holds those of its tensors that are the same on every worker.

    Workers share out the common tensors, each takes its rows of a sharded one, and the rest is worker 0's. A tensor
    that is `stored` already is only pointed at. Any other lazy one is read, each worker taking as many rows.
    """

    def __init__(self, tree: Any, common: Any = None, is_stored: Callable[[Any], bool] = lambda tensor: False) -> None:
        self._is_stored = is_stored
        self._common: set[Any] = set()
        map_tensors(common, lambda tensor: self._common.add(identity(tensor)))
        self._found: dict[Any, tuple[Description, Any]] = {}
        self.sharded_names: list[str] = []
        self._outline = Encoder(self._describe).encode(tree)

    def _describe(self, name: str, tensor: Any) -> Description:
        if self._is_stored(tensor):
            return dict(tensor.description)
        is_lazy = isinstance(tensor, LazyTensor)
        if is_sharded(tensor):
            self.sharded_names.append(name)
        key = tensor if is_lazy else identity(tensor)
        if key not in self._found:
            description: Description = {"tensor": name, "dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
            if order := tensor.order if is_lazy else unusual_order(local_part(tensor)):
                description["order"] = list(order)
            if is_sharded(tensor) or (is_lazy and tensor.was_sharded):
                description["sharded"] = True
            self._found[key] = (description, tensor)
        return self._found[key][0]

    def _replicated(self) -> list[tuple[Description, Any]]:
        return [found for key, found in self._found.items() if key in self._common and not is_sharded(found[1])]

    def signatures(self) -> tuple[str, str]:
        """Of the sharded tensors, and of the common ones. Workers whose signatures differ cannot share these out."""
        forms = [(each["tensor"], each["dtype"], each["shape"]) for each, _ in self._replicated()]
        return _digest(self.sharded_names), _digest(forms)

    def part(self, worker: int, workers: int, spreads: bool = True, keeps_own: bool = False) -> Part:
        """Its pieces are views, and not copies.

        Unless it `spreads`, no tensor counts as common. If it `keeps_own`, each worker has its own in worker 0's place.
        """
        if spreads:
            self._cut_replicated(workers)
        pieces = {}
        for description, tensor in self._found.values():
            name, is_lazy = description["tensor"], isinstance(tensor, LazyTensor)
            if is_sharded(tensor) or (is_lazy and tensor.shape):
                description["shards"] = workers
            is_own = keeps_own and not is_divided(description)
            rows = dict(holders(description)).get(0 if is_own else worker)
            if is_sharded(tensor):
                held_rows(tensor, name)  # refuses any other placement, on every worker
            if rows and is_lazy:
                pieces[name] = tensor.read_rows(rows) if tensor.shape else tensor.read()
            elif rows:
                held = local_part(tensor)
                pieces[name] = held[rows.start : rows.stop] if "cuts" in description and held.dim() else held
        return Part(self._outline, pieces)

    def _cut_replicated(self, workers: int) -> None:
        replicated = [(description, tensor) for description, tensor in self._replicated() if tensor.numel()]
        sizes = [(rows_of(tensor.shape), tensor.nbytes // rows_of(tensor.shape)) for _, tensor in replicated]
        for (description, _), cuts in zip(replicated, deal_rows(sizes, workers, MIN_SHARE_BYTES), strict=True):
            if workers > 1:
                description["cuts"] = cuts


def is_divided(description: Description) -> bool:
    return "shards" in description or "cuts" in description


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class PiecedTensor(LazyTensor):
    """A tensor of an outline. `piece` gives the rows that a worker held, whatever workers there are now."""

    def __init__(self, description: Description, piece: Callable[[Description, int, range], LazyTensor]) -> None:
        super().__init__(description["shape"], DTYPES[description["dtype"]], description.get("order"))
        self.description, self._piece = description, piece
        self.was_sharded = description.get("sharded", False)

    def values(self, start: int, stop: int) -> torch.Tensor:
        width, found = math.prod(self.shape[1:]), []
        for worker, rows in holders(self.description):
            offset = rows.start * width
            low, high = max(start, offset), min(stop, rows.stop * width)
            if low < high:
                found.append(self._piece(self.description, worker, rows).values(low - offset, high - offset))
        return found[0] if len(found) == 1 else torch.cat([torch.empty(0, dtype=self.dtype), *found])


def assemble(outline: Any, make: Callable[[Description], LazyTensor]) -> Any:
    """The tree again, with a lazy tensor for each description. Those that were one tensor are one."""
    made: dict[tuple[str | None, str], LazyTensor] = {}

    def find(description: Description) -> LazyTensor:
        key = (description.get("folder"), description["tensor"])
        if key not in made:
            made[key] = make(description)
        return made[key]

    return decode(outline, find)
