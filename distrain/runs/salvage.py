"""Finds the checkpoint that a run can go on from."""

from collections.abc import Callable

from distrain.errors import InputError
from distrain.runs import checkpoints, layout
from distrain.runs.checkpoints import Checkpoint
from distrain.storage import Location


def newest_sound(run: Location, say: Callable[[str], None]) -> Checkpoint | None:
    """Names what it passes over. None only if the run never had a checkpoint, so that none restarts silently."""
    damaged: list[tuple[Location, str]] = []
    sound = None
    for folder in reversed(checkpoints.folders(run)):
        try:
            found = checkpoints.read(folder)
            damage = found and found.damage()
        except ValueError:
            found, damage = None, "its manifest is unreadable"
        if damage:
            damaged.append((folder, damage))
        elif found:
            sound = found
            break
        elif not (folder / checkpoints.PASSED_OVER).exists():
            say(f"passing over {folder}: it was never completely written")
    saved = layout.read_status(run).get("saved")
    if not sound and (damaged or saved):
        why = "".join(f"\n  {folder}: {damage}" for folder, damage in damaged)
        raise InputError(
            f"{run} has no usable checkpoint left{why or f'; it had one at step {saved}'}\n"
            "Restore one from a backup, or start again: choose another dir, or delete this one."
        )
    for folder, damage in damaged:
        say(f"passing over the damaged checkpoint {folder}: {damage}")
        checkpoints.pass_over(folder)
    if sound and not damaged and (saved or 0) > sound.step:
        say(f"the checkpoint of step {saved} is gone; going back to step {sound.step}")
    return sound
