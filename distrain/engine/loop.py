"""The training loop of one worker. Every branch in it is taken by all workers alike."""

import contextlib
import json
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

from distrain import data
from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.checkpoint.writer import CheckpointWriter
from distrain.engine.callbacks import Call, Callbacks
from distrain.engine.deferred_errors import DeferredErrors, Stranded, WorkerFailed
from distrain.engine.forward import validation_context
from distrain.engine.micro_batch_sizing import largest_that_fits
from distrain.engine.parallel import replicas
from distrain.engine.parallel.ddp import Votes
from distrain.engine.parallel.world import World
from distrain.engine.probe import probe_first_step
from distrain.engine.profiling import Profile
from distrain.engine.rollback.spike_handler import Occasion
from distrain.engine.step import Steps, advance_scheduler
from distrain.engine.train_state import TrainState
from distrain.engine.validation import evaluating, leaving_no_trace, measure
from distrain.hub.messages import WAITING, Decision, Link, Mark
from distrain.runs.attempt import Attempt, Evaluating
from distrain.runs.outcome import TIME_LIMIT, Outcome
from distrain.schedule.plan import Step
from distrain.schedule.progress import Counts, Position

INTERRUPTED = Outcome("interrupted")


class Loop:
    def __init__(self, attempt: Attempt, world: World, link: Link) -> None:
        self._attempt, self._config, self._world, self._link = attempt, attempt.config, world, link
        self._length, self._epoch_rows = attempt.plan.length, attempt.plan.epoch_rows
        pin = world.device.type == "cuda"
        source = self._source = data.open_train(self._config, attempt.cache, pin=pin)
        self._sets = data.open_valid(self._config, attempt.cache, pin=pin)
        self._position = Position(turns={name: Counts() for name in self._config.turns})
        if attempt.checkpoint:
            self._position = attempt.checkpoint.manifest.position.copy()
        if self._config.micro_batch_size == "auto":
            attempt = self._attempt = replace(attempt, micro_batch_size=largest_that_fits(attempt, world, source))
        self._position.micro_batch_size = attempt.micro_batch_size
        self._train_state = TrainState(attempt, world)
        self._writer = CheckpointWriter(attempt.folder, link.heartbeat.tick, link.saved)
        self._steps = Steps(attempt, world, self._train_state, source, self._position, link.heartbeat, self._writer)
        self._errors = DeferredErrors(world)
        edits = self._steps.recovery.edits
        self._callbacks = Callbacks(
            attempt, world, self._train_state, self._position, link.heartbeat, self._errors, edits
        )
        self._profile = Profile(self._config.profile, world, attempt.folder)
        self._early_stop = ""  # the reason for one that a validation has decided, until the run has ended on it
        if attempt.checkpoint:
            self._restore(attempt.checkpoint)
        if self._config.micro_batch_size == "auto":
            self._note("sizing", f"micro_batch_size is {attempt.micro_batch_size}, the most that was found to fit")
        self._files()  # state that cannot be saved is refused now, and not at the first checkpoint
        self._first_step, self._has_work_to_save = self._position.step, False
        self._saved_at = perf_counter()
        self._began = self._saved_at - self._position.seconds

    def run(self) -> Outcome:
        with contextlib.closing(self._steps), contextlib.closing(self._writer), contextlib.closing(self._profile):
            outcome: Outcome | None = None
            try:
                outcome = self._evaluate(self._attempt.evaluating) if self._attempt.evaluating else self._train()
            except WorkerFailed:
                outcome = self._errors.outcome()
                self._save_after_error(outcome)
            except Stranded:
                self._save_after_error(self._errors.own_outcome(), alone=True)
        if outcome is None or self._world.size == 1:
            self._errors.raise_own()  # as it was, for the user's program or a debugger; the launcher ends the others
        assert outcome
        if self._writer.failure:
            return Outcome.unwritable(self._attempt.folder, *self._writer.failure)
        return outcome if outcome.status == "failed" else self._errors.own_outcome() or outcome

    def _train(self) -> Outcome:
        position = self._link.heartbeat.position = self._position
        self._callbacks.start()
        self._stop_if_failed("on_start")
        self._has_work_to_save = position.step > 0
        if position.step:
            self._finish_hook()
            if outcome := self._settle(Votes()):
                return outcome
        for step in self._attempt.plan.steps_from(position.step):
            if not step.start:
                self._callbacks.call("on_epoch_start", epoch=step.epoch)
                self._stop_if_failed("on_epoch_start")
            if not step.index and (
                finding := probe_first_step(self._attempt, self._world, self._train_state, self._source)
            ):
                self._note("split", finding)
            votes = self._take(step)
            if error := self._steps.spike_handler.error:
                outcome = self._save(Outcome.failure(error))
            elif votes.halt:
                outcome = self._save(INTERRUPTED)  # before any validation, which may outlast the notice
            else:
                outcome = self._settle(votes)
            if outcome:
                return outcome
        raise AssertionError("the last step ends the run")

    def _take(self, step: Step) -> Votes:
        position = self._position
        self._profile.before_step(step.index + 1)
        # An error in the last on_step is told in this step's all-reduce, so that it costs no collective of its own.
        result = self._steps.take(step, self._vote, failed=self._errors.holds_one)
        if result is None:
            raise WorkerFailed
        position.seconds, self._has_work_to_save = perf_counter() - self._began, True
        if step.index == self._first_step:
            replicas.require_one_model(self._train_state.task, self._world, position.step, is_first=True)
            if self._world.is_rank_zero:  # by now the optimizer has its state
                self._writer.get_ready(self._files())
        self._callbacks.call("on_step", result.loss, result.applied)
        closes_window = position.step % self._config.log.every == 0
        if closes_window or self._steps.reporter.events:
            self._report(closes_window)
        if self._world.size == 1:
            self._stop_if_failed("on_step")
        return result.votes

    def _vote(self) -> Votes:
        now, every, limit = perf_counter(), self._config.checkpoint.every, self._config.time_limit
        return Votes(
            halt=self._link.halt or self._writer.failure is not None,
            save=isinstance(every, float) and now - self._saved_at >= every,
            time_up=limit is not None and now - self._began >= limit,
        )

    def _settle(self, votes: Votes) -> Outcome | None:
        """All that is due after a step: the epoch's summary, a validation, the run's end, a checkpoint."""
        position, outcome = self._position, self._limit_reached(votes)
        ends_epoch = not position.settled and position.row == self._epoch_rows
        wants_validation = ends_epoch or outcome or self._is_due(self._config.validate.every)
        validates = bool(wants_validation and self._sets and position.validated < position.step)
        saves = votes.save or validates or self._is_due(self._config.checkpoint.every)
        if not (ends_epoch or outcome or saves):
            position.settled = True
            return None
        self._stop_if_failed("on_step")
        if (outcome or validates) and (failure := self._settle_alarms("end" if outcome else "validation")):
            return self._save(failure)
        if ends_epoch or outcome:
            self._report(closes_window=bool(outcome), closes_epoch=ends_epoch)
        if validates:
            decision = self._validate(self._attempt.curve_steps)
            if decision.value is None:
                return self._save(INTERRUPTED)
            if self._early_stop and not outcome:
                outcome = Outcome("stopped_early", self._early_stop)
                self._report(closes_window=True)
            elif decision.halt and not outcome:
                outcome = INTERRUPTED
        if ends_epoch:
            self._end_epoch()
        position.settled = True
        if outcome and outcome is not INTERRUPTED:
            self._callbacks.call("on_end")
            self._stop_if_failed("on_end")
        return self._save(outcome) if outcome or saves else None

    def _limit_reached(self, votes: Votes) -> Outcome | None:
        if self._position.step >= self._length:
            return Outcome("finished")
        if votes.time_up:
            return Outcome("finished", TIME_LIMIT)
        return Outcome("stopped_early", self._early_stop) if self._early_stop else None

    def _is_due(self, every: int | float | None) -> bool:
        return not self._position.settled and isinstance(every, int) and self._position.step % every == 0

    def _end_epoch(self) -> None:
        unfinished = self._callbacks.unfinished
        if not (unfinished and (unfinished.hook, unfinished.step) == ("on_epoch_end", self._position.step)):
            self._advance_schedulers("epoch")
        self._callbacks.call("on_epoch_end")
        self._stop_if_failed("on_epoch_end")

    def _evaluate(self, where: Evaluating) -> Outcome:
        self._position.step, self._position.epoch = where.step, where.epoch
        return Outcome("finished", message=json.dumps(self._validate(where.curve_steps).metrics))

    def _validate(self, length: int) -> Decision:
        position, train_state, world = self._position, self._train_state, self._world
        ctx = validation_context(self._config, position.step - 1, position.epoch, length)
        size, heartbeat = self._attempt.micro_batch_size, self._link.heartbeat
        with evaluating(train_state), contextlib.ExitStack() as afterwards:
            with leaving_no_trace(train_state, afterwards):
                totals = {
                    name: measure(train_state, world, source, size, ctx, heartbeat, self._errors)
                    for name, source in self._sets.items()
                }
            self._errors.stop_if_any()
            decision = self._link.ask(self._steps.reporter.report(self._mark(), totals))
            if decision.value is not None:
                position.validated, self._early_stop = position.step, decision.stop
                self._advance_schedulers("validation", decision.value)
                self._callbacks.call("on_validation", decision.metrics)
                self._stop_if_failed("on_validation")
        return decision

    def _advance_schedulers(self, occasion: str, score: float | None = None) -> None:
        for turn in self._train_state.turns:
            if turn.stepper.every == occasion:
                advance_scheduler(turn, self._position.turns[turn.name], score)

    def _stop_if_failed(self, hook: str) -> None:
        if self._callbacks.have(hook):
            self._link.heartbeat.doing = WAITING
            self._errors.stop_if_any()

    def _finish_hook(self) -> None:
        """The one that raised before the restart, if the run's own course would not come back to it."""
        call = self._callbacks.unfinished
        if call and call.step == self._position.step and call.hook in ("on_step", "on_validation"):
            with evaluating(self._train_state) if call.hook == "on_validation" else contextlib.nullcontext():
                self._callbacks.call(call.hook, *call.details)
            self._stop_if_failed(call.hook)

    def _note(self, kind: str, message: str) -> None:
        self._steps.reporter.events.append({"kind": kind, "step": 0, "epoch": 0, "message": message})

    def _mark(self, **what: object) -> Mark:
        return Mark(self._position.copy(), good=self._steps.recovery.good_checkpoint, **what)  # type: ignore[arg-type]

    def _report(self, closes_window: bool, closes_epoch: bool = False) -> None:
        mark = self._mark(closes_window=closes_window, closes_epoch=closes_epoch)
        self._link.send(self._steps.reporter.report(mark))

    def _settle_alarms(self, occasion: Occasion) -> Outcome | None:
        """The guard has its say before weights are scored or stored. Returns the failure, if it ends the run."""
        spike_handler = self._steps.spike_handler
        spike_handler.settle(self._position, occasion)
        return Outcome.failure(spike_handler.error) if spike_handler.error else None

    def _save(self, outcome: Outcome | None) -> Outcome | None:
        if outcome and outcome.status in ("failed", "interrupted"):
            self._stop_if_failed("on_step")
        if outcome is None or outcome is INTERRUPTED:
            outcome = self._settle_alarms("stop" if outcome else "checkpoint") or outcome
        replicas.require_one_model(self._train_state.task, self._world, self._position.step)
        self._write_checkpoint(outcome, {})
        return outcome

    def _save_after_error(self, outcome: Outcome | None, alone: bool = False) -> None:
        """If `alone`, no other worker can take part, and only worker 0 can save."""
        if not self._has_work_to_save or (alone and not self._world.is_rank_zero):
            return
        if not alone:
            self._settle_alarms("stop")
        call = self._callbacks.unfinished or self._callbacks.last_call
        self._write_checkpoint(outcome, {"unfinished": call and asdict(call), "early_stop": self._early_stop}, alone)
        if alone:
            self._writer.wait_for_commit()

    def _write_checkpoint(self, outcome: Outcome | None, more: dict[str, Any], alone: bool = False) -> None:
        self._position.seconds = perf_counter() - self._began
        mark = self._mark(saves=True, outcome=outcome, alone=alone)
        sound = not any(turn.guard.streak for turn in self._train_state.turns)
        if outcome and outcome.status in ("finished", "stopped_early") and sound:
            mark.good = None  # nothing will roll back now
        report = self._steps.reporter.report(mark)
        self._link.send(report)
        self._steps.recovery.note_checkpoint(self._position.step)
        attributes = self._train_state.attributes.gather(World(self._world.device) if alone else self._world)
        if self._world.is_rank_zero:
            self._link.heartbeat.doing = "saving"
            self._writer.save(report.index, self._position.step, self._files(attributes=attributes, **more))
        self._saved_at = perf_counter()

    def _files(self, **more: Any) -> dict[str, object]:
        weights, training = self._train_state.state_dict()
        training |= {"callbacks": self._callbacks.state_dict(), "recovery": self._steps.recovery.state_dict(), **more}
        return {store.WEIGHTS: weights, store.TRAINING: training}

    def _restore(self, checkpoint: Checkpoint) -> None:
        """The run's owner has just checked the checksums."""
        weights, training = (checkpoint.load(name, check=False) for name in (store.WEIGHTS, store.TRAINING))
        self._train_state.load_state_dict(weights, training, checkpoint.path)
        if "attributes" in training:
            self._train_state.attributes.scatter(training["attributes"], self._world)
        self._callbacks.load_state_dict(training["callbacks"])
        if call := training.get("unfinished"):
            self._callbacks.unfinished = Call(**call)
        self._early_stop = training.get("early_stop", "")
        self._steps.recovery.load_state_dict(training["recovery"], checkpoint.step)
