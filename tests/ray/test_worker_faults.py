"""Whose fault a worker's exception is, and the group's first collective."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from distrain.engine.parallel import connecting
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.errors import HostError
from distrain.ray.workers import process_group
from distrain.ray.workers.restart_policy import Exit
from distrain.ray.workers.worker import exit_for

PAIR = World(torch.device("cpu"), 0, 2)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), Exit.DEVICE_FAULT),
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), Exit.DEVICE_FAULT),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), Exit.RAISED),
        (dist.DistBackendError("NCCL error: Cuda failure 'device-side assert triggered'"), Exit.RAISED),
        (dist.DistBackendError("NCCL error: remote process exited"), Exit.LOST_PEER),
        (torch.OutOfMemoryError("CUDA out of memory"), Exit.RAISED),
        (RuntimeError("shapes cannot be multiplied"), Exit.RAISED),
    ],
)
def test_a_devices_fault_is_not_the_users_but_an_assert_is(error, expected):
    assert exit_for(error) is expected


def test_a_first_collective_that_hangs_is_given_up_with_the_hosts_and_the_remedy(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(dist, "all_reduce", lambda tensor: released.wait())
    monkeypatch.setattr(connecting, "CONNECT_SECONDS", 0)
    with pytest.raises(HostError, match=r"on gpu-a, gpu-b could not connect .*NCCL_SOCKET_IFNAME.*NCCL_DEBUG"):
        connecting.connect(PAIR, ["gpu-b", "gpu-a", "gpu-b"])
    released.set()


def test_a_first_collective_that_fails_is_quoted_and_may_be_tried_again(monkeypatch):
    def refuse(tensor):
        raise dist.DistBackendError("NCCL error\nConnection refused")

    monkeypatch.setattr(dist, "all_reduce", refuse)
    with pytest.raises(RuntimeError, match=r"gpu-a .*Connection refused.*NCCL_SOCKET_IFNAME") as caught:
        connecting.connect(PAIR, ["gpu-a"])
    assert is_lost_peer(caught.value)


@pytest.mark.parametrize(("chosen", "expected"), [({}, "=lo"), ({"NCCL_SOCKET_IFNAME": "ib"}, "ib")])
def test_both_backends_are_told_rays_interface_unless_the_user_has_chosen(monkeypatch, chosen, expected):
    monkeypatch.setattr(os, "environ", dict(chosen))
    process_group._use_rays_interface("127.0.0.1")
    assert os.environ == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": expected}
