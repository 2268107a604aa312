"""Each optimisation that only a GPU gets, and how to turn it off from outside."""

import contextlib
import pkgutil
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils import deterministic


class Switch(NamedTuple):
    """While it is off, `instead` is called in place of `target`, with that function before its arguments.

    `workload` names the run in which the optimisation should gain most. A call counts only if it has `keyword` set.
    """

    name: str
    workload: str
    target: str
    instead: Callable[..., Any]
    keyword: str = ""

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        """Raises if nothing was turned off: the run would show no gain, and a good optimisation might be deleted."""
        original, was_reached = pkgutil.resolve_name(self.target), False

        def replacement(*arguments: Any, **keywords: Any) -> Any:
            nonlocal was_reached
            if self.keyword and not keywords.get(self.keyword):
                return original(*arguments, **keywords)
            was_reached = True
            return self.instead(original, *arguments, **keywords)

        with mock.patch(self.target, replacement):
            yield
        if not was_reached:
            raise LookupError(f"the run never came to {self.target}")


def _unpinned(allocate: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any) -> torch.Tensor:
    return allocate(*arguments, **keywords | {"pin_memory": False})


def _on_the_compute_stream(_: Any, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


def _read_at_once(scalar: Callable[..., Any], *arguments: Any) -> float:
    return float(scalar(*arguments))


def _filling_new_memory(set_up: Callable[..., None], *arguments: Any) -> None:
    set_up(*arguments)
    deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]


def _crc_on_the_host(_: Any, words: torch.Tensor) -> torch.Tensor:
    return torch.tensor(zlib.crc32(words.cpu().numpy().data))


class _AsOnTheCpu(nn.Parameter):
    is_cuda = False


def _compared_as_on_the_cpu(sample: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    return _AsOnTheCpu(sample(*arguments), requires_grad=False)


SWITCHES = [
    Switch(
        "The update before the guard's verdict",
        "plain",
        "distrain.engine.optim.fused_step.has_step_hooks",
        lambda *_: True,
    ),
    Switch(
        "Fused AdamW, and with it that early update",
        "plain",
        "distrain.engine.optim.scheduled_optimizer._can_fuse",
        lambda *_: False,
    ),
    Switch(
        "Losses and metrics kept on the GPU until the step's one wait",
        "plain",
        "distrain.engine.metrics.loss_outputs.LossOutputs._scalar",
        _read_at_once,
    ),
    Switch("Pinned memory for the step's votes and flags", "plain", "torch.zeros", _unpinned, "pin_memory"),
    Switch(
        "A snapshot's first copy within the GPU",
        "plain",
        "distrain.checkpoint.staging._is_roomy",
        lambda *_: False,
    ),
    Switch("Pinned memory for snapshots and checkpoints", "plain", "torch.empty_like", _unpinned, "pin_memory"),
    Switch("Pinned batches", "large batches", "torch.empty", _unpinned, "pin_memory"),
    Switch(
        "A stream of their own for batches",
        "large batches",
        "distrain.data.loading.moving._copy_beside_compute",
        _on_the_compute_stream,
    ),
    Switch(
        "No filling of new tensors with NaN",
        "exact",
        "distrain.engine.determinism._on_cuda",
        _filling_new_memory,
    ),
    Switch(
        "Frozen weights checked on the GPU",
        "frozen blocks",
        "distrain.engine.frozen_weights._weighted_sum",
        _crc_on_the_host,
    ),
    Switch(
        "A callback's edits noticed with no wait",
        "a callback",
        "distrain.engine.rollback.callback_edits.CallbackEdits.sample",
        _compared_as_on_the_cpu,
    ),
]
