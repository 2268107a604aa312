"""What a run stores of an object, by which it tells whether it is given the same one again.

It must come out alike each time that a script runs, so weights and generators are left out. Text is stored only as a
digest, since any attribute might hold a secret.
"""

import hashlib
import math
import os
import re
import types
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from distrain.config.objects.content import content_digest
from distrain.installed import is_users_file
from distrain.objects import attributes
from distrain.redaction import is_secret

_MAX_DEPTH = 6
_MAX_ATTRIBUTES = 200
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe_object(value: Any) -> dict[str, Any]:
    """Each public attribute by name: a number as it is, and anything else as a short digest."""
    described = {name: _shown(_gist(item, 0)) for name, item in list(_settings(value).items())[:_MAX_ATTRIBUTES]}
    if isinstance(value, nn.Module):
        described |= {name: _shown(_outline(child)) for name, child in value.named_children()}
        tensors = value.state_dict(keep_vars=True).items()
        described["<weights>"] = _shown([(name, _form(each)) for name, each in tensors if torch.is_tensor(each)])
    return {name: item for name, item in described.items() if not is_secret(name, item)}


def _settings(value: Any) -> dict[str, Any]:
    """Its public attributes, less any that a module saves in its `state_dict`."""
    if isinstance(value, partial):
        return _settings(value.func) | {f"argument {n}": each for n, each in enumerate(value.args)} | value.keywords
    if isinstance(value, types.MethodType):
        return _settings(value.__self__)
    found = dict(attributes(value) or {})
    if isinstance(value, nn.Module):
        saved = value.state_dict(keep_vars=True)
        found |= {name: each for name, each in value.named_buffers(recurse=False) if name not in saved}
        del found["training"]
    return {name: item for name, item in found.items() if not name.startswith("_") and not is_secret(name, item)}


def _outline(module: nn.Module) -> Any:
    """A library's module shows its settings in its `repr`, while its attributes change between releases."""
    own = [_gist(_settings(each), 1) for each in module.modules() if _is_users(type(each))]
    return _ADDRESS.sub("", repr(module)), own


def _is_users(kind: type) -> bool:
    methods = [each for each in vars(kind).values() if type(each) is types.FunctionType]
    return any(is_users_file(each.__code__.co_filename) for each in methods)


def _form(tensor: torch.Tensor) -> Any:
    return None if nn.parameter.is_lazy(tensor) else (tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad)


def _gist(value: Any, depth: int) -> Any:
    """Plain values that stand for it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Enum | torch.dtype):
        return str(value)
    if isinstance(value, str | os.PathLike):  # a project may move
        return os.path.basename(value) if os.path.isabs(value) else os.fspath(value)
    if isinstance(value, np.ndarray) or (torch.is_tensor(value) and not value.requires_grad):
        return content_digest(value)
    if isinstance(value, nn.Module):
        return _ADDRESS.sub("", repr(value))
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return value.__qualname__
    if depth < _MAX_DEPTH:
        if isinstance(value, Mapping):
            items = ((name, item) for name, item in value.items() if not is_secret(str(name), item))
            return sorted(repr((_gist(name, depth + 1), _gist(item, depth + 1))) for name, item in items)
        if isinstance(value, set | frozenset):
            return sorted(repr(_gist(item, depth + 1)) for item in value)
        if isinstance(value, list | tuple):
            return [_gist(item, depth + 1) for item in value]
        if isinstance(value, types.SimpleNamespace | partial) or _is_users(type(value)) or _is_record(value):
            return type(value).__qualname__, _gist(_settings(value), depth + 1)
    return type(value).__qualname__


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") or type(value).__name__ in ("Namespace", "Compose")


def _shown(gist: Any) -> Any:
    if type(gist) in (bool, int) or (type(gist) is float and math.isfinite(gist)):
        return gist
    return "none" if gist is None else f"#{hashlib.sha256(ascii(gist).encode()).hexdigest()[:8]}"
