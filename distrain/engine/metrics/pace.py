"""How fast this worker is by itself. Whole steps do not show it, since all wait for the slowest."""

import socket
from time import perf_counter
from typing import Any

import torch

from distrain.hub.messages import OwnTime

GPU_EVERY = 8  # steps


class Pace:
    """Times a step from its beginning to the end of its last forward pass, before which no worker waits for another."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._host = device, socket.gethostname()
        self._moments: list[Any] | None = None
        self._seconds, self._steps = 0.0, 0

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def start(self, step: int, is_even: bool) -> None:
        """Only a step counts that `is_even`, with as many micro-batches for every worker."""
        is_timed = is_even and (self._device.type != "cuda" or step % GPU_EVERY == 0)
        self._moments = [self._now()] if is_timed else None

    def stop(self) -> None:
        if self._moments and len(self._moments) == 1:
            self._moments.append(self._now())

    def count(self) -> None:
        """After the step has waited for the device."""
        if self._moments:
            began, ended = self._moments
            self._seconds += ended - began if isinstance(began, float) else began.elapsed_time(ended) / 1e3
            self._steps, self._moments = self._steps + 1, None

    def drain(self) -> OwnTime:
        found, self._seconds, self._steps = OwnTime(self._host, self._seconds, self._steps), 0.0, 0
        return found
