"""How many workers a cluster has room for, and waiting until it has."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup

from distrain.config.sections.cluster import Cluster
from distrain.console.formatting import counted, duration
from distrain.errors import InputError, RunFailed
from distrain.ray import internals

Resources = Mapping[str, float]
USUAL_WAIT = 900.0
RESIZE_SECONDS = 3.0


def fits(bundle: Resources, nodes: Iterable[Resources], placement: str = "pack") -> int:
    """How many workers these nodes hold."""

    def per_node(node: Resources) -> int:
        held = []
        for name, amount in bundle.items():
            have = node.get(name, 0) + 1e-6
            whole = name == "GPU" and amount < 1  # a share cannot span two GPUs
            held.append(int(have) * int(1 / amount + 1e-6) + int(have % 1 / amount) if whole else int(have / amount))
        return min(held)

    counts = [per_node(node) for node in nodes]
    if placement == "strict_pack":
        return max(counts, default=0)
    return sum(min(count, 1) if placement == "strict_spread" else count for count in counts)


def live_nodes() -> dict[str, Resources]:
    leaving = internals.draining_nodes()
    return {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in leaving}


def all_answer(nodes: set[str]) -> bool:
    """Ray takes half a minute to declare a host dead, but a reservation there fails to come through at once."""
    known = live_nodes()
    if not nodes <= known.keys():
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
    """From `least` to `most` workers, each reserving `bundle`."""

    least: int
    most: int
    bundle: dict[str, float]
    placement: str
    wait: float | None

    @classmethod
    def of(cls, cluster: Cluster) -> "Demand":
        nodes = list(live_nodes().values())
        has_gpus = any(node.get("GPU") for node in nodes)
        gpus = float(has_gpus or bool(cluster.accelerator)) if cluster.gpus is None else cluster.gpus
        bundle = {"CPU": cluster.cpus, "GPU": gpus, **cluster.resources}
        bundle |= {f"accelerator_type:{cluster.accelerator}": 0.001} if cluster.accelerator else {}
        bundle = {name: amount for name, amount in bundle.items() if amount}
        usual = max(min(fits({"GPU": 1}, nodes), fits(bundle, nodes, cluster.placement)), 1) if gpus else 1
        return cls(*(cluster.bounds or (usual, usual)), bundle, cluster.placement, cluster.wait)

    @classmethod
    def at_start(cls, cluster: Cluster, log: Callable[[str], None], give_up: Callable[[], bool]) -> "Demand":
        """Whether workers get GPUs depends on the hosts, so a cluster that has scaled to nothing must first add one."""
        demand = cls.of(cluster)
        demand.check()
        if cluster.gpus is None and "GPU" not in demand.bundle and not demand.capacity():
            replace(demand, least=1, most=1).wait_for_room(log, give_up)
            return cls.of(cluster)
        return demand

    def capacity(self) -> int:
        """Workers that the present hosts would hold, were they idle."""
        return fits(self.bundle, live_nodes().values(), self.placement)

    def expects_hosts(self) -> bool:
        return self.wait is not None or internals.may_grow()

    def room(self, own: Iterable[str] = ()) -> int:
        """Workers that fit now. `own` has the node of each worker that would give up its place."""
        free, held = internals.free_resources(), Counter(own)
        nodes = [
            {name: free.get(node, {}).get(name, 0) + held[node] * amount for name, amount in self.bundle.items()}
            for node in live_nodes()
        ]
        return fits(self.bundle, nodes, self.placement)

    def await_vacancy(self, own: Iterable[str], seconds: float) -> None:
        """`own` has the node of each worker that has left. Ray counts its place as free only a moment later."""
        held, deadline = Counter(own), time.monotonic() + seconds
        while time.monotonic() < deadline:
            free = internals.free_resources()
            if all(fits(self.bundle, [free.get(node, {})]) >= held[node] for node in live_nodes()):
                return
            time.sleep(0.1)

    def describe(self) -> str:
        def amounts(of: Callable[[str], float]) -> str:
            return ", ".join(f"{of(name):g} {name}" for name in self.bundle)

        nodes, free = live_nodes(), internals.free_resources()
        total = amounts(lambda name: sum(node.get(name, 0) for node in nodes.values()))
        unused = amounts(lambda name: sum(free.get(node, {}).get(name, 0) for node in nodes))
        strict = f", placed {self.placement}" if self.placement.startswith("strict") else ""
        need = f"{counted(self.least, 'worker')}{strict}: {amounts(lambda name: self.least * self.bundle[name])} in all"
        return f"room for {need}; the cluster has {total} on {counted(len(nodes), 'host')}, with {unused} free"

    def check(self) -> None:
        """At a first start. Later on, a host that has gone may come back."""
        if self.capacity() < self.least and not self.expects_hosts():
            fix = "ask for less, or set cluster.wait if more hosts are on their way"
            if "GPU" in self.bundle:
                fix += ". Workers can share a GPU with cluster.gpus=0.5, or use none with cluster.gpus=0"
            raise InputError(f"cluster.workers: there can never be {self.describe()}; {fix}")

    def wait_for_room(self, log: Callable[[str], None], give_up: Callable[[], bool]) -> int | None:
        """The most workers that can start now; None if told to give up.

        Reserving the room for a moment proves that its hosts still answer, and a reservation that has to wait is
        what makes an autoscaler add hosts.
        """
        began = time.monotonic()
        limit, next_word = self.wait or USUAL_WAIT, began + 5
        size, group, asked = 0, None, began
        try:
            while not give_up():
                # Not at once: a reservation that is being granted makes the room look smaller.
                if group is None or (time.monotonic() - asked > RESIZE_SECONDS and size != self._size()):
                    release(group)
                    size, asked = self._size(), time.monotonic()
                    group = ray.util.placement_group([self.bundle] * size, self.placement.upper())
                if group.wait(0.5):
                    return size
                if time.monotonic() > next_word:
                    next_word += 60
                    log(f"waiting up to {duration(limit)} for {self.describe()}")
                if time.monotonic() - began > limit:
                    raise RunFailed(f"gave up after {duration(limit)} (cluster.wait) of waiting for {self.describe()}")
        finally:
            release(group)
        return None

    def _size(self) -> int:
        return max(min(self.room(), self.most), self.least)


def release(group: PlacementGroup | None) -> None:
    if group is not None:
        ray.util.remove_placement_group(group)
