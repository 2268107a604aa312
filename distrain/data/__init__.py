"""Training and validation data: from a place in an epoch's order to a batch."""

from distrain.data.fingerprint import change_in, to_keep
from distrain.data.inspection import inspect
from distrain.data.opening import fingerprints, open_train, open_valid, prepare
from distrain.data.preparing import needs_ray
from distrain.data.rereading import read_otherwise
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
    "read_otherwise",
    "to_keep",
]
