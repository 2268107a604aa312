"""The job that scores a model on validation sets. It has no optimizer, reads no training rows and saves nothing."""

from collections.abc import Mapping

from distrain.checkpoint import store
from distrain.checkpoint.lazy import read_like
from distrain.checkpoint.shards import mesh_of
from distrain.data.source import Source
from distrain.engine.callbacks import Callbacks
from distrain.engine.deferred_errors import DeferredErrors, Stranded, WorkerFailed
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.model.forward import validation_context
from distrain.engine.model.model import Model
from distrain.engine.parallel.world import World
from distrain.engine.rollback.callback_edits import CallbackEdits
from distrain.engine.validation import Validator
from distrain.engine.validation_callbacks import ValidationCallbacks
from distrain.hub.messages import Link, Mark
from distrain.runs.attempt import Attempt, Evaluating
from distrain.runs.outcome import INTERRUPTED, Outcome
from distrain.schedule.progress import Counts, Position


class Evaluation:
    """One pass over each set, with the `ctx` that the weights had at `where` in their own run.

    Of the config's callbacks, only `on_start` and `on_validation` are called.
    """

    def __init__(
        self,
        attempt: Attempt,
        where: Evaluating,
        model: Model,
        world: World,
        sets: Mapping[str | None, Source],
        link: Link,
    ) -> None:
        config = attempt.config
        self._model, self._link = model, link
        self._errors = DeferredErrors(world)
        self._reporter = Reporter(config, world)
        self._validator = Validator(attempt, model, world, sets, link.heartbeat, self._errors)
        self._ctx = validation_context(config, where.step - 1, where.epoch, where.curve_steps)
        self._position = Position(step=where.step, epoch=where.epoch, turns={name: Counts() for name in config.turns})
        edits = CallbackEdits(model.task, world.device)
        self._callbacks = Callbacks(attempt, world, model, self._position, link.heartbeat, self._errors, edits)
        self._on_validation = ValidationCallbacks(config, self._callbacks, self._validator)
        if where.checkpoint and where.callback_states:
            states = where.checkpoint.open(store.TRAINING)["callbacks"]
            for number, stored_as in where.callback_states:
                self._callbacks.load_state_of(number, read_like(states[stored_as], None, mesh_of(model.task)))

    def run(self) -> Outcome:
        try:
            self._callbacks.start()
            self._errors.stop_if_any()
            with self._model.evaluating():
                totals = self._validator.measure(self._ctx)
                self._errors.stop_if_any()
                totals = self._on_validation.run(totals).totals
        except WorkerFailed:
            return self._errors.conclude(self._errors.outcome())
        except Stranded:
            return self._errors.conclude(None)
        decision = self._link.ask(self._reporter.report(Mark(self._position), totals))
        return INTERRUPTED if decision.value is None else Outcome("finished", metrics=decision.metrics)
