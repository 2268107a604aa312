"""When a run's workers are restarted, and when the run ends: a state machine on plain values, with no Ray and no clock.

| What happens | What follows |
|---|---|
| A worker or the hub dies, or hangs | A restart from the last checkpoint: in place if every host still answers |
| A worker's device or collective fails | The same |
| That happens more than `max_failures` times with no new checkpoint | The run fails |
| A worker raises an exception | The run fails, as it would only raise again |
| A host is being drained, or more workers fit | The workers save, and a new group goes on. This is no failure |
| The run is told to halt | It ends as interrupted |

The supervisor and the worker group tell the policy what they observe, and do what it returns.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from distrain import layout
from distrain.console.formatting import counted
from distrain.errors import RunFailed
from distrain.runs.outcome import Outcome

GRACE_SECONDS = 3.0  # after a worker has raised, worker 0 gets this long to finish a checkpoint
SETTLE_SECONDS = 5.0  # new resources must last this long before a run restarts to use them


class Exit(Enum):
    """How a worker left an attempt, if it lived to say so."""

    RETURNED = auto()
    RAISED = auto()
    LOST_PEER = auto()  # a collective failed, most often because another worker is gone
    DEVICE_FAULT = auto()  # its GPU failed, which a new process may well get past


@dataclass(frozen=True)
class GroupStatus:
    """What is known of the workers during an attempt."""

    exits: Mapping[int, Exit] = field(default_factory=dict)  # by rank, in the order of their arrival
    all_started: bool = True
    halting: bool = False  # they have been asked to save and return
    hung: bool = False  # the watchdog has seen no progress
    broken: bool = False  # Ray Train has found a dead worker, or has itself ended


class Verdict(Enum):
    """The state of an attempt."""

    RUNNING = auto()
    RETURNED = auto()  # every worker has returned its outcome
    RAISED = auto()  # a worker's exception is the outcome
    CANCELLED = auto()  # halted while starting, with nothing to save
    LOST = auto()  # a worker or a host is dead or hangs, or a device has failed


@dataclass(frozen=True)
class Restart:
    """The run goes on from its last checkpoint. `in_place` keeps the group's reservation, which is quicker."""

    in_place: bool
    warning: str = ""


@dataclass(frozen=True)
class End:
    """The run is over. Workers that are kept can take a sweep's next trial."""

    outcome: Outcome
    keep_workers: bool = False


class RestartPolicy:
    """The decisions for one run. An attempt has one `begin`, any number of `on_` calls, and then one `after_` call."""

    def __init__(self, max_failures: int, max_workers: int) -> None:
        self._max_failures, self._max_workers = max_failures, max_workers
        self._failures = 0  # in a row, with no new checkpoint
        self._workers = 0
        self._raised_at: float | None = None
        self._more_fit_since: float | None = None
        self.planned_restart = ""  # why healthy workers should save and return, once they should
        self.restart_reason = ""  # why the last attempt was followed by another

    def begin(self, workers: int) -> None:
        self._workers = workers
        self._raised_at = self._more_fit_since = None
        self.planned_restart = ""

    def on_status(self, status: GroupStatus, now: float) -> Verdict:
        if status.halting and not status.all_started:
            return Verdict.CANCELLED
        # Only the first is a cause: one worker's exception breaks the collectives of the others.
        first_error = next((each for each in status.exits.values() if each is not Exit.RETURNED), None)
        if first_error is Exit.RAISED:
            if self._raised_at is None:
                self._raised_at = now
            may_be_saving = 0 not in status.exits and now - self._raised_at <= GRACE_SECONDS
            return Verdict.RUNNING if may_be_saving else Verdict.RAISED
        if first_error in (Exit.LOST_PEER, Exit.DEVICE_FAULT) or status.hung or status.broken:
            return Verdict.LOST
        return Verdict.RETURNED if len(status.exits) == self._workers else Verdict.RUNNING

    def on_drain(self, hosts: Collection[str]) -> None:
        """These hosts have workers, and have had notice to go."""
        self.planned_restart = f"{', '.join(sorted(hosts))} had notice to drain"

    def on_capacity(self, workers_that_fit: int, now: float) -> None:
        """The present workers count among those that fit."""
        possible = min(workers_that_fit, self._max_workers)
        if possible <= self._workers:
            self._more_fit_since = None
        elif self._more_fit_since is None:
            self._more_fit_since = now
        elif now - self._more_fit_since >= SETTLE_SECONDS:
            self.planned_restart = f"there is now room for {counted(possible, 'worker')}"

    def after_outcome(self, outcome: Outcome, *, healthy: bool) -> Restart | End:
        """The attempt has ended with an outcome. `healthy` is whether its workers could take another."""
        if self.planned_restart and outcome.status == "interrupted":
            self._failures, self.restart_reason = 0, self.planned_restart
            return Restart(in_place=False)
        return End(outcome, keep_workers=healthy and not self.planned_restart)

    def after_loss(self, cause: str, *, saved: bool, halted: bool, replaceable: bool) -> Restart | End:
        """The attempt's workers were lost.

        `saved` is whether it left a new checkpoint, and `replaceable` whether new workers could start where they were.
        """
        self._failures = 1 if saved else self._failures + 1
        if halted:
            return End(Outcome("interrupted"))
        if self._failures > self._max_failures:
            message = (
                f"{cause}\nThat makes {counted(self._failures, 'failure')} in a row with no new checkpoint, more than "
                "cluster.max_failures. If a worker ran out of memory, lower micro_batch_size. "
                f"See also {layout.RAY_LOG}."
            )
            return End(Outcome.failure(RunFailed(message)))
        self.restart_reason = cause
        count = f"failure {self._failures} of {self._max_failures} allowed"
        return Restart(in_place=replaceable, warning=f"{cause}; restarting from the last checkpoint ({count})")
