"""What checkpoints cost: the stall beside a blocking torch.save, the disk for an adapter, and memory on four workers.

python benchmarks/saving.py [stall] [adapter] [workers] [--scale 0.1]
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distrain
from distrain.checkpoint import store
from distrain.storage import Location

SAVES = 6
stalls: list[float] = []
blocking: list[float] = []


def megabytes(line: str) -> float:
    """VmRSS is the memory that this process has now, and VmHWM the most that it has had."""
    lines = dict(each.split()[:2] for each in Path("/proc/self/status").read_text().splitlines() if each[:2] == "Vm")
    return int(lines[f"{line}:"]) * 1024 / 1e6


def forget_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


class Heavy(distrain.Task):
    """So many megabytes of trained and of frozen weights. Unless it `uses_all`, only one tensor gets a gradient."""

    def __init__(self, trained: int, frozen: int = 0, uses_all: bool = True) -> None:
        super().__init__()
        self.trained = nn.ParameterList(torch.randn(500, 500) for _ in range(trained))
        self.frozen = nn.ParameterList(torch.randn(500, 500) for _ in range(frozen)).requires_grad_(False)
        self.used = trained if uses_all else 1

    def loss(self, batch: torch.Tensor, ctx: distrain.Context) -> torch.Tensor:
        return (
            1 + torch.stack([self.trained[index].mean() for index in range(self.used)]).mean().square() * batch.mean()
        )


class Stopwatch(distrain.Callback):
    """An epoch is one step and a checkpoint. Between two, it waits for the write and then times the peer."""

    ended: float
    memory_before = 0.0

    def on_start(self, state: distrain.State) -> None:
        Stopwatch.memory_before = forget_peak()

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


def train(folder: str, rows: int = 1, **settings: Any) -> distrain.Run:
    usual = {"data": {"train": lambda: [torch.ones(1)] * rows}, "batch_size": rows, "dir": folder}
    usual |= {"optimizer": {"use": torch.optim.AdamW}, "cluster": {"workers": 0, "gpus": 0}}
    with contextlib.redirect_stdout(io.StringIO()):
        return distrain.train(usual | settings)


def time_saves(folder: str, **settings: Any) -> tuple[distrain.Run, float]:
    """Also returns by how much the peak memory grew."""
    stalls.clear()
    blocking.clear()
    run = train(folder, epochs=SAVES + 1, checkpoint={"every": 1, "keep": 1}, callbacks=[Stopwatch], **settings)
    peer, later = statistics.median(blocking), statistics.median(stalls[1:])
    print(f"torch.save blocks for {peer * 1000:.0f} ms")
    print(f"the first checkpoint stalls for {stalls[0] * 1000:.0f} ms: {stalls[0] / peer:.2f} of that")
    print(f"later ones for {later * 1000:.0f} ms: {later / peer:.2f} of that")
    return run, megabytes("VmHWM") - Stopwatch.memory_before


def stall(folder: str, scale: float) -> None:
    size = round(400 * scale)
    print(f"a state of {size} MB:")
    run, grown = time_saves(folder, task={"use": Heavy, "trained": size, "uses_all": False})
    print(f"peak memory grows by {grown:.0f} MB: {grown / size:.2f} copies of the state")
    before = forget_peak()
    run.export(f"{folder}/out.safetensors")
    print(f"export takes {megabytes('VmHWM') - before:.0f} MB of memory")


def adapter(folder: str, scale: float) -> None:
    size = round(540 * scale)
    print(f"an adapter of 2 MB on a frozen base of {size} MB, with AdamW:")
    run, grown = time_saves(folder, task={"use": Heavy, "trained": 2, "frozen": size})
    assert run.latest
    own = sum(file.stat().st_size for file in Path(run.latest.path).iterdir()) / 1e6
    print(f"a checkpoint takes {own:.1f} MB of disk, and peak memory grows by {grown:.0f} MB")


def workers(folder: str, scale: float) -> None:
    """The allocator is told to give freed memory back, so that the peak is what was needed at once."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    subprocess.run([*launch, __file__, f"--scale={scale}", f"--worker={folder}"], env=environment, check=True)


def be_worker(folder: str, scale: float) -> None:
    """With all defaults, past the second snapshot and a checkpoint. A tiny run first pays for torch's lazy imports."""
    size = round(200 * scale)
    train(f"{folder}/tiny", rows=4, task={"use": Heavy, "trained": 1}, steps=2)
    before = forget_peak()
    train(f"{folder}/run", rows=4, task={"use": Heavy, "trained": size}, steps=34)
    if os.environ["RANK"] == "0":
        print(f"worker 0 of 4 peaks at {(megabytes('VmHWM') - before) / size:.2f} times {size} MB of weights")


def main() -> None:
    measures = {each.__name__: each for each in (stall, adapter, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(measures), help=", ".join(measures))
    parser.add_argument("--scale", type=float, default=1.0, help="of the models' sizes")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        be_worker(arguments.worker, arguments.scale)
        return
    for name in arguments.measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](scratch, arguments.scale)


if __name__ == "__main__":
    main()
