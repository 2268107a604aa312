"""All that passes between a worker and the hub: the engine's one seam to the outside."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from distrain.checkpoint.manifest import Saved
from distrain.metrics.totals import Totals
from distrain.runs.outcome import Outcome
from distrain.schedule.plan import MicroBatch
from distrain.schedule.progress import Position


@dataclass
class Mark:
    """What every worker knows at a report, so only worker 0 sends it.

    `good` is the step of the newest checkpoint whose weights went on to take a step with no alarm.
    `scored_by` are the places in the config of the callbacks that added metrics to a validation.
    A report that is `alone` is the last, and no other worker's will come.
    """

    position: Position
    closes_window: bool = False
    closes_epoch: bool = False
    saves: bool = False
    outcome: Outcome | None = None
    good: int | None = None
    alone: bool = False
    events: list[dict[str, Any]] = field(default_factory=list)
    scored_by: list[int] = field(default_factory=list)
    skips: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Report:
    """One worker's totals since its last report. All workers report at the same points, which `index` counts."""

    index: int
    rank: int
    train: Totals
    time: Totals
    gpu_memory: float = 0.0
    valid: dict[str | None, Totals] | None = None
    mark: Mark | None = None

    @property
    def is_alone(self) -> bool:
        return self.mark is not None and self.mark.alone


@dataclass(frozen=True)
class Decision:
    """The answer to a validation. `value` is None if it could not be scored; `stop` is the reason to stop early."""

    metrics: dict[str, float]
    value: float | None
    stop: str = ""
    halt: bool = False


@dataclass
class Heartbeat:
    """What a worker is doing right now. The loop writes it, and another thread reads it."""

    position: Position | None = None
    underway: MicroBatch | None = None
    loss: float | None = None
    doing: str = "starting"
    ticks: int = 0
    predicted: int | None = None  # about how many rows all workers together have predictions for

    def tick(self) -> None:
        """Shows the watchdog that this worker is making progress."""
        self.ticks += 1


WAITING = "waiting for the others"


class Link(Protocol):
    """A worker's connection to the hub."""

    heartbeat: Heartbeat

    @property
    def halt(self) -> bool:
        """Whether this worker has been asked to save and leave."""

    def send(self, report: Report) -> None:
        """Send a report, without waiting for the hub."""

    def ask(self, report: Report) -> Decision:
        """Send a validation's totals, and wait for the merged result."""

    def saved(self, saved: Saved) -> None:
        """Announce a checkpoint's files. It is called from the thread that writes them."""
