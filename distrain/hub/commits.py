"""Checkpoints on their way: each is committed once it has both its history and all its workers' files."""

import time
from collections.abc import Callable
from dataclasses import replace

from distrain import outages
from distrain.checkpoint.manifest import Manifest, Saved
from distrain.hub.records import Records
from distrain.redaction import redact

RETRY_SECONDS = 2.0  # between tries during an outage


class Commits:
    """`pending` has the manifests that wait for files, by the index of their report.

    `on_commit` is called after each commit, and `on_failure` with a checkpoint's step and why it could not be written.
    """

    def __init__(
        self,
        records: Records,
        warn: Callable[[str], None],
        on_commit: Callable[[], object],
        on_failure: Callable[[int, str], None],
    ) -> None:
        self._records, self._warn, self._on_commit, self._on_failure = records, warn, on_commit, on_failure
        self.pending: dict[int, Manifest] = {}
        self._written: dict[int, dict[int, Saved]] = {}
        self._is_unwritable = self._is_alone = False
        self._outage_began: float | None = None
        self._next_try = 0.0

    @property
    def is_put_off(self) -> bool:
        return self._outage_began is not None

    def expect(self, index: int, manifest: Manifest, is_alone: bool = False) -> None:
        """If it `is_alone`, worker 0 writes it by itself, and the others' files for earlier ones may never come."""
        self.pending[index], self._is_alone = manifest, is_alone

    def take(self, saved: Saved) -> None:
        self._written.setdefault(saved.index, {})[saved.rank] = saved

    def _words(self, index: int) -> list[Saved] | None:
        """None until all its writers have been heard."""
        words = [saved for _, saved in sorted(self._written.get(index, {}).items())]
        return words if words and len(words) >= len(words[0].writers) else None

    def drop_torn(self) -> list[Manifest]:
        """Gives up those whose files are not all there, as no more will come. The next commit removes their folders."""
        torn = [index for index in self.pending if not self._words(index)]
        dropped = [self.pending.pop(index) for index in torn]
        self._written = {index: words for index, words in self._written.items() if index in self.pending}
        return dropped

    def try_now(self, is_newest: bool = True) -> None:
        """As `finish`, but an outage puts it off."""
        if (now := time.monotonic()) < self._next_try:
            return
        try:
            with outages.without_waiting():
                self.finish(is_newest)
        except outages.Outage as error:
            if self._outage_began is None:
                self._outage_began = now
                self._warn(redact(f"a checkpoint waits for the storage: {error}"))
            elif now - self._outage_began > outages.PATIENCE_SECONDS:
                raise
            self._next_try = time.monotonic() + RETRY_SECONDS
        else:
            self._outage_began = None

    def finish(self, is_newest: bool = True) -> None:
        """Commits in order. Unless the last `is_newest`, the workers may have stored frozen weights for a later one."""
        for index in sorted(self.pending):
            if not (words := self._words(index)):
                if self._is_alone:
                    continue
                return
            manifest = self.pending[index]
            later = {number: each for number, each in self.pending.items() if number > index}
            if failure := next(filter(None, (saved.failure for saved in words)), None):
                self._on_failure(manifest.step, failure)
                self._is_unwritable = True
            if self._is_unwritable:  # a later one may need frozen weights that never got to storage
                self._records.discard(words[0].name)
            else:
                files = {name: record for saved in words for name, record in saved.files.items()}
                self._records.commit(words[0].name, replace(manifest, files=files), is_newest and not later)
                self._on_commit()
            self.pending, self._outage_began = later, None
            del self._written[index]
