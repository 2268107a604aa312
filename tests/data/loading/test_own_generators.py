import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from distrain.seeding import OwnGenerators

MAKERS = {
    "Random": random.Random,
    "Generator": np.random.default_rng,
    "Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "torch": lambda seed: torch.Generator().manual_seed(random.getrandbits(32) if seed is None else seed),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator).item()
    return generator.gauss() if isinstance(generator, random.Random) else generator.normal()  # these keep a spare one


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_own_generators_follow_the_seed_and_stay_alike_only_if_they_were(make):
    def draws(seed):
        image, mask, other, unseeded = generators = [make(1), make(1), make(2), make(None)]
        own = OwnGenerators(SimpleNamespace(steps=[{"image": image}, (mask, other)], last=unseeded))
        draw(image)
        own.seed(seed)
        return [draw(generator) for generator in generators]

    image, mask, *others = draws(5)
    assert image == mask and draws(5) == [image, mask, *others]
    assert len({image, *others, *draws(6)}) == 6


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_held_generators_go_on_as_if_nothing_had_been_drawn(make):
    generator, untouched = make(3), make(3)
    with (own := OwnGenerators([generator])).held():
        own.seed(1)
        draw(generator)
    assert draw(generator) == draw(untouched)


def test_the_global_generators_are_nobodys_own():
    assert not OwnGenerators([random.random, np.random.rand, torch.default_generator, random.SystemRandom()])
