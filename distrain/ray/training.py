"""One run on Ray."""

import contextlib

from distrain import data, layout
from distrain.config.sections.run import Config
from distrain.console.progress import Console
from distrain.launch.signals import Signals
from distrain.launch.training import meet_data
from distrain.ray.cluster.connection import address_of, connected
from distrain.ray.cluster.host_checks import check_hosts
from distrain.ray.cluster.resources import Demand
from distrain.ray.workers.supervisor import Supervisor
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.storage import Location


def train_on_ray(run: OwnedRun, console: Console, signals: Signals) -> Outcome:
    config = run.config
    with contextlib.ExitStack() as stack:

        def connect() -> Demand:
            stack.enter_context(connected(config.cluster, run.folder / layout.RAY_LOG))
            stack.enter_context(signals.caught())  # ray.init has put in a handler of its own
            demand = Demand.at_start(config.cluster, console.warn, lambda: bool(signals))
            check_hosts(demand, run.folder, run.lease.token)
            return demand

        # Preparing data can take long, so a new run first hears what is wrong with its cluster. An old one may
        # have nothing left to do, and then needs none.
        is_new_on_a_cluster = address_of(config.cluster) and not run.checkpoint
        demand = connect() if data.needs_ray(config) or is_new_on_a_cluster else None
        prepare_data(config, run.cache)
        if outcome := meet_data(run, console.warn):
            return outcome
        demand = demand or connect()
        supervisor = Supervisor(config.cluster, demand)
        stack.callback(supervisor.release)
        with signals.caught(patient=True):
            return supervisor.train(run, console, lambda: bool(signals) or run.lease.lost)


def prepare_data(config: Config, cache: Location) -> None:
    if data.needs_ray(config):
        from distrain.ray.datasets import write_dataset

        data.prepare(config, cache, write_dataset)
    else:
        data.prepare(config, cache)
