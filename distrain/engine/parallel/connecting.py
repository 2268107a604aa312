"""The workers' first collective, under a time limit. NCCL connects only then, and may wait for ever."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future

import torch
import torch.distributed as dist

from distrain.engine.parallel.world import World, is_lost_peer
from distrain.errors import HostError

CONNECT_SECONDS = 120.0
SECONDS_PER_WORKER = 0.25  # a large group takes longer to connect
MAX_NAMED = 8  # hosts in one message


def connect(world: World, hosts: Iterable[str]) -> None:
    """A collective on the workers' own devices. `hosts` are those of all the workers, for the message."""
    if world.size == 1:
        return
    # In a thread that can be left behind: a group's own timeout does not cover NCCL's connecting.
    connected: Future[None] = Future()
    threading.Thread(target=_all_reduce, args=(world, connected), name="distrain-connect", daemon=True).start()
    seconds = CONNECT_SECONDS + SECONDS_PER_WORKER * world.size
    try:
        connected.result(seconds)
    except TimeoutError:
        raise HostError(_unconnected(hosts, f"within {seconds:.0f}s")) from None
    except RuntimeError as error:
        if is_lost_peer(error):  # one may have died, so this is no refusal
            raise dist.DistError(_unconnected(hosts, f"({' '.join(str(error).split())})")) from error
        raise


def _all_reduce(world: World, connected: Future[None]) -> None:
    try:
        if world.device.type == "cuda":
            torch.cuda.set_device(world.device)  # each thread has its own
        world.any(True)
    except Exception as error:
        connected.set_exception(error)
    else:
        connected.set_result(None)


def _unconnected(hosts: Iterable[str], how: str) -> str:
    names = sorted(set(hosts))
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return (
        f"the workers on {', '.join(names[:MAX_NAMED])}{more} could not connect to each other {how}; "
        "set NCCL_SOCKET_IFNAME on each host to an interface that reaches the others (GLOO_SOCKET_IFNAME without "
        "GPUs), and NCCL_DEBUG=INFO to see what NCCL tries"
    )
