"""What a feeder asks of a tracker's client, and the names under which it files a line's values."""

import math
from typing import Any, NamedTuple, Protocol

from distrain.trackers.subject import Subject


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
        """As in metrics.jsonl, where all that is not finite looks the same."""
        pairs = self.line["metrics"].items()
        return {name: value if value is not None and math.isfinite(value) else math.nan for name, value in pairs}

    @property
    def timings(self) -> dict[str, float]:
        if self.group != "train":
            return {}
        return {f"time/{name}": value for name, value in self.line.get("time", {}).items() if value is not None}

    @property
    def flat(self) -> dict[str, float]:
        """For a tracker that has one set of names for the whole run."""
        epoch = {"epoch": self.line["epoch"]} if self.group == "train" else {}
        return {f"{self.group}/{name}": value for name, value in self.metrics.items()} | self.timings | epoch


class Client(Protocol):
    def __init__(self, subject: Subject) -> None: ...

    def send(self, entries: list[LoggedValues]) -> None:
        """Is given the whole history in order, and must double nothing. With no entries, time has passed."""

    def close(self, outcome: str) -> None:
        """`outcome` is finished, interrupted or failed."""
