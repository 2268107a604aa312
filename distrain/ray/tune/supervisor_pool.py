"""A sweep's supervisors, one for each trial that runs at once."""

import threading
import time

from distrain.config.sections.cluster import Cluster
from distrain.ray.cluster.resources import Demand
from distrain.ray.workers.supervisor import IdleGroup, Supervisor

STILL_WAITING = 3.0  # seconds; a supervisor that waits for resources asks more often than this


class SupervisorPool:
    """Lends supervisors to trials. One that finds no resources gets the workers that the others are not using."""

    def __init__(self, cluster: Cluster, demand: Demand, count: int) -> None:
        self._all = [Supervisor(cluster, demand, self) for _ in range(count)]
        self._idle = list(self._all)
        self._set_aside: list[IdleGroup] = []
        self._asked_in_vain_at = -STILL_WAITING
        self._changed = threading.Condition()
        for supervisor in self._all[: demand.available() // demand.places]:
            supervisor.start_workers()

    def __len__(self) -> int:
        return len(self._all)

    def take(self) -> Supervisor:
        """Waits for an idle supervisor, and prefers one that has workers."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle)
            self._idle.sort(key=lambda supervisor: supervisor.has_workers)
            return self._idle.pop()

    def give_back(self, supervisor: Supervisor) -> None:
        with self._changed:
            another_is_waiting = time.monotonic() - self._asked_in_vain_at < STILL_WAITING
            if another_is_waiting and (group := supervisor.hand_over()):
                self._set_aside.append(group)  # or the next trial would take it first, every time
            self._idle.append(supervisor)
            self._changed.notify()

    def take_idle_group(self) -> IdleGroup | None:
        with self._changed:
            self._asked_in_vain_at = -STILL_WAITING
            if self._set_aside:
                return self._set_aside.pop()
            for supervisor in self._idle:
                if group := supervisor.hand_over():
                    return group
            self._asked_in_vain_at = time.monotonic()
            return None

    def any_has_workers(self) -> bool:
        return any(supervisor.has_workers for supervisor in self._all)

    def abort(self) -> None:
        for supervisor in self._all:
            supervisor.abort()

    def close(self) -> None:
        for idle in self._set_aside:
            idle.group.shutdown()
        for supervisor in self._all:
            supervisor.release()
