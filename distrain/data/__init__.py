"""Training and validation data: from a place in an epoch's order to a batch."""

from distrain.data.inspection import inspect
from distrain.data.opening import needs_ray, open_train, open_valid, prepare
from distrain.data.source import Source

__all__ = ["Source", "inspect", "needs_ray", "open_train", "open_valid", "prepare"]
