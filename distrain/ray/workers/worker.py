"""What a worker does on the driver's orders. It keeps its process group from job to job, and its model within one."""

import socket
import threading
from dataclasses import replace
from typing import Any

import torch

from distrain.engine.healing.cannot_heal import CannotHeal
from distrain.engine.healing.resident import Resident
from distrain.engine.job import build_ahead, prepare_job, take_over_job
from distrain.engine.parallel.fence import Fence, abort_collectives
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.hub.messages import WAITING
from distrain.ray.upload.packed_attempt import PackedAttempt
from distrain.ray.workers import process_group
from distrain.ray.workers.hub_client import ActorLink
from distrain.ray.workers.orders import Duty, Order, WorkerResult
from distrain.ray.workers.reset import WorkerReset
from distrain.ray.workers.restart_policy import Exit
from distrain.runs import lease
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


class Worker:
    """One thread calls it, but any may call `close_fence` and `abort`. The driver repeats those until `run` returns."""

    def __init__(self, shares_gpu: bool) -> None:
        self._device = process_group.prepare_process()
        self._backend = process_group.backend_for(self._device, shares_gpu)
        self._link, self._reset = ActorLink(), WorkerReset()
        self._fence = Fence(self._device)
        self._world: World | None = None
        self._leaving_group = threading.Lock()
        self._job = self._generation = self._group = 0
        self._sent: PackedAttempt | None = None
        self._attempt: Attempt | None = None
        self._resident = Resident()

    def enter_job(self, job: int) -> None:
        """Forgets any other, and leaves nothing of it behind. Job 0 is none."""
        if job != self._job and self._job:
            self._resident.let_go()
            self._sent, self._attempt, self._resident = None, None, Resident()
            self._link.forget_job()
            self._reset.restore(self._device)
        self._job = job

    def stand_by(self, job: int, packed: bytes, hub: Any) -> None:
        """Builds the task, to be ready for another worker's place. Any error will show again when it is needed."""
        self.enter_job(job)
        self._link.begin(hub, generation=0, rank=0, workers=1, fence=self._fence, name="spare")
        try:
            self._leave_group()
            with process_group.alone():
                build_ahead(self._unpack(packed), self._device, self._resident)
        except (Exception, SystemExit):
            self._resident.discard()

    def run(self, order: Order, packed: bytes) -> WorkerResult:
        """An exception comes back as text: one that cannot be unpickled would look like a dead worker."""
        link, is_joining = self._link, order.duty is not Duty.START
        try:
            world = self._join(order)
            attempt = replace(self._unpack(packed), workers=world.size)
            lease.probe(attempt.folder, attempt.token, f"worker {world.rank}")
            if is_joining:
                job = take_over_job(attempt, world, link, self._resident, only_saves=order.duty is Duty.SAVE)
            else:
                job = prepare_job(attempt, world, link, self._resident)
            is_joining = False
            link.start_clock()
            result = WorkerResult(job.run())
        except CannotHeal as flaw:
            result = WorkerResult(Outcome("failed", str(flaw)), Exit.CANNOT_HEAL)
        except BaseException as error:  # also a sys.exit in the user's code
            outcome = Outcome.crash(error, f"worker {order.rank} on {socket.gethostname()}")
            outcome = self._sent.explained(outcome) if self._sent else outcome
            result = WorkerResult(outcome, exit_for(error, self._fence.is_closed, is_joining), link.heartbeat)
        link.end()
        link.heartbeat.doing = WAITING
        return result

    def _unpack(self, packed: bytes) -> Attempt:
        if not self._attempt:
            self._sent = PackedAttempt.unpack(packed)
            self._attempt = self._sent.enter()
        return self._attempt

    def _join(self, order: Order) -> World:
        if order.duty is not Duty.START:
            self._resident.withdraw(self._generation)
        if order.group != self._group:
            self._leave_group()
            self._fence, self._group = Fence(self._device, on_gloo=self._backend == "gloo"), order.group
        self._generation = order.generation
        self._link.begin(order.hub, order.generation, order.rank, len(order.nodes), self._fence)
        if not self._world:
            self._world = process_group.form(order, self._device, self._backend, self._fence, self._link.gather)
        return self._world

    def _leave_group(self) -> None:
        self._world = None
        with self._leaving_group:
            process_group.disband()

    def close_fence(self) -> None:
        self._fence.close()

    def abort(self) -> None:
        with self._leaving_group:
            if self._fence.is_closed:
                abort_collectives()


def exit_for(error: BaseException, is_fenced: bool = False, is_joining: bool = False) -> Exit:
    """Whose fault an exception is. A device-side assert is the code's or the data's, even if NCCL reports it."""
    is_assert = "device-side assert" in str(error)
    if isinstance(error, torch.AcceleratorError) and (is_fenced or not is_assert):
        return Exit.DEVICE_FAULT
    if is_fenced or (is_lost_peer(error) and not is_assert):
        return Exit.LOST_PEER
    return Exit.CANNOT_JOIN if is_joining else Exit.RAISED
