"""Warm workers that see a run through to its end, whatever dies on the way."""

import time
from collections.abc import Callable
from typing import Protocol

from distrain import layout
from distrain.checkpoint import store
from distrain.config.sections.cluster import Cluster
from distrain.console.formatting import counted
from distrain.errors import RunFailed
from distrain.hub.watcher import Watcher
from distrain.ray import internals
from distrain.ray.cluster.autoscaler import AutoscalerRequest
from distrain.ray.cluster.resources import Demand
from distrain.ray.workers.worker_group import Lost, Steer, WorkerGroup
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.trackers import tracked

SURVEY_SECONDS = 2.0
SETTLE_SECONDS = 5.0  # new room must last this long before a run restarts to grow into it


class Neighbours(Protocol):
    """Other pools of the same driver, which may be holding the room that this one needs."""

    def spare(self) -> tuple[Cluster, WorkerGroup] | None: ...

    def any_at_work(self) -> bool: ...


class Supervisor:
    def __init__(self, cluster: Cluster, demand: Demand, neighbours: Neighbours | None = None) -> None:
        self._cluster, self._demand, self._neighbours = cluster, demand, neighbours
        self._crew: WorkerGroup | None = None
        self._dismissed: list[WorkerGroup] = []
        self._surveyed, self._wish = 0.0, AutoscalerRequest()
        self._roomy_since: float | None = None
        self._reason = ""

    def train(self, run: OwnedRun, watcher: Watcher, halt: Callable[[], bool], steer: Steer | None = None) -> Outcome:
        """Once `halt` is true, the run saves and ends as interrupted."""
        failures, self._reason, watcher = 0, "", tracked(watcher)
        while crew := self._muster(watcher, halt):
            attempt = run.attempt(crew.size, self._demand.most, self._reason)
            self._reason, self._roomy_since = "", None
            try:
                with watcher.showing(attempt, "cuda" if "GPU" in self._demand.bundle else "cpu"):
                    outcome = crew.work(attempt, watcher.emit, lambda: self._should_halt(crew, watcher, halt), steer)
                    watcher.emit({"kind": "ended", "status": outcome.status})
            except Lost as lost:
                crew.sound, self._reason = False, str(lost)
                saved = store.committed(run.folder)
                advanced = saved and saved[-1] != attempt.checkpoint
                failures, allowed = 1 if advanced else failures + 1, run.config.cluster.max_failures
                if halt() or failures > allowed or not crew.revive():
                    self.rest()
                if halt():
                    break
                if failures > allowed:
                    return Outcome.failure(RunFailed(_giving_up(lost, failures)))
                watcher.warn(f"{lost}; restarting from the last checkpoint (failure {failures} of {allowed} allowed)")
                continue
            except BaseException:
                crew.sound = False
                raise
            if not crew.sound or self._reason:
                self.rest()
            if outcome.status != "interrupted" or not self._reason:
                return outcome
            failures = 0
        return Outcome("interrupted")

    def warm_up(self) -> None:
        """Start the workers ahead of their first run. There must be room for them."""
        self._crew = WorkerGroup(self._demand, self._demand.most)

    @property
    def is_warm(self) -> bool:
        return self._crew is not None

    def hand_over(self) -> tuple[Cluster, WorkerGroup] | None:
        crew, self._crew = self._crew, None
        return (self._cluster, crew) if crew else None

    def abort(self) -> None:
        """From any thread: kill the workers, without saving."""
        if crew := self._crew:
            crew.sound = False
            crew.dismiss()

    def suit(self, cluster: Cluster) -> None:
        """The next run may want other workers than the last, when a sweep searches a `cluster` setting."""
        if cluster != self._cluster:
            demand = Demand.of(cluster)
            demand.check()
            self.rest()
            self._cluster, self._demand = cluster, demand

    def rest(self) -> None:
        """Let the workers go. The next run gets fresh ones."""
        self._wish.drop()
        if crew := self._crew:
            self._crew = None
            self._dismiss(crew)

    def close(self) -> None:
        self.rest()
        for crew in self._dismissed:
            crew.wait(30)

    def _muster(self, watcher: Watcher, halt: Callable[[], bool]) -> WorkerGroup | None:
        if not self._crew and not halt() and self._dismissed and self._demand.least < self._demand.most:
            self._demand.await_vacancy((member.node for member in self._dismissed[-1].members.values()), 30)
        while not self._crew and not halt():
            try:
                if size := self._demand.wait_for_room(watcher.warn, lambda: halt() or self._borrow()):
                    self._crew = WorkerGroup(self._demand, size)
            except RunFailed:
                if not (self._neighbours and self._neighbours.any_at_work()):
                    raise
        return None if halt() else self._crew

    def _borrow(self) -> bool:
        """With no room, take over a neighbour's idle workers or, if they are of another kind, let them go."""
        if self._neighbours and self._demand.room() < self._demand.least and (spare := self._neighbours.spare()):
            if spare[0] == self._cluster:
                self._crew = spare[1]
            else:
                self._dismiss(spare[1])
        return self._crew is not None

    def _dismiss(self, crew: WorkerGroup) -> None:
        self._dismissed = [*(earlier for earlier in self._dismissed if not earlier.wait(0)), crew]
        crew.dismiss()

    def _should_halt(self, crew: WorkerGroup, watcher: Watcher, halt: Callable[[], bool]) -> bool:
        if not halt() and time.monotonic() - self._surveyed >= SURVEY_SECONDS:
            self._surveyed = time.monotonic()
            self._reason = self._reason_to_move(crew)
            if self._reason:
                watcher.warn(f"{self._reason}; finishing this step, saving and restarting")
        return halt() or bool(self._reason)

    def _reason_to_move(self, crew: WorkerGroup) -> str:
        leaving = internals.draining_nodes()
        if hosts := sorted({member.host for member in crew.members.values() if member.node in leaving}):
            return f"{', '.join(hosts)} had notice to drain"
        if not len(crew.members) == crew.size < self._demand.most:
            return ""
        room = min(self._demand.room(member.node for member in crew.members.values()), self._demand.most)
        self._wish.renew(self._demand, crew.size, room)
        self._roomy_since = (self._roomy_since or time.monotonic()) if room > crew.size else None
        lasted = self._roomy_since and time.monotonic() - self._roomy_since >= SETTLE_SECONDS
        return f"there is now room for {counted(room, 'worker')}" if lasted else ""


def _giving_up(lost: Lost, failures: int) -> str:
    return (
        f"{lost}\nThat makes {counted(failures, 'failure')} in a row with no new checkpoint, more than "
        f"cluster.max_failures. If a worker ran out of memory, lower micro_batch_size. See also {layout.RAY_LOG}."
    )
