"""A sweep's pools. One that finds no room gets the workers that the others are not using."""

import threading
import time

from distrain.config.sections.cluster import Cluster
from distrain.ray.cluster.resources import Demand
from distrain.ray.workers.supervisor import Supervisor
from distrain.ray.workers.worker_group import WorkerGroup

STILL_WAITING = 3.0  # a pool that waits for room asks more often than this


class Supervisors:
    def __init__(self, cluster: Cluster, demand: Demand, count: int) -> None:
        self._all = [Supervisor(cluster, demand, self) for _ in range(count)]
        self._idle = list(self._all)
        self._spare: list[tuple[Cluster, WorkerGroup]] = []
        self._asked = -STILL_WAITING
        self._changed = threading.Condition()
        for pool in self._all[: demand.room() // demand.most]:
            pool.warm_up()

    def __len__(self) -> int:
        return len(self._all)

    def take(self) -> Supervisor:
        with self._changed:
            self._changed.wait_for(lambda: self._idle)
            self._idle.sort(key=lambda pool: pool.is_warm)
            return self._idle.pop()

    def give_back(self, pool: Supervisor) -> None:
        with self._changed:
            if time.monotonic() - self._asked < STILL_WAITING and (crew := pool.hand_over()):
                self._spare.append(crew)  # or the next trial would take it first, every time
            self._idle.append(pool)
            self._changed.notify()

    def spare(self) -> tuple[Cluster, WorkerGroup] | None:
        with self._changed:
            found = (
                self._spare.pop() if self._spare else next(filter(None, map(Supervisor.hand_over, self._idle)), None)
            )
            self._asked = -STILL_WAITING if found else time.monotonic()
            return found

    def any_at_work(self) -> bool:
        return any(pool.is_warm for pool in self._all)

    def abort(self) -> None:
        for pool in self._all:
            pool.abort()

    def close(self) -> None:
        for _, crew in self._spare:
            crew.dismiss()
            crew.wait(30)
        for pool in self._all:
            pool.close()
