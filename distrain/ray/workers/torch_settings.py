"""torch's global settings that can change a result, remembered so as to be put back."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn

from distrain.torch_internals import get_fp32_precision, set_fp32_precision

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attributes(owner: object, *names: str) -> list[Setting]:
    return [(partial(getattr, owner, name), partial(setattr, owner, name)) for name in names]


def _precisions(backend: str, *operators: str) -> list[Setting]:
    get, put = get_fp32_precision, set_fp32_precision
    return [(partial(get, backend, operator), partial(put, backend, operator)) for operator in operators]


# The order matters: an fp32 precision that was never set follows the wider one, and the older switches set several.
_SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    *_precisions("generic", "all"),
    *_precisions("cuda", "all"),
    *_precisions("mkldnn", "all"),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *_attributes(cudnn, "enabled", "benchmark", "deterministic", "allow_tf32"),
    *_precisions("cuda", "matmul", "conv", "rnn"),
    *_precisions("mkldnn", "matmul", "conv", "rnn"),
    *_attributes(cuda.matmul, "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"),
    *_attributes(cuda.matmul, "allow_fp16_accumulation"),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
]


class TorchSettings:
    def __init__(self) -> None:
        self._values = [get() for get, _ in _SETTINGS]

    def restore(self) -> None:
        """Only what has changed is set, as a precision that has been set no longer follows the wider one."""
        torch.set_default_device(None)
        for (get, put), value in zip(_SETTINGS, self._values, strict=True):
            with contextlib.suppress(RuntimeError):  # an older switch cannot be read once a newer one contradicts it
                if get() == value:
                    continue
            put(value)
