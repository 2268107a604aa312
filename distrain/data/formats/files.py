"""Finds the files of a table: one file, a folder as some tool left it, or a glob."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from distrain.data.retries import retrying
from distrain.errors import InputError, suggest
from distrain.storage import Location, split_glob

LFS_POINTER = b"version https://git-lfs."
_FORMATS = dict.fromkeys((".parquet", ".parq", ".pq", ".pqt"), "parquet") | {".orc": "orc"}
_FORMATS |= dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv")
_FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "json")
_FORMATS |= dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow")
_MAGIC = {b"PAR1": "parquet", b"ORC": "orc", b"ARROW1": "arrow"}  # Hive and Athena give their parts no suffix
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_NOTES = (".json", ".txt")  # beside files of another kind, these describe the table and are no part of it
_UNREAD = (".avro", ".ods", ".xls", ".xlsx", ".zip")  # these may hold rows
_HIDDEN = re.compile(r"\..*|_[^=]*")
_LEFTOVER = re.compile(r"(\.(crc|md5|sha\d+|tmp|bak|old|orig|part|partial|inprogress)|~|\bcache-\w{16,}\.arrow)$", re.I)
_SPLIT = re.compile(r"([-_.=]?)(?<![a-z])(train|test|valid|val|dev|eval)(?:ing|ation|uation)?(?![a-z])([-_.]?)", re.I)
_KNOWN = "Parquet, CSV, TSV, JSON, Arrow or ORC"


class File(NamedTuple):
    location: Location
    name: str  # the path below the folder that was asked for
    size: int
    modified: int | None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def codec(self) -> str | None:
        return _CODECS.get(posixpath.splitext(self.name.lower())[1])

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name.lower().rpartition(".")[0] if self.codec else self.name.lower())[1]

    @property
    def stem(self) -> str:
        return re.sub(r"(\.[^0-9./][^./]*)+$", "", self.name)

    @property
    def partition(self) -> dict[str, str]:
        """The Hive-style `key=value` folders above it."""
        return {unquote(key): unquote(value) for key, value in re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", self.name)}


def find_files(path: str) -> tuple[str, list[File]]:
    """The format, and the files that hold rows in the order of their names, with part-2 before part-10."""
    top, pattern = split_glob(path)
    info = retrying(top, top.info)
    if info.type == fs.FileType.NotFound:
        hint = suggest(top.name, Location(posixpath.dirname(top.path)).names() if top.local else [])
        raise InputError(f"there is no file or folder {top}" + (f"; {hint}" if hint.endswith("?") else ""))
    if info.is_file:
        file = File(top, info.base_name, info.size, info.mtime_ns)
        if not file.size:
            raise InputError(f"{file} is empty")
        if (kind := _format(file)) is None:
            raise InputError(f"{file} is not {_KNOWN}; if it is, end its name with a suffix such as .csv or .jsonl")
        return kind, [file]
    files = sorted((file for file in list_files(top, pattern) if not _LEFTOVER.search(file.name)), key=_natural)
    with ThreadPoolExecutor(32) as pool:  # each part without a suffix takes a request
        kinds = dict(zip(files, (map if top.local else pool.map)(_format, files), strict=True))
    readable = [file for file in files if kinds[file]]
    tables = [file for file in readable if file.suffix not in _NOTES]
    parts = [file for file in tables if kinds[file] not in ("arrow", "orc")] or tables or readable
    if not parts:
        raise InputError(f"{path} holds no {_KNOWN} file with anything in it")
    if not pattern:
        _refuse_splits(parts, top)
    _refuse_strays(parts, kinds, top)
    return str(kinds[parts[0]]), parts


def _refuse_splits(parts: list[File], top: Location) -> None:
    """Refuse a folder that holds, say, training and test rows. The names of the splits are what its paths differ in."""
    words = {part: {found[2].lower(): found for found in _SPLIT.finditer(part.name)} for part in parts}
    shared = set.intersection(*map(set, words.values()))
    splits = {word: (part, found) for part in parts for word, found in words[part].items() if word not in shared}
    unnamed = [part for part in parts if words[part].keys() == shared and re.search(r"-\d{5}-of-\d{5}", part.name)]
    if len(splits) + bool(unnamed) > 1:
        part, found = splits.get("train") or next(iter(splits.values()))
        other = next(each for each in parts if words[each].keys() != words[part].keys())
        before = "" if part.name[: found.start()][-1:] in ("", "/") else "*"
        after = "" if part.name[found.end() :].startswith("/") else "*"
        raise InputError(
            f"{top} holds several splits, such as {part.name} and {other.name}; pick one with a glob: "
            f"{top}/**/{before}{found[0]}{after} (to join them all, give {top}/**)"
        )


def _refuse_strays(parts: list[File], kinds: dict[File, str | None], top: Location) -> None:
    """Rows must not go missing because one part is damaged, or was saved in another way than the rest.

    A file with a part's own stem is its checksum, its description or the archive that it came from.
    """
    first, stems, series = parts[0], {part.stem for part in parts}, set(map(_series, parts))
    glob = f"pick the others with a glob: {top}/**/*{first.name.removeprefix(first.stem)}"
    if other := next((part for part in parts if kinds[part] != kinds[first]), None):
        raise InputError(f"{top} mixes formats, as in {first.name} and {other.name}; move one, or {glob}")
    for file in (file for file in kinds if file.stem not in stems):
        is_json = file.suffix == ".json" and kinds[first] == "json"  # a description is one object, and not compressed
        has_lines = is_json and (file.codec or re.search(rb"\}\s*\n\{", _start(file, 1 << 20)))
        if has_lines or kinds[file] in ("arrow", "orc") or file.suffix in _UNREAD or _series(file) in series:
            raise InputError(f"{file} may hold rows, but is not stored like {first.name}; move it, or {glob}")


def _series(file: File) -> str:
    """What the names of a tool's parts have in common: all but their numbers and hexadecimal ids."""
    return re.sub(r"[0-9a-f]*[0-9][0-9a-f]*", "0", posixpath.basename(file.stem))


