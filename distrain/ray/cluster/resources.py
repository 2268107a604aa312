"""How many workers fit on a cluster, and waiting until enough do."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup

from distrain.config.sections.cluster import Cluster
from distrain.console.formatting import counted, duration
from distrain.errors import InputError, RunFailed
from distrain.ray.internals.core import draining_nodes, free_resources, has_autoscaler

Resources = Mapping[str, float]
DEFAULT_WAIT = 900.0
RESIZE_SECONDS = 3.0


def fits(bundle: Resources, nodes: Iterable[Resources], placement: str = "pack") -> int:
    """How many workers these nodes hold."""

    def per_node(node: Resources) -> int:
        limits = []
        for name, amount in bundle.items():
            have = node.get(name, 0) + 1e-6
            if name == "GPU" and amount < 1:  # a share cannot span two GPUs
                limits.append(int(have) * int(1 / amount + 1e-6) + int(have % 1 / amount))
            else:
                limits.append(int(have / amount))
        return min(limits)

    counts = [per_node(node) for node in nodes]
    if placement == "strict_pack":
        return max(counts, default=0)
    if placement == "strict_spread":
        return sum(count > 0 for count in counts)
    return sum(counts)


def live_nodes() -> dict[str, Resources]:
    leaving = draining_nodes()
    return {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in leaving}


def are_reachable(nodes: set[str]) -> bool:
    """Whether all these nodes grant a reservation. Ray takes half a minute to declare a silent one dead."""
    if not nodes <= live_nodes().keys():
        return False
    group = ray.util.placement_group(
        [{"memory": 1}] * len(nodes), bundle_label_selector=[{"ray.io/node-id": node} for node in nodes]
    )
    try:
        return bool(group.wait(2))
    finally:
        release(group)


@dataclass(frozen=True)
class Demand:
    """What a run asks of the cluster: a range of workers, each reserving `bundle`."""

    min_workers: int
    max_workers: int
    bundle: dict[str, float]
    placement: str
    wait: float | None
    spares: int = 0

    @classmethod
    def of(cls, cluster: Cluster) -> "Demand":
        nodes = list(live_nodes().values())
        gpus = cluster.gpus
        if gpus is None:
            gpus = 1.0 if cluster.accelerator or any(node.get("GPU") for node in nodes) else 0.0
        bundle = {"CPU": cluster.cpus, "GPU": gpus, **cluster.resources}
        if cluster.accelerator:
            bundle[f"accelerator_type:{cluster.accelerator}"] = 0.001
        bundle = {name: amount for name, amount in bundle.items() if amount}
        one_per_gpu = min(fits({"GPU": 1}, nodes), fits(bundle, nodes, cluster.placement)) if gpus else 0
        default = max(one_per_gpu - cluster.spares, 1)
        return cls(*(cluster.bounds or (default, default)), bundle, cluster.placement, cluster.wait, cluster.spares)

    @classmethod
    def at_start(cls, cluster: Cluster, log: Callable[[str], None], give_up: Callable[[], bool]) -> "Demand":
        """The checked demand. The hosts decide if workers get GPUs, so a cluster with no host must first add one."""
        demand = cls.of(cluster)
        demand.check()
        may_yet_get_gpus = cluster.gpus is None and "GPU" not in demand.bundle
        if may_yet_get_gpus and not demand.capacity():
            replace(demand, min_workers=1, max_workers=1).wait_for_resources(log, give_up)
            return cls.of(cluster)
        return demand

    @property
    def places(self) -> int:
        """The most that it reserves."""
        return self.max_workers + self.spares

    @property
    def is_elastic(self) -> bool:
        return self.min_workers < self.max_workers

    def capacity(self) -> int:
        """Workers that the present hosts would hold, were they idle."""
        return fits(self.bundle, live_nodes().values(), self.placement)

    def expects_hosts(self) -> bool:
        return self.wait is not None or has_autoscaler()

    def available(self) -> int:
        """Workers that fit now."""
        free = free_resources()
        return fits(self.bundle, [free.get(node, {}) for node in live_nodes()], self.placement)

    def wait_until_freed(self, own: Iterable[str], seconds: float) -> None:
        """Waits for Ray to count the places of workers that have left as free. `own` has the node of each."""
        held, deadline = Counter(own), time.monotonic() + seconds
        while time.monotonic() < deadline:
            free = free_resources()
            if all(fits(self.bundle, [free.get(node, {})]) >= held[node] for node in live_nodes()):
                return
            time.sleep(0.1)

    def describe(self) -> str:
        def amounts(of: Callable[[str], float]) -> str:
            return ", ".join(f"{of(name):g} {name}" for name in self.bundle)

        nodes, free = live_nodes(), free_resources()
        total = amounts(lambda name: sum(node.get(name, 0) for node in nodes.values()))
        unused = amounts(lambda name: sum(free.get(node, {}).get(name, 0) for node in nodes))
        strict = f", placed {self.placement}" if self.placement.startswith("strict") else ""
        needed = amounts(lambda name: self.min_workers * self.bundle[name])
        need = f"{counted(self.min_workers, 'worker')}{strict}: {needed} in all"
        return f"room for {need}; the cluster has {total} on {counted(len(nodes), 'host')}, with {unused} free"

    def check(self) -> None:
        """Refuses what can never fit. Only for a first start: later on, a host that has gone may come back."""
        if self.capacity() < self.min_workers and not self.expects_hosts():
            fix = "ask for less, or set cluster.wait if more hosts are on their way"
            if "GPU" in self.bundle:
                fix += ". Workers can share a GPU with cluster.gpus=0.5, or use none with cluster.gpus=0"
            raise InputError(f"cluster.workers: there can never be {self.describe()}; {fix}")

    def wait_for_resources(self, log: Callable[[str], None], give_up: Callable[[], bool]) -> int | None:
        """The most workers that can start now; None if told to give up.

        Reserving their resources for a moment proves that its hosts still answer, and a reservation that has to wait is
        what makes an autoscaler add hosts.
        """
        began = time.monotonic()
        limit, next_log = self.wait or DEFAULT_WAIT, began + 5
        size, group, asked = 0, None, began
        try:
            while not give_up():
                # Not at once: while a reservation is being granted, fewer workers seem to fit.
                may_resize = time.monotonic() - asked > RESIZE_SECONDS
                if group is None or (may_resize and size != self._size()):
                    release(group)
                    size, asked = self._size(), time.monotonic()
                    group = ray.util.placement_group([self.bundle] * size, self.placement.upper())
                if group.wait(0.5):
                    return size
                if time.monotonic() > next_log:
                    next_log += 60
                    log(f"waiting up to {duration(limit)} for {self.describe()}")
                if time.monotonic() - began > limit:
                    raise RunFailed(f"gave up after {duration(limit)} (cluster.wait) of waiting for {self.describe()}")
        finally:
            release(group)
        return None

    def _size(self) -> int:
        return max(min(self.available(), self.max_workers), self.min_workers)


def release(group: PlacementGroup | None) -> None:
    if group is not None:
        ray.util.remove_placement_group(group)
