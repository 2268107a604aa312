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
from distrain.ray.training import prepare_data
from distrain.ray.tune.dispatch import Dispatcher
from distrain.ray.tune.proxy import Proxy
from distrain.ray.tune.scheduling import Steering, build_scheduler, is_population
from distrain.ray.tune.searching import Search, Supply
from distrain.ray.tune.space import Space
from distrain.ray.tune.supervisors import Supervisors
from distrain.results.run import open_run
from distrain.results.sweep import Sweep
from distrain.runs.attempt import plan_of
from distrain.runs.metadata import SweepMetadata, TrialRecord
from distrain.sweeps import ended
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trials import MAX_CHECKED, largest_cluster, trial_config

TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output cannot be silenced
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the ledger is what a sweep resumes from
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


def run_sweep(config: Config, typical: Config, base: str) -> Sweep:
    """`typical` is the config of some trial."""
    if torchrun.is_active():
        raise InputError("a sweep runs on Ray; start it without torchrun")
    with Signals().caught() as signals:
        console = Console()
        with SweepState(config, base, console.warn) as sweep_state:
            space = Space(sweep_state.tune.space)
            if (most := space.most_trials(sweep_state.tune)) < (sweep_state.tune.trials or 0):
                console.warn(f"tune.trials is {sweep_state.tune.trials}, but the grid has only {most} points to try")
            search = Search(sweep_state, space)
            over = [entry for entry in sweep_state.entries if entry.state in ("finished", "stopped")]

            def halted() -> bool:
                return bool(signals) or sweep_state.lease.lost or sweep_state.out_of_time

            if not halted() and (not search.exhausted or any(entry.state == "open" for entry in sweep_state.entries)):
                cluster = largest_cluster(sweep_state.tune, typical, base)
                with connected(cluster, sweep_state.folder / layout.RAY_LOG, sweep_state.tune.concurrent or 1):
                    _run_trials(sweep_state, typical, space, search, console, signals, halted)
            else:
                _begin(sweep_state, space)
            if sweep_state.lease.lost:
                raise InputError(
                    f"{sweep_state.folder} was taken over by another process, as this one's lease had lapsed"
                )
            sweep_state.end(*_outcome(sweep_state, search, bool(signals)))
            if not signals:
                _catch_up(sweep_state, over, SweepProgress(console, config.validate))
    metadata = SweepMetadata.read(sweep_state.folder)
    assert metadata
    sweep = Sweep(sweep_state.folder, metadata)
    for line in trial_table.outcome(sweep):
        console.log(line)
    if any(entry.state in ("open", "failed") for entry in sweep_state.entries):
        more = " tune.budget=MORE" if sweep_state.out_of_time else ""
        console.log(f"To go on: distrain resume {shlex.quote(formatting.short_path(sweep.dir))}{more}")
    if sweep.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGTERM)
    if sweep.status == "failed":
        raise RunFailed(sweep.reason)
    return sweep


def _begin(sweep_state: SweepState, space: Space) -> None:
    """Nothing that follows refuses the config."""
    sweep_state.begin()
    if not sweep_state.lease.lost:
        ended.review(sweep_state, space.params)


def _catch_up(sweep_state: SweepState, entries: list[TrialRecord], board: SweepProgress) -> None:
    """Gives the trackers what they lack of trials that were over before this start."""
    if not sweep_state.config.log.to or not entries:
        return
    board.log(f"Bringing the trackers up to date with {formatting.counted(len(entries), 'earlier trial')}")
    for entry in entries:
        if not sweep_state.lease.lost and (saved := store.committed(sweep_state.folder_of(entry))):
            warn = board.watcher(entry).warn
            try:
                config = replace(open_run(sweep_state.folder_of(entry)).config, log=sweep_state.config.log)
            except InputError as error:
                warn(f"not sent to the trackers: {error}")
            else:
                trackers.catch_up(config, saved[-1], warn)


def _outcome(sweep_state: SweepState, search: Search, interrupted: bool) -> tuple[str, str]:
    states = {entry.state for entry in sweep_state.entries}
    if interrupted:
        return "interrupted", ""
    if states and states <= {"failed", "diverged"}:
        return "failed", "every trial failed"
    if "open" not in states and search.exhausted:
        return "finished", ""
    if sweep_state.out_of_time:
        return "finished", "its budget of time is spent"
    return "failed", f"Tune ended before the trials did; see {layout.RAY_LOG}"


