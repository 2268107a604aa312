"""Training as one of torchrun's processes. Worker 0 owns the run's folder and is its hub."""

import atexit
import contextlib
import gc
import os
import pickle
import socket
import uuid
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from distrain import layout
from distrain.config.sections.run import Config
from distrain.console.progress import Console
from distrain.engine.job import prepare_job
from distrain.engine.parallel.connecting import connect
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.errors import InputError, RunFailed
from distrain.launch.fresh_store import START_TIMEOUT, awaited, fresh_part
from distrain.launch.hub_thread import GuestLink
from distrain.launch.in_process import lead, pick_device
from distrain.launch.signals import Signals
from distrain.runs import lease
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import INTERRUPTED, Outcome
from distrain.runs.owner import OwnedRun
from distrain.storage import Location

PATIENCE = timedelta(hours=6)  # worker 0 may be converting a large table while the others wait
FAREWELL = timedelta(seconds=30)  # for the others to hear how the run ended
HASTY_FAREWELL = timedelta(seconds=2)  # after a signal, which may have ended them already

_calls: list[str] = []  # the name that worker 0 has given to each call of `train`
_broken: list[Outcome] = []  # after a failure, waiting for the group to wind down might never end


def is_active() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"))


def is_first() -> bool:
    """Whether this is torchrun's worker 0, or a process on its own."""
    return not is_active() or os.environ["RANK"] == "0"


def _connect(name: str) -> dist.Store:
    """A new client of the job's store, so that one thread's wait does not hold up another."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=30))
    store.set_timeout(PATIENCE)
    return dist.PrefixStore(f"distrain/{name}", store)


def speaks_first() -> bool:
    """True in one of the job's processes, so that a message which all of them have is shown once."""
    call = _calls[-1] if _calls else f"before-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        return _connect(call).add("spoken", 1) == 1
    except (dist.DistError, RuntimeError):
        return True


def _leave() -> None:
    """A gloo thread that is still at work when the interpreter ends aborts the process (torch 2.13)."""
    gc.collect()  # DDP holds on to the group
    if dist.is_initialized() and not _broken:
        dist.destroy_process_group()


class TorchrunWorker:
    """This process's part in one call of `train`."""

    def __init__(self, config: Config) -> None:
        if config.cluster.workers not in (None, 0):
            raise InputError(
                "cluster.workers: torchrun has started the workers already; leave this out, or set it to 0"
            )
        device = pick_device(config.cluster, int(os.environ["LOCAL_RANK"]))
        if not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=fresh_part(store, rank, size), rank=rank, world_size=size)
            atexit.register(_leave)
        self.world = World(device, dist.get_rank(), dist.get_world_size(), joined=True)
        names, hosts = zip(*self.world.gather((uuid.uuid4().hex, socket.gethostname())), strict=True)
        self._name = names[0]
        _calls.append(self._name)
        self._store, self._attempts = _connect(self._name), 0
        self._folder = Location(str(config.dir))
        try:
            connect(self.world, hosts)
        except Exception as error:
            _broken.append(Outcome.crash(error))
            raise

    def _post(self, key: str, value: Any) -> Any:
        """Returns what is there: this, unless another worker was first."""
        try:
            return pickle.loads(self._store.compare_set(key, "", pickle.dumps(value)))  # type: ignore[arg-type]
        except dist.DistError:  # the store has died with its host, which the next collective will say
            return value

    def _read(self, key: str) -> Any:
        return pickle.loads(awaited(self._store, key, PATIENCE))

    def lead(self, run: OwnedRun, console: Console, signals: Signals) -> Outcome:
        """There is another attempt only if the workers find the checkpoint damaged."""
        while True:
            attempt = run.attempt(self.world.size, self.world.size)
            self._post(f"attempt/{self._attempts}", attempt.without_code())
            with self._sharing_failures():
                outcome = lead(run, attempt, self.world, console, signals, _connect(self._name))
            self._attempts += 1
            if not outcome.damage:
                return outcome
            run.note_damage(outcome.damage)

    def announce_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.announce(INTERRUPTED, HASTY_FAREWELL)
        else:
            self.announce(Outcome.crash(error))

    def announce(self, outcome: Outcome, patience: timedelta = FAREWELL) -> None:
        """Worker 0 says how the run ended, also to those that still wait for it to begin."""
        self._post(f"attempt/{self._attempts}", None)
        self._post("outcome", outcome)
        if not _broken:  # without torchrun's agent, the store lives in this process
            with contextlib.suppress(dist.DistError):
                self._store.wait([f"heard/{rank}" for rank in range(1, self.world.size)], patience)

    def follow(self, config: Config, signals: Signals) -> Outcome:
        attempt: Attempt | None
        while attempt := self._read(f"attempt/{self._attempts}"):
            with self._sharing_failures():
                lease.probe(attempt.folder, attempt.token, f"worker {self.world.rank}")
                config = replace(config, dir=attempt.config.dir, micro_batch_size=attempt.config.micro_batch_size)
                job = prepare_job(replace(attempt, config=config), self.world, GuestLink(signals.__bool__, self._store))
                with signals.caught(patient=True):
                    if not job.run().damage:
                        break
            self._attempts += 1
        outcome: Outcome = self._read("outcome")
        return outcome

    def take_leave(self) -> None:
        """Tells worker 0 not to wait for this worker, however its part has ended."""
        with contextlib.suppress(dist.DistError):
            self._store.set(f"heard/{self.world.rank}", "")

    @contextlib.contextmanager
    def _sharing_failures(self) -> Iterator[None]:
        """The first exception is the cause; the others are only peers noticing it."""
        try:
            yield
        except Exception as error:
            own = Outcome.crash(error, f"worker {self.world.rank}")
            if is_lost_peer(error):
                own = Outcome.failure(RunFailed(f"lost contact with a worker; run the command again to go on\n{error}"))
            _broken.append(own)
            first = self._post("failure", own)
            if first == own and not self.world.is_rank_zero and self._folder.exists():
                with contextlib.suppress(OSError):  # worker 0 may be ended before it learns of this
                    (self._folder / layout.ERROR).write(first.message.encode(errors="replace"))
            raise first.error(first.message) from None
