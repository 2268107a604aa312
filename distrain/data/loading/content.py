"""A few kilobytes that stand for the rows of a Dataset, and that rounding or a move to another folder do not change.

Rows are taken in an order of which any beginning is spread through the whole, so a sketch that had less time is still
comparable. They are summed up in groups. All but floats goes into a digest. Each field's floats are added up under
random weights: that sum moves about as far as the floats do, so it can be compared with a tolerance.
"""

import functools
import hashlib
import itertools
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distrain.data.loading.leaves import leaves
from distrain.data.loading.stamps import is_stamp

_WHOLE, _SAMPLED = 10_000, 2_000  # a Dataset of up to the first has all its rows read, and a larger one the second
_MAX_GROUP_ROWS = 256
_SUMS = 16  # fields share these, so that rows with thousands of fields do not make a sketch large
_ROUNDING = 1e-4  # as a share of a field's typical value
_HALF_ROUNDING = 1e-2
_FILE_ENDS = 1 << 16
_FOLDERS = re.compile(r"^(?:/|\w+://)[^\n]*/|(?<![\w/])/(?:[^\s/]+/)+")


def spread(rows: int) -> list[int]:
    """Row ids spread through the data: the first, the last, and then steps of the golden section."""
    stride = next(step for step in itertools.count(max(1, round(rows * 0.618034))) if math.gcd(step, rows) == 1)
    ids = dict.fromkeys([0, rows - 1, *(step * stride % rows for step in range(rows if rows <= _WHOLE else _SAMPLED))])
    return list(ids)


def _groups(rows: int) -> Iterator[list[int]]:
    """The spread ids in groups, which begin small, as slow rows leave time for only a few."""
    ids, done = spread(rows), 0
    while done < len(ids):
        size = min(max(1, done // 8), _MAX_GROUP_ROWS)
        yield ids[done : done + size]
        done += size


def sketch(rows: int, read: Callable[[int], Any], out_of_time: Callable[[], bool]) -> dict[str, Any]:
    """The rows' sketch, as JSON values. `scales` has, for each sum, how far rounding may move one of its floats."""
    groups, squares, counts = list[Any](), np.zeros(_SUMS), np.zeros(_SUMS)
    ignored: set[str] = set()
    for ids in _groups(rows):
        group = _Group(ignored)
        for index in itertools.takewhile(lambda _: not (groups and out_of_time()), ids):
            group.add(index, read)
        if group.rows < len(ids):
            break
        groups.append(group.summary())
        squares, counts = squares + group.squares, counts + group.counts
    scales = {str(at): float(f"{math.sqrt(squares[at] / counts[at]):.3g}") for at in np.flatnonzero(counts)}
    return {"count": rows, "stamps": sorted(ignored), "scales": scales, "groups": groups}


class _Group:
    """The digest and the sums of some rows. `ignored` names the fields that are stamps in the first row."""

    def __init__(self, ignored: set[str]) -> None:
        self._digest, self._ignored = hashlib.sha256(), ignored
        self.rows = self._failed = self._absent = 0
        self._sums, self.squares, self.counts = [0.0] * _SUMS, [0.0] * _SUMS, [0] * _SUMS

    def add(self, index: int, read: Callable[[int], Any]) -> None:
        self.rows += 1
        try:
            found = list(leaves(read(index)))
        except Exception:  # training will report it, if it comes to this row
            self._failed += 1
            return
        self._absent += any(leaf is None for _, leaf in found)
        if not index:
            self._ignored.update(name for name, leaf in found if is_stamp(name, leaf))
        for name, leaf in found:
            if name in self._ignored:
                continue
            if isinstance(leaf, np.ndarray):
                self._add_array(index, name, leaf)
            else:
                content = _unmoved(leaf) if isinstance(leaf, str) else leaf or b""
                self._digest.update(f"{name} {len(content)}".encode(errors="replace") + content)

    def _add_array(self, index: int, name: str, array: np.ndarray) -> None:
        label = name.encode(errors="replace")
        self._digest.update(label + str(array.shape).encode())
        if array.dtype.kind != "f":
            self._digest.update(array.astype("<i8" if array.itemsize > 1 else array.dtype).tobytes())
            return
        values = np.arcsinh(array.ravel(), dtype=np.float64)  # so that one huge value does not hide the others
        if not (finite := np.isfinite(values)).all():
            self._digest.update(finite.tobytes())
            values[~finite] = 0
        field = zlib.crc32(label)
        at, rounding = field % _SUMS, _HALF_ROUNDING if array.itemsize < 4 else _ROUNDING
        self._sums[at] += float((values * _weights(field + 7919 * index, len(values))).sum())
        self.squares[at] += float((values * values).sum()) * rounding**2
        self.counts[at] += len(values)

    def summary(self) -> list[Any]:
        sums = {str(at): [float(f"{self._sums[at]:.8g}"), count] for at, count in enumerate(self.counts) if count}
        return [self._digest.hexdigest()[:8], self._failed, self._absent, sums]


@functools.cache
def _weight_table() -> np.ndarray:
    """Weights of either sign and never near 0. RandomState draws the same numbers in every release of NumPy."""
    draws = np.random.RandomState(0).uniform(-1, 1, 65_537)
    return draws + np.copysign(0.5, draws)


def _weights(start: int, count: int) -> np.ndarray:
    table = _weight_table()
    start %= len(table)
    return table[start : start + count] if start + count <= len(table) else np.resize(np.roll(table, -start), count)


def _unmoved(text: str) -> bytes:
    """Text without the folders in it. A file that it names counts too, as a collate may be what opens it."""
    if "/" not in text:
        return text.encode(errors="replace")
    content = b""
    if os.path.isabs(text) and os.path.isfile(text) and os.access(text, os.R_OK):
        with open(text, "rb") as file:
            content = file.read(_FILE_ENDS)
            file.seek(max(len(content), os.path.getsize(text) - _FILE_ENDS))
            content += file.read(_FILE_ENDS)
    return _FOLDERS.sub("", text).encode(errors="replace") + content


def changed_rows(old: dict[str, Any] | None, new: dict[str, Any] | None) -> str | None:
    """Words for the first rows that differ between two sketches of one length."""
    if not old or not new:
        return None
    if old["stamps"] != new["stamps"]:  # a value once happened to look like one, so they cover different fields
        return None
    for ids, before, now in zip(_groups(old["count"]), old["groups"], new["groups"], strict=False):
        if _differs(before, now, old["scales"]):
            listed = ", ".join(map(str, sorted(ids)[:8])) + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
            return f"row {listed}" if len(ids) == 1 else f"at least one of rows {listed}"
    return None


def _differs(before: list[Any], now: list[Any], scales: dict[str, float]) -> bool:
    (old_digest, old_failed, old_absent, old_sums), (digest, failed, absent, sums) = before, now
    mended = absent < old_absent
    if mended or failed != old_failed:
        return False
    if digest != old_digest or sums.keys() != old_sums.keys():
        return True
    return any(
        abs(sums[at][0] - total) > scales[at] * math.sqrt(count) + 1e-6 * abs(total)
        for at, (total, count) in old_sums.items()
    )
