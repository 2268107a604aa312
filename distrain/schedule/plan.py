"""Which rows each step takes, and which worker takes each of its micro-batches. Arithmetic only."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from distrain.schedule.buckets import Buckets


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


class Share(NamedTuple):
    """One source of a mixture: the rows that it holds, and its weight."""

    name: str
    rows: int
    weight: float


class Extent(NamedTuple):
    """What a plan needs to know of the data: an epoch's rows, a mixture's sources, and any buckets of lengths."""

    rows: int
    shares: tuple[Share, ...] = ()
    buckets: "Buckets | None" = None


class Continued(NamedTuple):
    """A mixture's source of `rows`, of which a trunk has `drawn` some, in the order that suited this `share`."""

    name: str
    rows: int
    drawn: int
    share: float


class Start(NamedTuple):
    """Where a plan begins. That of a branch with other data than its trunk's begins `epoch` after `step` steps."""

    step: int = 0
    epoch: int = 0
    sources: tuple[Continued, ...] = ()


FROM_SCRATCH = Start()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cut(step: Step, size: int, buckets: "Buckets | None" = None) -> list[MicroBatch]:
    """A step's micro-batches, in order. Each has `size` rows or, with `buckets`, rows x longest of at most `size`."""
    index, epoch, start, stop = step
    edges = buckets.cut(epoch, start, stop, size) if buckets else [*range(start, stop, size), stop]
    return [MicroBatch(index, part, epoch, *span) for part, span in enumerate(pairwise(edges))]


def deal(step: Step, size: int, rank: int, workers: int, buckets: "Buckets | None" = None) -> list[MicroBatch]:
    """One worker's share of a step: the kth micro-batch goes to worker k mod N."""
    return cut(step, size, buckets)[rank::workers]


def whole_set(rows: int) -> Step:
    """A pass over a validation set."""
    return Step(-1, -1, 0, rows)


@dataclass(frozen=True)
class Plan:
    """The steps of a run over `rows` rows. `accumulate` maps the epoch where a factor starts to that factor.

    A batch is `batch_size` rows, unless there are `buckets`. A step is as many batches as its epoch's factor.
    """

    rows: int
    batch_size: int
    accumulate: Mapping[int, int]
    drop_last: bool = False
    epochs: int | None = None
    steps: int | None = None
    shares: tuple[Share, ...] = ()
    buckets: "Buckets | None" = None
    start: Start = FROM_SCRATCH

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

    @property
    def batches(self) -> int:
        """Batches in an epoch."""
        return self.buckets.batches if self.buckets else ceil_div(self.epoch_rows, self.batch_size)

    def batches_before(self, epoch: int, place: int) -> int:
        """The batches of an epoch that end at or before a place."""
        if place == self.epoch_rows:
            return self.batches
        return self.buckets.batch_at(epoch, place) if self.buckets else place // self.batch_size

    def steps_in(self, epoch: int) -> int:
        return ceil_div(self.batches, self.factor(epoch))

    def stretches_before(self, epoch: int) -> Iterator[tuple[int, int]]:
        """The earlier epochs, as ranges that each have one factor."""
        edges = {self.start.epoch, epoch, *self.accumulate}
        return pairwise(sorted(edge for edge in edges if self.start.epoch <= edge <= epoch))

    def steps_before(self, epoch: int) -> int:
        stretches = self.stretches_before(epoch)
        return self.start.step + sum((end - first) * self.steps_in(first) for first, end in stretches)

    def step(self, index: int) -> Step:
        """The plan's first step stands in for those before its start, whose rows are not at hand."""
        return next(self._steps_from(max(index, self.start.step)))

    def steps_from(self, index: int) -> Iterator[Step]:
        """The rest of the run, after `index` steps."""
        return islice(self._steps_from(index), max(self.length - index, 0))

    def _steps_from(self, index: int) -> Iterator[Step]:
        first = max([self.start.epoch, *(edge for edge in self.accumulate if self.steps_before(edge) <= index)])
        epochs, within = divmod(index - self.steps_before(first), self.steps_in(first))
        rows, batches, size, buckets = self.epoch_rows, self.batches, self.batch_size, self.buckets
        for epoch in count(first + epochs):
            factor = self.factor(epoch)
            for batch in range(within * factor, batches, factor):
                if buckets:
                    start, stop = buckets.edge(epoch, batch), buckets.edge(epoch, min(batch + factor, batches))
                else:
                    start, stop = batch * size, min((batch + factor) * size, rows)
                yield Step(index, epoch, start, stop)
                index += 1
            within = 0
