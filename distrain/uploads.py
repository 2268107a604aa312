"""Writes a file to an object store in bounded memory, whole or not at all."""

import contextlib
import ctypes
import errno
import io
from typing import Any

from pyarrow import fs

from distrain.outages import patiently

HELD_BYTES = 8 << 20  # a file up to this size goes in one piece at its end, which can be repeated
WINDOW_BYTES = 80 << 20  # on their way at once: one of Arrow's parts for each of its eight threads
S3_FILE_BYTES = 10_000 * (10 << 20)  # S3 takes 10,000 parts, and Arrow's have a fixed size (pyarrow 27)


def needs_draft(filesystem: fs.FileSystem) -> bool:
    """Azure empties a blob when it is opened for writing, and shows each part as it arrives."""
    return bool(filesystem.type_name == "abfs")


class Upload(io.RawIOBase):
    """A file that appears at `path` on `commit`, and never after `abandon`. `store` is the URL that it is under.

    Where a draft is needed, the bytes go to the path `draft` first.
    """

    def __init__(self, store: str, filesystem: fs.FileSystem, path: str, draft: str) -> None:
        self._store, self._filesystem, self._path = store, filesystem, path
        self._target = draft if needs_draft(filesystem) else path
        self._held = bytearray()
        self._stream: Any = None
        self._size = self._on_their_way = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        view = memoryview(content)
        if not view.nbytes:
            return 0
        view = view.cast("B")
        self._size += len(view)
        if self._filesystem.type_name == "s3" and self._size > S3_FILE_BYTES:
            limit = f"one file on S3 can have {S3_FILE_BYTES / 10**9:.0f} GB"
            raise OSError(errno.EFBIG, f"{limit}; write it to a disk, and upload it with S3's own tools", self._path)
        if self._size <= HELD_BYTES:
            self._held += view
            return len(view)
        if self._stream is None:
            self._stream = patiently(self._store, self._open)
            self._send(memoryview(self._held))
        self._send(view)
        return len(view)

    def commit(self) -> None:
        if self._stream is None:
            patiently(self._store, self._send_whole)
        else:
            self._stream.close()
        if self._target != self._path:
            patiently(self._store, self._publish_draft)
            self._remove_draft()

    def abandon(self) -> None:
        self._drop_stream()
        if self._target != self._path:
            self._remove_draft()

    def _open(self) -> Any:
        return self._filesystem.open_output_stream(self._target, compression=None)

    def _send(self, view: memoryview) -> None:
        """Arrow queues parts without limit, so this waits for them at the end of each window."""
        while view:
            room = WINDOW_BYTES - self._on_their_way
            self._on_their_way += self._stream.write(view[:room])
            view = view[room:]
            if self._on_their_way >= WINDOW_BYTES:
                self._stream.flush()
                self._on_their_way = 0

    def _send_whole(self) -> None:
        self._drop_stream()
        self._stream = self._open()
        self._stream.write(self._held)
        whole, self._stream = self._stream, None  # from here on it may be collected
        whole.close()

    def _drop_stream(self) -> None:
        """pyarrow 27 cannot abort an upload, and completes one whose stream is collected. So this one never is."""
        stream, self._stream = self._stream, None
        if stream is not None and not stream.closed:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))

    def _publish_draft(self) -> None:
        """A copy within an account replaces a blob in one step. Only accounts with real folders could rename."""
        self._filesystem.copy_file(self._target, self._path)

    def _remove_draft(self) -> None:
        with contextlib.suppress(OSError):  # the run's next start removes what is left
            self._filesystem.delete_file(self._target)
