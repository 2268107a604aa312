"""Files that cannot be sought in, as one table that is read from start to end."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import conform
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.precision import PrecisionCheck
from distrain.data.arrow.schemas import part_schema, table_schema
from distrain.data.formats.arrow_file import ArrowFile
from distrain.data.formats.csv_file import CsvFile
from distrain.data.formats.files import File
from distrain.data.formats.json_file import JsonFile
from distrain.data.formats.partitions import partition_values, with_partitions
from distrain.data.formats.text import unpacked


class ScannedFiles:
    def __init__(self, kind: str, files: Sequence[File], options: ReadOptions, budget: Budget) -> None:
        """It refuses what the files' first lines show to be wrong."""
        self._kind, self._files, self._options, self._budget = kind, files, options, budget
        self._partitions, padded = partition_values(files, options), defaultdict[str, set[str]](set)
        self._readers: Sequence[CsvFile | JsonFile | ArrowFile]
        if kind == "csv":
            self._readers = [CsvFile(file, options, budget, padded) for file in files]
        elif kind == "json":
            self._readers = [JsonFile(file, options, budget, is_alone=len(files) == 1) for file in files]
        else:
            self._readers = [ArrowFile(file, budget) for file in files]

    @cached_property
    def schema(self) -> pa.Schema:
        stored = ((file, reader.survey()) for file, reader in zip(self._files, self._readers, strict=True))
        self._parts = {
            file: part_schema(own, self._partitions, file, self._options) for file, own in stored if own is not None
        }
        return table_schema(self._parts.items(), self._files, self._options, self._kind)

    def scan(self) -> Iterator[pa.RecordBatch]:
        precision = PrecisionCheck(self.schema, self._options)
        for index, (file, reader) in enumerate(zip(self._files, self._readers, strict=True)):
            row = 0
            for stored in reader.batches(self.schema) if file in self._parts else ():
                batch = with_partitions(stored, self._partitions, index)
                yield conform(batch, self.schema, file, row, self._options)
                precision.add(batch)
                row += len(batch)
        precision.check(self._files[0])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for file in self._files:
            digest.update(repr(sorted(file.partition.items())).encode())
            for content in unpacked(file, self._budget.text):
                digest.update(content)
        return digest.hexdigest()
