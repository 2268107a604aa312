"""Which rows each step takes, and which worker takes each of its micro-batches. Arithmetic only."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


class Step(NamedTuple):
    """One step's rows: the places `start` to `stop` in an epoch's order. `index` and `epoch` count from 0."""

    index: int  # type: ignore[assignment]
    epoch: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class MicroBatch(NamedTuple):
    """The `part`th piece of a step: places `start` to `stop` in the epoch's order.

    A validation pass is one step with `step` -1 and `epoch` -1, so it draws the same numbers every time.
    """

    step: int
    part: int
    epoch: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def deal(step: Step, size: int, rank: int, workers: int) -> list[MicroBatch]:
    """One worker's share of a step: the step is cut in order, and the kth piece goes to worker k mod N."""
    index, epoch, start, stop = step
    return [
        MicroBatch(index, (first - start) // size, epoch, first, min(first + size, stop))
        for first in range(start + rank * size, stop, workers * size)
    ]


def whole_set(rows: int) -> Step:
    """A pass over a validation set."""
    return Step(-1, -1, 0, rows)


@dataclass(frozen=True)
class Plan:
    """The steps of a run over `rows` rows. `accumulate` maps the epoch where a factor starts to that factor."""

    rows: int
    batch_size: int
    accumulate: Mapping[int, int]
    drop_last: bool = False
    epochs: int | None = None
    steps: int | None = None

    @property
    def epoch_rows(self) -> int:
        return self.rows - self.rows % self.batch_size if self.drop_last else self.rows

    @property
    def length(self) -> int:
        """Steps in the whole run."""
        by_epochs = None if self.epochs is None else self.steps_before(self.epochs)
        return min(limit for limit in (by_epochs, self.steps) if limit is not None)

    def factor(self, epoch: int) -> int:
        begun = [first for first in self.accumulate if first <= epoch]
        return self.accumulate[max(begun)] if begun else 1

    def steps_in(self, epoch: int) -> int:
        return ceil_div(self.epoch_rows, self.batch_size * self.factor(epoch))

    def steps_before(self, epoch: int) -> int:
        edges = sorted({0, epoch, *(first for first in self.accumulate if first < epoch)})
        return sum((end - first) * self.steps_in(first) for first, end in pairwise(edges))

    def step(self, index: int) -> Step:
        first = max(edge for edge in (0, *self.accumulate) if self.steps_before(edge) <= index)
        epochs, within = divmod(index - self.steps_before(first), self.steps_in(first))
        size = self.batch_size * self.factor(first)
        return Step(index, first + epochs, within * size, min((within + 1) * size, self.epoch_rows))

    def steps_from(self, index: int) -> Iterator[Step]:
        """The rest of the run, after `index` steps."""
        _, epoch, start, _ = self.step(index)
        rows, length = self.epoch_rows, self.length
        while index < length:
            size = self.batch_size * self.factor(epoch)
            for first in range(start, rows, size)[: length - index]:
                yield Step(index, epoch, first, min(first + size, rows))
                index += 1
            epoch, start = epoch + 1, 0
