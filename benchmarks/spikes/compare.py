"""The final test loss after each upset, under distrain's guard and three others.

    python benchmarks/spikes/compare.py [--problem regression] [--seeds 10] [--jobs 16] [--ours] [KEY=VALUE...]

Each run takes one CPU thread.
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
from unittest import mock

import numpy as np
import torch
from peers import GUARDS
from problems import PROBLEMS, UPSETS, write_texts

import distrain
from distrain.engine import train_state
from distrain.results.run import Run

SEEDS = {"regression": 5, "language": 3}
UNITS = {"regression": ("test error x 1,000", 1000, 2), "language": ("test loss, nats a character", 1, 3)}


class Case(NamedTuple):
    problem: str
    upset: str
    guard: str
    seed: int
    overrides: tuple[str, ...] = ()


def train(case: Case, folder: Path) -> Run:
    torch.set_num_threads(1)
    config = PROBLEMS[case.problem](folder, case.upset, case.seed)
    if case.guard != "distrain":  # or the engine would probe and roll back at the run's end
        config["spike"] = {"action": "skip"}
    guard_replaced = mock.patch.object(train_state, train_state.Guard.__name__, GUARDS[case.guard])
    with guard_replaced, contextlib.redirect_stdout(io.StringIO()):
        return distrain.train(config, case.overrides)


def score(case: Case, top: str) -> tuple[float, int, int]:
    with tempfile.TemporaryDirectory(dir=top) as folder:
        run = train(case, Path(folder))
        loss = run.ranking()[0]["value"]
        print(*case[:4], loss, run.skipped, run.rollbacks, sep=", ", file=sys.stderr, flush=True)
        return math.nan if loss is None else loss, run.skipped, run.rollbacks


def report(problem: str, guards: list[str], results: np.ndarray) -> None:
    """`results` is indexed by upset, guard, seed and figure."""
    unit, scale, digits = UNITS[problem]
    losses, means = results[..., 0] * scale, results.mean(2)
    print(f"\n{problem}: {unit}, mean of {results.shape[2]} seeds (steps skipped)\n")
    print(f"| Upset | {' | '.join(guards)} | Rollbacks | Ratio | Worst seed's |\n{'|---' * (4 + len(guards))}|")
    for row, upset in enumerate(UPSETS[problem]):
        # A level shift changes the problem, so the yardstick is clipping alone on the same data.
        ours, yardstick = losses[row, -1], losses[row if upset == "level shift" else 0, 0]
        ratio = ours.mean() / yardstick.mean()
        cells = [f"{loss * scale:.{digits}f} ({skipped:.0f})" for loss, skipped, _ in means[row]]
        cells += [f"{means[row, -1, 2]:g}", f"{ratio:.3f}", f"{(ours / yardstick).max():.3f}"]
        print(f"| {upset} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--problem", choices=PROBLEMS, help="default: both")
    parser.add_argument("--seeds", type=int, help=f"default: {SEEDS}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--ours", action="store_true", help="only distrain's guard, and clipping as its yardstick")
    parser.add_argument("overrides", nargs="*", help="settings for every run, such as spike.snapshot_every=100")
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}")
    guards = ["clipping", "distrain"] if options.ours else list(GUARDS)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as top, ProcessPoolExecutor(options.jobs, spawn) as pool:
        write_texts(Path(top))
        print(", ".join(f"{text.stat().st_size:,} characters of {text.name}" for text in sorted(Path(top).iterdir())))
        for problem in [options.problem] if options.problem else PROBLEMS:
            seeds = range(options.seeds or SEEDS[problem])
            grid = itertools.product(seeds, UPSETS[problem], guards)
            cases = [Case(problem, upset, guard, seed, tuple(options.overrides)) for seed, upset, guard in grid]
            results = np.array(list(pool.map(score, cases, itertools.repeat(top))))
            report(problem, guards, results.reshape(len(seeds), -1, len(guards), 3).transpose(1, 2, 0, 3))


if __name__ == "__main__":
    main()
