"""Reads the settings that vary over a run: curves and the accumulation schedule."""

from collections.abc import Mapping
from typing import Any

from distrain.config.decoding import read_value
from distrain.config.schema import Integer, Place, describe, is_number
from distrain.errors import suggest
from distrain.schedule.curves import ONE_ENDED, TWO_ENDED, Curve

SHAPES = (*TWO_ENDED, *ONE_ENDED)


def read_curve(value: Any, place: Place, options: tuple[str, ...] = ("warmup", "cooldown")) -> Curve:
    if not isinstance(value, Mapping):
        number = read_value(float, value, place)
        return Curve("constant", number, number)
    for name in value:
        if name not in (*SHAPES, *options):
            (place / name).fail(f"a curve has no such part; {suggest(name, (*SHAPES, *options))}")
    shapes = [name for name in value if name in SHAPES]
    if len(shapes) != 1:
        place.fail(f"a curve has exactly one of {', '.join(SHAPES)}")
    shape, at = shapes[0], place / shapes[0]
    ends = [value[shape]] * 2 if shape in ONE_ENDED else value[shape]
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        at.fail(f"expected [first, last], not {describe(ends)}")
    first, last = (read_value(float, end, at) for end in ends)
    if shape == "exponential" and first * last <= 0:
        at.fail("the ends must have the same sign, and neither may be 0")
    warmup, cooldown = (_read_span(value.get(name, 0), place / name) for name in ("warmup", "cooldown"))
    in_validation = read_value(float | None, value.get("eval"), place / "eval")
    return Curve(shape, first, last, warmup, in_validation, cooldown)


def _read_span(value: Any, place: Place) -> float:
    span = read_value(float, value, place)
    if span >= 0 and span.is_integer():
        return int(span)
    if not 0 < span < 1:
        place.fail(f"it is {span:g}; give a whole number of steps, or a share of the run below 1")
    return span


def read_param(value: Any, place: Place) -> Curve:
    """A curve of `params`, which may have another value during validation."""
    return read_curve(value, place, ("warmup", "cooldown", "eval"))


def read_accumulate(value: Any, place: Place) -> dict[int, int]:
    """A factor, or {epoch: factor}, as the latter."""
    schedule = value if isinstance(value, Mapping) else {0: value}
    if not schedule:
        place.fail("the schedule is empty; give a factor, or {epoch: factor}")
    for epoch, factor in schedule.items():
        if not is_number(epoch) or epoch < 0 or epoch % 1:
            place.fail(f"an epoch is a whole number from 0, not {describe(epoch)}")
        if not is_number(factor) or factor % 1:
            place.fail(f"the factor for epoch {epoch} is {describe(factor)}; it must be a whole number")
        if factor < 1:
            place.fail(f"the factor for epoch {epoch} is {factor}; it must be at least 1")
    return {
        read_value(Integer, epoch, place): read_value(Integer, schedule[epoch], place) for epoch in sorted(schedule)
    }
