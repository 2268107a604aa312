"""The outcome of checking one promise."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Whether a task keeps one promise.

    `detail` says what was compared and, if the promise is not kept, the likely cause.

    One that could not be `tried` counts as kept.
    """

    promise: str
    kept: bool
    detail: str
    tried: bool = True
