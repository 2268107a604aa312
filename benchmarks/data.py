"""Streaming shuffled Parquet: a worker's memory and bytes read, the cost of resuming, and speed beside two peers.

    sudo tests/tools/sealed .venv/bin/python benchmarks/data.py [--memory 32MB] [--only memory|speed]

Linux only, as it reads /proc. Each measurement is made in a fresh process.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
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
from distrain.config.sections.run import Config
from distrain.schedule.plan import Plan, deal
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
    plan, size = Plan(source.rows, config.batch_total, {}, epochs=epochs), config.batch_total // workers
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


def speed(epoch: Iterable[Any], rows: int) -> float:
    began = time.perf_counter()
    seen = sum(batch["x"].shape[0] for batch in epoch)
    if seen != rows:
        raise RuntimeError(f"an epoch had {seen} rows, not {rows}")
    return rows / (time.perf_counter() - began)


def by_turns(config: Config, rows: int, peer: Callable[[], float]) -> list[float]:
    """Rows a second of distrain and of a peer. They take turns, so that a busy machine slows both."""
    pairs = [(speed(batches(config), rows), peer()) for _ in range(REPEATS)]
    return [statistics.median(speeds) for speeds in zip(*pairs, strict=True)]


def beside_loader(config: Config, rows: int) -> list[float]:
    """The best case for a DataLoader: all rows are in memory as tensors, and it reads only a tenth of them."""
    whole = pq.read_table(config.data.train)
    x = torch.tensor(whole["x"].combine_chunks().flatten().to_numpy()).view(-1, FEATURES)
    tensors = torch.utils.data.TensorDataset(x, *(torch.tensor(whole[name].to_numpy()) for name in ("id", "label")))
    loader = torch.utils.data.DataLoader(
        tensors, config.batch_total, sampler=torch.randperm(rows)[: rows // 10].tolist()
    )
    return by_turns(config, rows, lambda: speed(({"x": columns[0]} for columns in loader), rows // 10))


def beside_ray(config: Config, rows: int) -> list[float]:
    """Its shuffle buffer holds as many rows as `data.memory` would."""
    import ray

    ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        dataset = ray.data.read_parquet(str(config.data.train))
        options: dict[str, Any] = {"batch_size": BATCH, "local_shuffle_buffer_size": rows // 10}
        return by_turns(config, rows, lambda: speed(dataset.iter_torch_batches(**options), rows))
    finally:
        ray.shutdown()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([data.__name__, load_config.__module__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def report(what: str, figure: str) -> None:
    print(f"  {what:<42}{figure}", flush=True)


def measure_memory(ten: Config, hundred: Config, idle: Config) -> None:
    budget, driver = idle.data.memory, apart(prepare, idle)
    extra = [(apart(prepare, config) - driver) / budget for config in (ten, hundred)]
    report("driver's peak memory, 10x and 100x", f"{extra[0]:.2f} and {extra[1]:.2f} budgets")
    base = apart(peak_memory, idle)
    small, large = ((apart(peak_memory, config) - base) / budget for config in (ten, hundred))
    share = max(apart(bytes_read, ten, idle)) / sum(part.stat().st_size for part in Path(str(ten.data.train)).iterdir())
    first, late = apart(start_times, hundred)
    report("worker's peak memory, 10x and 100x", f"{small:.2f} and {large:.2f} budgets")
    report("most read by one of 4 workers", f"{share:.1%} of the bytes")
    report("start at 90% over start at 0%, 100x", f"{late / first:.2f}x ({late * 1e3:.0f} and {first * 1e3:.0f} ms)")


def measure_speed(peer: str, beside: Callable[..., list[float]], config: Config, rows: int) -> None:
    apart(prepare, config)
    own, other = apart(beside, config, rows)
    report(f"speed over {peer}", f"{own / other:.1f}x ({own:,.0f} and {other:,.0f} rows/s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="32MB", help="data.memory; the tables are 10 and 100 times as large")
    parser.add_argument("--only", choices=["memory", "speed"], help="make half of the measurements")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        idle = config_for(apart(write_table, top / "idle", 1, BATCH, BATCH), options.memory)
        part = idle.data.memory // ROW_BYTES
        for layout, group in (("Small row groups, streamed in place", part // 64), ("One row group a file", part)):
            print(layout)
            table = apart(write_table, top / f"{group}-10", 10, part, group)
            ten = config_for(table, options.memory)
            if options.only != "speed":
                hundred = config_for(apart(write_table, top / f"{group}-100", 100, part, group), options.memory)
                measure_memory(ten, hundred, idle)
            if options.only != "memory":
                measure_speed("a DataLoader", beside_loader, ten, 10 * part)
                measure_speed("Ray Data", beside_ray, ten, 10 * part)
        if options.only != "memory":
            print("In memory, batches of 32, loading included")
            measure_speed("a DataLoader", beside_loader, config_for(table, "2GB", 32), 10 * part)


if __name__ == "__main__":
    main()
