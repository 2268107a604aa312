"""Visits the tensors in nested state."""

from collections.abc import Callable
from typing import Any

import torch

from distrain.checkpoint.serialization import is_plain


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Visits the tensors of a packed tree in a fixed order."""
    if is_plain(tree):
        return tree
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(item, change) for key, item in tree.items()}
    return type(tree)(map_tensors(item, change) for item in tree) if isinstance(tree, list | tuple) else tree


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """A sparse, quantised or wrapped tensor has no bits of its own to look at."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense
