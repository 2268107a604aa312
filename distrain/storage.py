"""Files on a local disk or on anything else that pyarrow.fs opens."""

import contextlib
import errno
import hashlib
import json
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, TypeVar, cast
from urllib.parse import quote, urlsplit

import pyarrow as pa
from pyarrow import fs

from distrain.errors import InputError
from distrain.outages import patiently
from distrain.uploads import Upload, needs_draft

T = TypeVar("T")

PORTABLE_BYTES = 50 * 10**6  # inputs up to this size may be sent to a host, where they have another path and time
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")


def is_url(text: str) -> bool:
    return "://" in text


def drafted_name(name: str) -> str | None:
    """The name of the file that `Location.create` was writing, if this is one of its drafts."""
    return match[1] if (match := _DRAFT.fullmatch(name)) else None


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@lru_cache(maxsize=64)
def _filesystem(root: str, pid: int) -> tuple[fs.FileSystem, str]:
    """Cached by process, because an object store's client does not survive a fork."""
    if not is_url(root):
        return fs.LocalFileSystem(), os.path.abspath(root)
    try:
        filesystem, path = fs.FileSystem.from_uri(root)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot open {root}: {error}") from None
    return filesystem, path.rstrip("/")


@dataclass(frozen=True)
class Location:
    """A file or folder: `inside` below `root`, which is a path or a URL. It pickles as those two strings."""

    root: str
    inside: str = ""

    @classmethod
    def given(cls, path: str | os.PathLike[str]) -> "Location":
        """From a user's path, which may be relative or start with `~`, or URL."""
        text = os.fspath(path)
        return cls(text if is_url(text) else os.path.abspath(os.path.expanduser(text)))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, posixpath.join(self.inside, name))

    def __str__(self) -> str:
        if not self.inside:
            return self.root
        if not is_url(self.root):
            return os.path.join(self.root, self.inside)
        address, mark, query = self.root.partition("?")
        return f"{address.rstrip('/')}/{quote(self.inside)}{mark}{query}"

    @property
    def filesystem(self) -> fs.FileSystem:
        return _filesystem(self.root, os.getpid())[0]

    @property
    def path(self) -> str:
        """The path that `filesystem` knows it by."""
        top = _filesystem(self.root, os.getpid())[1]
        return posixpath.join(top, self.inside) if self.inside else top

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        """The folder that it is in. If `root` is a link, that is where the link leads."""
        if self.inside:
            return Location(self.root, posixpath.dirname(self.inside.rstrip("/")))
        if not is_url(self.root):
            return Location(os.path.dirname(os.path.realpath(self.root)))
        address, mark, query = self.root.partition("?")
        return Location(posixpath.dirname(address.rstrip("/")) + mark + query)

    @property
    def local(self) -> bool:
        return not is_url(self.root) or urlsplit(self.root).scheme == "file"

    def retrying(self, action: Callable[[], T], on_wait: Callable[[], None] = lambda: None) -> T:
        """Runs an action that can be repeated, and on an object store repeats it through an outage."""
        return action() if self.local else patiently(self.root, action, on_wait)

    def info(self) -> fs.FileInfo:
        return self.retrying(lambda: self.filesystem.get_file_info(self.path))

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """What a folder holds, sorted; nothing if it does not exist."""
        found = self.retrying(lambda: self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True)))
        return sorted(info.base_name for info in found)

    def open(self) -> IO[bytes]:
        if self.local:
            return open(self.path, "rb")
        return self.retrying(lambda: self.filesystem.open_input_file(self.path))

    def read(self) -> bytes:
        def read_once() -> bytes:
            with self.open() as file:
                return file.read()

        return self.retrying(read_once)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open() as stream:
            while block := stream.read(8 << 20):
                digest.update(block)
        return digest.hexdigest()

    def read_json(self, default: Any = None) -> Any:
        """An object store is asked first for the size and then for that many bytes (pyarrow 27), so a file that was
        replaced in between comes cut short. Only one that reads the same twice is really torn."""
        earlier = None
        while True:
            try:
                return json.loads(content := self.read())
            except (FileNotFoundError, NotADirectoryError):
                return default
            except (json.JSONDecodeError, UnicodeDecodeError):
                if content == earlier:
                    raise
                earlier = content

    @contextlib.contextmanager
    def create(self, durable: bool = True, mode: int = 0o666) -> Iterator[IO[bytes]]:
        """Write a file that readers see whole or not at all. If `durable`, it also outlives a power cut.

        On a disk it has the permissions `mode`, less the umask, from its first byte on. On an object store a small
        file waits out an outage; for a large one to do so, write it inside `retrying`.
        """
        folder, name = os.path.split(self.path)
        draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
        if not self.local:
            upload = Upload(self.root, self.filesystem, self.path, draft)
            try:
                yield cast(IO[bytes], upload)
                upload.commit()
            except BaseException:
                upload.abandon()
                raise
            return
        os.makedirs(folder, exist_ok=True)
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        if durable:
            _sync_folder(folder)

    def write(self, content: bytes, durable: bool = True) -> None:
        def write_once() -> None:
            with self.create(durable) as file:
                file.write(content)

        self.retrying(write_once)

    def write_json(self, value: Any, durable: bool = True) -> None:
        self.write(json.dumps(value, indent=1, allow_nan=False).encode() + b"\n", durable)

    def remove(self) -> None:
        """Delete a file, or a folder with all in it. It need not exist."""
        with contextlib.suppress(FileNotFoundError):
            kind = self.info().type
            if kind == fs.FileType.Directory:
                self.retrying(lambda: self.filesystem.delete_dir(self.path))
            elif kind == fs.FileType.File:
                self.retrying(lambda: self.filesystem.delete_file(self.path))

    def remove_drafts(self) -> None:
        """Delete what a kill has left of writing this file, or of any file below this folder."""
        if not self.has_drafts:
            return
        folder, name = os.path.split(self.path)
        with contextlib.suppress(OSError):
            siblings = os.listdir(folder) if self.local else self.parent.names()
            drafts = [os.path.join(folder, each) for each in siblings if drafted_name(each) == name]
            drafts += [path for path in self._files_below() if drafted_name(os.path.basename(path))]
            for draft in drafts:
                self.filesystem.delete_file(draft)

    @property
    def has_drafts(self) -> bool:
        """Whether a file here is written under another name first."""
        return self.local or needs_draft(self.filesystem)

    def _files_below(self) -> list[str]:
        if self.local:  # Arrow would follow links
            return [os.path.join(inner, each) for inner, _, names in os.walk(self.path) for each in names]
        if self.info().type != fs.FileType.Directory:
            return []
        below = self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=True))
        return [info.path for info in below if info.is_file]


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def split_glob(path: str) -> tuple[Location, list[str]]:
    """The fixed folder that a glob starts from, and its other parts. Any other path has no other parts."""
    address, mark, query = path.partition("?") if is_url(path) else (path, "", "")
    parts = address.rstrip("/").split("/")
    for index, part in enumerate(parts):
        if re.search(r"[*?\[]", part) and (is_url(path) or not Location("/".join(parts[: index + 1])).exists()):
            return Location(("/".join(parts[:index]) or "/") + mark + query), parts[index:]
    return Location(path), []
