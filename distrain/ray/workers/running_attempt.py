"""Sees one attempt through on a group of workers, healing it in place and letting more workers in as it goes."""

import time
from collections.abc import Callable

from distrain.console.formatting import counted, duration
from distrain.hub.messages import Decision
from distrain.hub.watcher import Watcher
from distrain.ray.upload.packed_attempt import PackedAttempt
from distrain.ray.workers.hub_actor import PendingValidation
from distrain.ray.workers.orders import Duty
from distrain.ray.workers.restart_policy import Exit, GroupStatus, RestartPolicy, Verdict, fill_ranks
from distrain.ray.workers.worker_group import MAX_NAMED, WorkerGroup
from distrain.ray.workers.worker_handle import WorkerHandle
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import INTERRUPTED, REGROUPING, Outcome

# How long members that make no progress get to leave a broken group, if they have state worth waiting for, and if not.
LEAVING_SECONDS, LEAVING_IN_VAIN_SECONDS = 60.0, 10.0
# How long survivors wait for room for a replacement before they save: if hosts may be on their way, and if not.
ROOM_SECONDS, UNLIKELY_ROOM_SECONDS = 600.0, 120.0
SPARE_SECONDS = 30.0  # before it is said that a spare has found no room

OnValidation = Callable[[PendingValidation], Decision | None]


class WorkersLost(Exception):
    """The attempt cannot go on, and another may well succeed. Its last progress was at the time `since`.

    Unless it `keeps_survivors`, that one needs new workers.
    """

    def __init__(self, cause: str, since: float, keeps_survivors: bool = True) -> None:
        super().__init__(cause)
        self.since, self.keeps_survivors = since, keeps_survivors


