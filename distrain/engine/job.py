"""The engine's entry point, which puts a model, a strategy and a job together.

An unsharded model holds nothing of the group of workers, and the strategy nothing of the job, so each can outlive the
next. Each attempt builds all three anew.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from distrain import data
from distrain.config.sections.run import Config
from distrain.engine.determinism import deterministic_kernels
from distrain.engine.evaluation import Evaluation
from distrain.engine.loop import TrainingLoop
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


def prepare_job(attempt: Attempt, world: World, link: Link) -> Job:
    """A collective that does the slow part of a start: it opens the data, builds the model and loads any checkpoint."""
    if attempt.checkpoint and attempt.is_unchecked and (damage := find_damage(attempt.checkpoint, world)):
        return DamageReport(damage)
    if not attempt.config.exact:
        return _prepare(attempt, world, link)
    with deterministic_kernels(world.device):
        return ExactJob(_prepare(attempt, world, link), world)


def _strategy(config: Config, world: World) -> Strategy:
    if not (config.shard and world.size > 1):
        return Ddp(config, world)
    from distrain.engine.parallel.sharding.fsdp import Fsdp

    return Fsdp(config, world)


def _prepare(attempt: Attempt, world: World, link: Link) -> Job:
    config, pin = attempt.config, world.device.type == "cuda"
    strategy = _strategy(config, world)
    if attempt.evaluating:
        valid = data.open_valid(config, attempt.cache, pin=pin)
        model = Model(config, world.device, strategy)
        if attempt.evaluating.predicting:
            return Prediction(attempt, attempt.evaluating, model, world, valid[None], link)
        return Evaluation(attempt, attempt.evaluating, model, world, valid, link)
    # First, as its code may fit a vocabulary for the others.
    train = data.open_train(config, attempt.cache, pin=pin, start=attempt.plan.start)
    valid = data.open_valid(config, attempt.cache, pin=pin)
    if config.micro_batch_size == "auto":
        attempt = replace(attempt, micro_batch_size=largest_that_fits(attempt, world, train))
    state = TrainState(attempt, world.device, strategy)
    strategy.connect(state.task, [turn.optimizer for turn in state.turns])
    return TrainingLoop(attempt, state, strategy, train, valid, link)
