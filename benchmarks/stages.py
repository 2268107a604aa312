"""A packed mixture of three streamed tables, beside Hugging Face `datasets`; and the padding of batches by a budget.

    .venv/bin/python benchmarks/stages.py [--memory 32MB] [--times 10 100]

Linux only, as it reads /proc. Each measurement is made in a fresh process.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from distrain import data
from distrain.config.loading import load_config
from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.config.units import Size
from distrain.runs.attempt import plan_of
from distrain.schedule.plan import deal
from distrain.storage import Location

WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
LENGTH, BATCH, TIMED_STEPS, REPEATS = 1024, 64, 300, 3


def write_documents(folder: Path, size: int, parts: int, lengths: Callable[[np.random.Generator], np.ndarray]) -> Path:
    """Parts of about `size` bytes. Those past the fourth are hard links, which changes nothing for a reader."""
    folder.mkdir(parents=True)
    generator = np.random.default_rng(list(folder.name.encode()))
    for part in range(parts):
        path = folder / f"part-{part}.parquet"
        if part >= 4:
            os.link(folder / f"part-{part % 4}.parquet", path)
            continue
        ends = np.cumsum(lengths(generator))
        offsets = np.concatenate([[0], ends[: max(1, int(ends.searchsorted(size // 4)))]])
        tokens = (generator.zipf(1.2, offsets[-1]) % 50_000).astype(np.int32)
        pq.write_table(pa.table({"tokens": pa.ListArray.from_arrays(offsets, tokens)}), path, row_group_size=200)
    return folder


def text_lengths(generator: np.random.Generator) -> np.ndarray:
    return generator.lognormal(6, 1, 100_000).clip(8, 30_000).astype(int)


def speech_lengths(generator: np.random.Generator) -> np.ndarray:
    """Frames of 10 ms: most utterances take 3 to 15 seconds."""
    return generator.lognormal(6.5, 0.6, 100_000).clip(100, 3500).astype(int)


def config_for(folder: Path, batch_size: Any, **settings: Any) -> Config:
    unused = {"task": {"use": "torch.nn:Identity"}, "optimizer": {"use": "torch.optim:SGD", "lr": 1}, "epochs": 1}
    return load_config(unused | {"data": settings, "batch_size": batch_size, "dir": str(folder / "run")})


def mixture(folder: Path, size: int, memory: str) -> Config:
    parts = max(size // 3 // 4_000_000, 1)
    tables = {name: write_documents(folder / name, size // 3 // parts, parts, text_lengths) for name in WEIGHTS}
    train = {"mix": {name: {"from": tables[name], "weight": weight} for name, weight in WEIGHTS.items()}}
    return config_for(folder, BATCH, train=train, pack={"column": "tokens", "length": LENGTH}, memory=memory)


def batches(config: Config, at: float = 0) -> Any:
    """What the training loop does with its data."""
    source = data.open_train(config, Location(f"{config.dir}/prepared"))
    plan = plan_of(config, source.extent)
    steps = plan.steps_from(int(at * plan.length))
    return source.read(part for step in steps for part in deal(step, config.batch_total, 0, 1, plan.buckets))


def peer_batches(folder: Path) -> Iterator[Any]:
    """Each source is shuffled and packed, and then they are mixed. It does not work out positions."""
    import datasets

    def pack(batch: dict[str, Any]) -> dict[str, Any]:
        tokens = list(itertools.chain.from_iterable(batch["tokens"]))
        return {"tokens": [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH + 1, LENGTH)]}

    sources = [
        datasets.load_dataset("parquet", data_files=f"{folder}/{name}/*", split="train", streaming=True)
        .shuffle(seed=0)
        .map(pack, batched=True)
        for name in WEIGHTS
    ]
    mixed = datasets.interleave_datasets(sources, list(WEIGHTS.values()), seed=0, stopping_strategy="all_exhausted")
    return ({"tokens": torch.tensor(batch["tokens"])} for batch in mixed.iter(BATCH))


def peak() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def prepare(config: Config) -> tuple[float, int]:
    began = time.perf_counter()
    data.inspect(config)
    data.prepare(config, Location(f"{config.dir}/prepared"))
    return time.perf_counter() - began, peak()


def read_epoch(config: Config) -> tuple[int, int, int]:
    """Its tokens, without and with padding, and the peak memory."""
    real = padded = 0
    for batch in batches(config):
        real, padded = real + int(batch["tokens_length"].sum()), padded + batch["tokens"].numel()
    return real, padded, peak()


def speeds(config: Config) -> list[float]:
    """Tokens a second after the first batch: distrain's and the peer's, by turns."""

    def speed(reading: Iterator[Any]) -> float:
        next(reading)
        began = time.perf_counter()
        tokens = sum(batch["tokens"].numel() for batch in itertools.islice(reading, TIMED_STEPS))
        return tokens / (time.perf_counter() - began)

    rounds = [(speed(batches(config)), speed(peer_batches(Path(str(config.dir)).parent))) for _ in range(REPEATS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def start_times(config: Config) -> list[float]:
    """From opening the data to the first batch, at the start of an epoch and at 90% of it, by turns."""
    times: dict[float, list[float]] = {0: [], 0.9: []}
    for _ in range(11):
        for at, taken in times.items():
            began = time.perf_counter()
            next(reading := batches(config, at))
            taken.append(time.perf_counter() - began)
            reading.close()
    return [statistics.median(taken) for taken in times.values()]


def apart(function: Callable[[Config], Any], config: Config) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, config).result()


def measure(folder: Path, memory: str, times: int) -> None:
    budget = int(Size.read(memory, Place()))
    idle, config = mixture(folder / "idle", 100_000, memory), mixture(folder / "mixture", times * budget, memory)
    (_, idle_driver), (seconds, driver) = apart(prepare, idle), apart(prepare, config)
    (*_, idle_worker), (tokens, _, worker) = apart(read_epoch, idle), apart(read_epoch, config)
    (ours, theirs), (first, late) = apart(speeds, config), apart(start_times, config)
    with_packing = 1 / (1 / ours + seconds / tokens)
    print(f"{times} times data.memory: {tokens:,} tokens")
    print(f"  a worker's peak memory: {(worker - idle_worker) / budget:.2f} budgets")
    print(f"  the driver's, while packing: {(driver - idle_driver) / budget:.2f} budgets")
    print(f"  tokens a second: {ours:,.0f} over {theirs:,.0f} = {ours / theirs:.1f}")
    print(f"  in a first epoch, with {seconds:.0f} s of packing: {with_packing / theirs:.1f}")
    print(f"  first batch at 90% over 0%: {late / first:.2f} ({late * 1000:.0f} and {first * 1000:.0f} ms)")

    speech = write_documents(folder / "speech", 4_000_000, times * budget // 4_000_000, speech_lengths)
    config = config_for(folder, {"total": 20_000, "of": "tokens"}, train=speech, memory=memory)
    apart(prepare, config)
    real, padded, worker = apart(read_epoch, config)
    print(f"  by a budget: {1 - real / padded:.1%} is padding; worker {(worker - idle_worker) / budget:.2f} budgets")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="32MB")
    parser.add_argument("--times", type=int, nargs="+", default=[10, 100], help="the tables' size, in budgets")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for times in options.times:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), options.memory, times)


if __name__ == "__main__":
    main()
