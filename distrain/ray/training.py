"""One run on Ray."""

import contextlib

from distrain import data
from distrain.config.settings import Config
from distrain.launch import preflight
from distrain.launch.signals import Signals
from distrain.outputs.console import Console
from distrain.ray.connection import connected
from distrain.ray.pool import Pool
from distrain.ray.room import Demand
from distrain.runs import layout
from distrain.runs.attempt import Ending
from distrain.runs.owner import OwnedRun
from distrain.storage import Location


def train_on_ray(run: OwnedRun, console: Console, signals: Signals) -> Ending:
    config = run.config
    with contextlib.ExitStack() as stack:
        connection = connected(config.cluster, run.folder / layout.RAY_LOG)
        if early := data.needs_ray(config):
            stack.enter_context(connection)
        prepare_data(config, run.cache)
        if ending := preflight.meet_data(run):
            return ending
        if not early:
            stack.enter_context(connection)
        stack.enter_context(signals.caught())  # ray.init has put in a handler of its own
        demand = Demand.of(config.cluster)
        demand.check()
        pool = stack.enter_context(contextlib.closing(Pool(config.cluster, demand)))
        with signals.caught(patient=True):
            return pool.train(run, console, lambda: bool(signals) or run.lease.lost)


def prepare_data(config: Config, cache: Location) -> None:
    if data.needs_ray(config):
        from distrain.ray.datasets import write_dataset

        data.prepare(config, cache, write_dataset)
    else:
        data.prepare(config, cache)
