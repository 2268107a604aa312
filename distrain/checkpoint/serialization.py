"""State as only what torch's restricted loader reads, and back again as it was."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from distrain.errors import InputError
from distrain.trees import PLAIN_TYPES, is_plain

_TAG = "__distrain__"
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}


class NothingToLoadInto(InputError):
    """Stored state belongs to an object that does not exist yet."""


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def pack(value: Any, where: str) -> Any:
    """A new tree, whose tensors are shared and not copied. `where` names the value in a refusal."""
    if is_plain(value):
        return list(value) if isinstance(value, list) else value
    if type(value) is bytes:  # an empty one is pickled as a call of `bytes`, which the loader refuses (torch 2.13)
        return value or {_TAG: "no bytes"}
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, torch.dtype | torch.device):
        return value
    if has_state_dict(value):
        return {_TAG: "object", "state": pack(value.state_dict(), f"{where}.state_dict()")}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        array = np.asarray(value)  # an empty NumPy string has a type of no size, which cannot be read back
        return {_TAG: kind, "dtype": array.dtype.str, "shape": list(array.shape), "data": pack(array.tobytes(), where)}
    if isinstance(value, PurePath):
        return {_TAG: "path", "text": str(value)}
    if isinstance(value, Mapping):
        return _pack_mapping(value, where)
    if isinstance(value, set | deque):
        items = [pack(item, where) for item in value]
        return {
            _TAG: "set" if isinstance(value, set) else "deque",
            "items": items,
            "most": getattr(value, "maxlen", None),
        }
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return (tuple if isinstance(value, tuple) else list)(pack(item, where) for item in value)
    raise InputError(f"{where} is a {type(value).__name__}, which cannot be saved without pickle; use plain values")


def _pack_mapping(value: Mapping[Any, Any], where: str) -> dict[Any, Any]:
    items = {
        key.item() if isinstance(key, np.generic) else key: pack(item, f"{where}[{key!r}]")
        for key, item in value.items()
    }
    if odd := [key for key in items if not all(map(_can_be_key, key if type(key) is tuple else [key]))]:
        raise InputError(f"{where} has a {type(odd[0]).__name__} as a key; use numbers, text or tuples of those")
    if isinstance(value, defaultdict):
        if value.default_factory not in _FACTORIES.values():
            raise InputError(f"{where} is a defaultdict whose default cannot be saved without pickle; use a dict")
        return {_TAG: "defaultdict", "items": items, "default": getattr(value.default_factory, "__name__", "")}
    return {_TAG: type(value).__name__, "items": items} if type(value) in (Counter, OrderedDict) else items


def _can_be_key(value: Any) -> bool:
    return type(value) in PLAIN_TYPES or (type(value) is bytes and value != b"")


def pack_late_buffer(buffer: torch.Tensor) -> dict[str, Any]:
    """Marks a buffer that was registered during training, so that loading can tell it from a stray weight."""
    return {_TAG: "late buffer", "tensor": buffer}


def is_late_buffer(packed: Any) -> bool:
    return isinstance(packed, dict) and packed.get(_TAG) == "late buffer"


def unpack(tree: Any) -> Any:
    """An object that had a `state_dict` comes back as that."""
    return _unpack(tree, None, None)


def unpack_into(live: Any, tree: Any, where: str) -> Any:
    """`live` is the same state as it is now. Each object in it is loaded with its stored state, and stands for it."""
    return _unpack(tree, live, where)


def _unpack(tree: Any, live: Any, where: str | None) -> Any:
    if is_plain(tree):
        return list(tree) if isinstance(tree, list) else tree
    if isinstance(tree, list | tuple):
        items = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else {}
        return type(tree)(_unpack(item, items.get(index), where) for index, item in enumerate(tree))
    if not isinstance(tree, dict):
        return tree
    match tree.get(_TAG):
        case "array" | "scalar":
            array = np.frombuffer(unpack(tree["data"]), tree["dtype"]).reshape(tree["shape"]).copy()
            return array if tree[_TAG] == "array" else array[()]
        case "no bytes":
            return b""
        case "path":
            return Path(tree["text"])
        case "set":
            return set(unpack(tree["items"]))
        case "deque":
            return deque(_unpack(tree["items"], live, where), tree["most"])
        case "Counter" | "OrderedDict":
            return (Counter if tree[_TAG] == "Counter" else OrderedDict)(_unpack(tree["items"], live, where))
        case "defaultdict":
            return defaultdict(_FACTORIES[tree["default"]], _unpack(tree["items"], live, where))
        case "late buffer":
            return tree["tensor"]
        case "object":
            return unpack(tree["state"]) if where is None else _load_object(tree["state"], live, where)
    known = live if isinstance(live, Mapping) else {}
    return {key: _unpack(item, known.get(key), where and f"{where}[{key!r}]") for key, item in tree.items()}


def _load_object(state: Any, live: Any, where: str) -> Any:
    if not has_state_dict(live):
        raise NothingToLoadInto(
            f"{where} was an object with a state_dict, and now there is none to load that into; create it in __init__"
        )
    live.load_state_dict(_unpack(state, live.state_dict(), where))
    return live
