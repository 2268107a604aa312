"""Which of the stored rows are used: a seeded share is held out for validation, and some may be excluded."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from distrain.data.retries import retrying
from distrain.errors import InputError
from distrain.seeding import Purpose, derive
from distrain.storage import Location


@dataclass(frozen=True)
class Split:
    """Cuts `rows` into `count` even stretches and holds out one seeded row of each.

    So the share is exact, sorted data is sampled evenly, and no list of rows has to be kept.
    """

    rows: int
    count: int = 0
    seed: int = 0

    def __repr__(self) -> str:
        """The stored format: this text is part of a run's data fingerprint."""
        return f"Split(rows={self.rows!r}, count={self.count!r}, seed={self.seed!r})"

    def ids(self, ranks: np.ndarray) -> np.ndarray:
        """The held-out rows with these ranks among them."""
        first, after = self._edge(ranks), self._edge(ranks + 1)
        mixed = ranks.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive(self.seed, Purpose.SPLIT))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return first + (mixed >> np.uint64(11)).astype(np.int64) % np.maximum(1, after - first)

    def before(self, ids: np.ndarray) -> np.ndarray:
        """How many held-out rows precede each of these."""
        if not self.count:
            return np.zeros_like(ids)
        # Floats find the stretch to within one; the held-out rows around it then settle the count.
        low = np.maximum(0, (ids * (self.count / self.rows)).astype(np.int64) - 1)
        return low + sum(self.ids(low + step) < ids for step in range(4))

    def between(self, start: int, stop: int) -> np.ndarray:
        if not self.count:
            return np.zeros(0, np.int64)
        return self.ids(np.arange(*self.before(np.array([start, stop]))))

    def _edge(self, ranks: np.ndarray) -> np.ndarray:
        whole, rest = divmod(self.rows, self.count)  # ranks * rows could overflow
        return ranks * whole + ranks * rest // self.count


@dataclass(frozen=True)
class Selection:
    """The rows that are neither held out nor `excluded`, which is sorted and holds no held-out row.

    With `held_out`, it is the held-out rows instead. `only` narrows either to some of them, in ascending order.
    """

    split: Split
    excluded: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    held_out: bool = False
    only: np.ndarray | None = None

    @classmethod
    def without(cls, split: Split, excluded: np.ndarray) -> "Selection":
        return cls(split, excluded[split.before(excluded) == split.before(excluded + 1)])

    @property
    def rows(self) -> int:
        if self.only is not None:
            return len(self.only)
        return self.split.count if self.held_out else self.split.rows - self.split.count - len(self.excluded)

    def before(self, ids: np.ndarray) -> np.ndarray:
        """How many of its rows precede each of these. A table's held-out rows are a table of their own by now."""
        assert not self.held_out and self.only is None
        return ids - self.split.before(ids) - np.searchsorted(self.excluded, ids)

    def between(self, start: int, stop: int) -> np.ndarray:
        if self.only is not None:
            return self.only[slice(*np.searchsorted(self.only, [start, stop]))]
        if self.held_out:
            return self.split.between(start, stop)
        if self.rows == self.split.rows:
            return np.arange(start, stop)
        low, high = np.searchsorted(self.excluded, [start, stop])
        kept = np.ones(stop - start, bool)
        kept[self.split.between(start, stop) - start] = kept[self.excluded[low:high] - start] = False
        return np.flatnonzero(kept) + start


def split_of(rows: int, valid: object, seed: int) -> Split:
    if not isinstance(valid, float):
        return Split(rows)
    count = max(1, round(rows * valid))
    if count >= rows:
        raise InputError(f"data.valid: holding out {valid:g} of {rows} rows leaves none to train on")
    return Split(rows, count, seed)


def read_excluded(path: str | None, rows: int, source: str | None = None, sources: Sequence[str] = ()) -> np.ndarray:
    """The rows that a `skip_batches.json` names, sorted. In a mixture of `sources`, those of one `source`."""
    if path is None:
        return np.zeros(0, np.int64)
    try:
        skips = json.loads(retrying(f"data.exclude: {path}", Location(path).read))
        named = [_parsed(row) for skip in skips for row in skip["rows"]] if isinstance(skips, list) else None
    except (ValueError, TypeError, KeyError, RecursionError):
        named = None
    if named is None:
        raise InputError(f'data.exclude: {path} is not a skip_batches.json, a JSON list such as [{{"rows": [3, 4]}}]')
    for name, row in named:
        if name not in sources and (sources or name is not None):
            shown = row if name is None else f"{name}:{row}"
            known = f"rows here are named as in {sources[0]}:3" if sources else "this data is no mixture"
            raise InputError(f"data.exclude: {path} names row {shown}, but {known}; was it for other data?")
        if name == source and not 0 <= row < rows:
            has = f"{source or 'the data'} has {rows}"
            raise InputError(f"data.exclude: {path} names row {row}, but {has}; was it for other data?")
    return np.unique(np.array([row for name, row in named if name == source], np.int64))


def _parsed(row: object) -> tuple[str | None, int]:
    """A row's source, if it is a mixture's, and its index."""
    if type(row) is int:
        return None, row
    if isinstance(row, str) and (found := re.fullmatch(r"(.*):([0-9]+)", row)):
        return found[1], int(found[2])
    raise ValueError(row)
