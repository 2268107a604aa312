"""Seconds from the loss of one of three workers to the next step: distrain beside a plain TorchTrainer on the same Ray.

sudo tests/tools/sealed .venv/bin/python benchmarks/recovery.py [--rounds 3]
"""

import argparse
import contextlib
import io
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distrain

WORKERS, STEPS, FATAL_STEP, PAUSE = 3, 8, 4, 2


def take_note(folder: Path, step: int, number: int, processes: int) -> None:
    """The first process to reach the fatal step gets the signal. The first to reach the next step notes the time."""
    with contextlib.suppress(FileExistsError):
        if step == FATAL_STEP:
            (folder / "struck").touch(exist_ok=False)
            while len(list(folder.glob("built-*"))) < processes:
                time.sleep(0.1)
            time.sleep(PAUSE)  # the peer gets its checkpoint out
            (folder / "struck").write_text(str(time.time()))
            os.kill(os.getpid(), number)
        elif step > FATAL_STEP:
            with open(folder / "back", "x") as file:
                file.write(str(time.time()))


class Mortal(distrain.Task):
    def __init__(self, folder: Path, number: int, spares: int) -> None:
        super().__init__()
        self.net, self.folder, self.number, self.spares = nn.Linear(8, 1), folder, number, spares
        if "RANK" in os.environ:
            (folder / f"built-{os.getpid()}").touch()

    def loss(self, batch: torch.Tensor, ctx: distrain.Context) -> torch.Tensor:
        take_note(self.folder, ctx.step, self.number, WORKERS + self.spares)
        return self.net(batch).square().mean()


def rows() -> list[torch.Tensor]:
    return list(torch.randn(2 * WORKERS * STEPS, 8))


def with_distrain(folder: Path, number: int = signal.SIGKILL, **cluster: Any) -> None:
    task = {"use": Mortal, "folder": folder, "number": int(number), "spares": cluster.get("spares", 0)}
    settings = {"task": task, "data": {"train": rows}, "epochs": 1, "batch_size": 2 * WORKERS, "dir": folder / "run"}
    settings |= {"optimizer": {"use": torch.optim.SGD, "lr": 0.1}, "cluster": {"workers": WORKERS, "gpus": 0} | cluster}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        distrain.train(settings)


def with_torch_trainer(folder: Path) -> None:
    import ray.train.torch

    def loop() -> None:
        net, first = ray.train.torch.prepare_model(nn.Linear(8, 1)), 0
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        if checkpoint := ray.train.get_checkpoint():
            net.load_state_dict(torch.load(f"{checkpoint.path}/net.pt"))
            first = FATAL_STEP
        for step in range(first, STEPS):
            take_note(folder, step, signal.SIGKILL, processes=0)
            optimizer.zero_grad()
            net(torch.randn(2, 8)).square().mean().backward()
            optimizer.step()
            if step + 1 == FATAL_STEP:
                with tempfile.TemporaryDirectory() as scratch:
                    torch.save(net.state_dict(), f"{scratch}/net.pt")
                    ray.train.report({}, ray.train.Checkpoint.from_directory(scratch))

    run = ray.train.RunConfig(storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=1))
    scaling = ray.train.ScalingConfig(num_workers=WORKERS)
    ray.train.torch.TorchTrainer(loop, scaling_config=scaling, run_config=run).fit()


PEER = "TorchTrainer"
ENTRANTS: dict[str, Callable[[Path], None]] = {
    PEER: with_torch_trainer,
    "with a spare": partial(with_distrain, spares=1),
    "going on with fewer": partial(with_distrain, workers=[WORKERS - 1, WORKERS]),
    "a cold replacement": with_distrain,
    "frozen, with a spare": partial(with_distrain, number=signal.SIGSTOP, spares=1),
}


def seconds(trainer: Callable[[Path], None]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        trainer(Path(scratch))
        return float(Path(scratch, "back").read_text()) - float(Path(scratch, "struck").read_text())


def main() -> None:
    from distrain.config.sections.cluster import Cluster
    from distrain.ray.cluster import connection, embedded
    from distrain.storage import Location

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, found = parser.parse_args().rounds, []
    cluster = Cluster(workers=WORKERS, spares=1)
    with tempfile.TemporaryDirectory() as scratch, connection.connected(cluster, Location(scratch) / "log"):
        for number in range(rounds):
            found.append({name: seconds(ENTRANTS[name]) for name in list(ENTRANTS)[:: -1 if number % 2 else 1]})
            print("; ".join(f"{name} {found[-1][name]:.2f} s" for name in ENTRANTS), flush=True)
    for name in ENTRANTS:
        time_taken, ratios = (
            statistics.median(each[name] for each in found),
            [each[name] / each[PEER] for each in found],
        )
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {time_taken:.2f} s, {statistics.median(ratios):.2f} of {PEER}'s time ({spread})")
    print(f"on {embedded.cores()} cores")


if __name__ == "__main__":
    main()
