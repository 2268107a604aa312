"""One step: micro-batches, the all-reduce, the guard's verdict, and the update."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from distrain.data.moving import unshared
from distrain.data.source import Source
from distrain.engine.forward import context
from distrain.engine.head_start import HeadStart, can_hold_back
from distrain.engine.incidents import Incidents
from distrain.engine.learner import Learner, Turn
from distrain.engine.recovery import Recovery
from distrain.engine.reduction import Flags, Reduced, Votes
from distrain.engine.reporting import Reporter
from distrain.engine.results import NO_LOSS, Loss
from distrain.engine.saving import Saver
from distrain.engine.team import Team
from distrain.errors import InputError
from distrain.hub.messages import WAITING, Pulse
from distrain.plan import MicroBatch, Step, deal
from distrain.progress import Counts, Position
from distrain.runs.attempt import Attempt
from distrain.seeding import Purpose, derive, seed_torch
from distrain.spikes.guard import CALM
from distrain.spikes.readings import Reading
from distrain.task import Context


class Outcome(NamedTuple):
    """`loss` is the first optimizer's. The step is `applied` if any optimizer updated."""

    loss: float
    applied: bool
    votes: Votes


class Steps:
    """Takes the run's steps in order, from `position` on, which it keeps up to date."""

    def __init__(
        self,
        attempt: Attempt,
        team: Team,
        learner: Learner,
        source: Source,
        position: Position,
        pulse: Pulse,
        saver: Saver,
    ) -> None:
        self._attempt, self._config, self._team, self._learner = attempt, attempt.config, team, learner
        self._position, self._pulse, self._source = position, pulse, source
        self._waits_for_counts = False
        self.reporter = Reporter(attempt.config, team)
        self.recovery = Recovery(attempt, team, learner, saver)
        # Not a method: a cycle would keep the snapshots and the GPU's memory after the run, until a collection.
        self._context = partial(_context, attempt)
        self.incidents = Incidents(attempt.plan, source, self.reporter, self.recovery, self._context)
        self._feed = source.read(
            where for step in attempt.plan.steps_from(position.step) for where in self._share(step)
        )

    def close(self) -> None:
        self._feed.close()

    def take(self, step: Step, votes: Callable[[], Votes], failed: bool = False) -> Outcome | None:
        """If a callback has `failed` on any worker since the last step, nothing is changed and there is no outcome."""
        began, position, learner = perf_counter(), self._position, self._learner
        share = self._share(step)
        batches: Iterable[Any] = self._load(share) if len(learner.turns) == 1 else list(self._load(share))
        outcomes = []

        def cast_votes() -> tuple[Votes, Flags]:
            moved, reshaped = learner.buffers.movement() if self._team.size > 1 else (False, False)
            self._pulse.doing = WAITING
            return votes(), Flags(failed, False, moved, reshaped)

        for turn in learner.turns:
            ctx, rate = self._context(step, turn), turn.stepper.follow_curves(step.index)
            learner.buffers.remember()
            self.reporter.results.begin_step()
            own = iter(batches)
            if turn is not learner.turns[-1]:  # a task may change its batch in place
                own = (unshared(batch, self._team.device) for batch in batches)
            reduced = self._backpropagate(turn, step, share, own, ctx, cast_votes)
            if reduced.flags.failed:
                self._undo_forward_passes()
                return None
            if self._must_repeat(turn, step, reduced):
                self._undo_forward_passes()
                with contextlib.closing(self._source.read(share)) as again:
                    reduced = self._backpropagate(turn, step, share, again, ctx, cast_votes)
            self.reporter.log(f"{turn.prefix}lr", rate)
            outcomes.append(self._conclude(turn, step, reduced))
        learner.gauges.reset()
        learner.release_parts_that_learn()
        applied = any(outcome.applied for outcome in outcomes)
        if applied and learner.average:
            learner.average.update()
        for name, value in ctx.params.items():
            self.reporter.log(name, value)
        self.reporter.log("batch_rows", step.rows)
        position.step, position.epoch, position.row, position.settled = step.index + 1, step.epoch, step.stop, False
        position.rows_seen += step.rows
        self._pulse.loss, self._pulse.underway = outcomes[0].loss, None
        self.reporter.count_step(perf_counter() - began)
        return Outcome(outcomes[0].loss, applied, outcomes[-1].votes)

    def _must_repeat(self, turn: Turn, step: Step, reduced: Reduced) -> bool:
        """Some things show only once the gradients are there. Each is put right for the rest of the run."""
        self._waits_for_counts |= reduced.flags.weightless
        found_frozen_part = step.index == 0 and self._learner.keep_untrained_in_eval_mode(turn)
        return reduced.flags.weightless or found_frozen_part

    def _undo_forward_passes(self) -> None:
        self._learner.buffers.restore()
        self.reporter.results.discard_step()

    def _share(self, step: Step) -> list[MicroBatch]:
        return deal(step, self._attempt.micro_batch_size, self._team.rank, self._team.size)

    def _load(self, share: list[MicroBatch]) -> Iterator[Any]:
        for where in share:
            self._pulse.doing, self._pulse.underway, began = "loading data", where, perf_counter()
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

    def _head_start(self, turn: Turn, step: Step) -> HeadStart | None:
        """None where the host has to decide first, or to copy the weights as they are."""
        optimizer = turn.stepper.optimizer
        if turn.scale or not can_hold_back(optimizer):
            return None
        limits = turn.guard.calm_limits(step.index, step.rows)
        if not limits or (not turn.number and self.recovery.wants_snapshot(step)):
            return None
        return HeadStart(optimizer, *limits, self._config.clip)

    def _loss(self, turn: Turn, batch: Any, where: MicroBatch, ctx: Context) -> Loss:
        self._pulse.doing = "in the task's loss"
        self._pulse.ticks += 1
        loss = self._learner.forward(batch, where, ctx, self.reporter.results, turn.number)
        if self._waits_for_counts:
            loss = loss._replace(count=float(loss.count)) if loss.count else NO_LOSS
        if loss.objective is None and loss.count and math.isfinite(loss.value):
            raise InputError(
                f"{self._config.task.name}.loss returned a loss with no gradient at step {where.step + 1}. Do not "
                "detach it or call .item(); for a batch with nothing to learn, return distrain.Mean(sum=0, count=0)"
            )
        return loss

    def _conclude(self, turn: Turn, step: Step, reduced: Reduced) -> Outcome:
        """Decide, from numbers that are the same on every worker, and update or skip."""
        self._pulse.doing = "updating"
        counts, count, log = self._position.turns[turn.name], sum(reduced.counts), self.reporter.log
        if not step.start:
            counts.updates_in_epoch = counts.scheduled_in_epoch = 0
        loss = sum(reduced.sums) / count if count else math.nan
        if turn.scale:
            log(f"{turn.prefix}loss_scale", turn.scale.scale)
        if not count:
            self.incidents.note(step, turn, "empty", message="the loss has a count of 0, so nothing was changed")
            return self._skip(counts, loss, reduced)
        if turn.scale and turn.scale.overflowed(loss, reduced.norm, count / step.rows):
            return self._skip(counts, loss, reduced)
        log(f"{turn.prefix}grad_norm", reduced.norm)
        rate = max(float(group.get("lr") or 0) for group in turn.stepper.optimizer.param_groups)
        reading = Reading(loss, reduced.norm, step.rows, reduced.sums, reduced.counts, rate)
        verdict = turn.guard.judge(step.index, reading)
        if verdict.applies:
            if reduced.flags.buffers_moved:
                self._learner.buffers.broadcast(self._team, reduced.flags.buffers_reshaped)
            if verdict is CALM and not turn.number:
                self.recovery.note_calm(step)
            self._update(turn, step, counts, reduced, min(verdict.clip_to, self._config.clip or math.inf))
            outcome = Outcome(loss, True, reduced.votes)
        else:
            outcome = self._skip(counts, loss, reduced)
        if verdict is not CALM:
            self.incidents.handle(step, turn, counts, verdict)
        return outcome

    def _skip(self, counts: Counts, loss: float, reduced: Reduced) -> Outcome:
        self._learner.buffers.restore()
        counts.skipped += 1
        return Outcome(loss, False, reduced.votes)

    def _update(self, turn: Turn, step: Step, counts: Counts, reduced: Reduced, largest_norm: float) -> None:
        if not reduced.updated:
            factor = reduced.to_mean * (largest_norm / reduced.norm if reduced.norm > largest_norm else 1)
            if reduced.gradients:
                torch._foreach_mul_(reduced.gradients, factor)  # the mean, the loss scale and clipping, in one pass
            # Workers have drawn different numbers by now, and an optimizer that adds noise must add the same on all.
            seed_torch(derive(self._config.seed, Purpose.UPDATE, step.index, turn.number), self._team.device)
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
