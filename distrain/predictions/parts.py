"""Each part is an Arrow stream with the predictions for one stretch of rows, which its name gives.

A part is there whole or not at all, so the names alone say what is left to do.
"""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from distrain.errors import InputError
from distrain.schedule.plan import ceil_div
from distrain.storage import Location

MAX_BYTES, MAX_SECONDS = 32 << 20, 30.0  # of the predictions that a worker holds before it writes them
DROPPED = "<dropped>"  # the only column of a row that the loading code dropped; the output has nulls there

_NAME = re.compile(r"(\d+)-(\d+)\.arrow")
_STRETCHES_EACH = 16
_SHARE_AT_RISK = 8


class Stretch(NamedTuple):
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def file_name(self) -> str:
        return f"{self.start}-{self.stop}.arrow"


def written(folder: Location) -> list[Stretch]:
    """In order. They may overlap, if a worker outlived the command that started it."""
    matches = map(_NAME.fullmatch, folder.names())
    return sorted(Stretch(int(match[1]), int(match[2])) for match in matches if match)


def missing(done: Iterable[Stretch], rows: int) -> list[Stretch]:
    gaps, reached = [], 0
    for start, stop in [*sorted(done), Stretch(rows, rows)]:
        if start > reached:
            gaps.append(Stretch(reached, start))
        reached = max(reached, stop)
    return gaps


def deal_stretches(gaps: list[Stretch], size: int, rank: int, workers: int) -> list[Stretch]:
    """One worker's share, in whole micro-batches of `size` rows.

    Long stretches spare it reading the others' rows. Several each keep the work even where rows are sorted by length.
    """
    length = size * max(1, ceil_div(sum(gap.rows for gap in gaps), size * workers * _STRETCHES_EACH))
    pieces = [Stretch(start, min(start + length, gap.stop)) for gap in gaps for start in range(*gap, length)]
    return pieces[rank::workers]


@contextmanager
def types_agreeing() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowTypeError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"the task's predict gave columns that no one Parquet file can hold: {error}") from None


class PartWriter:
    """Gathers one worker's predictions into parts. A kill costs it at most an eighth of its work, or `MAX_SECONDS`."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._held: list[pa.Table] = []
        self._stretch = Stretch(0, 0)
        self._bytes, self._since, self._rows_written = 0, time.monotonic(), 0
        self._schema = self._latest = pa.schema([])

    def add(self, start: int, rows: pa.RecordBatch) -> None:
        if start != self._stretch.stop:
            self.flush()
            self._stretch = Stretch(start, start)
        if rows.schema != self._latest:
            self._latest = rows.schema
            with types_agreeing():  # now, and not after the last row
                self._schema = pa.unify_schemas([self._schema, rows.schema], promote_options="permissive")
                pq.write_table(self._schema.empty_table(), pa.MockOutputStream())
        self._held.append(pa.table(pa.concat_batches([rows])))  # a copy, as the task may reuse its tensors
        self._stretch = Stretch(self._stretch.start, start + len(rows))
        self._bytes += rows.nbytes + 1024 * rows.num_columns  # what a tiny batch takes is mostly overhead
        is_large = self._bytes >= MAX_BYTES or self._stretch.rows * _SHARE_AT_RISK >= self._rows_written
        if is_large or time.monotonic() - self._since >= MAX_SECONDS:
            self.flush()

    def flush(self) -> None:
        held, stretch = self._held, self._stretch
        self._held, self._stretch = [], Stretch(stretch.stop, stretch.stop)
        self._bytes, self._since = 0, time.monotonic()
        if held:
            with types_agreeing():
                table = pa.concat_tables(held, promote_options="permissive").combine_chunks()
            del held
            content = pa.BufferOutputStream()  # first, as an object store would keep half a file after an error
            with pa.ipc.new_stream(content, table.schema) as stream:
                stream.write_table(table)
            (self._folder / stretch.file_name).write(content.getvalue())
            self._rows_written += stretch.rows
