"""Checks the hosts before any worker starts on them."""

import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrain.errors import HostError
from distrain.ray.cluster import worker_checks
from distrain.ray.cluster.resources import Demand, fits, live_nodes
from distrain.storage import Location

TIMEOUT_SECONDS = 20.0


def check_hosts(demand: Demand, folder: Location, token: str) -> None:
    """Refuses hosts that are bound to fail, in the time of one small task rather than of starting workers.

    `token` is that of the lease on `folder`. As long as the other hosts might do, the workers' own checks decide.
    """
    nodes = {node: has for node, has in live_nodes().items() if fits(demand.bundle, [has])}
    passed = nodes.keys() & {ray.get_runtime_context().get_node_id()}

    def suffice(some: Iterable[str]) -> bool:
        return fits(demand.bundle, [nodes[node] for node in some], demand.placement) >= demand.min_workers

    if suffice(passed) or not suffice(nodes):
        return
    check: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(worker_checks.fault_of_host)
    arguments, deadline = (worker_checks.versions(), folder, token), time.monotonic() + TIMEOUT_SECONDS
    pending = {
        check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(*arguments): node
        for node in nodes.keys() - passed
    }
    while not suffice(passed):
        answers, _ = ray.wait(list(pending), timeout=max(deadline - time.monotonic(), 0))
        if not answers:
            return
        node = pending.pop(answers[0])
        try:
            fault = ray.get(answers[0])
        except ray.exceptions.RayError:  # a host that has just died is for the usual recovery
            return
        if not fault:
            passed.add(node)
        elif not suffice([*passed, *pending.values()]):
            raise HostError(fault)
