"""Batches by a budget: rows of about one length form a bucket, and each batch comes from one bucket. Arithmetic only.

Every epoch has the same buckets, and so the same number of batches. Their order, and which rows share one, change.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

MAX_SLACK = 0.05  # of a batch's budget: what a bucket may waste, beyond the best choice, in order to be wider


class Histogram(NamedTuple):
    """A source's distinct lengths, ascending, and how many of its rows have each."""

    lengths: np.ndarray
    counts: np.ndarray


class Bucket(NamedTuple):
    """Rows that are no longer than `longest`, and longer than the bucket before. `rows` is an epoch's, by source."""

    longest: float
    batches: int
    rows: tuple[int, ...]


class _Epoch(NamedTuple):
    buckets: np.ndarray  # of each batch
    firsts: np.ndarray  # each batch's first row among its bucket's
    edges: np.ndarray  # the place at which each batch begins, and then the total


@dataclass(frozen=True)
class Buckets:
    """A sampler whose batches have rows x longest of at most `total`. Its streams are each bucket's sources."""

    total: int
    buckets: tuple[Bucket, ...]
    seed: int = 0

    @cached_property
    def rows(self) -> int:
        return sum(sum(bucket.rows) for bucket in self.buckets)

    @cached_property
    def batches(self) -> int:
        return sum(bucket.batches for bucket in self.buckets)

    def bucket_of(self, lengths: np.ndarray) -> np.ndarray:
        return np.searchsorted([bucket.longest for bucket in self.buckets], lengths)

    def edge(self, epoch: int, batch: int) -> int:
        """The place at which a batch begins."""
        return int(_arrange(self, epoch).edges[batch])

    def batch_at(self, epoch: int, place: int) -> int:
        """The number of batches that end at or before a place."""
        return int(_arrange(self, epoch).edges.searchsorted(place, side="right")) - 1

    def cut(self, epoch: int, start: int, stop: int, size: int) -> list[int]:
        """The edges of the micro-batches of some whole batches. Each has rows x longest within `size`, or one row.

        A batch is cut into a multiple of `total` / `size` even pieces, so that as many workers get equal shares.
        """
        arranged, ways, edges = _arrange(self, epoch), math.ceil(self.total / size), [start]
        for batch in range(self.batch_at(epoch, start), self.batch_at(epoch, stop)):
            first, rows = edges[-1], int(arranged.edges[batch + 1]) - edges[-1]
            fewest = math.ceil(rows / _rows_within(size, self.buckets[arranged.buckets[batch]].longest))
            pieces = min(math.ceil(fewest / ways) * ways, rows)
            edges += [first + rows * piece // pieces for piece in range(1, pieces + 1)]
        return edges

    def locate(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stream of each place, and which of that stream's draws it is. A bucket's sources take even turns."""
        arranged = _arrange(self, epoch)
        batches = arranged.edges.searchsorted(places, side="right") - 1
        buckets = arranged.buckets[batches]
        ranks = arranged.firsts[batches] + places - arranged.edges[batches]
        rows = np.array([bucket.rows for bucket in self.buckets])[buckets]
        streams, draws = np.full_like(places, -1), np.empty_like(places)
        for source, (own, before, after) in enumerate(_turns(rows, ranks)):
            is_own = (after > before) & (streams < 0)
            streams[is_own] = buckets[is_own] * rows.shape[1] + source
            draws[is_own] = (max(epoch, 0) * own + before)[is_own]
        return streams, draws

    def drawn(self, epoch: int, place: int) -> list[int]:
        """How many rows each source has given up to `place`, which is where a batch begins or ends."""
        arranged, batches = _arrange(self, epoch), self.batch_at(epoch, place)
        ranks = np.bincount(arranged.buckets[:batches], np.diff(arranged.edges[: batches + 1]), len(self.buckets))
        rows = np.array([bucket.rows for bucket in self.buckets])
        return [int(epoch * own.sum() + before.sum()) for own, before, _ in _turns(rows, ranks.astype(np.int64))]


def _turns(rows: np.ndarray, ranks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Deals a bucket's places out evenly: each source takes its share of those that the earlier sources left.

    `ranks[i]` is a place within a bucket whose sources have `rows[i]`. For each source in turn, this gives its rows,
    and how many of them it has given before that place and after it.
    """
    left = rows.sum(axis=1)
    for own in rows.T:
        before, after = ((ranks + step) * own // np.maximum(left, 1) for step in (0, 1))
        yield own, before, after
        ranks, left = ranks - before, left - own


@lru_cache(maxsize=8)
def _arrange(buckets: Buckets, epoch: int) -> _Epoch:
    """Each bucket's batches are spread evenly over the epoch, at seeded times. Validation takes them in order."""
    counts = np.array([bucket.batches for bucket in buckets.buckets])
    owners = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    if epoch >= 0:
        jitter = np.random.RandomState(np.random.PCG64([buckets.seed, epoch])).random_sample(len(owners))
        order = np.argsort((numbers + jitter) / counts[owners], kind="stable")
        owners, numbers = owners[order], numbers[order]
    rows = np.array([sum(bucket.rows) for bucket in buckets.buckets])[owners]
    firsts, ends = ((numbers + step) * rows // counts[owners] for step in (0, 1))
    return _Epoch(owners, firsts, np.concatenate([[0], np.cumsum(ends - firsts)]))


def _rows_within(budget: int, longest: float) -> int:
    return max(1, int(budget // longest))


def form_buckets(total: int, histograms: Sequence[Histogram], passes: Sequence[float], seed: int) -> Buckets:
    """The buckets for some sources, of each of which an epoch takes that many `passes`. Lengths are above 0."""
    lengths, where = np.unique(np.concatenate([each.lengths for each in histograms]), return_inverse=True)
    counts = np.bincount(where, np.concatenate([each.counts * n for each, n in zip(histograms, passes, strict=True)]))
    tops = _longest_of_each_bucket(total, lengths[::-1], counts[::-1])[::-1]
    stored = [np.bincount(np.searchsorted(tops, each.lengths), each.counts, len(tops)) for each in histograms]
    # However rare a source's rows of some length are, they must come up.
    drawn = [np.maximum(np.rint(own * n), own > 0).astype(np.int64) for own, n in zip(stored, passes, strict=True)]
    buckets = [
        Bucket(top, math.ceil(sum(rows) / _rows_within(total, top)), tuple(rows))
        for top, rows in zip(tops, np.transpose(drawn).tolist(), strict=True)
    ]
    return Buckets(total, tuple(buckets), seed)


def _longest_of_each_bucket(total: int, lengths: np.ndarray, counts: np.ndarray) -> list[float]:
    """From the longest rows down, each bucket is the widest that fills its batches nearly as well as any would."""
    tops = []
    while len(lengths):
        tops.append(float(lengths[0]))
        per_batch = _rows_within(total, tops[-1])
        rows, used = np.cumsum(counts), np.cumsum(counts * lengths)
        fill = used / (np.ceil(rows / per_batch) * per_batch * tops[-1])
        fill[rows <= per_batch] = 0  # a bucket of one batch would give the same batch in every epoch
        taken = np.flatnonzero(fill >= fill.max() - MAX_SLACK)[-1] + 1
        lengths, counts = lengths[taken:], counts[taken:]
    return tops
