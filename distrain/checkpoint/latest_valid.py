"""Finds the checkpoint that a run can go on from."""

from collections.abc import Callable, Mapping

from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.errors import InputError
from distrain.storage import Location

LARGE_BYTES = 64 << 20


def is_large(checkpoint: Checkpoint) -> bool:
    """Whether its checksums are worth leaving to the workers, who can share the reading."""
    return sum(file.size for file in checkpoint.manifest.files.values()) > LARGE_BYTES


def latest_valid_checkpoint(
    run: Location, saved: int | None, log: Callable[[str], None], found_by_workers: Mapping[str, str] | None = None
) -> Checkpoint | None:
    """Names what it passes over. None only if the run never had a checkpoint, so that none restarts silently.

    `saved` is the step of the newest checkpoint that the run's status knows of. With `found_by_workers`, which is
    what they have found wrong so far by the file's path, only the sizes of a large checkpoint's files are checked.
    """
    damaged: list[tuple[Location, str]] = []
    sound = None
    for folder in reversed(store.folders(run)):
        try:
            found = store.read(folder)
            damage = found and _damage(found, found_by_workers)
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


def _damage(checkpoint: Checkpoint, found_by_workers: Mapping[str, str] | None) -> str | None:
    if found_by_workers is None or not is_large(checkpoint):
        return checkpoint.damage()
    known = (found_by_workers.get(str(checkpoint.file(name))) for name in checkpoint.manifest.files)
    return next(filter(None, known), None) or checkpoint.damage(sizes_only=True)