def _run_trials(
    sweep_state: SweepState,
    typical: Config,
    space: Space,
    search: Search,
    console: Console,
    signals: Signals,
    halted: Callable[[], bool],
) -> None:
    with signals.caught():  # ray.init has put in a handler of its own
        demand = Demand.at_start(typical.cluster, console.warn, halted)
        check_hosts(demand, sweep_state.folder, sweep_state.lease.token)
        scheduler = build_scheduler(sweep_state, space, plan_of(typical, _meet_data(sweep_state, typical, space)))
        waiting = [entry for entry in sweep_state.entries if entry.state == "open"]
        left = len(waiting) + space.most_trials(sweep_state.tune) - len(sweep_state.entries)
        board = SweepProgress(console, sweep_state.config.validate)
        with (
            contextlib.closing(_pools(sweep_state, typical, demand, max(left, len(waiting)), board)) as pools,
            signals.caught(patient=True),
            board.live(),
        ):
            _begin(sweep_state, space)
            dispatcher = Dispatcher(sweep_state, space, pools, board, halted, typical.data)
            supply = Supply(search, waiting, math.inf if is_population(scheduler) else len(pools), dispatcher.halted)
            try:
                _run_tune(dispatcher, supply, Steering(scheduler, sweep_state, search, supply, dispatcher))
                dispatcher.finish()
            except BaseException as error:
                dispatcher.fatal = error
                pools.abort()
                dispatcher.finish()
            if dispatcher.fatal:
                raise dispatcher.fatal


def _meet_data(sweep_state: SweepState, typical: Config, space: Space) -> int:
    """Refuses data that has changed since a trial was trained on it. Returns a typical trial's training rows."""
    cache, met = sweep_state.folder / layout.PREPARED, list[Data]()
    prepare_data(typical, cache)
    searched = any(key.partition(".")[0] == "data" for key in space.axes)
    for entry in islice(filter(sweep_state.has_saved, sweep_state.entries), None if searched else 1):
        try:
            config = trial_config(sweep_state.config, sweep_state.base, space.params(entry.point))
            if config.data in met or len(met) == MAX_CHECKED:
                continue
            met.append(config.data)
            if config.data != typical.data:
                prepare_data(config, cache)
            _, fingerprints = preflight.survey(config, cache)
        except InputError:  # its data is gone, which a trial that still needs it will say
            continue
        sweep_state.compare_data(entry, fingerprints)
    return data.open_train(typical, cache).rows


def _pools(
    sweep_state: SweepState, typical: Config, demand: Demand, trials_left: float, board: SweepProgress
) -> Supervisors:
    wanted = sweep_state.tune.concurrent
    fit = max(demand.capacity() // demand.most, 1)
    if wanted and wanted > fit and not demand.expects_hosts():
        raise InputError(
            f"tune.concurrent: it is {wanted}, but only {formatting.counted(fit, 'trial')} can ever run at once; "
            f"each needs {demand.describe()}"
        )
    count, workers = int(min(wanted or fit, trials_left)), formatting.counted(demand.most, "worker")
    keys = ", ".join(sweep_state.tune.space)
    board.log(f"Searching {keys}: {formatting.counted(count, 'trial')} at a time, on {workers} each")
    return Supervisors(typical.cluster, demand, count)


def _run_tune(dispatcher: Dispatcher, supply: Supply, steering: Steering) -> None:
    settings = TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(dispatcher.size)}
    with (
        driver_rpc.serving(dispatcher) as name,
        tempfile.TemporaryDirectory() as scratch,
        embedded.environment(settings),
    ):
        # Not Tuner, which pickles its scheduler and searcher: these hold the driver's threads.
        tune.run(
            type("Trial", (Proxy,), {"switchboard": name}),
            name="sweep",
            storage_path=scratch,
            num_samples=-1,
            search_alg=supply,
            scheduler=steering,
            resources_per_trial=tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}]),
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=_folder_name,
            verbose=0,
        )


def _folder_name(trial: tune.experiment.Trial) -> str:
    return str(trial.trial_id)