class RunningAttempt:
    """`halt` is called until it is true, and `on_validation` until it returns a decision for the validation at hand.

    `on_regrouping` is told the step, the number of workers and the reason, whenever other workers have taken over.
    """

    def __init__(
        self,
        group: WorkerGroup,
        attempt: Attempt,
        policy: RestartPolicy,
        watcher: Watcher,
        halt: Callable[[], bool],
        on_validation: OnValidation | None,
        on_regrouping: Callable[[int, int, str], None],
    ) -> None:
        self._group, self._hub, self._attempt, self._policy = group, group.hub, attempt, policy
        self._watcher, self._halt = watcher, halt
        self._on_validation, self._on_regrouping = on_validation, on_regrouping
        self._can_heal = not (attempt.evaluating or attempt.config.shard)
        self._halting = self._is_growing = self._has_warned_of_spares = False
        self._unrecorded = ""  # why the present generation has taken over, until it has gone on
        self._cause = ""
        self._progress = (-1, time.time())
        self._began = time.monotonic()

    def run(self) -> Outcome:
        """Raises `WorkersLost` if it cannot be healed."""
        group = self._group
        self._hub.open(self._attempt, self._on_validation is not None, self._watcher.emit)
        group.begin_job(PackedAttempt.pack(self._attempt))
        group.send(Duty.START)
        try:
            while True:
                verdict = self._watch()
                if verdict is Verdict.LOST:
                    self._heal()
                elif verdict is Verdict.RETURNED and group.results[0].outcome == REGROUPING:
                    self._grow()
                elif outcome := self._conclude(verdict):
                    return outcome
        except WorkersLost:
            self._hub.finish()
            raise

    # While all is well

    def _watch(self) -> Verdict:
        group, verdict = self._group, Verdict.RUNNING
        self._is_growing, answered = False, None
        if self._halting:
            self._hub.call("instruct", halt=True)
        while verdict is Verdict.RUNNING:
            undecided = self._hub.status.validation
            if undecided and undecided.index != answered and self._on_validation:
                group.wait(seconds=0)  # on_validation does its own waiting
                if decision := self._on_validation(undecided):
                    self._hub.call("answer", answered := undecided.index, decision)
            else:
                group.wait()
            self._note_progress()
            if not self._halting and self._halt():
                self._halting = True
                self._hub.call("instruct", halt=True)
            verdict = self._policy.on_status(self._status(), time.monotonic())
            if verdict is Verdict.RUNNING:
                self._tend_others()
        return verdict

    def _status(self) -> GroupStatus:
        group = self._group
        is_missing = any(each.lost and rank not in group.results for rank, each in enumerate(group.members))
        return GroupStatus(
            workers=group.size,
            exits={rank: result.exit for rank, result in group.results.items()},
            all_started=all(worker.started for worker in group.members),
            halting=self._halting,
            hung=self._hub.status.culprits is not None,
            broken=is_missing or bool(self._hub.lost) or group.is_shut_down,
        )

    def _note_progress(self) -> None:
        status = self._hub.status
        if status.step > self._progress[0]:
            self._progress = (status.step, time.time())
        self._record_regrouping()

    def _record_regrouping(self) -> None:
        status = self._hub.status
        if self._unrecorded and status.rejoined is not None:
            self._watcher.warn(f"going on from step {status.rejoined:,} with {counted(self._group.size, 'worker')}")
            self._on_regrouping(status.rejoined, self._group.size, self._unrecorded)
            self._unrecorded = ""

    def _tend_others(self) -> None:
        """Keeps the spares ready, and lets in those that an elastic run lacks."""
        group, demand = self._group, self._group.demand
        if demand.places == demand.min_workers or self._halting or not all(each.started for each in group.members):
            return
        if not any(worker.lost for worker in group.members):
            group.pool.replace_lost()
        group.pool.ask_for_more()
        ready = group.prepare_others() if self._can_heal else [each for each in group.others if each.fit]
        is_complete = len(ready) == sum(each.fit or not each.started for each in group.others)
        if ready and is_complete and group.size < demand.max_workers and not self._is_growing:
            self._is_growing = True
            if self._can_heal:
                self._hub.call("instruct", regroup=True)
            else:
                self._policy.on_room(min(group.size + len(ready), demand.max_workers))
        lacks_spares = group.size == demand.max_workers and len(group.pool.placed) < demand.places
        if lacks_spares and not self._has_warned_of_spares and time.monotonic() - self._began > SPARE_SECONDS:
            self._has_warned_of_spares = True
            self._watcher.warn(f"cluster.spares: there is room for {len(group.others)} of {demand.spares} so far")

    def _grow(self) -> None:
        group = self._group
        members = [*group.members, *group.prepare_others()][: group.demand.max_workers]
        self._unrecorded = self._cause = f"there is now room for {counted(len(members), 'worker')}"
        self._watcher.warn(self._unrecorded)
        group.send(Duty.TAKE_OVER, members)

    def _conclude(self, verdict: Verdict) -> Outcome | None:
        """None if the last records were lost with a worker or the hub, and the run has been healed."""
        group = self._group
        if verdict is Verdict.RETURNED:
            self._hub.catch_up()
            self._note_progress()
            if self._hub.lost:
                self._heal()
                return None
            failure = self._hub.finish()
            if self._hub.lost:
                raise WorkersLost(self._hub.lost, self._progress[1])
            group.end_job()
            return failure or group.results[0].outcome
        group.is_healthy = False
        if verdict is Verdict.CANCELLED:
            outcome = self._hub.finish() or INTERRUPTED
        else:
            crash = next(result for result in group.results.values() if result.exit is Exit.RAISED)
            self._hub.finish(crash.heartbeat)
            outcome = crash.outcome
        self._record_regrouping()
        return outcome

    # After a loss

    def _heal(self) -> None:
        """Begins the next generation, or raises `WorkersLost`."""
        group = self._group
        cause = self._stop_members()
        if self._unrecorded:  # this generation may have gone on since the last poll
            self._hub.catch_up()
            self._record_regrouping()
        exits = {result.exit: result.outcome.reason for result in reversed(group.results.values())}
        if Exit.CANNOT_HEAL in exits:
            raise self._lost(f"{self._cause}, and the others could not go on alone: {exits[Exit.CANNOT_HEAL]}")
        if Exit.CANNOT_JOIN in exits:
            self._save_and_give_up(f"{self._cause}, and a worker could not join the others: {exits[Exit.CANNOT_JOIN]}")
        self._cause = cause
        if not (self._can_heal and (survivors := self._survivors())):
            raise self._lost(cause)
        if not self._policy.may_heal(self._hub.status.step):
            self._save_and_give_up(cause)
        self._watcher.warn(f"{cause}; the others keep their state")
        members = self._wait_for_members()
        if any(worker.lost for worker in survivors):  # more have gone meanwhile
            self._watcher.warn(cause := self._describe_loss(None))
        self._unrecorded = "; ".join(filter(None, [self._unrecorded, cause]))
        if self._hub.lost:
            self._hub.replace()
        group.send(Duty.TAKE_OVER, members, after_failure=True)

    def _lost(self, cause: str, keeps_survivors: bool = True) -> WorkersLost:
        return WorkersLost(cause, self._progress[1], keeps_survivors)

    def _survivors(self) -> list[WorkerHandle]:
        return [worker for worker in self._group.members if not worker.lost]

    def _stop_members(self) -> str:
        """Returns once every member has left the group or is lost. Says what went wrong."""
        group, culprits = self._group, self._hub.status.culprits
        if group.is_shut_down:
            raise self._lost("the workers were shut down", keeps_survivors=False)
        hang = "" if culprits is None else f"no progress for {duration(self._attempt.config.cluster.hang_timeout)}: "
        self._kill_stuck(culprits or {})
        first = next((rank for rank, result in group.results.items() if result.exit is not Exit.RETURNED), None)
        patience = LEAVING_SECONDS if self._can_heal and not hang else LEAVING_IN_VAIN_SECONDS
        self._lose_faulty_devices()
        group.pool.replace_lost()
        answering = LEAVING_IN_VAIN_SECONDS if hang else self._attempt.config.cluster.hang_timeout
        group.break_up(answering)
        began = repeated = time.monotonic()
        while busy := group.busy():
            now = time.monotonic()
            quiet = now - began if self._hub.lost else min(now - began, self._hub.status.quiet_seconds or now - began)
            if quiet > patience or group.is_shut_down:
                self._kill_stuck(dict.fromkeys(busy, "in a backward pass or a collective"))
            elif now - repeated > 1:  # for one that had not yet begun on its order
                repeated = now
                group.break_up(answering)
            group.wait()
        self._lose_faulty_devices()
        group.pool.replace_lost()
        return hang + self._describe_loss(first)

    def _kill_stuck(self, where: dict[int, str]) -> None:
        group = self._group
        for rank, stack in group.stacks(where).items() if where else ():
            self._watcher.warn(f"{group.name(rank)} is stuck here, with the innermost call first:\n{stack}")
        for rank, doing in where.items():
            group.members[rank].lose(f"is stuck ({doing})")

    def _lose_faulty_devices(self) -> None:
        for rank, result in self._group.results.items():
            if result.exit is Exit.DEVICE_FAULT:
                self._group.members[rank].lose(f"has lost its device: {result.outcome.reason}")

    def _describe_loss(self, first_to_raise: int | None) -> str:
        group = self._group
        lost = [f"{group.name(rank)} {each.lost}" for rank, each in enumerate(group.members) if each.lost]
        if len(lost) > MAX_NAMED:
            lost[MAX_NAMED:] = [f"so it is with {len(lost) - MAX_NAMED} more"]
        if causes := [*lost, *filter(None, [self._hub.lost])]:
            return "; ".join(causes)
        if first_to_raise is None:
            return "all workers were waiting for each other"
        return f"{group.name(first_to_raise)} raised {group.results[first_to_raise].outcome.reason}"

    def _wait_for_members(self) -> list[WorkerHandle]:
        """Those of the next generation. If they do not come, the survivors save, and this raises `WorkersLost`."""
        group, demand = self._group, self._group.demand
        limit = min(demand.wait or ROOM_SECONDS, ROOM_SECONDS if demand.expects_hosts() else UNLIKELY_ROOM_SECONDS)
        began = time.monotonic()
        while True:
            if not self._survivors():
                raise self._lost(self._cause)
            present = [None if worker.lost else worker for worker in group.members]
            ready = [worker for worker in group.others if worker.started]
            ready.sort(key=lambda worker: (not worker.fit, not worker.ready_for))
            if members := fill_ranks(present, ready, demand.min_workers):
                return members
            has_room = len(group.pool.placed) >= demand.min_workers
            if self._halting or self._halt():
                self._save_and_give_up(self._cause)
            if not has_room and time.monotonic() - began > limit:
                self._save_and_give_up(f"{self._cause}, and there was no room for another within {duration(limit)}")
            group.wait()
            if any(not each.started for each in group.pool.replace_lost()) and not self._policy.may_heal(0):
                self._save_and_give_up(f"{self._cause}, and its replacements died as they started")

    def _save_and_give_up(self, cause: str) -> None:
        """Raises `WorkersLost`, once the survivors have tried to write a checkpoint."""
        group = self._group
        refused = [group.members[rank] for rank, result in group.results.items() if result.exit is Exit.CANNOT_JOIN]
        if savers := [worker for worker in self._survivors() if worker not in refused]:
            self._watcher.warn(f"{cause}; the others are saving")
            if self._hub.lost:
                self._hub.replace()
            self._unrecorded = ""
            group.send(Duty.SAVE, savers, after_failure=True)
            while self._policy.on_status(self._status(), time.monotonic()) is Verdict.RUNNING:
                group.wait()
        raise self._lost(cause, keeps_survivors=False)
