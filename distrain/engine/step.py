"""One step: micro-batches, the all-reduce, the guard's verdict, and the update."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from distrain.data.loading.moving import unshared
from distrain.data.source import Source
from distrain.engine.deferred_errors import WorkerFailed
from distrain.engine.healing.backup import Backup
from distrain.engine.healing.cannot_heal import CannotHeal
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.model.forward import training_context
from distrain.engine.optim.fused_step import FusedStep, can_veto_on_device
from distrain.engine.parallel.rounds import Share
from distrain.engine.parallel.strategy import Ballot, Flags, Reduced, Strategy, Votes
from distrain.engine.passes import Passes, TurnPasses
from distrain.engine.rollback.spike_handler import SpikeHandler
from distrain.engine.train_state import TrainState, Turn
from distrain.hub.messages import WAITING
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import MicroBatch, Step
from distrain.schedule.progress import Counts, Position
from distrain.seeding import Purpose, derive, seed_torch
from distrain.spikes.guard import CALM
from distrain.spikes.readings import Reading
from distrain.task import Context
from distrain.torch_internals import foreach_mul_


class StepResult(NamedTuple):
    """What the loop hears of a step. `loss` is the first optimizer's, and `applied` says that any optimizer updated."""

    loss: float
    applied: bool
    votes: Votes


