"""The files that the hub writes in a run's folder."""

import json
import time
from collections.abc import Callable
from typing import Any

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.manifest import HistoryLengths, Manifest
from distrain.errors import InputError
from distrain.metrics.ranking import ranked, usable
from distrain.runs import lease
from distrain.runs.attempt import Attempt
from distrain.runs.journal import Journal
from distrain.runs.status import RunStatus, SlowWorker
from distrain.schedule.plan import MicroBatch
from distrain.schedule.progress import Position, counters, lost_work, with_lost_work
from distrain.storage import Location


def _skips_file(skips: list[Any]) -> bytes:
    return ("[" + ",".join(f"\n {json.dumps(skip)}" for skip in skips) + "\n]\n").encode()


def check_skips_copy(copy: Location, run: Location) -> None:
    """Refuses a `spike.exclude_batches_path` that would replace anything but an earlier copy."""
    is_kept_by_run = str(copy) in (str(run / name) for name in layout.WRITTEN if name != layout.SKIPS)
    try:
        content = copy.read() if copy.exists() else b""
        skips = json.loads(content or "[]")
        is_copy = not content or (content == _skips_file(skips) and all("rows" in skip for skip in skips))
    except (OSError, ValueError, TypeError):
        is_copy = False
    if is_kept_by_run or not is_copy:
        raise InputError(f"spike.exclude_batches_path: {copy} is not a copy that distrain wrote; choose another path")
    copy.remove_drafts()


class Records:
    """A run's history, events, skips, status and checkpoints. Opening them cuts the history back to `lengths`.

    `lost` is the work that earlier attempts did in vain. It is given only if another hub has begun this attempt.
    """

    def __init__(
        self,
        attempt: Attempt,
        start: Position,
        lengths: HistoryLengths,
        warn: Callable[[str], None],
        lost: dict[str, dict[str, int]] | None = None,
    ) -> None:
        self._attempt, self._folder = attempt, attempt.folder
        self.metrics = Journal(self._folder, layout.METRICS, lengths.metrics)
        self.events = Journal(self._folder, layout.EVENTS, lengths.events)
        self._skips = self._read_skips()[: lengths.skips]
        for name, had, left in zip(lengths._fields, lengths, self.lengths(), strict=True):
            if left < had:
                warn(f"the stored {name} had {had} entries at the checkpoint, and only {left} are left")
        self._skips_stored = -1
        self._checkpoints = store.committed(self._folder)
        self._good: int | None = None
        reached = RunStatus.read(self._folder)
        self.lost = lost_work(reached.progress, counters(attempt.plan, start)) if lost is None else lost
        self.spent = reached.spent.going_back(reached.seconds, start.seconds) if lost is None else reached.spent
        self.slow: SlowWorker | None = None
        self._refreshed = 0.0
        self.refresh(start, force=True)

    def _read_skips(self) -> list[dict[str, Any]]:
        try:
            return list((self._folder / layout.SKIPS).read_json([]))
        except ValueError:
            return []

    def lengths(self) -> HistoryLengths:
        return HistoryLengths(self.metrics.lines, self.events.lines, len(self._skips))

    def add_skip(self, skip: dict[str, Any]) -> None:
        if not any(known["step"] == skip["step"] for known in self._skips[-2:]):
            self._skips.append(skip)

    def _store_skips(self) -> None:
        if self._skips_stored == len(self._skips):
            return
        content = _skips_file(self._skips)
        (self._folder / layout.SKIPS).write(content, durable=bool(self._skips))
        if copy := self._attempt.config.spike.skips_copy:
            Location(copy).write(content)
        self._skips_stored = len(self._skips)

    def refresh(self, position: Position, underway: MicroBatch | None = None, force: bool = False) -> bool:
        """Brings what `show` reads up to date, once a second on a disk and less often elsewhere. Says if it did."""
        interval = 1 if self._folder.local else 15
        if not force and time.monotonic() - self._refreshed < interval:
            return False
        self._refreshed = time.monotonic()
        self._check_lease()
        self._store_skips()
        if not self._folder.local:
            self.metrics.store()
            self.events.store()
        plan = self._attempt.plan
        saved = self._checkpoints[-1].step if self._checkpoints else None
        progress = with_lost_work(counters(plan, position, underway), self.lost)
        status = RunStatus(saved=saved, progress=progress, spent=self.spent, slow=self.slow)
        status.at(position, plan).write(self._folder)
        return True

    def commit(self, name: str, manifest: Manifest, is_newest: bool = True) -> None:
        """Commit a checkpoint. The history goes to storage first, and older checkpoints go only afterwards.

        It can be repeated after a failure. Unless it `is_newest`, a later one's frozen weights may be on their way.
        """
        self._check_lease()
        self.metrics.store()
        self.events.store()
        self._store_skips()
        folder = self._folder / layout.CHECKPOINTS / name
        if not any(each.folder == folder for each in self._checkpoints):
            self._checkpoints.append(store.commit(folder, manifest))
        self._prune()
        kept = [each.folder for each in self._checkpoints]
        folders = store.folders(self._folder)
        for older in folders[: folders.index(folder)]:
            is_torn = older not in kept and not {store.MANIFEST, store.PASSED_OVER} & set(older.names())
            if is_torn:
                store.remove(older)
        if is_newest:
            store.remove_unused_frozen(self._folder / layout.CHECKPOINTS, self._checkpoints)

    def would_be_among_best(self, value: float | None) -> bool:
        config = self._attempt.config
        values = [each.value for each in self._checkpoints if usable(each.value)]
        order = ranked([*enumerate(values), (-1, value)], lambda each: each[1], config.validate.mode)
        return usable(value) and (-1, value) in order[: config.checkpoint.keep_best]

    def discard(self, name: str) -> None:
        """Remove what there is of a checkpoint that could not be written."""
        store.remove(self._folder / layout.CHECKPOINTS / name)
        store.remove_unused_frozen(self._folder / layout.CHECKPOINTS, self._checkpoints)

    def _check_lease(self) -> None:
        if not lease.holds(self._folder, self._attempt.token):
            raise OSError("its lease is gone: another process has taken the run over, or the folder was deleted")

    def protect(self, good: int | None, prune: bool) -> None:
        """Keep the checkpoint of this step, whatever is saved after it. The one kept before may go."""
        changed, self._good = good != self._good, good
        if changed and prune:
            self._prune()

    def _prune(self) -> None:
        config = self._attempt.config
        keep = config.checkpoint
        for each in store.surplus(self._checkpoints, keep.keep, keep.keep_best, config.validate.mode, self._good):
            store.remove(each.folder)
            self._checkpoints.remove(each)

    def close(self) -> None:
        self.metrics.close()
        self.events.close()
