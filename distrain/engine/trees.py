"""Nested state: made safe for torch's restricted loader, and copied to the host."""

from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from distrain.errors import InputError

_TAG = "__distrain__"
_PLAIN = {type(None), bool, int, float, str, bytes}


def _is_flat(value: Any) -> bool:
    """Such lists, the spike guard's histories above all, are most of a small model's state."""
    return type(value) is list and _PLAIN.issuperset(map(type, value))


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Visits the tensors of a packed tree in a fixed order."""
    if type(tree) in _PLAIN or _is_flat(tree):
        return tree
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(item, change) for key, item in tree.items()}
    return type(tree)(map_tensors(item, change) for item in tree) if isinstance(tree, list | tuple) else tree


def pack(value: Any, where: str) -> Any:
    """A new tree of only what `weights_only=True` loads. The tensors are shared, not copied."""
    if type(value) in _PLAIN:
        return value
    if _is_flat(value):
        return list(value)
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcUS":
        return {_TAG: "array", "dtype": value.dtype.str, "shape": list(value.shape), "data": value.tobytes()}
    if isinstance(value, PurePath):
        return {_TAG: "path", "text": str(value)}
    if isinstance(value, Mapping):
        return {pack(key, where): pack(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple | set | deque):
        items = [pack(item, where) for item in value]
        if isinstance(value, set | deque):
            return {
                _TAG: "set" if isinstance(value, set) else "deque",
                "items": items,
                "most": getattr(value, "maxlen", None),
            }
        return tuple(items) if isinstance(value, tuple) else items
    raise InputError(f"{where} is a {type(value).__name__}, which cannot be saved without pickle; use plain values")


def unpack(tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)(unpack(item) for item in tree)
    if not isinstance(tree, dict):
        return tree
    match tree.get(_TAG):
        case "array":
            return np.frombuffer(tree["data"], tree["dtype"]).reshape(tree["shape"]).copy()
        case "path":
            return Path(tree["text"])
        case "set":
            return set(unpack(tree["items"]))
        case "deque":
            return deque(unpack(tree["items"]), tree["most"])
    return {key: unpack(item) for key, item in tree.items()}


class HostCopy:
    """Copies trees into the same host memory each time: touching fresh pages costs more than the copy itself."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def take(self, tree: Any) -> Any:
        """The copy is good until the next call. Tied tensors stay tied."""
        copies: dict[Any, torch.Tensor] = {}
        devices = set()

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            key = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
            if key not in copies:
                devices.add(tensor.device)
                copies[key] = self._buffer(len(copies), tensor).copy_(tensor, non_blocking=True)
            return copies[key]

        copied = map_tensors(tree, copy)
        del self._buffers[len(copies) :]
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return copied

    def _buffer(self, index: int, like: torch.Tensor) -> torch.Tensor:
        known = self._buffers[index] if index < len(self._buffers) else None
        if known is None or known.shape != like.shape or known.dtype != like.dtype:
            known = torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
            self._buffers[index : index + 1] = [known]
        return known
