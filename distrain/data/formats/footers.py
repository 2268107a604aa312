"""Surveys Parquet files by their footers: one schema, the size of each row group, and a digest."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from distrain.data.arrow.columns import refuse_null, takes_nulls
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.precision import PrecisionCheck
from distrain.data.arrow.schemas import is_bytes, is_list, part_schema, table_schema
from distrain.data.formats.files import LFS_POINTER, File
from distrain.data.formats.partitions import partition_values
from distrain.data.retries import retrying
from distrain.errors import InputError

_HASHED = 32 << 20  # bytes of a table that go into its digest besides the footers, shared among its files
_LEAST_HASHED = 64 << 10
_SAMPLED_FILES, _SAMPLED_ROWS, _SAMPLED_BYTES = 4, 4096, 1 << 20  # the last two are for each of three row groups
TAIL = 64 << 10  # what pyarrow reads of a file's end to find the footer, however short that is
_CHUNK_METADATA = 1000  # bytes that a parsed footer takes for one column of one row group (pyarrow 27)


def write_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def read_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def parsed_size(footer: pq.FileMetaData) -> int:
    return int((footer.num_row_groups + 4) * footer.num_columns * _CHUNK_METADATA + footer.serialized_size)


@dataclass(frozen=True)
class _Part:
    schema: pa.Schema
    groups: list[tuple[int, int, int]]  # number, rows, decoded bytes
    digest: bytes
    footer: int  # bytes read to get it
    parsed: int


def hashed_whole(files: Sequence[File]) -> int:
    """The size up to which all of a file goes into the digest."""
    return max(_LEAST_HASHED, _HASHED // len(files))


def survey(files: Sequence[File], options: ReadOptions) -> dict[str, Any]:
    """All that `ParquetTable` needs to know, as plain values."""
    partitions, hashed = partition_values(files, options), hashed_whole(files)

    def look(index: int) -> _Part:
        keys = {key: values[index] for key, values in partitions.items()}
        return retrying(files[index], lambda: _survey_file(files[index], options, keys, hashed))

    schemas: dict[pa.Schema, File] = {}
    digest, blocks = hashlib.sha256(), list[tuple[int, ...]]()
    parsed = reread = 0
    with ThreadPoolExecutor(32) as pool:  # a store answers slowly, but many requests at once
        for index, part in enumerate((map if files[0].location.local else pool.map)(look, range(len(files)))):
            if not part.groups:
                continue  # tools write empty parts with any schema or none
            schemas.setdefault(part.schema, files[index])
            blocks += [(index, *group) for group in part.groups]
            digest.update(part.digest)
            parsed, reread = parsed + part.parsed, reread + part.footer * (len(part.groups) - 1)
    schema = table_schema(((file, own) for own, file in schemas.items()), files, options)
    named = dict(zip(("files", "groups", "counts", "sizes"), zip(*blocks, strict=True), strict=True))
    return {"schema": write_schema(schema), "digest": digest.hexdigest(), "parsed": parsed, "reread": reread, **named}


def check_precision(files: Sequence[File], found: dict[str, Any], options: ReadOptions) -> None:
    """Refuse numbers that float32 would spoil, going by a sample from all through the table that `survey` has found."""
    schema = read_schema(found["schema"])
    precision, filled = PrecisionCheck(schema, options), sorted(set(found["files"]))
    if not precision.names:
        return
    for place in sorted({step * (len(filled) - 1) // (_SAMPLED_FILES - 1) for step in range(_SAMPLED_FILES)}):
        retrying(files[filled[place]], partial(_sample, files[filled[place]], schema, precision))
    precision.check(files[0])


def _sample(file: File, schema: pa.Schema, precision: PrecisionCheck) -> None:
    """The first rows of a few row groups, and the range of all, which is wider where the rows are sorted."""
    with file.location.filesystem.open_input_file(file.location.path) as stream:
        reader = pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        footer = reader.metadata
        narrowed = {
            index: name
            for index, name, _ in leaf_columns(reader, schema)
            if name in precision.names and footer.schema.column(index).physical_type != "FLOAT"
        }
        groups = _filled_groups(footer) if narrowed else []
        for number in sorted({*groups[:1], *groups[len(groups) // 2 :][:1], *groups[-1:]}):
            chunks = {name: footer.row_group(number).column(index) for index, name in narrowed.items()}
            size = 8 * sum(chunk.num_values for chunk in chunks.values())
            rows = min(_SAMPLED_ROWS, max(2, footer.row_group(number).num_rows * _SAMPLED_BYTES // max(1, size)))
            precision.add(next(reader.reader.iter_batches(rows, [number], list(narrowed), use_threads=False)))
            for name, chunk in chunks.items():
                if chunk.is_stats_set and chunk.statistics.has_min_max and chunk.physical_type == "DOUBLE":
                    precision.add_bounds(name, chunk.statistics.min, chunk.statistics.max)


def _filled_groups(footer: pq.FileMetaData) -> list[int]:
    """The row groups that have rows. Some writers leave the footer's own count at 0."""
    return [number for number in range(footer.num_row_groups) if footer.row_group(number).num_rows]


