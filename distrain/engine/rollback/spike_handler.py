"""What is done about a verdict that is not calm: the records, the probe and rollback, and ending the run."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import torch

from distrain import layout
from distrain.data.source import Source
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.passes import Passes
from distrain.engine.rollback.diagnosis import Diagnosis, SpikeProbe
from distrain.engine.rollback.rollback import Rollback, RollbackResult
from distrain.engine.train_state import TrainState, Turn
from distrain.errors import SpikeError
from distrain.runs import events
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import DIVERGED_HEADLINE
from distrain.schedule.plan import Step
from distrain.schedule.progress import Counts, Position
from distrain.spikes.guard import MAX_NON_FINITE, MAX_ROLLBACKS, PROBE_AT, ROLLBACK_STEPS, Doubt, Verdict

Occasion = Literal["validation", "checkpoint", "stop", "end"]

_FOUND = {
    "unknown": "there is no known batch yet to tell bad data from damaged weights",
    "data": "the weights still pass: the data is the cause",
    "objective": "the loss itself has changed: this is the new level, and training goes on",
    "course": "earlier weights do no better, so training goes on",
    "edit": "a callback has changed the model, so training goes on",
    "weights": "a known batch fails too: the weights are damaged",
}
_BEFORE = {
    "validation": "the weights are about to be validated",
    "stop": "the run is about to stop",
    "end": "the run is about to end",
}


@dataclass
class Investigation:
    """A probe and any rollback, as far as they have got. Another group of workers can finish it.

    If `quietly`, weights that are not damaged leave the run and its records as they were. `buffers` are the scalar ones
    from before the rollback. Once it `has_rewound`, the weights that were probed are gone.
    """

    step: Step
    turn: int
    doubt: Doubt
    why: str
    quietly: bool = False
    diagnosis: Diagnosis | None = None
    buffers: dict[str, torch.Tensor] | None = None
    has_rewound: bool = False


class SpikeHandler:
    """Acts on the guard's alarms. Every worker comes here at the same steps, and does the same."""

    def __init__(
        self,
        attempt: Attempt,
        state: TrainState,
        passes: Passes,
        source: Source,
        reporter: Reporter,
        rollback: Rollback,
    ) -> None:
        self._plan, self._turns, self._world = attempt.plan, state.turns, passes.world
        self._source, self._reporter, self.rollback = source, reporter, rollback
        self._probe = SpikeProbe(attempt, state, passes, source)
        self._recent: deque[dict[str, Any]] = deque(maxlen=MAX_NON_FINITE)
        self.error: SpikeError | None = None
        self.underway: Investigation | None = None

    def note(self, step: Step, turn: Turn, kind: str, **details: Any) -> dict[str, Any]:
        event = {"kind": kind, "step": step.index + 1, "epoch": step.epoch}
        event |= {"optimizer": turn.name, **details} if turn.name else details
        self._reporter.events.append(event)
        return event

    def handle(self, step: Step, turn: Turn, counts: Counts, verdict: Verdict) -> None:
        alarm = verdict.alarm
        assert alarm is not None
        if verdict.action == "drift":
            self.note(step, turn, "drift", **alarm._asdict())
            return
        rows = self._source.row_ids(step.epoch, step.start, step.stop)
        kind = "quiet_skip" if verdict.action == "pass" else "alarm"
        self._recent.append(self.note(step, turn, kind, action=verdict.action, **alarm._asdict(), rows=rows))
        self.rollback.note_alarm(step)
        if verdict.action == "raise" and step.index:
            self._record_skip(self._plan.step(step.index - 1), "the step before a spike")
        if not verdict.applies:
            self._record_skip(step, f"{'non-finite' if alarm.limit is None else 'a spike in'} {alarm.signal}")
        if verdict.doubt:
            streak = turn.guard.streak
            why = f"{streak} alarms in a row" if streak > 1 else "the loss has risen far"
            self.investigate(Investigation(step, turn.number, verdict.doubt, why), counts)
        elif verdict.action == "raise":
            self._end("a spike ended the run, as spike.action is raise", 1)
        elif verdict.action == "stop":
            self._end(f"{DIVERGED_HEADLINE}: {MAX_NON_FINITE} steps in a row were not finite", MAX_NON_FINITE)

    def settle(self, position: Position, occasion: Occasion) -> None:
        """The weights after `position.step` steps are about to be scored or stored. Sets `error` to end the run.

        A periodic checkpoint may come at any step, so it must not change the run: it takes the way back along instead.
        """
        for message in self.rollback.shortages():  # here, since all workers report next, whatever worker 0 has to say
            where = {"step": position.step, "epoch": position.epoch}
            self._reporter.events.append({"kind": "memory", **where, "message": message})
        if not (self.rollback.rolls_back and position.step):
            return
        if occasion != "checkpoint" and not self.error:
            self._probe_between_steps(position, occasion)
        self._keep_way_back(position, wanted=occasion in ("checkpoint", "stop"))

    def _probe_between_steps(self, position: Position, occasion: Occasion) -> None:
        step, final = self._plan.step(position.step - 1), occasion == "end"
        weighs_alarms = self._turns[0].guard.weighs_alarms
        if occasion == "stop" and not weighs_alarms:
            return  # these alarms may be slight, and the unbroken run may get over them
        moved = weighs_alarms and self._world.any(self.rollback.movement.is_unusual(position.step))
        for turn in self._turns:
            if self.error or not (moved or turn.guard.has_large_alarm()):
                continue
            doubt = turn.guard.doubt_between_steps(position.step, step.rows, final)
            if occasion == "stop":  # a resumed run must be the unbroken one, which may let a lesser rise heal
                doubt = doubt._replace(limit=doubt.severe)
            investigation = Investigation(step, turn.number, doubt, _BEFORE[occasion], quietly=True)
            if self.investigate(investigation, position.turns[turn.name]):
                break
        if final and not self.error and any(turn.guard.is_wrecked for turn in self._turns):
            headline = f"{DIVERGED_HEADLINE}: the weights are damaged, and no earlier state is left to roll back to"
            self._end(headline, 2, can_go_on=False)

    def _keep_way_back(self, position: Position, wanted: bool) -> None:
        guards = [turn.guard for turn in self._turns]
        probation = any(guard.on_probation(position.step - guard.streak) for guard in guards)
        in_doubt = wanted and (
            probation
            or any(guard.has_large_alarm() for guard in guards)
            or self.rollback.movement.is_unusual(position.step)
        )
        self.rollback.store_way_back(in_doubt, further=probation)

    def _record_skip(self, step: Step, reason: str) -> None:
        rows = self._source.row_ids(step.epoch, step.start, step.stop)
        self._reporter.skips.append({"step": step.index + 1, "epoch": step.epoch, "reason": reason, "rows": rows})

    def investigate(self, investigation: Investigation, counts: Counts) -> bool:
        """Probe, and act on what is found. Returns whether it rolled back."""
        self.underway = investigation
        has_rolled_back = self._investigate(investigation, counts)
        self.underway = None
        return has_rolled_back

    def _investigate(self, investigation: Investigation, counts: Counts) -> bool:
        step, turn, why = investigation.step, self._turns[investigation.turn], investigation.why
        doubt = self._completed(investigation.doubt, turn)
        if investigation.diagnosis is None:
            investigation.diagnosis = self._probe.diagnose(turn, step, doubt)
            investigation.buffers = self._probe.scalar_buffers()
        diagnosis = investigation.diagnosis
        cause, grave = diagnosis.cause, not math.isfinite(diagnosis.loss) or diagnosis.loss > doubt.severe
        if cause == "weights" and not grave and self.rollback.would_undo_an_edit():
            cause = "edit"
        if cause == "weights":
            rollback = self._roll_back(investigation, diagnosis, grave)
            if rollback.to is not None:
                self._note_rollback(step, turn, counts, rollback.to, why, grave)
                return True
            if rollback.futile:  # earlier weights fail in the same way, so the present ones are not to blame
                cause = "course" if diagnosis.batch == step and not grave else "objective"
        is_wreck = cause == "weights" and grave
        if investigation.quietly and not is_wreck:
            return False
        lack = ", but no earlier state is left to roll back to" if cause == "weights" else ""
        damaged = None if cause == "unknown" else cause == "weights"
        self.note(step, turn, "probe", damaged=damaged, message=f"{why}, and {_FOUND[cause]}{lack}")
        if cause == "objective":
            turn.guard.accept_objective(step.index)
        elif is_wreck and turn.guard.weighs_alarms:
            turn.guard.accept_wreck(step.index, doubt.severe)
        return False

    def _completed(self, doubt: Doubt, turn: Turn) -> Doubt:
        """With what the guard of one optimizer cannot know."""
        if len(self._turns) > 1:  # one loss rises because another falls, as in a GAN
            doubt = doubt._replace(limit=doubt.severe)
        if doubt.known is None and (step := self.rollback.newest_sound_step) is not None:
            doubt = doubt._replace(known=(step, doubt.limit))
        return doubt

    def _roll_back(self, investigation: Investigation, diagnosis: Diagnosis, grave: bool) -> RollbackResult:
        """If the earlier weights take back at least half of the rise."""
        step, turn, relapse = investigation.step, self._turns[investigation.turn], investigation.doubt.relapse
        batch, halfway = diagnosis.batch, (diagnosis.usual + diagnosis.loss) / 2

        def on_rewind() -> None:
            investigation.has_rewound = True

        if batch is None or not math.isfinite(diagnosis.loss):
            return self.rollback.roll_back(step, relapse, True, on_rewind)

        def helps() -> bool:
            return self._probe.loss(turn, batch, step, investigation.buffers) < halfway

        return self.rollback.roll_back(step, relapse, grave, on_rewind, helps)

    def _note_rollback(self, step: Step, turn: Turn, counts: Counts, to: int, why: str, grave: bool) -> None:
        counts.rollbacks += 1
        message = f"{why}, and {_FOUND['weights']}; rolled back to those of step {to}"
        self.note(step, turn, "rollback", to=to, message=message)
        if self.rollback.count_rollback(step) and grave:
            headline = f"{DIVERGED_HEADLINE}: {MAX_ROLLBACKS} rollbacks in {ROLLBACK_STEPS:,} steps did not help"
            self._end(headline, PROBE_AT)

    def _end(self, headline: str, alarms: int, can_go_on: bool = True) -> None:
        lines = [events.describe(event) for event in list(self._recent)[-alarms:]]
        lines = lines if len(lines) <= 5 else [*lines[:2], "...", *lines[-2:]]
        good = self.rollback.good_checkpoint
        saved = "No checkpoint is known to be good"
        if good is not None:
            saved = f"The last good checkpoint is of step {good}, and init_from can start another run from it"
        advice = f"{saved}. The rows are in {layout.SKIPS}."
        if can_go_on:
            advice += " The same command goes on after this step."
        self.error = SpikeError("\n  ".join([f"{headline}:", *lines]) + f"\n{advice}")
