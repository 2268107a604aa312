"""Finds the files of a table: one file, a folder as some tool left it, or a glob."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from pyarrow import fs

from distrain.data.retries import retrying
from distrain.errors import InputError, suggest
from distrain.storage import Location, split_glob

Format = Literal["parquet", "csv", "json"]

_FORMATS: dict[str, Format] = {".parquet": "parquet", ".parq": "parquet", ".pq": "parquet", ".pqt": "parquet"}
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".tab": "csv", ".txt": "csv"}
_FORMATS |= {".jsonl": "json", ".ndjson": "json", ".json": "json"}
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_NOTES = (".json", ".txt")  # beside files of another kind, these describe the table and are no part of it
_CHECKSUMS = (".crc", ".md5", ".sha1", ".sha256", ".sha512")
_LEFTOVERS = (*_CHECKSUMS, ".tmp", ".bak", ".old", ".orig", ".part", ".partial", ".inprogress", "~")
_UNREAD = (".arrow", ".avro", ".feather", ".ods", ".orc", ".xls", ".xlsx", ".zip")  # these may hold rows
LFS_POINTER = b"version https://git-lfs."
_KNOWN = "Parquet, CSV, TSV or JSON Lines"


@dataclass(frozen=True)
class File:
    """`name` is the path below the folder that was asked for."""

    location: Location
    name: str
    size: int
    modified: int | None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def codec(self) -> str | None:
        return _CODECS.get(posixpath.splitext(self.name.lower())[1])

    @property
    def suffix(self) -> str:
        name = self.name.lower()
        return posixpath.splitext(posixpath.splitext(name)[0] if self.codec else name)[1]

    @property
    def full_suffix(self) -> str:
        """The suffix as it is written, with that of any compression."""
        rest, last = posixpath.splitext(self.name)
        return posixpath.splitext(rest)[1] + last if self.codec else last

    @property
    def stem(self) -> str:
        """`name` without any of its suffixes."""
        return re.sub(r"(\.[^0-9./][^./]*)+$", "", self.name)

    @property
    def partition(self) -> dict[str, str]:
        """The Hive-style `key=value` folders above it."""
        folders = (folder.partition("=") for folder in self.name.split("/")[:-1])
        return {unquote(key): unquote(value) for key, mark, value in folders if key and mark}


def find_files(path: str) -> tuple[Format, list[File]]:
    """The files that hold rows, in the order of their names, with part-2 before part-10."""
    top, pattern = split_glob(path)
    info = retrying(top, top.info)
    if info.type == fs.FileType.NotFound:
        raise InputError(f"there is no file or folder {top}{_neighbour(top)}")
    if info.type == fs.FileType.File:
        file = File(top, info.base_name, info.size, info.mtime_ns)
        if not file.size:
            raise InputError(f"{file} is empty")
        if (kind := _format(file)) is None:
            raise InputError(f"{file} is not {_KNOWN}; if it is, end its name with .parquet, .csv, .tsv or .jsonl")
        return kind, [file]
    files = [file for file in list_files(top, pattern) if not file.name.lower().endswith(_LEFTOVERS)]
    with ThreadPoolExecutor(32) as pool:  # each part without a suffix takes a request
        formats = (map if top.local else pool.map)(_format, files)
        kinds = {file: kind for file, kind in zip(files, formats, strict=True) if kind}
    plain = {kind for file, kind in kinds.items() if file.suffix not in _NOTES}
    if plain:
        kinds = {file: kind for file, kind in kinds.items() if file.suffix != ".txt" and kind in plain}
        kinds = {file: kind for file, kind in kinds.items() if file.suffix != ".json"}
    if not kinds:
        raise InputError(f"{path} holds no {_KNOWN} file with anything in it")
    samples = {kind: file for file, kind in kinds.items()}
    if len(samples) > 1:
        first, second, *_ = samples.values()
        glob = top / f"**/*{first.full_suffix}"
        raise InputError(f"{path} mixes formats, as in {first.name} and {second.name}; pick one with a glob: {glob}")
    _refuse_strays([file for file in files if file not in kinds], list(kinds), top)
    return next(iter(samples)), sorted(kinds, key=_natural)


def _refuse_strays(others: list[File], parts: list[File], top: Location) -> None:
    """Rows must not go missing because one part is damaged, or was saved in another way than the rest.

    A file with a part's own stem is its checksum, its description or the archive that it came from.
    """
    if not others:
        return
    first, stems, series = parts[0], {part.stem for part in parts}, {_series(part) for part in parts}
    for file in others:
        if file.suffix == ".arrow" and any(part.name.endswith("dataset_info.json") for part in parts):
            raise InputError(
                f"{top} was saved by Hugging Face datasets; give {{use: datasets:load_from_disk, dataset_path: ...}}"
            )
        lines = file.suffix == ".json" and _FORMATS.get(first.suffix) == "json" and _has_json_lines(file)
        if file.stem not in stems and (lines or file.suffix in _UNREAD or _series(file) in series):
            glob = f", or pick the others with a glob: {top / f'**/*{first.full_suffix}'}" if first.full_suffix else ""
            raise InputError(
                f"{file} may hold rows, but is not stored like {first.name}; store them alike, or move it{glob}"
            )


def _has_json_lines(file: File) -> bool:
    """A description is one object, and nobody compresses it."""
    return bool(file.codec or re.search(rb"\}\s*\n\{", _start(file, 1 << 20)))


def _series(file: File) -> str:
    """What the names of a tool's parts have in common: all but their numbers and hexadecimal ids."""
    return re.sub(r"[0-9a-f]*[0-9][0-9a-f]*", "0", posixpath.basename(file.stem))


