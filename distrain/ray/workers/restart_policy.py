"""When a run heals, restarts or ends: a state machine on plain values, with no Ray and no clock.

| What happens | What follows |
|---|---|
| A worker or the hub dies, freezes or is stuck | The others stop, and go on with a new one |
| A device or a collective fails | The same |
| The survivors lack something, as in a sharded run | They stay up, and all go on from the last checkpoint |
| A replacement finds no room, or cannot join | The survivors save, and a new group goes on |
| That happens more than `max_failures` times with no progress | The run fails |
| A worker raises an exception | The run fails, as it would only raise again |
| A host is being drained | The workers save, and a new group goes on. This is no failure |
| The run is told to halt | It ends as interrupted |

The supervisor and the running attempt tell the policy what they observe, and do what it returns.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from distrain import layout
from distrain.console.formatting import counted
from distrain.errors import RunFailed
from distrain.runs.outcome import Outcome

GRACE_SECONDS = 3.0  # after a worker has raised, worker 0 gets this long to finish a checkpoint

T = TypeVar("T")


class Exit(Enum):
    """How a worker left an attempt, if it lived to say so."""

    RETURNED = auto()
    RAISED = auto()
    LOST_PEER = auto()  # a collective failed, most often because another worker is gone
    DEVICE_FAULT = auto()  # its GPU failed, which a new process may well get past
    CANNOT_HEAL = auto()  # the survivors do not hold all that the run needs
    CANNOT_JOIN = auto()  # it raised while it was taking over from the last group


@dataclass(frozen=True)
class GroupStatus:
    """What is known of the workers during an attempt."""

    workers: int
    exits: Mapping[int, Exit] = field(default_factory=dict)  # by rank, in the order of their arrival
    all_started: bool = True
    halting: bool = False  # they have been asked to save and return
    hung: bool = False  # the watchdog has seen no progress
    broken: bool = False  # a worker or the hub is lost


class Verdict(Enum):
    """The state of an attempt."""

    RUNNING = auto()
    RETURNED = auto()  # every worker has returned its outcome
    RAISED = auto()  # a worker's exception is the outcome
    CANCELLED = auto()  # halted while starting, with nothing to save
    LOST = auto()  # a worker or a host is dead or hangs, or a device has failed


@dataclass(frozen=True)
class Restart:
    """The run goes on from its last checkpoint. `in_place` keeps the workers that are left, which is quicker."""

    in_place: bool
    warning: str = ""


@dataclass(frozen=True)
class End:
    """The run is over. Workers that are kept can take a sweep's next trial."""

    outcome: Outcome
    keep_workers: bool = False


def fill_ranks(present: Sequence[T | None], ready: Sequence[T], fewest: int) -> list[T] | None:
    """The next members, by rank, or None if they would be too few. `present` has None for each one that was lost.

    Survivors keep their ranks if enough others are `ready`, and else their order.
    """
    waiting = iter(ready)
    filled = (next(waiting, None) if member is None else member for member in present)
    members = [member for member in filled if member is not None]
    return members if len(members) >= fewest else None


class RestartPolicy:
    """The decisions for one run. An attempt has one `begin`, any number of `on_` calls, and then one `after_` call."""

    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures = 0  # restarts in a row, with no new checkpoint
        self._breaks, self._furthest_break = 0, -1  # in a row, with no step between them
        self._raised_at: float | None = None
        self._must_move = False
        self.planned_restart = ""  # why healthy workers should save and return, once they should
        self.restart_reason = ""  # why the last attempt was followed by another

    def begin(self) -> None:
        self._raised_at, self.planned_restart, self._must_move = None, "", False
        self._breaks, self._furthest_break = 0, -1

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
        if first_error or status.hung or status.broken:
            return Verdict.LOST
        return Verdict.RETURNED if len(status.exits) == status.workers else Verdict.RUNNING

    def may_heal(self, step: int) -> bool:
        """A group has broken up after `step` steps."""
        self._breaks = 1 if step > self._furthest_break else self._breaks + 1
        self._furthest_break = max(step, self._furthest_break)
        return self._breaks <= self._max_failures

    def on_drain(self, hosts: Collection[str]) -> None:
        """These hosts have workers, and have had notice to go."""
        self.planned_restart = f"{', '.join(sorted(hosts))} had notice to drain"
        self._must_move = True

    def on_room(self, workers: int) -> None:
        """More workers are ready, for a run that can take them in only from a checkpoint."""
        self.planned_restart = self.planned_restart or f"there is now room for {counted(workers, 'worker')}"

    def after_outcome(self, outcome: Outcome, *, healthy: bool) -> Restart | End:
        """The attempt has ended with an outcome. `healthy` is whether its workers could take another."""
        if self.planned_restart and outcome.status == "interrupted":
            self._failures, self.restart_reason = 0, self.planned_restart
            return Restart(in_place=not self._must_move)
        return End(outcome, keep_workers=healthy and not self._must_move)

    def after_loss(self, cause: str, *, saved: bool, halted: bool, replaceable: bool) -> Restart | End:
        """The attempt's workers were lost.

        `saved` is whether it left a new checkpoint, and `replaceable` whether new workers could start where they were.
        """
        self._failures = 1 if saved else self._failures + 1
        if halted:
            return End(Outcome("interrupted"))
        if (failures := max(self._failures, self._breaks)) > self._max_failures:
            message = (
                f"{cause}\nThat makes {counted(failures, 'failure')} in a row with no progress, more than "
                "cluster.max_failures. If a worker ran out of memory, lower micro_batch_size. "
                f"See also {layout.RAY_LOG}."
            )
            return End(Outcome.failure(RunFailed(message)))
        self.restart_reason = cause
        count = f"failure {self._failures} of {self._max_failures} allowed"
        warning = f"{cause}; restarting from the last checkpoint ({count})"
        return Restart(in_place=replaceable and not self._must_move, warning=warning)
