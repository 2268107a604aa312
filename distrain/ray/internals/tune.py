"""The private parts of Ray Tune that distrain uses: the state of its schedulers."""

from typing import Any

from ray.tune.schedulers import MedianStoppingRule, PopulationBasedTraining, TrialScheduler


def undo_stop(scheduler: TrialScheduler, trial: Any) -> None:
    """Lets a scheduler hear again from a trial that it has stopped. Median stopping asserts that it never does."""
    if isinstance(scheduler, MedianStoppingRule):
        scheduler._stopped_trials.discard(trial)


def restore_pbt_score(scheduler: PopulationBasedTraining, trial: Any, result: dict[str, Any]) -> None:
    """Gives PBT a trial's last score from before a restart, without its acting on it."""
    if scheduler.metric in result and scheduler._time_attr in result:
        state, time = scheduler._trial_state[trial], result[scheduler._time_attr]
        scheduler._save_trial_state(state, time, result, trial)
        state.last_perturbation_time = time - time % scheduler._perturbation_interval


def mutated_keys(scheduler: PopulationBasedTraining) -> list[str]:
    return list(scheduler._hyperparam_mutations)