def list_files(top: Location, pattern: list[str]) -> list[File]:
    """What is below `top` and matches, less hidden and empty files. Only folders that may match are searched."""

    def listing(folder: str, deep: bool) -> list[fs.FileInfo]:
        return retrying(top, lambda: top.filesystem.get_file_info(fs.FileSelector(folder, recursive=deep)))

    def is_wanted(path: str) -> bool:
        names = path[skip:].split("/")
        return not any(map(_HIDDEN.fullmatch, names)) and _matches(names, pattern)

    skip, deep = len(top.path.rstrip("/")) + 1, len(pattern) != 1
    infos = listing(top.path, deep)
    if not deep and any(not info.is_file and is_wanted(info.path) for info in infos):
        infos = listing(top.path, deep := True)
    if not pattern and any(info.path[skip:].startswith("_delta_log") for info in infos):
        raise InputError(f"{top} is a Delta table, whose folder also keeps deleted rows; export it as Parquet")
    folders = [top.path, *(info.path for info in infos if deep and info.type == fs.FileType.Directory)]
    for entry in (entry for folder in folders if top.local for entry in os.scandir(folder)):
        if entry.is_symlink() and is_wanted(entry.path) and not os.path.exists(entry):  # pyarrow 27 does not list it
            raise InputError(f"{entry.path} is a link to a file that is not there")
    found = (info for info in infos if info.is_file and info.size and is_wanted(info.path))
    return [File(top / info.path[skip:], info.path[skip:], info.size, info.mtime_ns) for info in found]


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """A pattern that names a folder takes all that is in it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _format(file: File) -> str | None:
    if file.suffix in _FORMATS:
        return _FORMATS[file.suffix]
    start = _start(file, 6)
    return next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None)


def _start(file: File, size: int) -> bytes:
    def fetch() -> bytes:
        with file.location.open() as stream:
            return stream.read(size)

    return retrying(file, fetch)


def _natural(file: File) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", file.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], file.name
