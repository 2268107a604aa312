"""The interface between the step and a way of sharing one model among the workers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from distrain.engine.optim.fused_step import FusedStep
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel.world import World
from distrain.errors import InputError

Scalar = torch.Tensor | float
PIGGYBACK_WORDS = 512  # numbers that each worker may send along with a step's gradients

# Brings a tensor to the host as a list. What its second argument queues on the device is not waited for.
Fetch = Callable[[torch.Tensor, Callable[[], None] | None], list[float]]


class Loss(NamedTuple):
    """One micro-batch's loss, whose sum is `objective` x `weight`. `value` is `objective` without its graph.

    A filler's has a weight of 0. One with a count of 0 has no `objective`; its graph is `unused`, and may give NaN.
    """

    objective: torch.Tensor | None
    weight: int
    value: Scalar
    count: Scalar  # type: ignore[assignment]
    unused: torch.Tensor | None = None

    @property
    def counts(self) -> bool:
        """Whether its gradients belong to the step."""
        return self.objective is not None and self.weight != 0


NO_LOSS = Loss(None, 1, 0.0, 0.0)
Compute = Callable[[], Loss]  # a forward pass


def loss_of(compute: Compute | None) -> Loss:
    return compute() if compute else NO_LOSS


def reached_twice(name: str) -> InputError:
    return InputError(
        f"{name} got a gradient in more than one backward pass, which cannot be reduced. Call activation "
        "checkpointing with use_reentrant=False, and do not call backward in the loss"
    )


class Votes(NamedTuple):
    """What a worker knows from its own clock or signals. One vote carries. To `regroup` is to let more workers in."""

    halt: bool = False
    save: bool = False
    time_up: bool = False
    regroup: bool = False


class Flags(NamedTuple):
    """What has happened on any one worker. Before the all-reduce, a flag may be a tensor on the device.

    `failed`: a callback has raised. `weightless`: a loss was backpropagated whose count, on the device, was 0.
    With either, the gradients are not to be used. `oversize`: a piggyback has to follow by itself, before they are.
    """

    failed: bool = False
    weightless: Any = False
    oversize: bool = False
    buffers_moved: Any = False
    buffers_reshaped: bool = False


Ballot = Callable[[], tuple[Votes, Flags, torch.Tensor | None]]  # the last is any piggyback


class Reduced(NamedTuple):
    """A step's numbers, the same on every worker. `sums` and `counts` are the loss's, by worker.

    Times `to_mean`, the gradients are those of the step's mean loss, with norm `norm`. If `updated`, a fused step has
    used them already. `piggybacks` are all workers', one after another, if they sent any.
    """

    sums: list[float]
    counts: list[float]
    votes: Votes
    flags: Flags
    gradients: list[torch.Tensor]
    to_mean: float
    norm: float
    updated: bool
    piggybacks: torch.Tensor | None = None


class Reducer(Protocol):
    """Adds up one optimizer's gradients over a step's rounds and workers: `begin`, any `accumulate`, then `reduce`."""

    def begin(self, multiplier: float | None, rounds: int) -> None:
        """Clears the gradients. Each loss sum is multiplied by any `multiplier` before its backward pass."""

    def accumulate(self, compute: Compute | None) -> None:
        """This worker's pass in a round that is not the last."""

    def reduce(self, compute: Compute | None, ballot: Ballot, fetch: Fetch, fused_step: FusedStep | None) -> Reduced:
        """A collective: the last round, in which this worker may be idle, and the gradients' norm.

        The `ballot` is cast after the forward pass, and under `exact` after the backward pass.
        `fetch` is the step's one wait for the device.
        """

    def close(self) -> None:
        """Lets go of the parameters, even in the middle of a step, so that another group can train them."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to add in the same order."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ShardedTrial(Protocol):
    """Passes that all workers run on the same rows, and that train nothing."""

    world: World

    def differentiate(
        self, compute: Compute, parameters: Sequence[nn.Parameter]
    ) -> tuple[Loss, Sequence[torch.Tensor | None]]:
        """The loss, and the gradients of its sum for this worker's rows of some parameters."""


class Strategy(Protocol):
    """How a group of workers shares one model. It cannot outlive the group."""

    world: World
    reducers: list[Reducer]  # one for each optimizer, after `connect`
    is_sharded: bool  # then every worker needs a pass in every round

    def building(self) -> AbstractContextManager[None]:
        """Around the making of the task, on the CPU."""

    def wrap(self, task: nn.Module) -> None:
        """A collective that makes the workers' new tasks one model, on their devices. It comes before any optimizer."""

    def lending(self) -> AbstractContextManager[None]:
        """A collective, around passes that train nothing, and may differ between the workers. No other goes within."""

    def sharded_trial(self) -> ShardedTrial | None:
        """How the first step's probe is to run its passes, if worker 0 cannot run them alone."""

    def connect(self, task: nn.Module, optimizers: Sequence[ScheduledOptimizer]) -> None:
        """A collective that makes the reducers. It writes no weights, which another group may have trained."""

    def require_one_model(self, task: nn.Module, step: int, is_first: bool = False) -> None:
        """A collective that raises if the workers' weights have drifted apart."""
