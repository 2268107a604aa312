"""What is done about a verdict that is not calm: the records, the probe and rollback, and ending the run."""

from collections import deque
from collections.abc import Callable
from typing import Any

from distrain.data.source import Source
from distrain.engine.learner import Turn
from distrain.engine.recovery import Recovery
from distrain.engine.reporting import Reporter
from distrain.errors import SpikeError
from distrain.plan import Plan, Step
from distrain.progress import Counts
from distrain.runs import events, layout
from distrain.spikes.guard import MOST_NON_FINITE, MOST_ROLLBACKS, PROBE_AT, ROLLBACK_STEPS, Verdict
from distrain.task import Context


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
        self._plan, self._source, self._reporter, self._recovery, self._ctx_at = (
            plan,
            source,
            reporter,
            recovery,
            ctx_at,
        )
        self._recent: deque[dict[str, Any]] = deque(maxlen=MOST_NON_FINITE)
        self.error: SpikeError | None = None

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
        self._recent.append(self.note(step, turn, "alarm", action=verdict.action, **alarm._asdict(), rows=rows))
        if verdict.action == "raise" and step.index:
            self._record_skip(self._plan.step(step.index - 1), "the step before a spike")
        if not verdict.applies:
            self._record_skip(step, f"{'non-finite' if alarm.limit is None else 'a spike in'} {alarm.signal}")
        if verdict.action == "probe":
            self._probe(step, turn, counts)
        elif verdict.action == "raise":
            self._end("a spike ended the run, as spike.action is raise", 1)
        elif verdict.action == "stop":
            self._end(f"the run diverged: {MOST_NON_FINITE} steps in a row were not finite", MOST_NON_FINITE)

    def _record_skip(self, step: Step, reason: str) -> None:
        rows = self._source.row_ids(step.epoch, step.start, step.stop)
        self._reporter.skips.append({"step": step.index + 1, "epoch": step.epoch, "reason": reason, "rows": rows})

    def _probe(self, step: Step, turn: Turn, counts: Counts) -> None:
        damaged = self._recovery.is_damaged(turn, self._ctx_at)
        back_to = self._recovery.roll_back(turn.guard.relapsed(step.index)) if damaged else None
        if back_to is None:
            found = "a known batch still passes: the data is bad" if damaged is False else "nothing to roll back to"
            self.note(step, turn, "probe", message=f"{PROBE_AT} alarms in a row, and {found}; skipping goes on")
            return
        counts.rollbacks += 1
        message = f"a known batch now fails too: the weights are damaged; rolled back to those of step {back_to}"
        self.note(step, turn, "rollback", to=back_to, message=message)
        if turn.guard.count_rollback(step.index):
            self._end(
                f"the run diverged: {MOST_ROLLBACKS} rollbacks in {ROLLBACK_STEPS:,} steps did not help", PROBE_AT
            )

    def _end(self, headline: str, alarms: int) -> None:
        lines = [events.describe(event) for event in list(self._recent)[-alarms:]]
        lines = lines if len(lines) <= 5 else [*lines[:2], "...", *lines[-2:]]
        good = self._recovery.good_checkpoint
        saved = "No checkpoint is known to be good" if good is None else f"The last good checkpoint is of step {good}"
        advice = f"{saved}. The rows are in {layout.SKIPS}. The same command goes on after this step."
        self.error = SpikeError("\n  ".join([f"{headline}:", *lines]) + f"\n{advice}")
