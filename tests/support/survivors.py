"""A user's code whose state is spread over the task, its attributes and callbacks, for runs that lose workers."""

import gc
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from samples import Fragile
from torch import nn

import distrain


class Rivals(Fragile):
    """Two optimizers take turns, and a plain attribute counts each worker's passes."""

    def __init__(self, notes: Path):
        super().__init__(notes, norm=True)
        self.critic, self.passes = nn.Linear(1, 1), 0

    def loss(self, batch, ctx):
        self.passes += self.training
        own = super().loss(batch, ctx) * (1 + self.passes / 100)
        return (self.critic(own.view(1)) - 1).square().sum() if ctx.optimizer == "critic" else own


class Uneven(Fragile):
    """One worker takes far longer than the others."""

    def __init__(self, notes: Path, slow: int):
        super().__init__(notes)
        self.slow = slow

    def loss(self, batch, ctx):
        time.sleep(0.1 if dist.get_rank() == self.slow else 0)
        return super().loss(batch, ctx)


class Diary(distrain.Callback):
    """Worker 0 alone notes its hooks, as a logger would."""

    def __init__(self):
        self.hooks, self.losses = [0] * 4, 0.0

    def on_epoch_start(self, state):
        self.hooks[0] += state.rank == 0

    def on_step(self, state, loss, applied):
        self.hooks[1] += state.rank == 0
        self.losses += loss

    def on_validation(self, state, metrics):
        self.hooks[2] += state.rank == 0

    def on_epoch_end(self, state):
        self.hooks[3] += state.rank == 0

    def on_end(self, state):
        state.write("diary.json", json.dumps(self.state_dict()))

    def state_dict(self):
        return {"hooks": list(self.hooks), "losses": self.losses}

    def load_state_dict(self, state):
        self.hooks, self.losses = list(state["hooks"]), state["losses"]


class Scorer(distrain.Callback):
    """Gives the metric that is watched, which depends on how often it was called."""

    def __init__(self):
        self.calls = 0

    def on_validation(self, state, metrics):
        self.calls += 1
        errors = [(state.task.net(batch["pair"][0]).abs().sum(), len(batch["id"])) for batch in state.valid_batches()]
        total = sum((error for error, _ in errors), torch.zeros(()))
        return {"score": distrain.Mean(total * abs(self.calls - 2.5), sum(rows for _, rows in errors))}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Patient(distrain.Callback):
    """Late in a run that lacks workers, waits until it is told that there is room for more."""

    def __init__(self, workers: int, after: int):
        self.workers, self.after = workers, after

    def on_step(self, state, loss, applied):
        if state.step > self.after and state.workers < self.workers:
            gc.unfreeze()
            [link] = [each for each in gc.get_objects() if type(each).__name__ == "ActorLink"]
            while not link.regroup:
                time.sleep(0.02)


class Wrecker(distrain.Callback):
    def __init__(self, at: int):
        self.at = at

    def on_step(self, state, loss, applied):
        if state.step == self.at:
            list(state.task.parameters())[-1].data += 1000
