"""Metrics as (sum, count), divided once at the end."""

import math
from collections.abc import Iterable, Sequence
from typing import Any


def _add(terms: list[float]) -> list[float]:
    """A sum as two floats, the second holding what the first rounds away.

    That is exact enough for a mean not to depend on how its terms were grouped: by worker, or around a checkpoint.
    """
    try:
        high = math.fsum(terms)
    except (OverflowError, ValueError):
        high = sum(terms)
    return [high, math.fsum([*terms, -high]) if math.isfinite(high) else 0.0]


class Totals:
    """Named means in the making, in first-seen order. Workers need not report the same names."""

    def __init__(self) -> None:
        self._parts: dict[str, list[float]] = {}  # the sum's two floats, then the count's

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, name: str, sums: Sequence[float], counts: Sequence[float], strict: bool = False) -> None:
        """Add to a weighted mean. Non-finite entries are left out or, if `strict`, make the mean NaN."""
        if 0 in counts or not math.isfinite(sum(sums) + sum(counts)):
            weighty = [(total, count) for total, count in zip(sums, counts, strict=True) if count != 0]
            usable = [pair for pair in weighty if math.isfinite(pair[0]) and math.isfinite(pair[1])]
            if strict and len(usable) < len(weighty):
                usable.append((math.nan, 0.0))
            sums, counts = [total for total, _ in usable], [count for _, count in usable]
        self._extend(name, sums, counts)

    def add_plain(self, name: str, values: Iterable[float]) -> None:
        """Add to an unweighted mean. NaN is left out; an infinity is kept."""
        usable = [value for value in values if value == value]
        self._extend(name, usable, [len(usable)])

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            del self._parts[name]

    def merge(self, other: "Totals") -> None:
        for name, parts in other._parts.items():
            self._extend(name, parts[:2], parts[2:])

    def _extend(self, name: str, sums: Sequence[float], counts: Sequence[float]) -> None:
        parts = self._parts.get(name, [])
        self._parts[name] = _add([*parts[:2], *sums]) + _add([*parts[2:], *counts])

    def means(self) -> dict[str, float]:
        """NaN where nothing usable was added, or where the weights sum to 0."""
        return {name: total / count if count else math.nan for name, (total, _, count, _) in self._parts.items()}

    def counts(self) -> dict[str, float]:
        return {name: int(count) if count % 1 == 0 else count for name, (_, _, count, _) in self._parts.items()}

    def state_dict(self) -> dict[str, list[str]]:
        """As text, because JSON has no NaN."""
        return {name: [repr(part) for part in parts] for name, parts in self._parts.items()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Totals":
        totals = cls()
        totals._parts = {name: [float(part) for part in parts] for name, parts in state.items()}
        return totals


def finite_or_none(value: Any) -> Any:
    """A value for JSON: non-finite numbers in it become null."""
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
