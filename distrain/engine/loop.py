"""The training loop of one worker. Every branch in it is taken by all workers alike."""

import contextlib
import json
from dataclasses import replace
from time import perf_counter

from distrain import data
from distrain.engine.callbacks import Callbacks
from distrain.engine.forward import validation_context
from distrain.engine.incidents import Occasion
from distrain.engine.learner import Learner
from distrain.engine.profiling import Profile
from distrain.engine.reduction import Votes
from distrain.engine.saving import Saver
from distrain.engine.sizing import largest_that_fits
from distrain.engine.step import Steps, advance_scheduler
from distrain.engine.team import Team
from distrain.engine.validation import evaluating, measure
from distrain.hub.messages import Decision, Link, Mark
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
        source = data.open_train(self._config, attempt.cache, pin=pin)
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
        self._callbacks = Callbacks(attempt, team, self._learner, self._position, link.pulse)
        self._profile = Profile(self._config.profile, team, attempt.folder)
        if attempt.checkpoint:
            self._restore(attempt.checkpoint)
        if self._config.micro_batch_size == "auto":
            message = f"micro_batch_size is {attempt.micro_batch_size}, the most that was found to fit"
            self._steps.reporter.events.append({"kind": "sizing", "step": 0, "epoch": 0, "message": message})
        self._files()  # state that cannot be saved is refused now, and not at the first checkpoint
        self._saved_at = perf_counter()
        self._began = self._saved_at - self._position.seconds

    def run(self) -> Ending:
        if self._attempt.evaluating:
            return self._evaluate(self._attempt.evaluating)
        position, first, every = self._position, self._position.step, self._config.log.every
        self._link.pulse.position = position
        with contextlib.closing(self._steps), contextlib.closing(self._saver), contextlib.closing(self._profile):
            self._callbacks.call("on_start")
            ending = self._settle(Votes()) if position.step else None
            for step in self._attempt.plan.steps_from(position.step):
                if ending:
                    break
                self._profile.before_step(step.index + 1)
                if not step.start:
                    self._callbacks.call("on_epoch_start", epoch=step.epoch)
                loss, applied, votes = self._steps.take(step, self._vote)
                position.seconds = perf_counter() - self._began
                if step.index == first and self._team.leads:  # by now the optimizer has its state
                    self._saver.get_ready(self._files())
                self._callbacks.call("on_step", loss, applied)
                if position.step % every == 0 or self._steps.reporter.events:
                    self._report(closes_window=position.step % every == 0)
                if error := self._steps.incidents.error:
                    ending = self._save(Ending.failure(error))
                elif votes.halt:
                    ending = self._save(INTERRUPTED)  # before any validation, which may outlast the notice
                else:
                    ending = self._settle(votes)
        assert ending
        return self._saver.failure or ending

    def _vote(self) -> Votes:
        now, every, limit = perf_counter(), self._config.checkpoint.every, self._config.time_limit
        return Votes(
            halt=self._link.halt or self._saver.failure is not None,
            save=isinstance(every, float) and now - self._saved_at >= every,
            time_up=limit is not None and now - self._began >= limit,
        )

    def _settle(self, votes: Votes) -> Ending | None:
        """All that is due after a step: the epoch's summary, a validation, the run's end, a checkpoint."""
        position, config, fresh = self._position, self._config, not self._position.settled
        step, validate_every, save_every = position.step, config.validate.every, config.checkpoint.every
        ending = (
            Ending("finished") if step >= self._length else Ending("finished", TIME_LIMIT) if votes.time_up else None
        )
        ends_epoch = fresh and position.row == self._epoch_rows
        if ending and (failure := self._settle_alarms("end")):
            return self._save(failure)
        if ends_epoch or ending:
            self._report(closes_window=bool(ending), closes_epoch=ends_epoch)
        due = ends_epoch or ending or (fresh and validate_every and step % validate_every == 0)
        if validated := bool(due and self._sets and position.validated < step):
            if not ending and (failure := self._settle_alarms("validation")):
                return self._save(failure)
            decision = self._validate(self._attempt.curve_steps)
            if decision.value is None:
                return self._save(INTERRUPTED)
            if decision.stop and not ending:
                ending = Ending("stopped_early", decision.stop)
                self._report(closes_window=True)
            elif decision.halt and not ending:
                ending = INTERRUPTED
        if ends_epoch:
            self._advance_schedulers("epoch")
            self._callbacks.call("on_epoch_end")
        position.settled = True
        if ending and ending is not INTERRUPTED:
            self._callbacks.call("on_end")
        if ending or validated or votes.save or (fresh and isinstance(save_every, int) and step % save_every == 0):
            return self._save(ending)
        return None

    def _evaluate(self, where: Evaluating) -> Ending:
        self._position.step, self._position.epoch = where.step, where.epoch
        return Ending("finished", message=json.dumps(self._validate(where.curve_steps).metrics))

    def _validate(self, length: int) -> Decision:
        position = self._position
        ctx = validation_context(self._config, position.step - 1, position.epoch, length)
        with evaluating(self._learner, self._team):
            size, pulse = self._attempt.micro_batch_size, self._link.pulse
            totals = measure(self._learner, self._team, self._sets, size, ctx, pulse)
            decision = self._link.ask(self._steps.reporter.report(self._mark(), totals))
            if decision.value is not None:
                position.validated = position.step
                self._advance_schedulers("validation", decision.value)
                self._callbacks.call("on_validation", decision.metrics)
        return decision

    def _advance_schedulers(self, occasion: str, score: float | None = None) -> None:
        for turn in self._learner.turns:
            if turn.stepper.every == occasion:
                advance_scheduler(turn, self._position.turns[turn.name], score)

    def _mark(self, **what: object) -> Mark:
        return Mark(self._position.copy(), good=self._steps.recovery.good_checkpoint, **what)  # type: ignore[arg-type]

    def _report(self, closes_window: bool, closes_epoch: bool = False) -> None:
        mark = self._mark(closes_window=closes_window, closes_epoch=closes_epoch)
        self._link.send(self._steps.reporter.report(mark))

    def _settle_alarms(self, occasion: Occasion) -> Ending | None:
        """The guard has its say before weights are scored or stored. Returns the failure, if it ends the run."""
        incidents = self._steps.incidents
        incidents.settle(self._position, occasion)
        return incidents.error and Ending.failure(incidents.error)

    def _save(self, ending: Ending | None) -> Ending | None:
        if ending is None or ending is INTERRUPTED:
            ending = self._settle_alarms("stop" if ending else "checkpoint") or ending
        self._position.seconds = perf_counter() - self._began
        mark = self._mark(saves=True, ending=ending)
        sound = not any(turn.guard.streak for turn in self._learner.turns)
        if ending and ending.status in ("finished", "stopped_early") and sound:
            mark.good = None  # nothing will roll back now
        report = self._steps.reporter.report(mark)
        self._link.send(report)
        self._steps.recovery.note_checkpoint(self._position.step)
        if self._team.leads:
            self._link.pulse.doing = "saving"
            self._saver.save(report.index, self._position.step, self._files())
        self._saved_at = perf_counter()
        return ending

    def _files(self) -> dict[str, object]:
        weights, training = self._learner.state()
        training |= {"callbacks": self._callbacks.state(), "recovery": self._steps.recovery.state()}
        return {checkpoints.WEIGHTS: weights, checkpoints.TRAINING: training}

    def _restore(self, checkpoint: Checkpoint) -> None:
        """The run's owner has just checked the checksums."""
        weights, training = (checkpoint.load(name, check=False) for name in (checkpoints.WEIGHTS, checkpoints.TRAINING))
        self._learner.restore(weights, training, checkpoint.path)
        self._callbacks.restore(training["callbacks"])
        self._steps.recovery.restore(training["recovery"], checkpoint.step)
