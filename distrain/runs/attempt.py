"""One try at a run: what it starts from."""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from distrain.checkpoint.store import Checkpoint
from distrain.config.loading import decode, storable
from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.schedule.plan import FROM_SCRATCH, Extent, Plan, Start
from distrain.storage import Location


class Predicting(NamedTuple):
    """The folder in which workers write a prediction's parts, and its number of rows."""

    parts: Location
    rows: int


class Evaluating(NamedTuple):
    """Where, in its own run, the checkpoint stood that is only to be validated.

    `held_out` is the fingerprint of the rows that its run kept out of training, if it is to be validated on those.
    `cache` is where the run has those rows prepared, if it would take long to prepare them again.
    `callback_states` pairs a callback's place in the config with that of its state in `checkpoint`.
    """

    step: int
    epoch: int
    curve_steps: int
    held_out: str | None = None
    cache: Location | None = None
    checkpoint: Checkpoint | None = None
    callback_states: tuple[tuple[int, int], ...] = ()
    predicting: Predicting | None = None  # then it is not validated, but makes predictions for `data.valid`


def plan_of(config: Config, extent: Extent, start: Start = FROM_SCRATCH) -> Plan:
    rows, shares, buckets = extent
    limits = (config.epochs, config.steps)
    plan = Plan(rows, config.batch_total, config.factors, config.data.drop_last, *limits, shares, buckets, start)
    if not plan.epoch_rows:
        raise InputError(f"data.drop_last leaves nothing: there are {rows} rows, and batch_size is more than that")
    return plan


@dataclass(frozen=True)
class Attempt:
    """All that a group of workers needs in order to start on a run.

    `cache` holds prepared data. `curve_steps` is the length that curves span. `token` names the lease.
    """

    config: Config
    folder: Location
    cache: Location
    plan: Plan
    curve_steps: int
    micro_batch_size: int
    workers: int
    checkpoint: Checkpoint | None
    token: str
    evaluating: Evaluating | None = None
    micro_batch_size_is_set: bool = True  # by the user, as against worked out from the cluster
    replays_scheduler: bool = False  # the checkpoint's lr_scheduler was not the config's
    changed_options: tuple[str, ...] = ()  # the optimizers' options, such as lr, that the checkpoint had otherwise
    is_unchecked: bool = False  # the checkpoint's checksums are left to the workers
    began: float = field(default_factory=time.time)  # since when the run has been waiting for it
    follows_failure: bool = False

    def without_code(self) -> "Attempt":
        """For a process that should not have to import the user's code, or torch, to unpickle it."""
        return replace(self, config=decode(storable(self.config), Place()))
