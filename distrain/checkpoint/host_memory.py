"""How much more host memory this process can take."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

MEMBERSHIP = Path("/proc/self/cgroup")
STATUS = Path("/proc/self/status")
CGROUPS = Path("/sys/fs/cgroup")

# By the controller that /proc names, which is none in version 2: the mount, the limit, the use, and the cache in it.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes() -> int:
    """The least that the host, the process's own limits and its cgroups leave."""
    return min(psutil.virtual_memory().available, *_left_by_rlimits(), *_left_by_cgroups(), 1 << 62)


def transient_bytes() -> int:
    """How far the process is below its peak: what a step on a CPU, or a validation, is likely to take again.

    psutil 7 has no peak on Linux, and that of `getrusage` includes the peak of the process that started this one.
    """
    if not STATUS.exists():
        return 0
    kilobytes = dict(line.split()[:2] for line in STATUS.read_text().splitlines() if line.startswith("Vm"))
    return 1024 * (int(kilobytes.get("VmHWM:", kilobytes["VmRSS:"])) - int(kilobytes["VmRSS:"]))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. torch's host allocators raise no error of their own type (torch 2.13)."""
    signs = ("can't allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def _left_by_rlimits() -> Iterator[int]:
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", used.rss))):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - taken


def _left_by_cgroups() -> Iterator[int]:
    """What each cgroup leaves, up to the root: one above this process's may hold the limit, as a Slurm job's does."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, *names = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            try:
                yield _left_in(CGROUPS / mount / each, *names)
            except (OSError, ValueError):  # it is not mounted, or its limit is "max"
                continue


def _left_in(group: Path, limit: str, usage: str, cache: str) -> int:
    left = int((group / limit).read_text()) - int((group / usage).read_text())
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return left + int(statistics.get(cache, 0))
