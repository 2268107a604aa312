"""A checkpoint's manifest.json, as a typed record. The keys written here are the stored format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distrain import layout
from distrain.metrics.ranking import Standing
from distrain.schedule.progress import Position


class FileRecord(NamedTuple):
    """The size in bytes and the checksum of one of a checkpoint's files."""

    size: int
    sha256: str


class Saved(NamedTuple):
    """A worker's word to the hub that it has written its `files` of the checkpoint that report `index` announced.

    `name` is the checkpoint's folder, and `writers` are all who send such a word. `failure` is why it could not.
    """

    index: int  # type: ignore[assignment]
    name: str
    files: dict[str, FileRecord]
    rank: int = 0
    writers: tuple[int, ...] = (0,)
    failure: str | None = None


class HistoryLengths(NamedTuple):
    """How many records the run's metrics, events and skipped batches had. A resumed run cuts them back to this."""

    metrics: int = 0
    events: int = 0
    skips: int = 0


class HubState(NamedTuple):
    """The hub's open log window and epoch, as their `state_dict`s, and the best validation so far.

    `reports` counts those of its attempt that had been merged.
    """

    window: dict[str, Any]
    epoch: dict[str, Any]
    standing: Standing
    reports: int = 0


@dataclass(frozen=True)
class Manifest:
    """All that a checkpoint holds apart from tensors. Copy `position` or the standing before changing them.

    `value` is the step's validation score. `ended` is the status and the reason, if the run ended here.
    `params` are a trial's searched values, in a checkpoint that PBT has set aside. `format` is that of its files.
    """

    step: int
    value: float | None
    ended: tuple[Any, str] | None
    workers: int
    position: Position
    lengths: HistoryLengths
    hub: HubState
    files: Mapping[str, FileRecord] = field(default_factory=dict)
    params: dict[str, Any] | None = None
    format: int = layout.FORMAT

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "format": self.format,
            "step": self.step,
            "value": self.value,
            "ending": self.ended,
            "workers": self.workers,
            "position": self.position.state_dict(),
            "lengths": {"metrics": self.lengths.metrics, "events": self.lengths.events, "skips": self.lengths.skips},
            "hub": {"window": self.hub.window, "epoch": self.hub.epoch, "standing": self.hub.standing.state_dict()},
            "files": {name: {"bytes": file.size, "sha256": file.sha256} for name, file in self.files.items()},
        }
        if self.hub.reports:
            stored["hub"]["reports"] = self.hub.reports
        if self.params is not None:
            stored["params"] = self.params
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Manifest":
        lengths, hub = stored["lengths"], stored["hub"]
        return cls(
            step=stored["step"],
            value=stored["value"],
            ended=stored["ending"] and tuple(stored["ending"]),
            workers=stored["workers"],
            position=Position.from_state_dict(stored["position"]),
            lengths=HistoryLengths(lengths["metrics"], lengths["events"], lengths["skips"]),
            hub=HubState(hub["window"], hub["epoch"], Standing.from_state_dict(hub["standing"]), hub.get("reports", 0)),
            files={name: FileRecord(file["bytes"], file["sha256"]) for name, file in stored["files"].items()},
            params=stored.get("params"),
            format=stored["format"],
        )
