"""Tells the fields that describe the reading of a row, and are no part of the data: when, by whom and how fast."""

import datetime
import os
import re
import threading
import time

import numpy as np

from distrain.data.leaves import Leaf

_WALL_START, _MONOTONIC_START = time.time() - 2, time.monotonic()  # the first may have been cut to whole seconds
_TIMING = re.compile(
    r"(?<![a-z])(elapsed|latency|took|(load|loading|read|fetch|decode|io)_(time|ms|s|secs?|seconds))\b"
)
_RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")


def is_stamp(name: str, leaf: Leaf) -> bool:
    """A process's or thread's id, a time since this process began, a random UUID, or a timing that is named as one."""
    if isinstance(leaf, str):
        return bool(_RANDOM_UUID.fullmatch(leaf)) or _is_recent_date(leaf)
    if not isinstance(leaf, np.ndarray) or not leaf.size or leaf.ndim > 1 or leaf.itemsize < 4:
        return False
    is_id = any((leaf == each).all() for each in (os.getpid(), threading.get_ident()))
    is_timing = leaf.dtype.kind == "f" and _TIMING.search(name.lower()) is not None
    return is_id or is_timing or _is_recent(leaf)


def _is_recent(numbers: np.ndarray) -> bool:
    low, high = float(numbers.min()), float(numbers.max())
    rounding = 128 if numbers.dtype == np.float32 else 1  # of today's time in seconds
    if any(
        _WALL_START - rounding <= low / unit <= high / unit <= time.time() + rounding for unit in (1, 1e3, 1e6, 1e9)
    ):
        return True
    unit = 1 if numbers.dtype.kind == "f" else 1e9  # a whole number of seconds since boot could be any label
    now = time.monotonic()
    return max(_MONOTONIC_START, now - 60) <= low / unit <= high / unit <= now


def _is_recent_date(text: str) -> bool:
    try:
        return _WALL_START <= datetime.datetime.fromisoformat(text).timestamp() <= time.time()
    except (ValueError, OverflowError, OSError):
        return False