def _survey_file(file: File, options: ReadOptions, keys: dict[str, pa.Scalar], hashed: int) -> _Part:
    with file.location.filesystem.open_input_file(file.location.path) as stream:
        whole = stream.read_buffer() if file.size <= hashed else None
        if whole is not None and memoryview(whole)[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
            raise InputError(f"{file} is a Git LFS pointer; fetch the content with `git lfs pull`")
        source = stream if whole is None else pa.BufferReader(whole)
        reader = pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)
        footer = reader.metadata
        if not _filled_groups(footer):
            return _Part(pa.schema([]), [], b"", 0, 0)
        stored = reader.schema_arrow
        keys = {key: value for key, value in keys.items() if key not in stored.names}
        schema = part_schema(stored, keys, file, options)
        for key, value in keys.items():
            if key in schema.names and not value.is_valid and _refuses_nulls(key, value.type, options):
                refuse_null(file, key)
        groups = list(_measure(reader, schema, keys, file, options))
        digest = hashlib.sha256(repr(sorted(file.partition.items())).encode())
        if whole is not None:
            digest.update(whole)
        else:  # `TableCache.inner_digest` stands for what lies between
            tail = footer.serialized_size + 8
            digest.update(stream.read_at(_LEAST_HASHED, 0) + stream.read_at(tail, file.size - tail))
    return _Part(
        schema, groups, digest.digest(), max(footer.serialized_size, min(TAIL, file.size)), parsed_size(footer)
    )


def _refuses_nulls(name: str, kind: pa.DataType, options: ReadOptions) -> bool:
    return not (options.raw or name in options.fill or takes_nulls(kind))


def leaf_columns(reader: pq.ParquetFile, schema: pa.Schema) -> list[tuple[int, str, pa.DataType]]:
    """The stored columns behind `schema`: the number, dotted name and plain type of each."""
    wanted = {path: kind for field in schema for path, kind in _paths((field.name,), field.type)}
    stored = [path for field in reader.schema_arrow for path, _ in _paths((field.name,), field.type)]
    return [(index, ".".join(path), wanted[path]) for index, path in enumerate(stored) if path in wanted]


def _paths(path: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from _paths(path, kind.storage_type)
    elif types.is_map(kind):
        yield from _paths(path, pa.struct([("key", kind.key_type), ("value", kind.item_type)]))
    elif is_list(kind):
        yield from _paths(path, kind.value_type)
    elif types.is_struct(kind):
        for field in kind:
            yield from _paths((*path, field.name), field.type)
    else:
        yield path, kind


def _measure(
    reader: pq.ParquetFile, schema: pa.Schema, keys: dict[str, pa.Scalar], file: File, options: ReadOptions
) -> Iterator[tuple[int, int, int]]:
    footer, wanted = reader.metadata, leaf_columns(reader, schema)
    filled = _filled_groups(footer)
    depths = {index: footer.schema.column(index).max_repetition_level for index, _, _ in wanted}
    widths = {index: _width(reader, filled, index, kind) for index, _, kind in wanted}
    per_row = 8 * sum(depths.values()) + sum(8 + len(str(value)) for key, value in keys.items() if key in schema.names)
    for number in filled:
        group = footer.row_group(number)
        size = per_row * group.num_rows
        for index, name, kind in wanted:
            chunk = group.column(index)
            # Inside a list, Parquet counts an empty list as a null too; those are checked when they are read.
            has_nulls = not depths[index] and chunk.is_stats_set and chunk.statistics.null_count
            if has_nulls and _refuses_nulls(name, kind, options):
                refuse_null(file, name)
            decoded = chunk.num_values * widths[index]
            size += max(decoded, chunk.total_uncompressed_size + 4 * chunk.num_values) if is_bytes(kind) else decoded
        yield number, group.num_rows, size


def _width(reader: pq.ParquetFile, groups: list[int], index: int, kind: pa.DataType) -> int:
    """Bytes for one value. A footer does not say how long dictionary-coded text is once decoded, so look at some."""
    if not is_bytes(kind):
        return 1 if types.is_null(kind) else max(1, int(kind.bit_width) // 8)
    widest = 8
    for number in sorted({groups[0], groups[len(groups) // 2], groups[-1]}):
        if reader.metadata.row_group(number).column(index).has_dictionary_page:
            sample = next(reader.reader.iter_batches(64, [number], [index], use_threads=False)).column(0)
            while types.is_nested(sample.type) or isinstance(sample, pa.ExtensionArray):
                inner = sample.storage if isinstance(sample, pa.ExtensionArray) else getattr(sample, "values", None)
                sample = sample.field(0) if inner is None else inner
            sample = sample.cast(kind)
            text = pc.sum(pc.binary_length(sample)).as_py() or 0
            widest = max(widest, 8 + text // max(1, len(sample)))
    return widest
