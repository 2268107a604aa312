"""A pool of Ray Train workers and their hub, as the driver sees them. The `members` are those that train together."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ray

from distrain.console.formatting import duration
from distrain.errors import RunFailed
from distrain.ray.cluster import processes
from distrain.ray.cluster.resources import DEFAULT_WAIT, Demand, are_reachable
from distrain.ray.workers.hub_handle import HubHandle
from distrain.ray.workers.orders import Duty, Order, WorkerResult
from distrain.ray.workers.worker_handle import WorkerHandle
from distrain.ray.workers.worker_pool import WorkerPool

WAIT_SECONDS = 0.25
PLACING_SECONDS = 20.0  # for workers that seemed to fit, when the run can start without them
STACK_SECONDS = 15.0
MAX_NAMED = 4  # workers in one message


class WorkerGroup:
    """Each `send` begins a generation. `results` are that one's, by rank, in the order of their arrival."""

    def __init__(self, demand: Demand, size: int) -> None:
        self.demand, self._expected = demand, size
        self.hub, self.pool = HubHandle(demand.max_workers), WorkerPool(demand, size)
        self.members: list[WorkerHandle] = []
        self.results: dict[int, WorkerResult] = {}
        self.is_healthy = True
        self.is_shut_down = False
        self._scratch = tempfile.mkdtemp(prefix="distrain-")
        self._job = self._generation = 0
        self._packed: Any = None
        self._process_group: int | None = None  # the generation that formed it, for as long as it is sound

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def others(self) -> list[WorkerHandle]:
        """The workers that are placed, and are no members."""
        members = set(self.members)
        return [worker for worker in self.pool.placed if worker not in members]

    def wait(self, polls_hub: bool = True, seconds: float = WAIT_SECONDS) -> None:
        """A moment, or until there is news. It brings the workers' handles and the hub's status up to date."""
        self.pool.wait(seconds, self.hub.poll(waits=bool(seconds)) if polls_hub else [])
        self.hub.collect()

    def assemble(self, halt: Callable[[], bool]) -> bool:
        """Chooses the members for a new attempt, once enough workers are placed. Returns False if it is to `halt`."""
        began, limit = time.monotonic(), self.demand.wait or DEFAULT_WAIT
        self.wait(polls_hub=False, seconds=0)
        while not (halt() or self.is_shut_down):
            self.pool.replace_lost()
            waited, placed = time.monotonic() - began, len(self.pool.placed)
            if placed >= (self._expected if waited < PLACING_SECONDS else self.demand.min_workers):
                self._expected = self.demand.min_workers
                kept = [worker for worker in self.members if not worker.lost]
                self._appoint([*kept, *self._by_readiness(self.others)][: self.demand.max_workers])
                return True
            if waited > limit:
                raise RunFailed(
                    f"gave up after {duration(limit)} (cluster.wait) of waiting for {self.demand.describe()}"
                )
            self.wait(polls_hub=False)
        return False

    def _by_readiness(self, workers: list[WorkerHandle]) -> list[WorkerHandle]:
        """Those of one host stay together, which NCCL's rings and the copies of snapshots count on."""
        hosts = {worker: worker.info.host for worker in workers if worker.info}
        return sorted(workers, key=lambda worker: (not worker.started, hosts[worker]))

    def _appoint(self, members: list[WorkerHandle]) -> None:
        if members != self.members:
            self._process_group = None
        self.members = members

    def begin_job(self, packed: bytes) -> None:
        self._job, self._packed = self._job + 1, ray.put(packed)

    def end_job(self) -> None:
        for worker in self.pool.placed:
            worker.call("leave_job")

    def send(self, duty: Duty, members: list[WorkerHandle] | None = None, after_failure: bool = False) -> None:
        self._appoint(members or self.members)
        self._generation += 1
        if duty is not Duty.START or not self._process_group:
            self._process_group = self._generation
        self.results = {}
        self.hub.call("begin", self._generation, self.size, duty is not Duty.START, after_failure)
        self.hub.catch_up()
        infos = [worker.info for worker in self.members if worker.info]
        common: dict[str, Any] = {"nodes": [info.node for info in infos], "hosts": [info.host for info in infos]}
        common |= {"group": self._process_group, "hub": self.hub.actor, "scratch": self._scratch}
        for rank, worker in enumerate(self.members):
            order = Order(self._job, duty, self._generation, rank=rank, **common)
            worker.call("run", order, self._packed, then=partial(self.results.__setitem__, rank))

    def prepare_others(self) -> list[WorkerHandle]:
        """Has the workers that are no members build the task. Returns those that are through."""
        for worker in self.others:
            worker.stand_by(self._job, self._packed, self.hub.actor, self.size)
        return self._by_readiness([worker for worker in self.others if worker.ready_for == self._job])

    def busy(self) -> dict[int, WorkerHandle]:
        """The members that are neither lost nor through with this generation."""
        return {rank: each for rank, each in enumerate(self.members) if not (each.lost or rank in self.results)}

    def break_up(self, patience: float) -> None:
        """Makes every member's collectives fail. None aborts until all have closed their fences, or are lost."""
        self._process_group = None
        self._call_members("close_fence", patience)
        self._call_members("abort", patience)

    def _call_members(self, method: str, patience: float) -> None:
        """One that has not answered after `patience` seconds is lost."""
        answers: dict[WorkerHandle, None] = {}
        for worker in self.members:
            worker.call(method, then=partial(answers.__setitem__, worker))
        deadline = time.monotonic() + patience
        while silent := [worker for worker in self.members if not (worker in answers or worker.lost)]:
            self.wait()
            for worker in silent if self.is_shut_down or time.monotonic() > deadline else ():
                worker.lose("is stuck (in a call that holds the GIL)")

    def stacks(self, ranks: Iterable[int]) -> dict[int, str]:
        """Of the first few of these members, as far as their hosts give them."""
        infos = {rank: info for rank in list(ranks)[:MAX_NAMED] if (info := self.members[rank].info)}
        outermost = "distrain/ray/workers/worker.py"
        asked = {rank: processes.on_node(i.node, processes.stack_of, i.pid, outermost) for rank, i in infos.items()}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=STACK_SECONDS)
        found = {}
        for rank, reference in asked.items():
            with contextlib.suppress(ray.exceptions.RayError):
                found[rank] = ray.get(reference, timeout=0)
        return found

    def name(self, rank: int) -> str:
        info = self.members[rank].info
        return f"worker {rank} (process {info.pid} on {info.host})" if info else f"worker {rank}"

    def can_restart(self) -> bool:
        """Whether enough places are on hosts that answer, so that new workers will start at once."""
        nodes = [worker.info.node for worker in (*self.members, *self.others) if worker.info]
        answering = {node for node in set(nodes) if are_reachable({node})}
        return sum(node in answering for node in nodes) >= self.demand.min_workers

    def shutdown(self) -> None:
        """Any thread may call it."""
        self.is_shut_down = True
        self.hub.kill()  # first, so that it writes no more
        self.pool.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
