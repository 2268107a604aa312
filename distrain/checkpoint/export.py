"""A checkpoint's weights as a safetensors file, and back.

safetensors holds only dense tensors of the usual types. Any other entry of a `state_dict` is described in the file's
metadata, as JSON in which each tensor is the name of an ordinary one in the file.
"""

import base64
import json
import os
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from distrain import layout
from distrain.checkpoint.serialization import is_late_buffer
from distrain.errors import InputError, suggest
from distrain.storage import Location

_STATE = "distrain.state"
_LARGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes
_MAX_MADE_DENSE = 1 << 26  # values of a sparse tensor, zeros included
_SPARSE = {str(each): each for each in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}


def part_of(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    """A submodule's weights, under the names that it gives them itself."""
    prefix = f"{module}."
    part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    if not part:
        modules = dict.fromkeys(name.partition(".")[0] for name in weights if "." in name)
        raise InputError(f"the task has no weights in a module called {module}; {suggest(module, modules)}")
    return part


def write_safetensors(weights: Mapping[str, Any], out: Location, step: int) -> None:
    """`weights` are packed, as a checkpoint has them."""
    encoder = _Encoder()
    state = {name: encoder.encode(value, name) for name, value in weights.items()}
    state = {name: description for name, description in state.items() if description != {"tensor": name}}
    metadata = {"format": "pt", "step": str(step)} | ({_STATE: json.dumps(state)} if state else {})
    try:
        content = safetensors.torch.save(encoder.tensors, metadata)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"safetensors cannot hold these weights: {error}; in Python, use `run.weights()`") from None
    try:
        if _is_of_a_run(out):
            raise InputError(f"{out} is a name that the run in that folder needs; give another")
        if not _may_replace(out):
            raise InputError(f"{out} exists, and is not an export of distrain's; give another name, or delete it first")
        out.remove_drafts()
        out.write(content)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None


def read_safetensors(source: Location) -> dict[str, Any]:
    """Any safetensors file. An export gives the packed weights that it was made from."""
    tensors = safetensors.torch.load_file(source.path) if source.local else safetensors.torch.load(source.read())
    try:
        state = json.loads(_metadata(source).get(_STATE, "{}"))
        described = {name: _decode(description, tensors) for name, description in state.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{source} is damaged: its {_STATE} cannot be read: {error}") from None
    return tensors | described


def _metadata(file: Location) -> dict[str, str]:
    """Empty if it is no safetensors file. The library reads metadata only from a local one."""
    with file.open() as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            return dict(json.loads(stream.read(size))["__metadata__"]) if size <= _LARGEST_HEADER else {}
        except (ValueError, KeyError, TypeError):
            return {}


def _is_of_a_run(out: Location) -> bool:
    """Such a file may be empty, or not there yet."""
    return out.name in layout.WRITTEN and Location(str(out).removesuffix(out.name) + layout.METADATA).exists()


def _may_replace(out: Location) -> bool:
    if not (os.path.lexists(out.path) if out.local else out.exists()):
        return True
    if not out.info().is_file:
        return False
    return out.info().size == 0 or _metadata(out).keys() - {_STATE} == {"format", "step"}


class _Encoder:
    """Describes values as JSON, and collects the tensors in them."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._storages: set[int] = set()

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, name)
        if isinstance(value, dict):
            pairs = []
            for index, (key, item) in enumerate(value.items()):
                is_buffer = is_late_buffer(value) and torch.is_tensor(item)  # other programs know it by its own name
                pairs.append([self.encode(key, name), self.encode(item, name if is_buffer else f"{name}/{index}")])
            return {"dict": pairs}
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{name}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        return value

    def _encode_tensor(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        if tensor.is_quantized:
            grid: list[Any]
            if tensor.qscheme() == torch.per_tensor_affine:
                grid = [tensor.q_scale(), tensor.q_zero_point()]
            else:
                grid = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]
            how = self.encode([*grid, tensor.dtype], name)
            return {"quantized": self.encode(tensor.dequantize(), name), "as": how}
        if tensor.layout != torch.strided:
            if tensor.numel() <= _MAX_MADE_DENSE:
                return {"sparse": self.encode(tensor.to_dense(), name), "as": str(tensor.layout)}
            entries = tensor.to_sparse_coo().coalesce()
            parts = [entries.indices(), entries.values(), list(entries.shape)]
            return {"sparse": self.encode(parts, name), "as": str(tensor.layout)}
        if tensor.is_complex() and tensor.dtype != torch.complex64:
            return {"complex": self.encode(torch.view_as_real(tensor.resolve_conj()), name)}
        address = tensor.untyped_storage().data_ptr()  # safetensors refuses tensors that share memory, as tied ones do
        self.tensors[name] = (tensor.clone() if address in self._storages else tensor).resolve_conj().contiguous()
        self._storages.add(address)
        return {"tensor": name}


def _decode(description: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Takes the tensors that it uses out of `tensors`."""
    match description:
        case list(items):
            return [_decode(item, tensors) for item in items]
        case {"tensor": name}:
            return tensors.pop(name)
        case {"dict": pairs}:
            return dict(_decode(pairs, tensors))
        case {"tuple": items}:
            return tuple(_decode(items, tensors))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"complex": pairs}:
            return torch.view_as_complex(_decode(pairs, tensors))
        case {"sparse": content, "as": kind}:
            tensor = _decode(content, tensors)
            if isinstance(tensor, list):
                tensor = torch.sparse_coo_tensor(*tensor, check_invariants=True).coalesce()
            return tensor.to_sparse(layout=_SPARSE[kind]) if kind in _SPARSE else tensor
        case {"quantized": values, "as": how}:
            grid = _decode(how, tensors)
            quantize: Any = torch.quantize_per_channel if torch.is_tensor(grid[0]) else torch.quantize_per_tensor
            return quantize(_decode(values, tensors), *grid)
    return description
