"""A table written once more, in small blocks that can each be fetched with one request.

A block is an Arrow IPC message, compressed with zstd where that pays. Parquet would need a footer parsed for each.
"""

import base64
import hashlib
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import Any

import numpy as np
import pyarrow as pa

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.table import Table
from distrain.data.formats.footers import read_schema, write_schema
from distrain.data.retries import retrying
from distrain.errors import InputError
from distrain.storage import Location

Digest = Callable[[], str]

MANIFEST = "table.json"
_PART = 256 << 20
_WORTH_COMPRESSING = 0.8  # floats shrink by a tenth, and unpacking them would take a third of the reading time
_BLOCKS_BETWEEN_RELEASES = 64


class CopiedTable(Table):
    def __init__(self, folder: Location, manifest: dict[str, Any]) -> None:
        stored = manifest["blocks"]  # a list in format 1, which takes five times the memory to parse
        numbers = (
            np.frombuffer(base64.b64decode(stored), "<i8") if isinstance(stored, str) else np.array(stored, np.int64)
        )
        blocks = numbers.reshape(-1, 7)
        super().__init__(read_schema(manifest["schema"]), blocks[:, 0], blocks[:, 1], manifest["digest"])
        self._folder, self._places = folder, blocks[:, 2:].copy()  # or it would keep the other columns too
        self.remote = not folder.local

    def read(self, block: int, column: str | None = None) -> pa.RecordBatch:
        part, offset, stored, size, checksum = self._places[block].tolist()
        file = self._folder / _part_name(part)

        def fetch() -> pa.Buffer:
            with file.filesystem.open_input_file(file.path) as stream:
                stream.seek(min(offset, stream.size()))
                return stream.read_buffer(stored)

        content = retrying(file, fetch)
        if zlib.crc32(content) != checksum:
            raise InputError(f"{file} is damaged; delete {self._folder} and it will be made again")
        rows = pa.ipc.read_record_batch(pa.decompress(content, size, "zstd") if size else content, self.schema)
        return rows if column is None else rows.select([column])


def write_copy(
    folder: Location, schema: pa.Schema, rows: Iterable[pa.RecordBatch], digest: Digest | None, budget: Budget
) -> None:
    write_blocks(folder, schema, in_blocks(rows, budget), budget, digest)


def write_blocks(
    folder: Location, schema: pa.Schema, blocks: Iterator[pa.RecordBatch], budget: Budget, digest: Digest | None = None
) -> None:
    """Write a copy, its manifest last, so that one cut short is simply written over.

    `digest` is asked at the end. Without one, the copy's digest is that of its blocks.
    """
    budget.choose_allocator()
    entries, written, own_digest = array("q"), count(1), hashlib.sha256(schema.serialize())
    for part in count():
        if (first := next(blocks, None)) is None:
            break
        with (folder / _part_name(part)).create() as file:
            offset = 0
            for block in chain([first], blocks):
                message = block.serialize()
                if not digest:
                    own_digest.update(message)
                content, size = _compressed(message)
                file.write(content)
                entries.extend([len(block), block.nbytes, part, offset, len(content), size, zlib.crc32(content)])
                if next(written) % _BLOCKS_BETWEEN_RELEASES == 0:
                    # glibc's heap keeps the holes that aligned buffers leave, which grow with each block.
                    pa.default_memory_pool().release_unused()
                offset += len(content)
                if offset >= _PART:
                    break
    manifest = {
        "schema": write_schema(schema),
        "digest": (digest or own_digest.hexdigest)(),
        "blocks": base64.b64encode(np.asarray(entries, "<i8").tobytes()).decode(),
    }
    (folder / MANIFEST).write_json(manifest)


def _compressed(message: pa.Buffer) -> tuple[pa.Buffer, int]:
    """The bytes to store, and their size once decompressed; 0 if they are not compressed."""
    content = pa.compress(message, "zstd")
    return (content, len(message)) if len(content) < _WORTH_COMPRESSING * len(message) else (message, 0)


def _part_name(part: int) -> str:
    return f"part-{part:05}.blocks"


def in_blocks(batches: Iterable[pa.RecordBatch], budget: Budget) -> Iterator[pa.RecordBatch]:
    """The same rows in blocks as near to `budget.block` as they can be without passing it."""
    gathered: list[pa.RecordBatch] = []
    room = budget.block
    for rest in batches:
        while len(rest):
            rows = min(len(rest), room * len(rest) // max(1, rest.nbytes))
            while rows and (size := rest.slice(0, rows).nbytes) > room:
                rows = min(rows - 1, rows * room // size)
            if not rows and not gathered:
                rows = 1
                _check_row(rest.slice(0, 1).nbytes, budget)
            if rows:
                gathered.append(rest.slice(0, rows))
                room -= gathered[-1].nbytes
            if len(rest := rest.slice(rows)):
                yield pa.concat_batches(gathered)
                gathered, room = [], budget.block
            room = max(room, 0)
    if gathered:
        yield pa.concat_batches(gathered)


def _check_row(size: int, budget: Budget) -> None:
    if size > budget.row:
        needed = -(-budget.memory_for_row(size) // 10**6)
        raise InputError(f"a row takes {size:,} bytes, too many to stream; raise data.memory to at least {needed}MB")
