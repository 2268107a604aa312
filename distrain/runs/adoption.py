"""Population-based training: one run goes on from another's checkpoint."""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Any

from pyarrow import fs

from distrain.runs import checkpoints, journal, layout
from distrain.runs.checkpoints import Checkpoint
from distrain.storage import Location

ASIDE = "set-aside-"


def _copy_files(checkpoint: Checkpoint, folder: Location) -> None:
    for name in checkpoint.manifest["files"]:
        source, target = checkpoint.folder / name, folder / name
        if folder.local:
            os.makedirs(folder.path, exist_ok=True)
            try:
                os.link(source.path, target.path)  # checkpoints are immutable, so they can share their bytes
                continue
            except OSError:
                pass
        fs.copy_files(source.path, target.path, source.filesystem, target.filesystem)


def pin(checkpoint: Checkpoint, folder: Location) -> None:
    """Keep a checkpoint in `folder`, where its run's retention does not reach."""
    _copy_files(checkpoint, folder)
    checkpoints.commit(folder, checkpoint.manifest)


def put_aside(run: Location, checkpoint: Checkpoint, params: dict[str, Any]) -> None:
    """Keep one of the run's own checkpoints where it is never resumed from. `params` are the values that gave it."""
    folder = run / layout.CHECKPOINTS / f"{ASIDE}{max(_numbers_aside(run), default=0) + 1}"
    _copy_files(checkpoint, folder)
    checkpoints.commit(folder, checkpoint.manifest | {"params": params})


def set_aside(run: Location) -> list[Checkpoint]:
    """Checkpoints with good scores, from stretches of the run that an adoption has replaced."""
    found = []
    for number in _numbers_aside(run):
        with contextlib.suppress(ValueError):
            found.append(checkpoints.read(run / layout.CHECKPOINTS / f"{ASIDE}{number}"))
    return [checkpoint for checkpoint in found if checkpoint]


def prune_aside(run: Location, keep_best: int, mode: str) -> None:
    """Remove those that are no longer among the run's best."""
    if aside := set_aside(run):
        kept = checkpoints.best([*checkpoints.committed(run), *aside], mode)[:keep_best]
        for each in aside:
            if each not in kept:
                checkpoints.remove(each.folder)


def _numbers_aside(run: Location) -> list[int]:
    names = (run / layout.CHECKPOINTS).names()
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(rf"{ASIDE}(\d+)", name)))


def adopt(run: Location, donor: Checkpoint, message: str) -> None:
    """Make `donor` the run's latest checkpoint. The run keeps its own history up to that step, and loses the rest."""

    def count(records: Iterable[dict[str, Any]]) -> int:
        return sum(record["step"] <= donor.step for record in records)

    events = journal.Journal(run, layout.EVENTS, count(journal.read(run, layout.EVENTS)))
    events.append(
        {"kind": "adoption", "step": donor.step, "epoch": donor.manifest["position"]["epoch"], "message": message}
    )
    events.close()
    lengths = {"metrics": count(journal.read(run, layout.METRICS)), "events": events.lines}
    lengths["skips"] = count((run / layout.SKIPS).read_json([]))
    later = [own for own in checkpoints.committed(run) if own.step > donor.step]
    folder = checkpoints.new_folder(run, donor.step)
    _copy_files(donor, folder)
    checkpoints.commit(folder, donor.manifest | {"lengths": lengths, "value": None})  # the score is the donor's
    for own in later:
        checkpoints.remove(own.folder)
    (run / layout.STATUS).write_json({"status": "running", "step": donor.step, "saved": donor.step}, durable=False)
