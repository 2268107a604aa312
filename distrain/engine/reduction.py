"""A step's one round of communication: DDP reduces the gradients, and the step's few numbers ride along.

Those numbers are made the gradient of an extra parameter, the tally, which DDP packs into its last bucket. The tally
has a slot for each worker's loss sum and count, and one for each kind of vote.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distrain.config.settings import Config
from distrain.engine.head_start import HeadStart
from distrain.engine.results import Loss, Scalar
from distrain.engine.team import Team
from distrain.errors import InputError

Fetch = Callable[[torch.Tensor, Callable[[], None] | None], list[float]]


class Votes(NamedTuple):
    """What a worker knows from its own clock or signals. One vote carries."""

    halt: bool = False
    save: bool = False
    time_up: bool = False


class Reduced(NamedTuple):
    """The same on every worker. Times `to_mean`, the gradients are those of the step's mean loss, with norm `norm`.

    If `updated`, a head start has used them already.
    """

    sums: list[float]
    counts: list[float]
    votes: Votes
    gradients: list[torch.Tensor]
    to_mean: float
    norm: float
    updated: bool


class _Passenger(nn.Module):
    """All that DDP sees: one optimizer's parameters, and the tally. Without buffers, DDP broadcasts none."""

    def __init__(self, parameters: Sequence[nn.Parameter], tally: nn.Parameter, traced: bool) -> None:
        super().__init__()
        self.tally, self.trained, self._traced = tally, nn.ParameterList(parameters), traced

    def forward(self, compute: Callable[[], torch.Tensor | None]) -> tuple[torch.Tensor | None, torch.Tensor]:
        # To find unused parameters DDP walks back from the outputs, and does not count a leaf as reached.
        return compute(), self.tally.view(-1) if self._traced else self.tally


