"""One group of Ray Train workers and their hub actor, as the driver sees them."""

import contextlib
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrain.console.formatting import duration
from distrain.hub.hub import HubEvent
from distrain.hub.messages import Decision, Heartbeat
from distrain.ray.cluster.resources import Demand, are_reachable
from distrain.ray.cluster.worker_checks import versions
from distrain.ray.internals.core import unresponsive
from distrain.ray.internals.train import SupervisedTrainer
from distrain.ray.upload.packed_attempt import PackedAttempt
from distrain.ray.workers.backend import ControllerChannel, OwnProcessGroup, train_function
from distrain.ray.workers.hub_actor import HubStatus, PendingValidation, WorkerInfo, start_hub
from distrain.ray.workers.restart_policy import Exit, GroupStatus, RestartPolicy, Verdict
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome

POLL_SECONDS = 0.25
MIN_HUB_TIMEOUT = 30.0
ANSWER_SECONDS = 2.0  # for a worker to show that it lives
MAX_NAMED = 4  # workers in one message

Emit = Callable[[HubEvent], None]
OnValidation = Callable[[PendingValidation], Decision | None]


class WorkersLost(Exception):
    """A worker, a host or the hub is dead or hangs. Other workers may well succeed."""


class WorkerGroup:
    """One call of Ray Train's `fit`, in a thread. Each `restart` begins a new generation of workers, with a new hub."""

    def __init__(self, demand: Demand, size: int) -> None:
        self.size = size
        self._id, self._generation = f"distrain-{uuid.uuid4().hex}", 0
        self._scratch = tempfile.mkdtemp(prefix="distrain-")
        self._controller = ControllerChannel(self._scratch)
        self._start_hub()
        self._fit_error: BaseException | None = None
        self._fit = threading.Thread(target=self._run_trainer, args=(demand,), name="distrain-fit", daemon=True)
        self._fit.start()

    def _start_hub(self) -> None:
        self.workers: dict[int, WorkerInfo] = {}
        self.is_healthy = True
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._hub = start_hub(self.size, name=f"{self._id}-{self._generation}", scheduling_strategy=here)

    def _run_trainer(self, demand: Demand) -> None:
        gpus = demand.bundle.get("GPU", 0)
        scaling = ScalingConfig(
            num_workers=self.size,
            use_gpu=bool(gpus),
            resources_per_worker=dict(demand.bundle),
            placement_strategy=demand.placement.upper(),
        )
        arguments = {"group": self._id, "scratch": self._scratch, "shares_gpu": 0 < gpus <= 0.5}
        try:
            SupervisedTrainer(
                train_function,
                self._controller.should_retry,
                train_loop_config=arguments | {"versions": versions()},
                backend_config=OwnProcessGroup(),
                scaling_config=scaling,
                run_config=RunConfig(name=self._id, storage_path=self._scratch),
            ).fit()
        except BaseException as error:
            self._fit_error = error
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def all_started(self) -> bool:
        return len(self.workers) == self.size

    @property
    def nodes(self) -> list[str]:
        """The node of each worker that has started."""
        return [worker.node for worker in self.workers.values()]

    def run(
        self,
        attempt: Attempt,
        policy: RestartPolicy,
        emit: Emit,
        halt: Callable[[], bool],
        on_validation: OnValidation | None,
    ) -> Outcome:
        """Runs one attempt to its end, or raises `WorkersLost`.

        `halt` is called until it is true, and `on_validation` until it returns a decision for the validation at hand.
        """
        timeout = attempt.config.cluster.hang_timeout
        self._call("begin", None, attempt.without_code(), PackedAttempt.pack(attempt), on_validation is not None)
        verdict, halting, undecided = Verdict.RUNNING, False, None
        while verdict is Verdict.RUNNING:
            hub = self._poll(emit, timeout, 0 if undecided else POLL_SECONDS)  # on_validation does its own waiting
            undecided = hub.validation
            if undecided and on_validation and (decision := on_validation(undecided)):
                self._call("answer", timeout, undecided.index, decision)
                undecided = None
            if not halting and halt():
                halting = True
                self._call("halt", timeout)
            status = GroupStatus(
                exits={rank: result.exit for rank, result in hub.results.items()},
                all_started=self.all_started,
                halting=halting,
                hung=bool(hub.culprits),
                broken=self._is_broken(),
            )
            verdict = policy.on_status(status, time.monotonic())

        if verdict is Verdict.LOST:
            raise WorkersLost(self._diagnose(hub, timeout))
        if verdict is Verdict.RETURNED:
            return self._finish(emit, timeout) or hub.results[0].outcome
        self.is_healthy = False
        if verdict is Verdict.CANCELLED:
            return self._finish(emit, timeout) or Outcome("interrupted")
        crash = next(result for result in hub.results.values() if result.exit is Exit.RAISED)
        self._finish(emit, timeout, crash.heartbeat)
        return crash.outcome

    def _call(self, method: str, timeout: float | None, *arguments: Any) -> Any:
        """Calls the hub, and waits for its answer."""
        if timeout is not None:
            timeout = max(timeout, MIN_HUB_TIMEOUT)
        try:
            return ray.get(getattr(self._hub, method).remote(*arguments), timeout=timeout)
        except ray.exceptions.RayActorError:
            raise WorkersLost("the hub died") from None
        except ray.exceptions.GetTimeoutError:
            raise WorkersLost("the hub does not answer") from None

    def _poll(self, emit: Emit, timeout: float, seconds: float) -> HubStatus:
        hub: HubStatus = self._call("poll", timeout, seconds)
        self.workers |= hub.joined
        for event in hub.events:
            emit(event)
        return hub

    def _finish(self, emit: Emit, timeout: float, crashed: Heartbeat | None = None) -> Outcome | None:
        """Closes the attempt's records. Returns the hub's own failure, if it had one."""
        failure: Outcome | None = self._call("finish", timeout, crashed)
        self._poll(emit, timeout, 0)
        return failure

    def _is_broken(self) -> bool:
        return self._controller.failure(self._generation) is not None or not self._fit.is_alive()

    def _diagnose(self, hub: HubStatus, timeout: float) -> str:
        """Says which workers were lost, and how."""
        if hub.culprits:
            named = [f"{self._name(rank)} {what}" for rank, what in hub.culprits.items()]
            return f"no progress for {duration(timeout)}: {'; '.join(named[:MAX_NAMED])}"
        raised = {rank: result for rank, result in hub.results.items() if result.exit is not Exit.RETURNED}
        for rank, result in raised.items():
            if result.exit is Exit.DEVICE_FAULT:
                return f"the device of {self._name(rank)} failed: {result.outcome.reason}"
        # A peer's broken connection tells of a death a moment before Train does.
        deadline = time.monotonic() + 1.5
        while not self._is_broken() and time.monotonic() < deadline:
            time.sleep(0.02)
        failure = self._controller.failure(self._generation)
        if failure and failure.dead_ranks:
            return f"{self._names(failure.dead_ranks)} died"
        if not raised:
            cause = failure.error if failure else str(self._fit_error)
            return f"the workers were lost: {cause.strip()[-500:]}"
        rank, first = next(iter(raised.items()))
        quote = f"{self._name(rank)} raised {first.outcome.reason}"
        # NCCL's peers block and do not raise, so a worker that has said nothing may be sound.
        silent = {rank: worker.actor for rank, worker in self.workers.items() if rank not in raised}
        if gone := unresponsive(silent, ANSWER_SECONDS):
            return f"{self._names(gone)} died or cannot be reached; {quote}"
        return quote

    def _names(self, ranks: list[int]) -> str:
        return ", ".join(map(self._name, sorted(ranks)[:MAX_NAMED]))

    def _name(self, rank: int) -> str:
        if worker := self.workers.get(rank):
            return f"worker {rank} (process {worker.pid} on {worker.host})"
        return f"worker {rank}"

    def can_restart(self) -> bool:
        return self._fit.is_alive() and self.all_started and are_reachable(set(self.nodes))

    def restart(self) -> None:
        """Kills the workers and has Train replace them, which is quicker than starting a new group."""
        self._kill()
        self._generation += 1
        self._start_hub()
        self._controller.retry(self._generation - 1)

    def shutdown(self) -> None:
        """Asks healthy workers to return, and kills the rest. Either way Train then frees what it reserved."""
        self._controller.end()
        if self.is_healthy:
            with contextlib.suppress(WorkersLost):
                self._call("shutdown", MIN_HUB_TIMEOUT)
                self._fit.join(10 if self.all_started else 0)
        self._kill()

    def _kill(self) -> None:
        ray.kill(self._hub)  # so that it writes no more; a worker that is still starting fails on that
        for worker in self.workers.values():
            ray.kill(worker.actor)

    def join(self, seconds: float) -> bool:
        """Waits for Train to finish with a group that was shut down. Returns whether it has."""
        self._fit.join(seconds)
        return not self._fit.is_alive()
