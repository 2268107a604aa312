"""What the engine asks of any data."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, Protocol

from distrain.schedule.plan import MicroBatch


class ShortBatch(NamedTuple):
    """A micro-batch from which rows were dropped, with the number that are left. With none left, `batch` is None."""

    batch: Any
    rows: int


class Source(Protocol):
    """Rows in an order that depends on the config, the data and the epoch, and on nothing else."""

    @property
    def rows(self) -> int:
        """The number of places in one epoch's order."""

    @property
    def fingerprint(self) -> str:
        """A digest that changes when the data or the version of its order does, but not when the data is moved."""

    def row_ids(self, epoch: int, start: int, stop: int) -> list[int]:
        """Indices into the data of the rows at places `start` to `stop`. Only the training set is asked."""

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        """One batch on the CPU for each micro-batch, in order. It may look ahead in `wanted`, which may be very long.

        One that has lost rows comes as a `ShortBatch`.
        Several readings may be open at once. Closing one ends its threads and processes.
        """
