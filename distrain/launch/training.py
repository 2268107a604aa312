"""One run from start to end, under whichever launcher its config and environment call for."""

import functools
import shlex
import signal
from collections.abc import Callable

from distrain import data
from distrain.config.settings import Config
from distrain.errors import InputError, Interrupted, RunFailed
from distrain.launch import preflight, torchrun
from distrain.launch.inline import train_alone
from distrain.launch.signals import Signals
from distrain.outputs import summary, trackers, words
from distrain.outputs.console import Console
from distrain.redaction import redact_exception
from distrain.runs.attempt import Evaluating
from distrain.runs.ending import Ending
from distrain.runs.owner import OwnedRun
from distrain.runs.run import Run, open_run
from distrain.storage import Location, is_out_of_space

Trainer = Callable[[OwnedRun, Console, Signals], Ending]


def train(config: Config, base: str, on_ray: Trainer) -> Run:
    """`base` is the folder that the config's paths started from."""
    run_to_end(config, base, on_ray)
    return open_run(Location(str(config.dir)))


def run_to_end(config: Config, base: str, on_ray: Trainer, evaluating: Evaluating | None = None) -> Ending:
    """Raises unless the run finishes or stops early."""
    with Signals().caught() as signals:
        own = functools.partial(_as_owner, config, base, signals, evaluating)
        try:
            if torchrun.is_active():
                ending = _as_member(config, signals, own)
            else:
                ending = own(_prepared(train_alone) if config.cluster.workers == 0 else on_ray)
        except Exception as error:
            if is_out_of_space(error):
                raise RunFailed(Ending.crash(error).message) from None
            redact_exception(error)
            raise
    if ending.status == "failed":
        raise ending.error(ending.message)
    if ending.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGTERM)
    return ending


def meet_data(run: OwnedRun, warn: Callable[[str], None]) -> Ending | None:
    """Show the run its prepared data. Returns how it ended, if it has nothing left to do."""
    rows, fingerprints = preflight.survey(run.config, run.cache)
    run.meet_data(rows, preflight.compare_data(run, fingerprints))
    if ending := run.begin():
        trackers.catch_up(run.config, run.checkpoint, warn)
    return ending


def _prepared(trainer: Trainer) -> Trainer:
    def prepare_and_train(run: OwnedRun, console: Console, signals: Signals) -> Ending:
        if data.needs_ray(run.config):
            raise InputError(
                "data: a Ray Dataset needs Ray; run without torchrun, and set cluster.workers to 1 or more"
            )
        data.prepare(run.config, run.cache)
        return meet_data(run, console.warn) or trainer(run, console, signals)

    return prepare_and_train


def _as_member(config: Config, signals: Signals, own: Callable[[Trainer], Ending]) -> Ending:
    member = torchrun.Member(config)
    if not member.team.leads:
        return member.follow(preflight.check_code(config), signals)
    try:
        ending = own(_prepared(member.lead))
    except BaseException as error:
        member.announce(Ending.crash(error))
        raise
    member.announce(ending)
    return ending


def _as_owner(config: Config, base: str, signals: Signals, evaluating: Evaluating | None, trainer: Trainer) -> Ending:
    console = Console(signals, quiet=evaluating is not None)
    with OwnedRun(preflight.check(config), base, console.warn) as run:
        run.evaluating = evaluating
        ending = trainer(run, console, signals)
        if run.lease.lost:
            raise InputError(f"{run.folder} was taken over by another process while this one could not renew its lease")
        run.end(ending)
        if issubclass(ending.error, InputError):
            raise ending.error(ending.message)
    ended = open_run(run.folder)
    if ending.status == "failed":
        ended.reason = ""  # the whole error follows
    for line in summary.outcome(ended):
        console.say(line)
    if ending.status == "interrupted":
        console.say(f"To go on: distrain resume {shlex.quote(words.short_path(str(run.folder)))}")
    return ending
