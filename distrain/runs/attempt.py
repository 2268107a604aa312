"""One try at a run: what it starts from, and how it ends."""

import os
import traceback
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from distrain.config.loading import decode, storable
from distrain.config.schema import Place
from distrain.config.settings import Config
from distrain.errors import DistrainError, HostError, InputError, RunFailed, SpikeError
from distrain.plan import Plan
from distrain.runs.checkpoints import Checkpoint
from distrain.storage import Location

DIVERGED = "diverged"
PATIENCE = "out of patience"
SCHEDULER = "stopped by the sweep's scheduler"
TIME_LIMIT = "reached its time limit"

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Evaluating(NamedTuple):
    """Where, in its own run, the checkpoint stood that is only to be validated."""

    step: int
    epoch: int
    curve_steps: int


def plan_of(config: Config, rows: int) -> Plan:
    plan = Plan(rows, config.batch_size, config.factors, config.data.drop_last, config.epochs, config.steps)
    if not plan.epoch_rows:
        raise InputError(f"data.drop_last leaves nothing: there are {rows} rows, and batch_size is more than that")
    return plan


@dataclass(frozen=True)
class Attempt:
    """`cache` holds prepared data. `curve_steps` is the run's length at its first start. `token` names the lease."""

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

    def without_code(self) -> "Attempt":
        """For a process that should not have to import the user's code, or torch, to unpickle it."""
        return replace(self, config=decode(storable(self.config), Place()))


@dataclass(frozen=True)
class Ending:
    """`reason` is a few words for a person. A failure has the whole story in `message`, and its class in `error`."""

    status: Literal["finished", "stopped_early", "interrupted", "failed"]
    reason: str = ""
    message: str = ""
    error: type[DistrainError] = RunFailed

    @classmethod
    def failure(cls, error: DistrainError) -> "Ending":
        kind = next((kind for kind in (HostError, InputError, SpikeError) if isinstance(error, kind)), RunFailed)
        headline = str(error).partition("\n")[0].rstrip(":")
        return cls("failed", DIVERGED if headline.startswith(f"the run {DIVERGED}") else headline, str(error), kind)

    @classmethod
    def crash(cls, error: BaseException, where: str = "") -> "Ending":
        """An exception as text, with its traceback from the first frame that is not distrain's."""
        if isinstance(error, DistrainError):
            return cls.failure(error)
        report = traceback.TracebackException.from_exception(error)
        frames = list(report.stack)
        last_own = max((i for i, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)), default=-1)
        report.stack = traceback.StackSummary.from_list(frames[last_own + 1 :] or frames)
        heading = f"{where} raised an exception:\n" if where else ""
        return cls("failed", f"{type(error).__name__}: {error}".partition("\n")[0], heading + "".join(report.format()))

    @classmethod
    def unwritable(cls, folder: Location, what: str, error: BaseException) -> "Ending":
        advice = "The earlier checkpoints are intact: mend that, and run the same command again."
        return cls("failed", "a storage error", f"cannot write {what} in {folder}: {error}. {advice}")
