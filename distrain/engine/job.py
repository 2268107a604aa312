"""The engine's entry point, which puts a model, a strategy and a job together.

The model holds nothing of the group of workers, and the strategy nothing of the job, so each can outlive the next. Each
attempt builds all three anew.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from distrain import data
from distrain.engine.evaluation import Evaluation
from distrain.engine.loop import TrainingLoop
from distrain.engine.micro_batch_sizing import largest_that_fits
from distrain.engine.model.model import Model
from distrain.engine.parallel.ddp import Ddp
from distrain.engine.parallel.world import World
from distrain.engine.teamwork import find_damage
from distrain.engine.train_state import TrainState
from distrain.hub.messages import Link
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


class Job(Protocol):
    """What a group of workers is asked to do with a model: train it, or evaluate it."""

    def run(self) -> Outcome:
        """Every worker calls it. On a lone worker, an exception from the user's code passes through as it is."""


@dataclass
class DamageReport:
    """The job of workers that have found their checkpoint damaged: to say so."""

    damage: dict[str, str]

    def run(self) -> Outcome:
        return Outcome("interrupted", damage=self.damage)


def prepare_job(attempt: Attempt, world: World, link: Link) -> Job:
    """A collective that does the slow part of a start: it opens the data, builds the model and loads any checkpoint."""
    if attempt.checkpoint and attempt.is_unchecked and (damage := find_damage(attempt.checkpoint, world)):
        return DamageReport(damage)
    config, pin = attempt.config, world.device.type == "cuda"
    strategy = Ddp(config, attempt.plan, world)
    if attempt.evaluating:
        valid = data.open_valid(config, attempt.cache, pin=pin)
        model = Model(config, world.device, strategy.wrap)
        return Evaluation(attempt, attempt.evaluating, model, world, valid, link)
    train = data.open_train(config, attempt.cache, pin=pin)  # first, as its code may fit a vocabulary for the others
    valid = data.open_valid(config, attempt.cache, pin=pin)
    if config.micro_batch_size == "auto":
        attempt = replace(attempt, micro_batch_size=largest_that_fits(attempt, world, train))
    state = TrainState(attempt, world.device, strategy.wrap)
    strategy.connect(state.task, [turn.optimizer for turn in state.turns])
    return TrainingLoop(attempt, state, strategy, train, valid, link)
