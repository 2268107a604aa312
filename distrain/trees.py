"""Maps a function over the leaves of nested containers: a batch, or a checkpoint's state."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

PLAIN_TYPES = frozenset((type(None), bool, int, float, str))


def is_plain(value: Any) -> bool:
    """Whether it is a number, text, None, or a list of those, as the spike guard's long histories are."""
    return type(value) in PLAIN_TYPES or (type(value) is list and PLAIN_TYPES.issuperset(map(type, value)))


def is_movable(value: Any) -> bool:
    """Whether it has a `to` method, as a tensor, a tokenizer's output or a graph has."""
    return callable(getattr(value, "to", None))


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the tuples, lists, mappings and dataclasses in `tree`, with each leaf changed, in a fixed order.

    Whatever is movable is a leaf, even if it is a container too. Plain values and bytes are kept as they are.
    """
    kind = type(tree)
    if kind is torch.Tensor:  # the commonest cases come first, as every batch passes through here
        return change(tree)
    if kind is dict:
        return {key: map_leaves(item, change) for key, item in tree.items()}
    if is_plain(tree) or kind is bytes:
        return list(tree) if kind is list else tree
    if is_movable(tree):
        return change(tree)
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(item, change) for item in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return kind(*items) if is_named_tuple else kind(items)
    if isinstance(tree, Mapping):
        rebuilt = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, item in tree.items():
            rebuilt[key] = map_leaves(item, change)
        return rebuilt
    if dataclasses.is_dataclass(kind):
        rebuilt = copy.copy(tree)  # dataclasses.replace would run __post_init__ a second time
        for field in dataclasses.fields(tree):
            object.__setattr__(rebuilt, field.name, map_leaves(getattr(tree, field.name), change))
        return rebuilt
    return change(tree)


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of `tree` with each tensor changed, and the other leaves as they are."""
    return map_leaves(tree, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether it has bits of its own to look at, which a sparse, quantised or wrapped tensor has not."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense
