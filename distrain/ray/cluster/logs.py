"""Sends what Ray logs to a file, so that the console is the run's."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator

from distrain.redaction import redact
from distrain.storage import Location


@contextlib.contextmanager
def diverted(log: Location) -> Iterator[Callable[[str], None]]:
    """Yields a function that adds to the log. On an object store the log is uploaded at the end."""
    with contextlib.ExitStack() as stack:
        path = log.path if log.local else os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), log.name)
        file = stack.enter_context(open(path, "a", buffering=1, errors="replace"))

        def write(text: str) -> None:
            with contextlib.suppress(OSError, ValueError):  # a full disk, or a late line after the end
                file.write(redact(text))

        handler = _Handler(write)
        # Each of these libraries gives its logger a console handler of its own when it is imported.
        loggers = [logging.getLogger(name) for name in ("ray", "ray.train", "ray.tune", "ray.data")]
        before = [(logger.handlers, logger.propagate) for logger in loggers]
        for logger in loggers:
            logger.handlers, logger.propagate = [handler], False
        try:
            yield write
        finally:
            for logger, (handlers, propagate) in zip(loggers, before, strict=True):
                logger.handlers, logger.propagate = handlers, propagate
            if not log.local:
                with contextlib.suppress(OSError):
                    log.write((log.read() if log.exists() else b"") + Location(path).read())


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self._write(f"{self.format(record)}\n")
