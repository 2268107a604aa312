"""Seeds as pure functions of the run's seed and a place in the run.

No key holds a worker's rank, so no generator state needs saving and the number of workers does not matter.
"""

import random
from enum import IntEnum

import numpy as np
import torch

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
