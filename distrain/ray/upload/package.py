"""The user's files on their way from the driver to workers whose hosts may not have them.

They go through Ray's object store. In Ray 2.61 a `runtime_env` takes local files only at `ray.init`, which the user or
a job may have settled already, and is fixed for the life of a worker, which may run trials that need different files.
"""

import contextlib
import hashlib
import io
import os
import shutil
import socket
import sys
import tempfile
import threading
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle

from distrain.config.loading import decode, storable
from distrain.config.paths import Mention, mentions, relative_paths, with_paths
from distrain.config.schema import plain
from distrain.config.sections.run import Config
from distrain.errors import HostError, InputError
from distrain.installed import is_users
from distrain.ray.upload.files import UploadFiles, remedy
from distrain.runs.outcome import Outcome
from distrain.storage import is_url, split_glob

Checksums = dict[str, str]  # by each file's path on the driver


@dataclass(frozen=True)
class Package:
    """A zip archive in the object store, and a list of its files, so that only a host that lacks some fetches it.

    Paths are the driver's. `needs` are those, by setting, that the driver has and does not send. `unsent` are other
    files that the code might open, `key_files` among them.
    """

    name: str
    archive: Any
    folders: list[str]
    code: Checksums
    inputs: dict[str, Checksums]
    needs: dict[str, str]
    unsent: list[str]
    key_files: list[str]

    @classmethod
    def build(cls, named: Sequence[Mention]) -> "Package":
        folders = [os.path.dirname(each.path) for each in named if each.kind == "code"]
        folders += [os.path.dirname(str(module.__file__)) for module in _users_modules()]
        upload = UploadFiles.choose(folders, [each for each in named if each.kind != "code"])
        content = zipped({file.lstrip(os.sep): file for file in upload.files})
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # not the files, which may have changed by now
            sums = {os.sep + name: hashlib.sha256(archive.read(name)).hexdigest() for name in archive.namelist()}
        return cls(
            name=hashlib.sha256(content).hexdigest()[:16],
            archive=ray.put(content),
            folders=upload.folders,
            code={file: sums[file] for file in upload.code if file.endswith(".py")},
            inputs={path: {file: sums[file] for file in files} for path, files in upload.inputs.items()},
            needs={each.setting: each.path for each in named if _is_needed(each) and each.path not in upload.inputs},
            unsent=upload.unsent,
            key_files=upload.key_files,
        )

    def unpack(self, cache: str) -> "LocalCopy":
        """What this host has already is used where it is. Anything else is extracted below the folder `cache`."""
        inputs = [path for path, files in self.inputs.items() if not _has_input(path, files)]
        lacks_code = not _has_files(self.code)
        folder = os.path.join(cache, self.name)
        if (inputs or lacks_code) and not os.path.exists(folder):
            self._extract(folder, inputs)
        return LocalCopy(folder, lacks_code, inputs)

    def explained(self, outcome: Outcome) -> Outcome:
        """A failure on this host, with its remedy if it may have come of a file that was not sent."""
        advice = remedy(outcome.message, [file for file in self.unsent if not os.path.exists(file)])
        if not advice or "cluster.include" in outcome.message:
            return outcome
        return replace(outcome, message=f"{outcome.message.rstrip()}\n{advice}")

    def _extract(self, target: str, inputs: list[str]) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        draft = tempfile.mkdtemp(dir=os.path.dirname(target))
        with zipfile.ZipFile(io.BytesIO(ray.get(self.archive))) as archive:
            archive.extractall(draft)
        self._link_hosts_files(draft, inputs)
        try:
            os.rename(draft, target)
        except OSError:
            if not os.path.exists(target):  # or another worker on this host was quicker
                raise
            shutil.rmtree(draft)

    def _link_hosts_files(self, copy: str, inputs: list[str]) -> None:
        """A shared folder whose code has been edited since the start still has the files that were not sent.

        The folders of `inputs` get no links, since a host's stale files must not join an input.
        """
        below = {path.removeprefix(copy) for folder in self.folders for path, _, _ in os.walk(copy + folder)}
        of_inputs = {str(folder) for path in inputs for file in self.inputs[path] for folder in Path(file).parents}
        for folder in {*self.folders, *below - of_inputs}:
            with contextlib.suppress(OSError):
                for name in set(os.listdir(folder)) - set(os.listdir(copy + folder)):
                    os.symlink(os.path.join(folder, name), os.path.join(copy + folder, name))


