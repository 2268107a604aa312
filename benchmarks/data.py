"""Streaming shuffled Parquet: a worker's memory and bytes read, the cost of resuming, and speed beside two peers.

    tests/tools/sealed python benchmarks/data.py [--memory 32MB] [--no-ray]

Linux only, as it reads /proc. Each measurement is made in a fresh process. The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from distrain import data
from distrain.config.loading import load_config
from distrain.config.settings import Config
from distrain.plan import Plan, deal
from distrain.storage import Location

FEATURES, BATCH = 64, 256
ROW_BYTES = 4 * FEATURES + 16
REPEATS = 3


def write_table(folder: Path, parts: int, rows: int, group: int) -> Path:
    """Parts past the tenth are hard links to the first ten, which spares the disk and changes nothing for a reader."""
    folder.mkdir()
    generator = np.random.default_rng(0)
    for part in range(parts):
        path = folder / f"part-{part}.parquet"
        if part >= 10:
            os.link(folder / f"part-{part % 10}.parquet", path)
            continue
        x = pa.ListArray.from_arrays(np.arange(rows + 1) * FEATURES, generator.random(rows * FEATURES, np.float32))
        columns = {"id": np.arange(rows) + part * rows, "label": np.full(rows, part), "x": x}
        pq.write_table(pa.table(columns), path, row_group_size=group, use_dictionary=False)
    return folder


def config_for(table: Path, memory: str, batch: int = BATCH) -> Config:
    unused = {"task": {"use": "torch.nn:Identity"}, "optimizer": {"use": "torch.optim:SGD", "lr": 1}, "epochs": 1}
    settings = {"data": {"train": table, "memory": memory}, "batch_size": batch, "dir": f"{table}-run"}
    return load_config(unused | settings)


def batches(config: Config, rank: int = 0, workers: int = 1, at: float = 0, epochs: int = 1) -> Any:
    """What the training loop does with its data."""
    source = data.open_train(config, Location(f"{config.dir}/prepared"))
    plan, size = Plan(source.rows, config.batch_size, {}, epochs=epochs), config.batch_size // workers
    steps = plan.steps_from(int(at * plan.length))
    return source.read(part for step in steps for part in deal(step, size, rank, workers))


def proc(file: str, field: str) -> int:
    line = next(line for line in Path(f"/proc/self/{file}").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1])


def prepare(config: Config) -> int:
    data.inspect(config)
    data.prepare(config, Location(f"{config.dir}/prepared"))
    return proc("status", "VmHWM") * 1024


def peak_memory(config: Config) -> int:
    for _ in batches(config):
        pass
    return proc("status", "VmHWM") * 1024


def bytes_read(config: Config, idle: Config) -> list[int]:
    peak_memory(idle)  # imports are reads too
    counts = []
    for rank in range(4):
        before = proc("io", "rchar")
        for _ in batches(config, rank, 4):
            pass
        counts.append(proc("io", "rchar") - before)
    return counts


def start_times(config: Config) -> list[float]:
    """From opening the table to the first batch, at the start of an epoch and at 90% of it, by turns."""
    times: dict[float, list[float]] = {0: [], 0.9: []}
    for _ in range(15):
        for at, taken in times.items():
            began = time.perf_counter()
            next(reading := batches(config, at=at))
            taken.append(time.perf_counter() - began)
            reading.close()
    return [statistics.median(taken) for taken in times.values()]


def speed(epoch: Callable[[], Iterable[Any]], rows: int) -> float:
    """Rows a second, as the median of a few epochs."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        seen = sum(batch["x"].shape[0] for batch in epoch())
        times.append(time.perf_counter() - began)
        if seen != rows:
            raise RuntimeError(f"an epoch had {seen} rows, not {rows}")
    return rows / statistics.median(times)


def own_speed(config: Config, rows: int) -> float:
    return speed(lambda: batches(config), rows)


