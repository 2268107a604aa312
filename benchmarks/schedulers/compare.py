"""How often each scheduler keeps the trial that would have won, and what share of the training it spends.

    python benchmarks/schedulers/compare.py [--sweeps 200]

Each problem is trained to its end under 100 random settings. A sweep draws its trials from those, and plays their
validations to distrain's own schedulers, one trial after another. No Ray is started.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from ray.tune.schedulers import ASHAScheduler
from torch import nn

from distrain.ray.tune.results import LENGTH, ROWS, SCORE, WARMUP
from distrain.ray.tune.stopping import LaggedMedianScheduler, PatientASHA, PatientMedian
from distrain.schedule.curves import Curve
from distrain.sweeps.stopping import GRACE

DIGITS = Path(__file__).resolve().parents[2] / "examples" / "data"
VALIDATIONS, STEPS, BATCH = 16, 320, 64
PROBLEMS = ("digits, cosine", "digits, searched warm-up", "regression, constant", "regression, cosine")
RUNGS: dict[str, Any] = {"max_t": VALIDATIONS, "grace_period": 1, "stop_last_trials": False}
SCHEDULERS: dict[str, Callable[[], Any]] = {
    "auto": lambda: LaggedMedianScheduler(GRACE, "min"),
    "median": lambda: PatientMedian(ROWS, SCORE, "min", grace_period=1, min_time_slice=np.inf),
    "asha": lambda: PatientASHA(ROWS, SCORE, "min", **RUNGS),
    "asha, grace: 0.0625": lambda: ASHAScheduler(ROWS, SCORE, "min", **RUNGS),
}

Rows = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Trained:
    """`warmup` is a share of the run."""

    losses: list[float]
    warmup: float


def _digits(part: str) -> Rows:
    pixels, labels = (column.to_pylist() for column in pq.read_table(DIGITS / f"digits-{part}.parquet").columns)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


def _regression(seed: int) -> Rows:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2048, 8, generator=generator)
    y = torch.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    return x, y + 0.05 * torch.randn(y.shape, generator=generator)


def train(problem: str, count: int) -> list[Trained]:
    """Validation curves of small models under random settings, each trained to its end in a plain loop."""
    is_digits = problem.startswith("digits")
    (x, y), valid = (_digits("train"), _digits("valid")) if is_digits else (_regression(0), _regression(1))
    loss, outputs = (F.cross_entropy, 10) if is_digits else (F.mse_loss, 1)
    draws, found = np.random.default_rng(PROBLEMS.index(problem)), []
    for _ in range(count):
        rate, decay = 10 ** draws.uniform(-4, -0.5), 10 ** draws.uniform(-3, -0.5)
        width = int(draws.choice([16, 48, 128]))
        warmup = draws.uniform(0, 0.4) if "warm-up" in problem else 0
        curve = Curve("cosine", rate, rate if "constant" in problem else 0, warmup)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(x.shape[1], width), nn.GELU(), nn.Linear(width, outputs))
        optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True), []
        for step, rows in enumerate(torch.randint(len(x), (STEPS, BATCH))):
            optimizer.param_groups[0]["lr"] = curve.at(step, STEPS)
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            if (step + 1) % (STEPS // VALIDATIONS) == 0:
                with torch.no_grad():
                    losses.append(loss(model(valid[0]), valid[1]).item())
        found.append(Trained(losses, warmup))
    return found


class Trial(NamedTuple):
    trial_id: str


def play(scheduler: Any, trials: list[Trained]) -> tuple[bool, float]:
    """Whether the best validation of all was reached, and the share of the validations that were."""
    seen = []
    for number, trained in enumerate(trials):
        scheduler.on_trial_add(None, trial := Trial(str(number)))
        for count, loss in enumerate(trained.losses, 1):
            seen.append(loss)
            result = {
                ROWS: count,
                SCORE: loss,
                "step": count,
                LENGTH: VALIDATIONS,
                WARMUP: trained.warmup * VALIDATIONS,
            }
            if count == VALIDATIONS:
                scheduler.on_trial_complete(None, trial, result)
            elif scheduler.on_trial_result(None, trial, result) == scheduler.STOP:
                break
    return min(seen) == min(min(each.losses) for each in trials), len(seen) / (VALIDATIONS * len(trials))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=200)
    sweeps = parser.parse_args().sweeps
    torch.set_num_threads(1)
    print("winner kept / training spent")
    for problem in PROBLEMS:
        pool, draws = train(problem, 100), np.random.default_rng(0)
        for size in (10, 30):
            drawn = [[pool[i] for i in draws.choice(len(pool), size, replace=False)] for _ in range(sweeps)]
            means = {name: np.mean([play(make(), each) for each in drawn], 0) for name, make in SCHEDULERS.items()}
            cells = (f"{name} {kept:.1%} / {spent:.0%}" for name, (kept, spent) in means.items())
            print(f"{problem}, {size} trials: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