@dataclass(frozen=True)
class LocalCopy:
    """A package on one host. `top` mirrors the driver's file system, and stands in for what the host lacked."""

    top: str = ""
    is_for_code: bool = False
    inputs: Sequence[str] = ()

    def folder(self, path: str) -> str:
        """Where this host has a folder of the driver's that code is imported from, or runs in."""
        if self.is_for_code and os.path.isdir(self.top + path):
            return self.top + path
        return path

    def config(self, config: Config) -> Config:
        """The config with its paths as this host has them."""
        if not self.is_for_code and not self.inputs:
            return config
        stored, place = storable(config), config.task.place
        root = os.path.abspath(place.base)
        copied = {mention.key for mention in mentions(stored) if self._stands_in_for(mention)}
        paths = {key: path for key, path in relative_paths(stored, root).items() if key in copied}
        values = with_paths(plain(config), paths, self.top + root)
        return decode(values, replace(place, key="", base=Path(self.folder(root))))

    def _stands_in_for(self, mention: Mention) -> bool:
        return self.is_for_code if mention.kind == "code" else mention.path in self.inputs


class PackageCache:
    """Packages by the paths in them. Each is built once, so restarts and later trials run the code as it was."""

    def __init__(self) -> None:
        self._packages: dict[tuple[Mention, ...], Package] = {}
        self._lock = threading.Lock()

    def get(self, config: Config) -> Package:
        named = tuple(filter(_is_path, mentions(storable(config))))
        with self._lock:
            if named not in self._packages:
                self._packages[named] = Package.build(named)
            return self._packages[named]


_caches: list[PackageCache] = []


@contextlib.contextmanager
def uploading() -> Iterator[None]:
    """A span in which the driver is connected to a cluster that may have other hosts, and so sends its files."""
    _caches.append(PackageCache())
    try:
        yield
    finally:
        _caches.pop()


def package_for(config: Config) -> Package | None:
    return _caches[-1].get(config) if _caches else None


@contextlib.contextmanager
def code_by_value() -> Iterator[None]:
    """Ray Data's tasks get no package, so the user's functions must travel whole and not as names to import."""
    modules = {module.__name__: module for module in _users_modules()} if _caches else {}
    registered = cloudpickle.cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            if name in sys.modules and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def check_inputs(needs: Mapping[str, str], key_files: Collection[str] = ()) -> None:
    """Refuses a host that does not see one of `needs`: paths and URLs, by setting. `key_files` were kept back."""
    host = socket.gethostname()
    for setting, path in needs.items():
        problem = ""
        try:
            if split_glob(path)[0].exists():
                continue
        except (OSError, InputError) as error:
            problem = f" ({error})"
        if path in key_files:
            fix = "a key file is sent only if cluster.include names it, so do that, or put it on every host"
        elif is_url(path):
            fix = "give every host the driver's credentials"
        else:
            shared = "put it on a file system that every host mounts at the same path"
            fix = f"it is not sent to workers, so {shared}, or give a URL such as s3://"
        raise HostError(f"{setting}: {host} does not see {path}{problem}; {fix}")


def zipped(files: Mapping[str, str | bytes], folders: Iterable[str] = ()) -> bytes:
    """A zip archive of `files`: paths or contents, by their names in it. The same files give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for folder in sorted(set(folders)):
            entry = zipfile.ZipInfo(f"{folder}/")
            entry.external_attr = 0o40755 << 16
            archive.writestr(entry, b"")
        for name, file in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            is_program = isinstance(file, str) and os.access(file, os.X_OK)
            entry.external_attr = (0o100700 if is_program else 0o100600) << 16  # a config may hold secrets
            try:
                content = file if isinstance(file, bytes) else Path(file).read_bytes()
            except OSError as error:
                raise InputError(f"cannot read {file!s}, to send it to the cluster: {error.strerror}") from None
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def _is_path(mention: Mention) -> bool:
    is_whole = os.path.isabs(mention.path) or is_url(mention.path)
    return is_whole and (mention.kind != "argument" or os.path.exists(mention.path))


def _is_needed(mention: Mention) -> bool:
    """Whether every host must see it. A folder among the arguments may be a cache, which each host makes for itself."""
    return mention.kind == "input" or (mention.kind == "argument" and os.path.isfile(mention.path))


def _has_input(path: str, files: Checksums) -> bool:
    if os.path.isdir(path) and all(map(os.path.exists, files)):
        return True  # a shared folder, in which the user's code may well be writing
    return bool(files) and _has_files(files)


def _has_files(files: Checksums) -> bool:
    return all(_checksum(file) == checksum for file, checksum in files.items())


def _checksum(file: str) -> str | None:
    try:
        with open(file, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:
        return None


def _users_modules() -> Iterator[ModuleType]:
    """The top-level modules that this process has imported and that were not installed."""
    return (module for name, module in list(sys.modules.items()) if "." not in name and is_users(module))
