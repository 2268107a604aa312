"""Refuses loading code whose results depend on what it loaded before, as that differs between workers and restarts.

State alone is no fault: a cache or a tally changes no row. So the same rows are read in two copies of the process,
with different pasts, and only the results are compared.
"""

import contextlib
import copy
import io
import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from distrain.data.loading.dropped import Rows
from distrain.data.loading.fetching import Fetcher
from distrain.data.loading.forks import in_fork
from distrain.data.loading.leaves import Leaf, leaves
from distrain.data.loading.stamps import is_stamp
from distrain.data.loading.variables import ATOMS, Identity, Variable, name_of, variables
from distrain.data.source import ShortBatch
from distrain.errors import InputError
from distrain.schedule.plan import MicroBatch
from distrain.torch_internals import write_count

Fields = list[tuple[str, Leaf, bool]] | None  # each field, and whether it is a stamp; None if it raised

_SECONDS = 0.2  # for the first reading of the samples; one is always read
_SLOW = 0.6  # seconds beyond that
_FAR = 720_720 * 1000  # a multiple of every period up to 16, and of round ones
_HASHED = 1 << 20


class Sample(NamedTuple):
    """Some rows. `read` gives them for an epoch; `ids` are their indices if they come from a Dataset."""

    read: Callable[[Fetcher, int], Rows]
    ids: list[int] | None = None


class _Outputs(NamedTuple):
    rows: Fields
    batch: Fields


class _Past(NamedTuple):
    outputs: list[_Outputs]
    changed: list[str]  # the variables that reading changed
    counted: list[str]  # the counters that, once they are high, change the first sample


def require_repeatable(key: str, build: Callable[[], Fetcher], samples: list[Sample], training: bool) -> None:
    in_fork(lambda: _compare(key, build(), samples, *((0, 1) if training else (-1, -1))))


def _compare(key: str, fetcher: Fetcher, samples: list[Sample], before: int, epoch: int) -> None:
    past = in_fork(lambda: _after_a_past(fetcher, samples, before, epoch))
    if past is None:
        return
    fresh = in_fork(lambda: _afresh(fetcher, samples[: len(past.outputs)], epoch))
    for kind in _Outputs._fields:
        for sample, one, other in zip(samples, past.outputs, fresh or (), strict=False):
            if (field := _difference(getattr(one, kind), getattr(other, kind))) is not None:
                raise _refusal(key, fetcher, sample, kind, field, past.changed)
    if past.counted:
        raise _refusal(key, fetcher, samples[0], past.counted[0], "", past.counted[1:])


def _after_a_past(fetcher: Fetcher, samples: list[Sample], before: int, epoch: int) -> _Past | None:
    """What the samples give when they were read before. None if that is too slow, and nothing shows any state."""
    fetcher.advance(before)
    at_first, deadline, count = _states(fetcher), time.monotonic() + _SECONDS, 0
    while count < len(samples) and (not count or time.monotonic() < deadline):
        _read(fetcher, samples, count, before)
        count += 1
    quick = time.monotonic() < deadline + _SLOW
    once = _states(fetcher)
    iterators = [variable.name for variable, _ in once.values() if _is_iterator(variable.value)]
    if time.monotonic() > deadline + _SLOW and not iterators and not _changed(at_first, once):
        return None
    fetcher.advance(epoch)
    between = _states(fetcher)
    outputs = [_read(fetcher, samples, number, epoch) for number in range(count)]
    twice = _states(fetcher)
    changed = _changed(between, twice) or _changed(at_first, once)  # by the second time, a cache is full
    counters = [now[0] for identity, now in twice.items() if _has_grown(between.get(identity), now)]
    counted = _when_high(fetcher, samples, epoch, counters, outputs[0]) if counters and quick else []
    return _Past(outputs, [*changed, *iterators], counted)


def _afresh(fetcher: Fetcher, samples: list[Sample], epoch: int) -> list[_Outputs]:
    fetcher.advance(epoch)
    return [_read(fetcher, samples, number, epoch) for number in reversed(range(len(samples)))][::-1]


def _when_high(
    fetcher: Fetcher, samples: list[Sample], epoch: int, counters: list[Variable], usual: _Outputs
) -> list[str]:
    """What changes once the counters are high, rows or batch, and then their names. Empty if nothing does.

    A curriculum, or a new size at every tenth batch, would not show in a few rows.
    """
    for counter in counters:
        counter.write(_FAR - 1)
    for _ in range(2):
        for kind, one, other in zip(_Outputs._fields, usual, _read(fetcher, samples, 0, epoch), strict=True):
            if _difference(one, other) is not None:
                return [kind, *(counter.name for counter in counters)]
    return []


