"""The workers' process group.

distrain forms it itself, and not through Ray 2.61's TorchConfig, whose store listens on every interface, and whose
teardown waits 30 s for a worker that is stuck in a collective.
"""

import contextlib
import gc
import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta

import psutil
import ray
import torch
import torch.distributed as dist

from distrain.engine.parallel.connecting import connect
from distrain.engine.parallel.fence import Fence, abort_collectives
from distrain.engine.parallel.world import World
from distrain.errors import HostError
from distrain.ray.cluster.worker_checks import Gather, check_peers
from distrain.ray.workers.orders import Order
from distrain.torch_internals import all_groups, reset_group_names, set_collective_timeout

# Forming cannot be aborted, so it begins when all are ready, and a worker that is lost meanwhile costs this long.
FORMING_SECONDS, SECONDS_PER_WORKER = 15.0, 0.25
STORE_TIMEOUT = timedelta(minutes=10)  # for groups that are made later
COLLECTIVE_TIMEOUT = timedelta(days=7)  # cluster.hang_timeout decides when a wait is too long


def prepare_process() -> torch.device:
    """Returns this worker's device."""
    _use_rays_interface(ray.util.get_node_ip_address())
    # NCCL's watchdog would end a healthy worker, or abort its collectives before the fences are closed.
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_ENABLE_MONITORING="0")
    return own_device()


def own_device() -> torch.device:
    """A worker sees all of its host's GPUs, for NCCL's sake, and Ray says which is its own."""
    reserved = ray.get_gpu_ids()
    if not reserved:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        problem = f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use"
        raise HostError(f"{problem}; install a CUDA build there, or set cluster.gpus=0")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = torch.device("cuda", visible.split(",").index(str(reserved[0])) if visible else int(reserved[0]))
    torch.cuda.set_device(device)
    return device


def backend_for(device: torch.device, shares_gpu: bool) -> str:
    """NCCL needs a GPU for each worker."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and not shares_gpu else "gloo"


def _use_rays_interface(address: str) -> None:
    """Gloo would take the address of the host's name, which on many systems is a loopback one.

    NCCL would take the first interface that it finds, which may be a bridge that leads to no other host.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix


def form(order: Order, device: torch.device, backend: str, fence: Fence, gather: Gather) -> World:
    """`gather` gives every worker's value, through the hub."""
    rank, size = order.rank, len(order.nodes)
    timeout = timedelta(seconds=FORMING_SECONDS + SECONDS_PER_WORKER * size)
    store = _open_store(order, gather, timeout)
    _init(backend, store, rank, size, timeout)
    set_collective_timeout(COLLECTIVE_TIMEOUT)
    store.set_timeout(STORE_TIMEOUT)
    world = World(device, rank, size, joined=True, fence=fence)
    world.check()
    connect(world, order.hosts)
    return world


def _open_store(order: Order, gather: Gather, timeout: timedelta) -> dist.Store:
    own, size = ray.util.get_node_ip_address(), len(order.nodes)
    if ipaddress.ip_address(own).is_loopback:
        # All are on the driver's host. A TCPStore would ask the name server about 127.0.0.1 (torch 2.13).
        gather("ready", None)
        store = dist.FileStore(f"{order.scratch}/store-{order.group}", size)
        store.set_timeout(timeout)
        return store
    check_peers(own, gather)
    if order.rank:
        host, port = gather("address", None)[0]
        return dist.TCPStore(host, port, size, False, timeout)
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    with socket.create_server((own, 0), family=family, backlog=size + 8) as listener:
        host, port = gather("address", listener.getsockname()[:2])[0]
        listening = listener.detach()
        return dist.TCPStore(host, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listening)


def _init(backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    hook = sys.excepthook  # which torch would wrap once more for every group
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except RuntimeError as error:
        reset_group_names()
        raise dist.DistError(f"the workers could not form their group: {error}") from error
    finally:
        sys.excepthook = hook


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within, this process has a group of its own, for code that asks whether there is one."""
    _init("gloo", dist.HashStore(), 0, 1, COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        disband()


def disband() -> None:
    """Ends any process group, sound or not. Its other users must have let go of it."""
    if not dist.is_initialized():
        return
    groups = all_groups()
    abort_collectives()
    dist.destroy_process_group()
    gc.collect()
    # The last reference goes in a thread that can be left behind: gloo waits for collectives that may never wake.
    threading.Thread(target=groups.clear, name="distrain-disband", daemon=True).start()
