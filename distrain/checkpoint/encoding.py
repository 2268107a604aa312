"""A packed tree as JSON and dense tensors, which is all that safetensors holds, and back. This is a stored format.

Numbers, text, None and lists stand for themselves. Any other value is an object whose first key names its kind.
"""

import base64
import math
from collections.abc import Callable
from typing import Any

import torch

from distrain.checkpoint.lazy import LazyTensor, read_all
from distrain.checkpoint.safetensors_file import DTYPE_NAMES
from distrain.checkpoint.serialization import is_late_buffer
from distrain.checkpoint.shards import local_part
from distrain.errors import InputError
from distrain.trees import is_plain

Description = dict[str, Any]  # of one dense tensor. It has the key "tensor", and whatever else its file needs

_MAX_INLINE_BYTES = 4096
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_SPARSE = {str(each): each for each in (torch.sparse_coo, torch.sparse_csc, torch.sparse_bsc, *_BY_ROWS)}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Encoder:
    """`describe` is given each dense tensor, lazy or not, with a name that no other has.

    A sparse tensor of up to `max_made_dense` values, zeros included, is stored as a dense one.
    """

    def __init__(self, describe: Callable[[str, Any], Description], max_made_dense: int = 0) -> None:
        self._describe, self._max_made_dense = describe, max_made_dense
        self._names: set[str] = set()

    def encode(self, value: Any, name: str = "") -> Any:
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, name)
        if isinstance(value, LazyTensor):
            return self._encode_dense(value, name)
        if isinstance(value, dict):
            return {"dict": self._encode_items(value, name)}
        if type(value) is list and is_plain(value) and not any(map(_is_non_finite, value)):
            return list(value)
        if isinstance(value, list | tuple):
            items = [self.encode(item, _below(name, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, bytes) and len(value) > _MAX_INLINE_BYTES:
            return {"bytes": self._encode_dense(torch.frombuffer(bytearray(value), dtype=torch.uint8), name)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        return {"float": str(value)} if _is_non_finite(value) else value

    def _encode_items(self, items: dict[Any, Any], name: str) -> Any:
        def name_of(key: Any) -> str:
            is_buffer = is_late_buffer(items)  # other programs know it by its own name
            return name if is_buffer else _below(name, key)

        pairs = [[self.encode(key, name), self.encode(item, name_of(key))] for key, item in items.items()]
        return dict(pairs) if all(type(key) is str for key in items) else pairs

    def _encode_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        if tensor.is_quantized:
            grid: list[Any]
            if tensor.qscheme() == torch.per_tensor_affine:
                grid = [tensor.q_scale(), tensor.q_zero_point()]
            else:
                grid = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]
            how = self.encode([*grid, tensor.dtype], name)
            return {"quantized": self.encode(tensor.dequantize(), name), "as": how}
        if tensor.layout in _SPARSE.values():
            return {"sparse": self.encode(self._content_of_sparse(tensor), name), "as": str(tensor.layout)}
        if not is_dense(tensor):
            raise InputError(
                f"{name} is a kind of tensor that safetensors cannot hold ({type(tensor).__name__}, {tensor.layout}, "
                f"on {tensor.device}); have the state_dict give its data as ordinary tensors"
            )
        tensor = tensor.resolve_conj().resolve_neg()
        if tensor.dtype in DTYPE_NAMES:
            return self._encode_dense(tensor, name)
        if tensor.is_complex():
            return {"complex": self.encode(torch.view_as_real(tensor), name)}
        return {"bits": self.encode(tensor.view(_WORDS[tensor.element_size()]), name), "as": self.encode(tensor.dtype)}

    def _content_of_sparse(self, tensor: torch.Tensor) -> Any:
        if tensor.numel() <= self._max_made_dense:
            return tensor.to_dense()
        if tensor.layout == torch.sparse_coo:
            entries = tensor.coalesce()
            return [entries.indices(), entries.values(), list(tensor.shape)]
        if tensor.layout in _BY_ROWS:
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values(), list(tensor.shape)]
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values(), list(tensor.shape)]

    def _encode_dense(self, tensor: Any, name: str) -> Description:
        while name in self._names:  # as with the keys 1 and "1"
            name += "'"
        self._names.add(name)
        return self._describe(name, tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values lie in memory as they are. A subclass that only wraps other tensors dispatches to Python."""
    part = local_part(tensor)
    is_wrapper = type(part).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return part.layout == torch.strided and not (is_wrapper or part.is_nested or part.is_meta or part.is_quantized)


def _is_non_finite(value: Any) -> bool:
    return type(value) is float and not math.isfinite(value)


def _below(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)


def decode(encoded: Any, find: Callable[[Description], LazyTensor]) -> Any:
    """Dense tensors stay lazy, as `find` gives them. Any other kind is read now."""

    def lazily(part: Any) -> Any:
        return decode(part, find)

    def now(part: Any) -> Any:
        return read_all(lazily(part))

    match encoded:
        case list(items):
            return list(items) if is_plain(items) else [lazily(item) for item in items]
        case {"tensor": _}:
            return find(encoded)
        case {"dict": dict(items)}:
            return {key: lazily(item) for key, item in items.items()}
        case {"dict": pairs}:
            return dict(lazily(pairs))
        case {"tuple": items}:
            return tuple(lazily(items))
        case {"float": text}:
            return float(text)
        case {"bytes": content}:
            return base64.b64decode(content) if isinstance(content, str) else now(content).numpy().tobytes()
        case {"dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"complex": pairs}:
            return torch.view_as_complex(now(pairs).contiguous())
        case {"bits": words, "as": dtype}:
            return now(words).view(now(dtype))
        case {"sparse": content, "as": kind}:
            return _sparse(now(content), _SPARSE[kind])
        case {"quantized": values, "as": how}:
            grid = now(how)
            quantize: Any = torch.quantize_per_channel if torch.is_tensor(grid[0]) else torch.quantize_per_tensor
            return quantize(now(values), *grid)
    return encoded


def _sparse(content: Any, layout: torch.layout) -> Any:
    if isinstance(content, list) and len(content) == 4:
        return torch.sparse_compressed_tensor(*content, layout=layout, check_invariants=True)
    if isinstance(content, list):
        content = torch.sparse_coo_tensor(*content, check_invariants=True).coalesce()
    return content if layout in (torch.sparse_bsr, torch.sparse_bsc) else content.to_sparse(layout=layout)
