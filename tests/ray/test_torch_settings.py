"""What one trial sets in torch does not reach the next. The oracle is a process in which no trial has run."""

import pytest
import torch
from forks import CONTEXT
from torch import backends

from distrain.ray.workers.torch_settings import TorchSettings

CHANGES = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = backends.cuda.matmul.fp32_precision = 'ieee'",
    "backends.cuda.matmul.allow_tf32 = backends.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium'); backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.enable_flash_sdp(False); backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    "torch.set_default_dtype(torch.float64); torch.set_default_device('meta'); torch.set_grad_enabled(False)",
]


def observe():
    kernels = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [
        *(each.fp32_precision for each in kernels),
        backends.cudnn.benchmark,
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        str(torch.ones(1).device),
        str(torch.get_default_dtype()),
        torch.is_grad_enabled(),
    ]


def next_trial(before):
    if before:
        settings = TorchSettings()
        exec(before)
        settings.restore()
    found = [observe(), torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32]
    backends.fp32_precision = "tf32"
    return [*found, observe()]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.processes
def test_the_next_trial_finds_torch_as_a_fresh_process_has_it(change):
    with CONTEXT.Pool(1, maxtasksperchild=1) as pool:
        assert pool.apply(next_trial, [change]) == pool.apply(next_trial, [None])
