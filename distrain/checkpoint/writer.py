"""Writes one worker's share of each checkpoint, in the background."""

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from distrain import layout, outages
from distrain.checkpoint import file_names, store
from distrain.checkpoint.lazy import ResidentTensor
from distrain.checkpoint.manifest import FileRecord, Saved
from distrain.checkpoint.parts import Part
from distrain.checkpoint.safetensors_file import write_tensors
from distrain.checkpoint.staging import StagingBuffers
from distrain.storage import Location

FILE_BYTES = 1 << 30  # past this a worker begins another file, so that more workers can share the checking
SPARE = 0.5  # of the copy's size: what must stay free for training, which goes on beside it
COMMIT_SECONDS = 60.0  # a hub that takes longer is lost, and the attempt with it

Parts = dict[str, Part]
Write = Callable[[Any], None]


class CheckpointWriter:
    """Writes one checkpoint's files at a time, calling `tick` as it goes, and tells `on_written` how that went.

    Training waits only for a copy of this worker's pieces, and for the previous checkpoint if that is not yet out.
    Where the host has no room for a copy, training waits while the pieces themselves are written. `on_host` counts
    the workers that share the host's memory.
    """

    def __init__(
        self, run: Location, worker: int, on_host: int, tick: Callable[[], None], on_written: Callable[[Saved], None]
    ) -> None:
        self._top, self._worker, self._tick, self._on_written = run / layout.CHECKPOINTS, worker, tick, on_written
        self.on_host, self._copy = on_host, StagingBuffers(on_host)
        self._preparing: threading.Thread | None = None
        self._thread: threading.Thread | None = None
        self.has_room = True
        self._newest: Location | None = None
        self.failure: str | None = None  # why a checkpoint could not be written

    def get_ready(self, parts: Parts) -> None:
        """So that the first checkpoint stalls no longer than the others."""
        if self._thread:  # a resumed run may have saved already, and the memory may be in use
            return
        self._preparing = threading.Thread(target=self._make_room, args=(parts,), name="distrain-writer", daemon=True)
        self._preparing.start()

    def _make_room(self, parts: Parts) -> None:
        self.has_room = self._copy.make_room(_pieces_of(parts), SPARE)

    def wait_until_ready(self) -> None:
        """Afterwards the copy's memory counts as taken."""
        if self._preparing:
            self._preparing.join()

    def save(self, saved: Saved, parts: Parts, in_background: bool = True) -> None:
        """`saved` is the word for the hub, which gets the files that are written here added to it."""
        self.close()
        self._newest = self._top / saved.name
        if self._worker not in saved.writers:
            return
        if in_background and not self.failure:
            self._make_room(parts)
        if self.failure or not (in_background and self.has_room):
            self._write(saved, parts)
            return
        copies = self._copy.take(_pieces_of(parts))
        arguments = (saved, {name: part._replace(pieces=copies[name]) for name, part in parts.items()})
        self._thread = threading.Thread(target=self._write, args=arguments, name="distrain-writer", daemon=True)
        self._thread.start()

    def write_frozen(self, folder: str, pieces: dict[str, torch.Tensor]) -> dict[str, FileRecord]:
        """At once, since a copy of these would take more memory than all the later checkpoints need."""
        self.close()
        files: dict[str, FileRecord] = {}
        with self._noting_failure(self._top / folder, files):
            self._write_pieces(self._top / folder, file_names.WEIGHTS, pieces, files)
        return {f"{folder}/{name}": record for name, record in files.items()}

    def close(self) -> None:
        """Waits for the checkpoint that is being written."""
        self.wait_until_ready()
        if self._thread:
            self._thread.join()

    def wait_for_commit(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """The hub commits a checkpoint when it has every worker's files and report."""
        self.close()
        deadline = time.monotonic() + COMMIT_SECONDS + (0 if self._top.local else outages.PATIENCE_SECONDS)
        while self._newest and not (self._newest / store.MANIFEST).exists():
            if self.failure or gives_up() or time.monotonic() > deadline:
                return
            self._tick()
            time.sleep(0.05)

    def _write(self, saved: Saved, parts: Parts) -> None:
        folder, files = self._top / saved.name, dict[str, FileRecord]()
        if not self.failure:
            with self._noting_failure(folder, files):
                self._copy.wait()
                for name, part in parts.items():
                    self._write_pieces(folder, name, part.pieces, files)
                    if self._worker == 0:
                        file = file_names.outline(name)
                        files[file] = self._write_file(folder / file, partial(_write_outline, part.outline))
        self._on_written(saved._replace(files={**saved.files, **files}, failure=self.failure))

    @contextlib.contextmanager
    def _noting_failure(self, folder: Location, files: dict[str, FileRecord]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = str(error) or type(error).__name__
            with contextlib.suppress(OSError):
                for name in files if folder.local else []:
                    (folder / name).remove()  # gives a full disk room for the run's status

    def _write_pieces(
        self, folder: Location, part: str, pieces: dict[str, torch.Tensor], files: dict[str, FileRecord]
    ) -> None:
        for number, names in enumerate(_by_file(pieces)):
            file = file_names.pieces(part, self._worker, number)
            tensors = {name: ResidentTensor(pieces[name]) for name in names}
            files[file] = self._write_file(folder / file, partial(write_tensors, tensors, {"format": "pt"}))

    def _write_file(self, target: Location, fill: Callable[[Write], object]) -> FileRecord:
        """After an outage the file is begun again. Waiting for the storage counts as progress."""
        return target.retrying(lambda: self._write_once(target, fill), on_wait=self._tick)

    def _write_once(self, target: Location, fill: Callable[[Write], object]) -> FileRecord:
        """Sums what `fill` writes. A long upload shows as progress."""
        digest, size = hashlib.sha256(), 0
        with target.create() as file:

            def write(block: Any) -> None:
                nonlocal size
                digest.update(block)
                file.write(block)
                size += len(block)
                self._tick()

            fill(write)
        return FileRecord(size, digest.hexdigest())


def _write_outline(outline: Any, write: Write) -> None:
    write(json.dumps(outline, allow_nan=False, separators=(",", ":")).encode())


def _pieces_of(parts: Parts) -> dict[str, dict[str, torch.Tensor]]:
    return {name: part.pieces for name, part in parts.items()}


def _by_file(pieces: dict[str, torch.Tensor]) -> list[list[str]]:
    files: list[list[str]] = []
    size = FILE_BYTES
    for name, piece in pieces.items():
        if size >= FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(name)
        size += piece.nbytes
    return files
