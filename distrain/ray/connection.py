"""Which Ray a driver uses: one that the program has started, a running cluster, or an embedded one."""

import contextlib
import math
import os
from collections.abc import Iterator

import ray

from distrain.config.cluster import Cluster
from distrain.errors import InputError
from distrain.ray import chatter, embedded, internals
from distrain.storage import Location

TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",  # it takes over the user's root logger
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drain notices itself
}


def address_of(cluster: Cluster) -> str | None:
    address = cluster.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


@contextlib.contextmanager
def connected(cluster: Cluster, log: Location, pools: int = 1) -> Iterator[None]:
    """`pools` is how many groups of workers are wanted at once."""
    settings = {name: os.environ.get(name, value) for name, value in TRAIN_SETTINGS.items()}
    with chatter.diverted(log) as write, embedded.environment(settings), contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if address := address_of(cluster):
                stack.enter_context(_attached(address))
            else:
                most = cluster.bounds[1] if cluster.bounds else 1
                stack.enter_context(embedded.running(math.ceil(pools * most * cluster.cpus)))
            internals.divert_worker_logs(write)
        yield


@contextlib.contextmanager
def _attached(address: str) -> Iterator[None]:
    try:
        ray.init(address=address, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cluster.address: cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
