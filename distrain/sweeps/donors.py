"""Checkpoints that PBT may hand to another trial, kept where their own trial's retention does not reach."""

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.runs import exploit
from distrain.storage import Location

KEPT = 3  # for each trial

Pointer = dict[str, str]  # what Tune holds in place of a checkpoint: a "trial" and, if it can be a donor, a "pin"


class Donors:
    def __init__(self, sweep: Location) -> None:
        self._folder = sweep / layout.DONORS

    def offer(self, trial: str, run: Location) -> Pointer:
        """Pins the trial's latest checkpoint, if it has one."""
        if not (saved := store.committed(run)):
            return {"trial": trial}
        pins = self._folder / trial
        names = sorted(filter(str.isdecimal, pins.names()), key=int)
        name = str(int(names[-1]) + 1) if names else "0"
        exploit.pin(saved[-1], pins / name)
        for old in names[: 1 - KEPT]:
            (pins / old).remove()
        store.remove_unused_frozen(pins)
        return {"trial": trial, "pin": name}

    def find(self, pointer: Pointer) -> Checkpoint | None:
        return store.read(self._folder / pointer["trial"] / pointer["pin"]) if "pin" in pointer else None

    def clear(self) -> None:
        self._folder.remove()
