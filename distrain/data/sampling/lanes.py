"""The order of an epoch over a table that is too large to hold. Arithmetic only: nothing here reads a row.

The table is cut into a fixed number of stretches, one for each lane. A lane goes through its stretch's blocks in a
seeded order, a window of them at a time, and shuffles the rows of each window. Every batch takes its first few rows
from lane 0, the next few from lane 1, and so on. So a batch spans the whole table however that is sorted, while a
worker, whose micro-batch is the same slice of every batch, needs only the lanes under that slice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.table import Table
from distrain.data.sampling.orders import OrderSpec, draw
from distrain.schedule.plan import ceil_div


class Window(NamedTuple):
    """The blocks that a lane has in memory, and shuffles, at one time."""

    epoch: int
    lane: int
    number: int


class Located(NamedTuple):
    """Some places, sorted by window: those from `bounds[k]` to `bounds[k + 1]` lie in `windows[k]`."""

    windows: list[Window]
    bounds: list[int]
    rows: np.ndarray  # each one's row in its window
    order: np.ndarray  # where each one was before the sorting


@dataclass(frozen=True)
class _Visits:
    """What an epoch takes from each block, in stored order.

    A block whose rows are drawn more often than it has rows is visited several times, or its lane would dwell on it.
    """

    blocks: np.ndarray
    turns: np.ndarray  # which visit to its block each is
    starts: np.ndarray  # rows drawn before each visit, and then the total
    drawn: np.ndarray  # by block
    repeats: np.ndarray  # by block


@dataclass(frozen=True)
class _Lane:
    visits: np.ndarray  # in the order in which it makes them
    spans: np.ndarray  # the range of each visit's rows that falls to this lane
    cuts: np.ndarray  # the visit at which each window begins, and then their number
    starts: np.ndarray  # the lane's rows before each window, and then their number


class Lanes:
    """The order of a streamed table in every epoch. A stored order is one lane, unshuffled.

    `weights` is the sum for each block, if rows are drawn by weight.
    """

    def __init__(self, table: Table, spec: OrderSpec, budget: Budget, weights: np.ndarray | None = None) -> None:
        self.table, self.spec, self.weights = table, spec, weights
        self.count = (budget.lanes(table) or 16) if spec.shuffle else 1
        self.room = budget.window(max(self.count, 16))
        self.period = spec.batch_size * ceil_div(self.count, spec.batch_size)
        self.edges = np.array([lane * self.period // self.count for lane in range(self.count + 1)])
        self.widths = np.diff(self.edges)
        self._recent: dict[int, EpochOrder] = {}

    def epoch(self, number: int) -> "EpochOrder":
        recent = self._recent  # replaced, never changed, as threads share it
        if number not in recent:
            recent = {key: recent[key] for key in list(recent)[-1:]} | {number: EpochOrder(self, number)}
            self._recent = recent
        return recent[number]


class EpochOrder:
    def __init__(self, lanes: Lanes, number: int) -> None:
        self._table, self._spec, self._weights, self._number = lanes.table, lanes.spec, lanes.weights, number
        self._count, self._room, self._period = lanes.count, lanes.room, lanes.period
        self._edges, self._widths = lanes.edges, lanes.widths
        self._lanes: dict[int, _Lane] = {}

    def locate(self, places: np.ndarray) -> Located:
        rounds, offsets = np.divmod(places, self._period)
        owners = np.searchsorted(self._edges, offsets, side="right") - 1
        # Numbering the rows lane after lane lets one search place them all.
        numbers = self._stretches[owners, 0] + rounds * self._widths[owners] + offsets - self._edges[owners]
        order = np.argsort(numbers, kind="stable")
        numbers, (starts, names) = numbers[order], self._index
        found = np.searchsorted(starts, numbers, side="right") - 1
        firsts = np.flatnonzero(np.diff(found, prepend=-1))
        windows = [Window(self._number, lane, number) for lane, number in names[found[firsts]].tolist()]
        return Located(windows, [*firsts.tolist(), len(places)], numbers - starts[found], order)

    def windows(self, lane: int) -> int:
        return len(self._lane(lane).cuts) - 1

    def blocks(self, window: Window) -> list[int]:
        lane = self._lane(window.lane)
        return self._visits.blocks[lane.visits[lane.cuts[window.number] : lane.cuts[window.number + 1]]].tolist()

    def arrange(self, window: Window, measure: Callable[[str], np.ndarray]) -> np.ndarray:
        """The window's rows in order, as positions in its blocks laid end to end.

        `measure` gives a named column of those blocks as one number for each row.
        """
        spec, lane, visits, starts = self._spec, self._lane(window.lane), self._visits, self._table.starts
        weights = measure(spec.weights) if spec.weights else None
        pieces, offset = [], 0
        for index in range(lane.cuts[window.number], lane.cuts[window.number + 1]):
            visit = lane.visits[index]
            block = int(visits.blocks[visit])
            rows = spec.selection.between(starts[block], starts[block + 1]) + (offset - starts[block])
            if weights is not None:
                points = np.arange(visits.turns[visit], visits.drawn[block], visits.repeats[block])
                phase = spec.generator(self._number, 1, block).random_sample()
                rows = rows[draw(weights[rows], (points + phase) / visits.drawn[block])]
            pieces.append(rows[slice(*lane.spans[index])])
            offset += starts[block + 1] - starts[block]
        rows = np.concatenate(pieces)
        if spec.shuffle:
            spec.generator(self._number, 2, window.lane, window.number).shuffle(rows)
        if spec.lengths:
            rounds, offsets = np.divmod(lane.starts[window.number] + np.arange(len(rows)), self._widths[window.lane])
            places = rounds * self._period + self._edges[window.lane] + offsets
            rows = rows[spec.group(measure(spec.lengths)[rows], places, self._number)]
        return rows

    @cached_property
    def _visits(self) -> _Visits:
        selection = self._spec.selection
        drawn = np.diff(selection.before(self._table.starts))
        if self._weights is not None:  # evenly spaced points over the weights: a block gets its due to within a row
            ends = np.cumsum(self._weights)
            phase = self._spec.generator(self._number, 3).random_sample()
            ends = np.minimum(np.floor(ends / ends[-1] * selection.rows + phase), selection.rows)
            drawn = np.diff(ends, prepend=0).astype(np.int64)
        repeats = -(-drawn // np.diff(self._table.starts))
        blocks = np.repeat(np.arange(len(drawn)), repeats)
        turns = np.arange(len(blocks)) - (np.cumsum(repeats) - repeats)[blocks]
        counts = -((turns - drawn[blocks]) // repeats[blocks])
        return _Visits(blocks, turns, np.concatenate([[0], np.cumsum(counts)]), drawn, repeats)

    @cached_property
    def _stretches(self) -> np.ndarray:
        """The range of the epoch's draws that each lane has."""
        rounds, rest = divmod(self._spec.selection.rows, self._period)
        quotas = rounds * self._widths + np.clip(rest - self._edges[:-1], 0, self._widths)
        # With its bits reversed, a run of lanes is spread evenly over the table: a micro-batch is mixed as well.
        bits = self._count.bit_length() - 1
        reverse = np.array([int(f"{lane:0{bits}b}"[::-1], 2) for lane in range(self._count)])
        ranks = reverse ^ self._spec.generator(self._number, 4).randint(self._count)
        ends = np.cumsum(quotas[np.argsort(ranks)])[ranks]
        return np.column_stack([ends - quotas, ends])

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of each window's first row, in ascending order, and that window's lane and number."""
        lanes = np.argsort(self._stretches[:, 0], kind="stable").tolist()
        starts = np.concatenate([self._stretches[lane, 0] + self._lane(lane).starts[:-1] for lane in lanes])
        counts = [self.windows(lane) for lane in lanes]
        numbers = np.concatenate([np.arange(count) for count in counts])
        return starts, np.column_stack([np.repeat(lanes, counts), numbers]).astype(np.int32)

    def _lane(self, lane: int) -> _Lane:
        if lane not in self._lanes:
            (low, high), starts = self._stretches[lane], self._visits.starts
            visits = np.arange(starts.searchsorted(low, side="right") - 1, starts.searchsorted(high))
            visits = visits if low < high else visits[:0]
            if self._spec.shuffle:
                self._spec.generator(self._number, 5, lane).shuffle(visits)
            spans = np.column_stack([starts[visits], starts[visits + 1]]).clip(low, high) - starts[visits, None]
            cuts: list[int] = []
            used = 0
            for index, size in enumerate(self._table.sizes[self._visits.blocks[visits]].tolist()):
                if not cuts or used + size > self._room:
                    cuts.append(index)
                    used = 0
                used += size
            bounds = np.array([*cuts, len(visits)])
            rows = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])
            self._lanes[lane] = _Lane(visits, spans, bounds, rows[bounds])
        return self._lanes[lane]
