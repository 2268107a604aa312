"""The reducer of a sharded model. FSDP sends the gradients, and those of no dimensions ride in the tally."""

import math

import torch
import torch.distributed as dist
from torch import nn

from distrain.checkpoint.shards import is_sharded
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel import exact_norm
from distrain.engine.parallel.fold import FoldReducer
from distrain.engine.parallel.sharding.optimizers import sharded_like
from distrain.engine.parallel.sharding.sharded_model import ShardedModel
from distrain.engine.parallel.strategy import Compute, Loss, Scalar
from distrain.engine.parallel.world import World
from distrain.torch_internals import foreach_norm


class ShardedReducer(FoldReducer):
    """Every worker has a pass in every round."""

    def __init__(
        self, task: nn.Module, model: ShardedModel, optimizer: ScheduledOptimizer, world: World, exact: bool
    ) -> None:
        super().__init__(task, optimizer, world, exact)
        self._model = model
        self._numbers = [each for each in self._parameters if not is_sharded(each)]
        self._totals: dict[nn.Parameter, torch.Tensor] = {}

    def begin(self, multiplier: float | None, rounds: int) -> None:
        super().begin(multiplier, rounds)
        self._model.clear_gradients()
        self._totals = {}

    def _run(self, compute: Compute | None) -> tuple[Loss, list[Scalar]]:
        assert compute is not None
        loss = self._model.run_pass(compute, self._backward)
        given = {each: each.grad for each in self._numbers if loss.counts and each.grad is not None}
        for number in self._numbers:
            number.grad = None
        if loss.counts:
            self._used |= self._model.used | given.keys()
        return loss, [given.get(each, 0.0) for each in self._numbers]

    def _measure(self) -> Scalar:
        self._totals = {each: self._model.total_of(each) for each in self._parameters if each.grad is not None}
        own = [each for each in self._totals.values() if each.numel()]
        if self._exact:
            return exact_norm.largest_of(own)
        return torch.stack(foreach_norm(own, 2)).double().square().sum() if own else 0.0

    def _finish(
        self, used: list[bool], riders: torch.Tensor, measures: list[float]
    ) -> tuple[list[torch.Tensor], float]:
        shards, numbers = list(self._totals.values()), []
        for number, column in zip(self._numbers, riders.T, strict=True):
            terms = column.to(self._masters.of(number).dtype)
            numbers.append(sum(terms, terms.new_zeros(())).to(number.device))
            self._totals[number] = numbers[-1]
        gradients = []
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:
                parameter.grad = None
                continue
            gradients.append(total := self._totals[parameter])
            if (master := self._masters.of(parameter)) is not parameter:
                master.grad = sharded_like(master, total) if is_sharded(master) else total
            if not is_sharded(parameter):
                parameter.grad = total.to(parameter.dtype)
        if self._exact:
            return gradients, self._exact_norm(shards, numbers, measures)
        return gradients, math.sqrt(sum(measures) + sum(float(each) ** 2 for each in numbers))

    def _exact_norm(self, shards: list[torch.Tensor], numbers: list[torch.Tensor], measures: list[float]) -> float:
        largest = float(torch.tensor([*measures, float(exact_norm.largest_of(numbers))], dtype=torch.float64).max())
        halves = torch.tensor(divmod(exact_norm.sum_of_squares(shards, largest), 1 << 40))  # int64 would overflow
        dist.all_reduce(halves, group=self._world.host_group())
        high, low = halves.tolist()
        return exact_norm.norm_from((high << 40) + low + exact_norm.sum_of_squares(numbers, largest), largest)
