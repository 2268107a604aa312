"""The schedulers that stop poor trials, as Tune takes them."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler

from distrain.metrics.ranking import badness
from distrain.ray.internals.tune import undo_stop
from distrain.ray.tune.results import LENGTH, ROWS, SCORE, WARMUP, TuneResult
from distrain.sweeps.stopping import LaggedMedian

MIN_OTHERS = 3


class LaggedMedianScheduler(FIFOScheduler):
    def __init__(self, grace: float, mode: str) -> None:
        super().__init__()
        self._rule, self._mode = LaggedMedian(grace), mode

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: TuneResult) -> str:
        loss = badness(result[SCORE], self._mode)
        stops = self._rule.stops(trial.trial_id, result["step"], result[LENGTH], loss, result[WARMUP])
        return self.STOP if stops else self.CONTINUE


class _Patient(TrialScheduler):
    """Lets a trial go on while it warms up, or while few others have come as far."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._reached: dict[str, int] = {}

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: TuneResult) -> str:
        decision: str = super().on_trial_result(tune_controller, trial, result)
        others = sum(rows >= result[ROWS] for name, rows in self._reached.items() if name != trial.trial_id)
        self._reached[trial.trial_id] = result[ROWS]
        is_too_early = result["step"] <= result[WARMUP] or others < MIN_OTHERS
        if decision == self.STOP and is_too_early:
            undo_stop(self, trial)
            return self.CONTINUE
        return decision


class PatientASHA(_Patient, ASHAScheduler):
    pass


class PatientMedian(_Patient, MedianStoppingRule):
    pass
