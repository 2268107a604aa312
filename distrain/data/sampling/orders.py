"""The order of an epoch whose rows can all be reached at once, and the draws that a streamed order shares with it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distrain.data.sampling.selection import Selection
from distrain.errors import InputError
from distrain.seeding import Purpose, derive

VERSION = 1  # part of every fingerprint: raise it with any change to which row comes where
_POOL = 100  # batches that are sorted by length together; more would give the same batches in every epoch
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class OrderSpec:
    """All that an order depends on, besides the data. `weights` and `lengths` name columns."""

    selection: Selection
    seed: int = 0
    batch_size: int = 1
    shuffle: bool = False
    weights: str | None = None
    lengths: str | None = None

    def generator(self, *place: int) -> np.random.RandomState:
        # NumPy promises that RandomState, unlike Generator, draws the same numbers in every release.
        return np.random.RandomState(np.random.PCG64(derive(self.seed, Purpose.ORDER, *place)))

    def fingerprint(self, *data: object) -> str:
        """A digest of the rows and of `data`. Settings are left out where resuming compares them anyway."""
        rows = (self.selection.split.rows, self.selection.split.count, self.selection.excluded.tolist())
        if self.selection.only is not None:
            data = (*data, hashlib.sha256(self.selection.only.tobytes()).hexdigest())
        return hashlib.sha256(repr((VERSION, rows, data)).encode()).hexdigest()[:32]

    def group(self, lengths: np.ndarray, places: np.ndarray, epoch: int) -> np.ndarray:
        """Which of some rows goes to each of `places`, so that each batch gets rows of one length.

        Every batch has a quantile of its own, spread evenly over any run of batches. So the lanes of a streamed
        order agree on a batch's length without seeing each other's rows.
        """
        phase = derive(self.seed, Purpose.ORDER, epoch) % 2**32 / 2**32
        quantiles = (places // self.batch_size * _GOLDEN + phase) % 1
        picks = np.empty(len(places), np.int64)
        picks[np.argsort(quantiles, kind="stable")] = np.argsort(lengths, kind="stable")
        return picks


def draw(weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The index under each of `points`, which lie in [0, 1), when the weights are laid end to end over that range."""
    ends = np.cumsum(weights, dtype=np.float64)
    return np.minimum(np.searchsorted(ends, points * ends[-1], side="right"), np.flatnonzero(weights)[-1])


def check_weights(weights: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(bad):
        problem = f"{name} is {weights[bad[0]]:g} at index {ids[bad[0]]}"
        raise InputError(f"data.weights: {problem}; a weight must be finite and at least 0")
    return weights


def require_weight(total: float, name: str) -> None:
    if not total:
        raise InputError(f"data.weights: {name} is 0 for every training row, so none could be drawn")


class Order:
    """The order of all rows in every epoch. `measure` gives a named column as one number for each stored row."""

    def __init__(self, spec: OrderSpec, measure: Callable[[str], np.ndarray]) -> None:
        self._spec, self._measure = spec, measure
        self._latest: tuple[int, np.ndarray] | None = None

    def ids(self, epoch: int) -> np.ndarray:
        """The row at each place."""
        if not self._spec.shuffle:
            return self._kept
        latest = self._latest  # replaced, never changed, as threads share it
        if latest is None or latest[0] != epoch:
            latest = self._latest = epoch, self._shuffled(epoch)
        return latest[1]

    def check(self) -> None:
        """Fail now if the weights or lengths are of no use."""
        if self._spec.weights:
            _ = self._weights
        if self._spec.lengths:
            _ = self._lengths

    def _shuffled(self, epoch: int) -> np.ndarray:
        spec, ids = self._spec, self._kept
        generator = spec.generator(epoch)
        if spec.weights:
            ids = ids[draw(self._weights, (np.arange(len(ids)) + generator.random_sample()) / len(ids))]
        ids = generator.permutation(ids)
        if spec.lengths:
            for start in range(0, len(ids), _POOL * spec.batch_size):
                pool = ids[start : start + _POOL * spec.batch_size]
                pool[:] = pool[spec.group(self._lengths[pool], np.arange(start, start + len(pool)), epoch)]
        return ids

    @cached_property
    def _kept(self) -> np.ndarray:
        return self._spec.selection.between(0, self._spec.selection.split.rows)

    @cached_property
    def _weights(self) -> np.ndarray:
        name = str(self._spec.weights)
        weights = check_weights(self._measure(name)[self._kept], self._kept, name)
        require_weight(weights.max(), name)
        return weights

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self._measure(str(self._spec.lengths))
