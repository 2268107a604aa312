"""A worker's forward passes over one step's rows: its own, any filler, and those that a coupled loss needs twice."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from distrain.data.loading.moving import unshared
from distrain.data.source import Source
from distrain.engine import coupling
from distrain.engine.coupling import Coupling, Piece
from distrain.engine.metrics.loss_outputs import Coupled, LossOutputs
from distrain.engine.model.model import Model
from distrain.engine.model.traces import Traces
from distrain.engine.parallel.rounds import Pass, Rounds, Share, share_of
from distrain.engine.parallel.strategy import NO_LOSS, Compute, Loss, Strategy
from distrain.engine.parallel.summons import Summons
from distrain.errors import InputError
from distrain.hub.messages import Heartbeat
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import Step, cut
from distrain.task import Context


class Passes:
    """What the passes of all steps have in common. Making one is a collective.

    With `waits_for_counts`, a loss's count is brought to the host before its backward pass, in case it is 0.
    """

    def __init__(self, attempt: Attempt, model: Model, strategy: Strategy, source: Source, heartbeat: Heartbeat):
        self._attempt, self._source, self._in_lockstep = attempt, source, strategy.is_sharded
        self.model, self.world, self.heartbeat, self.name = model, strategy.world, heartbeat, attempt.config.task.name
        self._summons = None if self._in_lockstep else Summons(self.world)
        self.traces = Traces(model, attempt.config.exact)
        self.waits_for_counts = False

    def share(self, step: Step) -> Share:
        parts = cut(step, self._attempt.micro_batch_size, self._attempt.plan.buckets)
        return share_of(parts, self.world, self._in_lockstep)

    def rounds(self, share: Share, batches: Iterator[Any]) -> Rounds:
        return Rounds(share, batches, self._source, self.world, self._summons)


@dataclass
class TurnPasses:
    """One optimizer's passes in one step. The model's buffers must have been remembered. Close it afterwards."""

    passes: Passes
    rounds: Rounds
    ctx: Context
    turn: int
    outputs: LossOutputs
    multiplier: float = 1.0
    trains: bool = True  # or only the loss's value is wanted
    _coupling: Coupling | None = None
    _has_plain_loss: bool = False

    def take(self, number: int) -> Compute | None:
        """A round's pass, to be called at once, or None if this worker is idle."""
        found = self.rounds.take(number)
        return partial(self._loss, number, found) if found else None

    def close(self) -> None:
        self.rounds.close()
        self.passes.traces.finish()

    def _loss(self, number: int, each: Pass) -> Loss:
        self.passes.traces.before(each)
        with self.rounds.forward_pass(number):
            found = self._forward(each, self._scratch() if each.is_filler else self.outputs)
            loss = self._share_of_coupled(number, each, found) if isinstance(found, Coupled) else found
        if loss is found and not each.is_empty:
            self._has_plain_loss = True
            if self.passes.waits_for_counts and isinstance(loss.count, torch.Tensor):
                loss = loss._replace(count=float(loss.count)) if loss.count else NO_LOSS._replace(unused=loss.objective)
        if self._has_plain_loss and self._coupling:
            raise _mixed(self.passes.name)
        if self.trains and loss.objective is None and loss.count and math.isfinite(loss.value):
            raise InputError(
                f"{self.passes.name}.loss returned a loss with no gradient at step {each.where.step + 1}. Do not "
                "detach it or call .item(); for a batch with nothing to learn, return distrain.Mean(sum=0, count=0)"
            )
        return loss._replace(weight=0, value=0.0, count=0.0) if each.is_filler else loss

    def _forward(self, each: Pass, outputs: LossOutputs) -> Loss | Coupled:
        self.passes.heartbeat.doing = "in the task's loss"
        self.passes.heartbeat.tick()
        return self.passes.model.forward(each.batch, each.where, self.ctx, outputs, self.turn)

    def _scratch(self) -> LossOutputs:
        return LossOutputs(self.passes.name)

    def _share_of_coupled(self, number: int, each: Pass, coupled: Coupled) -> Loss:
        if not self._coupling:  # this pass keeps its graph while the others' parts are found
            model, world = self.passes.model, self.passes.world
            own = {} if each.is_filler else {each.where.part: Piece.of(coupled, world.device)}
            pieces = coupling.gather(own | self._later_pieces(number), world)
            rows = sum(piece.rows for piece in pieces.values())
            outputs = self.outputs if world.is_rank_zero else self._scratch()
            combine = partial(model.forward.combine, coupled, rows, each.where.step, self.ctx, outputs, self.turn)
            self._coupling = Coupling(pieces, combine)
            if self.trains:
                self._coupling.differentiate(list(model.task.parameters()), self.multiplier)
        return self._coupling.loss_of(each.where.part, coupled)

    def _later_pieces(self, present: int) -> dict[int, Piece]:
        share, traces, pieces = self.rounds.share, self.passes.traces, {}
        if present == share.rounds - 1:
            return {}
        batches = list(self.rounds.batches)
        self.rounds.batches = iter(batches)
        copies = (unshared(batch, self.passes.world.device) for batch in batches)  # a task may change one in place
        with contextlib.closing(self.passes.rounds(share, copies)) as rounds, traces.extra_passes():
            for number in range(present + 1, share.rounds):
                if not (each := rounds.take(number)) or each.is_empty:
                    continue
                traces.before_extra()
                with rounds.forward_pass(number), _keeping_no_activations(self.passes.name):
                    found = self._forward(each, self._scratch())
                if not isinstance(found, Coupled):
                    raise _mixed(self.passes.name)
                if not each.is_filler:
                    pieces[each.where.part] = Piece.of(found, self.passes.world.device)
        return pieces


def _mixed(task: str) -> InputError:
    return InputError(f"{task}.loss must return a Whole, or a list of Means, for all of a step's micro-batches or none")


def _keeping_no_activations(task: str) -> contextlib.AbstractContextManager[None]:
    """`no_grad` would save as much, but some operators then choose kernels that give other bits."""

    def needed(_: None) -> torch.Tensor:
        raise InputError(
            f"{task}.loss differentiates by itself, and returns a Whole or a list of Means. That works only with one "
            "micro-batch for each worker in a step"
        )

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, needed)
