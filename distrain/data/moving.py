"""Takes a batch of any shape to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def to_device(batch: Any, device: torch.device) -> Any:
    """The same batch with its tensors on `device`. The copies are queued, not waited for."""

    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(device, non_blocking=True)
        return item.to(device) if callable(getattr(item, "to", None)) else item

    return map_leaves(batch, move)


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild tuples, lists, mappings and dataclasses around changed items. Whatever has a `to` is an item."""
    if type(batch) is dict:
        return {name: map_leaves(item, change) for name, item in batch.items()}
    if isinstance(batch, str | bytes):
        return batch
    if callable(getattr(batch, "to", None)):
        return change(batch)
    if isinstance(batch, tuple | list):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        rebuilt = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for name, item in batch.items():
            rebuilt[name] = map_leaves(item, change)
        return rebuilt
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)  # dataclasses.replace would run __post_init__ a second time
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, map_leaves(getattr(batch, field.name), change))
        return twin
    return change(batch)
