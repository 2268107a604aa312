"""A user's code for the spike tests: tasks whose losses are scripted, and ways to hurt them."""

import os
import resource
import signal
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import distrain


class Gauge(distrain.Task):
    """The loss is the mean of column v, plus `harm`. The gradient of w is the mean of column g.

    So under SGD at rate 1, with g at 1, -w counts the updates that the weights still hold.
    """

    def __init__(self):
        super().__init__()
        self.w, self.harm = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.register_buffer("passes", torch.zeros(()))

    def loss(self, batch, ctx):
        self.passes += self.training
        pull = self.w + 0 * self.harm.nan_to_num()
        if pull.requires_grad:
            pull.register_hook(lambda gradient: gradient * batch["g"].mean())
        return batch["v"].mean() + self.harm.detach() + (pull - pull.detach())


class Switched(Gauge):
    """From step 61 on, the loss has a term of `size`. `by` says what switches it on: ctx, a buffer or an attribute."""

    def __init__(self, size: float, by: str):
        super().__init__()
        self.size, self.by, self.calls = size, by, 0

    def loss(self, batch, ctx):
        earlier = {"ctx": ctx.step, "buffer": self.passes.item(), "attribute": self.calls}[self.by]
        self.calls += 1
        return super().loss(batch, ctx) + self.size * (earlier >= 60)


class Logged(Gauge):
    """Writes down the step of each training pass."""

    def __init__(self, log: str):
        super().__init__()
        self.log = log

    def loss(self, batch, ctx):
        with open(self.log, "a") as file:
            file.write(f"{ctx.step}\n" * self.training)
        return super().loss(batch, ctx)


class Classes(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)

    def loss(self, batch, ctx):
        return F.cross_entropy(self.net(batch["x"]), batch["y"])


class Heavy(distrain.Task):
    """40 MB of weights in one tensor, which is too large for malloc to serve from memory that it has kept."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(10**7))

    def loss(self, batch, ctx):
        return 1 + self.w[0].square()


class Confine(distrain.Callback):
    """After the third step, the process may grow by `spare` times Heavy's weights."""

    def __init__(self, limit: str, spare: float):
        self.limit, self.spare = limit, spare

    def on_step(self, state, loss, applied):
        if state.step == 3:
            taken = getattr(psutil.Process().memory_info(), {"RLIMIT_AS": "vms", "RLIMIT_DATA": "data"}[self.limit])
            resource.setrlimit(getattr(resource, self.limit), (taken + int(self.spare * 40e6), resource.RLIM_INFINITY))


class Pair(distrain.Task):
    """Two gauges, each with an optimizer of its name."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Gauge(), Gauge()

    def loss(self, batch, ctx):
        return getattr(self, ctx.optimizer).loss(batch, ctx)


class Net(distrain.Task):
    """Regression with BatchNorm if asked, and with a loss `times` as large."""

    def __init__(self, norm: bool = False, times: float = 1.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16) if norm else nn.Identity(), nn.Tanh())
        self.out, self.times = nn.Linear(16, 1), times

    def loss(self, batch, ctx):
        return self.times * F.mse_loss(self.out(self.net(batch["x"])).squeeze(1).float(), batch["y"])


class Reader(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def loss(self, batch, ctx):
        return F.cross_entropy(self.net(batch["pixels"] / 16), batch["label"])


class Hurt(distrain.Callback):
    """After each step in `at`, adds `by` to the last parameter, as a ruinous update would."""

    def __init__(self, at: list[int], by: float = 1000.0):
        self.at, self.by = at, by

    def on_step(self, state, loss, applied):
        if state.step in self.at:
            list(state.task.parameters())[-1].data += self.by


class Edit(distrain.Callback):
    """Sets a Net back on purpose, after step `at`."""

    def __init__(self, at: int, how: str):
        self.at, self.how = at, how

    def on_step(self, state, loss, applied):
        head = state.task.out
        if state.step != self.at:
            return
        if self.how == "reset":
            head.reset_parameters()
        elif self.how == "prune in place":
            head.weight.data[:, 1:] = 0
        else:
            prune.random_unstructured(head, "weight", 0.9)


class Killed(BaseException):
    """Nothing is saved on the way out, as after a SIGKILL."""


class Crash(distrain.Callback):
    """Raises after each step in `at`, the first time that the run gets there."""

    def __init__(self, at: list[int]):
        self.at = at

    def on_step(self, state, loss, applied):
        marker = Path(f"{state.dir}.crashed-{state.step}")
        if state.step in self.at and not marker.exists():
            marker.touch()
            self.strike()

    def strike(self):
        raise Killed("crash")


class Preempt(Crash):
    """The workers vote on a signal during the next step, and stop after it."""

    def strike(self):
        os.kill(os.getpid(), signal.SIGTERM)


class Witness(distrain.Callback):
    """Stores this worker's own weights and optimizer state after each step in `at`."""

    def __init__(self, at: list[int]):
        self.at = at

    def on_step(self, state, loss, applied):
        if state.step in self.at:
            moments = state.optimizers["optimizer"].state_dict()["state"]
            seen = {"weights": state.task.state_dict(), "moments": moments}
            torch.save(seen, f"{state.dir}.{state.step}.{os.environ.get('RANK', 0)}.pt")


class Adaptive(torch.optim.Optimizer):
    """Learns in its groups, as Prodigy does. Its 65th update ruins its step size."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "size": 1.0})
        self.calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["size"] = 1e4 if self.calls == 65 else group["size"]
            for parameter in group["params"]:
                parameter.data -= group["lr"] * group["size"] * parameter.grad


class HurtInTurn(distrain.Callback):
    """After each step in `at`, hurts one of a Pair: the first, then the second, and so on."""

    def __init__(self, at: list[int]):
        self.at = at

    def on_step(self, state, loss, applied):
        if state.step in self.at:
            list(state.task.children())[self.at.index(state.step) % 2].harm.data += 1000
