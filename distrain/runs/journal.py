"""A JSON Lines file that grows, and is cut back to a checkpoint on resume."""

import json
import os
from collections.abc import Iterator
from typing import IO, Any

from distrain.metrics.totals import finite_or_none
from distrain.storage import Location


def _segments(folder: Location, name: str) -> Location:
    """An object store cannot append. There, new lines go into files named by the number of lines before them."""
    return folder / f"{name}.segments"


def _lines(folder: Location, name: str) -> list[bytes]:
    while True:
        segments = _segments(folder, name)
        names = [part for part in segments.names() if part.isdecimal()]
        lines = (folder / name).read().splitlines(keepends=True) if (folder / name).exists() else []
        try:
            for part in names:
                if int(part) == len(lines):
                    lines += (segments / part).read().splitlines(keepends=True)
        except FileNotFoundError:
            continue  # the writer has just joined the segments
        return lines


def _stream(folder: Location, name: str) -> Iterator[bytes]:
    if folder.local and not _segments(folder, name).names() and (folder / name).exists():
        with (folder / name).open() as file:
            yield from file
    else:
        yield from _lines(folder, name)


def parts(folder: Location, name: str) -> list[Location]:
    """The files that hold it, in order. A segment may be gone by the time it is read."""
    segments = _segments(folder, name)
    return [folder / name, *(segments / part for part in segments.names() if part.isdecimal())]


def content(folder: Location, name: str) -> bytes:
    return b"".join(_lines(folder, name))


def read(folder: Location, name: str) -> Iterator[dict[str, Any]]:
    """Passes over a line that is still being written, or that a crash tore."""
    for line in _stream(folder, name):
        try:
            yield json.loads(line)
        except ValueError:
            continue


class Journal:
    """A file of JSON lines that grows, and that a resumed run cuts back to its checkpoint."""

    def __init__(self, folder: Location, name: str, keep: int) -> None:
        """Opens it for writing, with only its first `keep` lines."""
        self._folder, self._name = folder, name
        self._waiting: list[bytes] = []
        self.lines = self._rewrite(keep)
        self._file: IO[bytes] | None = open((folder / name).path, "ab") if folder.local else None  # noqa: SIM115

    def _rewrite(self, keep: int) -> int:
        lines = [line for line in _lines(self._folder, self._name)[:keep] if line.endswith(b"\n")]
        segments = _segments(self._folder, self._name)
        for part in reversed(segments.names()):  # first, so that a crash cannot join lines that were cut to those kept
            if part.isdecimal() and int(part) >= len(lines):
                (segments / part).remove()
        (self._folder / self._name).write(b"".join(lines), durable=bool(lines))
        segments.remove()
        return len(lines)

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(finite_or_none(record)).encode() + b"\n"
        self.lines += 1
        if self._file:
            self._file.write(line)
            self._file.flush()
        else:
            self._waiting.append(line)

    def store(self) -> None:
        """Make all that was appended outlive this process and this host."""
        if self._file:
            os.fsync(self._file.fileno())
        elif self._waiting:
            part = _segments(self._folder, self._name) / f"{self.lines - len(self._waiting):012}"
            part.write(b"".join(self._waiting))
            self._waiting.clear()

    def close(self) -> None:
        if self._file:
            self._file.close()
        else:
            self.store()
            self._rewrite(self.lines)