def _read(fetcher: Fetcher, samples: list[Sample], number: int, epoch: int) -> _Outputs:
    found: list[Fields] = [None, None]
    with contextlib.suppress(Exception):  # training reports it, if it comes to these rows
        rows = samples[number].read(fetcher, epoch)
        found[0] = _fields_of(rows.copied(range(len(rows))) if samples[number].ids else None)
        batch = fetcher.batch(MicroBatch(number, 0, epoch, 0, len(rows)), rows, None)
        found[1] = _fields_of(batch.batch if isinstance(batch, ShortBatch) else batch)
    return _Outputs(*found)


def _fields_of(item: Any) -> Fields:
    return [(name, copy.copy(leaf), is_stamp(name, leaf)) for name, leaf in leaves(item)]


def _difference(one: Fields, other: Fields) -> str | None:
    """The first field that differs by more than rounding."""
    if one is None or other is None:
        return None
    if [field[0] for field in one] != [field[0] for field in other]:
        return ""
    for (name, first, first_is_stamp), (_, second, second_is_stamp) in zip(one, other, strict=True):
        if first_is_stamp and second_is_stamp:
            continue
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
            if first.shape != second.shape or not _is_close(first, second):
                return name
        elif type(first) is not type(second) or first != second:
            return name
    return None


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype.kind != "f" or first.size == 1:
        return np.array_equal(first, second, equal_nan=True)
    return np.allclose(first, second, 0, 1e-6 * np.abs(first[np.isfinite(first)]).max(initial=0), equal_nan=True)


States = dict[Identity, tuple[Variable, Any]]


def _states(fetcher: Fetcher) -> States:
    seen: dict[int, Any] = {}
    found = (each for root in fetcher.roots for each in variables(root, name_of(root), seen))
    return {each.identity: (each, _state(each.value)) for each in found}


def _state(value: Any) -> Any:
    """Something that is likely to change when it does. It serves only to name a culprit."""
    with contextlib.suppress(Exception):
        if type(value) in ATOMS or isinstance(value, np.generic):
            return repr(value) if value != value else value
        if isinstance(value, io.IOBase):
            return os.lseek(value.fileno(), 0, os.SEEK_CUR) if isinstance(value, io.TextIOBase) else value.tell()
        if isinstance(value, torch.Tensor):
            return id(value), write_count(value)
        if isinstance(value, np.ndarray):
            return zlib.crc32(value.flat[:_HASHED].tobytes())
        if isinstance(value, list | deque):
            return len(value), [id(value[end]) for end in (0, -1) if value]
        if isinstance(value, dict | set):
            return len(value)
    return None


def _changed(before: States, after: States) -> list[str]:
    return [each.name for each, state in after.values() if state != before.get(each.identity, (None, None))[1]]


def _has_grown(before: tuple[Variable, Any] | None, after: tuple[Variable, Any]) -> bool:
    variable = after[0]
    if before is None or not variable.is_named or not (type(variable.value) is type(before[0].value) is int):
        return False
    return bool(variable.value > before[0].value)


def _is_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.BufferedIOBase)


def _refusal(key: str, fetcher: Fetcher, sample: Sample, kind: str, field: str, changed: list[str]) -> InputError:
    if kind == "rows":
        assert sample.ids
        place, _, field = field.partition("]")
        what = f"row {sample.ids[int(place[1:] or 0)]} of {name_of(fetcher.dataset)}"
        remedy = "Work it out from the index, and from the epoch that a set_epoch(epoch) method is given"
    else:
        what = f"the batch that {' and '.join(name for name, _ in fetcher.steps)} made"
        remedy = "Work it out from the rows, and from the epoch that a set_epoch(epoch) method is given"
    what = f"{field} of {what}" if field else what
    if changed:
        cause = f"It depends on what was read before, through {' or '.join(changed[:3])}"
    else:
        cause = "It depends on what was read before, or on something like the clock, the process or `os.urandom`"
    return InputError(
        f"{key}: {what} came out differently when it was read again. {cause}, so it would differ between workers, "
        f"loaders and restarts. {remedy}; draw random numbers from any generator, as distrain seeds them; change "
        "stored data only in a copy; and leave out a field that only describes the reading"
    )
