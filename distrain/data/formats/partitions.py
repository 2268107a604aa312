"""Hive partitions: columns whose values are the names of folders."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from distrain.data.arrow.options import ReadOptions
from distrain.data.formats.files import File
from distrain.errors import InputError

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(files: Sequence[File], options: ReadOptions) -> dict[str, pa.Array]:
    """Each key's value for each file: integers, floats or booleans where all are such, and otherwise text."""
    found, values = [file.partition for file in files], {}
    for file, own in zip(files, found, strict=True):
        if odd := own.keys() ^ found[0].keys():
            raise InputError(f"only one of {files[0]} and {file} lies in a partition folder for column {min(odd)}")
    for key in found[0]:
        values[key] = text = pa.array([None if own[key] == _NULL else own[key] for own in found], pa.large_string())
        for kind in (pa.bool_(), pa.float64() if key in options.dtypes or options.raw else pa.float32(), pa.int64()):
            with suppress(pa.ArrowInvalid):
                values[key] = text.cast(kind)
        if len(values[key].unique()) < len(text.unique()) and options.wants(key) and key not in options.dtypes:
            raise InputError(
                f"folders {key}=... above {files[0]} would become one number; rename them, or set data.dtypes"
            )
    return values


def with_partitions(batch: pa.RecordBatch, values: Mapping[str, pa.Array], index: int) -> pa.RecordBatch:
    """Rows of the file at `index`, with the keys that they do not hold themselves."""
    for key in values.keys() - set(batch.schema.names):
        batch = batch.append_column(key, pa.repeat(values[key][index], len(batch)))
    return batch