def loader_speed(table: Path, rows: int, batch: int = BATCH) -> float:
    """The best case for a DataLoader: all rows are in memory as tensors before the clock starts."""
    whole = pq.read_table(table)
    x = torch.tensor(whole["x"].combine_chunks().flatten().to_numpy()).view(-1, FEATURES)
    tensors = torch.utils.data.TensorDataset(x, *(torch.tensor(whole[name].to_numpy()) for name in ("id", "label")))
    loader = torch.utils.data.DataLoader(tensors, batch, shuffle=True)
    return speed(lambda: ({"x": columns[0]} for columns in loader), rows)


def ray_speed(table: Path, rows: int, buffer: int) -> float:
    import ray

    ray.init(include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        dataset = ray.data.read_parquet(str(table))
        return speed(lambda: dataset.iter_torch_batches(batch_size=BATCH, local_shuffle_buffer_size=buffer), rows)
    finally:
        ray.shutdown()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distrain.data", "distrain.config.loading"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="32MB", help="data.memory; the tables are 10 and 100 times as large")
    parser.add_argument("--no-ray", action="store_true", help="leave out the comparison with Ray Data")
    options = parser.parse_args()
    missed = []

    def report(what: str, figure: str, target: str = "", met: bool = True) -> None:
        print(f"{what:<58}{figure:<34}{target}{'' if met else '  MISSED'}", flush=True)
        missed.extend([] if met else [what])

    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        idle = config_for(apart(write_table, top / "idle", 1, BATCH, BATCH), options.memory)
        budget = int(idle.data.memory)
        part = budget // ROW_BYTES
        rows, base, idle_driver = 10 * part, apart(peak_memory, idle), apart(prepare, idle)
        # Row groups that are streamed where they lie, and one row group a file, which is converted first.
        for layout, group in (("small row groups", part // 64), ("converted", part)):
            tables = [apart(write_table, top / f"{layout}-{n}", n, part, group) for n in (10, 100)]
            ten, hundred = (config_for(table, options.memory) for table in tables)
            for times, config in ((10, ten), (100, hundred)):
                extra = (apart(prepare, config) - idle_driver) / budget
                if group == part:
                    report(f"{layout}: peak memory while converting {times}x", f"{extra:.2f} budgets")
            small, large = ((apart(peak_memory, config) - base) / budget for config in (ten, hundred))
            report(f"{layout}: worker's peak memory at 10x", f"{small:.2f} budgets", "at most 2", small <= 2)
            same = large <= min(2, small + 0.25)
            report(f"{layout}: worker's peak memory at 100x", f"{large:.2f} budgets", "at most 2, and as at 10x", same)
            share = max(apart(bytes_read, ten, idle)) / sum(file.stat().st_size for file in tables[0].iterdir())
            report(
                f"{layout}: most read by one of 4 workers", f"{share:.1%} of the bytes", "at most 35%", share <= 0.35
            )
            first, late = apart(start_times, hundred)
            figure = f"{late / first:.2f}x ({late * 1e3:.0f} ms, {first * 1e3:.0f} ms)"
            report(
                f"{layout}: start at 90% over start at 0%, at 100x", figure, "1, to within noise", late <= 1.2 * first
            )
            own = apart(own_speed, ten, rows)
            report(f"{layout}: speed at 10x", f"{own:,.0f} rows/s")
            peers = {"a DataLoader": (5, loader_speed, tables[0], rows)}
            if not options.no_ray and group < part:
                peers["Ray Data"] = (1, ray_speed, tables[0], rows, part)
            for name, (target, *measurement) in peers.items():
                peer = apart(*measurement)
                figure = f"{own / peer:.1f}x ({peer:,.0f} rows/s)"
                report(f"{layout}: speed over {name}", figure, f"at least {target}", own >= target * peer)
        held = apart(own_speed, config_for(tables[0], "2GB", 32), rows)
        peer = apart(loader_speed, tables[0], rows, 32)
        report("in memory: a micro-batch of 32, with loading", f"{32e6 / held:.1f} us, {held / peer:.1f}x a DataLoader")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
