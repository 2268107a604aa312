"""The fold over replicas, in buckets that travel while the backward pass goes on. One all-gather ends the step."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel import exact_norm
from distrain.engine.parallel.fold import FoldReducer, fold_into
from distrain.engine.parallel.strategy import Compute, Loss, Scalar, loss_of, reached_twice
from distrain.engine.parallel.world import World, all_gather_flat
from distrain.schedule.plan import ceil_div
from distrain.torch_internals import foreach_add_, foreach_copy_

FIRST_BUCKET_BYTES, BUCKET_BYTES = 1 << 20, 16 << 20  # the bits do not depend on them


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)  # a backend knows only some dtypes


class _Bucket:
    """Parameters of one dtype. Their sums are `totals`, views of `flat`, which is at least as wide as fp32."""

    def __init__(self, parameters: list[nn.Parameter], world: World) -> None:
        self.parameters, self._world, self.missing = parameters, world, 0
        dtype, wide = parameters[0].dtype, torch.promote_types(parameters[0].dtype, torch.float32)
        each = ceil_div(sum(parameter.numel() for parameter in parameters), world.size)
        self.flat = torch.zeros(each * world.size, dtype=wide, device=world.device)
        self.totals = self._views(self.flat)
        self._slice = self.flat if world.size == 1 else self.flat.new_zeros(each)
        # Until the step's end, `flat` is free to hold what is sent.
        self._outgoing = self.flat.view(dtype)[: len(self.flat)]
        self._staged = self._views(self._outgoing)
        self._received: torch.Tensor | None = None
        self._work: Any = None

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        starts = accumulate((each.numel() for each in self.parameters), initial=0)
        return [
            flat[at : at + each.numel()].view(each.shape) for each, at in zip(self.parameters, starts, strict=False)
        ]

    def begin(self) -> None:
        self._slice.zero_()

    def send(self, counts: bool) -> None:
        """Takes the parameters' gradients. Unless this pass `counts`, they are dropped."""
        given = {at: each.grad for at, each in enumerate(self.parameters) if counts and each.grad is not None}
        for parameter in self.parameters:
            parameter.grad = None
        if self._world.size == 1:
            if given:
                foreach_add_([self.totals[at] for at in given], list(given.values()))
            return
        self._fold()
        if len(given) < len(self.parameters) or self._outgoing.dtype != self.flat.dtype:
            self._outgoing.zero_()
        if given:
            foreach_copy_([self._staged[at] for at in given], list(given.values()))
        self._received = torch.empty_like(self._outgoing)
        self._work = dist.all_to_all_single(_bytes(self._received), _bytes(self._outgoing), async_op=True)

    def _fold(self) -> None:
        self.wait()
        if self._received is not None:
            fold_into(self._slice, self._received, self._world.size)
            self._received = None

    def gather(self) -> None:
        if self._world.size > 1:
            self._fold()
            self._work = all_gather_flat(_bytes(self.flat), _bytes(self._slice), async_op=True)

    def wait(self) -> None:
        if self._work:
            self._world.wait(self._work)
            self._work = None


def _in_buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """From the last to the first, which is about the order of their gradients."""
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    limit = FIRST_BUCKET_BYTES
    for parameter in reversed(parameters):
        filling.setdefault(parameter.dtype, []).append(parameter)
        if sum(each.nbytes for each in filling[parameter.dtype]) >= limit:
            yield filling.pop(parameter.dtype)
            limit = BUCKET_BYTES
    yield from filling.values()


class BucketFold(FoldReducer):
    """The exact reducer of a model that every worker holds whole."""

    def __init__(self, task: nn.Module, optimizer: ScheduledOptimizer, world: World) -> None:
        super().__init__(task, optimizer, world, exact=True)
        self._names = {each: name for name, each in optimizer.parameters.items()}
        self._buckets = [_Bucket(each, world) for each in _in_buckets(self._parameters)]
        self._bucket_of = {each: bucket for bucket in self._buckets for each in bucket.parameters}
        self._totals = {each: t for b in self._buckets for each, t in zip(b.parameters, b.totals, strict=True)}
        self._arrived: set[nn.Parameter] | None = None  # None outside its own backward passes
        self._sent, self._counts = 0, False
        self._hooks = [each.register_post_accumulate_grad_hook(self._on_gradient) for each in self._parameters]

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()

    def begin(self, multiplier: float | None, rounds: int) -> None:
        super().begin(multiplier, rounds)
        for bucket in self._buckets:
            bucket.begin()

    def _run(self, compute: Compute | None) -> tuple[Loss, list[Scalar]]:
        loss = loss_of(compute)
        self._sent, self._counts, self._arrived = 0, loss.counts, set()
        for bucket in self._buckets:
            bucket.missing = sum(each.requires_grad for each in bucket.parameters)
        try:
            if loss.objective is not None:
                self._backward(loss.objective, loss.weight)
            if self._counts:
                self._used |= self._arrived
        finally:
            self._arrived = None
        for bucket in self._buckets[self._sent :]:
            bucket.send(self._counts)
        return loss, []

    def _on_gradient(self, parameter: Any) -> None:
        if self._arrived is None:
            return
        if parameter in self._arrived:
            raise reached_twice(self._names[parameter])
        self._arrived.add(parameter)
        self._bucket_of[parameter].missing -= 1
        while self._sent < len(self._buckets) and not self._buckets[self._sent].missing:  # in one order on all workers
            self._buckets[self._sent].send(self._counts)
            self._sent += 1

    def _measure(self) -> Scalar:
        """Nothing, as each worker is about to have all the gradients. They set out now, ahead of the tally."""
        for bucket in self._buckets:
            bucket.gather()
        return 0.0

    def _finish(
        self, used: list[bool], riders: torch.Tensor, measures: list[float]
    ) -> tuple[list[torch.Tensor], float]:
        for bucket in self._buckets:
            bucket.wait()
        gradients = []
        for parameter in (each for each, is_used in zip(self._parameters, used, strict=True) if is_used):
            gradients.append(self._totals[parameter])
            parameter.grad = gradients[-1].to(parameter.dtype)
            self._masters.of(parameter).grad = gradients[-1]
        flats = [bucket.flat for bucket in self._buckets]
        largest = float(exact_norm.largest_of(flats))
        return gradients, exact_norm.norm_from(exact_norm.sum_of_squares(flats, largest), largest)
