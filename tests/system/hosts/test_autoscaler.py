"""Ray's autoscaler, on a cluster that has scaled down to its head."""

import sys

import pytest
from hostkit import autoscaled

pytestmark = [pytest.mark.ray, pytest.mark.hosts]

DRIVER = """
import time
import ray
from distrain.config.sections.cluster import Cluster
from distrain.ray.cluster.resources import Demand
from distrain.ray.cluster.autoscaler import AutoscalerRequest

ray.init()
demand = Demand.at_start(Cluster(workers=[1, 5]), print, lambda: False)
assert demand.bundle == {"CPU": 1, "GPU": 1} and demand.capacity() == 1, demand
assert ray.util.placement_group([demand.bundle]).wait(60)  # in place of the first worker
request = AutoscalerRequest()
while demand.capacity() < 2:  # it lacks four, and the autoscaler has only one more to give
    request.renew(demand, 1, 1)
    time.sleep(0.2)
"""


def test_a_demand_brings_a_host_takes_its_gpu_and_gets_as_many_more_as_there_can_be(tmp_path):
    with autoscaled(2, CPU=1, GPU=1) as hosts:
        driver = hosts.start(0, [sys.executable, "-c", DRIVER], tmp_path / "log")
        assert driver.wait(200) == 0, (tmp_path / "log").read_text()
