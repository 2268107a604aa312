"""Where a branch left its trunk, and so where it stands in its data. The keys written here are the stored format."""

from dataclasses import dataclass, replace
from typing import Any

from distrain.checkpoint.store import Checkpoint
from distrain.schedule.plan import Continued, Extent, Start


@dataclass(frozen=True)
class Fork:
    """`step` is that of the trunk's checkpoint.

    On the trunk's data, a branch has the trunk's plan, which began at `trunk_start`. On other data it begins `epoch`
    anew, and each of the mixture's `sources` that still has as many rows goes on where it was.

    `fingerprints` are those of the trunk's training data, or None if the branch's settings give it another order.
    `held_out` are those that stand for the rows which a fraction as `data.valid` took, if the branch has that too.
    """

    step: int
    trunk_start: Start
    fingerprints: dict[str, str] | None
    held_out: dict[str, str]
    epoch: int
    sources: tuple[Continued, ...]
    has_other_data: bool = False

    def start(self, extent: Extent) -> Start:
        if not self.has_other_data:
            return self.trunk_start
        present = {(share.name, share.rows) for share in extent.shares}
        return Start(self.step, self.epoch, tuple(each for each in self.sources if (each.name, each.rows) in present))

    def placed(self, checkpoint: Checkpoint) -> Checkpoint:
        """The trunk's checkpoint with its place in the branch's data. Any later one is as it was."""
        if not self.has_other_data or checkpoint.step != self.step:
            return checkpoint
        position = replace(checkpoint.manifest.position, epoch=self.epoch, row=0, settled=True)
        return replace(checkpoint, manifest=replace(checkpoint.manifest, position=position))

    def to_json(self) -> dict[str, Any]:
        start = self.trunk_start
        return {
            "step": self.step,
            "trunk_start": {"step": start.step, "epoch": start.epoch, "sources": _sources_to_json(start.sources)},
            "fingerprints": self.fingerprints,
            "held_out": self.held_out,
            "epoch": self.epoch,
            "sources": _sources_to_json(self.sources),
            "has_other_data": self.has_other_data,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Fork":
        start = stored["trunk_start"]
        return cls(
            step=stored["step"],
            trunk_start=Start(start["step"], start["epoch"], _sources_from_json(start["sources"])),
            fingerprints=stored["fingerprints"],
            held_out=stored.get("held_out", {}),
            epoch=stored["epoch"],
            sources=_sources_from_json(stored["sources"]),
            has_other_data=stored["has_other_data"],
        )


def _sources_to_json(sources: tuple[Continued, ...]) -> dict[str, Any]:
    return {each.name: {"rows": each.rows, "drawn": each.drawn, "share": each.share} for each in sources}


def _sources_from_json(stored: dict[str, Any]) -> tuple[Continued, ...]:
    return tuple(Continued(name, each["rows"], each["drawn"], each["share"]) for name, each in stored.items())
