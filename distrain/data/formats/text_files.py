"""Text files as one table. They cannot be sought in, so they are read from start to end."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from distrain.config.sections.data import Csv
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import conform
from distrain.data.arrow.schemas import choose, common_schema, plain_schema
from distrain.data.formats.csv_file import CsvFile
from distrain.data.formats.files import File, Format
from distrain.data.formats.json_file import JsonFile
from distrain.data.formats.partitions import partition_values
from distrain.data.formats.text_streams import unpacked
from distrain.errors import InputError


def holds_at_most(files: Sequence[File], limit: int) -> bool:
    """Whether the files, decompressed, have no more bytes than `limit`."""
    if sum(file.size for file in files) > limit:
        return False
    for file in files:
        limit -= len(next(unpacked(file, limit + 1), b"")) if file.codec else file.size
        if limit < 0:
            return False
    return True


class TextFiles:
    def __init__(
        self, kind: Format, files: Sequence[File], columns: Sequence[str] | None, options: Csv, budget: Budget
    ) -> None:
        self._files, self._columns, self._partitions = files, columns, partition_values(files)
        keys = list(self._partitions)
        self._readers = [
            CsvFile(file, columns, keys, options, budget) if kind == "csv" else JsonFile(file, columns, keys, budget)
            for file in files
        ]
        self._budget = budget

    def peek(self) -> None:
        self._readers[0].peek()

    @cached_property
    def schema(self) -> pa.Schema:
        schema, first = None, None
        for file, reader in zip(self._files, self._readers, strict=True):
            if (own := reader.schema) is not None:
                keys = [pa.field(key, values.type) for key, values in self._partitions.items() if key not in own.names]
                own = plain_schema(choose([*own, *keys], self._columns, file), file)
                first = first or file
                schema = own if schema is None else common_schema(schema, first, own, file, mix_numbers=True)
        if not schema:
            raise InputError(f"{self._files[0]} has no rows" + (", nor has any other file" if self._files[1:] else ""))
        return schema

    def scan(self) -> Iterator[pa.RecordBatch]:
        schema = self.schema
        for index, (file, reader) in enumerate(zip(self._files, self._readers, strict=True)):
            row = 0
            for batch in reader.batches() if reader.schema is not None else ():
                for key, values in self._partitions.items():
                    if key not in batch.schema.names:
                        batch = batch.append_column(key, pa.repeat(values[index], len(batch)))
                yield conform(batch, schema, file, row)
                row += len(batch)
            if row == 1 and len(self._files) == 1 and file.suffix == ".json":
                raise InputError(
                    f"{file} is one JSON object, which would be a single row; write one object on each line, "
                    'as pandas does with to_json(orient="records", lines=True)'
                )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for file in self._files:
            digest.update(repr(sorted(file.partition.items())).encode())
            for content in unpacked(file, self._budget.text):
                digest.update(content)
        return digest.hexdigest()
