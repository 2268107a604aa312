"""Brings the many Arrow types of stored columns down to the few that batches are made from."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyarrow import types

from distrain.errors import InputError, suggest

_MAX_DEPTH = 20


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def is_bytes(kind: pa.DataType) -> bool:
    """Whether a plain type is text or binary."""
    return bool(types.is_large_string(kind) or types.is_large_binary(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type a column is kept in. Integers stay narrow until a batch is cut; offsets are wide, so never overflow."""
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
        if _depth(field.type) > _MAX_DEPTH:
            raise InputError(
                f"{where}: column {field.name} is nested more than {_MAX_DEPTH} deep, too deep for a tensor"
            )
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
                f"column {field.name} is {describe_type(field.type)} in {first} but {describe_type(other)} in {file}; "
                "write them alike, or leave it out with data.columns"
            )
    return pa.schema(fields)


def describe_type(kind: pa.DataType) -> str:
    if is_list(kind):
        return f"a list of {describe_type(kind.value_type)}"
    if types.is_struct(kind):
        return "a struct of " + ", ".join(f"{field.name} ({describe_type(field.type)})" for field in kind)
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
