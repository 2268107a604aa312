"""The process's settings under `exact`, with which a kernel gives the same bits wherever it runs."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch
from torch.backends import cudnn
from torch.utils import deterministic

from distrain.errors import InputError


@contextlib.contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """The settings are put back afterwards, for a program that goes on."""
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # a CPU kernel cuts its sums by the number of threads
        if device.type == "cuda":
            _on_cuda(afterwards)
        try:
            yield
        except RuntimeError as error:
            if not (found := re.match(r"(.+?) does not have a deterministic implementation", str(error))):
                raise
            raise InputError(
                f"exact: torch has no deterministic kernel for {found[1]}. Use another operation, run that one on "
                "the CPU, or train without `exact`"
            ) from error


def _on_cuda(afterwards: contextlib.ExitStack) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    afterwards.callback(torch.use_deterministic_algorithms, was_on, warn_only=warned)
    torch.use_deterministic_algorithms(True)
    # Timing chooses other convolutions on each start. Filling each new tensor with NaN only shows bugs, and is slow.
    for owner, name in ((cudnn, "benchmark"), (deterministic, "fill_uninitialized_memory")):
        afterwards.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, False)
