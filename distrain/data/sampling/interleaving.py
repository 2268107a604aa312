"""One order made of several streams of rows: a mixture's sources, or the buckets of batches by a budget."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from distrain.data.source import Ordered

Stream = TypeVar("Stream", bound=Ordered)


class Sampler(Protocol):
    def locate(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stream of each place, and which of that stream's draws it is, counted from the start of the run."""


class Concatenation:
    """The sampler that takes each stream's rows once, one stream after another."""

    def __init__(self, rows: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *rows])

    def locate(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        streams = self._starts.searchsorted(places, side="right") - 1
        return streams, places - self._starts[streams]


class Draw(NamedTuple):
    """Some `places` in one stream's order for its own `epoch`, which is its pass, and `where` they were asked for."""

    stream: int
    epoch: int
    places: np.ndarray
    where: np.ndarray


class Interleaving(Generic[Stream]):
    """The streams, by their numbers in the sampler. `names` has the source of each, if they are a mixture's."""

    def __init__(self, streams: dict[int, Stream], names: dict[int, str | None], sampler: Sampler, rows: int) -> None:
        self.streams, self._names, self._sampler, self.rows = streams, names, sampler, rows
        parts = [(number, names[number], stream.fingerprint) for number, stream in streams.items()]
        self.fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def draws(self, epoch: int, places: np.ndarray) -> Iterator[Draw]:
        """Each stream's passes come in ascending order. Validation, whose epoch is -1, makes only one."""
        streams, draws = self._sampler.locate(epoch, places)
        for stream in np.unique(streams).tolist():
            where = np.flatnonzero(streams == stream)
            passes, own = np.divmod(draws[where], self.streams[stream].rows)
            for number in np.unique(passes).tolist():
                chosen = passes == number
                yield Draw(stream, number if epoch >= 0 else epoch, own[chosen], where[chosen])

    def ids(self, epoch: int, places: np.ndarray) -> np.ndarray:
        found = np.empty(len(places), object)
        for draw in self.draws(epoch, places):
            ids, name = self.streams[draw.stream].ids(draw.epoch, draw.places).tolist(), self._names[draw.stream]
            found[draw.where] = ids if name is None else [f"{name}:{index}" for index in ids]
        return found
