"""How often each scheduler keeps the trial that would have won, and what share of the training it spends.

    python benchmarks/schedulers/compare.py [--sweeps 200]

Each problem is trained to its end under 100 random settings. A sweep draws its trials from those, and plays their
validations to distrain's own schedulers, one trial after another. No Ray is started.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from learning_curves import PROBLEMS, VALIDATIONS, Trained, train
from ray.tune.schedulers import ASHAScheduler

from distrain.ray.tune.results import LENGTH, ROWS, SCORE, WARMUP
from distrain.ray.tune.stopping import LaggedMedianScheduler, PatientASHA, PatientMedian
from distrain.sweeps.stopping import GRACE

RUNGS = {"max_t": VALIDATIONS, "grace_period": 1, "stop_last_trials": False}
SCHEDULERS: dict[str, Callable[[], Any]] = {
    "auto": lambda: LaggedMedianScheduler(GRACE, "min"),
    "median": lambda: PatientMedian(ROWS, SCORE, "min", grace_period=1, min_time_slice=np.inf),
    "asha": lambda: PatientASHA(ROWS, SCORE, "min", **RUNGS),
    "asha, grace: 0.0625": lambda: ASHAScheduler(ROWS, SCORE, "min", **RUNGS),
}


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
