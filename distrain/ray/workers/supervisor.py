"""Sees a run through to its end on Ray, whatever dies on the way. What to do is decided in `restart_policy`."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from distrain.checkpoint import store
from distrain.config.sections.cluster import Cluster
from distrain.errors import RunFailed
from distrain.hub.watcher import Watcher
from distrain.predictions import parts
from distrain.ray.cluster.resources import Demand
from distrain.ray.internals.core import draining_nodes
from distrain.ray.workers.restart_policy import End, Restart, RestartPolicy
from distrain.ray.workers.running_attempt import OnValidation, RunningAttempt, WorkersLost
from distrain.ray.workers.worker_group import WorkerGroup
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.trackers import tracked

CLUSTER_POLL_SECONDS = 2.0

Halt = Callable[[], bool]


class IdleGroup(NamedTuple):
    """A worker group that has no run, and the settings that it was started with."""

    group: WorkerGroup
    cluster: Cluster


class Siblings(Protocol):
    """The driver's other supervisors, whose workers may hold the resources that this one needs."""

    def take_idle_group(self) -> IdleGroup | None: ...

    def any_has_workers(self) -> bool: ...


def _predicted_parts(attempt: Attempt) -> list[parts.Stretch]:
    """They are to a prediction what checkpoints are to a run."""
    predicting = attempt.evaluating and attempt.evaluating.predicting
    return parts.written(predicting.parts) if predicting else []


class Supervisor:
    """The owner of one worker group at a time. It keeps the workers between runs, so that a sweep can reuse them."""

    def __init__(self, cluster: Cluster, demand: Demand, siblings: Siblings | None = None) -> None:
        self._cluster, self._demand, self._siblings = cluster, demand, siblings
        self._group: WorkerGroup | None = None
        self._vacated: list[str] = []  # the node of each worker that was last shut down
        self._lost_at: float | None = None
        self._cluster_polled_at = 0.0

    def train(self, run: OwnedRun, watcher: Watcher, halt: Halt, on_validation: OnValidation | None = None) -> Outcome:
        """Runs attempts until the run ends. Once `halt` is true, the run saves and ends as interrupted."""
        watcher, self._lost_at = tracked(watcher), None
        policy = RestartPolicy(run.config.cluster.max_failures)
        while group := self._acquire(watcher, halt):
            action = self._run_attempt(run, group, policy, watcher, halt, on_validation)
            if isinstance(action, End) and action.outcome.damage:
                run.note_damage(action.outcome.damage)
                continue
            if isinstance(action, End):
                if not action.keep_workers:
                    self.release()
                return action.outcome
            if not action.in_place:
                self.release()
            if action.warning:
                watcher.warn(action.warning)
        return Outcome("interrupted")

    def _run_attempt(
        self,
        run: OwnedRun,
        group: WorkerGroup,
        policy: RestartPolicy,
        watcher: Watcher,
        halt: Halt,
        on_validation: OnValidation | None,
    ) -> Restart | End:
        def should_halt() -> bool:
            if halt():
                return True
            self._poll_cluster(group, policy)
            if policy.planned_restart:
                watcher.warn(f"{policy.planned_restart}; finishing this step, saving and restarting")
            return bool(policy.planned_restart)

        attempt = run.attempt(group.size, self._demand.max_workers, policy.restart_reason, self._lost_at)
        policy.begin()
        self._lost_at = None
        running = RunningAttempt(group, attempt, policy, watcher, should_halt, on_validation, run.note_regrouping)
        predicted = _predicted_parts(attempt)
        try:
            with watcher.showing(attempt, "cuda" if "GPU" in self._demand.bundle else "cpu"):
                outcome = running.run()
                watcher.emit({"kind": "ended", "status": outcome.status})
        except WorkersLost as lost:
            self._lost_at = lost.since
            checkpoints = store.committed(run.folder)
            saved = bool(checkpoints) and checkpoints[-1] != attempt.checkpoint
            saved = saved or _predicted_parts(attempt) != predicted
            replaceable = lost.keeps_survivors and not halt() and group.can_restart()
            return policy.after_loss(str(lost), saved=saved, halted=halt(), replaceable=replaceable)
        except BaseException:
            self.release()
            raise
        return policy.after_outcome(outcome, healthy=group.is_healthy)

    def _poll_cluster(self, group: WorkerGroup, policy: RestartPolicy) -> None:
        """Now and then, tells the policy of hosts that are leaving."""
        if time.monotonic() - self._cluster_polled_at < CLUSTER_POLL_SECONDS:
            return
        self._cluster_polled_at = time.monotonic()
        draining, infos = draining_nodes(), [each.info for each in group.members if each.info and not each.lost]
        if hosts := {info.host for info in infos if info.node in draining}:
            policy.on_drain(hosts)
        for spare in (each for each in group.others if each.info and each.info.node in draining):
            spare.lose("had notice to drain")

    def _acquire(self, watcher: Watcher, halt: Halt) -> WorkerGroup | None:
        """The present group, or a new one as soon as there are resources for it. None once `halt` is true."""
        if not self._group and self._demand.is_elastic and not halt():
            self._demand.wait_until_freed(self._vacated, 30)  # or the new group would be too small
        while not self._group and not halt():
            try:
                if size := self._demand.wait_for_resources(watcher.warn, lambda: halt() or self._borrow()):
                    self._group = WorkerGroup(self._demand, size)
            except RunFailed:
                siblings_may_free_some = self._siblings is not None and self._siblings.any_has_workers()
                if not siblings_may_free_some:
                    raise
        return self._group if self._group and self._group.assemble(halt) else None

    def _borrow(self) -> bool:
        """If no group fits, takes over a sibling's idle one, or shuts that down if it is of another kind.

        Returns whether this supervisor now has workers.
        """
        if not self._siblings or self._demand.available() >= self._demand.min_workers:
            return False
        if idle := self._siblings.take_idle_group():
            if idle.cluster == self._cluster:
                self._group = idle.group
            else:
                idle.group.shutdown()
        return self.has_workers

    @property
    def has_workers(self) -> bool:
        return self._group is not None

    def start_workers(self) -> None:
        """Starts a group ahead of its first run. The resources for it must be free."""
        self._group = WorkerGroup(self._demand, self._demand.max_workers)

    def hand_over(self) -> IdleGroup | None:
        group, self._group = self._group, None
        return IdleGroup(group, self._cluster) if group else None

    def reconfigure(self, cluster: Cluster) -> None:
        """Prepares for a run with these settings, which differ from the last's if a sweep searches one of them."""
        if cluster != self._cluster:
            demand = Demand.of(cluster)
            demand.check()
            self.release()
            self._cluster, self._demand = cluster, demand

    def release(self) -> None:
        """Shuts the workers down. The next attempt gets new ones."""
        if group := self._group:
            self._group, self._vacated = None, group.pool.nodes
            group.shutdown()

    def abort(self) -> None:
        """Kills the workers, without saving. Any thread may call it."""
        if group := self._group:
            group.shutdown()
