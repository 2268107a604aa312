"""The interface between the step and a way of sharing one model among the workers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from distrain.engine.optim.fused_step import FusedStep
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel.world import World
from distrain.schedule.plan import MicroBatch, Step

Scalar = torch.Tensor | float

# Brings a tensor to the host as a list. What its second argument queues on the device is not waited for.
Fetch = Callable[[torch.Tensor, Callable[[], None] | None], list[float]]


class Loss(NamedTuple):
    """One micro-batch's loss, whose sum is `objective` x `weight`. `value` is `objective` without its graph."""

    objective: torch.Tensor | None
    weight: int
    value: Scalar
    count: Scalar  # type: ignore[assignment]


class Votes(NamedTuple):
    """What a worker knows from its own clock or signals. One vote carries."""

    halt: bool = False
    save: bool = False
    time_up: bool = False


class Flags(NamedTuple):
    """What has happened on any one worker. Before the all-reduce, a flag may be a tensor on the device.

    `failed`: a callback has raised. `weightless`: a loss was backpropagated whose count, on the device, was 0.
    With either, the gradients are not to be used.
    """

    failed: bool = False
    weightless: Any = False
    buffers_moved: Any = False
    buffers_reshaped: bool = False


Ballot = Callable[[], tuple[Votes, Flags]]


class Reduced(NamedTuple):
    """A step's numbers, the same on every worker. `sums` and `counts` are the loss's, by worker.

    Times `to_mean`, the gradients are those of the step's mean loss, with norm `norm`. If `updated`, a fused step has
    used them already.
    """

    sums: list[float]
    counts: list[float]
    votes: Votes
    flags: Flags
    gradients: list[torch.Tensor]
    to_mean: float
    norm: float
    updated: bool


class Reducer(Protocol):
    """Adds up one optimizer's gradients over a step's passes and workers: `begin`, any `accumulate`, then `reduce`."""

    def begin(self, multiplier: float | None, passes: int) -> None:
        """Clears the gradients. Each loss sum is multiplied by any `multiplier` before its backward pass."""

    def accumulate(self, compute: Callable[[], Loss]) -> None:
        """A pass that is not this worker's last."""

    def reduce(
        self, compute: Callable[[], Loss] | None, ballot: Ballot, fetch: Fetch, fused_step: FusedStep | None
    ) -> Reduced:
        """A collective: this worker's last pass, or None if it has none at all, and the gradients' norm.

        The `ballot` is cast after the forward pass. `fetch` is the step's one wait for the device.
        """

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to add in the same order."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Strategy(Protocol):
    """How a group of workers shares one model. It cannot outlive the group."""

    world: World
    reducers: list[Reducer]  # one for each optimizer, after `connect`

    def wrap(self, task: nn.Module) -> None:
        """A collective that makes the workers' new tasks one model. It comes before any optimizer is built."""

    def connect(self, task: nn.Module, optimizers: Sequence[ScheduledOptimizer]) -> None:
        """A collective that makes the reducers. The model may have been trained by another group before."""

    def passes(self, step: Step, micro_batch_size: int) -> list[MicroBatch]:
        """This worker's forward and backward passes in a step."""

    def require_one_model(self, task: nn.Module, step: int, is_first: bool = False) -> None:
        """A collective that raises if the workers' weights have drifted apart."""
