"""The places that a run has reserved on the cluster, with a worker in each. A lost worker's place gets a new one."""

import functools
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from distrain.ray.cluster.resources import Demand, are_reachable, release
from distrain.ray.workers.worker_handle import Place, WorkerHandle

MAX_WAITING = 64  # reservations that are not yet granted
PINGS_A_SECOND = 200  # to all workers
NODE_ID = "ray.io/node-id"


class WorkerPool:
    """The fewest workers that the run needs are reserved together. Each of the rest, spares included, has a reservation
    of its own, which waits until there is room: that is also what makes an autoscaler add hosts.
    """

    def __init__(self, demand: Demand, size: int) -> None:
        """`size` workers fit now."""
        self._demand = demand
        together = size if demand.placement.startswith("strict") else demand.min_workers
        self._groups: list[PlacementGroup] = []
        self.workers: list[WorkerHandle] = []
        self._reserve([demand.bundle] * together, demand.placement.upper())
        for _ in range(size - together):
            self._reserve([demand.bundle])

    def _reserve(self, bundles: list[dict[str, float]], strategy: str = "PACK", **options: Any) -> None:
        self._groups.append(group := ray.util.placement_group(bundles, strategy, **options))
        self.workers += [WorkerHandle(self._demand, Place(group, bundle)) for bundle in range(len(bundles))]

    def ask_for_more(self) -> None:
        """For the workers that an elastic run lacks, and for spares."""
        lacking, placement = self._demand.places - len(self.workers), self._demand.placement
        waiting = sum(not worker.info for worker in self.workers)
        if not placement.startswith("strict"):
            for _ in range(min(lacking, MAX_WAITING - waiting)):
                self._reserve([self._demand.bundle])
        elif lacking > 0 and not waiting:
            among = f"in({','.join(set(self.nodes))})"
            selector = {NODE_ID: among if placement == "strict_pack" else f"!{among}"}
            self._reserve([self._demand.bundle], bundle_label_selector=[selector])

    @property
    def placed(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.info and not worker.lost]

    @property
    def nodes(self) -> list[str]:
        """That of each worker that is placed."""
        return [worker.info.node for worker in self.workers if worker.info and not worker.lost]

    def wait(self, seconds: float, others: list[Any]) -> None:
        """Until a worker has news, or one of the `others` references is ready."""
        owners = {reference: worker for worker in self.workers for reference in worker.references}
        if references := [*owners, *others]:
            ray.wait(references, timeout=seconds, fetch_local=False)
        if owners:
            for reference in ray.wait(list(owners), num_returns=len(owners), timeout=0, fetch_local=False)[0]:
                owners[reference].collect(reference)
        is_reachable = functools.cache(lambda node: are_reachable({node}))
        for worker in self.workers:
            worker.check_liveness(max(1.0, len(self.workers) / PINGS_A_SECOND), is_reachable)

    def replace_lost(self) -> list[WorkerHandle]:
        """Returns the workers that were lost."""
        lost = [worker for worker in self.workers if worker.lost]
        self.workers = [WorkerHandle(self._demand, each.place) if each.lost else each for each in self.workers]
        return lost

    def close(self) -> None:
        """Kills the workers, and gives up their places."""
        for worker in self.workers:
            ray.kill(worker.actor)
        while self._groups:
            release(self._groups.pop())
