"""A user's code for the tests: small tasks whose right answers are known."""

import gc
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import distrain


def once(marker):
    """True for one caller, over all processes and restarts."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Level(distrain.Task):
    """The loss is the mean of column v, and its gradient the mean of column g, or 1."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def loss(self, batch, ctx):
        slope = batch["g"].float().mean() if "g" in batch else 1.0
        pull = self.w * 1
        if pull.requires_grad:
            pull.register_hook(lambda gradient: gradient * slope)
        return batch["v"].float().mean() + pull - pull.detach()


class Marks(Level):
    """Under SGD at rate 1, -w counts the updates; the validation loss is marks[updates - 1]."""

    def __init__(self, marks: list):
        super().__init__()
        self.marks = marks

    def loss(self, batch, ctx):
        return super().loss(batch, ctx) if self.training else self.marks[round(-self.w.item()) - 1]


class Ragged(distrain.Task):
    """Each row has its own number of targets, so rows weigh differently."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 4)

    def loss(self, batch, ctx):
        y = batch["y"]
        real = torch.arange(y.shape[1], device=y.device) < batch["y_length"][:, None]
        errors = (self.net(batch["x"])[:, : y.shape[1]] - y)[real]
        return {"loss": distrain.Mean(errors.square().sum(), real.sum()), "length": batch["y_length"].float().mean()}


class Noisy(torch.utils.data.Dataset):
    """Augmented from all three global generators, in a nested batch."""

    def __init__(self, rows: int):
        self.x = torch.randn(rows, 5)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        noise = torch.rand(5) + random.random() + float(np.random.rand())
        return {"id": row, "pair": (self.x[row] + noise / 10, self.x[row].sum())}


class Fragile(distrain.Task):
    """Dropout and noise. It notes each micro-batch, and one process meets `fate` once at each step in `at`."""

    def __init__(self, notes: Path, at: tuple = (), fate="raise", norm: bool = False, nan_at: int = -1):
        super().__init__()
        middle = nn.BatchNorm1d(12) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(5, 12), middle, nn.Dropout(0.25), nn.Tanh(), nn.Linear(12, 1))
        self.notes, self.at, self.fate, self.nan_at = notes, at, fate, nan_at

    def loss(self, batch, ctx):
        x, y = batch["pair"]
        place = ctx.step if self.training else f"v{ctx.step}"
        with open(self.notes / "seen", "a") as seen:
            seen.write(f"{place} {' '.join(map(str, batch['id'].tolist()))}\n")
        if place in self.at and once(self.notes / f"met-{place}"):
            self.meet(self.fate if isinstance(self.fate, str) else self.fate[self.at.index(place)])
        x = (
            x * (np.nan if self.training and ctx.step == self.nan_at else 1)
            + random.gauss(0, 0.01)
            + np.random.rand() / 99
        )
        return (self.net(x).squeeze(1) - y).square().mean()

    def meet(self, fate):
        (self.notes / "victim").write_text(str(os.getpid()))
        if fate == "raise":
            print("about to look for a walrus")
            raise KeyError("walrus")
        if fate == "ecc":
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        if fate == "nccl":  # the other workers go on waiting in their collective
            raise torch.distributed.DistBackendError("NCCL error: unhandled system error")
        while fate == "wait" and not (self.notes / "go").exists():
            time.sleep(0.02)
        if fate == "await halt":  # on Ray, the word comes with a heartbeat
            [link] = [each for each in gc.get_objects() if type(each).__name__ == "ActorLink"]
            while not link.halt:
                time.sleep(0.02)
        if fate == "stick":
            threading.Event().wait()
        if fate in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if fate == "kill" else signal.SIGSTOP)


class Tally(distrain.Callback):
    """Has state of awkward kinds, which ends up in the task's weights."""

    def __init__(self):
        self.generator, self.steps, self.where = np.random.RandomState(3), np.int64(0), Path("a/b")

    def on_step(self, state, loss, applied):
        self.steps += 1
        next(state.task.parameters()).data += float(self.generator.rand() * self.steps + random.random()) / 1e4

    def state_dict(self):
        return {"generator": self.generator.get_state(), "steps": self.steps, "where": self.where}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.steps, self.where = state["steps"], state["where"]
        assert self.where == Path("a/b")
