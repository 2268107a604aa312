"""Which of the user's files travel to another host: code, named inputs, and what git tracks."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from distrain import layout
from distrain.config.paths import Mention
from distrain.errors import InputError
from distrain.installed import PACKAGE
from distrain.ray.upload.git import is_ignored, tracked_files
from distrain.ray.upload.key_files import is_key_file
from distrain.storage import PORTABLE_BYTES, is_url

WAS_SENT = os.path.basename(os.path.dirname(PACKAGE)).startswith("_ray_pkg_")  # this distrain is a copy that Ray made
INPUT_BYTES, INPUT_FILES = PORTABLE_BYTES, 5000  # for all inputs together
CODE_BYTES = 30 * 10**6  # with the inputs, this stays under the 100 MiB that Ray's dashboard takes
ASSET_BYTES, ASSETS_BYTES, ASSETS_PER_FOLDER = 10**6, 10**7, 100
_MAX_ENTRIES, _MAX_SUBFOLDERS = 5000, 100  # a folder with more is data, and listing it could take minutes
_MAX_CODELESS_DEPTH = 3
_NEVER = ("__pycache__", "node_modules", "site-packages")
# A folder with all the names of one of these is a run, a sweep or an environment.
_FOREIGN = ((layout.METADATA, layout.CONFIG), (layout.SWEEP, layout.CONFIG), ("pyvenv.cfg",), ("conda-meta",))


@dataclass
class UploadFiles:
    """The files that are chosen to travel: the `code` in `folders`, and the files of each path in `inputs`.

    Of what stays, `refused` has the reason for each path that was named, `nearby` the other files in and below the
    folders of code, and `key_files` the key files that a path led to.
    """

    folders: list[str] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    inputs: dict[str, list[str]] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    nearby: list[str] = field(default_factory=list)
    key_files: list[str] = field(default_factory=list)

    @classmethod
    def choose(cls, folders: Iterable[str], named: Iterable[Mention]) -> "UploadFiles":
        """`folders` hold code. The path of each of `named` is a file, a folder or a glob."""
        upload = cls([folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)])
        upload._add_code()
        project_paths = []
        # Settings first: where one names the same path as an argument, it is known to be an input.
        for mention in sorted(named, key=lambda each: each.kind == "argument"):
            if is_url(mention.path) or mention.path in upload.inputs:
                continue
            if mention.kind == "argument" and upload._holds_project(mention.path):
                project_paths.append(mention.path)
            else:
                upload._add_input(mention.path, is_argument=mention.kind == "argument")
        # `root: .` says where the project is, and not that all in it is an input. It leads to what travels anyway.
        for path in project_paths:
            if files := [file for file in upload.files if Path(file).is_relative_to(path)]:
                # One further up, such as /data, may be each host's own: then it is enough that the host has it.
                upload.inputs[path] = files if path in upload.folders else []
        return upload

    @property
    def files(self) -> list[str]:
        return sorted({*self.code, *(file for files in self.inputs.values() for file in files)})

    @property
    def unsent(self) -> list[str]:
        """The files that the code might open, and that stay."""
        sent, refused = set(self.files), tuple(path + os.sep for path in self.refused)
        others = [file for file in self.nearby if not (file + os.sep).startswith(refused)]
        return [file for file in dict.fromkeys([*self.key_files, *others]) if file not in sent]

    def _add_code(self) -> None:
        walks = (_walk(folder, (os.path.realpath(PACKAGE),)) for folder in self.folders)
        listings = list({listing.folder: listing for walk in walks for listing in walk}.values())
        self.code = sorted(file for listing in listings for file in listing.code)
        if (size := _size(self.code)) > CODE_BYTES:
            raise InputError(
                f"there is {size / 1e6:.0f} MB of code in and below {', '.join(self.folders)}, and at most "
                f"{CODE_BYTES / 1e6:.0f} MB can be sent to the cluster; move the project into a folder of its own"
            )
        self.nearby = [file for listing in listings for file in listing.others[:ASSETS_PER_FOLDER]]
        self.code += _assets(self.folders, listings)

    def _add_input(self, path: str, is_argument: bool) -> None:
        run_of_checkpoint = path.rpartition(os.sep + layout.CHECKPOINTS + os.sep)[0]
        if _is_foreign(path) or (run_of_checkpoint and _is_foreign(run_of_checkpoint)):
            self.refused[path] = "it belongs to a run or an environment"
            return
        if os.path.isfile(path) and not is_argument:
            files = [path]
        else:
            matches = [path] if os.path.exists(path) else glob.iglob(path, recursive=True)
            found = (file for match in matches for file in _below(match, self._holds_project))
            files = self._without_keys(islice(found, INPUT_FILES + 1))
        wanted = {*files, *(file for taken in self.inputs.values() for file in taken)}
        if len(wanted) > INPUT_FILES or _size(wanted) > INPUT_BYTES:
            self.refused[path] = f"at most {INPUT_BYTES / 1e6:.0f} MB of inputs, in {INPUT_FILES:,} files, are sent"
        elif files:
            self.inputs[path] = sorted(set(files))

    def _without_keys(self, found: Iterable[str]) -> list[str]:
        files = list(found)
        if len(files) > INPUT_FILES:  # the listing was cut short, and must not come to look whole
            return files
        keys = {file for file in files if not _came_with_job(file) and is_key_file(file)}
        self.key_files += sorted(keys)
        return [file for file in files if file not in keys]

    def _holds_project(self, path: str) -> bool:
        """Whether it is, or lies above, a folder of code or the user's home."""
        real = os.path.realpath(path)
        return any(Path(each).resolve().is_relative_to(real) for each in (*self.folders, os.path.expanduser("~")))


