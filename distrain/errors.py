"""What can go wrong, sorted by the exit status that it gives."""

import difflib
import signal
from collections.abc import Iterable

from distrain.redaction import redact


class DistrainError(Exception):
    """The base of distrain's errors. The message names the cause, so commands show it without a traceback."""

    status = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))


class InputError(DistrainError):
    """The config, the data or the task's interface is wrong. A command exits with status 2."""

    status = 2


class MissingColumn(InputError):
    """The data has no column called `name`."""

    def __init__(self, message: object = "", name: str = "") -> None:
        super().__init__(message)
        self.name = name


class HostError(InputError):
    """A host cannot do its part, whatever the run: no trial of a sweep would fare better."""


class RunFailed(DistrainError):
    """Training began and could not go on. A command exits with status 1."""


class SpikeError(RunFailed):
    """The spike guard ended the run."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the run. A command exits with status 130 or 143.

    It is a `KeyboardInterrupt`, so that `except Exception` does not swallow it.
    """

    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}")
        self.status = 128 + number


def suggest(word: object, choices: Iterable[object]) -> str:
    """The end of a message about an unknown name: the nearest choice, or else all of them."""
    names = [str(choice) for choice in choices]
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"did you mean {close[0]}?"
    return f"the choices are {', '.join(names[:40])}" if names else "there are none"
