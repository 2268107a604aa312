"""Stands in for Ray's core, on one host: an actor is a forked process, which starts at once.

The driver, the hub, the workers, their collectives and their deaths are all real.
"""

import gc
import itertools
import os
import pickle
import signal
import threading
import traceback
from concurrent import futures
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

import psutil
import ray

NODE = "ab" * 28
_lines = {}  # this process's connections, by address
_connecting = threading.Lock()


class Line:
    """A connection to one actor. Its calls arrive in order."""

    def __init__(self, address):
        self.waiting, self.numbers, self.lock, self.is_dead = {}, itertools.count(), threading.Lock(), False
        try:
            self.connection = Client(address)
        except OSError:
            self.is_dead = True
        else:
            threading.Thread(target=self.listen, daemon=True).start()

    def call(self, method, *arguments, **named):
        future = futures.Future()
        with self.lock, suppress(OSError):
            if self.is_dead:
                future.set_exception(ray.exceptions.RayActorError())
            else:
                self.waiting[number := next(self.numbers)] = future
                self.connection.send((number, method, arguments, named))
        return future

    def listen(self):
        with suppress(EOFError, OSError):
            while True:
                number, result, failure = self.connection.recv()
                future = self.waiting.pop(number)
                if failure:
                    future.set_exception(ray.exceptions.RayTaskError("a call", failure, RuntimeError(failure)))
                else:
                    future.set_result(result)
        with self.lock:
            self.is_dead = True
            self.connection.close()
        for future in self.waiting.values():
            future.set_exception(ray.exceptions.RayActorError())


class Handle:
    def __init__(self, address, pid):
        self.address, self.pid = address, pid

    def __reduce__(self):
        return Handle, (self.address, self.pid)

    def __getattr__(self, method):
        with _connecting:
            line = _lines.get(self.address) or _lines.setdefault(self.address, Line(self.address))
        return SimpleNamespace(remote=partial(line.call, method))


def _be_actor(listener, kind, options, prepare):
    """`prepare` is called with the actor's class, in the thread that takes its ordinary calls."""
    sizes = {None: options.get("max_concurrency", 1)} | options.get("concurrency_groups", {})
    pools = {group: futures.ThreadPoolExecutor(size) for group, size in sizes.items()}
    pools[None].submit(prepare, kind).result()
    actor = kind()

    def answer(connection, sending, number, method, arguments, named):
        try:
            message = pickle.dumps((number, getattr(actor, method)(*arguments, **named), ""))
        except Exception:
            message = pickle.dumps((number, None, traceback.format_exc()))
        with sending, suppress(OSError):
            connection.send_bytes(message)

    def serve(connection):
        sending = threading.Lock()
        with suppress(EOFError, OSError), connection:
            while call := connection.recv():
                group = getattr(getattr(kind, call[1]), "__ray_concurrency_group__", None)
                pools[group].submit(answer, connection, sending, *call)

    while True:
        threading.Thread(target=serve, args=(listener.accept(),), daemon=True).start()


def _be_nursery(orders):
    """Has no threads, so it is safe to fork. Its actors end with the driver."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError):
        for number in itertools.count():
            order = orders.recv()
            with Listener(address := f"\0pretend-ray-{os.getpid()}-{number}", backlog=64) as listener:
                if not (pid := os.fork()):
                    orders.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _be_actor(listener, *order)
            orders.send(Handle(address, pid))
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


class PretendRay:
    """Takes Ray's place in this process, for good. New actors first call `prepare`, which must be picklable."""

    def __init__(self, folder):
        from distrain.ray.internals import core, train  # noqa: F401  (Ray Train needs the real Ray to be imported)

        Path(folder, "session", "logs").mkdir(parents=True)
        runtime = {"get_node_id": NODE, "get_temp_dir": str(folder), "get_session_name": "session"}
        context = SimpleNamespace(**{name: partial(str, value) for name, value in runtime.items()})
        cpus = {"CPU": 64}
        ray.is_initialized, ray.get_runtime_context, ray.get_gpu_ids = lambda: True, lambda: context, list
        ray.nodes = lambda: [{"NodeID": NODE, "Alive": True, "Resources": cpus}]
        ray.remote, ray.put, ray.get, ray.wait, ray.kill = self.remote, lambda value: value, _get, _wait, _kill
        ray.util.get_node_ip_address, ray.util.remove_placement_group = lambda: "127.0.0.1", lambda group: None
        ray.util.placement_group = lambda *given, **options: SimpleNamespace(wait=lambda seconds: True)
        core.draining_nodes, core.free_resources, core.has_autoscaler = set, lambda: {NODE: cpus}, lambda: False
        self.prepare = self._orders = None

    def start(self):
        """Whatever is imported or patched by now is so in every actor."""
        gc.freeze()
        self._orders, theirs = Pipe()
        if not os.fork():
            try:
                self._orders.close()
                _be_nursery(theirs)
            finally:
                os._exit(0)
        theirs.close()

    def remote(self, **options):
        def wrap(target):
            remote = partial(self._create, target, options) if isinstance(target, type) else partial(_run, target)
            return SimpleNamespace(remote=remote, options=lambda **more: SimpleNamespace(remote=remote))

        return wrap

    def _create(self, kind, options):
        own = {name: options[name] for name in options.keys() & {"max_concurrency", "concurrency_groups"}}
        with _connecting:
            self._orders.send((kind, own, self.prepare))
            return self._orders.recv()


def _run(function, *arguments):
    future = futures.Future()
    future.set_result(function(*arguments))
    return future


def _get(references, timeout=None):
    return [each.result() for each in references] if isinstance(references, list) else references.result()


def _wait(references, num_returns=1, timeout=None, fetch_local=True):
    futures.wait(references, timeout, futures.FIRST_COMPLETED if num_returns == 1 else futures.ALL_COMPLETED)
    done = [each for each in references if each.done()][:num_returns]
    return done, [each for each in references if each not in done]


def _kill(actor):
    with suppress(ProcessLookupError):
        os.kill(actor.pid, signal.SIGKILL)
