"""Time per micro-batch on two Ray Train workers. The bare loop runs in a plain TorchTrainer on the same Ray."""

import argparse
import tempfile

import loops
import ray.train.torch
from cases import ON_CPU
from rounds import beside_bare

from distrain.config.cluster import Cluster
from distrain.ray.connection import connected
from distrain.storage import Location


def bare(names: list[str], folder: str) -> dict[str, float]:
    """All the cases in one start of the workers."""
    scaling, run = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
    trainer = ray.train.torch.TorchTrainer(
        lambda: {name: loops.bare(ON_CPU[name]) for name in names}, scaling_config=scaling, run_config=run
    )
    return trainer.fit().return_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(ON_CPU), help=f"of {', '.join(ON_CPU)}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    seconds = {name: {"bare": [], "distrain": []} for name in options.cases}
    with tempfile.TemporaryDirectory() as scratch, connected(Cluster(workers=2), Location(scratch) / "log"):
        for number in range(options.rounds):
            for name, taken in bare(options.cases, f"{scratch}/bare").items():
                seconds[name]["bare"].append(taken)
                seconds[name]["distrain"].append(
                    loops.with_distrain(ON_CPU[name], f"{scratch}/{name}-{number}", 2, True)
                )
    for name, found in seconds.items():
        print(beside_bare(f"{name}, Ray", found, ON_CPU[name].steps * ON_CPU[name].accumulate))


if __name__ == "__main__":
    main()
