"""The interfaces between the stages of data: a sampler names rows, a table's rows are gathered, a source batches."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from distrain.schedule.plan import Extent, MicroBatch

RowId = int | str  # an index into the data; in a mixture, "source:index"

# The rows at some places of an epoch's order. The last argument says whether later places will be wanted too.
Gather = Callable[[int, np.ndarray, bool], pa.RecordBatch]


class Ordered(Protocol):
    """Rows in an order that depends on the config, the data and the epoch, and on nothing else."""

    @property
    def rows(self) -> int:
        """Places in one epoch's order."""

    @property
    def fingerprint(self) -> str:
        """Changes when the data or the version of its order does, but not when the data is moved."""

    def ids(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """The `RowId` at each place."""


class TableRows(Ordered, Protocol):
    """An ordered table, with the columns of `schema`. `row_bytes` is a generous size for a row in a batch."""

    schema: pa.Schema
    row_bytes: float
    readers: int  # the threads that it needs to read ahead; none if it is in memory

    def open(self, readers: Executor) -> Gather:
        """One reading, which is quickest if it asks for places in ascending order."""


class ShortBatch(NamedTuple):
    """A micro-batch from which rows were dropped, with the number that are left. With none left, `batch` is None."""

    batch: Any
    rows: int


class Source(Protocol):
    """What the engine asks of any data."""

    rows: int
    extent: Extent
    fingerprint: str

    def row_ids(self, epoch: int, start: int, stop: int) -> list[RowId]:
        """The rows at places `start` to `stop`. Only the training set is asked."""

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        """One batch on the CPU for each micro-batch, in order. It may look ahead in `wanted`, which may be very long.

        One that has lost rows comes as a `ShortBatch`.
        Several readings may be open at once. Closing one ends its threads and processes.
        """
