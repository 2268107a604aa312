"""Reads and writes safetensors files a block at a time, on any storage. The library needs a local or a whole one."""

import json
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from distrain.checkpoint.lazy import LazyTensor
from distrain.errors import InputError
from distrain.storage import Location

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes
_READ_AHEAD = 4 << 20  # on an object store, where each read is a request


def size_of(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def write_tensors(tensors: Mapping[str, LazyTensor], metadata: dict[str, str], write: Callable[[Any], object]) -> None:
    """The widest types go first, so that every tensor is aligned for a reader that maps the file."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, Any] = {_METADATA: metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + size_of(tensor)]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(-(-len(text) // 8) * 8)
    write(len(text).to_bytes(8, "little") + text)
    for name in names:
        for block in tensors[name].blocks():
            write(_bytes_of(block))


def _bytes_of(flat: torch.Tensor) -> memoryview:
    """`as_strided`, because a tensor of one value counts as contiguous whatever its stride, which `view` refuses."""
    return flat.contiguous().as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


class SafetensorsFile:
    """An open file, with its `metadata` and its `tensors` by name. It closes when they are no longer used."""

    def __init__(self, location: Location) -> None:
        self._location, self._stream = location, location.open()
        weakref.finalize(self, self._stream.close)
        self._window = (0, b"")
        self._stream.seek(0, 2)
        self._size = self._stream.tell()
        try:
            header = self._read_header()
            self.metadata: dict[str, str] = dict(header.pop(_METADATA, None) or {})
            self._entries = {name: self._checked(name, entry) for name, entry in header.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{location} is damaged, or is no safetensors file: {error}") from None

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {name: self.tensor(name) for name in self._entries}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, name: str) -> LazyTensor:
        return _FileTensor(self, *self._entries[name])

    def _read_header(self) -> Any:
        self._stream.seek(0)
        length = int.from_bytes(self._stream.read(8), "little")
        self._start = 8 + length
        if length > _LARGEST_HEADER or self._start > self._size:
            raise ValueError("it has no header")
        return json.loads(self._stream.read(length))

    def _checked(self, name: str, entry: dict[str, Any]) -> tuple[list[int], torch.dtype, int]:
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name} has the unknown type {entry['dtype']}")
        shape, dtype, (start, stop) = entry["shape"], DTYPES[entry["dtype"]], entry["data_offsets"]
        if any(type(each) is not int or each < 0 for each in (*shape, start, stop)):
            raise ValueError(f"{name} has a size that is no whole number")
        if stop - start != math.prod(shape) * dtype.itemsize or self._start + stop > self._size:
            raise ValueError(f"{name} is cut short")
        return shape, dtype, self._start + start

    def read_into(self, target: memoryview, offset: int) -> None:
        if self._location.local or len(target) > _READ_AHEAD // 4:
            self._stream.seek(offset)
            found = self._stream.readinto(target)  # type: ignore[attr-defined]
        else:
            start, content = self._window
            if not start <= offset <= start + len(content) - len(target):
                self._stream.seek(offset)
                self._window = start, content = offset, self._stream.read(_READ_AHEAD)
            wanted = content[offset - start : offset - start + len(target)]
            found = len(wanted)
            target[:found] = wanted
        if found != len(target):
            raise InputError(f"{self._location} was cut short while it was being read")


class _FileTensor(LazyTensor):
    def __init__(self, file: SafetensorsFile, shape: list[int], dtype: torch.dtype, offset: int) -> None:
        super().__init__(shape, dtype)
        self._file, self._offset = file, offset

    def values(self, start: int, stop: int) -> torch.Tensor:
        block = torch.empty(stop - start, dtype=self.dtype)
        self._file.read_into(_bytes_of(block), self._offset + start * self.dtype.itemsize)
        return block
