"""Seeds as pure functions of the run's seed and a place in the run.

No key holds a worker's rank, so no generator state needs saving and the number of workers does not matter.
"""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from distrain.objects import reachable

_MASK = 2**64 - 1


class Purpose(IntEnum):
    """What a seed is for. The numbers are part of the stored format: a change would alter resumed runs."""

    BUILD = 1
    ORDER = 2
    ROW = 3
    COLLATE = 4
    FORWARD = 5
    UPDATE = 6
    CALLBACK = 7
    SPLIT = 8
    SEARCH = 9
    OWN = 10
    EPOCH = 11
    ENTROPY = 12
    MAP = 13


def derive(seed: int, purpose: Purpose, *place: int) -> int:
    """A 64-bit seed: each part is stirred in with the SplitMix64 finaliser."""
    mixed = 0
    for part in (seed, purpose, *place):
        mixed = (mixed + part + 0x9E3779B97F4A7C15) & _MASK
        mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
        mixed ^= mixed >> 31
    return mixed


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators, and that of a CUDA device."""
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    # torch.manual_seed visits every backend, which takes some 190 times as long (torch 2.13).
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class OwnGenerators:
    """The generator objects that some objects hold, at any depth, apart from the global ones.

    Those that are in the same state when they are found, as for an image and its mask, keep drawing the same numbers.
    Streams are numbered in the order of finding, since an unseeded generator has another state in each process.
    """

    def __init__(self, *roots: Any) -> None:
        found = {id(each): each for each in map(as_generator, reachable(*roots)) if each is not None}
        self._generators = list(found.values())
        streams: dict[bytes, int] = {}
        self._streams = [streams.setdefault(likeness(each), len(streams)) for each in self._generators]

    def __len__(self) -> int:
        return len(self._generators)

    def seed(self, seed: int) -> None:
        for generator, stream in zip(self._generators, self._streams, strict=True):
            _reseed(generator, derive(seed, Purpose.OWN, stream))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put their states back afterwards."""
        states = self.states()
        try:
            yield
        finally:
            self.load_states(states)

    def states(self) -> list[Any]:
        return [_state(generator) for generator in self._generators]

    def load_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            _restore(generator, state)


_GLOBAL = (random.seed.__self__, np.random.mtrand._rand, torch.default_generator)  # type: ignore[attr-defined]
_KINDS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState, torch.Generator)


def as_generator(item: Any) -> Any:
    """What holds the state of a generator that can be seeded and is not a global one. For all else, None."""
    kind = type(item)  # isinstance would ask a proxy for its __class__
    if not issubclass(kind, _KINDS) or issubclass(kind, random.SystemRandom):
        return None
    if any(item is each for each in (*_GLOBAL, *torch.cuda.default_generators)):
        return None
    return item.bit_generator if issubclass(kind, np.random.Generator) else item


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        _restore(generator, _state(type(generator)(seed)))  # with the sequence that `spawn` draws on
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator._bit_generator, np.random.MT19937):
        generator.seed(seed & 0xFFFFFFFF)
    else:
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False))


def _state(generator: Any) -> Any:
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.__getstate__()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        generator.__setstate__(state)


def likeness(generator: Any) -> bytes:
    """Equal for generators that would draw the same numbers."""
    state = generator.state if isinstance(generator, np.random.BitGenerator) else _state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
