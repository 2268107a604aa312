"""A worker's peak memory with a 200 MB transformer and AdamW, sharded or not, beside a bare DDP loop's.

On a GPU, the copies for checkpoints and snapshots are in host memory, apart from what trains. Here all is in one, so
"in training" is measured with no room for those copies, and "with all defaults" with them.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import loops
import torch
import torch.distributed as dist
from cases import Case, Transformer

SHAPE = {"words": 512, "length": 8, "width": 512, "layers": 16}
FEW_STEPS = Case(Transformer, SHAPE, rows=1, accumulate=1, steps=2, warm_up=1)
PAST_TWO_SNAPSHOTS = FEW_STEPS._replace(steps=23)
WAYS = ("bare DDP", "bare FSDP2", "sharded, in training", "sharded, with all defaults", "unsharded, with all defaults")


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def train(way: str, case: Case, folder: str) -> None:
    if way.startswith("bare"):
        (loops.bare if way == "bare DDP" else loops.bare_fsdp)(case)
        return
    no_room = mock.patch("distrain.checkpoint.staging.free_bytes", return_value=0)
    with no_room if way.endswith("in training") else contextlib.nullcontext():
        loops.with_distrain(case, folder, dist.get_world_size(), more={"shard": way.startswith("sharded")})


def be_worker(way: str, folder: str) -> None:
    """A tiny model goes first, so that what the imports take is not counted."""
    dist.init_process_group("gloo")
    train(way, FEW_STEPS._replace(shape=SHAPE | {"width": 64, "layers": 1}), f"{folder}/tiny")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = megabytes("VmRSS")
    train(way, PAST_TWO_SNAPSHOTS if way.endswith("defaults") else FEW_STEPS, f"{folder}/run")
    peak = torch.tensor(megabytes("VmHWM") - idle)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        Path(folder, "peak").write_text(str(peak.item()))
    dist.destroy_process_group()


def peak_of(way: str, workers: int) -> float:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node"]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # or glibc keeps what has been freed
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*torchrun, str(workers), __file__, "--be", way, folder], env=environment, check=True)
        return float(Path(folder, "peak").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", nargs="*", type=int, default=[2, 3, 4])
    parser.add_argument("--ways", nargs="*", default=WAYS[1:], choices=WAYS[1:])
    parser.add_argument("--be", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be:
        return be_worker(*options.be)
    weights = sum(each.nbytes for each in FEW_STEPS.build().parameters()) / 1e6
    for workers in options.workers:
        bare = peak_of(WAYS[0], workers)
        print(f"{workers} workers, {weights:.0f} MB of weights: bare DDP peaks at {bare:.0f} MB", flush=True)
        for way in options.ways:
            peak = peak_of(way, workers)
            print(f"  {way:<29} {peak / bare:.2f} of that, {peak / weights:.1f} times the weights", flush=True)


if __name__ == "__main__":
    main()
