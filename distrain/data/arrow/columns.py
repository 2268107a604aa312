"""Works on columns in bulk: casts them to their plain types, fills or refuses nulls, measures, joins and gathers."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from distrain.data.arrow.options import DEFAULTS, ReadOptions
from distrain.data.arrow.schemas import describe_type, is_bytes, is_list, is_number, item_type, leaf_types, plain_type
from distrain.errors import InputError


def refuse_null(where: object, column: str, row: int | None = None) -> NoReturn:
    at = "" if row is None else f" in row {row + 1}"
    raise InputError(
        f"{where}: column {column} has a null (a missing value){at}; say what stands in for it, "
        f"as in data.fill={{{column}: 0}}, or leave the column out with data.columns"
    )


def conform(
    batch: pa.RecordBatch, schema: pa.Schema, where: object, first_row: int, options: ReadOptions = DEFAULTS
) -> pa.RecordBatch:
    """The schema's columns in its types, with only the nulls that a batch can hold.

    A column that the batch lacks is null. `first_row` is where the batch begins in its file.
    """
    arrays, present = [], set(batch.schema.names)
    for field in schema:
        stored = batch.column(field.name) if field.name in present else pa.nulls(len(batch))
        try:
            array = _cast(stored, field.type)
            if _may_have_lost_values(stored.type, field.type):
                _check_values(field.name, stored, array, where, options)
        except pa.ArrowException as error:
            raise InputError(
                f"{where}: column {field.name} does not fit {describe_type(field.type)}: {error}"
            ) from None
        if options.fill:
            array = _filled(field.name, array, options.fill)
        if not options.raw and (found := _first_null(field.name, array)):
            refuse_null(where, found[1], first_row + found[0])
        arrays.append(array)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _may_have_lost_values(stored: pa.DataType, kind: pa.DataType) -> bool:
    while is_list(stored) and is_list(kind):
        stored, kind = stored.value_type, kind.value_type
    return stored != kind and plain_type(stored, wide=True) != kind


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(array.type, pa.FixedShapeTensorType):
        shape, array = array.type.shape, array.storage
        nulls = array.is_null() if array.null_count else None
        array = _slots(array)
        for size in reversed(shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, size)
        array = pa.FixedSizeListArray.from_arrays(array, shape[0], mask=nulls)
    elif isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == kind:
        return array
    return pc.cast(array, options=pc.CastOptions(kind, allow_float_truncate=True))


def _slots(array: pa.FixedSizeListArray) -> pa.Array:
    """The items of lists of one size, with those that lie under a null."""
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def leaves(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The dotted name and all the values of each field of a column, below all its lists and structs."""
    if is_list(array.type):
        yield from leaves(name, array.flatten())
    elif types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(f"{name}.{field.name}", child)
    else:
        yield name, array


def largest_float(table: pa.Table) -> float:
    """The greatest magnitude of any float64, at any depth."""
    found = (leaf for column in table.columns for chunk in column.chunks for _, leaf in leaves("", chunk))
    return max((pc.max(pc.abs(leaf)).as_py() or 0.0 for leaf in found if leaf.type == pa.float64()), default=0.0)


def stored_leaves(name: str, stored: pa.Array) -> dict[str, pa.Array]:
    """The `leaves` of a column of any stored type, with floats as wide as they were stored."""
    return dict(leaves(name, _cast(stored, plain_type(stored.type, wide=True))))


def _check_values(name: str, stored: pa.Array, cast: pa.Array, where: object, options: ReadOptions) -> None:
    """Refuse a cast that has cut off a fraction, or made a number infinite unless `data.dtypes` asked for it."""
    asked = options.dtypes
    for leaf, kind in leaf_types(name, cast.type):
        if asked.get(leaf) == "int64":
            if (before := stored_leaves(name, stored).get(leaf)) is not None:
                before.cast(pa.int64())  # raises, and names the value
        elif kind == pa.float32() and leaf not in asked and np.isinf(numbers(dict(leaves(name, cast))[leaf])).any():
            before = stored_leaves(name, stored)[leaf]
            overflows = pc.and_(pc.is_finite(before), pc.is_inf(_cast(before, kind)))
            if overflows.true_count:
                raise InputError(
                    f"{where}: column {leaf} has {before.filter(overflows)[0]}, which float32 cannot hold; "
                    f"set data.dtypes={{{leaf}: float64}}, or float32 to make it infinite"
                )


