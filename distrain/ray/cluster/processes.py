"""Small tasks that look at a worker's process from its own host, for when it cannot answer for itself."""

import contextlib
import faulthandler
import os
import signal
import time
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

STACK_SIGNAL = signal.SIGURG  # which does no harm to a process that is not listening
STACK_SECONDS = 2.0
MAX_FRAMES = 25
_NOT_RUNNING = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def on_node(node: str, function: Any, *arguments: Any) -> Any:
    """A reference to the result."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(num_cpus=0, max_retries=0)(function)
    return task.options(scheduling_strategy=there).remote(*arguments)


def is_running(pid: int) -> bool:
    """One that sleeps, or holds the GIL, is."""
    try:
        return psutil.Process(pid).status() not in _NOT_RUNNING
    except psutil.NoSuchProcess:
        return False


def _stack_file(pid: int) -> Path:
    runtime = ray.get_runtime_context()
    return Path(runtime.get_temp_dir(), runtime.get_session_name(), "logs", f"distrain-stack-{pid}.txt")


def allow_stack_dumps() -> None:
    """Of this process. They need no GIL."""
    descriptor = os.open(_stack_file(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)


def stack_of(pid: int, outermost: str) -> str:
    """That of the thread which has a frame in the file `outermost`, from the innermost call up to there."""
    file, deadline = _stack_file(pid), time.monotonic() + STACK_SECONDS
    with contextlib.suppress(OSError):
        known = file.stat().st_size
        os.kill(pid, STACK_SIGNAL)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            for thread in file.read_bytes()[known:].decode(errors="replace").split("\n\n"):
                if outermost in thread:
                    frames = thread[: thread.index(outermost)].strip().splitlines()[1:-1]
                    return "\n".join(frames[:MAX_FRAMES])
    return ""
