"""The training loop of one worker. Every branch in it is taken by all workers alike."""

import contextlib
import json
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

from distrain import data
from distrain.engine import replicas
from distrain.engine.callbacks import Call, Callbacks
from distrain.engine.deferred_errors import DeferredErrors, Stranded, WorkerFailed
from distrain.engine.forward import validation_context
from distrain.engine.incidents import Occasion
from distrain.engine.learner import Learner
from distrain.engine.probe import probe_first_step
from distrain.engine.profiling import Profile
from distrain.engine.reduction import Votes
from distrain.engine.saving import Saver
from distrain.engine.sizing import largest_that_fits
from distrain.engine.step import Steps, advance_scheduler
from distrain.engine.team import Team
from distrain.engine.validation import evaluating, leaving_no_trace, measure
from distrain.hub.messages import WAITING, Decision, Link, Mark
from distrain.plan import Step
from distrain.progress import Counts, Position
from distrain.runs import checkpoints
from distrain.runs.attempt import Attempt, Evaluating
from distrain.runs.checkpoints import Checkpoint
from distrain.runs.ending import TIME_LIMIT, Ending

INTERRUPTED = Ending("interrupted")


class Loop:
    def __init__(self, attempt: Attempt, team: Team, link: Link) -> None:
        self._attempt, self._config, self._team, self._link = attempt, attempt.config, team, link
        self._length, self._epoch_rows = attempt.plan.length, attempt.plan.epoch_rows
        pin = team.device.type == "cuda"
        source = self._source = data.open_train(self._config, attempt.cache, pin=pin)
        self._sets = data.open_valid(self._config, attempt.cache, pin=pin)
        self._position = Position(turns={name: Counts() for name in self._config.turns})
        if attempt.checkpoint:
            self._position = Position.restore(attempt.checkpoint.manifest["position"])
        if self._config.micro_batch_size == "auto":
            attempt = self._attempt = replace(attempt, micro_batch_size=largest_that_fits(attempt, team, source))
        self._position.micro_batch_size = attempt.micro_batch_size
        self._learner = Learner(attempt, team)
        self._saver = Saver(attempt.folder, link)
        self._steps = Steps(attempt, team, self._learner, source, self._position, link.pulse, self._saver)
        self._errors = DeferredErrors(team)
        edits = self._steps.recovery.edits
        self._callbacks = Callbacks(attempt, team, self._learner, self._position, link.pulse, self._errors, edits)
        self._profile = Profile(self._config.profile, team, attempt.folder)
        self._early_stop = ""  # the reason for one that a validation has decided, until the run has ended on it
        if attempt.checkpoint:
            self._restore(attempt.checkpoint)
        if self._config.micro_batch_size == "auto":
            self._note("sizing", f"micro_batch_size is {attempt.micro_batch_size}, the most that was found to fit")
        self._files()  # state that cannot be saved is refused now, and not at the first checkpoint
        self._first_step, self._has_work_to_save = self._position.step, False
        self._saved_at = perf_counter()
        self._began = self._saved_at - self._position.seconds

    def run(self) -> Ending:
        with contextlib.closing(self._steps), contextlib.closing(self._saver), contextlib.closing(self._profile):
            ending: Ending | None = None
            try:
                ending = self._evaluate(self._attempt.evaluating) if self._attempt.evaluating else self._train()
            except WorkerFailed:
                ending = self._errors.ending()
                self._save_after_error(ending)
            except Stranded:
                self._save_after_error(self._errors.own_ending(), alone=True)
        if ending is None or self._team.size == 1:
            self._errors.raise_own()  # as it was, for the user's program or a debugger; the launcher ends the others
        assert ending
        return self._saver.failure or (ending if ending.status == "failed" else self._errors.own_ending() or ending)

    def _train(self) -> Ending:
        position = self._link.pulse.position = self._position
        self._callbacks.start()
        self._stop_if_failed("on_start")
        self._has_work_to_save = position.step > 0
        if position.step:
            self._finish_hook()
            if ending := self._settle(Votes()):
                return ending
        for step in self._attempt.plan.steps_from(position.step):
            if not step.start:
                self._callbacks.call("on_epoch_start", epoch=step.epoch)
                self._stop_if_failed("on_epoch_start")
            if not step.index and (finding := probe_first_step(self._attempt, self._team, self._learner, self._source)):
                self._note("split", finding)
            votes = self._take(step)
            if error := self._steps.incidents.error:
                ending = self._save(Ending.failure(error))
            elif votes.halt:
                ending = self._save(INTERRUPTED)  # before any validation, which may outlast the notice
            else:
                ending = self._settle(votes)
            if ending:
                return ending
        raise AssertionError("the last step ends the run")

    def _take(self, step: Step) -> Votes:
        position = self._position
        self._profile.before_step(step.index + 1)
        # An error in the last on_step is told in this step's all-reduce, so that it costs no collective of its own.
        outcome = self._steps.take(step, self._vote, failed=self._errors.holds_one)
        if outcome is None:
            raise WorkerFailed
        position.seconds, self._has_work_to_save = perf_counter() - self._began, True
        if step.index == self._first_step:
            replicas.require_one_model(self._learner.task, self._team, position.step, is_first=True)
            if self._team.leads:  # by now the optimizer has its state
                self._saver.get_ready(self._files())
        self._callbacks.call("on_step", outcome.loss, outcome.applied)
        closes_window = position.step % self._config.log.every == 0
        if closes_window or self._steps.reporter.events:
            self._report(closes_window)
        if self._team.size == 1:
            self._stop_if_failed("on_step")
        return outcome.votes

    def _vote(self) -> Votes:
        now, every, limit = perf_counter(), self._config.checkpoint.every, self._config.time_limit
        return Votes(
            halt=self._link.halt or self._saver.failure is not None,
            save=isinstance(every, float) and now - self._saved_at >= every,
            time_up=limit is not None and now - self._began >= limit,
        )

    def _settle(self, votes: Votes) -> Ending | None:
        """All that is due after a step: the epoch's summary, a validation, the run's end, a checkpoint."""
        position, ending = self._position, self._limit_reached(votes)
        ends_epoch = not position.settled and position.row == self._epoch_rows
        wants_validation = ends_epoch or ending or self._is_due(self._config.validate.every)
        validates = bool(wants_validation and self._sets and position.validated < position.step)
        saves = votes.save or validates or self._is_due(self._config.checkpoint.every)
        if not (ends_epoch or ending or saves):
            position.settled = True
            return None
        self._stop_if_failed("on_step")
        if (ending or validates) and (failure := self._settle_alarms("end" if ending else "validation")):
            return self._save(failure)
        if ends_epoch or ending:
            self._report(closes_window=bool(ending), closes_epoch=ends_epoch)
        if validates:
            decision = self._validate(self._attempt.curve_steps)
            if decision.value is None:
                return self._save(INTERRUPTED)
            if self._early_stop and not ending:
                ending = Ending("stopped_early", self._early_stop)
                self._report(closes_window=True)
            elif decision.halt and not ending:
                ending = INTERRUPTED
        if ends_epoch:
            self._end_epoch()
        position.settled = True
        if ending and ending is not INTERRUPTED:
            self._callbacks.call("on_end")
            self._stop_if_failed("on_end")
        return self._save(ending) if ending or saves else None

    def _limit_reached(self, votes: Votes) -> Ending | None:
        if self._position.step >= self._length:
            return Ending("finished")
        if votes.time_up:
            return Ending("finished", TIME_LIMIT)
        return Ending("stopped_early", self._early_stop) if self._early_stop else None

    def _is_due(self, every: int | float | None) -> bool:
        return not self._position.settled and isinstance(every, int) and self._position.step % every == 0

    def _end_epoch(self) -> None:
        unfinished = self._callbacks.unfinished
        if not (unfinished and (unfinished.hook, unfinished.step) == ("on_epoch_end", self._position.step)):
            self._advance_schedulers("epoch")
        self._callbacks.call("on_epoch_end")
        self._stop_if_failed("on_epoch_end")

    def _evaluate(self, where: Evaluating) -> Ending:
        self._position.step, self._position.epoch = where.step, where.epoch
        return Ending("finished", message=json.dumps(self._validate(where.curve_steps).metrics))

    def _validate(self, length: int) -> Decision:
        position, learner, team = self._position, self._learner, self._team
        ctx = validation_context(self._config, position.step - 1, position.epoch, length)
        size, pulse = self._attempt.micro_batch_size, self._link.pulse
        with evaluating(learner), contextlib.ExitStack() as afterwards:
            with leaving_no_trace(learner, afterwards):
                totals = {
                    name: measure(learner, team, source, size, ctx, pulse, self._errors)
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
        for turn in self._learner.turns:
            if turn.stepper.every == occasion:
                advance_scheduler(turn, self._position.turns[turn.name], score)

    def _stop_if_failed(self, hook: str) -> None:
        if self._callbacks.have(hook):
            self._link.pulse.doing = WAITING
            self._errors.stop_if_any()

    def _finish_hook(self) -> None:
        """The one that raised before the restart, if the run's own course would not come back to it."""
        call = self._callbacks.unfinished
        if call and call.step == self._position.step and call.hook in ("on_step", "on_validation"):
            with evaluating(self._learner) if call.hook == "on_validation" else contextlib.nullcontext():
                self._callbacks.call(call.hook, *call.details)
            self._stop_if_failed(call.hook)

    def _note(self, kind: str, message: str) -> None:
        self._steps.reporter.events.append({"kind": kind, "step": 0, "epoch": 0, "message": message})

    def _mark(self, **what: object) -> Mark:
        return Mark(self._position.copy(), good=self._steps.recovery.good_checkpoint, **what)  # type: ignore[arg-type]

    def _report(self, closes_window: bool, closes_epoch: bool = False) -> None:
        mark = self._mark(closes_window=closes_window, closes_epoch=closes_epoch)
        self._link.send(self._steps.reporter.report(mark))

    def _settle_alarms(self, occasion: Occasion) -> Ending | None:
        """The guard has its say before weights are scored or stored. Returns the failure, if it ends the run."""
        incidents = self._steps.incidents
        incidents.settle(self._position, occasion)
        return Ending.failure(incidents.error) if incidents.error else None

    def _save(self, ending: Ending | None) -> Ending | None:
        if ending and ending.status in ("failed", "interrupted"):
            self._stop_if_failed("on_step")
        if ending is None or ending is INTERRUPTED:
            ending = self._settle_alarms("stop" if ending else "checkpoint") or ending
        replicas.require_one_model(self._learner.task, self._team, self._position.step)
        self._write_checkpoint(ending, {})
        return ending

    def _save_after_error(self, ending: Ending | None, alone: bool = False) -> None:
        """If `alone`, no other worker can take part, and only worker 0 can save."""
        if not self._has_work_to_save or (alone and not self._team.leads):
            return
        if not alone:
            self._settle_alarms("stop")
        call = self._callbacks.unfinished or self._callbacks.last_call
        self._write_checkpoint(ending, {"unfinished": call and asdict(call), "early_stop": self._early_stop}, alone)
        if alone:
            self._saver.wait_for_commit()

    def _write_checkpoint(self, ending: Ending | None, more: dict[str, Any], alone: bool = False) -> None:
        self._position.seconds = perf_counter() - self._began
        mark = self._mark(saves=True, ending=ending, alone=alone)
        sound = not any(turn.guard.streak for turn in self._learner.turns)
        if ending and ending.status in ("finished", "stopped_early") and sound:
            mark.good = None  # nothing will roll back now
        report = self._steps.reporter.report(mark)
        self._link.send(report)
        self._steps.recovery.note_checkpoint(self._position.step)
        attributes = self._learner.attributes.gather(Team(self._team.device) if alone else self._team)
        if self._team.leads:
            self._link.pulse.doing = "saving"
            self._saver.save(report.index, self._position.step, self._files(attributes=attributes, **more))
        self._saved_at = perf_counter()

    def _files(self, **more: Any) -> dict[str, object]:
        weights, training = self._learner.state()
        training |= {"callbacks": self._callbacks.state(), "recovery": self._steps.recovery.state(), **more}
        return {checkpoints.WEIGHTS: weights, checkpoints.TRAINING: training}

    def _restore(self, checkpoint: Checkpoint) -> None:
        """The run's owner has just checked the checksums."""
        weights, training = (checkpoint.load(name, check=False) for name in (checkpoints.WEIGHTS, checkpoints.TRAINING))
        self._learner.restore(weights, training, checkpoint.path)
        if "attributes" in training:
            self._learner.attributes.scatter(training["attributes"], self._team)
        self._callbacks.restore(training["callbacks"])
        if call := training.get("unfinished"):
            self._callbacks.unfinished = Call(**call)
        self._early_stop = training.get("early_stop", "")
        self._steps.recovery.restore(training["recovery"], checkpoint.step)
