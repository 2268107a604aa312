"""Checkpoints that PBT may hand to another trial, kept where their own trial's retention does not reach."""

from distrain.runs import adoption, checkpoints, layout
from distrain.runs.checkpoints import Checkpoint
from distrain.storage import Location

KEPT = 3  # for each trial

Pointer = dict[str, str]  # what Tune holds in place of a checkpoint: a "trial" and, if it can be a donor, a "pin"


class Donors:
    def __init__(self, sweep: Location) -> None:
        self._folder = sweep / layout.DONORS

    def offer(self, trial: str, run: Location) -> Pointer:
        """Pins the trial's latest checkpoint, if it has one."""
        if not (saved := checkpoints.committed(run)):
            return {"trial": trial}
        pins = self._folder / trial
        names = sorted(pins.names(), key=int)
        name = str(int(names[-1]) + 1) if names else "0"
        adoption.pin(saved[-1], pins / name)
        for old in names[: 1 - KEPT]:
            (pins / old).remove()
        return {"trial": trial, "pin": name}

    def find(self, pointer: Pointer) -> Checkpoint | None:
        return checkpoints.read(self._folder / pointer["trial"] / pointer["pin"]) if "pin" in pointer else None

    def clear(self) -> None:
        self._folder.remove()
