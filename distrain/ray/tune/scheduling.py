"""Builds a sweep's scheduler, replays earlier starts to it, and passes its decisions on to the workers."""

import math
from dataclasses import dataclass
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    TrialScheduler,
)

from distrain.config.sections.tune import LISTS
from distrain.errors import InputError
from distrain.ray.internals.tune import restore_pbt_score, undo_stop
from distrain.ray.tune import results
from distrain.ray.tune.dispatch import Dispatcher
from distrain.ray.tune.results import ROWS, SCORE, TuneResult
from distrain.ray.tune.searching import Search, TrialSource
from distrain.ray.tune.space import Space
from distrain.ray.tune.stopping import LaggedMedianScheduler, PatientASHA, PatientMedian
from distrain.schedule.plan import Plan
from distrain.seeding import Purpose, derive, seed_globals
from distrain.sweeps import stopping
from distrain.sweeps.sweep_state import SweepState

DEFAULT_GRACE = 1 / 16  # for asha and median


def build_scheduler(sweep: SweepState, space: Space, plan: Plan) -> TrialScheduler:
    """The scheduler that the config asks for. Its time is counted in rows. `plan` is a typical trial's."""
    options, rule = sweep.tune, sweep.config.validate

    def rows_after(steps: int) -> int:
        last = plan.step(steps - 1)
        return last.epoch * plan.epoch_rows + last.stop

    whole = rows_after(plan.length)
    first_validation = rows_after(min(plan.length, plan.steps_in(0), rule.every or plan.length))
    grace = max(round(whole * (options.grace or DEFAULT_GRACE)), first_validation)
    scheduler, is_patient = options.chosen_scheduler, options.grace is None
    if scheduler == "none":
        scheduler = FIFOScheduler()
    elif scheduler == "auto":
        scheduler = LaggedMedianScheduler(options.grace or stopping.GRACE, rule.mode)
    elif scheduler == "asha":
        rungs: dict[str, Any] = {"max_t": whole, "grace_period": grace, "reduction_factor": options.reduction}
        scheduler = (PatientASHA if is_patient else ASHAScheduler)(ROWS, **rungs, stop_last_trials=False)
    elif scheduler == "median":
        median: Any = PatientMedian if is_patient else MedianStoppingRule
        scheduler = median(ROWS, grace_period=grace, min_time_slice=math.inf)
    elif scheduler == "pbt":
        listed = {key: space.listed(key) for key, axis in space.axes.items() if axis.kind in LISTS}
        scheduler = PopulationBasedTraining(
            ROWS,
            perturbation_interval=max(math.floor(whole * options.interval), 1),
            hyperparam_mutations={**space.domains, **listed},
            custom_explore_fn=space.clamp,
            log_config=False,
        )
    if not isinstance(scheduler, TrialScheduler):
        raise InputError(f"tune.scheduler: {type(scheduler).__name__} is not a Tune TrialScheduler")
    if not scheduler.metric:
        scheduler.set_search_properties(SCORE, rule.mode)
    if not scheduler.metric:  # it has a mode of its own, and so has refused both
        scheduler.set_search_properties(SCORE, None)
    return scheduler


def is_population(scheduler: TrialScheduler) -> bool:
    """Whether it compares trials that are all under way, by pausing them."""
    return isinstance(scheduler, PopulationBasedTraining | HyperBandScheduler)


@dataclass(eq=False)
class _EndedTrial:
    """As much of a Trial as a stopping rule looks at."""

    trial_id: str
    config: dict[str, Any]
    status: str = Trial.TERMINATED


class SchedulerAdapter(TrialScheduler):
    """The scheduler as Tune sees it, around the real one.

    It lets only as many trials run as there are supervisors, and passes each decision on to the trial's workers.
    """

    def __init__(
        self, inner: TrialScheduler, sweep: SweepState, search: Search, source: TrialSource, dispatcher: Dispatcher
    ) -> None:
        super().__init__()
        self._inner, self._sweep, self._search, self._source = inner, sweep, search, source
        self._dispatcher = dispatcher
        self._to_replay = [record for record in sweep.trials if record.state != "open"]
        self._unstarted: list[Trial] = []

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        record = self._source.records[trial.trial_id]
        self._dispatcher.register(trial.trial_id, record)
        self._unstarted.append(trial)
        history = results.history(self._sweep, record)
        if is_population(self._inner):
            self._inner.on_trial_add(tune_controller, trial)
            if history and isinstance(self._inner, PopulationBasedTraining):
                restore_pbt_score(self._inner, trial, history[-1])
            return
        while self._to_replay:
            ended = self._to_replay.pop(0)
            self._replay(tune_controller, _EndedTrial(ended.name, ended.point), results.history(self._sweep, ended))
        self._replay(tune_controller, trial, history)

    def _replay(self, tune_controller: Any, trial: Any, history: list[TuneResult]) -> None:
        """Adds a trial with the validations of earlier starts, whatever the scheduler makes of them now."""
        self._inner.on_trial_add(tune_controller, trial)
        for result in history:
            self._inner.on_trial_result(tune_controller, trial, result)
            undo_stop(self._inner, trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: TuneResult) -> str:
        record = self._source.records[trial.trial_id]
        self._search.observe(record, result)
        with self._dispatcher.global_state:  # PBT draws from the global generators
            seed_globals(derive(self._sweep.config.seed, Purpose.SEARCH, int(record.name), result["step"]))
            decision: str = self._inner.on_trial_result(tune_controller, trial, result)
        if decision == self.STOP:
            self._dispatcher.stop(record)
        elif decision == self.PAUSE or trial.status == Trial.PAUSED:
            self._dispatcher.pause(record)
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: TuneResult) -> None:
        record = self._source.records[trial.trial_id]
        if record.state in ("finished", "stopped") and SCORE in result:
            self._inner.on_trial_complete(tune_controller, trial, result)
        elif not self._dispatcher.halted():
            self._inner.on_trial_error(tune_controller, trial)
        self._search.conclude(record)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        if not self._dispatcher.halted():
            self._inner.on_trial_remove(tune_controller, trial)
            self._dispatcher.stop(self._source.records[trial.trial_id])
            self._search.conclude(self._source.records[trial.trial_id])

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        """Tune's own actor for the trial has died. The trial stays open for the next start."""
        self._dispatcher.pause(self._source.records[trial.trial_id])
        self._inner.on_trial_error(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        self._sweep.note_time()
        live = list(tune_controller.get_live_trials())
        if self._dispatcher.halted():
            for trial in live:
                if trial.status == Trial.PAUSED:
                    tune_controller.stop_trial(trial)
            return None
        running = sum(trial.status in (Trial.RUNNING, Trial.PENDING) for trial in live)
        if running >= self._dispatcher.max_concurrent:
            return None
        chosen: Trial | None = self._inner.choose_trial_to_run(tune_controller)
        chosen = chosen or next(iter(self._unstarted), None)  # HyperBand takes a paused trial for one that it paused
        self._unstarted = [trial for trial in self._unstarted if trial is not chosen and not trial.is_finished()]
        return chosen

    def debug_string(self) -> str:
        return str(self._inner.debug_string())
