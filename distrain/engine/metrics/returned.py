"""What a callback's `on_validation` returns: checked on each worker, and then made one value over all of them."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from distrain.errors import InputError
from distrain.metrics.sets import Sets
from distrain.metrics.totals import Totals
from distrain.task import Mean, Sum

AGREEMENT = 1e-3  # workers' plain values may differ by this share, as their devices may round differently


@dataclass
class Returned:
    """One worker's part: `plain` values, and the `totals` of its means and sums.

    `shares_read` names the sets of which the callback read this worker's share.
    """

    plain: dict[str, float] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)
    shares_read: set[str | None] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.plain or self.totals or self.shares_read)

    def take(self, returned: Any, given: Mapping[str, float], who: str) -> None:
        """`given` are the metrics that the callback was shown. It may hand them back, but not change them."""
        if returned is None:
            return
        if not isinstance(returned, Mapping):
            raise InputError(f'{who} returned a {type(returned).__name__}; return None, or metrics as {{"wer": 0.2}}')
        for name, value in returned.items():
            if not isinstance(name, str) or not name:
                raise InputError(f"{who} returned a metric called {name!r}; a name must be text")
            if isinstance(value, Mean):
                self.totals.add(name, [_number(value.sum, name, who)], [_number(value.count, name, who)], strict=True)
            elif isinstance(value, Sum):
                total = value.value.sum() if isinstance(value.value, torch.Tensor) else value.value
                self.totals.add(name, [_number(total, name, who)], [1], strict=True, is_sum=True)
            elif value is not None:
                number = _number(value, name, who)
                if name not in given or repr(given[name]) != repr(number):  # NaN equals itself here
                    self.plain[name] = number


def _number(value: Any, name: str, who: str) -> float:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(
            f"{who} returned a {type(value).__name__}{shape} for {name!r}, which must be a number or a distrain.Mean; "
            "keep anything else with state.write"
        )
    return float(value)


def merged(parts: Sequence[Returned], who: str) -> Totals:
    """From all workers' parts, in order. Means and sums are added up, and plain values must agree."""
    totals = Totals()
    for part in parts:
        totals.merge(part.totals)
    for name in dict.fromkeys(name for part in parts for name in part.plain):
        if name in totals.means():
            raise InputError(f"{who} returned {name} as a plain number on some workers, and not on others; choose one")
        by_rank = {rank: part.plain[name] for rank, part in enumerate(parts) if name in part.plain}
        totals.add_plain(name, [_agreed(name, by_rank, who)])
    if totals and any(part.shares_read != parts[0].shares_read for part in parts):
        raise InputError(
            f"{who} read state.valid_batches() on only some workers, so its metrics would leave out the others' rows. "
            "Read them on every worker, or on one with valid_batches(whole=True)"
        )
    return totals


def _agreed(name: str, by_rank: Mapping[int, float], who: str) -> float:
    (first_rank, first), *others = by_rank.items()
    for rank, value in others:
        if not (math.isclose(first, value, rel_tol=AGREEMENT) or (math.isnan(first) and math.isnan(value))):
            raise InputError(
                f"{who} returned {name} as {first:g} on worker {first_rank}, and as {value:g} on worker {rank}. Return "
                "it on one worker alone; or, if each has seen other rows, as distrain.Mean(sum, count) on all"
            )
    return first


def add_to(sets: Sets, metrics: Totals, derived: Collection[str], who: str) -> None:
    """A metric that is keyed `set/metric` goes to that set, and any other to the first."""
    for key, state in metrics.state_dict().items():
        named = [name for name in sets if name is not None and key.startswith(f"{name}/")]
        name = max(named, key=len, default=None)
        totals, metric = (sets[name], key.removeprefix(f"{name}/")) if name else (next(iter(sets.values())), key)
        if metric in totals.means() or metric in derived:
            raise InputError(f"{who} returned {key}, and the validation has a metric of that name; choose another")
        totals.merge(Totals.from_state_dict({metric: state}))