def _filled(name: str, array: pa.Array, fill: Mapping[str, Any]) -> pa.Array:
    """The column with `data.fill` for its nulls. A null list becomes empty, unless its size is fixed."""
    kind = array.type
    if not any(leaf in fill and values.null_count for leaf, values in _with_lists(name, array)):
        return array
    nulls = None if name in fill or not array.null_count else array.is_null()
    if types.is_struct(kind):  # the fields of a null struct are null themselves
        fields = zip(kind.names, array.flatten(), strict=True)
        return pa.StructArray.from_arrays([_filled(f"{name}.{key}", item, fill) for key, item in fields], kind.names)
    if types.is_fixed_size_list(kind):
        present = pa.array(np.repeat(numbers(array.is_valid()), kind.list_size))
        items = pc.if_else(present, _slots(array), pa.scalar(None, kind.value_type))
        return pa.FixedSizeListArray.from_arrays(_filled(name, items, fill), kind.list_size, mask=nulls)
    if is_list(kind):
        offsets = np.concatenate([[0], np.cumsum(lengths(array))])
        return pa.LargeListArray.from_arrays(offsets, _filled(name, array.flatten(), fill), mask=nulls)
    return array if types.is_null(kind) else array.fill_null(_fill_value(name, fill[name], kind))


def _with_lists(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """As `leaves`, and the lists above them too."""
    if types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _with_lists(f"{name}.{field.name}", child)
    else:
        yield name, array
        if is_list(array.type):
            yield from _with_lists(name, array.flatten())


def _fill_value(name: str, value: object, kind: pa.DataType) -> pa.Scalar:
    given = pa.scalar(value)
    if types.is_temporal(kind) and types.is_integer(given.type):  # in the stored unit, as a batch has it
        return pa.scalar(value, kind)
    try:
        return pc.cast(given, options=pc.CastOptions(kind, allow_float_truncate=types.is_floating(kind)))
    except pa.ArrowException:
        wider = f", or set data.dtypes={{{name}: float32}}" if is_number(kind) and is_number(given.type) else ""
        raise InputError(
            f"data.fill: column {name} holds {describe_type(kind)}, which {value!r} is not; change it{wider}"
        ) from None


def takes_nulls(kind: pa.DataType) -> bool:
    """Whether a batch can hold a null anywhere in a plain type: it is text or bytes, or records that hold some."""
    if not is_list(kind):
        return is_bytes(kind) or bool(types.is_null(kind))
    return any(takes_nulls(leaf) for _, leaf in leaf_types("", kind))


def _first_null(name: str, array: pa.Array) -> tuple[int, str] | None:
    """The row and the dotted name of the first null that a batch cannot hold."""
    items = array
    while not items.null_count and is_list(items.type):
        items = items.values
    if not items.null_count and not items.type.num_fields:  # the usual case, told at the least cost
        return None
    if types.is_struct(array.type):
        fields = zip(array.type.names, array.flatten(), strict=True)
        return next(filter(None, (_first_null(f"{name}.{key}", child) for key, child in fields)), None)
    if takes_nulls(array.type):
        return None
    is_list_of_structs = types.is_struct(item_type(array.type))
    if array.null_count and not is_list_of_structs:
        return int(pc.index(array.is_null(), True).as_py()), name
    if is_list(array.type) and (found := _first_null(name, array.flatten())):
        return int(np.searchsorted(np.cumsum(lengths(array)), found[0], side="right")), found[1]
    return None


def lengths(array: pa.Array) -> np.ndarray:
    """Items in each list, or characters in each text. A null has none."""
    if array.null_count:
        return np.where(numbers(array.is_valid()), _stored_lengths(array), 0)
    return _stored_lengths(array)


def _stored_lengths(array: pa.Array) -> np.ndarray:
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
    if types.is_large_list(array.type) and len(array) and (sizes := lengths(array))[0] and np.all(sizes == sizes[0]):
        return pa.FixedSizeListArray.from_arrays(array.flatten(), int(sizes[0]))
    return array


# pyarrow 27 imports pandas in `to_numpy`, and when it is handed a NumPy array. That would cost each worker 40MB and
# a third of a second, so these two go by way of buffers.


def numbers(array: pa.Array) -> np.ndarray:
    """A view of numbers, times or booleans. What it has in the place of a null is undefined."""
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
