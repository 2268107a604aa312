"""DDP over one optimizer's parameters and a tally, with buckets that a resumed run lays out as the unbroken one did.

The layout decides the order of the sums. DDP would choose it anew after every start, in the order in which the first
backward pass gives the gradients, so that their all-reduce overlaps the rest of that pass. Here that order is noted
once, kept in checkpoints, and played back to DDP in a pass that computes nothing.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distrain.config.sections.run import Config
from distrain.engine.parallel.strategy import reached_twice
from distrain.engine.parallel.world import World
from distrain.errors import InputError
from distrain.torch_internals import (
    ddp_has_reduced,
    forget_ddp_buckets,
    gradient_hooks,
    prepare_ddp_backward,
    remove_ddp_hooks,
)

Objective = Callable[[], torch.Tensor | None]
FIRST_BUCKET = 1 << 20  # bytes, in DDP


class _ParameterHolder(nn.Module):
    """All that DDP sees. Without buffers, DDP broadcasts none."""

    def __init__(self, parameters: Sequence[nn.Parameter], tally: nn.Parameter, traced: bool) -> None:
        super().__init__()
        self.tally, self.trained, self._traced = tally, nn.ParameterList(parameters), traced

    def forward(self, objective: Objective) -> tuple[torch.Tensor | None, torch.Tensor]:
        # To find unused parameters DDP walks back from the outputs, and does not count a leaf as reached.
        return objective(), self.tally.view(-1) if self._traced else self.tally


@contextlib.contextmanager
def _without_hooks(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """A task's gradient hook may have state, which must not depend on the number of starts."""
    with contextlib.ExitStack() as afterwards:
        for parameter in parameters:
            for hooks in gradient_hooks(parameter):
                afterwards.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _begin_all_reduce(underway: list[Any], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Leaves the waiting to `World.wait`, since nothing can end DDP's own wait on gloo."""
    buffer = bucket.buffer()
    group: Any = dist.group.WORLD
    underway.append(group.allreduce([buffer]))  # as DDP calls it, without the checks of `dist.all_reduce`
    begun: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    begun.set_result(buffer)
    return begun


class DdpBuckets:
    """torch's DistributedDataParallel, with its buckets in a known order.

    `order` numbers the parameters as their gradients arrive, once that has been seen. Worker 0's counts.
    The reduced gradients are the workers' sum over `divisor`.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], tally: nn.Parameter, config: Config, world: World) -> None:
        self._names, self._parameters, self._tally = list(parameters), list(parameters.values()), tally
        self._find_unused, self._compiled = config.find_unused_parameters, config.compile
        holder = _ParameterHolder(self._parameters, tally, self._find_unused)
        self._ddp: Any = DistributedDataParallel(
            holder, gradient_as_bucket_view=True, find_unused_parameters=self._find_unused, init_sync=False
        )
        self._world, self.divisor = world, world.size
        self._underway: list[Any] = []
        if tally.is_cpu and world.size > 1:
            self._ddp.register_comm_hook(self._underway, _begin_all_reduce)
            self.divisor = 1
        several = sum(parameter.nbytes for parameter in self._parameters) > FIRST_BUCKET
        self._order_matters = (
            world.size > 1 and several and not self._find_unused
        )  # with which DDP keeps its first layout
        self.order: list[int] | None = None
        self._laid_out: list[int] | None = None
        try:
            if not self._find_unused:
                self._lay_out()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        remove_ddp_hooks(self._ddp)

    def _wait(self) -> None:
        while self._underway:
            self._world.wait(self._underway.pop())

    def begin(self) -> None:
        if self._order_matters and self.order is not self._laid_out:
            forget_ddp_buckets(self._ddp)
            self._lay_out()

    def forward_alone(self, objective: Objective) -> torch.Tensor | None:
        """For a backward pass that does not communicate."""
        if not self._compiled:  # DDP reduces only after its own forward, so going around it is no_sync at no cost
            return objective()
        with self._ddp.no_sync():  # the compiler cuts its graphs at the buckets only within DDP's forward
            return self._ddp(objective)[0]

    def forward(self, objective: Objective) -> tuple[torch.Tensor | None, torch.Tensor]:
        """For the backward pass that reduces. Returns the objective, and the root through which to fill the tally."""
        if self._compiled or self._find_unused:
            return self._ddp(lambda: self._or_nothing(objective()))
        result = self._or_nothing(objective())
        prepare_ddp_backward(self._ddp)
        return result, self._tally

    def backward(self, roots: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        with self._noting_order() if self._order_matters and self.order is None else contextlib.nullcontext():
            try:
                torch.autograd.backward(roots, gradients)
            except RuntimeError as error:
                self._explain(error)
                raise
        if ddp_has_reduced(self._ddp):
            self._wait()
        else:
            unused = [name for name, each in zip(self._names, self._parameters, strict=True) if each.grad is None]
            raise InputError(
                f"the loss of a micro-batch did not depend on {', '.join(unused[:5]) or 'every trained parameter'}; "
                "set find_unused_parameters: true, or list what is never used under `freeze`. If it is inside "
                "activation checkpointing, call that with use_reentrant=False"
            )

    def _explain(self, error: RuntimeError) -> None:
        """DDP numbers the parameters from the tally on, and advises a static graph, which is not on offer."""
        if twice := re.search(r"Parameter at index (\d+).* has been marked as ready twice", str(error)):
            raise reached_twice(self._names[int(twice[1]) - 1]) from None

    @contextlib.contextmanager
    def _noting_order(self) -> Iterator[None]:
        arrived: list[int] = []
        with contextlib.ExitStack() as hooks:
            for number, parameter in enumerate(self._parameters):
                hooks.enter_context(parameter.register_hook(partial(lambda own, _: arrived.append(own), number)))
            yield
        self.order = list(dict.fromkeys([*arrived, *range(len(self._parameters))]))

    def _lay_out(self) -> None:
        """DDP notes the order in one pass, and acts on it as the next begins."""
        with _without_hooks(self._parameters):
            for _ in range(2):
                nothing = self._ddp(self._nothing)[0]
                nothing.backward(torch.zeros_like(nothing))
                self._wait()
                self._ddp.zero_grad()
        self._laid_out = self.order

    def _or_nothing(self, objective: torch.Tensor | None) -> torch.Tensor | None:
        """DDP joins the all-reduce only once every parameter has a gradient, unless it looks for those without."""
        return self._nothing() if objective is None and not self._find_unused else objective

    def _nothing(self) -> torch.Tensor:
        """Depends on every parameter. Autograd goes through the terms from the last to the first."""
        backwards = [self._parameters[number] for number in reversed(self.order)] if self.order else self._parameters
        return torch.stack([each.sum().real.float() for each in (self._tally, *backwards)]).sum()
