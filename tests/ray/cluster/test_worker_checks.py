"""The checks that workers make at their start, and the arithmetic of resources. No Ray is started."""

import socket
import subprocess
import sys

import pytest

from distrain import InputError
from distrain.ray.cluster import worker_checks
from distrain.ray.cluster.resources import fits

HOST = socket.gethostname()


def test_another_release_of_a_library_is_named_with_its_host_and_another_build_is_not():
    own = worker_checks.versions()
    major, minor, *_ = own["torch"].split(".")
    worker_checks.check_versions(own | {"torch": f"{major}.{minor}.9+cu130"})
    with pytest.raises(InputError, match=f"{HOST} has torch .* the driver has torch 1.0.1.*install torch==1.0.1 there"):
        worker_checks.check_versions(own | {"torch": "1.0.1+cpu"})


@pytest.mark.processes
def test_a_missing_torch_can_be_reported(monkeypatch):
    monkeypatch.setattr(worker_checks, "versions", dict)
    with pytest.raises(InputError, match=f"{HOST} has no torch"):
        worker_checks.check_versions({"torch": "2.13.0"})
    modules = "distrain.ray.workers.worker_actor, distrain.ray.workers.hub_actor"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None; import {modules}"], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_peer_that_cannot_be_reached_is_named():
    with socket.socket() as peer:
        peer.bind(("127.0.0.2", 0))

        def gather(topic, own):
            return [own, ("gpu7", peer.getsockname()) if topic == "listeners" else ""]

        with pytest.raises(InputError, match=rf"{HOST} cannot reach gpu7 at 127\.0\.0\.2, port .* any TCP port"):
            worker_checks.check_peers("127.0.0.1", gather)
        peer.listen()
        worker_checks.check_peers("127.0.0.1", gather)


@pytest.mark.parametrize(
    ("bundle", "placement", "workers"),
    [
        ({"CPU": 1, "GPU": 1}, "pack", 6),
        ({"CPU": 4, "GPU": 1}, "spread", 3),
        ({"GPU": 0.4}, "pack", 12),  # two shares on each GPU, since a share cannot span two
        ({"GPU": 1, "accelerator_type:A100": 0.001}, "pack", 4),
        ({"CPU": 1, "licence": 1}, "pack", 1),
        ({"GPU": 1}, "strict_pack", 4),
        ({"GPU": 1}, "strict_spread", 2),
    ],
)
def test_room_is_counted_host_by_host(bundle, placement, workers):
    nodes = [{"CPU": 8, "GPU": 4, "accelerator_type:A100": 1}, {"CPU": 6, "GPU": 2}, {"CPU": 3, "licence": 1}]
    assert fits(bundle, nodes, placement) == workers
