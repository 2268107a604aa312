"""Finds the checkpoint that a run can go on from."""

from collections.abc import Callable

from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.errors import InputError
from distrain.storage import Location


def latest_valid_checkpoint(run: Location, saved: int | None, log: Callable[[str], None]) -> Checkpoint | None:
    """Names what it passes over. None only if the run never had a checkpoint, so that none restarts silently.

    `saved` is the step of the newest checkpoint that the run's status knows of.
    """
    damaged: list[tuple[Location, str]] = []
    sound = None
    for folder in reversed(store.folders(run)):
        try:
            found = store.read(folder)
            damage = found and found.damage()
        except ValueError:
            found, damage = None, "its manifest is unreadable"
        if damage:
            damaged.append((folder, damage))
        elif found:
            sound = found
            break
        elif not (folder / store.PASSED_OVER).exists():
            log(f"passing over {folder}: it was never completely written")
    if not sound and (damaged or saved):
        why = "".join(f"\n  {folder}: {damage}" for folder, damage in damaged)
        raise InputError(
            f"{run} has no usable checkpoint left{why or f'; it had one at step {saved}'}\n"
            "Restore one from a backup, or start again: choose another dir, or delete this one."
        )
    for folder, damage in damaged:
        log(f"passing over the damaged checkpoint {folder}: {damage}")
        store.pass_over(folder)
    if sound and not damaged and (saved or 0) > sound.step:
        log(f"the checkpoint of step {saved} is gone; going back to step {sound.step}")
    return sound
