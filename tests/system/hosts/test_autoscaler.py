"""Ray's autoscaler, on a cluster that has scaled down to its head."""

import sys

import pytest
from hostkit import autoscaled

pytestmark = [pytest.mark.ray, pytest.mark.hosts]

DRIVER = """
import ray
from distrain.config.sections.cluster import Cluster
from distrain.ray.cluster.resources import Demand
from distrain.ray.workers.worker_pool import WorkerPool

ray.init()
demand = Demand.at_start(Cluster(workers=[1, 5]), print, lambda: False)
assert demand.bundle == {"CPU": 1, "GPU": 1} and demand.capacity() == 1, demand
pool = WorkerPool(demand, 1)
while len(pool.placed) < 2:  # it lacks four, and the autoscaler has only one more to give
    pool.ask_for_more()
    pool.wait(0.2, [])
"""


def test_a_demand_brings_a_host_takes_its_gpu_and_gets_as_many_more_as_there_can_be(tmp_path):
    with autoscaled(2, CPU=1, GPU=1) as hosts:
        driver = hosts.start(0, [sys.executable, "-c", DRIVER], tmp_path / "log")
        assert driver.wait(200) == 0, (tmp_path / "log").read_text()
