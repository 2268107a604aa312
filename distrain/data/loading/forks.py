"""What a forked process must not share with its parent, and running a function in one."""

import contextlib
import fcntl
import multiprocessing.pool
import os
import pickle
import signal
import socket
import stat
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import NoReturn, TypeVar

import torch

from distrain.data.loading.variables import variables
from distrain.data.loading.without_ray import ray_held_back
from distrain.errors import InputError

T = TypeVar("T")

_DESCRIPTORS = "/proc/self/fd"
_TIMEOUT_SECONDS = 10  # code that needs its parent's threads never ends in a fork


def _descriptors() -> Iterator[tuple[int, os.stat_result]]:
    """The open descriptors but the standard streams. None are found where there is no /proc."""
    for number in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            status = os.fstat(number)
            if number > 2:
                yield number, status


def connections() -> set[int]:
    """The open sockets and pipes, by inode."""
    return {each.st_ino for _, each in _descriptors() if stat.S_ISSOCK(each.st_mode) or stat.S_ISFIFO(each.st_mode)}


def holds_any(root: object, inodes: set[int]) -> bool:
    """Whether it holds one of these connections. Those of `multiprocessing` are made to be shared."""
    for variable in variables(root, "") if inodes else ():
        kind = type(variable.value)
        if hasattr(kind, "fileno") and not kind.__module__.startswith("multiprocessing"):
            with contextlib.suppress(Exception):  # it may be closed, or no file at all
                if os.fstat(variable.value.fileno()).st_ino in inodes:
                    return True
    return False


def holds_threads(root: object) -> bool:
    """Whether it holds a pool or a thread. In a fork it would wait for them for ever."""
    kinds = (Executor, multiprocessing.pool.Pool, threading.Thread)
    return any(issubclass(type(variable.value), kinds) for variable in variables(root, ""))


def reopen_files() -> None:
    """Give this process its own position in each file that is open for reading, whichever library opened it."""
    for number, status in list(_descriptors()):
        if not stat.S_ISREG(status.st_mode):
            continue
        flags = fcntl.fcntl(number, fcntl.F_GETFL)
        if flags & os.O_ACCMODE == os.O_WRONLY:
            continue
        with contextlib.suppress(OSError):
            own = os.open(f"{_DESCRIPTORS}/{number}", flags & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, number, os.get_inheritable(number))
            os.close(own)


def in_fork(work: Callable[[], T]) -> T | None:
    """The result of `work`, from a copy of this process, so that it leaves no trace here and prints nothing.

    An `InputError` is raised again. Any other failure gives None, as training reports that in its own place.
    """
    receiving, sending = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns of threads; a deadlock ends with the alarm
        try:
            child = os.fork()
        except OSError:  # no memory or process to spare
            os.close(receiving)
            os.close(sending)
            return None
    if not child:
        _answer(work, sending)
    os.close(sending)
    try:
        with open(receiving, "rb") as pipe:
            answer: T | InputError = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None
    finally:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if isinstance(answer, InputError):
        raise answer
    return answer


def _answer(work: Callable[[], object], sending: int) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(_TIMEOUT_SECONDS)
        _isolate()
        try:
            with ray_held_back():
                answer = work()
        except InputError as error:
            answer = error
        with open(sending, "wb") as pipe:
            pickle.dump(answer, pipe)
    finally:
        os._exit(0)


def _isolate() -> None:
    torch.set_num_threads(1)  # OpenMP's threads are gone
    silence = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(silence, standard)
    reopen_files()
    unconnected = socket.socket(socket.AF_UNIX).detach()
    for number, status in list(_descriptors()):
        if stat.S_ISSOCK(status.st_mode) and number != unconnected:  # or it would cut into the parent's conversation
            os.dup2(unconnected, number)
