"""One sweep from start to end."""

import contextlib
import math
import shlex
import signal
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from distrain import data, layout, trackers
from distrain.checkpoint import store
from distrain.config.sections.data import Data
from distrain.config.sections.run import Config
from distrain.console import formatting, trial_table
from distrain.console.progress import Console
from distrain.console.sweep_progress import SweepProgress
from distrain.errors import InputError, Interrupted, RunFailed
from distrain.launch import preflight, torchrun
from distrain.launch.signals import Signals
from distrain.ray import driver_rpc
from distrain.ray.cluster import embedded
from distrain.ray.cluster.connection import connected
from distrain.ray.cluster.host_checks import check_hosts
from distrain.ray.cluster.resources import Demand
from distrain.ray.internals.tune import mutated_keys
from distrain.ray.training import prepare_data
from distrain.ray.tune.dispatch import Dispatcher
from distrain.ray.tune.proxy import TrialProxy
from distrain.ray.tune.scheduling import SchedulerAdapter, build_scheduler, is_population
from distrain.ray.tune.searching import Search, TrialSource
from distrain.ray.tune.space import Space
from distrain.ray.tune.supervisor_pool import SupervisorPool
from distrain.results.run import open_run
from distrain.results.sweep import Sweep
from distrain.runs.attempt import plan_of
from distrain.runs.metadata import SweepMetadata, TrialRecord
from distrain.schedule.plan import Extent
from distrain.sweeps import ended
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trials import MAX_CHECKED, check_mutable, largest_cluster, trial_config

TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output cannot be silenced
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # sweep.json is what a sweep resumes from
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


def run_sweep(config: Config, typical: Config, base: str) -> Sweep:
    """Starts the sweep, or goes on with it. `typical` is the config of some trial."""
    assert config.tune
    if config.tune.scheduler == "pbt":
        check_mutable(config, base, config.tune.space)
    elif isinstance(config.tune.scheduler, PopulationBasedTraining):
        check_mutable(config, base, mutated_keys(config.tune.scheduler))
    if torchrun.is_active():
        raise InputError("a sweep runs on Ray; start it without torchrun")
    with Signals().caught() as signals:
        console = Console()
        with SweepState(config, base, console.warn) as sweep:
            space = Space(sweep.tune.space)
            if (max_trials := space.max_trials(sweep.tune)) < (sweep.tune.trials or 0):
                console.warn(f"tune.trials is {sweep.tune.trials}, but the grid has only {max_trials} points to try")
            search = Search(sweep, space)
            over = [trial for trial in sweep.trials if trial.state in ("finished", "stopped")]

            def halted() -> bool:
                return bool(signals) or sweep.lease.lost or sweep.out_of_time

            has_work = not search.exhausted or any(trial.state == "open" for trial in sweep.trials)
            if has_work and not halted():
                cluster = largest_cluster(sweep.tune, typical, base)
                with connected(cluster, sweep.folder / layout.RAY_LOG, sweep.tune.concurrent or 1):
                    _run_trials(sweep, typical, space, search, console, signals, halted)
            else:
                _begin(sweep, space)
            if sweep.lease.lost:
                raise InputError(f"{sweep.folder} was taken over by another process, as this one's lease had lapsed")
            sweep.end(*_outcome(sweep, search, bool(signals)))
            if not signals:
                _catch_up(sweep, over, SweepProgress(console, config.validate))
    return _report(sweep, console, signals)


def _report(sweep: SweepState, console: Console, signals: Signals) -> Sweep:
    """Prints how the sweep has ended, and raises unless it has finished."""
    metadata = SweepMetadata.read(sweep.folder)
    assert metadata
    result = Sweep(sweep.folder, metadata)
    for line in trial_table.outcome(result):
        console.log(line)
    if any(trial.state in ("open", "failed") for trial in sweep.trials):
        more = " tune.budget=MORE" if sweep.out_of_time else ""
        console.log(f"To go on: distrain resume {shlex.quote(formatting.short_path(result.dir))}{more}")
    if result.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGTERM)
    if result.status == "failed":
        raise RunFailed(result.reason)
    return result


def _begin(sweep: SweepState, space: Space) -> None:
    """Stores the config, which nothing after this refuses."""
    sweep.begin()
    if not sweep.lease.lost:
        ended.review(sweep, space.params)


def _catch_up(sweep: SweepState, trials: list[TrialRecord], progress: SweepProgress) -> None:
    """Gives the trackers what they lack of trials that were over before this start."""
    if not sweep.config.log.to or not trials:
        return
    progress.log(f"Bringing the trackers up to date with {formatting.counted(len(trials), 'earlier trial')}")
    for trial in trials:
        if not sweep.lease.lost and (saved := store.committed(sweep.folder_of(trial))):
            warn = progress.watcher(trial).warn
            try:
                config = replace(open_run(sweep.folder_of(trial)).config, log=sweep.config.log)
            except InputError as error:
                warn(f"not sent to the trackers: {error}")
            else:
                trackers.catch_up(config, saved[-1], warn)


