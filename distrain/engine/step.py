"""One step: micro-batches, the all-reduce, the guard's verdict, and the update."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from distrain.checkpoint.writer import CheckpointWriter
from distrain.data.loading.moving import unshared
from distrain.data.source import Source
from distrain.engine.forward import context
from distrain.engine.metrics.loss_outputs import NO_LOSS, Loss
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.optim.fused_step import FusedStep, can_veto_on_device
from distrain.engine.parallel.ddp import Flags, Reduced, Votes
from distrain.engine.parallel.world import World
from distrain.engine.rollback.rollback import Recovery
from distrain.engine.rollback.spike_handler import SpikeHandler
from distrain.engine.train_state import TrainState, Turn
from distrain.errors import InputError
from distrain.hub.messages import WAITING, Heartbeat
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import MicroBatch, Step, deal
from distrain.schedule.progress import Counts, Position
from distrain.seeding import Purpose, derive, seed_torch
from distrain.spikes.guard import CALM
from distrain.spikes.readings import Reading
from distrain.task import Context


class StepResult(NamedTuple):
    """`loss` is the first optimizer's. The step is `applied` if any optimizer updated."""

    loss: float
    applied: bool
    votes: Votes


class Steps:
    """Takes the run's steps in order, from `position` on, which it keeps up to date."""

    def __init__(
        self,
        attempt: Attempt,
        world: World,
        train_state: TrainState,
        source: Source,
        position: Position,
        heartbeat: Heartbeat,
        writer: CheckpointWriter,
    ) -> None:
        self._attempt, self._config, self._world, self._train_state = attempt, attempt.config, world, train_state
        self._position, self._heartbeat, self._source = position, heartbeat, source
        self._waits_for_counts = False
        self.reporter = Reporter(attempt.config, world)
        self.recovery = Recovery(attempt, world, train_state, writer)
        # Not a method: a cycle would keep the snapshots and the GPU's memory after the run, until a collection.
        self._context = partial(_context, attempt)
        self.spike_handler = SpikeHandler(attempt.plan, source, self.reporter, self.recovery, self._context)
        self._feed = source.read(
            where for step in attempt.plan.steps_from(position.step) for where in self._share(step)
        )

    def close(self) -> None:
        self._feed.close()

    def take(self, step: Step, votes: Callable[[], Votes], failed: bool = False) -> StepResult | None:
        """If a callback has `failed` on any worker since the last step, nothing is changed and there is no outcome."""
        began, position, train_state = perf_counter(), self._position, self._train_state
        share = self._share(step)
        batches: Iterable[Any] = self._load(share) if len(train_state.turns) == 1 else list(self._load(share))
        turn_results = []

        def cast_votes() -> tuple[Votes, Flags]:
            moved, reshaped = train_state.buffers.movement() if self._world.size > 1 else (False, False)
            self._heartbeat.doing = WAITING
            return votes(), Flags(failed, False, moved, reshaped)

        for turn in train_state.turns:
            ctx, rate = self._context(step, turn), turn.stepper.follow_curves(step.index)
            train_state.buffers.remember()
            self.reporter.results.begin_step()
            own = iter(batches)
            if turn is not train_state.turns[-1]:  # a task may change its batch in place
                own = (unshared(batch, self._world.device) for batch in batches)
            reduced = self._backpropagate(turn, step, share, own, ctx, cast_votes)
            if reduced.flags.failed:
                self._undo_forward_passes()
                return None
            if self._must_repeat(turn, step, reduced):
                self._undo_forward_passes()
                with contextlib.closing(self._source.read(share)) as again:
                    reduced = self._backpropagate(turn, step, share, again, ctx, cast_votes)
            self.reporter.log(f"{turn.prefix}lr", rate)
            turn_results.append(self._conclude(turn, step, reduced))
        train_state.torchmetrics.reset()
        train_state.release_parts_that_learn()
        applied = any(result.applied for result in turn_results)
        if applied and train_state.average:
            train_state.average.update()
        for name, value in ctx.params.items():
            self.reporter.log(name, value)
        self.reporter.log("batch_rows", step.rows)
        position.step, position.epoch, position.row, position.settled = step.index + 1, step.epoch, step.stop, False
        position.rows_seen += step.rows
        self._heartbeat.loss, self._heartbeat.underway = turn_results[0].loss, None
        self.reporter.count_step(perf_counter() - began)
        return StepResult(turn_results[0].loss, applied, turn_results[-1].votes)

    def _must_repeat(self, turn: Turn, step: Step, reduced: Reduced) -> bool:
        """Some things show only once the gradients are there. Each is put right for the rest of the run."""
        self._waits_for_counts |= reduced.flags.weightless
        found_frozen_part = step.index == 0 and self._train_state.keep_untrained_in_eval_mode(turn)
        return reduced.flags.weightless or found_frozen_part

    def _undo_forward_passes(self) -> None:
        self._train_state.buffers.restore()
        self.reporter.results.discard_step()

    def _share(self, step: Step) -> list[MicroBatch]:
        return deal(step, self._attempt.micro_batch_size, self._world.rank, self._world.size)

    def _load(self, share: list[MicroBatch]) -> Iterator[Any]:
        for where in share:
            self._heartbeat.doing, self._heartbeat.underway, began = "loading data", where, perf_counter()
            batch = next(self._feed)
            self.reporter.data_seconds += perf_counter() - began
            yield batch

    def _backpropagate(
        self,
        turn: Turn,
        step: Step,
        share: list[MicroBatch],
        batches: Iterator[Any],
        ctx: Context,
        votes: Callable[[], tuple[Votes, Flags]],
    ) -> Reduced:
        """Each worker backpropagates its loss sums, and communicates only during its last backward pass."""
        turn.reduction.begin(turn.scale.multiplier(step.rows) if turn.scale else None, len(share))
        for where in share[:-1]:
            turn.reduction.accumulate(partial(self._loss, turn, next(batches), where, ctx))
        last = partial(self._loss, turn, next(batches), share[-1], ctx) if share else None
        return turn.reduction.last(last, votes, self.reporter.results.fetch_with, self._head_start(turn, step))

    def _head_start(self, turn: Turn, step: Step) -> FusedStep | None:
        """None where the host has to decide first, or to copy the weights as they are."""
        optimizer = turn.stepper.optimizer
        if turn.scale or not can_veto_on_device(optimizer):
            return None
        limits = turn.guard.calm_limits(step.index, step.rows)
        if not limits or (not turn.number and self.recovery.wants_snapshot(step)):
            return None
        return FusedStep(optimizer, *limits, self._config.clip)

    def _loss(self, turn: Turn, batch: Any, where: MicroBatch, ctx: Context) -> Loss:
        self._heartbeat.doing = "in the task's loss"
        self._heartbeat.tick()
        loss = self._train_state.forward(batch, where, ctx, self.reporter.results, turn.number)
        if self._waits_for_counts:
            loss = loss._replace(count=float(loss.count)) if loss.count else NO_LOSS
        if loss.objective is None and loss.count and math.isfinite(loss.value):
            raise InputError(
                f"{self._config.task.name}.loss returned a loss with no gradient at step {where.step + 1}. Do not "
                "detach it or call .item(); for a batch with nothing to learn, return distrain.Mean(sum=0, count=0)"
            )
        return loss

    def _conclude(self, turn: Turn, step: Step, reduced: Reduced) -> StepResult:
        """Decide, from numbers that are the same on every worker, and update or skip."""
        self._heartbeat.doing = "updating"
        counts, count, log = self._position.turns[turn.name], sum(reduced.counts), self.reporter.log
        if not step.start:
            counts.updates_in_epoch = counts.scheduled_in_epoch = 0
        loss = sum(reduced.sums) / count if count else math.nan
        if turn.scale:
            log(f"{turn.prefix}loss_scale", turn.scale.scale)
        if not count:
            self.spike_handler.note(step, turn, "empty", message="the loss has a count of 0, so nothing was changed")
            return self._skip(counts, loss, reduced)
        if turn.scale and turn.scale.overflowed(loss, reduced.norm, count / step.rows):
            return self._skip(counts, loss, reduced)
        log(f"{turn.prefix}grad_norm", reduced.norm)
        rate = max(float(group.get("lr") or 0) for group in turn.stepper.optimizer.param_groups)
        reading = Reading(loss, reduced.norm, step.rows, reduced.sums, reduced.counts, rate)
        verdict = turn.guard.judge(step.index, reading)
        if verdict.applies:
            if reduced.flags.buffers_moved:
                self._train_state.buffers.broadcast(self._world, reduced.flags.buffers_reshaped)
            if verdict is CALM and not turn.number:
                self.recovery.note_calm(step)
            self._update(turn, step, counts, reduced, min(verdict.clip_to, self._config.clip or math.inf))
            result = StepResult(loss, True, reduced.votes)
        else:
            result = self._skip(counts, loss, reduced)
        if verdict is not CALM:
            self.spike_handler.handle(step, turn, counts, verdict)
        return result

    def _skip(self, counts: Counts, loss: float, reduced: Reduced) -> StepResult:
        self._train_state.buffers.restore()
        counts.skipped += 1
        return StepResult(loss, False, reduced.votes)

    def _update(self, turn: Turn, step: Step, counts: Counts, reduced: Reduced, largest_norm: float) -> None:
        if not reduced.updated:
            factor = reduced.to_mean * (largest_norm / reduced.norm if reduced.norm > largest_norm else 1)
            if reduced.gradients:
                torch._foreach_mul_(reduced.gradients, factor)  # the mean, the loss scale and clipping, in one pass
            # Workers have drawn different numbers by now, and an optimizer that adds noise must add the same on all.
            seed_torch(derive(self._config.seed, Purpose.UPDATE, step.index, turn.number), self._world.device)
            turn.stepper.optimizer.step()
        if turn.stepper.masters:
            turn.stepper.masters.finish_update()
        counts.updates += 1
        counts.updates_in_epoch += 1
        if turn.stepper.every == "update":
            advance_scheduler(turn, counts)


def _context(attempt: Attempt, step: Step, turn: Turn) -> Context:
    return context(attempt.config, step.index, step.epoch, attempt.curve_steps, turn.name)


def advance_scheduler(turn: Turn, counts: Counts, score: float | None = None) -> None:
    turn.stepper.advance(score)
    counts.scheduled += 1
    counts.scheduled_in_epoch += 1
