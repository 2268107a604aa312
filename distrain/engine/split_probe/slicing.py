"""Cuts rows out of a finished batch, for when making it again would draw other random numbers."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from distrain.engine.split_probe.constant_noise import Obstacle


def rows_of(batch: Any, span: slice, rows: int) -> Any:
    """A copy of some of its `rows`, if each thing in it plainly has one entry for each."""
    if isinstance(batch, torch.Tensor | np.ndarray) and (not batch.ndim or len(batch) == rows):
        return copy.deepcopy(batch[span] if batch.ndim else batch)
    if batch is None or isinstance(batch, str | bytes | int | float):
        return batch
    if type(batch) is list and len(batch) == rows:
        return copy.deepcopy(batch[span])
    if isinstance(batch, list | tuple):
        items = [rows_of(item, span, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        part = copy.copy(batch)
        part.update({name: rows_of(item, span, rows) for name, item in batch.items()})
        return part
    if dataclasses.is_dataclass(batch):
        twin = copy.copy(batch)
        vars(twin).update(rows_of(vars(batch), span, rows))
        return twin
    raise Obstacle("its batches are made with random numbers, and cannot be cut into rows")
