"""A loss that couples a step's rows: a `Whole`, or a list of `Mean`s.

Every worker gets the parts of all micro-batches, and works out the loss and its gradient with respect to them. Each
micro-batch then backpropagates its own slice of that.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from distrain.checkpoint.shards import is_sharded
from distrain.engine.metrics.loss_outputs import Coupled
from distrain.engine.parallel.sharding.refusals import check_reaches_only
from distrain.engine.parallel.strategy import NO_LOSS, Loss
from distrain.engine.parallel.world import World, all_gather_flat
from distrain.errors import InputError


class Piece(NamedTuple):
    """One micro-batch's parts, without their graph."""

    rows: int
    parts: Sequence[torch.Tensor]

    @classmethod
    def of(cls, coupled: Coupled, device: torch.device) -> "Piece":
        return cls(coupled.rows, [part.detach().to(device) for part in coupled.parts])


def gather(own: dict[int, Piece], world: World) -> dict[int, Piece]:
    """A collective: every worker's pieces, by the number of their micro-batch, in order."""
    if world.size == 1:
        return own
    own_forms = [(at, rows, [(each.dtype, each.shape) for each in parts]) for at, (rows, parts) in own.items()]
    forms = world.gather(own_forms)
    sizes = [[dtype.itemsize * shape.numel() for *_, parts in each for dtype, shape in parts] for each in forms]
    sent = torch.zeros(max(1, *map(sum, sizes)), dtype=torch.uint8, device=world.device)
    tensors = (part for piece in own.values() for part in piece.parts)
    for part, at in zip(tensors, accumulate(sizes[world.rank], initial=0), strict=False):
        sent[at : at + part.nbytes] = part.contiguous().view(-1).view(torch.uint8)
    received = sent.new_empty(world.size * len(sent))
    world.wait(all_gather_flat(received, sent, async_op=True))
    pieces = {}
    for data, each, lengths in zip(received.view(world.size, -1), forms, sizes, strict=True):
        cut = iter(data[: sum(lengths)].split(lengths))
        for at, rows, parts in each:
            pieces[at] = Piece(rows, [next(cut).clone().view(dtype).view(shape) for dtype, shape in parts])
    return dict(sorted(pieces.items()))


def joined(pieces: Sequence[Piece]) -> list[torch.Tensor]:
    if len({len(piece.parts) for piece in pieces}) > 1:
        raise InputError("the loss must give the same number of parts or terms for every micro-batch")
    columns = list(zip(*(piece.parts for piece in pieces), strict=True))
    for number, column in enumerate(columns, 1):
        if len(shapes := {part.shape[1:] for part in column}) > 1:
            found = " and ".join(str(["rows", *shape]).replace("'", "") for shape in sorted(shapes)[:2])
            raise InputError(
                f"part {number} of a Whole is {found} in different micro-batches, so they cannot be joined; pad it to "
                "one length, or give its tokens as rows, such as hidden[mask]"
            )
    return [torch.cat(column) for column in columns]


class _Inject(torch.autograd.Function):
    """A zero whose gradients with respect to `tensors` are the given ones, each times its factor."""

    @staticmethod
    def forward(ctx: Any, gradients: list[tuple[torch.Tensor, float]], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return tensors[0].new_zeros((), dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, weight: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(gradient * (weight * factor) for gradient, factor in ctx.gradients)


class Coupling:
    """The step's loss, which `combine` gives for the joined parts, and its gradients."""

    def __init__(self, pieces: dict[int, Piece], combine: Callable[[list[torch.Tensor]], Loss]) -> None:
        self._pieces, self._multiplier = pieces, 1.0
        parts = joined(list(pieces.values()))
        self._leaves = {n: p.requires_grad_() for n, p in enumerate(parts) if p.is_floating_point() or p.is_complex()}
        self._loss = combine(parts)
        self._count = float(self._loss.count)
        self._value = float(self._loss.value) * self._loss.weight if self._count else 0.0
        self._slices: dict[int, dict[int, torch.Tensor]] = {}  # by part, and then by micro-batch
        self._of_parameters: dict[torch.Tensor, torch.Tensor] = {}

    def differentiate(self, parameters: Sequence[torch.Tensor], multiplier: float) -> None:
        """At the loss's `multiplier`, as small gradients would vanish in fp16. The function's graph is let go."""
        loss, leaves, pieces = self._loss, self._leaves, self._pieces
        self._loss, self._multiplier = NO_LOSS, multiplier
        if loss.objective is None or not self._count:
            return
        trained = [each for each in parameters if each.requires_grad and not is_sharded(each)]
        if any(map(is_sharded, parameters)):
            check_reaches_only(loss.objective, trained)
        objective = loss.objective if loss.objective.element_size() >= 4 else loss.objective.float()
        weight = torch.full_like(objective, loss.weight * multiplier)
        # The function may have closed over a tensor whose graph the micro-batch still needs.
        found = torch.autograd.grad(objective, [*leaves.values(), *trained], weight, True, allow_unused=True)
        for n, gradient in zip(leaves, found, strict=False):
            if gradient is not None:
                lengths = [len(piece.parts[n]) for piece in pieces.values()]
                self._slices[n] = dict(zip(pieces, gradient.split(lengths), strict=True))
        of_parameters = zip(trained, found[len(leaves) :], strict=True)
        self._of_parameters = {each: gradient for each, gradient in of_parameters if gradient is not None}

    def loss_of(self, number: int, coupled: Coupled) -> Loss:
        """A micro-batch's share. The first carries the step's value, and the gradients of the function's parameters.

        The others reach those parameters too, with zeros, since DDP wants each pass to use them all.
        """
        if [part.shape for part in coupled.parts] != [part.shape for part in self._pieces[number].parts]:
            raise InputError("the loss gave parts of other shapes when it was called again with the same rows and seed")
        is_first, factor = number == min(self._pieces), 1 / self._multiplier
        parts = coupled.parts
        reached = [(parts[n], slices[number].to(parts[n].device), factor) for n, slices in self._slices.items()]
        reached += [(each, gradient, factor * is_first) for each, gradient in self._of_parameters.items()]
        reached = [each for each in reached if each[0].requires_grad]
        objective = _Inject.apply([each[1:] for each in reached], *(each[0] for each in reached)) if reached else None
        return Loss(objective, 1, self._value if is_first else 0.0, self._count if is_first else 0.0)
