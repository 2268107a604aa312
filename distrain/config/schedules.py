"""Reads the settings that vary over a run: curves and the accumulation schedule."""

from collections.abc import Mapping
from typing import Any

from distrain.config.schema import Place, describe, is_number, read_float, read_int, read_mapping
from distrain.errors import suggest
from distrain.schedule.curves import ONE_ENDED, TWO_ENDED, Curve

SHAPES = (*TWO_ENDED, *ONE_ENDED)


def read_curve(value: Any, place: Place, options: tuple[str, ...] = ("warmup",)) -> Curve:
    if not isinstance(value, Mapping):
        number = read_float(value, place)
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
    first, last = (read_float(end, at) for end in ends)
    if shape == "exponential" and first * last <= 0:
        at.fail("the ends must have the same sign, and neither may be 0")
    warmup = read_float(value.get("warmup", 0), place / "warmup")
    if warmup < 0 or (warmup >= 1 and not warmup.is_integer()):
        (place / "warmup").fail(f"it is {warmup:g}; give a whole number of steps, or a share of the run below 1")
    in_validation = None if value.get("eval") is None else read_float(value["eval"], place / "eval")
    return Curve(shape, first, last, int(warmup) if warmup.is_integer() else warmup, in_validation)


def read_params(value: Any, place: Place) -> dict[str, Curve]:
    items = read_mapping(value, place).items()
    return {str(name): read_curve(item, place / name, ("warmup", "eval")) for name, item in items}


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
    return {read_int(epoch, place): read_int(schedule[epoch], place) for epoch in sorted(schedule)}
