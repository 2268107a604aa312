"""The final test loss of healthy but unruly runs under the default guard, against that under `action: warn`.

    python benchmarks/spikes/healthy.py [--only TEXT] [--without TEXT] [--seeds 10] [--jobs 16]

Each run takes one CPU thread. The last needs transformers, and downloads distilgpt2.
"""

import argparse
import contextlib
import io
import itertools
import math
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from problems import write_texts
from unruly import RUNS, common

import distrain


class Result(NamedTuple):
    loss: float = math.nan
    alarms: int = 0
    clipped: int = 0
    skipped: int = 0
    rollbacks: int = 0


def train(config: dict[str, object], action: str) -> Result:
    try:
        run = distrain.train(config, [f"spike.action={action}", f"dir={config['dir']}-{action}"])
    except distrain.SpikeError:
        return Result()
    actions = [event["action"] for event in run.events if event["kind"] == "alarm"]
    last = [line for line in run.records if line["phase"] == "valid"][-1]
    return Result(last["metrics"]["loss"], len(actions), actions.count("clip"), run.skipped, run.rollbacks)


def score(name: str, seed: int, top: str) -> list[Result]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=top) as folder, contextlib.redirect_stdout(io.StringIO()):
        config = RUNS[name](Path(folder), seed) | common(Path(folder), seed)
        results = [train(config, action) for action in ("warn", "recover")]
    print(name, seed, *map(tuple, results), sep=", ", file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="the runs whose names have this text")
    parser.add_argument("--without", help="leave out those whose names have this")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    options = parser.parse_args()
    names = [name for name in RUNS if options.only in name and not (options.without and options.without in name)]
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}; means of {options.seeds} seeds\n")
    print(f"| Run | `warn` | Default | Ratio | Worst seed's | Alarms | Clipped | Skipped | Rollbacks |\n{'|---' * 9}|")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as top, ProcessPoolExecutor(options.jobs, spawn) as pool:
        write_texts(Path(top))
        cases = list(itertools.product(names, range(options.seeds), [top]))
        results = pool.map(score, *zip(*cases, strict=True))
        for name in names:
            warned, guarded = np.array(list(itertools.islice(results, options.seeds))).transpose(1, 2, 0)
            ratio = guarded[0].mean() / warned[0].mean()
            cells = [f"{warned[0].mean():.4g}", f"{guarded[0].mean():.4g}", f"{ratio:.3f}"]
            cells += [f"{(guarded[0] / warned[0]).max():.3f}", *(f"{count:.1f}" for count in guarded[1:].mean(1))]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
