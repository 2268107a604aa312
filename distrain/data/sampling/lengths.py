"""Counts the rows' lengths, for `batch_size: {total, of}`."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from distrain.config.sections.run import BatchBudget
from distrain.errors import InputError
from distrain.schedule.buckets import Histogram

_BITS = 10  # lengths are rounded up to so many, which keeps the histogram small at a cost of 0.2%


def count_lengths(pieces: Iterable[tuple[np.ndarray, np.ndarray]], budget: BatchBudget, training: bool) -> Histogram:
    """From pieces of row ids with their lengths. In validation, a row that is over the budget is taken alone."""
    counts = Counter[float]()
    for ids, lengths in pieces:
        limit = budget.total if training else np.finfo(np.float64).max
        if len(bad := np.flatnonzero(~((lengths >= 0) & (lengths <= limit)))):
            raise InputError(
                f"row {ids[bad[0]]} has a length of {lengths[bad[0]]:g} in {budget.of}, and a batch may hold "
                f"{budget.total}; raise batch_size.total, or leave such rows out with data.map"
            )
        mantissas, exponents = np.frexp(lengths.astype(np.float64))
        rounded = np.ldexp(np.ceil(np.ldexp(mantissas, _BITS)), exponents - _BITS)
        rounded = np.where(lengths <= budget.total, np.minimum(rounded, budget.total), rounded)
        found, times = np.unique(rounded, return_counts=True)
        counts.update(dict(zip(found.tolist(), times.tolist(), strict=True)))
    if empty := counts.pop(0.0, 0):  # or any number of them would fit in one batch
        counts[min(counts, default=1.0)] += empty
    return Histogram(np.array(sorted(counts)), np.array([counts[length] for length in sorted(counts)]))
