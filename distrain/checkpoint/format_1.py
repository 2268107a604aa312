"""Reads a checkpoint of format 1, which is two files of torch's, as the parts that a checkpoint has today."""

import pickle
import shutil
import tempfile
from typing import Any

import torch

from distrain.checkpoint.encoding import is_dense
from distrain.checkpoint.lazy import ResidentTensor
from distrain.checkpoint.safetensors_file import DTYPE_NAMES
from distrain.errors import InputError
from distrain.storage import Location
from distrain.trees import map_tensors


def open_file(file: Location) -> Any:
    """It is mapped into memory, so that a worker pays only for the rows that it reads."""
    if file.local:
        return _lazily(_load(file.path, file))
    with tempfile.NamedTemporaryFile() as copy, file.open() as stream:  # the mapping outlives the name
        shutil.copyfileobj(stream, copy, 16 << 20)
        copy.flush()
        return _lazily(_load(copy.name, file))


def _load(path: str, file: Location) -> Any:
    """torch's restricted loader builds tensors and plain values, and runs no code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError):
        raise InputError(f"{file} holds more than tensors, so it was not loaded") from None


def _lazily(tree: Any) -> Any:
    tied: dict[tuple[Any, ...], ResidentTensor] = {}

    def wrap(tensor: torch.Tensor) -> Any:
        if not is_dense(tensor) or tensor.dtype not in DTYPE_NAMES or tensor.is_conj() or tensor.is_neg():
            return tensor
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        return tied.setdefault(key, ResidentTensor(tensor))

    return map_tensors(tree, wrap)
