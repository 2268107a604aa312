"""Time per micro-batch on two Ray Train workers, beside the bare loop in a plain TorchTrainer on the same Ray.

Both groups of workers stay up and take turns, so that a round's two halves are seconds apart.
"""

import argparse
import contextlib
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import loops
import ray.train.torch
from cases import CASES, Case
from ray.util.queue import Queue
from rounds import beside_bare, interleaved

from distrain.config.loading import load_config
from distrain.config.sections.cluster import Cluster
from distrain.console.progress import Console
from distrain.launch import training
from distrain.launch.signals import Signals
from distrain.ray.cluster.connection import connected
from distrain.ray.cluster.resources import Demand
from distrain.ray.training import prepare_data
from distrain.ray.workers.supervisor import Supervisor
from distrain.results.run import Run
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.storage import Location

CLUSTER = Cluster(workers=2, gpus=0)


@contextlib.contextmanager
def plain_workers(folder: str) -> Iterator[Callable[[Case], float]]:
    orders, times = [Queue(), Queue()], Queue()

    def serve() -> None:
        rank = ray.train.get_context().get_world_rank()
        while case := orders[rank].get():
            times.put(loops.bare(case))

    def order(case: Case | None) -> None:
        for queue in orders:
            queue.put(case)

    def bare(case: Case) -> float:
        order(case)
        return min(times.get(timeout=600) for _ in orders)

    scaling, run = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
    fitting = threading.Thread(target=ray.train.torch.TorchTrainer(serve, scaling_config=scaling, run_config=run).fit)
    fitting.start()
    try:
        yield bare
    finally:
        order(None)
        fitting.join()


@contextlib.contextmanager
def warm_workers(folder: str) -> Iterator[Callable[[Case], float]]:
    """`distrain.train`, but on workers that outlive the run, as in a sweep."""
    folders = (f"{folder}-{number}" for number in itertools.count())

    def launch(run: OwnedRun, console: Console, signals: Signals) -> Outcome:
        prepare_data(run.config, run.cache)
        return training.meet_data(run, console.warn) or supervisor.train(run, console, lambda: bool(signals))

    def train(settings: dict[str, Any]) -> Run:
        return training.train(load_config(settings, {"cluster.workers": 2}), folder, launch)

    supervisor = Supervisor(CLUSTER, Demand.of(CLUSTER))
    try:
        yield lambda case: loops.with_distrain(case, next(folders), 2, train)
    finally:
        supervisor.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        connected(CLUSTER, Location(scratch) / "log", groups=2),
        plain_workers(f"{scratch}/bare") as bare,
        warm_workers(f"{scratch}/run") as ours,
    ):
        for name in options.cases:
            case = CASES[name]
            entrants = {"bare": partial(bare, case), "distrain": partial(ours, case)}
            if name == options.cases[0]:
                interleaved(entrants, 1)  # both groups start
            seconds = interleaved(entrants, options.rounds)
            print(beside_bare(f"{name}, Ray", seconds, case.steps * case.accumulate), flush=True)


if __name__ == "__main__":
    main()
