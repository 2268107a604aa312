"""One run from start to end, under whichever launcher its config and environment call for."""

import functools
import shlex
import signal
from collections.abc import Callable

from distrain import data, trackers
from distrain.config.loading import given_in_python
from distrain.config.sections.run import Config
from distrain.console import formatting, summary
from distrain.console.jobs import JobConsole
from distrain.console.progress import Console
from distrain.errors import InputError, Interrupted, RunFailed
from distrain.launch import preflight, torchrun
from distrain.launch.given_objects import with_first_workers_objects
from distrain.launch.in_process import train_alone
from distrain.launch.signals import Signals
from distrain.redaction import redact_exception
from distrain.results.run import Run, open_run
from distrain.runs.attempt import Evaluating
from distrain.runs.outcome import Outcome
from distrain.runs.owner import Log, OwnedRun
from distrain.storage import Location, is_out_of_space

Launcher = Callable[[OwnedRun, Console, Signals], Outcome]
Owner = Callable[[Config, str, Log], OwnedRun]


def train(config: Config, base: str, on_ray: Launcher) -> Run:
    """`base` is the folder that the config's paths started from."""
    run_to_end(config, base, on_ray)
    run = open_run(Location(str(config.dir)))
    run.given = given_in_python(config)
    return run


def run_to_end(
    config: Config, base: str, on_ray: Launcher, evaluating: Evaluating | None = None, owner: Owner = OwnedRun
) -> Outcome:
    """Raises unless the run finishes or stops early."""
    with Signals().caught() as signals:
        own = functools.partial(_as_owner, config, base, signals, evaluating, owner)
        try:
            if torchrun.is_active():
                outcome = _under_torchrun(config, signals, own)
            else:
                outcome = own(_prepared(train_alone) if config.cluster.workers == 0 else on_ray)
        except Exception as error:
            if is_out_of_space(error):
                raise RunFailed(Outcome.crash(error).message) from None
            redact_exception(error)
            raise
    if outcome.status == "failed":
        raise outcome.error(outcome.message)
    if outcome.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGTERM)
    return outcome


def meet_data(run: OwnedRun, warn: Callable[[str], None]) -> Outcome | None:
    """Show the run its prepared data. Returns how it ended, if it has nothing left to do."""
    extent, fingerprints = preflight.survey(run.config, run.cache)
    if run.at_fork:
        run.place_in_data(preflight.is_other_data(run.at_fork.fingerprints, fingerprints))
    run.meet_data(extent, preflight.compare_data(run, fingerprints))
    if outcome := run.begin():
        trackers.catch_up(run.config, run.checkpoint, warn)
    return outcome


def _prepared(launcher: Launcher) -> Launcher:
    def prepare_and_train(run: OwnedRun, console: Console, signals: Signals) -> Outcome:
        if data.needs_ray(run.config):
            raise InputError(
                "data: a Ray Dataset needs Ray; run without torchrun, and set cluster.workers to 1 or more"
            )
        data.prepare(run.config, run.cache)
        return meet_data(run, console.warn) or launcher(run, console, signals)

    return prepare_and_train


def _under_torchrun(config: Config, signals: Signals, own: Callable[[Launcher], Outcome]) -> Outcome:
    worker = torchrun.TorchrunWorker(config)
    config = with_first_workers_objects(config, worker.world)
    if not worker.world.is_rank_zero:
        try:
            return worker.follow(preflight.check_code(config), signals)
        finally:
            worker.take_leave()
    try:
        outcome = own(_prepared(worker.lead))
    except BaseException as error:
        worker.announce_error(error)
        raise
    worker.announce(outcome)
    return outcome


def _as_owner(
    config: Config, base: str, signals: Signals, evaluating: Evaluating | None, owner: Owner, launcher: Launcher
) -> Outcome:
    console = JobConsole(signals) if evaluating else Console(signals)
    with owner(preflight.check(config), base, console.warn) as run:
        run.evaluating = evaluating
        if evaluating and evaluating.cache:
            run.cache = evaluating.cache
        if run.trunk:
            run.trunk.share_prepared_data(run.cache)
        outcome = launcher(run, console, signals)
        if run.lease.lost:
            raise InputError(f"{run.folder} was taken over by another process while this one could not renew its lease")
        run.end(outcome)
        if issubclass(outcome.error, InputError):
            raise outcome.error(outcome.message)
    if evaluating:
        return outcome
    ended = open_run(run.folder)
    if outcome.status == "failed":
        ended.reason = ""  # the whole error follows
    for line in summary.outcome(ended):
        console.log(line)
    if outcome.status == "interrupted":
        console.log(f"To go on: distrain resume {shlex.quote(formatting.short_path(str(run.folder)))}")
    return outcome
