"""Calls what the user names in the `data` section: a data set's builder, `map`, `collate` and `transform`."""

import inspect
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from distrain.config.references import Use
from distrain.data.loading import stand_ins
from distrain.data.loading.generators import Generators, seeded_entropy
from distrain.seeding import Purpose, derive, seed_globals


@contextmanager
def building(seed: int) -> Iterator[None]:
    """Seed the global generators for a builder. They are put back, as building happens whenever it is first needed."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_globals(derive(seed, Purpose.BUILD))
    try:
        with seeded_entropy(derive(seed, Purpose.BUILD)):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def build(use: Use, seed: int, key: str = "data.train") -> Any:
    """Build it, the same each time and in each process, even if it draws from a generator among the user's globals.

    For a validation set that generator is seeded, or a builder that makes both sets would make the same rows twice.
    """
    generators = Generators(use.load())
    with building(seed), ExitStack() as stack:
        generators.hold(stack)
        if key != "data.train":
            generators.seed(derive(seed, Purpose.BUILD, zlib.crc32(key.encode())))
        return use.build()


def check_function(use: Use) -> Use:
    """Check the arguments of `map`, `collate` or `transform`, and make those annotated `Path` absolute."""
    if stand_ins.ARGUMENT in use.args:  # which it was given only after its check
        return use
    target = use.load()
    if isinstance(target, type):
        return use.checked()
    if not asks_for_phase(target):
        return use.checked(1)
    checked = replace(use, args=use.args | {"training": True}).checked(1)
    return replace(use, args={name: checked.args[name] for name in use.args})


def bind(use: Use, seed: int, training: bool) -> Callable[[Any], Any]:
    """A function of one argument. A class is built with the config's arguments; a function gets them on each call."""
    if stand_ins.ARGUMENT in use.args:
        arguments = dict(use.args)
        rows = arguments.pop(stand_ins.ARGUMENT)
        function = bind(replace(use, args=arguments), seed, training)
        return stand_ins.WithStandIns(function, rows, partial(_drawing_alike, function))
    target = use.load()
    if isinstance(target, type):
        target, arguments = build(use, seed), {}
    else:
        target, arguments = use.build() if use.given else target, _arguments(use, target)
    return partial(target, **arguments | ({"training": training} if asks_for_phase(target) else {}))


@contextmanager
def _drawing_alike(function: Callable[[Any], Any]) -> Iterator[None]:
    """Each time within one seeded piece of work, the function draws the same numbers."""
    with building(torch.initial_seed()), ExitStack() as stack:
        Generators(function).hold(stack)
        yield


def _arguments(use: Use, target: Callable[..., Any]) -> dict[str, Any]:
    """The arguments as `Use.build` would pass them, worked out once."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__annotations__ = getattr(target, "__annotations__", {})
    collect.__wrapped__ = target  # type: ignore[attr-defined]
    return dict(replace(use, use=collect).build())


def asks_for_phase(target: Any) -> bool:
    try:
        return "training" in inspect.signature(getattr(target, "forward", target)).parameters
    except (ValueError, TypeError):  # written in C
        return False
