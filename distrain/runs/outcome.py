"""How an attempt at a run ends."""

import os
import traceback
from dataclasses import dataclass
from typing import Literal

from distrain.errors import DistrainError, HostError, InputError, RunFailed, SpikeError
from distrain.installed import PACKAGE
from distrain.redaction import redact
from distrain.storage import Location, is_out_of_space

# Stored format: run folders hold these reasons, and they are compared when read back. Do not reword them.
DIVERGED = "diverged"
PATIENCE = "out of patience"
SCHEDULER = "stopped by the sweep's scheduler"
TIME_LIMIT = "reached its time limit"

DIVERGED_HEADLINE = f"the run {DIVERGED}"  # an error that starts with it gets that reason


@dataclass(frozen=True)
class Outcome:
    """How a job ended. `reason` is a few words for a person.

    A failure has the whole story in `message`, and its class in `error`. An evaluation has its `metrics`.
    `damage` is what the workers found wrong with the checkpoint that they were to go on from, by the file's path.
    """

    status: Literal["finished", "stopped_early", "interrupted", "failed"]
    reason: str = ""
    message: str = ""
    error: type[DistrainError] = RunFailed
    metrics: dict[str, float] | None = None
    damage: dict[str, str] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the run has nothing left to do under its config."""
        return self.status in ("finished", "stopped_early")

    @classmethod
    def failure(cls, error: DistrainError) -> "Outcome":
        kind = next((kind for kind in (HostError, InputError, SpikeError) if isinstance(error, kind)), RunFailed)
        headline = str(error).partition("\n")[0].rstrip(":")
        return cls("failed", DIVERGED if headline.startswith(DIVERGED_HEADLINE) else headline, str(error), kind)

    @classmethod
    def crash(cls, error: BaseException, where: str = "") -> "Outcome":
        """An exception as text, with its traceback from the first frame that is not distrain's."""
        if isinstance(error, DistrainError):
            return cls.failure(error)
        if is_out_of_space(error):
            advice = "Any checkpoints are intact: make room, and run the same command again."
            return cls("failed", "a storage error", redact(f"the disk is full: {error}. {advice}"))
        report = traceback.TracebackException.from_exception(error)
        frames = list(report.stack)
        last_own = max((i for i, frame in enumerate(frames) if frame.filename.startswith(PACKAGE + os.sep)), default=-1)
        report.stack = traceback.StackSummary.from_list(frames[last_own + 1 :] or frames)
        heading = f"{where} raised an exception:\n" if where else ""
        headline = redact(f"{type(error).__name__}: {error}").partition("\n")[0]
        return cls("failed", headline, heading + redact("".join(report.format())))

    @classmethod
    def unwritable(cls, folder: Location, what: str, error: BaseException | str) -> "Outcome":
        advice = "The earlier checkpoints are intact: mend that, and run the same command again."
        return cls("failed", "a storage error", f"cannot write {what} in {folder}: {error}. {advice}")


INTERRUPTED = Outcome("interrupted")
REGROUPING = Outcome("interrupted", "more workers are to join")  # with no checkpoint: they take over in place
