"""One run from start to end, under whichever launcher its config and environment call for."""

import shlex
import signal
from collections.abc import Callable

from distrain import data
from distrain.config.settings import Config
from distrain.errors import InputError, Interrupted
from distrain.launch import preflight, torchrun
from distrain.launch.inline import train_alone
from distrain.launch.signals import Signals
from distrain.outputs import summary, words
from distrain.outputs.console import Console
from distrain.runs.attempt import Ending
from distrain.runs.owner import OwnedRun
from distrain.runs.run import Run, open_run
from distrain.storage import Location

Trainer = Callable[[OwnedRun, Console, Signals], Ending]


def train(config: Config, base: str, on_ray: Trainer) -> Run:
    """`base` is the folder that the config's paths started from."""
    with Signals().caught() as signals:
        if torchrun.is_active():
            ending = _as_member(config, base, signals)
        elif config.cluster.workers == 0:
            ending = _as_owner(config, base, signals, _prepared(train_alone))
        else:
            ending = _as_owner(config, base, signals, on_ray)
    if ending.status == "failed":
        raise ending.error(ending.message)
    if ending.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGTERM)
    return open_run(Location(str(config.dir)))


def _prepared(trainer: Trainer) -> Trainer:
    def prepare_and_train(run: OwnedRun, console: Console, signals: Signals) -> Ending:
        if data.needs_ray(run.config):
            raise InputError(
                "data: a Ray Dataset needs Ray; run without torchrun, and set cluster.workers to 1 or more"
            )
        data.prepare(run.config, run.cache)
        return preflight.meet_data(run) or trainer(run, console, signals)

    return prepare_and_train


def _as_member(config: Config, base: str, signals: Signals) -> Ending:
    member = torchrun.Member(config)
    if not member.team.leads:
        return member.follow(preflight.check_code(config), signals)
    try:
        ending = _as_owner(config, base, signals, _prepared(member.lead))
    except BaseException as error:
        member.announce(Ending.crash(error))
        raise
    member.announce(ending)
    return ending


def _as_owner(config: Config, base: str, signals: Signals, trainer: Trainer) -> Ending:
    console = Console(signals)
    with OwnedRun(preflight.check(config), base, console.warn) as run:
        ending = trainer(run, console, signals)
        if run.lease.lost:
            raise InputError(f"{run.folder} was taken over by another process while this one could not renew its lease")
        run.end(ending)
        if ending.error is InputError:
            raise InputError(ending.message)
    for line in summary.outcome(open_run(run.folder)):
        console.say(line)
    if ending.status == "interrupted":
        console.say(f"To go on: distrain resume {shlex.quote(words.short_path(str(run.folder)))}")
    return ending
