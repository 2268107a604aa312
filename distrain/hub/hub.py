"""Merges the workers' reports into means, ranks validations, and commits checkpoints."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from distrain import outages
from distrain.checkpoint.manifest import HubState, Manifest, Saved
from distrain.config.formulas import with_derived
from distrain.errors import InputError, suggest
from distrain.hub.messages import Decision, Heartbeat, Mark, Report
from distrain.hub.records import Records
from distrain.hub.windows import MetricWindow
from distrain.metrics.ranking import Standing, usable
from distrain.metrics.sets import Sets, keyed_means, merge_sets
from distrain.redaction import redact
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import PATIENCE, Outcome
from distrain.schedule.progress import Counts, Position

RETRY_SECONDS = 2.0  # between tries to commit a checkpoint during an outage

HubEvent = dict[str, Any]  # for whoever watches; its "kind" is progress, predicted, line, event or warning


def _not_reported(metric: str, reported: dict[str, float]) -> str:
    return f"the task reports no {metric} in validation; {suggest(metric, reported)}"


@contextlib.contextmanager
def _skipped_in_an_outage() -> Iterator[None]:
    """Around writes that a later one makes up for."""
    with contextlib.suppress(outages.Outage), outages.without_waiting():
        yield


class Hub:
    """The hub of one attempt. It is not thread-safe, and it never raises: a problem ends up in `failure`.

    Workers wait for it, so it waits for an object store only when it opens and closes. In between, an outage puts off
    the commits, and a later heartbeat makes up for them.
    """

    def __init__(self, attempt: Attempt, emit: Callable[[HubEvent], None]) -> None:
        self._attempt, self._emit = attempt, emit
        self._arrived: dict[int, dict[int, Report]] = {}
        self._next = 0
        self._manifests: dict[int, Manifest] = {}
        self._written: dict[int, list[Saved]] = {}
        self._is_unwritable = self._is_alone = False
        self._warned: set[str] = set()
        self._score: tuple[int, float | None] = (0, None)
        self._broken = False
        self._outage_began: float | None = None
        self._next_try = 0.0
        self.decisions: dict[int, Decision] = {}
        self.failure: Outcome | None = None
        self.position = Position(turns={name: Counts() for name in attempt.config.turns})
        self._window, self._epoch, self._standing = MetricWindow(), MetricWindow(), Standing()
        if attempt.checkpoint:
            manifest = attempt.checkpoint.manifest
            self.position, self._standing = manifest.position.copy(), replace(manifest.hub.standing)
            self._window = MetricWindow.from_state_dict(manifest.hub.window)
            self._epoch = MetricWindow.from_state_dict(manifest.hub.epoch)
            self._score = (attempt.checkpoint.step, attempt.checkpoint.value)
        with self._writing():
            self._records = Records(attempt, self.position, self._warn)

    def receive(self, report: Report) -> None:
        """Take a report. They may come in any order, and are merged in order, once every worker's is here."""
        self._arrived.setdefault(report.index, {})[report.rank] = report
        while self._is_complete(self._arrived.get(self._next, {})):
            reports = [report for _, report in sorted(self._arrived.pop(self._next).items())]
            if not self._broken:
                with self._writing():
                    self._merge(self._next, reports)
            if reports[0].valid is not None:
                self.decisions.setdefault(self._next, Decision({}, None, halt=True))
            self._next += 1

    def _is_complete(self, reports: dict[int, Report]) -> bool:
        return len(reports) == self._attempt.workers or (0 in reports and reports[0].is_alone)

    def saved(self, saved: Saved) -> None:
        """Take one worker's word on its files of a checkpoint."""
        self._written.setdefault(saved.index, []).append(saved)
        if not self._broken:
            with self._writing():
                self._try_to_commit()

    def beat(self, heartbeat: Heartbeat) -> None:
        """Take worker 0's heartbeat, which moves the progress bar and the stored status."""
        if heartbeat.predicted is not None:
            self._emit({"kind": "predicted", "rows": heartbeat.predicted})
        if self._outage_began is not None and not self._broken:
            with self._writing():
                self._try_to_commit()
        if heartbeat.position is None or self._broken:
            return
        if heartbeat.position.step > self.position.step:
            self.position = heartbeat.position.copy()
        where = {name: getattr(self.position, name) for name in ("step", "epoch", "rows_seen", "seconds")}
        self._emit({"kind": "progress", **where, "loss": heartbeat.loss, "doing": heartbeat.doing})
        with self._writing(), _skipped_in_an_outage():
            self._records.refresh(self.position)

    def close(self, heartbeat: Heartbeat | None = None) -> None:
        """Write the last status, and close the records. `heartbeat` is that of a worker that raised an exception."""
        if not self._broken:
            with self._writing():
                self._commit()
                position = heartbeat.position if heartbeat and heartbeat.position else self.position
                self._records.refresh(position, heartbeat.underway if heartbeat else None, force=True)
                self._records.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._broken = True
            self.failure = self.failure or Outcome.unwritable(self._attempt.folder, "the run's records", error)
        except Exception as error:  # workers are waiting for an answer
            self._broken = True
            self.failure = self.failure or Outcome.crash(error, "the hub")

    def _merge(self, index: int, reports: list[Report]) -> None:
        mark = reports[0].mark
        assert mark is not None
        position = mark.position
        if position.step >= self.position.step:
            self.position = position
        for report in reports:
            self._window.add(report)
            self._epoch.add(report)
        for event in mark.events:
            self._records.events.append(event)
            self._emit({"kind": "event", "event": event})
        for skip in mark.skips:
            self._records.add_skip(skip)
        if mark.closes_window and self._window.train:
            self._write(self._window.line(position))
            self._window = self._window.following(position)
        if mark.closes_epoch and self._epoch.train:
            self._write(self._epoch.line(position) | {"summary": True})
            self._epoch = self._epoch.following(position)
        if reports[0].valid is not None:
            self.decisions[index] = self._merge_validation(mark, [report.valid or {} for report in reports])
        if mark.saves:
            self._manifests[index], self._is_alone = self._manifest(mark), mark.alone
        with _skipped_in_an_outage():
            self._records.protect(mark.good, prune=not self._manifests)
        self._try_to_commit()

    def _merge_validation(self, mark: Mark, shares: list[Sets]) -> Decision:
        rule, position, sets = self._attempt.config.validate, mark.position, merge_sets(shares)
        first = next(iter(sets))
        watched = with_derived(sets[first].means(), self._attempt.config.derived)
        for unmet in self._attempt.config.derived.keys() - watched.keys():
            missing = next(each for each in self._attempt.config.derived[unmet].names if each not in watched)
            self._warn(f"derived.{unmet}: {_not_reported(missing, watched)}")
        if rule.metric not in watched:
            problem = f"validate.metric: {_not_reported(rule.metric, watched)}"
            if self._attempt.config.callbacks:
                problem += "\nIf a callback's on_validation gives it, it must return it at every validation."
            self.failure = Outcome.failure(InputError(problem))
            return Decision({}, None, halt=True)
        value = watched[rule.metric]
        improved = self._standing.record(position.step, value, rule.mode)
        self._score = (position.step, value if usable(value) else None)
        for name, totals in sets.items():
            line = {"phase": "valid", "step": position.step, "epoch": position.epoch, "rows": position.rows_seen}
            if name is not None:
                line["set"] = name
            if mark.scored_by:
                line["callbacks"] = mark.scored_by
            is_best = improved and name == first
            self._write(line | {"metrics": totals.means(), "counts": totals.counts()}, is_best)
        metrics = keyed_means(sets, self._attempt.config.derived)
        return Decision(metrics, value, PATIENCE if self._standing.out_of_patience(rule.patience) else "")

    def _write(self, line: dict[str, Any], best: bool = False) -> None:
        for name in self._attempt.config.derived.keys() & line["metrics"].keys():
            self._warn(f"derived.{name} hides the task's own metric of that name; rename one of them")
        line["metrics"] = with_derived(line["metrics"], self._attempt.config.derived)
        self._records.metrics.append(line)
        self._emit({"kind": "line", "line": line, "best": best})
        for name, mean in line["metrics"].items():
            if math.isnan(mean) and line["counts"].get(name) == 0:
                self._warn(f"{name} ({line['phase']}) has no mean: its weights sum to 0, or no value was finite")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._emit({"kind": "warning", "message": message})

    def _manifest(self, mark: Mark) -> Manifest:
        outcome, step = mark.outcome, mark.position.step
        return Manifest(
            step=step,
            value=self._score[1] if self._score[0] == step else None,
            ended=(outcome.status, outcome.reason) if outcome and outcome.is_complete else None,
            workers=self._attempt.workers,
            position=mark.position.copy(),
            lengths=self._records.lengths(),
            hub=HubState(self._window.state_dict(), self._epoch.state_dict(), replace(self._standing)),
        )

    def _try_to_commit(self) -> None:
        if (now := time.monotonic()) < self._next_try:
            return
        try:
            with outages.without_waiting():
                self._commit()
        except outages.Outage as error:
            if self._outage_began is None:
                self._outage_began = now
                self._emit({"kind": "warning", "message": redact(f"a checkpoint waits for the storage: {error}")})
            elif now - self._outage_began > outages.PATIENCE_SECONDS:
                raise
            self._next_try = time.monotonic() + RETRY_SECONDS
        else:
            self._outage_began = None

    def _commit(self) -> None:
        """Commit, in order, each checkpoint that has both all its files and the merged history up to its step."""
        for index in sorted(self._manifests):
            words = sorted(self._written.get(index, []), key=lambda saved: saved.rank)
            if not words or len(words) < len(words[0].writers):
                if self._is_alone:  # the other workers' files may never come
                    continue
                return
            manifest = self._manifests[index]
            later = {number: each for number, each in self._manifests.items() if number > index}
            if failure := next(filter(None, (saved.failure for saved in words)), None):
                what = f"the checkpoint of step {manifest.step}"
                self.failure = self.failure or Outcome.unwritable(self._attempt.folder, what, failure)
                self._is_unwritable = True
            if self._is_unwritable:  # a later one may need frozen weights that never got to storage
                self._records.discard(words[0].name)
            else:
                files = {name: record for saved in words for name, record in saved.files.items()}
                self._records.commit(words[0].name, replace(manifest, files=files), is_newest=not later)
                self._records.refresh(self.position, force=True)
            self._manifests, self._outage_began = later, None
            del self._written[index]
