"""Works on columns in bulk: casts them to their plain types, refuses nulls, measures, joins and gathers."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from distrain.data.arrow.schemas import describe_type, is_bytes, is_list
from distrain.errors import InputError


def refuse_null(where: object, column: str, row: int | None = None) -> NoReturn:
    at = "" if row is None else f" in row {row + 1}"
    raise InputError(
        f"{where}: column {column} has a null (a missing value){at}; "
        "fill or remove such rows, or leave the column out with data.columns"
    )


def conform(batch: pa.RecordBatch, schema: pa.Schema, where: object, first_row: int) -> pa.RecordBatch:
    """The schema's columns in its types, with no null. `first_row` is where the batch begins in its file."""
    arrays = []
    for field in schema:
        array = batch.column(field.name)
        try:
            array = _cast(array, field.type)
        except pa.ArrowException as error:
            raise InputError(
                f"{where}: column {field.name} does not fit {describe_type(field.type)}: {error}"
            ) from None
        if found := _first_null(array):
            refuse_null(where, field.name + found[1], first_row + found[0])
        arrays.append(array)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(array.type, pa.FixedShapeTensorType) and not array.null_count:
        shape, array = array.type.shape, array.storage.flatten()
        for size in reversed(shape):
            array = pa.FixedSizeListArray.from_arrays(array, size)
    elif isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == kind:
        return array
    return pc.cast(array, options=pc.CastOptions(kind, allow_float_truncate=True))


def _first_null(array: pa.Array) -> tuple[int, str] | None:
    """The first null's row, and the path to the field that holds it."""
    if array.null_count:
        return int(pc.index(array.is_null(), True).as_py()), ""
    if is_list(array.type) and (found := _first_null(array.flatten())):
        return int(np.searchsorted(np.cumsum(lengths(array)), found[0], side="right")), found[1]
    if types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            if found := _first_null(child):
                return found[0], f".{field.name}{found[1]}"
    return None


def lengths(array: pa.Array) -> np.ndarray:
    """Items in each list, or characters in each text."""
    if types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size)
    if is_list(array.type):
        return np.diff(numbers(array.offsets))
    return numbers((pc.utf8_length if types.is_large_string(array.type) else pc.binary_length)(array))


def measure(array: pa.Array) -> np.ndarray:
    """One number for each row: the value itself, or else its length."""
    return lengths(array) if is_list(array.type) or is_bytes(array.type) else numbers(array)


def joined(batches: list[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    """One batch, in which lists that all have one length declare it. `schema` is what the batches had at first.

    Arrow gathers such lists row by row and others item by item, several times slower. They are cut alike.
    """
    try:
        rows = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    except pa.ArrowInvalid:  # some declare a length that others do not have
        rows = pa.concat_batches([batch.cast(schema) for batch in batches])
    if not any(map(types.is_large_list, rows.schema.types)):
        return rows
    return pa.RecordBatch.from_arrays(list(map(_as_fixed_size, rows.columns)), rows.schema.names)


def _as_fixed_size(array: pa.Array) -> pa.Array:
    if types.is_large_list(array.type) and (sizes := lengths(array))[0] and np.all(sizes == sizes[0]):
        return pa.FixedSizeListArray.from_arrays(array.flatten(), int(sizes[0]))
    return array


# pyarrow 27 imports pandas in `to_numpy`, and when it is handed a NumPy array. That would cost each worker 40MB and
# a third of a second, so these two go by way of buffers.


def numbers(array: pa.Array) -> np.ndarray:
    """A view of numbers, times or booleans without nulls."""
    if types.is_boolean(array.type):
        return numbers(array.cast(pa.uint8())).view(bool)
    if types.is_floating(array.type):
        kind = "f"
    elif types.is_unsigned_integer(array.type):
        kind = "u"
    else:
        kind = "i"
    size = array.type.bit_width // 8
    if not len(array):
        return np.zeros(0, f"{kind}{size}")
    return np.frombuffer(array.buffers()[1], f"{kind}{size}", len(array), array.offset * size)


def take(rows: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return rows.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))
