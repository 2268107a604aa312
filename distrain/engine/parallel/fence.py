"""Keeps what an aborted collective leaves behind away from the weights, and wakes those who wait for it.

An aborted NCCL collective raises nothing: it ends early, with unfinished sums, and may pass those on to its neighbours.
So every worker's fence is closed before any worker aborts, and nothing that arrives behind a closed fence is used.
"""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.torch_internals import backends_of_all_groups

POLL = timedelta(seconds=0.1)
_UNSENT_TAG = 0x5D_FFFF


class GroupBroken(dist.DistError):
    """The group has lost a worker, so its collectives are not to be trusted."""


class Fence:
    """One process group's. Any thread may close it, for good. `on_gloo` is whether the device's collectives are."""

    def __init__(self, device: torch.device, on_gloo: bool = True) -> None:
        self._device, self._on_gloo = device, on_gloo
        self._flag = torch.zeros((), pin_memory=device.type == "cuda")
        self._flag_on_host = self._flag.numpy()
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self._flag_on_host[()] = 1

    def check(self) -> None:
        if self.is_closed:
            raise GroupBroken("another worker was lost")

    def on_device(self) -> torch.Tensor:
        """1 if it is closed by the time that the device gets here, which is after the collectives queued so far."""
        return self._flag.to(self._device, non_blocking=True, copy=True)

    def wait(self, work: Any) -> None:
        """For a collective. Gloo never wakes one whose message was half received when its sender died (torch 2.13)."""
        while self._on_gloo and not work.is_completed():
            self.check()
            with contextlib.suppress(RuntimeError):  # the wait has timed out; a failure is raised again below
                work.wait(POLL)
        work.wait()


def abort_collectives() -> None:
    """Ends those of every process group, from any thread. The groups are of no use afterwards."""
    for backend in backends_of_all_groups():
        if isinstance(backend, dist.ProcessGroupGloo):
            _close_connections(backend)
        else:
            backend.abort()


def _close_connections(gloo: Any) -> None:
    """Gloo's own abort does nothing, but it closes all of a group's connections when one wait times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.zeros(1)], peer, _UNSENT_TAG).wait(timedelta(milliseconds=1))