def remedy(error: str, unsent: Iterable[str]) -> str:
    """What to do about an error's text, if it may have come of a file that was not sent."""
    words = set(re.findall(r"[\w.+-]*\w", error))
    if missed := [file for file in unsent if os.path.basename(file) in words]:
        return f"Not sent to the cluster: {', '.join(missed[:5])}. To send a file, name it in cluster.include."
    if "FileNotFoundError" in words:
        return (
            "Only code, named inputs and files that git tracks are sent. To send another, name it in cluster.include."
        )
    return ""


def _came_with_job(file: str) -> bool:
    """A job's files are in no repository, but `submit` has chosen them by these same rules."""
    return WAS_SENT and Path(file).is_relative_to(os.path.dirname(PACKAGE))


def _size(files: Iterable[str]) -> int:
    return sum(map(os.path.getsize, files))


def _is_foreign(folder: str) -> bool:
    return any(all(os.path.exists(os.path.join(folder, name)) for name in names) for names in _FOREIGN)


def _entries(folder: str, limit: int) -> tuple[list[str], list[str]]:
    """The files and folders in it that could be the user's own work."""
    files, folders = [], []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, limit):
            if entry.name.startswith(".") or entry.name in _NEVER or not os.access(entry.path, os.R_OK):
                continue
            if entry.is_file():
                files.append(entry.path)
            elif entry.is_dir():
                folders.append(entry.path)
    return sorted(files), sorted(folders)


def _below(path: str, is_barred: Callable[[str], bool], above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files at or below a path. `is_barred` says which links to folders are not to be followed."""
    if os.path.isfile(path):
        yield path
    elif (real := os.path.realpath(path)) not in above and not _is_foreign(path):
        files, folders = _entries(path, 4 * INPUT_FILES)
        yield from files
        for folder in folders:
            if not (os.path.islink(folder) and is_barred(folder)):
                yield from _below(folder, is_barred, (*above, real))


class _Listing(NamedTuple):
    """A folder's files. `codeless` are the folders with no Python in them that lead down to it, and include it."""

    folder: str
    code: list[str]
    others: list[str]
    codeless: tuple[str, ...]


def _walk(folder: str, barred: tuple[str, ...], codeless: tuple[str, ...] = ()) -> Iterator[_Listing]:
    """A folder of code and those below it, under every name that links give them. `barred` are real paths."""
    if (real := os.path.realpath(folder)) in barred:
        return
    files, folders = _entries(folder, _MAX_ENTRIES)
    code = [file for file in files if file.endswith(".py")]
    codeless = () if code else (*codeless, folder)
    yield _Listing(folder, code, [file for file in files if not file.endswith(".py")], codeless)
    looks_like_data = not code and (len(codeless) > _MAX_CODELESS_DEPTH or len(folders) > _MAX_SUBFOLDERS)
    if not looks_like_data:
        for inner in folders:
            if not _is_foreign(inner):
                yield from _walk(inner, (*barred, real), codeless)


def _assets(folders: list[str], listings: list[_Listing]) -> list[str]:
    """The small files that git tracks. Those beside code have the first claim.

    A folder with no code goes with all its tracked files or with none: a part of a data set would pass for the whole.
    """
    tracked = tracked_files([*folders, *(each.folder for each in listings if _is_own_repository(each))])
    groups: dict[str, list[str]] = {}
    for listing in sorted(listings, key=lambda each: not each.code):
        files = [file for file in listing.others if os.path.realpath(file) in tracked or _came_with_job(file)]
        top = next((each for each in listing.codeless if each not in folders), None)
        if top:
            groups.setdefault(top, []).extend(files)
        elif len(files) <= ASSETS_PER_FOLDER:
            groups |= {file: [file] for file in files}
    chosen, bytes_left = [], ASSETS_BYTES
    for files in groups.values():
        sizes = list(map(os.path.getsize, files))
        are_few_and_small = len(files) <= ASSETS_PER_FOLDER and max(sizes, default=0) <= ASSET_BYTES
        if are_few_and_small and sum(sizes) <= bytes_left:
            chosen += files
            bytes_left -= sum(sizes)
    return chosen


def _is_own_repository(listing: _Listing) -> bool:
    """Whether git must be asked apart about it: it lists nothing in a submodule, or through a link."""
    is_linked_code = bool(listing.code) and os.path.islink(listing.folder)
    has_git = os.path.exists(os.path.join(listing.folder, ".git"))
    return (is_linked_code or has_git) and not is_ignored(listing.folder)


def own_files() -> dict[str, str]:
    """distrain itself, by each file's name in an archive."""
    return {os.path.relpath(file, os.path.dirname(PACKAGE)): file for file in _below(PACKAGE, lambda link: False)}
