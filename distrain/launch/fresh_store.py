"""A part of torchrun's store that no earlier start of the workers has used.

The store outlives a restart (torch 2.13), with the dead workers' addresses in it. The count of restarts cannot tell
the starts apart, since each host's agent keeps its own.
"""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

POLL_SECONDS = 0.02
START_TIMEOUT = timedelta(minutes=30)  # as torch waits for its workers


def awaited(store: dist.Store, key: str, timeout: timedelta) -> bytes:
    """A key's value, once it has one. Python would handle no signal during a blocking `get`."""
    pause, deadline = 0.001, time.monotonic() + timeout.total_seconds()
    while not store.check([key]):
        if time.monotonic() > deadline:
            raise dist.DistError(f"worker 0 has not answered in {timeout}")
        time.sleep(pause := min(pause * 1.2, 0.25))
    return store.get(key)


def fresh_part(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Every worker calls this. Each asks under a new name, so no answer from an earlier start can reach it."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"distrain/asking/{rank}", own)
        prefix = awaited(store, f"distrain/answer/{own}", START_TIMEOUT).decode()
        store.add(f"distrain/{prefix}/joined", 1)
    else:
        prefix = own
        _answer_all(store, prefix, size)
    return dist.PrefixStore(f"distrain/{prefix}", store)


def _answer_all(store: dist.Store, prefix: str, size: int) -> None:
    keys = [f"distrain/asking/{rank}" for rank in range(1, size)]
    answered: set[bytes] = set()  # some may be dead workers' names
    deadline = time.monotonic() + START_TIMEOUT.total_seconds()
    while (joined := 1 + store.add(f"distrain/{prefix}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise dist.DistError(f"only {joined} of torchrun's {size} workers have started")
        names = set(store.multi_get(keys)) if store.check(keys) else set()
        for name in names - answered:
            store.set(f"distrain/answer/{name.decode()}", prefix)
        answered |= names
        time.sleep(POLL_SECONDS)
