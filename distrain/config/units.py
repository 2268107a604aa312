"""Lengths of time and amounts of memory, as people write them."""

import re
from typing import Any

from distrain.config.decoding import read_value
from distrain.config.schema import Integer, Place, Readable, describe, is_number

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_SECONDS |= {"second": 1, "seconds": 1, "minute": 60, "minutes": 60, "hour": 3600, "hours": 3600}
_SECONDS |= {"day": 86400, "days": 86400}
_BYTES = {"b": 1} | {f"{letter}b": 1000 ** (power + 1) for power, letter in enumerate("kmgt")}
_BYTES |= {f"{letter}ib": 1024 ** (power + 1) for power, letter in enumerate("kmgt")}
_AMOUNT = r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([a-z]+)\s*"


def _total(value: Any, units: dict[str, Any], place: Place, example: str) -> float:
    """A bare number, or the sum of amounts with units, as in 1h30min."""
    if is_number(value):
        total = read_value(float, value, place)
    else:
        is_amounts = isinstance(value, str) and len(value) < 100 and re.fullmatch(f"(?:{_AMOUNT})+", value.lower())
        parts = re.findall(_AMOUNT, value.lower()) if is_amounts else []
        if not parts or any(unit not in units for _, unit in parts):
            place.fail(f"expected {example}, not {describe(value)}")
        total = sum(float(amount) * units[unit] for amount, unit in parts)
    if total <= 0:
        place.fail(f"it is {value}; it must be more than 0")
    return total


class Duration(float, Readable):
    """Seconds."""

    KIND = "time"

    @classmethod
    def read(cls, value: Any, place: Place) -> "Duration":
        seconds = _total(value, _SECONDS, place, "a time such as 90s, 10min or 1h30min")
        if not 1e-6 <= seconds < 1e15:  # or it could not be stored and read back
            place.fail(f"it is {seconds:g} seconds; it must be at least 1e-6, and less than 1e15")
        return cls(seconds)

    def as_plain(self) -> str:
        for unit, seconds in (("h", 3600), ("min", 60)):
            if self % seconds == 0:
                return f"{int(self // seconds)}{unit}"
        return f"{self:.6f}".rstrip("0").rstrip(".") + "s"


class Size(int, Readable):
    """Bytes."""

    KIND = "size"

    @classmethod
    def read(cls, value: Any, place: Place) -> "Size":
        return cls(_total(value, _BYTES, place, "a size such as 500MB or 2GiB"))

    def as_plain(self) -> str:
        unit = next(unit for unit in ("GB", "GiB", "MB", "MiB", "kB", "B") if self % _BYTES[unit.lower()] == 0)
        return f"{self // _BYTES[unit.lower()]}{unit}"


def read_steps_or_time(value: Any, place: Place) -> int | Duration:
    if isinstance(value, str):
        return Duration.read(value, place)
    if read_value(Integer, value, place) < 1:
        place.fail(f"it is {value}; it must be at least 1 step, or a time such as 10min")
    return int(value)
