"""Training in this process: alone, or as worker 0 under torchrun."""

import torch
import torch.distributed as dist

from distrain.config.cluster import Cluster
from distrain.engine.loop import Loop
from distrain.engine.team import Team
from distrain.errors import InputError
from distrain.hub.hub import Hub
from distrain.launch.link import HostLink
from distrain.launch.signals import Signals
from distrain.outputs.console import Console
from distrain.outputs.trackers import tracked
from distrain.runs.attempt import Attempt
from distrain.runs.ending import Ending
from distrain.runs.owner import OwnedRun


def pick_device(cluster: Cluster, index: int = 0) -> torch.device:
    if cluster.gpus == 0 or (cluster.gpus is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise InputError(f"cluster.gpus: this host needs {index + 1} GPUs and has {found}; 0 trains on the CPU")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def lead(
    run: OwnedRun, attempt: Attempt, team: Team, console: Console, signals: Signals, store: dist.Store | None = None
) -> Ending:
    """Be worker 0 and the hub. An exception of the user's passes through as it is, for a debugger to catch."""
    watcher = tracked(console)
    hub = Hub(attempt, watcher.tell)

    def halted() -> bool:
        return signals.received is not None or run.lease.lost

    with watcher.showing(attempt, team.device.type):
        link, crashed = HostLink(hub, halted, team.size, store), True
        try:
            loop = Loop(attempt, team, link)
            with signals.caught(patient=True):
                ending = loop.run()
            crashed = False
        finally:
            link.close(crashed)  # while the watcher is still there for the lines that the hub has yet to merge
        watcher.tell({"kind": "ended", "status": (hub.failure or ending).status})
    return hub.failure or ending


def train_alone(run: OwnedRun, console: Console, signals: Signals) -> Ending:
    team = Team(pick_device(run.config.cluster))
    return lead(run, run.attempt(1, 1), team, console, signals)
