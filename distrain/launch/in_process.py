"""Training in this process: alone, or as worker 0 under torchrun."""

import torch
import torch.distributed as dist

from distrain.config.sections.cluster import Cluster
from distrain.console.progress import Console
from distrain.engine.job import prepare_job
from distrain.engine.parallel.world import World
from distrain.errors import InputError
from distrain.hub.hub import Hub
from distrain.launch.hub_thread import HostLink
from distrain.launch.signals import Signals
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.trackers import tracked


def pick_device(cluster: Cluster, index: int = 0) -> torch.device:
    if cluster.gpus == 0 or (cluster.gpus is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise InputError(f"cluster.gpus: this host needs {index + 1} GPUs and has {found}; 0 trains on the CPU")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def lead(
    run: OwnedRun, attempt: Attempt, world: World, console: Console, signals: Signals, store: dist.Store | None = None
) -> Outcome:
    """Be worker 0 and the hub. An exception of the user's passes through as it is, for a debugger to catch."""
    watcher = tracked(console)
    hub = Hub(attempt, watcher.emit)

    def halted() -> bool:
        return signals.received is not None or run.lease.lost

    with watcher.showing(attempt, world.device.type):
        link, crashed = HostLink(hub, halted, world.size, store), True
        try:
            job = prepare_job(attempt, world, link)
            with signals.caught(patient=True):
                outcome = job.run()
            crashed = False
        finally:
            link.close(crashed)  # while the watcher is still there for the lines that the hub has yet to merge
        watcher.emit({"kind": "ended", "status": (hub.failure or outcome).status})
    return hub.failure or outcome


def train_alone(run: OwnedRun, console: Console, signals: Signals) -> Outcome:
    world = World(pick_device(run.config.cluster))
    return lead(run, run.attempt(1, 1), world, console, signals)
