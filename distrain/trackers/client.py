"""What a feeder asks of a tracker's client, and what it gives one: the run, and the lines of its history."""

import json
import math
import os
import posixpath
import uuid
from typing import Any, NamedTuple, Protocol

from distrain import layout
from distrain.config.changes import differences, may_change
from distrain.redaction import redacted
from distrain.storage import Location


class LoggedValues(NamedTuple):
    """A line of history, and the clock time at which it was written."""

    line: dict[str, Any]
    at: float

    @property
    def step(self) -> int:
        return int(self.line["step"])

    @property
    def group(self) -> str:
        """train, train_epoch, valid or valid/SET. A group has at most one line at a step."""
        if self.line.get("summary"):
            return "train_epoch"
        return f"valid/{self.line['set']}" if "set" in self.line else str(self.line["phase"])

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics, with NaN for all that is not finite, as metrics.jsonl does not tell those apart."""
        pairs = self.line["metrics"].items()
        return {name: value if value is not None and math.isfinite(value) else math.nan for name, value in pairs}

    @property
    def progress(self) -> dict[str, float]:
        """The epoch, the timings and the totals of sums, which go with the training windows."""
        if self.group != "train":
            return {}
        values = {"epoch": self.line["epoch"]}
        for part in ("time", "totals"):
            values |= {f"{part}/{name}": value for name, value in self.line.get(part, {}).items() if value is not None}
        return values

    @property
    def flat(self) -> dict[str, float]:
        """All values by their full names, for a tracker that has one set of names for the whole run."""
        return {f"{self.group}/{name}": value for name, value in self.metrics.items()} | self.progress


class TrackedRun:
    """The run that a tracker follows. `notes` are what its folder remembers about the tracker's own run.

    `config` is as stored, but with its secrets masked. `first` is the first line of the run's history.
    """

    def __init__(
        self, tracker: str, folder: Location, config: dict[str, Any], first: dict[str, Any], resumed: bool
    ) -> None:
        self.folder, self.config = folder, config
        self.sweep = _sweep_around(folder)
        self._file = folder / layout.TRACKERS / f"{tracker}.json"
        try:
            self.notes: dict[str, Any] = self._file.read_json({})
        except ValueError:
            self.notes = {}
        if "config" in self.notes:  # older folders have secrets here
            self.remember(config=json.dumps(redacted(json.loads(self.notes["config"]))))
        loss = next((value for value in first["metrics"].values() if value and math.isfinite(value)), 0.0)
        is_same_run = self.notes and (resumed or self._is_repeated(loss))
        if not is_same_run:
            self.notes = {}
            self.remember(id=uuid.uuid4().hex[:16], config=json.dumps(config), first=loss)

    def _is_repeated(self, loss: float) -> bool:
        """Whether a run that starts afresh repeats its last start, with no other settings and no mended code."""
        changes = differences(json.loads(self.notes["config"]), self.config)
        same = all(may_change(change.key) for change in changes)
        return same and math.isclose(loss, self.notes["first"], rel_tol=1e-5)

    def remember(self, **notes: Any) -> None:
        self.notes |= notes
        self._file.write_json(self.notes)

    @property
    def name(self) -> str:
        return f"{self.sweep}/{self.folder.name}" if self.sweep else self.folder.name

    def project(self, variable: str) -> str:
        """The project's name. It is remembered, so that a run may go on from a shell that lacks the variable."""
        name = self.config["log"]["project"] or os.environ.get(variable) or self.notes.get("project", "distrain")
        self.remember(project=name)
        return str(name)


def _sweep_around(folder: Location) -> str | None:
    """The name of the sweep whose trial this is."""
    above = posixpath.dirname(folder.path)
    for path in (above, posixpath.dirname(above)):
        try:
            if path and folder.filesystem.get_file_info(posixpath.join(path, layout.SWEEP)).is_file:
                return posixpath.basename(path)
        except OSError:
            break  # the right to write a run's folder may not reach above it
    return None


class Client(Protocol):
    """What each `to_NAME.py` defines."""

    def __init__(self, tracked: TrackedRun) -> None: ...

    def send(self, batch: list[LoggedValues]) -> None:
        """Send what the tracker lacks. The calls give the whole history in order; an empty one marks idle time."""

    def close(self, status: str) -> None:
        """End the tracker's run as finished, interrupted or failed."""
