"""What a Ray Train worker runs: it joins its group, then takes job after job from the hub."""

import contextlib
import os
import socket
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from distrain.engine.loop import Loop
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.hub.messages import WAITING, Heartbeat
from distrain.ray import internals
from distrain.ray.cluster import worker_checks
from distrain.ray.upload.package import Arrival, Package, parcel_for
from distrain.ray.workers import process_group
from distrain.ray.workers.hub_actor import WorkerInfo, WorkerResult
from distrain.ray.workers.hub_client import ActorLink
from distrain.ray.workers.reset import WorkerReset
from distrain.runs import lease
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class Job:
    """An attempt, pickled apart because it may hold the user's classes, and where the driver found those."""

    attempt: bytes
    parcel: Package | None
    import_paths: list[str] = field(default_factory=lambda: [os.path.abspath(path) for path in sys.path])
    folder: str = field(default_factory=os.getcwd)

    @classmethod
    def pack(cls, attempt: Attempt) -> bytes:
        return bytes(cloudpickle.dumps(cls(cloudpickle.dumps(attempt), parcel_for(attempt.config))))

    def enter(self) -> Attempt:
        """Returns the attempt with its paths as this host has them."""
        arrival = self.parcel.open(os.path.join(internals.session_folder(), "distrain")) if self.parcel else Arrival()
        # Copies go first: the host may have an older version of the code at the driver's path.
        sys.path[:0] = [copy for path in self.import_paths if (copy := arrival.folder(path)) != path]
        sys.path += [path for path in self.import_paths if path not in sys.path and os.path.exists(path)]
        with contextlib.suppress(OSError):
            os.chdir(arrival.folder(self.folder))
        attempt: Attempt = cloudpickle.loads(self.attempt)
        if self.parcel:
            done_with = "init_from" if attempt.checkpoint else None
            needs = {key: path for key, path in self.parcel.needs.items() if key != done_with}
            worker_checks.check_inputs(needs, self.parcel.key_files)
        return replace(attempt, config=arrival.config(attempt.config))


def serve(hub: Any, shares_gpu: bool, store_file: str) -> None:
    rank, runtime = ray.train.get_context().get_world_rank(), ray.get_runtime_context()
    member = WorkerInfo(socket.gethostname(), runtime.get_node_id(), os.getpid(), runtime.current_actor)
    where, link = f"worker {rank} on {member.host}", None
    parcel: Package | None = None
    try:
        world = process_group.form(
            lambda address: ray.get(hub.join.remote(rank, member, address)),
            lambda topic, value: ray.get(hub.gather.remote(topic, rank, value)),
            shares_gpu,
            store_file,
        )
        link, slate, number = ActorLink(hub, rank, world.size if world else 1), WorkerReset(), 0
        while world and (job := ray.get(hub.next_job.remote(number))):
            number = job[0]
            link.begin(number)
            taken: Job = cloudpickle.loads(job[1])
            parcel = taken.parcel
            outcome = _work(taken.enter(), world, link)
            link.heartbeat.doing = WAITING
            link.end()
            ray.get(hub.done.remote(rank, WorkerResult(outcome)))
            slate.wipe(world.device)
    except ray.exceptions.RayActorError:
        raise
    except BaseException as error:  # also a sys.exit in the user's code
        # As text: Train would retry an exception, and one that cannot be unpickled would look like a dead worker.
        outcome = Outcome.crash(error, where)
        outcome = parcel.explained(outcome) if parcel else outcome
        result = WorkerResult(outcome, link.heartbeat if link else Heartbeat(), is_lost_peer(error))
        if link:
            link.end()
        ray.get(hub.done.remote(rank, result))
        ray.get(hub.next_job.remote(sys.maxsize))  # to return would tell Train that all went well
    finally:
        if link:
            link.close()


def _work(attempt: Attempt, world: World, link: ActorLink) -> Outcome:
    lease.probe(attempt.folder, attempt.token, f"worker {world.rank}")
    loop = Loop(attempt, world, link)
    link.start_clock()
    return loop.run()
