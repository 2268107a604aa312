"""Writes checkpoints in the background, on worker 0."""

import hashlib
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import torch

from distrain.checkpoint import store
from distrain.checkpoint.manifest import FileRecord, Saved
from distrain.checkpoint.staging import StagingBuffers
from distrain.storage import Location

BLOCK = 16 << 20
SPARE = 0.5  # of the copy's size: what must stay free for training, which goes on beside it
COMMIT_SECONDS = 60.0  # a hub that takes longer is lost, and the attempt with it


class _Digesting:
    """A file that sums what passes through it. A long upload shows as progress, block by block."""

    def __init__(self, file: IO[bytes], tick: Callable[[], None]) -> None:
        self._file, self._tick = file, tick
        self.digest, self.size = hashlib.sha256(), 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), BLOCK):
            self.digest.update(view[start : start + BLOCK])
            try:
                self._file.write(view[start : start + BLOCK])
            except OSError as error:
                self.error = self.error or error  # torch.save would report "unexpected pos" in its place
                raise
            self._tick()
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        self._file.flush()


class CheckpointWriter:
    """Writes one checkpoint's files at a time, calling `tick` as it goes. The hub commits them, after `on_written`.

    Training waits only for a copy of the state, and for the previous checkpoint if that is not yet out.
    Where the host has no room for a copy, training waits while the state itself is written.
    """

    def __init__(self, run: Location, tick: Callable[[], None], on_written: Callable[[Saved], None]) -> None:
        self._run, self._tick, self._on_written = run, tick, on_written
        self._copy = StagingBuffers()
        self._preparing: threading.Thread | None = None
        self._thread: threading.Thread | None = None
        self.has_room = True
        self._newest: Location | None = None
        self.failure: tuple[str, Exception] | None = None  # what could not be written, and why

    def get_ready(self, files: dict[str, Any]) -> None:
        """So that the first checkpoint stalls no longer than the others."""
        if self._thread:  # a resumed run may have saved already, and the memory may be in use
            return
        self._preparing = threading.Thread(target=self._make_room, args=(files,), name="distrain-writer", daemon=True)
        self._preparing.start()

    def _make_room(self, files: dict[str, Any]) -> None:
        self.has_room = self._copy.make_room(files, SPARE)

    def wait_until_ready(self) -> None:
        """Afterwards the copy's memory counts as taken."""
        if self._preparing:
            self._preparing.join()

    def save(self, index: int, step: int, files: dict[str, Any]) -> None:
        self.close()
        if self.failure:
            return
        self._make_room(files)
        if not self.has_room:
            self._write(index, step, files)
            return
        arguments = (index, step, self._copy.take(files))
        self._thread = threading.Thread(target=self._write, args=arguments, name="distrain-writer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits for the checkpoint that is being written."""
        self.wait_until_ready()
        if self._thread:
            self._thread.join()

    def wait_for_commit(self) -> None:
        """The hub commits a checkpoint when it has every worker's report, and a large group's wait for a heartbeat."""
        self.close()
        deadline = time.monotonic() + COMMIT_SECONDS
        while self._newest and not (self._newest / store.MANIFEST).exists() and time.monotonic() < deadline:
            self._tick()
            time.sleep(0.05)

    def _write(self, index: int, step: int, files: dict[str, Any]) -> None:
        folder = None
        try:
            self._copy.wait()
            folder = store.new_folder(self._run, step)
            written = {name: self._write_file(folder / name, tree) for name, tree in files.items()}
        except Exception as error:
            if folder and folder.local:
                folder.remove()  # gives a full disk room for the run's status
            self.failure = (f"the checkpoint of step {step}", error)
        else:
            self._newest = folder
            self._on_written(Saved(index, folder.name, written))

    def _write_file(self, location: Location, tree: Any) -> FileRecord:
        with location.create() as file:
            stream = _Digesting(file, self._tick)
            try:
                torch.save(tree, stream)  # type: ignore[arg-type]
            except RuntimeError as error:
                raise (stream.error or error) from None
        return FileRecord(stream.size, stream.digest.hexdigest())
