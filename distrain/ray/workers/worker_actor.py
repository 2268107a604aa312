"""A worker as a Ray actor. Training has one thread to itself, and the driver reaches the others at any time.

It imports torch only once it has checked that this host has the right one.
"""

import gc
import importlib
import os
import socket
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray

from distrain.errors import InputError
from distrain.hub.messages import Heartbeat
from distrain.ray.cluster import processes, worker_checks
from distrain.ray.internals.train import TrainWorker
from distrain.ray.workers.orders import Duty, Order, WorkerInfo, WorkerResult
from distrain.ray.workers.restart_policy import Exit
from distrain.runs.outcome import Outcome

if TYPE_CHECKING:
    from distrain.ray.workers.worker import Worker

CONCURRENCY_GROUPS = {"control": 4}


class WorkerActor(TrainWorker):
    def __init__(self) -> None:
        super().__init__()
        self._worker: Worker | None = None
        self._fault = Outcome("failed")

    def start(self, versions: Mapping[str, str], shares_gpu: bool) -> bool:
        """Returns whether this host will do. If not, every order ends with the reason."""
        try:
            processes.allow_stack_dumps()
            worker_checks.check_versions(versions)
            gc.disable()  # imports make a million objects and no garbage, and collecting meanwhile slows every start
            importlib.import_module("torch._dynamo")  # as DDP and every optimizer would
            from distrain.ray.workers.worker import Worker

            gc.freeze()
            gc.enable()
            self._worker = Worker(shares_gpu)
        except InputError as error:
            self._fault = Outcome.failure(error)
        return self._worker is not None

    def stand_by(self, job: int, packed: bytes, hub: Any, workers: int) -> None:
        if self._worker:
            self.take_rank("distrain", workers, [""] * (workers + 1))  # a rank that no worker has
            self._worker.stand_by(job, packed, hub)

    def run(self, order: Order, packed: bytes) -> WorkerResult:
        if not self._worker:
            return WorkerResult(self._fault, Exit.RAISED if order.duty is Duty.START else Exit.CANNOT_JOIN, Heartbeat())
        self._worker.enter_job(order.job)
        self.take_rank("distrain", order.rank, order.nodes)
        return self._worker.run(order, packed)

    def leave_job(self) -> None:
        if self._worker:
            self._worker.enter_job(0)

    @ray.method(concurrency_group="control")
    def describe(self) -> WorkerInfo:
        return WorkerInfo(socket.gethostname(), ray.get_runtime_context().get_node_id(), os.getpid())

    @ray.method(concurrency_group="control")
    def live(self) -> None:
        """Never returns, so that the driver hears at once of this worker's death."""
        threading.Event().wait()

    @ray.method(concurrency_group="control")
    def close_fence(self) -> None:
        if self._worker:
            self._worker.close_fence()

    @ray.method(concurrency_group="control")
    def abort(self) -> None:
        if self._worker:
            self._worker.abort()
