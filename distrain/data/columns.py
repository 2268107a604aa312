"""Brings the many Arrow types of stored columns down to the few that batches are made from."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from distrain.errors import InputError, suggest

_DEEPEST = 20


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def is_bytes(kind: pa.DataType) -> bool:
    """For a plain type: whether it is text or binary."""
    return bool(types.is_large_string(kind) or types.is_large_binary(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type a column is held in. Integers stay narrow until a batch is cut; offsets are wide, so never overflow."""
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and list(kind.permutation) != sorted(kind.permutation):
            raise TypeError(kind)
        nested = plain_type(kind.value_type)
        for size in reversed(kind.shape):
            nested = pa.list_(nested, size)
        return nested
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_map(kind):
        return pa.large_list(plain_type(pa.struct([("key", kind.key_type), ("value", kind.item_type)])))
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):  # pyarrow 27 cannot be trusted to cast them
        raise TypeError(kind)
    if is_list(kind):
        item = plain_type(kind.value_type)
        return pa.list_(item, kind.list_size) if types.is_fixed_size_list(kind) else pa.large_list(item)
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if types.is_floating(kind) or types.is_decimal(kind):
        return pa.float32()
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_uint64(kind):
        return pa.int64()
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        return kind
    if types.is_temporal(kind) and not types.is_interval(kind):
        return kind
    raise TypeError(kind)


def plain_schema(fields: Iterable[pa.Field], where: object) -> pa.Schema:
    plain: dict[str, pa.DataType] = {}
    for field in fields:
        if field.name in plain:
            raise InputError(f"{where} has two columns called {field.name}; rename one")
        if _depth(field.type) > _DEEPEST:
            raise InputError(f"{where}: column {field.name} is nested more than {_DEEPEST} deep, too deep for a tensor")
        try:
            plain[field.name] = plain_type(field.type)
        except TypeError:
            raise InputError(
                f"{where}: column {field.name} is {field.type}, which no batch can hold; leave it out with data.columns"
            ) from None
    return pa.schema(plain)


def _depth(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [outer.field(index).type for outer in level for index in range(outer.num_fields)]:
        depth += 1
    return depth


def common_type(a: pa.DataType, b: pa.DataType, mix_numbers: bool = False) -> pa.DataType | None:
    """A plain type for both, if they give the same kind of batch. Text files may `mix_numbers`, writing 2.0 as 2."""
    if a == b or types.is_null(a) or types.is_null(b):
        return b if types.is_null(a) else a
    if types.is_integer(a) and types.is_integer(b):
        return pa.int64()
    if mix_numbers and all(types.is_integer(kind) or types.is_floating(kind) for kind in (a, b)):
        return pa.float32()
    if is_list(a) and is_list(b):
        item = common_type(a.value_type, b.value_type, mix_numbers)
        return None if item is None else pa.large_list(item)
    if types.is_struct(a) and types.is_struct(b) and sorted(a.names) == sorted(b.names):
        fields = {field.name: common_type(field.type, b[field.name].type, mix_numbers) for field in a}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    return None


def common_schema(
    known: pa.Schema, first: object, new: pa.Schema, file: object, mix_numbers: bool = False
) -> pa.Schema:
    """Widen `known`, which began with the file `first`, to cover `file` too."""
    if known == new:
        return known
    for name in sorted(set(known.names) ^ set(new.names)):
        has, lacks = (first, file) if name in known.names else (file, first)
        raise InputError(f"column {name} is in {has} but not in {lacks}; name the columns they share in data.columns")
    fields = {}
    for field in known:
        other = new.field(field.name).type
        fields[field.name] = common_type(field.type, other, mix_numbers)
        if fields[field.name] is None:
            raise InputError(
                f"column {field.name} is {_spoken(field.type)} in {first} but {_spoken(other)} in {file}; "
                "write them alike, or leave it out with data.columns"
            )
    return pa.schema(fields)


def _spoken(kind: pa.DataType) -> str:
    if is_list(kind):
        return f"a list of {_spoken(kind.value_type)}"
    if types.is_struct(kind):
        return "a struct of " + ", ".join(f"{field.name} ({_spoken(field.type)})" for field in kind)
    return "text" if types.is_large_string(kind) else str(kind).removeprefix("large_")


def require_columns(wanted: Iterable[str], present: Sequence[str], where: object) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"{where} has no column called {name}; {suggest(name, present)}")


def choose(fields: list[pa.Field], columns: Sequence[str] | None, where: object) -> list[pa.Field]:
    """The named fields. `image.bytes` names one field of a struct."""
    if columns is None:
        return fields
    names = [field.name for field in fields]
    inner: dict[str, list[str] | None] = {}
    for column in columns:
        name, _, rest = (column, "", "") if column in names else column.partition(".")
        if name not in names or (rest and not types.is_struct(fields[names.index(name)].type)):
            require_columns([column], names, where)
        known = inner.get(name, [])
        inner[name] = [*known, rest] if rest and known is not None else None
    chosen = []
    for name, rests in inner.items():
        for field in (field for field in fields if field.name == name):
            kind = pa.struct(choose(list(field.type), rests, f"{where}: column {name}")) if rests else field.type
            chosen.append(field.with_type(kind))
    return chosen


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
            raise InputError(f"{where}: column {field.name} does not fit {_spoken(field.type)}: {error}") from None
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
    """Its row, and the path to the field that holds it."""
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
    return pa.RecordBatch.from_arrays(list(map(_squared, rows.columns)), rows.schema.names)


def _squared(array: pa.Array) -> pa.Array:
    if types.is_large_list(array.type) and (sizes := lengths(array))[0] and np.all(sizes == sizes[0]):
        return pa.FixedSizeListArray.from_arrays(array.flatten(), int(sizes[0]))
    return array


# pyarrow 27 imports pandas in `to_numpy`, and when it is handed a NumPy array. That would cost each worker 40MB and
# a third of a second, so these two go by way of buffers.


def numbers(array: pa.Array) -> np.ndarray:
    """A view of numbers, times or booleans without nulls."""
    if types.is_boolean(array.type):
        return numbers(array.cast(pa.uint8())).view(bool)
    kind = "f" if types.is_floating(array.type) else "u" if types.is_unsigned_integer(array.type) else "i"
    size = array.type.bit_width // 8
    if not len(array):
        return np.zeros(0, f"{kind}{size}")
    return np.frombuffer(array.buffers()[1], f"{kind}{size}", len(array), array.offset * size)


def take(rows: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return rows.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))
