"""A validation's totals, by the name of the set. A lone set's name is None."""

from collections.abc import Mapping, Sequence

from distrain.config.formulas import Formula, with_derived
from distrain.metrics.totals import Totals

Sets = dict[str | None, Totals]


def merge_sets(shares: Sequence[Sets]) -> Sets:
    sets = {name: Totals() for name in shares[0]}
    for share in shares:
        for name, totals in share.items():
            sets[name].merge(totals)
    return sets


def keyed_means(sets: Sets, derived: Mapping[str, Formula]) -> dict[str, float]:
    """All the metrics, derived ones included. A named set's are keyed `set/metric`."""
    return {
        metric if name is None else f"{name}/{metric}": mean
        for name, totals in sets.items()
        for metric, mean in with_derived(totals.means(), derived).items()
    }
