"""How an elastic run asks an autoscaler for more hosts."""

import ray
from ray.util.placement_group import PlacementGroup

from distrain.ray.cluster.resources import Demand, release

MAX_REQUESTED = 64


class AutoscalerRequest:
    """Asks an autoscaler for the workers that an elastic run lacks, by reservations that have to wait.

    One for each worker, since an autoscaler adds nothing for a reservation that it cannot meet in full.
    Not `request_resources`, which replaces other drivers' requests and outlives this one.
    """

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []

    def renew(self, demand: Demand, size: int, available: int) -> None:
        """Asks for what a group of `size` lacks. Once more workers fit, it cancels, so that they can move in."""
        granted = any(ray.util.placement_group_table(group)["state"] == "CREATED" for group in self._groups)
        if granted or available > size:
            self.cancel()
        elif not self._groups and demand.expects_hosts():
            lacking = min(demand.max_workers - size, MAX_REQUESTED)
            self._groups = [ray.util.placement_group([demand.bundle]) for _ in range(lacking)]

    def cancel(self) -> None:
        while self._groups:
            release(self._groups.pop())
