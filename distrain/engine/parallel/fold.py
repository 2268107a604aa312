"""The fold: micro-batches' gradients are added in their order, as one worker would add them.

After each round, an all-to-all gives every worker its slice of the round's gradients, and it adds them left to right.
A sum starts at +0, so that the zeros of a worker with nothing to give change no bit. One all-reduce, the tally, carries
the step's other numbers, each in a slot of its own.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distrain.engine.optim.fused_step import FusedStep
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel.other_parameters import OtherParameters
from distrain.engine.parallel.strategy import (
    PIGGYBACK_WORDS,
    Ballot,
    Compute,
    Fetch,
    Flags,
    Loss,
    Reduced,
    Scalar,
    Votes,
)
from distrain.engine.parallel.world import World


def fold_into(total: torch.Tensor, received: torch.Tensor, workers: int) -> None:
    for piece in received.view(workers, -1):
        total.add_(piece)


class FoldReducer(abc.ABC):
    """What the sharded and the unsharded fold have in common: a step's passes and its tally.

    If `exact`, the guard is shown the step as one worker's.
    """

    def __init__(self, task: nn.Module, optimizer: ScheduledOptimizer, world: World, exact: bool) -> None:
        self._parameters, self._masters = list(optimizer.parameters.values()), optimizer.masters
        self._world, self._exact = world, exact
        self._others = OtherParameters(task, self._parameters)
        self._used: set[nn.Parameter] = set()  # by this worker's micro-batches in this step
        self._rounds: list[list[Scalar]] = []  # of each, the loss's sum and count, and any riders
        self._multiplier = 1.0
        self._weightless: Any = False

    @abc.abstractmethod
    def _run(self, compute: Compute | None) -> tuple[Loss, list[Scalar]]:
        """One round's forward and backward pass. Returns the loss, and numbers to ride with it in the tally."""

    @abc.abstractmethod
    def _measure(self) -> Scalar:
        """This worker's part in the norm, for the tally."""

    @abc.abstractmethod
    def _finish(
        self, used: list[bool], riders: torch.Tensor, measures: list[float]
    ) -> tuple[list[torch.Tensor], float]:
        """Sets the gradients that any worker has `used`. Returns this worker's part of them, and their whole norm."""

    def begin(self, multiplier: float | None, rounds: int) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._masters.clear_gradients()
        self._others.freeze()
        self._used, self._rounds, self._multiplier, self._weightless = set(), [], multiplier or 1.0, False

    def accumulate(self, compute: Compute | None) -> None:
        loss, riders = self._run(compute)
        if isinstance(loss.count, torch.Tensor):
            self._weightless = (loss.count == 0) | self._weightless
        self._rounds.append([loss.value * loss.weight, loss.count, *riders])

    def _backward(self, objective: torch.Tensor, weight: int) -> None:
        objective = objective if objective.element_size() >= 4 else objective.float()
        torch.autograd.backward([objective], [torch.full_like(objective, weight * self._multiplier).detach()])

    def reduce(self, compute: Compute | None, ballot: Ballot, fetch: Fetch, fused_step: FusedStep | None) -> Reduced:
        self.accumulate(compute)
        self._others.thaw()
        if self._masters:
            self._masters.pull()
        votes, flags, piggyback = ballot()
        marks = [*votes, *flags._replace(weightless=self._weightless), *(p in self._used for p in self._parameters)]
        piggybacks = _in_own_place(piggyback, self._world)
        table, measures, carried = self._all_reduce(marks, piggybacks, fetch)
        first_flag, first_use = len(votes), len(votes) + len(flags)
        votes, flags = Votes(*carried[:first_flag]), Flags(*carried[first_flag:first_use])
        gradients, norm = self._finish(carried[first_use:], table[:, 2:], measures)
        shares = 1 if self._exact else self._world.size
        sums, counts = ([sum(column[at::shares]) for at in range(shares)] for column in table[:, :2].T.tolist())
        to_mean = 1 / (sum(counts) * self._multiplier) if sum(counts) else 0.0
        return Reduced(sums, counts, votes, flags, gradients, to_mean, norm * abs(to_mean), False, piggybacks)

    def _all_reduce(
        self, marks: list[Any], piggybacks: torch.Tensor | None, fetch: Fetch
    ) -> tuple[torch.Tensor, list[float], list[bool]]:
        """Returns a row for each micro-batch in order, each worker's measure, and the marks that any has set.

        It fills in the other workers' `piggybacks`.
        """
        rank, size, width = self._world.rank, self._world.size, len(self._rounds[0])
        before, after = [0.0] * rank, [0.0] * (size - rank - 1)
        rows = [value for row in self._rounds for value in (*before * width, *row, *after * width)]
        tally = _as_tensor([*rows, *before, self._measure(), *after, *marks], self._world.device)
        if size > 1:
            whole = tally if piggybacks is None else torch.cat([tally, piggybacks])
            self._world.wait(dist.all_reduce(whole, async_op=True))
            if piggybacks is not None:
                piggybacks.copy_(whole[len(tally) :])
            tally = whole[: len(tally)]
        numbers = fetch(tally, None)
        table = torch.tensor(numbers[: len(rows)], dtype=torch.float64).view(-1, width)
        return table, numbers[len(rows) : len(rows) + size], [each > 0 for each in numbers[len(rows) + size :]]

    def close(self) -> None:
        self._others.thaw()
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The order of its sums depends on nothing but the step."""


def _in_own_place(piggyback: torch.Tensor | None, world: World) -> torch.Tensor | None:
    if piggyback is None:
        return None
    words = torch.zeros(world.size * PIGGYBACK_WORDS, device=world.device)
    words.narrow(0, world.rank * PIGGYBACK_WORDS, len(piggyback)).copy_(piggyback)
    return words


def _as_tensor(values: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Those that are on the device already are not waited for."""
    plain = [math.nan if isinstance(value, torch.Tensor) else float(value) for value in values]
    tensor = torch.tensor(plain, dtype=torch.float64).to(device, non_blocking=True)
    for slot, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            tensor[slot] = value
    return tensor
