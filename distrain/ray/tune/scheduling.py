"""Tune's schedulers, counting rows, with the memory of earlier starts."""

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
from distrain.ray import internals
from distrain.ray.tune import results
from distrain.ray.tune.dispatch import Dispatcher
from distrain.ray.tune.results import ROWS, SCORE, Result
from distrain.ray.tune.searching import Search, Supply
from distrain.ray.tune.space import Space
from distrain.ray.tune.stopping import LaggedMedianScheduler, PatientASHA, PatientMedian
from distrain.schedule.plan import Plan
from distrain.seeding import Purpose, derive, seed_globals
from distrain.sweeps import stopping
from distrain.sweeps.sweep_state import SweepState

USUAL_GRACE = 1 / 16  # for asha and median


def build_scheduler(sweep_state: SweepState, space: Space, plan: Plan) -> TrialScheduler:
    """`plan` is a typical trial's."""
    options, rule = sweep_state.tune, sweep_state.config.validate

    def rows_after(steps: int) -> int:
        last = plan.step(steps - 1)
        return last.epoch * plan.epoch_rows + last.stop

    whole = rows_after(plan.length)
    first_validation = rows_after(min(plan.length, plan.steps_in(0), rule.every or plan.length))
    grace = max(round(whole * (options.grace or USUAL_GRACE)), first_validation)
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
        scheduler.set_search_properties(SCORE, None if getattr(scheduler, "_mode", None) else rule.mode)
    return scheduler


def is_population(scheduler: TrialScheduler) -> bool:
    """Such a scheduler compares trials that are all under way, by pausing them."""
    return isinstance(scheduler, PopulationBasedTraining | HyperBandScheduler)


@dataclass(eq=False)
class _Past:
    """As much of a Trial as a stopping rule looks at."""

    trial_id: str
    config: dict[str, Any]
    status: str = Trial.TERMINATED


class Steering(TrialScheduler):
    """Stands between Tune and the real scheduler. It lets only as many trials run as there are pools, and passes each
    decision on to the trial's workers."""

    def __init__(
        self, inner: TrialScheduler, sweep_state: SweepState, search: Search, supply: Supply, dispatcher: Dispatcher
    ) -> None:
        super().__init__()
        self._inner, self._sweep_state, self._search, self._supply = inner, sweep_state, search, supply
        self._dispatcher = dispatcher
        self._past = [entry for entry in sweep_state.entries if entry.state != "open"]
        self._unstarted: list[Trial] = []

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        entry, past, self._past = self._supply.entries[trial.trial_id], self._past, []
        self._dispatcher.know(trial.trial_id, entry)
        self._unstarted.append(trial)
        history = results.history(self._sweep_state, entry)
        if is_population(self._inner):
            self._inner.on_trial_add(tune_controller, trial)
            if history and isinstance(self._inner, PopulationBasedTraining):
                internals.remind_pbt(self._inner, trial, history[-1])
            return
        retold: list[Any] = [(_Past(each.name, each.point), results.history(self._sweep_state, each)) for each in past]
        for stand_in, told in [*retold, (trial, history)]:
            self._inner.on_trial_add(tune_controller, stand_in)
            for result in told:
                self._inner.on_trial_result(tune_controller, stand_in, result)
                internals.pardon(self._inner, stand_in)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        entry = self._supply.entries[trial.trial_id]
        self._search.observe(entry, result)
        with self._dispatcher.global_state:  # PBT draws from the global generators
            seed_globals(derive(self._sweep_state.config.seed, Purpose.SEARCH, int(entry.name), result["step"]))
            decision: str = self._inner.on_trial_result(tune_controller, trial, result)
        if decision == self.STOP:
            self._dispatcher.stop(entry)
        elif decision == self.PAUSE or trial.status == Trial.PAUSED:
            self._dispatcher.pause(entry)
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        entry = self._supply.entries[trial.trial_id]
        if entry.state in ("finished", "stopped") and SCORE in result:
            self._inner.on_trial_complete(tune_controller, trial, result)
        elif not self._dispatcher.halted():
            self._inner.on_trial_error(tune_controller, trial)
        self._search.conclude(entry)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        if not self._dispatcher.halted():
            self._inner.on_trial_remove(tune_controller, trial)
            self._dispatcher.stop(self._supply.entries[trial.trial_id])
            self._search.conclude(self._supply.entries[trial.trial_id])

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        """Tune's own actor for the trial has died. The trial stays open for the next start."""
        self._dispatcher.pause(self._supply.entries[trial.trial_id])
        self._inner.on_trial_error(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        self._sweep_state.note_time()
        live = list(tune_controller.get_live_trials())
        if self._dispatcher.halted():
            for trial in live:
                if trial.status == Trial.PAUSED:
                    tune_controller.stop_trial(trial)
            return None
        if sum(trial.status in (Trial.RUNNING, Trial.PENDING) for trial in live) >= self._dispatcher.size:
            return None
        chosen: Trial | None = self._inner.choose_trial_to_run(tune_controller)
        chosen = chosen or next(iter(self._unstarted), None)  # HyperBand takes a paused trial for one that it paused
        self._unstarted = [trial for trial in self._unstarted if trial is not chosen and not trial.is_finished()]
        return chosen

    def debug_string(self) -> str:
        return str(self._inner.debug_string())
