"""The job that scores a model on validation sets. It has no optimizer, reads no training rows and saves nothing."""

from collections.abc import Mapping

from distrain.data.source import Source
from distrain.engine.deferred_errors import DeferredErrors, Stranded, WorkerFailed
from distrain.engine.metrics.reporter import Reporter
from distrain.engine.model.forward import validation_context
from distrain.engine.model.model import Model
from distrain.engine.parallel.world import World
from distrain.engine.validation import Validator
from distrain.hub.messages import Link, Mark
from distrain.runs.attempt import Attempt, Evaluating
from distrain.runs.outcome import INTERRUPTED, Outcome
from distrain.schedule.progress import Counts, Position


class Evaluation:
    """One pass over each set, with the `ctx` that the weights had at `where` in their own run."""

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

    def run(self) -> Outcome:
        try:
            with self._model.evaluating():
                totals = self._validator.measure(self._ctx)
            self._errors.stop_if_any()
        except WorkerFailed:
            return self._errors.conclude(self._errors.outcome())
        except Stranded:
            return self._errors.conclude(None)
        decision = self._link.ask(self._reporter.report(Mark(self._position), totals))
        return INTERRUPTED if decision.value is None else Outcome("finished", metrics=decision.metrics)
