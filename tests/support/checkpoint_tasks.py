"""A user's code for the checkpoint tests."""

import os

import torch
import torch.nn.functional as F
from torch import nn

import distrain


class Shelf:
    """An object of the task's that has a state, and no place for a tensor until it is given one."""

    kept = None

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


class Adapted(distrain.Task):
    """A frozen base of 1.2 MB under small blocks, with a tied weight, a single number, and too few rows to go round."""

    penalty = 0.0

    def __init__(self):
        super().__init__()
        self.gain, self.shelf = nn.Parameter(torch.ones(())), Shelf()
        self.base = nn.Embedding(75_000, 4).requires_grad_(False)
        self.first, self.again = nn.Linear(4, 4), nn.Linear(4, 4)
        self.again.weight = self.first.weight
        self.blocks = nn.ModuleList([nn.Linear(4, 7), nn.Linear(7, 1)])

    def loss(self, batch, ctx):
        hidden = self.again(self.first(batch["x"] + self.base(torch.tensor([0, 74_999])).sum(0) / 4))
        guess = self.gain * self.blocks[1](self.blocks[0](hidden).tanh()).squeeze(1)
        return F.mse_loss(guess, batch["y"]) + self.penalty


class ChangeBase(distrain.Callback):
    """After each step in `at`, multiplies the frozen base, through `.data`."""

    def __init__(self, at: list[int], by: float):
        self.at, self.by = at, by

    def on_step(self, state, loss, applied):
        if state.step in self.at:
            state.task.base.weight.data.mul_(self.by)


class Penalise(distrain.Callback):
    """After step `at` the loss is far higher, whatever the weights, so no rollback helps."""

    def __init__(self, at: int):
        self.at = at

    def on_step(self, state, loss, applied):
        if state.step == self.at:
            state.task.penalty = 1e6


def whole(tree):
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each.clone() for name, each in tree.items()}


class WholeWitness(distrain.Callback):
    """Stores the weights and optimizer state as this worker sees them after each step in `at`, with shards joined."""

    def __init__(self, at: list[int]):
        self.at = at

    def on_step(self, state, loss, applied):
        if state.step in self.at:
            moments = state.optimizers["optimizer"].state_dict()["state"]
            seen = {
                "weights": whole(state.task.state_dict()),
                "moments": {k: whole(moments[k]) for k in sorted(moments)},
            }
            torch.save(seen, f"{state.dir}.{state.step}.{os.environ.get('RANK', 0)}.pt")


class KeepsFirst(Shelf, distrain.Callback):
    """Keeps copies of one weight from step 1, in its own state and in the task's, and pulls the weight towards both."""

    def on_step(self, state, loss, applied):
        weight = state.task.blocks[0].weight.detach()
        if state.step == 1:
            self.kept, state.task.shelf.kept = weight.clone(), weight * 2
        weight.lerp_(self.kept + state.task.shelf.kept, 0.01)
