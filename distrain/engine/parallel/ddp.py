"""DDP: every worker holds the whole model, and a step has one round of communication, in its last backward pass.

The step's few numbers ride along with the gradients. They are made the gradient of an extra parameter, the tally, which
DDP packs into its last bucket. The tally has a slot for each worker's loss sum and count, and for each vote and flag.
It has room for piggybacks under every launcher, since a bucket's size decides the order of its sums.
"""

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from distrain.config.sections.run import Config
from distrain.engine.optim.fused_step import FusedStep
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel import replicas
from distrain.engine.parallel.ddp_buckets import DdpBuckets
from distrain.engine.parallel.fold_buckets import BucketFold
from distrain.engine.parallel.other_parameters import OtherParameters
from distrain.engine.parallel.strategy import (
    PIGGYBACK_WORDS,
    Ballot,
    Compute,
    Fetch,
    Flags,
    Reduced,
    Reducer,
    Scalar,
    Votes,
)
from distrain.engine.parallel.world import World
from distrain.torch_internals import foreach_norm


class Ddp:
    """The strategy of replicas. A worker with no process group uses it too, and then communicates nothing.

    Under `exact`, the fold takes the place of torch's DDP.
    """

    is_sharded = False

    def __init__(self, config: Config, world: World) -> None:
        self._config, self.world = config, world
        self.reducers: list[Reducer] = []

    def building(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def wrap(self, task: nn.Module) -> None:
        replicas.align(task.to(self.world.device), self.world)

    @staticmethod  # the model keeps it, and must keep nothing of the group
    def lending() -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sharded_trial(self) -> None:
        return None

    def connect(self, task: nn.Module, optimizers: Sequence[ScheduledOptimizer]) -> None:
        if self._config.exact:
            self.reducers = [BucketFold(task, optimizer, self.world) for optimizer in optimizers]
        else:
            self.reducers = []  # one by one, so that those made before a worker is lost can be closed
            self.reducers.extend(DdpReducer(task, optimizer, self.world, self._config) for optimizer in optimizers)

    def require_one_model(self, task: nn.Module, step: int, is_first: bool = False) -> None:
        replicas.require_one_model(task, self.world, step, is_first)


class DdpReducer:
    """The reducer of one optimizer's parameters. Those of other optimizers are frozen for as long as its turn lasts."""

    def __init__(self, task: nn.Module, optimizer: ScheduledOptimizer, world: World, config: Config) -> None:
        self._parameters, self._masters, self._world = list(optimizer.parameters.values()), optimizer.masters, world
        self._others = OtherParameters(task, self._parameters)
        self._updated = [self._masters.of(parameter) for parameter in self._parameters]
        self._first_flag = 2 * world.size + len(Votes._fields)
        self._first_word = self._first_flag + len(Flags._fields)
        slots = self._first_word + PIGGYBACK_WORDS * world.size
        self._tally = nn.Parameter(torch.zeros(slots, dtype=torch.float32, device=world.device))
        self._staged = torch.zeros(slots, dtype=torch.float32, pin_memory=world.device.type == "cuda")
        self._slots: Any = self._staged.numpy().data
        self._weights: dict[tuple[float, torch.dtype, torch.Size], torch.Tensor] = {}
        self._sum: Scalar = 0.0
        self._count: Scalar = 0.0
        self._weightless: Any = False
        self._multiplier, self._weight, self._is_whole = 1.0, 0.0, False
        self._buckets = DdpBuckets(optimizer.parameters, self._tally, config, world) if world.joined else None
        self._divisor = self._buckets.divisor if self._buckets else 1
        self._has_piggyback = False

    def begin(self, multiplier: float | None, rounds: int) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._masters.clear_gradients()
        self._others.freeze()
        self._tally.grad = None
        self._sum, self._count, self._weightless, self._multiplier = 0.0, 0.0, False, multiplier or 1.0
        self._is_whole = multiplier is None and rounds == 1 and self._world.size == 1
        if self._buckets:
            self._buckets.begin()

    def accumulate(self, compute: Compute | None) -> None:
        counted = partial(self._count_in, compute)
        objective = self._buckets.forward_alone(counted) if self._buckets else counted()
        if objective is not None:
            torch.autograd.backward([objective], [self._gradient_of(objective)])
            self._masters.accumulate_gradients()

    def reduce(self, compute: Compute | None, ballot: Ballot, fetch: Fetch, fused_step: FusedStep | None) -> Reduced:
        self._masters.return_gradients()
        counted = partial(self._count_in, compute)
        objective, carrier = self._buckets.forward(counted) if self._buckets else (counted(), self._tally)
        own = self._own_numbers(*ballot())
        roots, gradients = ([objective], [self._gradient_of(objective)]) if objective is not None else ([], [])
        if self._buckets:
            self._buckets.backward([*roots, carrier], [*gradients, own])
        elif roots:
            torch.autograd.backward(roots, gradients)
        self._others.thaw()
        if self._masters:
            self._masters.widen_gradients()
            self._masters.pull()
        return self._read(self._tally.grad if self._tally.grad is not None else own, fetch, fused_step)

    def close(self) -> None:
        self._others.thaw()
        for parameter in self._parameters:
            parameter.grad = None  # a view of a bucket, which an aborted all-reduce may still write to
        if self._buckets:
            self._buckets.close()

    def state_dict(self) -> dict[str, Any]:
        return {"gradient_order": self._buckets.order if self._buckets else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._buckets:
            self._buckets.order = state.get("gradient_order")

    def _count_in(self, compute: Compute | None) -> torch.Tensor | None:
        """Returns what to backpropagate, and notes with which weight."""
        self._weight = 0.0
        if compute is None:
            return None
        loss = compute()
        self._sum, self._count = self._sum + loss.value * loss.weight, self._count + loss.count
        if isinstance(loss.count, torch.Tensor):
            self._weightless = (loss.count == 0) | self._weightless
        if loss.objective is None:
            return None
        if self._is_whole:  # gradient hooks and custom backward functions then see just what a plain loop shows them
            self._multiplier = 1 / loss.weight
        self._weight = loss.weight * self._multiplier
        return loss.objective if loss.objective.element_size() >= 4 else loss.objective.float()

    def _gradient_of(self, objective: torch.Tensor) -> torch.Tensor:
        key = (self._weight, objective.dtype, objective.shape)
        if key not in self._weights:
            if len(self._weights) > 64:
                self._weights.clear()
            self._weights[key] = torch.full_like(objective, self._weight).detach()
        return self._weights[key]

    def _own_numbers(self, votes: Votes, flags: Flags, piggyback: torch.Tensor | None) -> torch.Tensor:
        rank, size = self._world.rank, self._world.size
        if self._weightless is not False:
            flags = flags._replace(weightless=self._weightless)
        places = ((rank, self._sum), (size + rank, self._count), *enumerate((*votes, *flags), 2 * size))
        for slot, value in places:
            if not isinstance(value, torch.Tensor):
                self._slots[slot] = value if abs(value) < 3e38 else value * math.inf
        own = self._staged  # DDP copies it into its bucket
        if not self._tally.is_cpu:
            own = own.to(self._world.device, non_blocking=True)
            for slot, value in places:
                if isinstance(value, torch.Tensor):
                    own[slot] = value
        self._has_piggyback = piggyback is not None
        if piggyback is not None:
            own.narrow(0, self._first_word + PIGGYBACK_WORDS * rank, len(piggyback)).copy_(piggyback)
        return own

    def _read(self, tally: torch.Tensor, fetch: Fetch, fused_step: FusedStep | None) -> Reduced:
        gradients = [parameter.grad for parameter in self._updated if parameter.grad is not None]
        norms = foreach_norm(gradients, 2) if gradients else []
        piggybacks = tally[self._first_word :] * self._divisor if self._has_piggyback else None
        found = tally[: self._first_word]
        found = torch.cat([found, torch.stack(list(norms))]) if norms else found
        if fused_step and norms:
            divisor, veto = fused_step.judge(*self._on_device(found.double()))
            *numbers, vetoed = fetch(torch.cat([found, veto.view(1)]), lambda: fused_step.update(divisor, veto))
        else:
            numbers, vetoed = fetch(found, None), True
        size = self._world.size
        shares = [number * self._divisor for number in numbers[: 2 * size]]
        count = sum(shares[size:])
        to_mean = self._divisor / (count * self._multiplier) if count else 0.0
        votes = Votes(*(number > 0 for number in numbers[2 * size : self._first_flag]))
        flags = Flags(*(number > 0 for number in numbers[self._first_flag : self._first_word]))
        norm = math.hypot(*numbers[self._first_word :]) * abs(to_mean)
        return Reduced(shares[:size], shares[size:], votes, flags, gradients, to_mean, norm, not vetoed, piggybacks)

    def _on_device(self, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The mean loss, its gradient's norm, and 1 / `to_mean`: as in `_read`, but without waiting."""
        total, count = numbers[: 2 * self._world.size].view(2, -1).sum(1)
        excess = count * self._multiplier
        unusable = numbers[self._first_flag : self._first_flag + 3].any()  # a loss of NaN holds the update back
        if fence := self._world.fence:
            unusable = unusable.logical_or(fence.on_device())
        loss = (total / count).masked_fill(unusable, torch.nan)
        return loss, torch.linalg.vector_norm(numbers[self._first_word :]) / excess.abs(), excess
