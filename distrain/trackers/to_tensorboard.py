"""TensorBoard: event files in the run's folder, with a subfolder for each group of lines.

Each attempt writes them anew from the history. TensorBoard's own way, a purge marker, leaves the doubled points in
the files, where only some readers drop them.
"""

import io
import time
import uuid

from pyarrow import fs
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from distrain import layout
from distrain.results.file_names import FileNames
from distrain.storage import Location
from distrain.trackers.client import LoggedValues, TrackedRun

SUFFIX = ".distrain"
REMOTE_SECONDS = 60.0


class Client:
    def __init__(self, tracked: TrackedRun) -> None:
        self._folder = tracked.folder / layout.TENSORBOARD
        self._names = FileNames()
        self._files: dict[str, _EventFile] = {}
        self._flushed = time.monotonic()
        filesystem = self._folder.filesystem
        for found in filesystem.get_file_info(fs.FileSelector(self._folder.path, allow_not_found=True, recursive=True)):
            if found.is_file and found.path.endswith(SUFFIX):
                filesystem.delete_file(found.path)

    def send(self, batch: list[LoggedValues]) -> None:
        for logged in batch:
            if logged.group not in self._files:
                self._files[logged.group] = _EventFile(self._folder / self._names.of(logged.group), logged.at)
            values = logged.progress | logged.metrics
            summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
            self._files[logged.group].add(Event(wall_time=logged.at, step=logged.step, summary=summary))
        if self._folder.local or time.monotonic() - self._flushed >= REMOTE_SECONDS:
            self._flush()

    def close(self, status: str) -> None:
        self._flush()

    def _flush(self) -> None:
        self._flushed = time.monotonic()
        for file in self._files.values():
            file.flush()


class _EventFile:
    """One group's events: a single file on a disk. An object store cannot append, so there each flush makes one."""

    def __init__(self, folder: Location, began: float) -> None:
        self._folder, self._parts = folder, 0
        self._stem = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:6]}"  # they are read in order of name
        self._waiting = io.BytesIO()
        self.add(Event(wall_time=began, file_version="brain.Event:2"))
        # A TensorBoard that is open drops what it has read from the earlier files.
        self.add(Event(wall_time=began, step=0, session_log=SessionLog(status=SessionLog.START)))

    def add(self, event: Event) -> None:
        RecordWriter(self._waiting).write(event.SerializeToString())

    def flush(self) -> None:
        if not (content := self._waiting.getvalue()):
            return
        if self._folder.local:
            self._folder.filesystem.create_dir(self._folder.path)
            with open((self._folder / f"{self._stem}{SUFFIX}").path, "ab") as file:
                file.write(content)
        else:
            (self._folder / f"{self._stem}.{self._parts:06}{SUFFIX}").write(content)
        self._waiting, self._parts = io.BytesIO(), self._parts + 1
