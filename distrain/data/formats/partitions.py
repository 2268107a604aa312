"""Hive partitions: columns whose values are the names of folders."""

from collections.abc import Sequence

import pyarrow as pa

from distrain.data.formats.files import File
from distrain.errors import InputError

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(files: Sequence[File]) -> dict[str, pa.Array]:
    """Each key's value for each file: integers, floats or booleans where all are such, and otherwise text."""
    found = [file.partition for file in files]
    for file, own in zip(files, found, strict=True):
        if odd := own.keys() ^ found[0].keys():
            raise InputError(f"only one of {files[0]} and {file} lies in a partition folder for column {min(odd)}")
    return {key: _typed([None if own[key] == _NULL else own[key] for own in found]) for key in found[0]}


def _typed(values: list[str | None]) -> pa.Array:
    text = pa.array(values, pa.large_string())
    for kind in (pa.int64(), pa.float32(), pa.bool_()):
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return text
