"""One hub actor and one group of Ray Train workers, as the driver sees them."""

import contextlib
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.train.v2.api.config import RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrain.console.formatting import duration
from distrain.hub.hub import HubEvent
from distrain.hub.messages import Decision, Heartbeat
from distrain.ray.cluster.resources import Demand, all_answer
from distrain.ray.cluster.worker_checks import versions
from distrain.ray.internals import Trainer
from distrain.ray.upload.job import Job
from distrain.ray.workers.backend import OwnProcessGroup, train_function
from distrain.ray.workers.hub_actor import Question, View, WorkerInfo, start_hub
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome
from distrain.storage import Location

LOOK_SECONDS = 0.25
GRACE_SECONDS = 3.0

Steer = Callable[[Question], Decision | None]


class Lost(Exception):
    """A worker, a host or the hub is dead or hangs. Another crew may well succeed."""


class WorkerGroup:
    """After a failure the driver decides what follows: to `revive` the crew where it is, or to `dismiss` it."""

    def __init__(self, demand: Demand, size: int) -> None:
        self.size = size
        self._id, self._group = f"distrain-{uuid.uuid4().hex}", 0
        self._scratch = Path(tempfile.mkdtemp(prefix="distrain-"))
        self._start_hub()
        self._error: BaseException | None = None
        self._fit = threading.Thread(target=self._run_trainer, args=(demand,), name="distrain-fit", daemon=True)
        self._fit.start()

    def _start_hub(self) -> None:
        self.members: dict[int, WorkerInfo] = {}
        self.sound = True
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._hub = start_hub(self.size, name=f"{self._id}-{self._group}", scheduling_strategy=here)

    def _run_trainer(self, demand: Demand) -> None:
        gpus = demand.bundle.get("GPU", 0)
        scaling = ScalingConfig(
            num_workers=self.size,
            use_gpu=bool(gpus),
            resources_per_worker=dict(demand.bundle),
            placement_strategy=demand.placement.upper(),
        )
        arguments = {"crew": self._id, "scratch": str(self._scratch), "shares_gpu": 0 < gpus <= 0.5}
        try:
            Trainer(
                train_function,
                train_loop_config=arguments | {"versions": versions()},
                torch_config=OwnProcessGroup(),  # type: ignore[arg-type]
                scaling_config=scaling,
                run_config=RunConfig(name=self._id, storage_path=str(self._scratch)),
            ).fit()
        except BaseException as error:
            self._error = error
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _failure(self) -> dict[str, Any] | None:
        """What Train's controller has found wrong with this group of workers."""
        found: dict[str, Any] | None = Location(str(self._scratch), f"failure-{self._group}").read_json()
        return found

    def _emit_controller(self, word: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has ended already
            (self._scratch / word).touch()

    def work(
        self, attempt: Attempt, emit: Callable[[HubEvent], None], halt: Callable[[], bool], steer: Steer | None
    ) -> Outcome:
        """Runs one attempt to its end, or raises `Lost`. `steer` is asked until it answers a validation."""
        halted, patience = False, attempt.config.cluster.hang_timeout
        self._call("begin", None, attempt.without_code(), Job.pack(attempt), steer is not None)
        crashed_at, asking = None, False
        while True:
            view = self._look(emit, patience, 0 if asking else LOOK_SECONDS)
            asking = view.question is not None
            if view.question and steer and (decision := steer(view.question)):
                self._call("answer", patience, view.question.index, decision)
                asking = False
            if not halted and halt():
                halted = True
                self._call("halt", patience)
                if len(self.members) < self.size:  # they are still starting, so there is nothing to save
                    self.sound = False
                    return self._finish(emit, patience, None) or Outcome("interrupted")
            crash = next((result for result in view.results.values() if result.heartbeat), None)
            if crash and not crash.lost:
                # Worker 0 may be writing a checkpoint, unless it waits for the one that raised.
                crashed_at = crashed_at or time.monotonic()
                if 0 in view.results or time.monotonic() - crashed_at > GRACE_SECONDS:
                    self.sound = False
                    self._finish(emit, patience, crash.heartbeat)
                    return crash.outcome
            elif crash or view.culprits or self._failure() or not self._fit.is_alive():
                raise Lost(self._diagnose(view, patience))
            elif len(view.results) == self.size:
                return self._finish(emit, patience, None) or view.results[0].outcome

    def _call(self, method: str, patience: float | None, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self._hub, method).remote(*arguments), timeout=patience and max(patience, 30))
        except ray.exceptions.RayActorError:
            raise Lost("the hub died") from None
        except ray.exceptions.GetTimeoutError:
            raise Lost("the hub does not answer") from None

    def _look(self, emit: Callable[[HubEvent], None], patience: float, seconds: float) -> View:
        view: View = self._call("watch", patience, seconds)
        self.members |= view.members
        for event in view.event:
            emit(event)
        return view

    def _finish(self, emit: Callable[[HubEvent], None], patience: float, crashed: Heartbeat | None) -> Outcome | None:
        failure: Outcome | None = self._call("finish", patience, crashed)
        self._look(emit, patience, 0)
        return failure

    def _name(self, rank: int) -> str:
        member = self.members.get(rank)
        return f"worker {rank}" + (f" (process {member.pid} on {member.host})" if member else "")

    def _diagnose(self, view: View, patience: float) -> str:
        if view.culprits:
            named = [f"{self._name(rank)} {what}" for rank, what in list(view.culprits.items())[:4]]
            return f"no progress for {duration(patience)}: {'; '.join(named)}"
        # A peer's broken connection tells of a death a moment before Train does.
        deadline = time.monotonic() + 1.5
        while not (failure := self._failure()) and self._fit.is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        silent = [rank for rank in sorted(self.members) if rank not in view.results] if view.results else []
        if dead := failure["dead"] if failure else silent:
            return f"{', '.join(map(self._name, dead[:4]))} died"
        cause = next((result.outcome.reason for result in view.results.values()), failure and failure["error"])
        return f"the workers were lost: {str(cause or self._error).strip()[-500:]}"

    def revive(self) -> bool:
        """Have Train replace the workers, which is quicker than a new crew. Not unless all their hosts answer."""
        nodes = {member.node for member in self.members.values()}
        if not self._fit.is_alive() or len(self.members) < self.size or not all_answer(nodes):
            return False
        self._kill()
        self._group += 1
        self._start_hub()
        self._emit_controller(f"again-{self._group - 1}")
        return True

    def dismiss(self) -> None:
        """Sound workers are asked to return; others are killed. Either way Train then frees what it reserved."""
        self._emit_controller("end")
        with contextlib.suppress(Lost):
            if self.sound:
                self._call("dismiss", 30)
                self._fit.join(10 if len(self.members) == self.size else 0)
        self._kill()

    def _kill(self) -> None:
        ray.kill(self._hub)  # so that it writes no more; a worker that is still starting fails on that
        for member in self.members.values():
            ray.kill(member.actor)

    def wait(self, seconds: float) -> bool:
        """Returns whether Train has finished with it."""
        self._fit.join(seconds)
        return not self._fit.is_alive()
