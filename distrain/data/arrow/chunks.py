"""Groups micro-batches, so that the cost of gathering rows is paid once for many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distrain.data.arrow.schemas import is_list
from distrain.data.arrow.table import Table
from distrain.schedule.plan import MicroBatch

_MAX_MICRO_BATCHES = 512


@dataclass(frozen=True)
class Chunk:
    """Micro-batches of one epoch. `following` is the epoch of the next chunk, if there is one."""

    parts: list[MicroBatch]
    following: int | None

    @property
    def epoch(self) -> int:
        return self.parts[0].epoch

    def places(self) -> tuple[np.ndarray, list[int]]:
        """All its places in the epoch's order, and how many belong to each micro-batch."""
        *_, starts, stops = zip(*self.parts, strict=True)
        sizes = np.subtract(stops, starts)
        ends = np.cumsum(sizes)
        return np.repeat(np.array(stops) - ends, sizes) + np.arange(ends[-1]), sizes.tolist()


def row_bytes(table: Table) -> float:
    """A generous size for one of its rows in a batch."""
    return float(np.max(table.sizes / np.diff(table.starts)) * max(map(_growth, table.schema.types)) + 16)


def chunks(wanted: Iterable[MicroBatch], max_rows: float) -> Iterator[Chunk]:
    """The micro-batches in chunks. The first has only one, so that training waits for no window beyond it."""
    parts: list[MicroBatch] = []
    rows, epoch, limit = 0, 0, 1
    for part in wanted:
        is_full = rows >= max_rows or len(parts) == limit
        if parts and (is_full or part.epoch != epoch):
            yield Chunk(parts, part.epoch)
            parts, rows, limit = [], 0, _MAX_MICRO_BATCHES
        parts.append(part)
        rows, epoch = rows + part.stop - part.start, part.epoch
    if parts:
        yield Chunk(parts, None)


def _growth(kind: pa.DataType, listed: bool = False) -> int:
    """How much larger a list of narrow integers, such as an image's pixels, is as int64."""
    if pa.types.is_struct(kind):
        return max((_growth(field.type, listed) for field in kind), default=1)
    if is_list(kind):
        return _growth(kind.value_type, True)
    return int(64 // kind.bit_width) if listed and pa.types.is_integer(kind) else 1
