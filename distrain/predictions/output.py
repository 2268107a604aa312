"""The Parquet file that a prediction ends in. It replaces only an earlier one."""

import base64
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrain.errors import InputError, RunFailed
from distrain.predictions import parts
from distrain.storage import Location

_MARK = b"distrain.predictions"


def check_replaceable(out: Location) -> None:
    if out.exists() and not (out.info().is_file and _is_prediction(out)):
        what = "a file that distrain did not write" if out.info().is_file else "a folder"
        raise InputError(f"--out: {out} is {what}; name another Parquet file")


def check_writable(out: Location) -> None:
    folder = next(each for each in Path(out.path).parents if each.exists()) if out.local else None
    if folder and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--out: cannot write to {folder}; name another place")


def _is_prediction(file: Location) -> bool:
    try:
        with file.open() as stream:
            metadata = pq.read_metadata(stream).metadata or {}
    except (pa.ArrowException, OSError):
        return False
    # One that was read, added to and written back may still have the mark, but then as a part of its schema.
    schema = base64.b64decode(metadata.get(b"ARROW:schema", b""))
    return bool(schema) and _MARK in metadata and _MARK not in schema


def join(folder: Location, rows: int, out: Location, weights: str, advance: Callable[[int], None]) -> None:
    """Write the parts in `folder` as one file, a row group at a time. `weights` are words for its metadata."""
    stretches = parts.written(folder)
    if gaps := parts.missing(stretches, rows):
        raise RunFailed(f"row {gaps[0].start} is missing from {folder}; run the same command again")
    with parts.types_agreeing():
        schema = pa.unify_schemas(list(_schemas(folder, stretches)), promote_options="permissive")
    if not (names := [name for name in schema.names if name != parts.DROPPED]):
        raise InputError("data: the code that loads it dropped every row")
    check_replaceable(out)
    out.remove_drafts()
    kept = pa.schema([schema.field(name) for name in names])
    repeating = [each.name for each in kept if not (pa.types.is_floating(each.type) or pa.types.is_nested(each.type))]
    try:
        with out.create() as file, pq.ParquetWriter(file, kept, use_dictionary=repeating) as writer:
            for group in _row_groups(folder, stretches, schema):
                writer.write_table(group.select(names))
                advance(len(group))
            writer.add_key_value_metadata({_MARK: weights})
    except BaseException:
        if not out.local:  # an object store keeps what was written before the error, and it would look whole
            out.remove()
        raise


def _schemas(folder: Location, stretches: list[parts.Stretch]) -> Iterator[pa.Schema]:
    for stretch in stretches:
        with (folder / stretch.file_name).open() as file:
            yield pa.ipc.open_stream(file).schema


def _row_groups(folder: Location, stretches: list[parts.Stretch], schema: pa.Schema) -> Iterator[pa.Table]:
    held, size, reached = [schema.empty_table()], 0, 0
    for stretch in stretches:
        if stretch.stop <= reached:
            continue
        part = pa.ipc.open_stream((folder / stretch.file_name).read()).read_all()
        held.append(part.slice(reached - stretch.start))
        size, reached = size + part.nbytes, stretch.stop
        if size >= parts.MAX_BYTES:
            yield pa.concat_tables(held, promote_options="permissive")
            held, size = held[:1], 0
    if held[1:]:
        yield pa.concat_tables(held, promote_options="permissive")