def list_files(top: Location, pattern: list[str]) -> list[File]:
    def listing(deep: bool) -> list[fs.FileInfo]:
        return retrying(top, lambda: top.filesystem.get_file_info(fs.FileSelector(top.path, recursive=deep)))

    deep = len(pattern) != 1 or pattern == ["**"]  # *.parquet should not search all the folders beside the files
    infos = listing(deep)
    if not deep and any(info.type == fs.FileType.Directory and _matches([info.base_name], pattern) for info in infos):
        infos = listing(deep := True)
    skip = len(top.path.rstrip("/")) + 1
    found = {info.path[skip:]: info for info in infos}

    def wanted(name: str) -> bool:
        parts = name.split("/")
        hidden = any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in parts)
        return not hidden and _matches(parts, pattern)

    if not pattern and any(name.partition("/")[0] == "_delta_log" for name in found):
        raise InputError(f"{top} is a Delta table, whose folder also keeps deleted rows; export it as Parquet")
    for folder, _, names in os.walk(top.path) if top.local else ():  # pyarrow 27 leaves broken links out of a listing
        for path in (posixpath.join(folder, name) for name in names):
            if path[skip:] not in found and wanted(path[skip:]) and os.path.islink(path):
                raise InputError(f"{path} is a link to a file that is not there")
        if not deep:
            break
    files = {name: info for name, info in found.items() if info.type == fs.FileType.File and info.size and wanted(name)}
    return [File(top / name, name, info.size, info.mtime_ns) for name, info in files.items()]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """A pattern that names a folder takes all that is in it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _format(file: File) -> Format | None:
    if file.suffix in _FORMATS:
        return _FORMATS[file.suffix]
    return "parquet" if _start(file, 4) == b"PAR1" else None  # Hive and Athena give their parts no suffix


def _start(file: File, size: int) -> bytes:
    def fetch() -> bytes:
        with file.location.open() as stream:
            return stream.read(size)

    return retrying(file, fetch)


def _natural(file: File) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", file.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], file.name


def _neighbour(missing: Location) -> str:
    try:
        names = Location(posixpath.dirname(missing.path)).names() if missing.local else []
    except OSError:
        return ""
    hint = suggest(missing.name, names)
    return f"; {hint}" if hint.endswith("?") else ""
