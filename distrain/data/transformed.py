"""`data.transform` on the batches of a table."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import cached_property, partial
from itertools import tee
from typing import Any

import numpy as np
import torch

from distrain.config.references import Use
from distrain.data.functions import bind
from distrain.data.loaders import load
from distrain.data.moving import map_leaves
from distrain.data.source import Source
from distrain.plan import MicroBatch
from distrain.seeding import Purpose, derive, seed_globals


class TransformedSource:
    def __init__(self, inner: Source, transform: Use, seed: int, training: bool, loaders: int, pin: bool) -> None:
        self.rows, self.fingerprint, self.row_ids = inner.rows, inner.fingerprint, inner.row_ids
        self._inner, self._use, self._seed, self._training = inner, transform, seed, training
        self._loaders, self._pin = loaders, pin

    @cached_property
    def _transform(self) -> Callable[[Any], Any]:
        return bind(self._use, self._seed, self._training)

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        parts, ahead = tee(wanted)
        with closing(self._inner.read(ahead)) as batches:
            # A tensor would be sent to a loader with the whole chunk that it is a slice of; an array goes alone.
            sent = (map_leaves(batch, torch.Tensor.numpy) for batch in batches) if self._loaders else batches
            work = partial(_apply, self._transform, self._seed, bool(self._loaders))
            yield from load(work, zip(parts, sent, strict=True), self._loaders, self._pin)


def _apply(transform: Callable[[Any], Any], seed: int, sent: bool, job: tuple[MicroBatch, Any]) -> Any:
    part, batch = job
    if sent:
        batch = map_leaves(batch, _tensor)
    seed_globals(derive(seed, Purpose.COLLATE, part.step, part.part))
    return transform(batch)


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array)
