"""Metrics as (sum, count), divided once at the end."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

_TERM = "\x1f"  # between a name and the number of one of its terms
_SUM = "sum"  # in a stored entry, after its numbers


def _add(terms: list[float]) -> list[float]:
    """A sum as two floats, the second holding what the first rounds away.

    That is exact enough for a mean not to depend on how its terms were grouped: by worker, or around a checkpoint.
    """
    try:
        high = math.fsum(terms)
    except (OverflowError, ValueError):
        high = sum(terms)
    return [high, math.fsum([*terms, -high]) if math.isfinite(high) else 0.0]


def term_of(name: str, number: int) -> str:
    """Where to add to one of several means whose sum is the metric `name`."""
    return f"{name}{_TERM}{number}"


class Totals:
    """Named means and sums in the making, in first-seen order. Workers need not report the same names."""

    def __init__(self) -> None:
        self._parts: dict[str, list[float]] = {}  # the sum's two floats, then the count's
        self._summed: set[str] = set()  # the names that are not divided by their count

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(
        self, name: str, sums: Sequence[float], counts: Sequence[float], strict: bool = False, is_sum: bool = False
    ) -> None:
        """Add to a weighted mean, or a sum. Non-finite entries are left out or, if `strict`, make it NaN."""
        if 0 in counts or not math.isfinite(sum(sums) + sum(counts)):
            weighty = [(total, count) for total, count in zip(sums, counts, strict=True) if count != 0]
            usable = [pair for pair in weighty if math.isfinite(pair[0]) and math.isfinite(pair[1])]
            if strict and len(usable) < len(weighty):
                usable.append((math.nan, 0.0))
            sums, counts = [total for total, _ in usable], [count for _, count in usable]
        self._extend(name, sums, counts, is_sum)

    def add_plain(self, name: str, values: Iterable[float]) -> None:
        """Add to an unweighted mean. NaN is left out; an infinity is kept."""
        usable = [value for value in values if value == value]
        self._extend(name, usable, [len(usable)])

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            self._parts.pop(name, None)
            self._summed.discard(name)

    def merge(self, other: "Totals") -> None:
        for name, parts in other._parts.items():
            self._extend(name, parts[:2], parts[2:], name in other._summed)

    def _extend(self, name: str, sums: Sequence[float], counts: Sequence[float], is_sum: bool = False) -> None:
        """Edited code may turn a mean into a sum or back while a run is stopped. What was there then does not count."""
        parts = self._parts.get(name, [])
        if is_sum != (name in self._summed):
            parts = []
            self._summed ^= {name}
        self._parts[name] = _add([*parts[:2], *sums]) + _add([*parts[2:], *counts])

    def only_sums(self) -> "Totals":
        sums = Totals()
        sums._parts = {name: parts for name, parts in self._parts.items() if name in self._summed}
        sums._summed = set(self._summed)
        return sums

    def means(self) -> dict[str, float]:
        """A sum stands as it is. A mean is NaN where nothing usable was added, or where the weights sum to 0."""
        means = {}
        for name, terms in self._terms().items():
            usable = [total / count if count else total for total, _, count, _ in terms if count or total != total]
            means[name] = _add(usable)[0] if usable else math.nan
        return means | {name: self._parts[name][0] for name in self._summed}

    def counts(self) -> dict[str, float]:
        """Of a sum of means, the largest."""
        counts = {name: max(count for _, _, count, _ in terms) for name, terms in self._terms().items()}
        return {name: int(count) if count % 1 == 0 else count for name, count in counts.items()}

    def _terms(self) -> dict[str, list[list[float]]]:
        terms: dict[str, list[list[float]]] = {}
        for key, parts in self._parts.items():
            terms.setdefault(key.partition(_TERM)[0], []).append(parts)
        return terms

    def state_dict(self) -> dict[str, list[str]]:
        """As text, because JSON has no NaN."""
        state = {name: [repr(part) for part in parts] for name, parts in self._parts.items()}
        return state | {name: [*state[name], _SUM] for name in self._summed}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Totals":
        totals = cls()
        totals._parts = {name: [float(part) for part in parts[:4]] for name, parts in state.items()}
        totals._summed = {name for name, parts in state.items() if _SUM in parts}
        return totals


def rate_of(name: str) -> str:
    """What a sum's rate is called among a line's timings."""
    return f"{name}_per_second"


def finite_or_none(value: Any) -> Any:
    """A value for JSON: non-finite numbers in it become null."""
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
