"""The training loop of one worker. Every branch in it is taken by all workers alike."""

import contextlib
import functools
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from distrain.checkpoint.writer import CheckpointWriter
from distrain.data.source import Source
from distrain.engine.callbacks import Callbacks
from distrain.engine.checkpoint_contents import CheckpointContents
from distrain.engine.deferred_errors import DeferredErrors, Stranded, WorkerFailed
from distrain.engine.healing.backup import EXCHANGE_EVERY, Backup
from distrain.engine.healing.own_state import OwnState
from distrain.engine.healing.without_gradients import without_gradients
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.model.forward import validation_context
from distrain.engine.parallel.strategy import Strategy, Votes
from distrain.engine.passes import Passes
from distrain.engine.profiling import Profile
from distrain.engine.rollback.rollback import Rollback
from distrain.engine.rollback.spike_handler import Occasion, SpikeHandler
from distrain.engine.saver import Saver
from distrain.engine.split_probe import probe_first_step
from distrain.engine.step import StepRunner, advance_scheduler
from distrain.engine.teamwork import workers_on_host
from distrain.engine.train_state import TrainState
from distrain.engine.validation import Validator, leaving_no_trace
from distrain.engine.validation_callbacks import ValidationCallbacks
from distrain.hub.messages import WAITING, Decision, Link, Mark
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import INTERRUPTED, REGROUPING, TIME_LIMIT, Outcome
from distrain.schedule.plan import Step
from distrain.schedule.progress import Counts, Position
from distrain.task import Callback

_ANY_CALLBACK = contextlib.nullcontext()


