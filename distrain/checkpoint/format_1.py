"""Reads a checkpoint of format 1, which is two files of torch's, as the parts that a checkpoint has today."""

import pickle
import shutil
import tempfile
from typing import Any

import torch

from distrain.checkpoint import file_names
from distrain.checkpoint.encoding import is_dense
from distrain.checkpoint.lazy import ResidentTensor
from distrain.checkpoint.safetensors_file import DTYPE_NAMES
from distrain.checkpoint.shards import identity
from distrain.errors import InputError
from distrain.storage import Location
from distrain.trees import map_tensors


def open_part(file: Location, part: str) -> Any:
    """Its training state differs from today's in two ways.

    The optimizers' state is by the parameters' numbers, which loading still takes. And it has the way back within it.
    """
    tree = _open_file(file)
    if part == file_names.WEIGHTS:
        return tree
    way_back = tree["recovery"].get("way_back")
    if part == file_names.WAY_BACK:
        weights, training = way_back["state"]
        return {"weights": weights, "training": training, "frozen": []}
    tree["recovery"]["way_back"] = way_back and {"step": way_back["step"]}
    return tree


def _open_file(file: Location) -> Any:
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
        return tied.setdefault(identity(tensor), ResidentTensor(tensor))

    return map_tensors(tree, wrap)
