"""A run's status.json, which `show` reads while the run goes on. The keys written here are the stored format."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from distrain import layout
from distrain.checkpoint.store import Checkpoint
from distrain.runs.time_spent import TimeSpent
from distrain.schedule.mixture import Mixture
from distrain.schedule.plan import Plan
from distrain.schedule.progress import Counters, Position, counters
from distrain.storage import Location

_KEYS = (
    *("status", "reason", "step", "steps", "epoch", "updates", "skipped", "rollbacks"),
    *("seconds", "saved", "progress"),
)


class SlowWorker(NamedTuple):
    """A worker that steadily takes `times` as long as the others for its own part of a step."""

    rank: int
    host: str
    times: float

    def __str__(self) -> str:
        return f"worker {self.rank} on {self.host} takes {self.times:.1f} times as long as the others, who wait for it"


@dataclass(frozen=True)
class RunStatus:
    """Where a run stands. `steps` is its length, and `saved` the step of its newest checkpoint."""

    status: str = "running"
    reason: str = ""
    step: int = 0
    steps: int | None = None
    epoch: int = 0
    updates: int = 0
    skipped: int = 0
    rollbacks: int = 0
    seconds: float = 0.0
    saved: int | None = None
    progress: Counters = field(default_factory=dict)
    sources: dict[str, dict[str, float]] = field(default_factory=dict)  # of a mixture: rows, drawn and passes
    spent: TimeSpent = field(default_factory=TimeSpent)
    slow: SlowWorker | None = None

    @classmethod
    def read(cls, run: Location) -> "RunStatus":
        """The file is rewritten often and not synced, so a power cut may leave it torn. That reads as a new run's."""
        try:
            stored: dict[str, Any] = dict((run / layout.STATUS).read_json({}))
        except ValueError:
            stored = {}
        plain = {key: stored[key] for key in (*_KEYS, "sources") if key in stored}
        slow = SlowWorker(**stored["slow"]) if "slow" in stored else None
        return cls(**plain, spent=TimeSpent(**stored.get("spent", {})), slow=slow)

    def write(self, run: Location, durable: bool = False) -> None:
        stored = {key: getattr(self, key) for key in _KEYS}
        if self.spent != TimeSpent():
            stored["spent"] = asdict(self.spent)
        if self.sources:
            stored["sources"] = self.sources
        if self.slow:
            stored["slow"] = self.slow._asdict()
        (run / layout.STATUS).write_json(stored, durable=durable)

    def at(self, position: Position, plan: Plan) -> "RunStatus":
        """With the counts of that position."""
        return replace(
            self,
            step=position.step,
            steps=plan.length,
            epoch=position.epoch,
            updates=position.total("updates"),
            skipped=position.total("skipped"),
            rollbacks=position.total("rollbacks"),
            seconds=position.seconds,
            sources=_sources(position, plan),
        )


def _sources(position: Position, plan: Plan) -> dict[str, dict[str, float]]:
    drawn = (plan.buckets or Mixture(plan)).drawn(position.epoch, position.row) if plan.shares else []
    return {
        share.name: {"rows": share.rows, "drawn": own, "passes": own / share.rows}
        for share, own in zip(plan.shares, drawn, strict=True)
    }


def catch_up(run: Location, last: Checkpoint, plan: Plan) -> None:
    """A kill or a full disk may have come between a run's last checkpoint and the status that tells of it."""
    status, position = RunStatus.read(run), last.manifest.position
    if status.saved != last.step:
        replace(status.at(position, plan), saved=last.step, progress=counters(plan, position)).write(run)
    (run / layout.ERROR).remove()
