"""Catches what the user's code prints on a worker."""

import codecs
import contextlib
import os
import sys


class StdoutCapture:
    """Stands in for sys.stdout or sys.stderr. It is a pipe, so that forked loaders can print through it too."""

    def __init__(self, stream: str) -> None:
        self.stream, self._original = stream, getattr(sys, stream)
        self.pipe, inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        self._decoder, self._rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._inlet = open(inlet, "w", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
        setattr(sys, stream, self._inlet)

    def flush(self) -> None:
        with contextlib.suppress(ValueError):  # the user has closed it
            self._inlet.flush()

    def lines(self, unfinished_too: bool) -> list[str]:
        with contextlib.suppress(BlockingIOError):
            self._rest += self._decoder.decode(os.read(self.pipe, 1 << 20))
        *lines, rest = self._rest.split("\n")
        self._rest = rest[rest.rfind("\r", 0, -1) + 1 :]  # of a line that redraws itself, only the last state
        if unfinished_too and self._rest:
            lines, self._rest = [*lines, self._rest], ""
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines]

    def close(self) -> None:
        setattr(sys, self.stream, self._original)
