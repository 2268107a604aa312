"""Reads Parquet files where they lie. A block is a row group."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import conform
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.table import Table
from distrain.data.formats.files import File
from distrain.data.formats.footers import TAIL, leaf_columns, parsed_size, read_schema
from distrain.data.formats.partitions import partition_values, with_partitions
from distrain.data.retries import resuming, retrying
from distrain.errors import InputError


class ParquetTable(Table):
    """No file stays open between reads, so there may be any number of them."""

    def __init__(self, files: Sequence[File], survey: dict[str, Any], options: ReadOptions, budget: Budget) -> None:
        super().__init__(read_schema(survey["schema"]), survey["counts"], survey["sizes"], survey["digest"])
        self._files, self._options, self._partitions = files, options, partition_values(files, options)
        self._file_of, self._groups = np.array(survey["files"]), np.array(survey["groups"])
        self._footers: dict[int, tuple[pq.FileMetaData, list[int]]] = {}
        self._room = budget.footers
        self.remote = not files[0].location.local
        # Footers that do not fit are read again for each row group, which is ruinous if they are large.
        self.top_heavy = survey["parsed"] > budget.footers and survey["reread"] > sum(f.size for f in files) / 4

    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        index = int(self._file_of[block])
        schema = self.schema if column is None else pa.schema([self.schema.field(column)])

        def fetch() -> pa.Table:
            with self._open(index, pre_buffer=self.remote) as (reader, wanted):
                wanted = wanted if column is None else [number for number, _, _ in leaf_columns(reader, schema)]
                return reader.reader.read_row_groups([int(self._groups[block])], wanted, use_threads=False)

        pieces = list(self._conformed(retrying(self._files[index], fetch).to_batches(), block, schema))
        return pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces)

    def scan(self, piece: int) -> Iterator[pa.RecordBatch]:
        sizes = self.sizes.tolist()
        with closing(self.in_turn(self.read, [block for block, size in enumerate(sizes) if size <= piece])) as small:
            for block, size in enumerate(sizes):
                if size <= piece:
                    yield next(small)
                else:
                    rows = max(1, int(self.starts[block + 1] - self.starts[block]) * piece // size)
                    yield from self._conformed(self._pieces(block, rows), block, self.schema)

    def _pieces(self, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        """A large row group bit by bit. After a storage error it is decoded again up to where it had come."""
        index, buffer = int(self._file_of[block]), 1 << (20 if self.remote else 16)

        def batches() -> Iterator[pa.RecordBatch]:
            with self._open(index, buffer_size=buffer, pre_buffer=False) as (reader, wanted):
                yield from reader.reader.iter_batches(rows, [int(self._groups[block])], wanted, use_threads=False)

        return resuming(self._files[index], batches)

    def _conformed(self, batches: Any, block: int, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        index = int(self._file_of[block])
        row = int(self.starts[block] - self.starts[np.searchsorted(self._file_of, index)])
        count = int(self.starts[block + 1] - self.starts[block])
        end = row + count
        keys = {key: values for key, values in self._partitions.items() if key in schema.names}
        if len(keys) == len(schema):  # nothing at all may have been read from the file
            batches = [batch for batch in batches if batch.num_columns] or [pa.record_batch({"": pa.nulls(count)})]
        for batch in batches:
            yield conform(with_partitions(batch, keys, index), schema, self._files[index], row, self._options)
            row += len(batch)
        if row != end:
            raise InputError(f"{self._files[index]} is damaged: a row group has not the rows that the footer gives")

    @contextmanager
    def _open(self, index: int, **options: Any) -> Iterator[tuple[pq.ParquetFile, list[int]]]:
        file = self._files[index]
        with file.location.filesystem.open_input_file(file.location.path) as stream:
            if stream.size() != file.size:
                raise InputError(f"{file} has changed since the run began; put it back, or start a new run")
            footer, wanted = self._footers.get(index, (None, None))
            # Looking for the footer would read most of a small file, and then its rows would be asked for again.
            source = pa.BufferReader(stream.read_buffer()) if footer is None and file.size <= 2 * TAIL else stream
            reader = pq.ParquetFile(source, metadata=footer, page_checksum_verification=True, **options)
            if wanted is None:
                wanted = [number for number, _, _ in leaf_columns(reader, self.schema)]
                if (size := parsed_size(reader.metadata)) <= self._room and index not in self._footers:
                    self._footers[index], self._room = (reader.metadata, wanted), self._room - size
            yield reader, wanted
