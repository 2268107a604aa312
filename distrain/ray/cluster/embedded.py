"""A Ray of distrain's own: on loopback, with no outside connection, and nothing left behind."""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
import ray

from distrain.ray.internals.core import (
    LEAN_SYSTEM_CONFIG,
    forget_auth_token,
    in_own_sessions,
    on_loopback,
    without_cluster_services,
)

SHARED_CPUS = 4  # this many CPUs may be asked of a machine with fewer


@contextlib.contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def running(cpus: int) -> Iterator[None]:
    """Starts Ray for the length of the block. `cpus` is how many the work at hand wants."""
    cpus = min(cpus, SHARED_CPUS)
    short = len(tempfile.gettempdir()) < 20  # Ray's socket paths must fit in 107 bytes
    with tempfile.TemporaryDirectory(prefix="dt", dir=None if short else "/tmp", ignore_cleanup_errors=True) as scratch:
        # Ray 2.61's head asks cloud metadata addresses where it is, even with usage statistics off,
        # unless this file is in its home. Workers get the user's real home back.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(scratch, "token").write_text(secrets.token_hex(32))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        for_workers = {"HOME": os.path.expanduser("~"), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        token = {"RAY_AUTH_TOKEN_PATH": f"{scratch}/token"}
        quiet = {"HOME": scratch, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with environment(token), on_loopback():
            try:
                forget_auth_token()
                with environment(quiet), in_own_sessions(), without_cluster_services():
                    ray.init(
                        address="local",
                        num_cpus=cpus if cpus > cores() else None,
                        include_dashboard=False,
                        configure_logging=False,
                        runtime_env={"env_vars": for_workers},
                        _temp_dir=scratch,
                        _system_config=dict(LEAN_SYSTEM_CONFIG),
                    )
                yield
            finally:
                started = _started_by_ray(scratch)
                ray.shutdown()
                _kill(started)
                forget_auth_token()


def _started_by_ray(scratch: str) -> list[psutil.Process]:
    """The descendants of this process that belong to this Ray, and not those that the user's program started."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(scratch in argument for argument in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


def _kill(processes: list[psutil.Process]) -> None:
    """Kills them, as ray.shutdown leaves workers to notice by themselves, which a frozen or busy one does not."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=0.5)
