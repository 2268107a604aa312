"""A sweep's pools. One that finds no room gets the workers that the others are not using."""

import threading
import time

from distrain.config.cluster import Cluster
from distrain.ray.crew import Crew
from distrain.ray.pool import Pool
from distrain.ray.room import Demand

STILL_WAITING = 3.0  # a pool that waits for room asks more often than this


class Pools:
    def __init__(self, cluster: Cluster, demand: Demand, count: int) -> None:
        self._all = [Pool(cluster, demand, self) for _ in range(count)]
        self._idle = list(self._all)
        self._spare: list[tuple[Cluster, Crew]] = []
        self._asked = -STILL_WAITING
        self._changed = threading.Condition()
        for pool in self._all[: demand.room() // demand.most]:
            pool.warm_up()

    def __len__(self) -> int:
        return len(self._all)

    def take(self) -> Pool:
        with self._changed:
            self._changed.wait_for(lambda: self._idle)
            self._idle.sort(key=lambda pool: pool.is_warm)
            return self._idle.pop()

    def give_back(self, pool: Pool) -> None:
        with self._changed:
            if time.monotonic() - self._asked < STILL_WAITING and (crew := pool.hand_over()):
                self._spare.append(crew)  # or the next trial would take it first, every time
            self._idle.append(pool)
            self._changed.notify()

    def spare(self) -> tuple[Cluster, Crew] | None:
        with self._changed:
            found = self._spare.pop() if self._spare else next(filter(None, map(Pool.hand_over, self._idle)), None)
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
