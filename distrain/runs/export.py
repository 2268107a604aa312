"""Writes a checkpoint's weights as safetensors."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from distrain.errors import InputError, suggest
from distrain.storage import Location


def part_of(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    """A submodule's weights, under the names that it gives them itself."""
    prefix = f"{module}."
    part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    if not part:
        modules = dict.fromkeys(name.partition(".")[0] for name in weights if "." in name)
        raise InputError(f"the task has no weights in a module called {module}; {suggest(module, modules)}")
    return part


def write_safetensors(weights: Mapping[str, Any], out: Location, notes: dict[str, str]) -> None:
    """safetensors refuses tensors that share memory, so each name of a tied one gets a copy."""
    tensors, seen = {}, set()
    for name, value in weights.items():
        if isinstance(value, torch.Tensor):  # a module's extra state may be anything
            value = value.to_dense()
            address = value.untyped_storage().data_ptr()
            tensors[name] = (value.clone() if address in seen else value).contiguous()
            seen.add(address)
    try:
        out.write(safetensors.torch.save(tensors, {"format": "pt", **notes}))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None
