"""The workers' process group.

distrain forms it itself, and not through Ray 2.61's TorchConfig, for three reasons. That one's store listens on every
interface. Its teardown waits 30 s for a worker that is stuck in a collective. And it makes Train's controller import
torch, which every restart would wait for.
"""

import ipaddress
import os
import socket
from collections.abc import Callable
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist

from distrain.engine.parallel.connecting import connect
from distrain.engine.parallel.world import World
from distrain.errors import HostError
from distrain.ray.cluster.worker_checks import Address, Gather, check_peers

RENDEZVOUS_TIMEOUT = timedelta(minutes=10)  # the slowest worker may still be importing torch
COLLECTIVE_TIMEOUT = timedelta(days=7)  # cluster.hang_timeout decides when a wait is too long


def own_device() -> torch.device:
    """This worker's device. Train shows it all of its host's reserved GPUs, for NCCL's sake; Ray says which is its."""
    reserved = ray.get_gpu_ids()
    if not reserved:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        problem = f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use"
        raise HostError(f"{problem}; install a CUDA build there, or set cluster.gpus=0")
    device = torch.device("cuda", os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(reserved[0])))
    torch.cuda.set_device(device)
    return device


def _use_rays_interface(address: str) -> None:
    """Gloo would take the address of the host's name, which on many systems is a loopback one.

    NCCL would take the first interface that it finds, which may be a bridge that leads to no other host.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix


def form(
    rendezvous: Callable[[Address | None], Address | None], gather: Gather, shares_gpu: bool, store_file: str
) -> World | None:
    """Joins the process group. Returns None if the worker group is being shut down.

    `rendezvous` takes worker 0's address to the others. `store_file` is a path on the driver's host.
    """
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    own = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    listener = socket.create_server((own, 0), family=family, backlog=size + 8) if rank == 0 else None
    address = rendezvous(listener.getsockname()[:2] if listener else None)
    if address is None:
        return None
    device = own_device()
    _use_rays_interface(own)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(context.get_local_rank()))
    store: dist.Store
    if ipaddress.ip_address(own).is_loopback:
        # All are on the driver's host. A TCPStore would ask the name server about 127.0.0.1 (torch 2.13).
        store = dist.FileStore(store_file, size)
        store.set_timeout(RENDEZVOUS_TIMEOUT)
    else:
        check_peers(own, gather)
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(
            *address, size, rank == 0, RENDEZVOUS_TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor
        )
    has_own_gpu = device.type == "cuda" and not shares_gpu  # as NCCL needs
    backend = "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    world = World(device, rank, size, joined=True)
    connect(world, gather("hosts", socket.gethostname()))
    return world
