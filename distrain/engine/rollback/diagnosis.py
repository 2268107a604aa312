"""The probe: a few forward passes that tell damaged weights from bad data, new data and a changed objective."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from distrain.data.source import Source
from distrain.engine.metrics.loss_outputs import LossOutputs, to_host
from distrain.engine.model.forward import training_context
from distrain.engine.model.object_snapshot import ObjectSnapshot
from distrain.engine.parallel.strategy import loss_of
from distrain.engine.passes import Passes, TurnPasses
from distrain.engine.train_state import TrainState, Turn
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import Step
from distrain.spikes.guard import Doubt

Cause = Literal["unknown", "data", "objective", "weights", "course", "edit"]


class Diagnosis(NamedTuple):
    """A spike's cause. For damaged weights, also the `batch` that shows it, its `loss`, and the `usual` loss."""

    cause: Cause
    batch: Step | None = None
    loss: float = math.nan
    usual: float = math.nan


class SpikeProbe:
    """Computes losses of earlier batches without training. Every worker takes part, and gets the same answers."""

    def __init__(self, attempt: Attempt, state: TrainState, passes: Passes, source: Source) -> None:
        self._attempt, self._state, self._source = attempt, state, source
        self._passes = passes

    def diagnose(self, turn: Turn, step: Step, doubt: Doubt) -> Diagnosis:
        """`step` is the latest. The known batch is one that the weights took calmly before the trouble."""
        if doubt.known is None:
            return Diagnosis("unknown")
        known, usual = self._attempt.plan.step(doubt.known[0]), doubt.known[1]

        def passes(loss: float) -> bool:
            return math.isfinite(loss) and turn.guard.rule.within(loss, doubt.limit)

        if not turn.guard.weighs_alarms:
            return Diagnosis("data" if passes(self.loss(turn, known, known)) else "weights")
        loss = self.loss(turn, known, step)
        if passes(loss):
            return Diagnosis("data")
        if known != step and passes(self.loss(turn, known, known)):
            return Diagnosis("objective" if math.isfinite(loss) else "data")
        if known != step and math.isfinite(loss):
            # Learning new data costs the old, so unless the new is bad data, it is what the weights are judged on.
            latest = self.loss(turn, step, step)
            if passes(latest):
                return Diagnosis("data")
            if latest <= doubt.severe:
                return Diagnosis("weights", step, latest, usual)
        return Diagnosis("weights", known, loss, usual)

    def scalar_buffers(self) -> dict[str, torch.Tensor]:
        """Counters and the weights of a loss's terms: these belong to the objective, and not to what was learned."""
        return {name: each.clone() for name, each in self._state.task.named_buffers() if each.numel() == 1}

    def loss(self, turn: Turn, batch: Step, at: Step, buffers: Mapping[str, torch.Tensor] | None = None) -> float:
        """The mean loss of one step's batch under the `ctx` of step `at`, and with these buffers if any are given."""
        share, world = self._passes.share(batch), self._passes.world
        ctx = training_context(self._attempt.config, at.index, at.epoch, self._attempt.curve_steps, turn.name)
        slots = torch.zeros(share.rounds, world.size, 2, dtype=torch.float64)  # so that no sum follows the workers
        with self._leaving_no_trace(buffers or {}), contextlib.closing(self._source.read(share.to_read)) as batches:
            rounds = self._passes.rounds(share, batches)
            passes = TurnPasses(self._passes, rounds, ctx, turn.number, LossOutputs(self._passes.name), trains=False)
            with self._state.lending(), contextlib.closing(passes):
                for number in range(share.rounds):
                    loss = loss_of(passes.take(number))  # gradients stay on, as a loss may use them
                    value, count = to_host([loss.value, loss.count])
                    if count:  # or its value may be NaN
                        slots[number, world.rank] = torch.tensor([value * loss.weight, count], dtype=torch.float64)
                    del loss  # or its graph would stay beside the next one's
        slots = slots.to(world.device)
        if world.size > 1:
            dist.all_reduce(slots)
        total, count = map(sum, slots.view(-1, 2).T.tolist())
        world.check()
        return total / count if count else math.nan

    @contextlib.contextmanager
    def _leaving_no_trace(self, buffers: Mapping[str, torch.Tensor]) -> Iterator[None]:
        task = self._state.task
        self._state.buffers.remember()  # the snapshot leaves large ones out
        try:
            with ObjectSnapshot(task, lazy=True).restored():
                for name, own in task.named_buffers():
                    if name in buffers and own.numel() == 1:
                        own.detach().copy_(buffers[name].reshape(own.shape))
                yield
        finally:
            self._state.buffers.restore()
