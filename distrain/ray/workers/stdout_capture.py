"""Catches what the user's code prints on a worker."""

import codecs
import contextlib
import os
import sys


class StdoutCapture:
    """Stands in for sys.stdout or sys.stderr. It is a pipe, so that forked loaders can print through it too."""

    def __init__(self, stream: str) -> None:
        self.stream = stream
        self.pipe, write_end = os.pipe()
        os.set_blocking(self.pipe, False)
        self._decoder, self._partial_line = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._writer = open(write_end, "w", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
        setattr(sys, stream, self._writer)

    def flush(self) -> None:
        with contextlib.suppress(ValueError):  # the user has closed it
            self._writer.flush()

    def lines(self, unfinished_too: bool) -> list[str]:
        with contextlib.suppress(BlockingIOError):
            self._partial_line += self._decoder.decode(os.read(self.pipe, 1 << 20))
        *lines, partial = self._partial_line.split("\n")
        # Of a line that redraws itself, only the last state is kept.
        self._partial_line = partial[partial.rfind("\r", 0, -1) + 1 :]
        if unfinished_too and self._partial_line:
            lines, self._partial_line = [*lines, self._partial_line], ""
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines]
