"""Tasks for sweeps, whose best values are known."""

import os
import signal
import time
from pathlib import Path

import torch
from samples import once

import distrain

BUILT = []


class Bowl(distrain.Task):
    """The validation loss is (x - 3)**2 + 1 / step + rise * step, as the mean of rows that differ between workers."""

    def __init__(self, notes: Path, x: float = 0.0, rise: float = 0.0, width: int = 1):
        super().__init__()
        self.w, self.notes, self.x, self.rise = torch.nn.Parameter(torch.zeros(width)), notes, x, rise
        BUILT.append(x)

    def loss(self, batch, ctx):
        if not self.training:
            return (self.x - 3) ** 2 + 1 / (ctx.step + 1) + self.rise * ctx.step + self.x * batch["v"].float().mean()
        with open(self.notes / "calls", "a") as calls:
            calls.write(f"{self.x:g} {ctx.step} {os.getpid()} {len(BUILT)} {torch.get_default_dtype()} {time.time()}\n")
        meet = self.notes / "meet"  # not in step 0, which one worker probes while the others wait
        while ctx.step and meet.exists() and self.processes() < int(meet.read_text()):
            time.sleep(0.02)
        torch.set_default_dtype(torch.float64)
        order = self.notes / f"{self.x:g}-at-{ctx.step}"
        if order.exists():
            self.obey(order)
        return self.w.sum() - self.w.sum().detach() + (float("nan") if self.x == 99 else 1)

    def processes(self):
        return len({line.split()[2] for line in (self.notes / "calls").read_text().splitlines()})

    def obey(self, order):
        if order.read_text() == "raise":
            raise OSError("the share went away")
        verb, _, awaited = order.read_text().partition(" after ")
        if verb == "kill" and once(f"{order}.done"):
            while not (self.notes / awaited).exists():
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGKILL)
        while order.exists() and order.read_text() == "wait":
            time.sleep(0.02)


class Slope(distrain.Task):
    """Under SGD each update lowers w, which is the validation loss, by the learning rate."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def loss(self, batch, ctx):
        return {"loss": self.w - self.w.detach() + 1, "before": self.w} if self.training else self.w
