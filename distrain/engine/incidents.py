"""What is done about a verdict that is not calm: the records, the probe and rollback, and ending the run."""

from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from distrain.data.source import Source
from distrain.engine.learner import Turn
from distrain.engine.recovery import Recovery
from distrain.engine.reporting import Reporter
from distrain.errors import SpikeError
from distrain.plan import Plan, Step
from distrain.progress import Counts, Position
from distrain.runs import events, layout
from distrain.runs.ending import DIVERGED_HEADLINE
from distrain.spikes.guard import MOST_NON_FINITE, MOST_ROLLBACKS, PROBE_AT, ROLLBACK_STEPS, Verdict
from distrain.task import Context

Occasion = Literal["validation", "checkpoint", "stop", "end"]

_FOUND = {
    None: "there is no snapshot yet to tell bad data from damaged weights",
    False: "a known batch still passes: the data is bad",
    True: "a known batch fails too: the weights are damaged",
}


class Incidents:
    """Every worker comes here at the same steps, and does the same."""

    def __init__(
        self,
        plan: Plan,
        source: Source,
        reporter: Reporter,
        recovery: Recovery,
        ctx_at: Callable[[Step, Turn], Context],
    ) -> None:
        self._plan, self._source, self._reporter = plan, source, reporter
        self._recovery, self._ctx_at = recovery, ctx_at
        self._recent: deque[dict[str, Any]] = deque(maxlen=MOST_NON_FINITE)
        self.error: SpikeError | None = None

    def note(self, step: Step, turn: Turn, kind: str, **details: Any) -> dict[str, Any]:
        event = {"kind": kind, "step": step.index + 1, "epoch": step.epoch}
        event |= {"optimizer": turn.name, **details} if turn.name else details
        self._reporter.events.append(event)
        return event

    def handle(self, step: Step, turn: Turn, counts: Counts, verdict: Verdict, time_up: bool) -> None:
        alarm = verdict.alarm
        assert alarm is not None
        if verdict.action == "drift":
            self.note(step, turn, "drift", **alarm._asdict())
            return
        rows = self._source.row_ids(step.epoch, step.start, step.stop)
        kind = "quiet_skip" if verdict.action == "pass" else "alarm"
        self._recent.append(self.note(step, turn, kind, action=verdict.action, **alarm._asdict(), rows=rows))
        self._recovery.note_alarm(step)
        if verdict.action == "raise" and step.index:
            self._record_skip(self._plan.step(step.index - 1), "the step before a spike")
        if not verdict.applies:
            self._record_skip(step, f"{'non-finite' if alarm.limit is None else 'a spike in'} {alarm.signal}")
        # A run that ends in the middle of a streak must not hand over damaged weights as its result.
        ends = time_up or step.index + 1 == self._plan.length
        last_chance = ends and verdict.action == "skip" and self._recovery.rolls_back
        if verdict.action == "probe" or (last_chance and 0 < turn.guard.streak < PROBE_AT):
            self._probe(step, turn, counts)
        elif verdict.action == "raise":
            self._end("a spike ended the run, as spike.action is raise", 1)
        elif verdict.action == "stop":
            self._end(f"{DIVERGED_HEADLINE}: {MOST_NON_FINITE} steps in a row were not finite", MOST_NON_FINITE)

    def settle(self, position: Position, occasion: Occasion) -> None:
        """The weights after `position.step` steps are about to be scored or stored. Sets `error` to end the run."""

    def _record_skip(self, step: Step, reason: str) -> None:
        rows = self._source.row_ids(step.epoch, step.start, step.stop)
        self._reporter.skips.append({"step": step.index + 1, "epoch": step.epoch, "reason": reason, "rows": rows})

    def _probe(self, step: Step, turn: Turn, counts: Counts) -> None:
        streak = turn.guard.streak
        relapse = turn.guard.on_probation(step.index - streak + 1)
        damaged = self._recovery.is_damaged(turn, self._ctx_at)
        back_to = self._recovery.roll_back(relapse) if damaged else None
        found = f"{streak} alarm{'s' * (streak > 1)} in a row, and {_FOUND[damaged]}"
        if back_to is None:
            lack = ", but no earlier state is left to roll back to" if damaged else ""
            self.note(step, turn, "probe", damaged=damaged, message=f"{found}{lack}; skipping goes on")
            return
        counts.rollbacks += 1
        self.note(step, turn, "rollback", to=back_to, message=f"{found}; rolled back to those of step {back_to}")
        if self._recovery.count_rollback(step):
            self._end(
                f"{DIVERGED_HEADLINE}: {MOST_ROLLBACKS} rollbacks in {ROLLBACK_STEPS:,} steps did not help", PROBE_AT
            )

    def _end(self, headline: str, alarms: int) -> None:
        lines = [events.describe(event) for event in list(self._recent)[-alarms:]]
        lines = lines if len(lines) <= 5 else [*lines[:2], "...", *lines[-2:]]
        good = self._recovery.good_checkpoint
        saved = "No checkpoint is known to be good"
        if good is not None:
            saved = f"The last good checkpoint is of step {good}, and init_from can start another run from it"
        advice = f"{saved}. The rows are in {layout.SKIPS}. The same command goes on after this step."
        self.error = SpikeError("\n  ".join([f"{headline}:", *lines]) + f"\n{advice}")
