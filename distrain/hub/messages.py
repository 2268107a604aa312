"""All that passes between a worker and the hub: the engine's one seam to the outside."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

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
    A loop's first report `starts`. If it also `rejoins`, the loop has taken over from another, and waits for an answer.
    `spent` has the seconds of validating and of saving since the last report.
    """

    position: Position
    closes_window: bool = False
    closes_epoch: bool = False
    saves: bool = False
    outcome: Outcome | None = None
    good: int | None = None
    alone: bool = False
    starts: bool = False
    rejoins: bool = False
    spent: dict[str, float] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    scored_by: list[int] = field(default_factory=list)
    skips: list[dict[str, Any]] = field(default_factory=list)


class OwnTime(NamedTuple):
    """The seconds that a worker on `host` took for its own part of some steps."""

    host: str = ""
    seconds: float = 0.0
    steps: int = 0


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
    own_time: OwnTime = OwnTime()  # noqa: RUF009

    @property
    def asks(self) -> bool:
        """Of worker 0's: whether the workers wait for a decision."""
        return self.valid is not None or (self.mark is not None and self.mark.rejoins)

    @property
    def is_alone(self) -> bool:
        return self.mark is not None and self.mark.alone


@dataclass(frozen=True)
class Decision:
    """The answer to a validation. `value` is None if it could not be scored; `stop` is the reason to stop early.

    `totals` are all workers'. A loop that rejoins is told only of `torn`: the checkpoints that a lost worker has left
    unwritten, by step, with whether each would have been among the best.
    """

    metrics: dict[str, float]
    value: float | None
    stop: str = ""
    halt: bool = False
    totals: dict[str | None, Totals] = field(default_factory=dict)
    torn: dict[int, bool] = field(default_factory=dict)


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
    """A worker's connection to the hub.

    Where the hub can be replaced, reports before the index `backed_up` will not be needed again. `regroup` asks this
    worker to stop after a step, so that more can join.
    """

    heartbeat: Heartbeat
    backed_up: int = 0
    regroup: bool = False

    @property
    def halt(self) -> bool:
        """Whether this worker has been asked to save and leave."""

    def send(self, report: Report) -> None:
        """Send a report, without waiting for the hub."""

    def ask(self, report: Report) -> Decision:
        """Send a validation's totals, and wait for the merged result."""

    def saved(self, saved: Saved) -> None:
        """Announce a checkpoint's files. It is called from the thread that writes them."""
