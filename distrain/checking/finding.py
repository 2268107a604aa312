"""The outcome of checking one promise."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """What `check` found out about one promise."""

    promise: str
    """`Split` or `Resume`."""
    kept: bool
    """Whether the task keeps the promise. It is also true if the promise could not be tried."""
    detail: str
    """What was compared and, if the promise is broken, the likely cause."""
    tried: bool = True
    """Whether the comparison could be made."""
