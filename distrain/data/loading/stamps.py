"""Tells the fields that describe the reading of a row, and are no part of the data: when, by whom and how fast."""

import datetime
import os
import re
import socket
import threading
import time
from collections import deque

import numpy as np

from distrain.data.loading.leaves import Leaf

_WALL_START, _MONOTONIC_START = time.time() - 2, time.monotonic()  # the first may have been cut to whole seconds
_TIMING = re.compile(
    r"(?<![a-z])(elapsed|latency|took|(load|loading|read|fetch|decode|io)_(time|ms|s|secs?|seconds))\b"
)
_RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")
_TEMPORARY_FILE = re.compile(r"/.*/tmp[a-z\d_]{8}(\.\w+)?")
_LOW_IDS = 100  # a container's first processes have ids that any label might

loader_ids: deque[int] = deque(maxlen=256)  # of the latest loader processes that this one started


def is_stamp(name: str, leaf: Leaf) -> bool:
    """Whether it is the reader's host, process or thread, a recent time, a random name, or a timing named as one."""
    if isinstance(leaf, str):
        is_random = bool(_RANDOM_UUID.fullmatch(leaf) or _TEMPORARY_FILE.fullmatch(leaf))
        return is_random or leaf == socket.gethostname() or _is_recent_date(leaf)
    if not isinstance(leaf, np.ndarray) or not leaf.size or leaf.ndim > 1 or leaf.itemsize < 4:
        return False
    builder = [os.getppid()] if os.getppid() > _LOW_IDS else []
    is_id = any((leaf == each).all() for each in (os.getpid(), threading.get_ident(), *builder, *loader_ids))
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
