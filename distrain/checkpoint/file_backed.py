"""Builds a model that the host has no room for, by keeping its large tensors in files, as until it is sharded.

The user's constructor runs as it is, so the weights are those of an unsharded run. The kernel can write these pages out
and drop them, which it cannot do with ordinary memory.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from distrain.errors import InputError
from distrain.torch_internals import TorchDispatchMode, operator_schema
from distrain.trees import has_plain_storage

MIN_BYTES = 1 << 20


@contextlib.contextmanager
def large_tensors_in_files(wanted: bool = True) -> Iterator[None]:
    if not wanted:
        yield
        return
    # transformers 5 loads weights in threads, which a dispatch mode does not reach.
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), _FileBacked():
        yield


class _FileBacked(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        is_large = type(out) is torch.Tensor and out.is_cpu and has_plain_storage(out) and out.nbytes >= MIN_BYTES
        if not (is_large and out.is_contiguous()) or operator_schema(func).returns[0].alias_info:
            return out
        backed = _in_a_file(out)
        return backed if func.overloadpacket.__name__.startswith("empty") else backed.copy_(out)


def _in_a_file(like: torch.Tensor) -> torch.Tensor:
    """The file has no name by the time this returns, so it goes with the tensor or the process."""
    with tempfile.NamedTemporaryFile(prefix="distrain-weights-") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, like.nbytes)  # or a full disk would end the process with SIGBUS
        except OSError as error:
            raise InputError(
                f"shard: the model is built in files under {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to "
                "a local disk with room for one copy for each of the host's workers"
            ) from None
        return torch.from_file(file.name, shared=True, size=like.numel(), dtype=like.dtype).view(like.shape)
