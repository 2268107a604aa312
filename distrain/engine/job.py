"""The engine's entry point, which puts a model, a strategy and a job together.

An unsharded model holds nothing of the group of workers, so it can outlive one. Each attempt builds all three anew.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from distrain import data
from distrain.config.sections.run import Config
from distrain.engine.determinism import deterministic_kernels
from distrain.engine.evaluation import Evaluation
from distrain.engine.healing.handover import rejoin
from distrain.engine.healing.healable_loop import HealableLoop
from distrain.engine.healing.resident import Resident
from distrain.engine.micro_batch_sizing import largest_that_fits
from distrain.engine.model.model import Model
from distrain.engine.parallel.ddp import Ddp
from distrain.engine.parallel.strategy import Strategy
from distrain.engine.parallel.world import World
from distrain.engine.prediction import Prediction
from distrain.engine.teamwork import find_damage
from distrain.engine.train_state import TrainState
from distrain.hub.messages import Link
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


class Job(Protocol):
    """What a group of workers is asked to do with a model: train it, evaluate it, or predict with it."""

    def run(self) -> Outcome:
        """Every worker calls it. On a lone worker, an exception from the user's code passes through as it is."""


@dataclass
class DamageReport:
    """The job of workers that have found their checkpoint damaged: to say so."""

    damage: dict[str, str]

    def run(self) -> Outcome:
        return Outcome("interrupted", damage=self.damage)


@dataclass
class ExactJob:
    """A job that runs with deterministic kernels."""

    job: Job
    world: World

    def run(self) -> Outcome:
        with deterministic_kernels(self.world.device):
            return self.job.run()


def prepare_job(attempt: Attempt, world: World, link: Link, resident: Resident | None = None) -> Job:
    """A collective that does the slow part of a start: it opens the data, builds the model and loads any checkpoint.

    What training could use again with other workers is left in `resident`.
    """
    if attempt.checkpoint and attempt.is_unchecked and (damage := find_damage(attempt.checkpoint, world)):
        return DamageReport(damage)
    return _exact_if_asked(attempt, world, lambda: _prepare(attempt, world, link, resident or Resident()))


def take_over_job(attempt: Attempt, world: World, link: Link, resident: Resident, only_saves: bool) -> Job:
    """A collective: training that goes on from where the survivors of an earlier group stand, or `only_saves` there."""
    return _exact_if_asked(attempt, world, lambda: rejoin(attempt, world, link, resident, only_saves))


def build_ahead(attempt: Attempt, device: torch.device, resident: Resident) -> None:
    """For a worker that has no rank yet. What has asked for one is of no use, and is built again when it is known."""
    with deterministic_kernels(device) if attempt.config.exact else contextlib.nullcontext():
        resident.build_alone(attempt, World(device))
    if resident.is_bound:
        resident.discard()


def _exact_if_asked(attempt: Attempt, world: World, prepare: Callable[[], Job]) -> Job:
    if not attempt.config.exact:
        return prepare()
    with deterministic_kernels(world.device):
        return ExactJob(prepare(), world)


def _strategy(config: Config, world: World) -> Strategy:
    if not (config.shard and world.size > 1):
        return Ddp(config, world)
    from distrain.engine.parallel.sharding.fsdp import Fsdp

    return Fsdp(config, world)


def _prepare(attempt: Attempt, world: World, link: Link, resident: Resident) -> Job:
    config, pin = attempt.config, world.device.type == "cuda"
    strategy = _strategy(config, world)
    if attempt.evaluating:
        valid = data.open_valid(config, attempt.cache, pin=pin)
        model = Model(config, world.device, strategy)
        if attempt.evaluating.predicting:
            return Prediction(attempt, attempt.evaluating, model, world, valid[None], link)
        return Evaluation(attempt, attempt.evaluating, model, world, valid, link)
    train = resident.open_data(attempt, world)
    if config.micro_batch_size == "auto":
        attempt = replace(attempt, micro_batch_size=largest_that_fits(attempt, world, train))
    state = resident.state = TrainState(attempt, world.device, strategy)
    resident.is_bound |= state.is_bound
    resident.strategy = strategy
    strategy.connect(state.task, [turn.optimizer for turn in state.turns])
    resident.loop = HealableLoop(attempt, state, strategy, train, resident.valid, link)
    return resident.loop
