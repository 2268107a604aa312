"""Two-worker trials of the digits example at 4 epochs: distrain beside Ray's recipe of a TorchTrainer in each trial.

sudo tests/tools/sealed .venv/bin/python benchmarks/sweep.py [--only recipe|flat]
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq
import torch

import distrain

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
EPOCHS = 4


class Stamps(distrain.Callback):
    """When a trial's first step and its last validation were done, and worker 0's memory."""

    def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
        if state.step == 1:
            self.first = time.time()

    def on_end(self, state: distrain.State) -> None:
        state.write("stamps.json", json.dumps([self.first, time.time(), psutil.Process().memory_info().rss]).encode())


def rates(trials: int) -> list[float]:
    return [1e-3 * 30 ** (n / trials) for n in range(trials)]


def with_distrain(trials: int) -> tuple[float, list[list[float]]]:
    tune = {"space": {"optimizer.lr": {"grid": rates(trials)}}, "scheduler": "none", "concurrent": 1}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        changes = {"dir": scratch, "epochs": EPOCHS, "tune": tune, "callbacks": [Stamps], "cluster.gpus": 0}
        began = time.time()
        distrain.tune(EXAMPLES / "digits.yaml", changes)
        seconds = time.time() - began
        return seconds, [json.loads(file.read_text()) for file in sorted(Path(scratch).glob("trials/*/outputs/*"))]


def recipe_worker(config: dict[str, float]) -> None:
    import ray.train.torch

    sys.path.insert(0, str(EXAMPLES))
    from digits import Digits

    def share(part: str) -> list[torch.Tensor]:
        table, rank = pq.read_table(EXAMPLES / f"data/digits-{part}.parquet"), ray.train.get_context().get_world_rank()
        columns = torch.tensor(table["pixels"].to_pylist()).float(), torch.tensor(table["label"].to_pylist())
        return [column[: len(table) // 2 * 2][rank::2] for column in columns]

    (x, y), (held_x, held_y), net = share("train"), share("valid"), ray.train.torch.prepare_model(Digits())
    optimizer = torch.optim.AdamW(net.parameters(), lr=config["lr"])
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            torch.save(net.state_dict(), f"{scratch}/net.pt")
            accuracy = (net(held_x).argmax(1) == held_y).float().mean().item()
            ray.train.report({"accuracy": accuracy}, ray.train.Checkpoint.from_directory(scratch))


def with_recipe(trials: int) -> float:
    import ray.train.torch
    import ray.tune
    from ray.tune.integration.ray_train import TuneReportCallback

    from distrain.ray.cluster import embedded, logs
    from distrain.ray.internals.core import divert_worker_logs
    from distrain.storage import Location

    def trial(config: dict[str, float]) -> None:
        name = ray.tune.get_context().get_trial_id()
        callbacks: list[Any] = [TuneReportCallback()]  # Ray annotates them as Train V1's
        run = ray.train.RunConfig(name=name, storage_path=scratch, callbacks=callbacks)
        scaling = ray.train.ScalingConfig(num_workers=2)
        ray.train.torch.TorchTrainer(
            recipe_worker, train_loop_config=config, scaling_config=scaling, run_config=run
        ).fit()

    began = time.time()
    with (
        tempfile.TemporaryDirectory() as scratch,
        logs.diverted(Location(scratch) / "log") as write,
        embedded.running(3),
    ):
        divert_worker_logs(write)
        options = ray.tune.TuneConfig(max_concurrent_trials=1), ray.tune.RunConfig(storage_path=scratch, verbose=0)
        space = {"lr": ray.tune.grid_search(rates(trials))}
        with contextlib.redirect_stdout(io.StringIO()):
            results = ray.tune.Tuner(trial, param_space=space, tune_config=options[0], run_config=options[1]).fit()
        assert not results.errors, results.errors
    return time.time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["recipe", "flat"])
    only = parser.parse_args().only
    if only != "flat":
        ours, stamps = with_distrain(8)
        gaps = [after[0] - before[1] for before, after in pairwise(stamps)]
        print(f"from a trial's end to the next first step: {statistics.median(gaps):.2f} s (at most {max(gaps):.2f})")
        theirs = with_recipe(8)
        print(f"8 trials: the recipe {theirs:.0f} s, distrain {ours:.0f} s: {theirs / ours:.1f} times as fast")
    if only != "recipe":
        _, stamps = with_distrain(80)
        lengths = [after[1] - before[1] for before, after in pairwise(stamps)]
        early, late = statistics.median(lengths[1:21]), statistics.median(lengths[-20:])
        print(f"80 trials: {early:.2f} s each at first, {late:.2f} s at last: {late / early:.2f}")
        early, late = stamps[9][2] / 1e6, stamps[-1][2] / 1e6
        print(f"a worker's memory: {early:.0f} MB after 10, {late:.0f} MB after 80: {late / early:.2f}")
    print(f"on {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    main()
