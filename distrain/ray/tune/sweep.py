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

from distrain import data
from distrain.config.data import Data
from distrain.config.settings import Config
from distrain.errors import InputError, Interrupted, RunFailed
from distrain.launch import preflight, torchrun
from distrain.launch.signals import Signals
from distrain.outputs import trackers, trials, words
from distrain.outputs.board import Board
from distrain.outputs.console import Console
from distrain.ray import embedded, switchboard
from distrain.ray.connection import connected
from distrain.ray.room import Demand
from distrain.ray.scouting import check_hosts
from distrain.ray.training import prepare_data
from distrain.ray.tune.dispatch import Dispatcher
from distrain.ray.tune.pools import Pools
from distrain.ray.tune.proxy import Proxy
from distrain.ray.tune.scheduling import Steering, build_scheduler, is_population
from distrain.ray.tune.searching import Search, Supply
from distrain.ray.tune.space import Space
from distrain.runs import checkpoints, layout
from distrain.runs.attempt import plan_of
from distrain.runs.run import open_run
from distrain.runs.sweep import Sweep
from distrain.sweeps import ended
from distrain.sweeps.ledger import Entry, Ledger
from distrain.sweeps.trials import MOST_CHECKED, largest_cluster, trial_config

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
        with Ledger(config, base, console.warn) as ledger:
            space = Space(ledger.tune.space)
            if (most := space.most_trials(ledger.tune)) < (ledger.tune.trials or 0):
                console.warn(f"tune.trials is {ledger.tune.trials}, but the grid has only {most} points to try")
            search = Search(ledger, space)
            over = [entry for entry in ledger.entries if entry.state in ("finished", "stopped")]

            def halted() -> bool:
                return bool(signals) or ledger.lease.lost or ledger.out_of_time

            if not halted() and (not search.exhausted or any(entry.state == "open" for entry in ledger.entries)):
                cluster = largest_cluster(ledger.tune, typical, base)
                with connected(cluster, ledger.folder / layout.RAY_LOG, ledger.tune.concurrent or 1):
                    _run_trials(ledger, typical, space, search, console, signals, halted)
            else:
                _begin(ledger, space)
            if ledger.lease.lost:
                raise InputError(f"{ledger.folder} was taken over by another process, as this one's lease had lapsed")
            ledger.end(*_ending(ledger, search, bool(signals)))
            if not signals:
                _catch_up(ledger, over, Board(console, config.validate))
    sweep = Sweep(ledger.folder, layout.read_facts(ledger.folder, layout.SWEEP) or {})
    for line in trials.outcome(sweep):
        console.say(line)
    if any(entry.state in ("open", "failed") for entry in ledger.entries):
        more = " tune.budget=MORE" if ledger.out_of_time else ""
        console.say(f"To go on: distrain resume {shlex.quote(words.short_path(sweep.dir))}{more}")
    if sweep.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGTERM)
    if sweep.status == "failed":
        raise RunFailed(sweep.reason)
    return sweep


def _begin(ledger: Ledger, space: Space) -> None:
    """Nothing that follows refuses the config."""
    ledger.begin()
    if not ledger.lease.lost:
        ended.review(ledger, space.params)


def _catch_up(ledger: Ledger, entries: list[Entry], board: Board) -> None:
    """Gives the trackers what they lack of trials that were over before this start."""
    if not ledger.config.log.to or not entries:
        return
    board.say(f"Bringing the trackers up to date with {words.counted(len(entries), 'earlier trial')}")
    for entry in entries:
        if not ledger.lease.lost and (saved := checkpoints.committed(ledger.folder_of(entry))):
            warn = board.watcher(entry).warn
            try:
                config = replace(open_run(ledger.folder_of(entry)).config, log=ledger.config.log)
            except InputError as error:
                warn(f"not sent to the trackers: {error}")
            else:
                trackers.catch_up(config, saved[-1], warn)


def _ending(ledger: Ledger, search: Search, interrupted: bool) -> tuple[str, str]:
    states = {entry.state for entry in ledger.entries}
    if interrupted:
        return "interrupted", ""
    if states and states <= {"failed", "diverged"}:
        return "failed", "every trial failed"
    if "open" not in states and search.exhausted:
        return "finished", ""
    if ledger.out_of_time:
        return "finished", "its budget of time is spent"
    return "failed", f"Tune ended before the trials did; see {layout.RAY_LOG}"


def _run_trials(
    ledger: Ledger,
    typical: Config,
    space: Space,
    search: Search,
    console: Console,
    signals: Signals,
    halted: Callable[[], bool],
) -> None:
    with signals.caught():  # ray.init has put in a handler of its own
        demand = Demand.at_start(typical.cluster, console.warn, halted)
        check_hosts(demand, ledger.folder, ledger.lease.token)
        scheduler = build_scheduler(ledger, space, plan_of(typical, _meet_data(ledger, typical, space)))
        waiting = [entry for entry in ledger.entries if entry.state == "open"]
        left = len(waiting) + space.most_trials(ledger.tune) - len(ledger.entries)
        board = Board(console, ledger.config.validate)
        with (
            contextlib.closing(_pools(ledger, typical, demand, max(left, len(waiting)), board)) as pools,
            signals.caught(patient=True),
            board.live(),
        ):
            _begin(ledger, space)
            dispatcher = Dispatcher(ledger, space, pools, board, halted, typical.data)
            supply = Supply(search, waiting, math.inf if is_population(scheduler) else len(pools), dispatcher.halted)
            try:
                _run_tune(dispatcher, supply, Steering(scheduler, ledger, search, supply, dispatcher))
                dispatcher.finish()
            except BaseException as error:
                dispatcher.fatal = error
                pools.abort()
                dispatcher.finish()
            if dispatcher.fatal:
                raise dispatcher.fatal


def _meet_data(ledger: Ledger, typical: Config, space: Space) -> int:
    """Refuses data that has changed since a trial was trained on it. Returns a typical trial's training rows."""
    cache, met = ledger.folder / layout.PREPARED, list[Data]()
    prepare_data(typical, cache)
    searched = any(key.partition(".")[0] == "data" for key in space.axes)
    for entry in islice(filter(ledger.has_saved, ledger.entries), None if searched else 1):
        try:
            config = trial_config(ledger.config, ledger.base, space.params(entry.point))
            if config.data in met or len(met) == MOST_CHECKED:
                continue
            met.append(config.data)
            if config.data != typical.data:
                prepare_data(config, cache)
            _, fingerprints = preflight.survey(config, cache)
        except InputError:  # its data is gone, which a trial that still needs it will say
            continue
        ledger.compare_data(entry, fingerprints)
    return data.open_train(typical, cache).rows


def _pools(ledger: Ledger, typical: Config, demand: Demand, trials_left: float, board: Board) -> Pools:
    wanted = ledger.tune.concurrent
    fit = max(demand.capacity() // demand.most, 1)
    if wanted and wanted > fit and not demand.expects_hosts():
        raise InputError(
            f"tune.concurrent: it is {wanted}, but only {words.counted(fit, 'trial')} can ever run at once; "
            f"each needs {demand.describe()}"
        )
    count, workers = int(min(wanted or fit, trials_left)), words.counted(demand.most, "worker")
    board.say(f"Searching {', '.join(ledger.tune.space)}: {words.counted(count, 'trial')} at a time, on {workers} each")
    return Pools(typical.cluster, demand, count)


def _run_tune(dispatcher: Dispatcher, supply: Supply, steering: Steering) -> None:
    settings = TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(dispatcher.size)}
    with (
        switchboard.serving(dispatcher) as name,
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
