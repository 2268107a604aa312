"""How long training waits for a checkpoint of 400 MB, beside a blocking torch.save, and the memory that saving takes.

python benchmarks/saving.py
"""

import contextlib
import io
import os
import resource
import statistics
import tempfile
import time

import psutil
import torch
from torch import nn

import distrain
from distrain.checkpoint import store
from distrain.storage import Location

MEGABYTES, SAVES = 400, 6
stalls: list[float] = []
blocking: list[float] = []
memory: dict[str, int] = {}


class Heavy(distrain.Task):
    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
        self.load = nn.ParameterList(nn.Parameter(torch.randn(10**6), False) for _ in range(MEGABYTES // 4))

    def loss(self, batch: torch.Tensor, ctx: distrain.Context) -> torch.Tensor:
        return self.w * batch.mean()


class Stopwatch(distrain.Callback):
    """An epoch is one step and a checkpoint. Between two, it waits for the write and then times the peer."""

    ended: float

    def on_start(self, state: distrain.State) -> None:
        memory["before"] = psutil.Process().memory_info().rss

    def on_epoch_start(self, state: distrain.State) -> None:
        if state.step:
            stalls.append(time.perf_counter() - self.ended)
            while state.step not in [each.step for each in store.committed(Location(state.dir))]:
                time.sleep(0.05)
            began = time.perf_counter()
            torch.save(state.task.state_dict(), f"{state.dir}/peer.pt")
            blocking.append(time.perf_counter() - began)
            os.unlink(f"{state.dir}/peer.pt")

    def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
        if state.step == 1:
            time.sleep(2)  # a real run's first checkpoint comes long after its first step

    def on_epoch_end(self, state: distrain.State) -> None:
        self.ended = time.perf_counter()


def main() -> None:
    settings = {"task": Heavy, "data": {"train": lambda: [torch.ones(1)]}, "batch_size": 1, "epochs": SAVES + 1}
    settings |= {"optimizer": {"use": torch.optim.SGD, "lr": 0.1}, "checkpoint": {"every": 1, "keep": 1}}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        distrain.train(settings | {"dir": scratch, "callbacks": [Stopwatch], "cluster": {"workers": 0, "gpus": 0}})
    peer, later = statistics.median(blocking), statistics.median(stalls[1:])
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory["before"]) / 1e6
    print(f"torch.save blocks for {peer * 1000:.0f} ms")
    print(f"the first checkpoint stalls for {stalls[0] * 1000:.0f} ms: {stalls[0] / peer:.2f} of that")
    print(f"later ones for {later * 1000:.0f} ms: {later / peer:.2f} of that")
    print(f"peak memory grows by {extra:.0f} MB: {extra / MEGABYTES:.2f} copies of the state")


if __name__ == "__main__":
    main()