class Reduction:
    """Of one optimizer's parameters. Those of the `others` are frozen for as long as its turn lasts."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], team: Team, config: Config, others: list[nn.Parameter]
    ) -> None:
        self._names, self._parameters = list(parameters), list(parameters.values())
        self._team, self._find_unused, self._compiled = team, config.find_unused_parameters, config.compile
        slots = 2 * team.size + len(Votes._fields)
        self._tally = nn.Parameter(torch.zeros(slots, dtype=torch.float32, device=team.device))
        self._others = others
        self._staged = torch.zeros(slots, dtype=torch.float32, pin_memory=team.device.type == "cuda")
        self._slots: Any = self._staged.numpy().data
        self._narrow = any(parameter.element_size() < 4 for parameter in self._parameters)
        self._weights: dict[tuple[float, torch.dtype, torch.Size], torch.Tensor] = {}
        self._sum: Scalar = 0.0
        self._count: Scalar = 0.0
        self._multiplier = 1.0
        self._ddp: DistributedDataParallel | None = None
        self._direct = False
        if team.joined:
            passenger = _Passenger(self._parameters, self._tally, self._find_unused)
            self._ddp = DistributedDataParallel(
                passenger, gradient_as_bucket_view=True, find_unused_parameters=self._find_unused
            )
            # DDP lays its buckets out anew after its first backward pass, and the layout decides the order of
            # the sums. Getting that over with on nothing makes a resumed step add up as the unbroken one did.
            for _ in range(2):
                self.begin(1.0)
                self.last(None, Votes, lambda numbers, _: numbers.tolist())
            self._direct = not self._compiled and not self._find_unused

    def begin(self, multiplier: float) -> None:
        """Each loss sum is multiplied by `multiplier` before its backward pass."""
        for parameter in self._parameters:
            parameter.grad = None
        for parameter in self._others:
            parameter.requires_grad_(False)
        self._tally.grad = None
        self._sum, self._count, self._multiplier = 0.0, 0.0, multiplier

    def accumulate(self, compute: Callable[[], Loss]) -> None:
        """A micro-batch that is not this worker's last."""
        if self._ddp and self._compiled:  # the compiler cuts its graphs at the buckets only within DDP's forward
            with self._ddp.no_sync():
                objective, weight, _ = self._forward(compute)
        else:  # DDP reduces only after its own forward, so going around it is no_sync at no cost
            objective, weight = self._count_in(compute())
        if objective is not None:
            torch.autograd.backward([objective], [self._weight(objective, weight)])

    def last(
        self,
        compute: Callable[[], Loss] | None,
        votes: Callable[[], Votes],
        fetch: Fetch,
        head_start: HeadStart | None = None,
    ) -> Reduced:
        """This worker's last micro-batch, or None if it has none at all. The votes are cast after the forward pass.

        `fetch` brings a tensor to the host, and is the step's one wait for the device.
        """
        objective, weight, carrier = self._forward(compute)
        own = self._own_numbers(votes())
        roots, gradients = ([objective], [self._weight(objective, weight)]) if objective is not None else ([], [])
        if self._ddp:
            roots, gradients = [*roots, carrier], [*gradients, own]
        if roots:
            torch.autograd.backward(roots, gradients)
        for parameter in self._others:
            parameter.requires_grad_(True)
        if self._ddp:
            self._check_all_were_used(self._ddp)
        return self._read(self._tally.grad if self._tally.grad is not None else own, fetch, head_start)

    def _forward(self, compute: Callable[[], Loss] | None) -> tuple[torch.Tensor | None, float, torch.Tensor]:
        weight = 0.0

        def objective() -> torch.Tensor | None:
            nonlocal weight
            if compute:
                found, weight = self._count_in(compute())
                if found is not None:
                    return found
            return self._nothing() if self._ddp and not self._find_unused else None

        if self._ddp and not self._direct:
            result, carrier = self._ddp(objective)
            return result, weight, carrier
        result = objective()
        if self._ddp:
            # With its buckets settled and no buffers, this is all that DDP's forward does (torch 2.13). The Python
            # around it takes a twentieth of a small model's step.
            self._ddp.reducer.prepare_for_forward()
            self._ddp.reducer.prepare_for_backward([])
        return result, weight, self._tally

    def _count_in(self, loss: Loss) -> tuple[torch.Tensor | None, float]:
        """Returns what to backpropagate, and with which weight."""
        self._sum, self._count = self._sum + loss.value * loss.weight, self._count + loss.count
        return loss.objective, 0.0 if loss.objective is None else loss.weight * self._multiplier

    def _nothing(self) -> torch.Tensor:
        """DDP joins the all-reduce only once every parameter has a gradient. This gives each one zero, last first."""
        return torch.stack([each.sum().real.float() for each in (self._tally, *self._parameters)]).sum()

    def _weight(self, objective: torch.Tensor, weight: float) -> torch.Tensor:
        key = (weight, objective.dtype, objective.shape)
        if key not in self._weights:
            if len(self._weights) > 64:
                self._weights.clear()
            self._weights[key] = torch.full_like(objective, weight).detach()
        return self._weights[key]

    def _own_numbers(self, votes: Votes) -> torch.Tensor:
        rank, size = self._team.rank, self._team.size
        places = ((rank, self._sum), (size + rank, self._count))
        for slot, value in (*places, *enumerate(votes, 2 * size)):
            if not isinstance(value, torch.Tensor):
                self._slots[slot] = value if abs(value) < 3e38 else value * math.inf
        if self._tally.is_cpu:
            return self._staged  # DDP copies it into its bucket
        own = self._staged.to(self._team.device, non_blocking=True)
        for slot, value in places:
            if isinstance(value, torch.Tensor):
                own[slot] = value
        return own

    def _check_all_were_used(self, ddp: Any) -> None:
        try:
            ddp._check_reducer_finalized()  # or DDP would only notice a step later, with this update unreduced
        except RuntimeError:
            unused = [name for name, each in zip(self._names, self._parameters, strict=True) if each.grad is None]
            raise InputError(
                f"the loss of a micro-batch did not depend on {', '.join(unused[:5]) or 'every trained parameter'}; "
                "set find_unused_parameters: true, or list what is never used under `freeze`"
            ) from None

    def _read(self, tally: torch.Tensor, fetch: Fetch, head_start: HeadStart | None) -> Reduced:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norms = torch._foreach_norm(gradients, 2, torch.float32 if self._narrow else None) if gradients else []
        found = torch.cat([tally, torch.stack(list(norms))]) if norms else tally
        if head_start and norms:
            divisor, veto = head_start.judge(*self._on_device(found.double()))
            *numbers, vetoed = fetch(torch.cat([found, veto.view(1)]), lambda: head_start.update(divisor, veto))
        else:
            numbers, vetoed = fetch(found, None), True
        size = self._team.size  # DDP has divided by it
        shares = [number * size for number in numbers[: 2 * size]]
        count = sum(shares[size:])
        to_mean = size / (count * self._multiplier) if count else 0.0
        votes = Votes(*(number > 0 for number in numbers[2 * size : len(self._slots)]))
        norm = math.hypot(*numbers[len(self._slots) :]) * abs(to_mean)
        return Reduced(shares[:size], shares[size:], votes, gradients, to_mean, norm, not vetoed)

    def _on_device(self, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The mean loss, its gradient's norm, and 1 / `to_mean`: as in `_read`, but without waiting."""
        total, count = numbers[: 2 * self._team.size].view(2, -1).sum(1)
        excess = count * self._multiplier
        return total / count, torch.linalg.vector_norm(numbers[len(self._slots) :]) / excess.abs(), excess
