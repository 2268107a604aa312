"""What a Ray Train worker runs: it joins its group, then takes job after job from the hub."""

import os
import pickle
import socket
import sys
from typing import Any

import ray
import ray.train
import torch

from distrain.engine.job import prepare_job
from distrain.engine.parallel.world import World, is_lost_peer
from distrain.hub.messages import WAITING, Heartbeat
from distrain.ray.upload.packed_attempt import PackedAttempt
from distrain.ray.workers import process_group
from distrain.ray.workers.hub_actor import WorkerInfo, WorkerResult
from distrain.ray.workers.hub_client import ActorLink
from distrain.ray.workers.reset import WorkerReset
from distrain.ray.workers.restart_policy import Exit
from distrain.runs import lease
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


def serve(hub: Any, shares_gpu: bool, store_file: str) -> None:
    """Returns when the group is shut down. After an exception it tells the hub, and takes no more jobs."""
    rank, runtime = ray.train.get_context().get_world_rank(), ray.get_runtime_context()
    info = WorkerInfo(socket.gethostname(), runtime.get_node_id(), os.getpid(), pickle.dumps(runtime.current_actor))
    where, link = f"worker {rank} on {info.host}", None
    sent: PackedAttempt | None = None
    try:
        world = process_group.form(
            lambda address: ray.get(hub.join.remote(rank, info, address)),
            lambda topic, value: ray.get(hub.gather.remote(topic, rank, value)),
            shares_gpu,
            store_file,
        )
        if world is None:
            return
        link, reset, number = ActorLink(hub, rank, world.size), WorkerReset(), 0
        while message := ray.get(hub.next_job.remote(number)):
            number, packed = message
            link.begin(number)
            sent = PackedAttempt.unpack(packed)
            outcome = _work(sent.enter(), world, link)
            link.heartbeat.doing = WAITING
            link.end()
            ray.get(hub.done.remote(rank, WorkerResult(outcome)))
            reset.restore(world.device)
    except ray.exceptions.RayActorError:
        raise
    except BaseException as error:  # also a sys.exit in the user's code
        # As text: Train would retry an exception, and one that cannot be unpickled would look like a dead worker.
        outcome = Outcome.crash(error, where)
        outcome = sent.explained(outcome) if sent else outcome
        result = WorkerResult(outcome, exit_for(error), link.heartbeat if link else Heartbeat())
        if link:
            link.end()
        ray.get(hub.done.remote(rank, result))
        ray.get(hub.next_job.remote(sys.maxsize))  # to return would tell Train that all went well
    finally:
        if link:
            link.close()


def exit_for(error: BaseException) -> Exit:
    """Whose fault an exception is. A device-side assert is the code's or the data's, even if NCCL reports it."""
    if "device-side assert" in str(error):
        return Exit.RAISED
    if isinstance(error, torch.AcceleratorError):
        return Exit.DEVICE_FAULT
    return Exit.LOST_PEER if is_lost_peer(error) else Exit.RAISED


def _work(attempt: Attempt, world: World, link: ActorLink) -> Outcome:
    lease.probe(attempt.folder, attempt.token, f"worker {world.rank}")
    job = prepare_job(attempt, world, link)
    link.start_clock()
    return job.run()
