"""A table as a row of blocks, each of which can be read by itself."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

T = TypeVar("T")

_REQUESTS = 16


class Table(ABC):
    """Rows in blocks. `digest` stands for the content, wherever it is stored.

    `starts` has each block's first row and then the total, and `sizes` each block's bytes once decoded.
    """

    remote = False

    def __init__(self, schema: pa.Schema, counts: ArrayLike, sizes: ArrayLike, digest: str) -> None:
        self.schema, self.digest = schema, digest
        self.starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
        self.sizes = np.array(sizes, dtype=np.int64)
        self.rows = int(self.starts[-1])

    @abstractmethod
    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        """A block's rows in the types of `schema`, or only one column of them. Threads may call it at once."""

    def scan(self, piece: int) -> Iterator[pa.RecordBatch]:
        """All rows in order, without ever decoding much more than `piece` bytes or one small block."""
        return self.in_turn(self.read, range(len(self.sizes)))

    def in_turn(self, fetch: Callable[[int], T], blocks: Iterable[int]) -> Generator[T, None, None]:
        """`fetch` of each block, in order. Several requests to a store are kept under way."""
        if not self.remote:
            yield from map(fetch, blocks)
            return
        with ThreadPoolExecutor(_REQUESTS, "distrain-read") as pool:
            pending: deque[Future[T]] = deque()
            for block in blocks:
                pending.append(pool.submit(fetch, block))
                if len(pending) == _REQUESTS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


class InMemoryTable(Table):
    """Rows that are in memory already."""

    def __init__(self, rows: pa.RecordBatch, digest: str) -> None:
        super().__init__(rows.schema, [len(rows)], [rows.nbytes], digest)
        self._rows = rows

    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        return self._rows if column is None else self._rows.select([column])