def _outcome(sweep: SweepState, search: Search, interrupted: bool) -> tuple[str, str]:
    """The sweep's status, and the reason for it."""
    states = {trial.state for trial in sweep.trials}
    if interrupted:
        return "interrupted", ""
    if states and states <= {"failed", "diverged"}:
        return "failed", "every trial failed"
    if "open" not in states and search.exhausted:
        return "finished", ""
    if sweep.out_of_time:
        return "finished", "its budget of time is spent"
    return "failed", f"Tune ended before the trials did; see {layout.RAY_LOG}"


def _run_trials(
    sweep: SweepState,
    typical: Config,
    space: Space,
    search: Search,
    console: Console,
    signals: Signals,
    halted: Callable[[], bool],
) -> None:
    with signals.caught():  # ray.init has put in a handler of its own
        demand = Demand.at_start(typical.cluster, console.warn, halted)
        check_hosts(demand, sweep.folder, sweep.lease.token)
        scheduler = build_scheduler(sweep, space, plan_of(typical, _meet_data(sweep, typical, space)))
        waiting = [trial for trial in sweep.trials if trial.state == "open"]
        left = len(waiting) + space.max_trials(sweep.tune) - len(sweep.trials)
        progress = SweepProgress(console, sweep.config.validate)
        pool = _start_pool(sweep, typical, demand, max(left, len(waiting)), progress)
        with contextlib.closing(pool), signals.caught(patient=True), progress.live():
            _begin(sweep, space)
            dispatcher = Dispatcher(sweep, space, pool, progress, halted, typical.data)
            max_live = math.inf if is_population(scheduler) else len(pool)
            source = TrialSource(search, waiting, max_live, dispatcher.halted)
            try:
                _run_tune(dispatcher, source, SchedulerAdapter(scheduler, sweep, search, source, dispatcher))
                dispatcher.finish()
            except BaseException as error:
                dispatcher.fatal = error
                pool.abort()
                dispatcher.finish()
            if dispatcher.fatal:
                raise dispatcher.fatal


def _meet_data(sweep: SweepState, typical: Config, space: Space) -> Extent:
    """Refuses data that has changed since a trial was trained on it. Returns a typical trial's extent."""
    cache, met = sweep.folder / layout.PREPARED, list[Data]()
    prepare_data(typical, cache)
    extent = data.open_train(typical, cache).extent
    searched = any(key.partition(".")[0] == "data" for key in space.axes)
    for trial in islice(filter(sweep.has_saved, sweep.trials), None if searched else 1):
        try:
            config = trial_config(sweep.config, sweep.base, space.params(trial.point))
            if config.data in met or len(met) == MAX_CHECKED:
                continue
            met.append(config.data)
            prepare_data(config, cache)
            _, fingerprints = preflight.survey(config, cache)
        except InputError:  # its data is gone, which a trial that still needs it will say
            continue
        sweep.compare_data(trial, fingerprints)
    return extent


def _start_pool(
    sweep: SweepState, typical: Config, demand: Demand, trials_left: float, progress: SweepProgress
) -> SupervisorPool:
    wanted = sweep.tune.concurrent
    fit = max(demand.capacity() // demand.places, 1)
    if wanted and wanted > fit and not demand.expects_hosts():
        raise InputError(
            f"tune.concurrent: it is {wanted}, but only {formatting.counted(fit, 'trial')} can ever run at once; "
            f"each needs {demand.describe()}"
        )
    count, workers = int(min(wanted or fit, trials_left)), formatting.counted(demand.max_workers, "worker")
    keys = ", ".join(sweep.tune.space)
    progress.log(f"Searching {keys}: {formatting.counted(count, 'trial')} at a time, on {workers} each")
    return SupervisorPool(typical.cluster, demand, count)


def _run_tune(dispatcher: Dispatcher, source: TrialSource, scheduler: SchedulerAdapter) -> None:
    settings = TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(dispatcher.max_concurrent)}
    with (
        driver_rpc.serving(dispatcher) as name,
        tempfile.TemporaryDirectory() as scratch,
        embedded.environment(settings),
    ):
        # Not Tuner, which pickles its scheduler and searcher: these hold the driver's threads.
        tune.run(
            type("Trial", (TrialProxy,), {"driver_rpc_name": name}),
            name="sweep",
            storage_path=scratch,
            num_samples=-1,
            search_alg=source,
            scheduler=scheduler,
            resources_per_trial=tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}]),
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=_folder_name,
            verbose=0,
        )


def _folder_name(trial: tune.experiment.Trial) -> str:
    return str(trial.trial_id)
