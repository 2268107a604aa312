"""One Arrow IPC, Feather or ORC file. Nothing says how large its batches are, so it is read from start to end."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from distrain.data.arrow.budget import Budget
from distrain.data.formats.files import LFS_POINTER, File
from distrain.data.retries import resuming
from distrain.errors import InputError


class ArrowFile:
    def __init__(self, file: File, budget: Budget) -> None:
        self._file, self._budget = file, budget

    def survey(self) -> pa.Schema | None:
        """Its columns, or None if it has no rows."""
        with closing(resuming(self._file, self._stored)) as batches:
            return next((batch.schema for batch in batches if len(batch)), None)

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Slices, since casting a whole batch could take several times its size."""
        for batch in resuming(self._file, self._stored):
            rows = max(1, len(batch) * self._budget.text // max(1, batch.nbytes))
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))

    def _stored(self) -> Iterator[pa.RecordBatch]:
        if self._file.codec:
            raise InputError(f"{self._file} is compressed as a whole, which only text may be; unpack it")
        with self._file.location.filesystem.open_input_file(self._file.location.path) as stream:
            start = stream.read(len(LFS_POINTER))
            stream.seek(0)
            if start == LFS_POINTER:
                raise InputError(f"{self._file} is a Git LFS pointer; fetch the content with `git lfs pull`")
            batches: Iterator[pa.RecordBatch]
            if start.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            elif start.startswith(b"ORC"):
                batches = _stripes(stream)
            elif start.startswith(b"FEA1"):
                batches = _first_feather(stream)
            else:
                batches = pa.ipc.open_stream(stream)
            for batch in batches:
                batch.validate(full=True)  # offsets are used as stored, and a damaged one would crash the process
                yield batch


def _stripes(stream: Any) -> Iterator[pa.RecordBatch]:
    from pyarrow import orc  # it takes memory that other formats need not pay for

    reader = orc.ORCFile(stream)
    return map(reader.read_stripe, range(reader.nstripes))


def _first_feather(stream: Any) -> Iterator[pa.RecordBatch]:
    """Feather's first version, which is one batch."""
    from pyarrow import feather

    with warnings.catch_warnings(action="ignore"):  # pyarrow 27 calls it deprecated
        return iter(feather.read_table(stream).to_batches())