class TrainingLoop:
    """The job that trains: from the attempt's checkpoint, or the first step, until the run ends or is stopped.

    One that takes over from another is given its `position`, and any callbacks that were `kept`.
    """

    def __init__(
        self,
        attempt: Attempt,
        state: TrainState,
        strategy: Strategy,
        train: Source,
        valid: Mapping[str | None, Source],
        link: Link,
        kept: list[Callback] | None = None,
        position: Position | None = None,
    ) -> None:
        config, world, heartbeat = attempt.config, strategy.world, link.heartbeat
        self._attempt, self._config, self._state, self._source = attempt, config, state, train
        self._strategy, self._world, self._link = strategy, world, link
        self._length, self._epoch_rows = attempt.plan.length, attempt.plan.epoch_rows
        position = self._position = position or _starting_position(attempt)

        self._reporter = Reporter(config, world)
        self._errors = DeferredErrors(world)
        self._writer = CheckpointWriter(attempt.folder, world.rank, workers_on_host(world), heartbeat.tick, link.saved)
        self.rollback = Rollback(attempt, world, state, self._writer)
        passes = Passes(attempt, state, strategy, train, heartbeat)
        self._spikes = SpikeHandler(attempt, state, passes, train, self._reporter, self.rollback)
        self._validator = Validator(attempt, state, world, valid, heartbeat, self._errors)
        self.callbacks = Callbacks(attempt, world, state, position, heartbeat, self._errors, self.rollback.edits, kept)
        self._on_validation = ValidationCallbacks(config, self.callbacks, self._validator)
        self._backup: Backup | None = None
        if world.fence and not state.is_sharded:
            self._backup = Backup(OwnState(state, self.callbacks, world), self._reporter, world, link)
            self._on_validation.confirm = self._backup.own.exchange
        self._steps = StepRunner(
            attempt, state, strategy, passes, train, position, self._reporter, self._spikes, self._backup
        )
        self._contents = CheckpointContents(state, strategy, self.callbacks, self.rollback)
        self._profile = Profile(config.profile, world, attempt.folder)

        # The reason for an early stop that a validation has decided, until the run has ended on it.
        self._early_stop = ""
        self._save_is_due = self._is_validating = self.has_begun = False
        self._restore()
        self._saver = Saver(attempt.folder, world, self._contents, self._writer)
        self._first_step, self._has_work_to_save = position.step, False
        self._saved_at = perf_counter()
        self._began = self._saved_at - position.seconds

    def _restore(self) -> None:
        attempt = self._attempt
        if attempt.checkpoint:
            self._early_stop = self._contents.load(attempt.checkpoint, attempt.folder)
        if self._config.micro_batch_size == "auto":
            self._note("sizing", f"micro_batch_size is {attempt.micro_batch_size}, the most that was found to fit")

    def run(self) -> Outcome:
        outcome: Outcome | None = None
        with contextlib.closing(self._steps), contextlib.closing(self._writer), contextlib.closing(self._profile):
            try:
                outcome = self._train()
            except WorkerFailed:
                outcome = self._errors.outcome()
                self._save_after_error(outcome)
            except Stranded:
                self._save_after_error(self._errors.own_outcome(), alone=True)
            except Exception as error:
                if self._world.size > 1 and not self._world.is_broken_by(error):
                    self._writer.wait_for_commit(lambda: self._link.halt)  # the other writers are about to be ended
                raise
        return self._errors.conclude(outcome)

    def _train(self) -> Outcome:
        self._link.heartbeat.position = self._position
        if outcome := self._start():
            return outcome
        for step in self._attempt.plan.steps_from(self._position.step):
            if step.start == 0:
                self._call("on_epoch_start", epoch=step.epoch)
            if step.index == 0:
                self._probe_first_step()
            votes = self._take(step)
            if self._spikes.error:
                return self._save_and_end(Outcome.failure(self._spikes.error))
            if votes.halt:
                return self._save_and_end(INTERRUPTED)  # before any validation, which may outlast the notice
            if outcome := self._after_step(votes):
                return outcome
            if votes.regroup:
                self._exchange()
                return REGROUPING
        raise AssertionError("the last step ends the run")

    def _start(self) -> Outcome | None:
        """A resumed run first does whatever was still due after its last step, which may end it."""
        self._link.send(self._reporter.report(self._mark(starts=True)))
        self._began = perf_counter() - self._position.seconds
        self.callbacks.start()
        self._stop_if_failed("on_start", exchanges=False)
        self._state.frozen.watch(self._state.untrained_weights())
        self._exchange()
        self.has_begun = True
        if self._position.step == 0:
            return None
        self._has_work_to_save = True
        self._finish_interrupted_hook()
        return self._after_step(Votes())

    def _take(self, step: Step) -> Votes:
        position = self._position
        self._profile.before_step(step.index + 1)
        # An error in the last on_step is told in this step's all-reduce, so that it costs no collective of its own.
        has_gradients = len(self._steps.taken) < len(self._state.turns)
        result = self._steps.take(step, self._vote, failed=self._errors.holds_one)
        position.seconds, self._has_work_to_save = perf_counter() - self._began, True
        if is_first := step.index == self._first_step:
            self.callbacks.expect("on_step", result.loss, result.applied)
            self._strategy.require_one_model(self._state.task, position.step, is_first=True)
            self._saver.get_ready()  # by now the optimizer has its state
        with _ANY_CALLBACK if has_gradients else without_gradients():
            self.callbacks.call("on_step", result.loss, result.applied)
        self.callbacks.unfinished = None
        closes_window = position.step % self._config.log.every == 0
        exchanges = self._backup is not None and (is_first or position.step % EXCHANGE_EVERY == 0)
        if closes_window or exchanges or self._reporter.events:
            self._report(closes_window)
        if exchanges:
            self._exchange()
        if self._world.size == 1:
            self._stop_if_failed("on_step", exchanges=False)
        return result.votes

    def _after_step(self, votes: Votes) -> Outcome | None:
        """All that is due after a step: the epoch's summary, a validation, the run's end, a checkpoint."""
        position, outcome = self._position, self._limit_reached(votes)
        ends_epoch = not position.settled and position.row == self._epoch_rows
        validates = self._validation_is_due(at_an_end=ends_epoch or outcome is not None)
        saves = self._save_is_due or votes.save or validates or self._is_due(self._config.checkpoint.every)
        if not (ends_epoch or outcome or saves):
            position.settled = True
            return None

        self._save_is_due = saves
        self._stop_if_failed("on_step")
        scores_weights = validates or outcome is not None
        if scores_weights and (failure := self._settle_alarms("end" if outcome else "validation")):
            return self._save_and_end(failure)
        if ends_epoch or outcome:
            self._report(closes_window=outcome is not None, closes_epoch=ends_epoch)
        if validates:
            decision = self._validate()
            if decision.value is None:
                return self._save_and_end(INTERRUPTED)
            outcome = outcome or self._obey(decision)
            self._exchange()
        if ends_epoch:
            self._end_epoch()
        position.settled = True

        if outcome:
            if outcome.is_complete:
                self._call("on_end")
            return self._save_and_end(outcome)
        return self._save_and_go_on() if saves else None

    # What is due

    def _vote(self) -> Votes:
        now, every, limit = perf_counter(), self._config.checkpoint.every, self._config.time_limit
        return Votes(
            halt=self._link.halt or self._writer.failure is not None,
            save=isinstance(every, float) and now - self._saved_at >= every,
            time_up=limit is not None and now - self._began >= limit,
            regroup=self._link.regroup,
        )

    def _limit_reached(self, votes: Votes) -> Outcome | None:
        if self._position.step >= self._length:
            return Outcome("finished")
        if votes.time_up:
            return Outcome("finished", TIME_LIMIT)
        return Outcome("stopped_early", self._early_stop) if self._early_stop else None

    def _validation_is_due(self, at_an_end: bool) -> bool:
        if not self._validator.sets or self._position.validated >= self._position.step:
            return False
        return at_an_end or self._is_due(self._config.validate.every)

    def _is_due(self, every: int | float | None) -> bool:
        """For a period in steps. One in seconds is put to the vote, as the workers' clocks differ."""
        return not self._position.settled and isinstance(every, int) and self._position.step % every == 0

    # Validation and epochs

    def _validate(self) -> Decision:
        position, began = self._position, perf_counter()
        if self._backup:
            self._backup.own.remember(all_of_them=True)
        self._is_validating = True
        ctx = validation_context(self._config, position.step - 1, position.epoch, self._attempt.curve_steps)
        advance_schedulers = functools.partial(self._advance_schedulers, "validation")
        with self._state.evaluating(), contextlib.ExitStack() as afterwards:
            with leaving_no_trace(self._state, afterwards):
                totals = self._validator.measure(ctx)
            self._errors.stop_if_any()
            completed = self._on_validation.run(totals, advance_schedulers)
            mark = self._mark(scored_by=completed.scored_by)
            decision = self._link.ask(self._reporter.report(mark, completed.totals))
        self._on_validation.conclude(is_logged=decision.value is not None)
        if decision.value is not None:
            position.validated, self._early_stop = position.step, decision.stop
            if not completed.scored_early:
                advance_schedulers(decision.value)
        self._is_validating = False
        self._reporter.spend("validating", began)
        if self._backup and decision.value is not None:
            self._backup.ledger.note_validation(decision.totals)
        return decision

    def _obey(self, decision: Decision) -> Outcome | None:
        """How the run ends, if the hub's answer to a validation ends it."""
        if decision.stop:
            self._report(closes_window=True)
            return Outcome("stopped_early", decision.stop)
        return INTERRUPTED if decision.halt else None

    def _end_epoch(self) -> None:
        if not self.callbacks.was_interrupted_in("on_epoch_end"):  # or they advanced before the restart
            self._advance_schedulers("epoch")
        self._call("on_epoch_end")

    def _advance_schedulers(self, occasion: str, score: float | None = None) -> None:
        for turn in self._state.turns:
            if turn.optimizer.every == occasion:
                advance_scheduler(turn, self._position.turns[turn.name], score)

    # Callbacks

    def _call(self, hook: str, *details: Any, epoch: int | None = None) -> None:
        self.callbacks.call(hook, *details, epoch=epoch)
        self._stop_if_failed(hook)

    def _stop_if_failed(self, hook: str, exchanges: bool = True) -> None:
        """A collective, if any callback has this hook."""
        if self.callbacks.have(hook):
            self._link.heartbeat.doing = WAITING
            self._errors.stop_if_any()
            if exchanges:
                self._exchange()

    def _finish_interrupted_hook(self) -> None:
        """Calls the hook that raised before the restart, if the run's own course would not come back to it."""
        if call := self.callbacks.was_interrupted_in("on_step"):
            self._call("on_step", *call.details)
        elif (call := self.callbacks.was_interrupted_in("on_validation")) and not call.totals:
            # A checkpoint of format 1 has its validation logged already.
            with self._state.evaluating():
                self._call("on_validation", *call.details)

    def _exchange(self) -> None:
        """A collective, in a group that can heal: all hear of each other's callbacks and attributes."""
        if self._backup:
            self._link.heartbeat.doing = WAITING
            self._backup.own.exchange()

    # Reports to the hub

    def _probe_first_step(self) -> None:
        if finding := probe_first_step(self._attempt, self._strategy, self._state.task, self._source):
            self._note("split", finding)

    def _note(self, kind: str, message: str) -> None:
        self._reporter.events.append({"kind": kind, "step": 0, "epoch": 0, "message": message})

    def _mark(self, **fields: Any) -> Mark:
        return Mark(self._position.copy(), good=self.rollback.good_checkpoint, **fields)

    def _report(self, closes_window: bool, closes_epoch: bool = False) -> None:
        self._link.send(self._reporter.report(self._mark(closes_window=closes_window, closes_epoch=closes_epoch)))

    # Checkpoints

    def _settle_alarms(self, occasion: Occasion) -> Outcome | None:
        """The guard has its say before weights are scored or stored. Returns the failure, if it ends the run."""
        self._spikes.settle(self._position, occasion)
        return Outcome.failure(self._spikes.error) if self._spikes.error else None

    def _save_and_go_on(self) -> Outcome | None:
        failure = self._settle_alarms("checkpoint")
        self._save(failure)
        return failure

    def _save_and_end(self, outcome: Outcome) -> Outcome:
        if not outcome.is_complete:
            self._stop_if_failed("on_step")
        if outcome is INTERRUPTED:
            outcome = self._settle_alarms("stop") or outcome
        self._save(outcome)
        return outcome

    def _save(self, outcome: Outcome | None) -> None:
        self._strategy.require_one_model(self._state.task, self._position.step)
        self._write_checkpoint(outcome)

    def _save_after_error(self, outcome: Outcome | None, alone: bool = False) -> None:
        """If `alone`, no other worker can take part, and only worker 0 can save, if it has the whole model."""
        if not self._has_work_to_save:
            return
        if not alone:
            self._settle_alarms("stop")
            self._write_checkpoint(outcome, self._contents.unfinished_work(self._early_stop))
        elif self._world.is_rank_zero and not self._state.is_sharded:
            self._write_checkpoint(outcome, self._contents.unfinished_work(self._early_stop), alone=True)
            self._writer.wait_for_commit()

    def _write_checkpoint(
        self, outcome: Outcome | None, after_error: dict[str, Any] | None = None, alone: bool = False
    ) -> None:
        """The hub gets the history up to here and the writers get the state. The hub commits once it has both."""
        began = perf_counter()
        self._position.seconds = began - self._began
        mark = self._mark(saves=True, outcome=outcome, alone=alone)
        is_calm = not any(turn.guard.streak for turn in self._state.turns)
        if outcome and outcome.is_complete and is_calm:
            mark.good = None  # nothing will roll back now
        report = self._reporter.report(mark)
        self._link.send(report)
        self.rollback.note_checkpoint(self._position.step)
        self._link.heartbeat.doing = "saving"
        self._saver.save(report.index, self._position.step, after_error, alone)
        self._saved_at, self._save_is_due = perf_counter(), False
        self._reporter.spend("saving", began)


def _starting_position(attempt: Attempt) -> Position:
    if attempt.checkpoint:
        position = attempt.checkpoint.manifest.position.copy()
    else:
        position = Position(turns={name: Counts() for name in attempt.config.turns})
    position.micro_batch_size = attempt.micro_batch_size
    return position
