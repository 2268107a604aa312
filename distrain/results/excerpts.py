"""Enough of a run's history and events to show them, at a cost that does not grow with their length."""

import contextlib
import json
from collections.abc import Iterator
from typing import IO, Any

from distrain import layout
from distrain.errors import InputError
from distrain.results.run import Run
from distrain.runs import journal
from distrain.storage import Location

Line = dict[str, Any]

BLOCK = 8 << 10
EVENT_BYTES = 2 << 20  # an alarm lists its step's rows, so its line may be long
COMMON_EVENTS = ("alarm", "quiet_skip", "empty")  # any step may have one, so they must not crowd out the rest
REMOTE_PLACES = 12  # on an object store each seek is a request


def sample(run: Run, places: int) -> list[Line]:
    """A short history whole. Of a long one, the lines at evenly spread places, and the next validation after each."""
    folder = Location(run.dir)
    history, *segments = journal.parts(folder, layout.METRICS)
    lines: list[Line] = []
    with contextlib.suppress(FileNotFoundError), history.open() as file:
        size = history.info().size
        if size <= places * BLOCK * 4:
            lines += _parsed(file.read())
        else:
            lines += _spread(file, size, places if folder.local else REMOTE_PLACES, _validate_every(run))
    chosen = {round(place * (len(segments) - 1) / (places - 1)) for place in range(places) if segments}
    for index in sorted(chosen):
        with contextlib.suppress(FileNotFoundError):  # the writer has just joined the segments
            lines += _parsed(segments[index].read())
    distinct = {(line["step"], line["phase"], line.get("set"), line.get("summary")): line for line in lines}
    return sorted(distinct.values(), key=lambda line: line["step"])


def last_events(run: Run) -> tuple[list[Line], bool]:
    """The newest events, and whether they are all that there are."""
    events: list[Line] = []
    parts, room = journal.parts(Location(run.dir), layout.EVENTS), EVENT_BYTES
    for part in reversed(parts[-REMOTE_PLACES:]):
        with contextlib.suppress(FileNotFoundError), part.open() as file:
            size = part.info().size
            events[:0] = _lines_at(file, max(size - room, 0), min(size, room) + 1)
            if (room := room - size) < 0:
                return events, False
    return events, len(parts) <= REMOTE_PLACES


def _validate_every(run: Run) -> int | None:
    try:
        return run.config.validate.every
    except InputError:
        return None


def _spread(file: IO[bytes], size: int, places: int, every: int | None) -> Iterator[Line]:
    """The lines at evenly spread places in a file, and the next validation after each.

    Validations are too rare to be met by chance. They end an epoch or `every` steps, so bisection finds them.
    """

    def stretch_at(offset: int) -> tuple[int, int] | None:
        line = next(_lines_at(file, offset, 1 << 10), None)
        return (line["epoch"], (line["step"] - 1) // every if every else 0) if line else None

    found_up_to = -1
    for place in range(places):
        low = max(size - BLOCK, 0) * place // (places - 1)
        yield from _lines_at(file, low, BLOCK)
        if low <= found_up_to:
            continue
        stretch, high = stretch_at(low), size
        while high - low > BLOCK:
            middle = (low + high) // 2
            low, high = (middle, high) if stretch_at(middle) == stretch else (low, middle)
        found_up_to = low
        yield from (line for line in _lines_at(file, max(low - BLOCK, 0), 4 * BLOCK) if line["phase"] == "valid")


def _lines_at(file: IO[bytes], offset: int, size: int) -> Iterator[Line]:
    """The whole lines in about `size` bytes: at least one, if any is left."""
    while True:
        file.seek(offset)
        block = file.read(size)
        if block.count(b"\n") > 1 or len(block) < size:
            return _parsed(block.partition(b"\n")[2] if offset else block)
        size *= 4


def _parsed(block: bytes) -> Iterator[Line]:
    for line in block.split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            yield json.loads(line)
