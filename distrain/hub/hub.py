"""Merges the workers' reports into means, ranks validations, and commits checkpoints."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from distrain import layout, outages
from distrain.checkpoint import store
from distrain.checkpoint.manifest import HistoryLengths, HubState, Manifest, Saved
from distrain.config.formulas import with_derived
from distrain.errors import InputError, suggest
from distrain.hub.commits import Commits
from distrain.hub.messages import Decision, Heartbeat, Mark, Report
from distrain.hub.records import Records
from distrain.hub.stragglers import Stragglers
from distrain.hub.windows import MetricWindow
from distrain.metrics.ranking import Standing, usable
from distrain.metrics.sets import Sets, keyed_means, merge_sets
from distrain.runs import journal
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import PATIENCE, Outcome
from distrain.schedule.progress import Counts, Position

HubEvent = dict[str, Any]  # for whoever watches; its "kind" is progress, predicted, line, event or warning


def _not_reported(metric: str, reported: dict[str, float]) -> str:
    return f"the task reports no {metric} in validation; {suggest(metric, reported)}"


@contextlib.contextmanager
def _skipped_in_an_outage() -> Iterator[None]:
    """Around writes that a later one makes up for."""
    with contextlib.suppress(outages.Outage), outages.without_waiting():
        yield


@dataclass(frozen=True)
class HubBackup:
    """All that another hub needs in order to take over. The history up to its `manifest` is on storage."""

    manifest: Manifest
    pending: dict[int, Manifest]
    score: tuple[int, float | None]
    decided: tuple[int, Decision] | None
    accounted: tuple[float, float]
    lost_work: dict[str, dict[str, int]]
    good: int | None

    @property
    def reports(self) -> int:
        """Those before this index are in it."""
        return self.manifest.hub.reports


class Hub:
    """The hub of one attempt. It is not thread-safe, and it never raises: a problem ends up in `failure`.

    Workers wait for it, so it waits for an object store only when it opens and closes. In between, an outage puts off
    the commits, and a later heartbeat makes up for them.

    One that `replaces` another starts from that one's `backup`, and emits no line of history twice: the first
    `lines_shown` of this attempt have been.
    """

    def __init__(
        self,
        attempt: Attempt,
        emit: Callable[[HubEvent], None],
        replaces: bool = False,
        backup: HubBackup | None = None,
        lines_shown: int = 0,
    ) -> None:
        self._attempt, self._emit, self._workers = attempt, emit, attempt.workers
        self._arrived: dict[int, dict[int, Report]] = {}
        self._next = 0
        self._warned: set[str] = set()
        self._score: tuple[int, float | None] = (0, None)
        self._decided: tuple[int, Decision] | None = None  # the last validation's step, and its decision
        self._broken = False
        self._stragglers = Stragglers()
        self._idle_as = "healing" if attempt.follows_failure else "starting"
        self.decisions: dict[int, Decision] = {}
        self.failure: Outcome | None = None
        self.backup = backup
        self.position = Position(turns={name: Counts() for name in attempt.config.turns})
        self._window, self._epoch, self._standing = MetricWindow(), MetricWindow(), Standing()
        lengths = self._load(attempt.checkpoint.manifest) if attempt.checkpoint else HistoryLengths()
        self._shown = lengths.metrics + lines_shown if replaces else 0
        self._accounted = (attempt.began, self.position.seconds)  # up to this time, which was this on the run's clock
        with self._writing():
            pending: dict[int, Manifest] = {}
            if replaces:
                lengths, pending = self._take_over(backup, lengths)
            self._last_mark = Mark(self.position.copy(), good=backup.good if backup else None)
            self._records = Records(attempt, self.position, lengths, self._warn, backup.lost_work if backup else None)
            self._commits = Commits(self._records, self._warn, self._refresh_now, self._note_unwritable)
            self._commits.pending = pending
            self._records.protect(self._last_mark.good, prune=False)
            history = journal.read(attempt.folder, layout.METRICS) if replaces else ()
            for line in itertools.islice(history, self._shown, None):
                self._emit({"kind": "line", "line": line, "best": False})

    def _load(self, manifest: Manifest) -> HistoryLengths:
        self.position, self._standing = manifest.position.copy(), replace(manifest.hub.standing)
        self._window = MetricWindow.from_state_dict(manifest.hub.window)
        self._epoch = MetricWindow.from_state_dict(manifest.hub.epoch)
        self._score = (manifest.step, manifest.value)
        return manifest.lengths

    def _take_over(
        self, backup: HubBackup | None, lengths: HistoryLengths
    ) -> tuple[HistoryLengths, dict[int, Manifest]]:
        """From the backup or, if the other hub has committed a later one, from the newest checkpoint."""
        pending = {}
        if backup:
            lengths, self._next, pending = self._load(backup.manifest), backup.reports, backup.pending
            self._score, self._decided, self._accounted = backup.score, backup.decided, backup.accounted
        newest, first = next(reversed(store.committed(self._attempt.folder)), None), self._attempt.checkpoint
        if not newest or (first and newest.folder == first.folder):
            return lengths, pending
        committed = newest.manifest.hub.reports
        if committed > self._next:
            lengths, self._next = self._load(newest.manifest), committed
        return lengths, {index: manifest for index, manifest in pending.items() if index >= committed}

    def regroup(self, workers: int, after_failure: bool) -> None:
        """Another group of workers takes over. It will send again all that has not been merged."""
        self._workers, self._arrived, self._stragglers = workers, {}, Stragglers()
        self._idle_as = "healing" if after_failure else "starting"

    def receive(self, report: Report) -> None:
        """Take a report. They may come in any order, and are merged in order, once every worker's is here."""
        if report.index < self._next:
            return
        self._arrived.setdefault(report.index, {})[report.rank] = report
        while self._is_complete(self._arrived.get(self._next, {})):
            index, self._next = self._next, self._next + 1
            reports = [report for _, report in sorted(self._arrived.pop(index).items())]
            if not self._broken:
                with self._writing():
                    self._merge(index, reports)
            if reports[0].asks:
                self.decisions.setdefault(index, Decision({}, None, halt=True))

    def _is_complete(self, reports: dict[int, Report]) -> bool:
        return len(reports) == self._workers or (0 in reports and reports[0].is_alone)

    def saved(self, saved: Saved) -> None:
        """Take one worker's word on its files of a checkpoint."""
        if not self._broken:
            with self._writing():
                self._commits.take(saved)
                self._commits.try_now()

    def beat(self, heartbeat: Heartbeat) -> None:
        """Take worker 0's heartbeat, which moves the progress bar and the stored status."""
        if heartbeat.predicted is not None:
            self._emit({"kind": "predicted", "rows": heartbeat.predicted})
        if not self._broken and self._commits.is_put_off:
            with self._writing():
                self._commits.try_now()
        if heartbeat.position is None or self._broken:
            return
        if heartbeat.position.step > self.position.step:
            self.position = heartbeat.position.copy()
        where = {name: getattr(self.position, name) for name in ("step", "epoch", "rows_seen", "seconds")}
        self._emit({"kind": "progress", **where, "loss": heartbeat.loss, "doing": heartbeat.doing})
        with self._writing(), _skipped_in_an_outage():
            if self._records.refresh(self.position):
                self._back_up()

    def _refresh_now(self) -> None:
        self._records.refresh(self.position, force=True)

    def _back_up(self) -> None:
        """Just after a refresh, which has stored the history."""
        if self._next:
            manifest, pending = self._manifest(self._last_mark), dict(self._commits.pending)
            kept = (self._score, self._decided, self._accounted, self._records.lost, self._last_mark.good)
            self.backup = HubBackup(manifest, pending, *kept)

    def _note_unwritable(self, step: int, why: str) -> None:
        self.failure = self.failure or Outcome.unwritable(self._attempt.folder, f"the checkpoint of step {step}", why)

    def close(self, heartbeat: Heartbeat | None = None) -> None:
        """Write the last status, and close the records. `heartbeat` is that of a worker that raised an exception."""
        if not self._broken:
            with self._writing():
                self._commits.finish()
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
        if position.step >= self.position.step or mark.rejoins:
            self.position = position
        self._last_mark = mark
        self._account(mark, reports)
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
            if not self._decided or self._decided[0] != position.step:  # or the workers were lost before they heard
                self._decided = (position.step, self._merge_validation(mark, [each.valid or {} for each in reports]))
            self.decisions[index] = self._decided[1]
        if mark.saves:
            self._commits.expect(index, self._manifest(mark), mark.alone)
        torn = self._commits.drop_torn() if mark.rejoins else []
        with _skipped_in_an_outage():
            self._records.protect(mark.good, prune=not self._commits.pending)
        self._commits.try_now(is_newest=not torn)
        if mark.rejoins:
            are_best = {each.step: self._records.would_be_among_best(each.value) for each in torn}
            self.decisions[index] = Decision({}, None, torn=are_best)
        if mark.starts:
            with _skipped_in_an_outage():
                self._refresh_now()
                self._back_up()

    def _account(self, mark: Mark, reports: list[Report]) -> None:
        """Notes where the time went. A loop that starts ends a wait, for all the time that the run's clock lacks."""
        records, position = self._records, mark.position
        timed = [each.time for each in reports if each.time]
        waits = [each.means().get("data_seconds", 0) * each.counts().get("data_seconds", 0) for each in timed]
        records.spent = records.spent.plus(data=statistics.fmean(waits or [0.0]), **mark.spent)
        if mark.starts:
            (since, clock), self._accounted = self._accounted, (time.time(), position.seconds)
            records.spent = records.spent.plus(**{self._idle_as: time.time() - since - (position.seconds - clock)})
        if len(reports) == self._workers:
            self._stragglers.add([each.own_time for each in reports], position.step, position.seconds)
        slow = self._stragglers.slow
        if slow and not (records.slow and records.slow.rank == slow.rank):
            self._emit({"kind": "warning", "message": str(slow)})
        records.slow = slow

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
        stop = PATIENCE if self._standing.out_of_patience(rule.patience) else ""
        return Decision(metrics, value, stop, totals=sets)

    def _write(self, line: dict[str, Any], best: bool = False) -> None:
        for name in self._attempt.config.derived.keys() & line["metrics"].keys():
            self._warn(f"derived.{name} hides the task's own metric of that name; rename one of them")
        line["metrics"] = with_derived(line["metrics"], self._attempt.config.derived)
        self._records.metrics.append(line)
        if self._records.metrics.lines > self._shown:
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
            workers=self._workers,
            position=mark.position.copy(),
            lengths=self._records.lengths(),
            hub=HubState(self._window.state_dict(), self._epoch.state_dict(), replace(self._standing), self._next),
        )