class StepRunner:
    """Takes the run's steps in order, from `position` on, which it keeps up to date.

    A turn's collectives all come before it changes anything that cannot be undone, or else after it is `taken`.
    """

    def __init__(
        self,
        attempt: Attempt,
        state: TrainState,
        strategy: Strategy,
        passes: Passes,
        source: Source,
        position: Position,
        reporter: Reporter,
        spikes: SpikeHandler,
        backup: Backup | None,
    ) -> None:
        self._attempt, self._config, self._state, self._source = attempt, attempt.config, state, source
        self._strategy, self._world = strategy, strategy.world
        self._position, self._heartbeat, self._reporter = position, passes.heartbeat, reporter
        self._spikes, self._rollback = spikes, spikes.rollback
        self._passes, self._backup = passes, backup
        self.taken: list[StepResult] = []  # the turns of the step under way
        self._is_in_passes = self._has_updated_early = False
        self._fence_at_broadcast: torch.Tensor | None = None
        steps = attempt.plan.steps_from(position.step)
        self._feed = source.read(where for step in steps for where in passes.share(step).to_read)

    def close(self) -> None:
        self._feed.close()

    def take(self, step: Step, vote: Callable[[], Votes], failed: bool) -> StepResult:
        """If a callback has `failed` on any worker since the last step, all change nothing and raise WorkerFailed."""
        began, state = perf_counter(), self._state
        share = self._passes.share(step)
        ballot = partial(self._cast_ballot, vote, failed)
        batches: Iterable[Any] = self._load(share.to_read)
        self._reporter.pace.start(step.index, is_even=not (share.idle or self.taken or self._world.size == 1))
        if len(state.turns) > 1 or self.taken:
            batches = list(batches)

        for turn in state.turns[len(self.taken) :]:
            rate = turn.optimizer.follow_curves(step.index)
            reduced = self._compute_gradients(turn, step, share, batches, self._context(step, turn), ballot)
            self._reporter.log(f"{turn.prefix}lr", rate)
            self._update_or_skip(turn, step, reduced)

        results, self.taken = self.taken, []
        applied = any(result.applied for result in results)
        if applied and state.ema:
            state.ema.update()
        state.torchmetrics.reset()
        state.eval_mode_parts.release_those_that_learn()
        self._record(step, self._context(step, state.turns[-1]), results[0].loss)
        self._reporter.pace.count()
        self._reporter.count_step(perf_counter() - began)
        return StepResult(results[0].loss, applied, results[-1].votes)

    def undo_turn(self) -> None:
        """After a worker was lost. Raises CannotHeal if the weights have been updated, and the buffers may not fit."""
        was_aborted = self._fence_at_broadcast is not None and bool(self._fence_at_broadcast)
        if self._has_updated_early or was_aborted:
            raise CannotHeal("the workers were sharing worker 0's buffers")
        if self._is_in_passes and self._backup:
            self._undo_forward_passes()
            self._backup.own.restore()
            self._is_in_passes = False

    def _context(self, step: Step, turn: Turn) -> Context:
        return training_context(self._config, step.index, step.epoch, self._attempt.curve_steps, turn.name)

    def _load(self, passes: list[MicroBatch]) -> Iterator[Any]:
        for where in passes:
            self._heartbeat.doing, self._heartbeat.underway = "loading data", where
            began = perf_counter()
            batch = next(self._feed)
            self._reporter.data_seconds += perf_counter() - began
            yield batch

    def _record(self, step: Step, ctx: Context, loss: float) -> None:
        for name, value in ctx.params.items():
            self._reporter.log(name, value)
        self._reporter.log("batch_rows", step.rows)
        position = self._position
        position.step, position.epoch, position.row = step.index + 1, step.epoch, step.stop
        position.rows_seen += step.rows
        position.settled = False
        self._heartbeat.loss, self._heartbeat.underway = loss, None

    # Gradients

    def _compute_gradients(
        self, turn: Turn, step: Step, share: Share, batches: Iterable[Any], ctx: Context, ballot: Ballot
    ) -> Reduced:
        self._world.check()
        self._state.buffers.remember()
        self._reporter.outputs.begin_step()
        if self._backup:
            self._backup.own.remember()
        self._is_in_passes = True
        if turn is not self._state.turns[-1]:  # a task may change its batch in place
            batches = (unshared(batch, self._world.device) for batch in batches)
        reduced = self._backpropagate(turn, step, share, iter(batches), ctx, ballot)
        if reduced.flags.failed:
            self._undo_forward_passes()
            self._is_in_passes = False
            raise WorkerFailed
        if self._must_repeat(turn, step, reduced):
            self._undo_forward_passes()
            with contextlib.closing(self._source.read(share.to_read)) as again:
                reduced = self._backpropagate(turn, step, share, again, ctx, ballot)
        self._has_updated_early = reduced.updated
        received = self._backup.receive(reduced) if self._backup else None
        if reduced.flags.buffers_moved:
            self._share_buffers(reduced.flags.buffers_reshaped)
        if self._backup and received is not None:
            self._backup.keep(received, is_outdated=reduced.flags.buffers_reshaped)
        self._is_in_passes = self._has_updated_early = False
        return reduced

    def _share_buffers(self, reshaped: bool) -> None:
        self._state.buffers.broadcast(self._world, reshaped)
        fence = self._world.fence
        if fence and self._world.device.type == "cuda" and not self._world.is_rank_zero:  # the host has not waited
            self._fence_at_broadcast = fence.on_device()

    def _backpropagate(
        self, turn: Turn, step: Step, share: Share, batches: Iterator[Any], ctx: Context, ballot: Ballot
    ) -> Reduced:
        """Round by round, each worker backpropagates a micro-batch's loss sum."""
        reducer, outputs = self._strategy.reducers[turn.number], self._reporter.outputs
        multiplier = turn.scale.multiplier(step.rows) if turn.scale else None
        passes = TurnPasses(
            self._passes, self._passes.rounds(share, batches), ctx, turn.number, outputs, multiplier or 1
        )
        reducer.begin(multiplier, share.rounds)
        try:
            for number in range(share.rounds - 1):
                reducer.accumulate(passes.take(number))
            last = passes.take(share.rounds - 1)
            reduced = reducer.reduce(last, ballot, outputs.fetch_with, self._fused_step(turn, step))
        finally:
            passes.close()
        if not reduced.updated:  # the device has looked at the fence itself
            self._world.check()
        return reduced

    def _cast_ballot(self, vote: Callable[[], Votes], failed: bool) -> tuple[Votes, Flags, torch.Tensor | None]:
        self._reporter.pace.stop()
        if self._config.exact:
            self._passes.traces.finish()  # only what the first micro-batch did to the buffers is told of
        moved, reshaped = self._state.buffers.movement() if self._world.size > 1 else (False, False)
        self._heartbeat.doing = WAITING
        piggyback, oversize = self._backup.piggyback() if self._backup else (None, False)
        return vote(), Flags(failed, False, oversize, moved, reshaped), piggyback

    def _fused_step(self, turn: Turn, step: Step) -> FusedStep | None:
        """None where the host has to decide first, or to copy the weights as they are."""
        optimizer = turn.optimizer.inner
        if turn.scale or not can_veto_on_device(optimizer):
            return None
        limits = turn.guard.calm_limits(step.index, step.rows)
        takes_snapshot = turn.number == 0 and self._rollback.wants_snapshot(step)
        if not limits or takes_snapshot:
            return None
        return FusedStep(optimizer, *limits, self._config.clip)

    def _must_repeat(self, turn: Turn, step: Step, reduced: Reduced) -> bool:
        """Some things show only once the gradients are there. Each is put right for the rest of the run."""
        self._passes.waits_for_counts |= reduced.flags.weightless
        found_frozen_part = step.index == 0 and self._state.eval_mode_parts.keep_untrained(turn.optimizer.parameters)
        return reduced.flags.weightless or found_frozen_part

    def _undo_forward_passes(self) -> None:
        self._state.buffers.restore()
        self._reporter.outputs.discard_step()

    # The verdict and the update

    def _update_or_skip(self, turn: Turn, step: Step, reduced: Reduced) -> None:
        """Decides from numbers that are the same on every worker."""
        self._heartbeat.doing = "updating"
        counts, count = self._position.turns[turn.name], sum(reduced.counts)
        loss = sum(reduced.sums) / count if count else math.nan
        if step.start == 0:
            counts.updates_in_epoch = counts.scheduled_in_epoch = 0
        if turn.scale:
            self._reporter.log(f"{turn.prefix}loss_scale", turn.scale.scale)
        if not count:
            self._spikes.note(step, turn, "empty", message="the loss has a count of 0, so nothing was changed")
        if not count or (turn.scale and turn.scale.overflowed(loss, reduced.norm, count / step.rows)):
            self._skip(counts, loss, reduced)
            return

        self._reporter.log(f"{turn.prefix}grad_norm", reduced.norm)
        rate = max(float(group.get("lr") or 0) for group in turn.optimizer.inner.param_groups)
        verdict = turn.guard.judge(
            step.index, Reading(loss, reduced.norm, step.rows, reduced.sums, reduced.counts, rate)
        )
        if verdict.applies:
            broken = self._note_calm(step) if verdict is CALM and turn.number == 0 else None
            self._update(turn, step, counts, reduced, min(verdict.clip_to, self._config.clip or math.inf))
            self.taken.append(StepResult(loss, True, reduced.votes))
            if broken:
                raise broken
        else:
            self._skip(counts, loss, reduced)
        if verdict is not CALM:
            self._spikes.handle(step, turn, counts, verdict)

    def _note_calm(self, step: Step) -> Exception | None:
        """The guard has counted this update, so it must be made even if a worker is lost during a snapshot."""
        try:
            self._rollback.note_calm(step)
        except Exception as error:
            if not (self._backup and self._world.is_broken_by(error)):
                raise
            return error
        return None

    def _skip(self, counts: Counts, loss: float, reduced: Reduced) -> None:
        self._state.buffers.restore()
        counts.skipped += 1
        self.taken.append(StepResult(loss, False, reduced.votes))

    def _update(self, turn: Turn, step: Step, counts: Counts, reduced: Reduced, max_norm: float) -> None:
        if not reduced.updated:
            clipping = max_norm / reduced.norm if reduced.norm > max_norm else 1
            if reduced.gradients:  # the mean, the loss scale and clipping, in one pass
                foreach_mul_(reduced.gradients, reduced.to_mean * clipping)
            # Workers have drawn different numbers by now, and an optimizer that adds noise must add the same on all.
            seed_torch(derive(self._config.seed, Purpose.UPDATE, step.index, turn.number), self._world.device)
            turn.optimizer.inner.step()
        if turn.optimizer.masters:
            turn.optimizer.masters.finish_update()
        counts.updates += 1
        counts.updates_in_epoch += 1
        if turn.optimizer.every == "update":
            advance_scheduler(turn, counts)


def advance_scheduler(turn: Turn, counts: Counts, score: float | None = None) -> None:
    turn.optimizer.advance(score)
    counts.scheduled += 1
    counts.scheduled_in_epoch += 1
