"""The user's files on their way from the driver to workers whose hosts may not have them."""

import contextlib
import functools
import hashlib
import io
import os
import shutil
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle

from distrain.config.loading import decode, storable
from distrain.config.mentions import Mention, mentions
from distrain.config.schema import plain
from distrain.config.sections.run import Config
from distrain.installed import is_users
from distrain.ray.upload.files import UploadFiles, remedy, zipped
from distrain.runs.outcome import Outcome
from distrain.storage import is_url


@dataclass(frozen=True)
class Package:
    """Paths are the driver's. `code` and each of `inputs` give a checksum for each file.

    `needs` are the paths, by setting, that the driver has and does not send, and `unsent` other files that the
    code might open, `key_files` among them. `content` refers to a zip archive, which only a worker that lacks something
    fetches.
    """

    folders: list[str]
    code: dict[str, str]
    inputs: dict[str, dict[str, str]]
    needs: dict[str, str]
    unsent: list[str]
    key_files: list[str]
    name: str
    content: Any

    def open(self, cache: str) -> "Arrival":
        """What a host has already is used where it is. Anything else is unpacked below the folder `cache`."""
        inputs = [path for path, files in self.inputs.items() if not _is_here(files, path)]
        folders = [] if _is_here(self.code) else self.folders
        copy = os.path.join(cache, self.name)
        if (inputs or folders) and not os.path.exists(copy):
            self._unpack(copy, inputs)
        return Arrival(copy, folders, inputs)

    def explained(self, outcome: Outcome) -> Outcome:
        """A failure on this host, with its remedy if it may have come of a file that was not sent."""
        lacking = [file for file in self.unsent if not os.path.exists(file)]
        advice = "" if "cluster.include" in outcome.message else remedy(outcome.message, lacking)
        return replace(outcome, message=f"{outcome.message.rstrip()}\n{advice}") if advice else outcome

    def _unpack(self, copy: str, inputs: list[str]) -> None:
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        draft = tempfile.mkdtemp(dir=os.path.dirname(copy))
        with zipfile.ZipFile(io.BytesIO(ray.get(self.content))) as archive:
            archive.extractall(draft)
        # A shared folder whose code has been edited since the start still has what was not sent. But a host's stale
        # files must not join an input.
        below = {path.removeprefix(draft) for folder in self.folders for path, _, _ in os.walk(draft + folder)}
        of_inputs = {str(folder) for path in inputs for file in self.inputs[path] for folder in Path(file).parents}
        for folder in {*self.folders, *below - of_inputs}:
            with contextlib.suppress(OSError):
                for name in set(os.listdir(folder)) - set(os.listdir(draft + folder)):
                    os.symlink(os.path.join(folder, name), os.path.join(draft + folder, name))
        try:
            os.rename(draft, copy)
        except OSError:
            if not os.path.exists(copy):  # or another worker on this host was quicker
                raise
            shutil.rmtree(draft)


@dataclass(frozen=True)
class Arrival:
    """`copy` mirrors the driver's file system. It stands in for these `folders` of code and these `inputs`."""

    copy: str = ""
    folders: Sequence[str] = ()
    inputs: Sequence[str] = ()

    def folder(self, path: str) -> str:
        """Where this host has a folder of the driver's that code is imported from, or runs in."""
        return self.copy + path if self.folders and os.path.isdir(self.copy + path) else path

    def config(self, config: Config) -> Config:
        if not self.folders and not self.inputs:
            return config
        values = plain(config)
        for mention in mentions(storable(config)):
            if os.path.isabs(mention.path) and (
                self.folders if mention.kind == "code" else mention.path in self.inputs
            ):
                holder = functools.reduce(lambda outer, name: outer[name], mention.key[:-1], values)
                if isinstance(path := holder[mention.key[-1]], str | Path):  # and not a class given in Python
                    holder[mention.key[-1]] = type(path)(f"{self.copy}{path}")
        place = config.task.place
        return decode(values, replace(place, key="", base=Path(self.folder(str(place.base)))))


def _is_here(files: dict[str, str], path: str = "") -> bool:
    if os.path.isdir(path) and all(map(os.path.exists, files)):
        return True  # a shared folder, in which the user's code may well be writing
    if path and not files:
        return False
    return all(_checksum(file) == checksum for file, checksum in files.items())


def _checksum(file: str) -> str | None:
    try:
        with open(file, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:
        return None


class Post:
    """Packs each set of files once, so that restarts and later trials run the code as it was at the start."""

    def __init__(self) -> None:
        self._parcels: dict[Any, Package] = {}
        self._lock = threading.Lock()

    def parcel(self, config: Config) -> Package:
        found = [each for each in mentions(storable(config)) if os.path.isabs(each.path) or is_url(each.path)]
        found = [each for each in found if each.kind != "argument" or os.path.exists(each.path)]
        with self._lock:
            if (key := tuple(found)) not in self._parcels:
                self._parcels[key] = _pack(found)
            return self._parcels[key]


_posts: list[Post] = []


@contextlib.contextmanager
def posting() -> Iterator[None]:
    """For as long as the driver is connected to a cluster that may have other hosts."""
    _posts.append(Post())
    try:
        yield
    finally:
        _posts.pop()


def parcel_for(config: Config) -> Package | None:
    return _posts[-1].parcel(config) if _posts else None


@contextlib.contextmanager
def code_by_value() -> Iterator[None]:
    """Ray Data's tasks get no parcel, so the user's functions must travel whole and not as names to import."""
    registered = cloudpickle.cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in {each.__name__: each for each in _users_modules()}.values() if _posts else ():
            if module.__name__ in sys.modules and module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _pack(found: list[Mention]) -> Package:
    folders = [os.path.dirname(each.path) for each in found if each.kind == "code"]
    folders += [os.path.dirname(str(module.__file__)) for module in _users_modules()]
    luggage = UploadFiles.gather(folders, [each for each in found if each.kind != "code"])
    # A folder among the arguments may be a cache, which each host makes for itself.
    needed = [each for each in found if each.kind == "input" or (each.kind == "argument" and os.path.isfile(each.path))]
    content = zipped({file.lstrip(os.sep): file for file in luggage.files})
    with zipfile.ZipFile(io.BytesIO(content)) as archive:  # not the files, which may have changed by now
        sums = {os.sep + name: hashlib.sha256(archive.read(name)).hexdigest() for name in archive.namelist()}
    return Package(
        luggage.folders,
        {file: sums[file] for file in luggage.code if file.endswith(".py")},
        {path: {file: sums[file] for file in files} for path, files in luggage.inputs.items()},
        {each.setting: each.path for each in needed if each.path not in luggage.inputs},
        luggage.unsent,
        luggage.keys,
        hashlib.sha256(content).hexdigest()[:16],
        ray.put(content),
    )


def _users_modules() -> Iterator[ModuleType]:
    """The top-level modules that this process has imported and that were not installed."""
    return (module for name, module in list(sys.modules.items()) if "." not in name and is_users(module))
