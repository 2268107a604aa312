"""Seconds from a worker's death, or freeze, to the next step: distrain beside a plain TorchTrainer on the same Ray.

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
from pathlib import Path

import torch
from torch import nn

import distrain

STEPS, FATAL_STEP, HANG_TIMEOUT, PAUSE = 8, 4, 6, 2


def take_note(folder: Path, step: int, number: int) -> None:
    """The first process to reach the fatal step gets the signal. Each that reaches it notes the time."""
    if step != FATAL_STEP:
        return
    with contextlib.suppress(FileExistsError):
        (folder / "struck").touch(exist_ok=False)
        time.sleep(PAUSE)  # both trainers get their last checkpoint out
        (folder / "struck").write_text(str(time.time()))
        os.kill(os.getpid(), number)
    if (folder / "struck").read_text():
        (folder / "back").write_text(str(time.time()))


class Mortal(distrain.Task):
    def __init__(self, folder: Path, number: int) -> None:
        super().__init__()
        self.net, self.folder, self.number = nn.Linear(8, 1), folder, number

    def loss(self, batch: torch.Tensor, ctx: distrain.Context) -> torch.Tensor:
        take_note(self.folder, ctx.step, self.number)
        return self.net(batch).square().mean()


def rows() -> list[torch.Tensor]:
    return list(torch.randn(4 * STEPS, 8))


def with_distrain(folder: Path, number: int) -> None:
    settings = {"task": {"use": Mortal, "folder": folder, "number": int(number)}, "data": {"train": rows}, "epochs": 1}
    settings |= {"batch_size": 4, "optimizer": {"use": torch.optim.SGD, "lr": 0.1}, "checkpoint": {"every": FATAL_STEP}}
    cluster = {"workers": 2, "gpus": 0, "hang_timeout": HANG_TIMEOUT}
    with contextlib.redirect_stdout(io.StringIO()):
        distrain.train(settings | {"dir": folder / "run", "cluster": cluster})


def with_torch_trainer(folder: Path, number: int) -> None:
    import ray.train.torch

    def loop() -> None:
        net, first = ray.train.torch.prepare_model(nn.Linear(8, 1)), 0
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        if checkpoint := ray.train.get_checkpoint():
            net.load_state_dict(torch.load(f"{checkpoint.path}/net.pt"))
            first = FATAL_STEP
        for step in range(first, STEPS):
            take_note(folder, step, number)
            optimizer.zero_grad()
            net(torch.randn(2, 8)).square().mean().backward()
            optimizer.step()
            if step + 1 == FATAL_STEP:
                with tempfile.TemporaryDirectory() as scratch:
                    torch.save(net.state_dict(), f"{scratch}/net.pt")
                    ray.train.report({}, ray.train.Checkpoint.from_directory(scratch))

    run = ray.train.RunConfig(storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=1))
    ray.train.torch.TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run).fit()


def seconds(trainer: Callable[[Path, int], None], number: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        trainer(Path(scratch), number)
        return float(Path(scratch, "back").read_text()) - float(Path(scratch, "struck").read_text())


def main() -> None:
    from distrain.config.sections.cluster import Cluster
    from distrain.ray.cluster import connection, embedded
    from distrain.storage import Location

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, found = parser.parse_args().rounds, []
    with tempfile.TemporaryDirectory() as scratch, connection.connected(Cluster(workers=2), Location(scratch) / "log"):
        for name in connection.TRAIN_SETTINGS:  # the peer runs with Ray's defaults
            del os.environ[name]
        for _ in range(rounds):
            plain, killed = seconds(with_torch_trainer, signal.SIGKILL), seconds(with_distrain, signal.SIGKILL)
            frozen = seconds(with_distrain, signal.SIGSTOP) + PAUSE  # the timeout runs from the last progress
            found.append((plain, killed, frozen - HANG_TIMEOUT))
            print(
                "TorchTrainer {:.1f} s; distrain {:.1f} s; frozen, past hang_timeout {:.1f} s".format(*found[-1]),
                flush=True,
            )
    for name, column in (("killed", 1), ("frozen, past hang_timeout", 2)):
        ratios = [each[column] / each[0] for each in found]
        print(
            f"{name}: {statistics.median(ratios):.2f} of TorchTrainer's time ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    print(f"on {embedded.cores()} cores")


if __name__ == "__main__":
    main()
