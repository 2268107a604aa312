"""Opens a path as a table, and keeps in a shared folder whatever had to be worked out to do so.

The driver and the workers go through the same steps. Only the driver may write: a worker finds it all done.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.table import InMemoryTable, Table
from distrain.data.formats.file_digests import digest_pieces
from distrain.data.formats.files import File, find_files
from distrain.data.formats.footers import check_precision, hashed_whole, survey
from distrain.data.formats.parquet import ParquetTable
from distrain.data.formats.scanned import ScannedFiles
from distrain.data.formats.text import unpacked
from distrain.data.retries import retrying
from distrain.data.sampling.orders import VERSION
from distrain.data.tables.copies import MANIFEST, CopiedTable, write_copy
from distrain.errors import InputError
from distrain.storage import PORTABLE_BYTES, Location

# Up to these sizes, looking at the files again is quicker than caching what was found.
_FEW_FILES = 16
_SMALL_PARQUET = 8 << 20
_SMALL_TEXT = 1 << 20

_latest_surveys: dict[str, Any] = {}  # from `peek` to `table`, so that the driver reads many footers only once


def name_for(kind: str, *parts: object) -> str:
    return f"{kind}-{hashlib.sha256(repr((VERSION, parts)).encode()).hexdigest()[:24]}"


@dataclass(frozen=True)
class TableCache:
    folder: Location
    budget: Budget
    options: ReadOptions
    writes: bool = False

    def peek(self, path: str) -> Table | None:
        """Check what can be checked quickly, and write nothing. None for text that is too long to read now."""
        (kind, files), columns = find_files(path), self.options.columns
        if kind == "parquet":
            name = self._listing("footers", files, columns)
            found = None if _are_few(files) else self.find(f"{name}.json")
            if found is None:
                found = survey(files, self.options)
                check_precision(files, found, self.options)
                if not _are_few(files):
                    _latest_surveys[name] = found
                    for old in list(_latest_surveys)[:-8]:
                        _latest_surveys.pop(old, None)
            return ParquetTable(files, found, self.options, self.budget)
        if _is_short(files):
            return self._in_memory(kind, files)
        ScannedFiles(kind, files[:1], self.options, self.budget)
        return None

    def table(self, path: str, to_scan: bool = False) -> Table:
        """The table at `path`, in a form that either fits in memory or has blocks small enough to stream."""
        (kind, files), columns = find_files(path), self.options.columns
        if kind != "parquet":
            name = self._contents("text", files, columns, self.options.csv, self.budget)
            if (manifest := self.find(f"{name}/{MANIFEST}")) is not None:
                return CopiedTable(self.folder / name, manifest)
            if not _is_short(files):
                rows = ScannedFiles(kind, files, self.options, self.budget)
                return self.written(name, lambda to: write_copy(to, rows.schema, rows.scan(), rows.digest, self.budget))
            in_memory = self._in_memory(kind, files)
            return in_memory if self.budget.fits(in_memory) else self.copy(in_memory, name)
        name = self._listing("footers", files, columns)
        stored = self.find(f"{name}.json")
        if (found := stored or _latest_surveys.pop(name, None)) is None:
            found = survey(files, self.options)
            if self.writes:
                check_precision(files, found, self.options)
        table = ParquetTable(files, found, self.options, self.budget)
        is_quick_to_open = _are_few(files) and self.budget.fits(table)
        if self.writes and not stored and not is_quick_to_open:
            (self.folder / f"{name}.json").write_json(found)
        can_stream = self.budget.lanes(table) and not table.top_heavy
        if to_scan or self.budget.fits(table) or can_stream:
            return table
        return self.copy(table, self._contents("blocks", files, columns, self.budget))

    def inner_digest(self, path: str) -> str | None:
        """A digest of the Parquet files that are too large to be wholly in their table's digest."""
        kind, files = find_files(path)
        large = [file for file in files if kind == "parquet" and file.size > hashed_whole(files)]
        if not large:
            return None
        if large[0].location.local:  # read each time, as some tools keep a file's date when they change it
            return digest_pieces(large)
        return str(self.cached(self._listing("pieces", large), lambda: digest_pieces(large)))

    def copy(self, table: Table, name: str) -> Table:
        rows = table.scan(self.budget.block)
        return self.written(name, lambda to: write_copy(to, table.schema, rows, lambda: table.digest, self.budget))

    def prepared(self, name: str, schema: pa.Schema, rows: Callable[[], Iterable[pa.RecordBatch]]) -> Table:
        """A table of rows that are worked out once."""
        return self.written(name, lambda folder: write_copy(folder, schema, rows(), None, self.budget))

    def identity(self, path: str) -> str:
        """A name that changes with the files at `path`, and with how they are read."""
        return self._contents("files", find_files(path)[1], self.options.columns, self.options.csv)

    def cached(self, name: str, work_out: Callable[[], Any]) -> Any:
        """A JSON value that is worked out once."""
        if (found := self.find(f"{name}.json")) is None:
            found = work_out()
            if self.writes:
                (self.folder / f"{name}.json").write_json(found)
        return found

    def find(self, name: str) -> Any:
        try:
            return retrying(self.folder / name, (self.folder / name).read_json)
        except ValueError:  # damaged, so as good as absent
            return None

    def written(self, name: str, write: Callable[[Location], None] | None) -> Table:
        """The copy of this name, which the driver writes if it is not there."""
        if (manifest := self.find(f"{name}/{MANIFEST}")) is None:
            if not (self.writes and write):
                raise InputError(
                    f"its converted copy is not in {self.folder}: the files have changed since the run began, "
                    "or this worker does not see the same files as the driver"
                )
            write(self.folder / name)
            manifest = self.find(f"{name}/{MANIFEST}")
        return CopiedTable(self.folder / name, manifest)

    def _in_memory(self, kind: str, files: Sequence[File]) -> Table:
        rows = ScannedFiles(kind, files, self.options, self.budget)
        return InMemoryTable(pa.concat_batches(list(rows.scan())), rows.digest())

    def _listing(self, kind: str, files: Sequence[File], *settings: object) -> str:
        listing = [(file.name, file.size, file.modified) for file in files]
        return name_for(kind, str(files[0]), listing, (*settings, *self.options.conversions))

    def _contents(self, kind: str, files: Sequence[File], *settings: object) -> str:
        """The name of a copy, which a worker has to find and cannot make."""
        if not files[0].location.local or sum(file.size for file in files) > PORTABLE_BYTES:
            return self._listing(kind, files, *settings)
        return name_for(kind, [(file.name, _checksum(file)) for file in files], (*settings, *self.options.conversions))


def _checksum(file: File) -> str:
    return retrying(file.location, lambda: hashlib.sha256(file.location.read()).hexdigest())


def _is_short(files: Sequence[File]) -> bool:
    """Whether they are few, and small even when decompressed."""
    if len(files) > _FEW_FILES or sum(file.size for file in files) > _SMALL_TEXT:
        return False
    sizes = (len(next(unpacked(file, _SMALL_TEXT + 1), b"")) if file.codec else file.size for file in files)
    return sum(sizes) <= _SMALL_TEXT


def _are_few(files: Sequence[File]) -> bool:
    return len(files) <= _FEW_FILES and sum(file.size for file in files) <= _SMALL_PARQUET
