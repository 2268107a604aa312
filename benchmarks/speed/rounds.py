"""Interleaved rounds, and their figures."""

import gc
import statistics
from collections.abc import Callable, Mapping, Sequence


def interleaved(entrants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Every other round goes in reverse, so that a machine which is slowing down favours nobody."""
    found: dict[str, list[float]] = {name: [] for name in entrants}
    for number in range(rounds):
        for name in reversed(found) if number % 2 else found:
            gc.collect()  # so that none pays for what the one before has left
            found[name].append(entrants[name]())
    return found


def ratio(own: Sequence[float], peer: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(own, peer, strict=True)]
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def beside(title: str, seconds: Mapping[str, Sequence[float]], peer: str) -> str:
    lines = [f"{title}: {peer} takes {statistics.median(seconds[peer]):.2f} s"]
    others = {name: own for name, own in seconds.items() if name != peer}
    lines += [f"  {name}  {ratio(own, seconds[peer])}  {statistics.median(own):.2f} s" for name, own in others.items()]
    return "\n".join(lines)


def beside_bare(title: str, seconds: Mapping[str, Sequence[float]], micro_batches: int) -> str:
    bare, scale = seconds["bare"], 1e6 / micro_batches
    lines = [f"{title}: a bare loop takes {statistics.median(bare) * scale:,.0f} us a micro-batch"]
    for name, own in seconds.items():
        added = statistics.median(a - b for a, b in zip(own, bare, strict=True)) * scale
        if name != "bare":
            lines.append(f"  {name:<11} {ratio(own, bare)}  {added:+,.0f} us")
    return "\n".join(lines)
