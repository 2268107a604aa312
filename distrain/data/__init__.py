"""Training and validation data: from a place in an epoch's order to a batch."""

from distrain.data.fingerprint import change_in, to_keep
from distrain.data.inspection import inspect
from distrain.data.opening import fingerprints, needs_ray, open_train, open_valid, prepare
from distrain.data.source import Source

__all__ = [
    "Source",
    "change_in",
    "fingerprints",
    "inspect",
    "needs_ray",
    "open_train",
    "open_valid",
    "prepare",
    "to_keep",
]
