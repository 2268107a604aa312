"""Brings the many Arrow types of stored columns down to the few that batches are made from."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches

import pyarrow as pa
from pyarrow import types

from distrain.data.arrow.options import DEFAULTS, ReadOptions
from distrain.errors import InputError, MissingColumn, suggest

_MAX_DEPTH = 20
_WRITERS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0|column_1")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def is_bytes(kind: pa.DataType) -> bool:
    """Whether a plain type is text or binary."""
    return bool(types.is_large_string(kind) or types.is_large_binary(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def leaf_types(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The dotted name and the type of each kind of value in a plain column, below all its lists and structs."""
    if is_list(kind):
        yield from leaf_types(name, kind.value_type)
    elif types.is_struct(kind):
        for field in kind:
            yield from leaf_types(f"{name}.{field.name}", field.type)
    else:
        yield name, kind


def with_leaves(name: str, kind: pa.DataType, change: Callable[[str, pa.DataType], pa.DataType]) -> pa.DataType:
    """The type with each of its `leaf_types` changed."""
    if types.is_list(kind):
        return pa.list_(with_leaves(name, kind.value_type, change))
    if is_list(kind):
        return _list_like(kind, with_leaves(name, kind.value_type, change))
    if types.is_struct(kind):
        return pa.struct([(field.name, with_leaves(f"{name}.{field.name}", field.type, change)) for field in kind])
    return change(name, kind)


def plain_type(kind: pa.DataType, wide: bool = False) -> pa.DataType:
    """The type a column is kept in. Integers stay narrow until a batch is cut; offsets are wide, so never overflow.

    Floats become float32, unless they are `wide` and stored with more bits than that.
    """
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and list(kind.permutation) != sorted(kind.permutation):
            raise TypeError(kind)
        nested = plain_type(kind.value_type, wide)
        for size in reversed(kind.shape):
            nested = pa.list_(nested, size)
        return nested
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type, wide)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type, wide)
    if types.is_map(kind):
        return pa.large_list(plain_type(pa.struct([("key", kind.key_type), ("value", kind.item_type)]), wide))
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):  # pyarrow 27 cannot be trusted to cast them
        raise TypeError(kind)
    if is_list(kind):
        return _list_like(kind, plain_type(kind.value_type, wide))
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type, wide)) for field in kind])
    if types.is_float64(kind) or types.is_decimal(kind):
        return pa.float64() if wide else pa.float32()
    if types.is_floating(kind):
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


def _list_like(kind: pa.DataType, item: pa.DataType) -> pa.DataType:
    return pa.list_(item, kind.list_size) if types.is_fixed_size_list(kind) else pa.large_list(item)


def plain_schema(fields: Iterable[pa.Field], where: object, options: ReadOptions = DEFAULTS) -> pa.Schema:
    """The types that a table keeps these stored columns in."""
    plain: dict[str, pa.DataType] = {}
    for field in fields:
        if field.name in plain:
            raise InputError(f"{where} has two columns called {field.name}; rename one")
        if _depth(field.type) > _MAX_DEPTH:
            raise InputError(
                f"{where}: column {field.name} is nested more than {_MAX_DEPTH} deep, too deep for a tensor"
            )
        try:
            plain[field.name] = plain_type(field.type, wide=options.raw)
        except TypeError:
            raise InputError(
                f"{where}: column {field.name} is {field.type}, which no batch can hold; leave it out with data.columns"
            ) from None
    if not (options.dtypes or options.fill):
        return pa.schema(plain)
    names = [leaf for name, kind in plain.items() for leaf, _ in leaf_types(name, kind)]
    for setting, named in (("data.dtypes", options.dtypes), ("data.fill", options.fill)):
        for name in set(named) - set(names):
            if fields_of_it := [leaf for leaf in names if leaf.startswith(f"{name}.")]:
                raise InputError(f"{setting}: {name} is a struct in {where}; name a field, such as {fields_of_it[0]}")
        if not options.raw:  # there, a setting may name one of the columns that `data.map` makes
            refuse_slips(setting, named, names, where)

    def as_asked(name: str, kind: pa.DataType) -> pa.DataType:
        if name not in options.dtypes:
            return kind
        if not (is_number(kind) or types.is_boolean(kind) or types.is_null(kind)):
            raise InputError(f"data.dtypes: column {name} of {where} holds {describe_type(kind)}, not numbers")
        return pa.type_for_alias(options.dtypes[name])

    return pa.schema({name: with_leaves(name, kind, as_asked) for name, kind in plain.items()})


def refuse_slips(setting: str, named: Collection[str], present: Collection[str], where: object) -> None:
    """Refuse a name that is nearly a column's. Any other may belong to another table of the run."""
    for name in set(named) - set(present):
        if near := get_close_matches(name, set(present) - set(named), n=1, cutoff=0.8):
            raise InputError(f"{setting}: {where} has no column called {name}; did you mean {near[0]}?")


def part_schema(
    stored: pa.Schema, keys: Mapping[str, pa.Array | pa.Scalar], where: object, options: ReadOptions
) -> pa.Schema:
    """The plain schema of what is wanted of one file, whose partition `keys` are columns too."""
    fields = [*stored, *(pa.field(key, values.type) for key, values in keys.items() if key not in stored.names)]
    return plain_schema(choose(fields, options.columns, where), where, options)


def table_schema(
    parts: Iterable[tuple[object, pa.Schema]], files: Sequence[object], options: ReadOptions, kind: str = "parquet"
) -> pa.Schema:
    """One schema for the `parts` of a table, which are those of its `files` that have rows.

    In JSON, a key that a part lacks is null there, unless it shares none. A column of nothing but nulls takes
    the type of what fills it.
    """
    schema, first = None, None
    for file, own in parts:
        first = first or file
        if kind == "json" and schema is not None and set(schema.names) & set(own.names):
            nulls = dict.fromkeys([*schema.names, *own.names], pa.null())
            schema, own = (pa.schema(nulls | {field.name: field.type for field in each}) for each in (schema, own))
        schema = own if schema is None else common_schema(schema, first, own, file, kind in ("csv", "json"))
    if not schema:
        raise InputError(f"{files[0]} has no rows" + (", nor has any other of the files" if files[1:] else ""))

    def filled(name: str, kind: pa.DataType) -> pa.DataType:
        is_open = types.is_null(kind) and name in options.fill
        return plain_type(pa.scalar(options.fill[name]).type, wide=options.raw) if is_open else kind

    return pa.schema({field.name: with_leaves(field.name, field.type, filled) for field in schema})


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
    if is_number(a) and is_number(b) and (mix_numbers or types.is_floating(a) == types.is_floating(b)):
        return pa.float64() if pa.float64() in (a, b) else pa.float32()
    if types.is_temporal(a) and types.is_temporal(b):
        return _finer(a, b)
    if is_list(a) and is_list(b):
        item = common_type(a.value_type, b.value_type, mix_numbers)
        return None if item is None else pa.large_list(item)
    if types.is_struct(a) and types.is_struct(b):  # a field that one of them lacks is null there
        fields = {field.name: field.type for field in a}
        for field in b:
            fields[field.name] = common_type(fields.get(field.name, pa.null()), field.type, mix_numbers)
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    return None


def _finer(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Of two kinds of time that differ only in their unit, the one with the finer."""
    if types.is_timestamp(a) and types.is_timestamp(b) and a.tz and b.tz:  # both count from midnight in UTC
        b = pa.timestamp(b.unit, a.tz)
    try:
        return pa.unify_schemas([pa.schema({"": a}), pa.schema({"": b})], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def common_schema(
    known: pa.Schema, first: object, new: pa.Schema, file: object, mix_numbers: bool = False
) -> pa.Schema:
    """Widen `known`, which began with the file `first`, to cover `file` too.

    The index that a writer such as pandas added is left out, unless both have it alike.
    """
    if known == new:
        return known
    for name in sorted(set(known.names) ^ set(new.names)):
        if not _WRITERS_INDEX.fullmatch(name):
            has, lacks = (first, file) if name in known.names else (file, first)
            raise InputError(
                f"column {name} is in {has} but not in {lacks}; name the columns they share in data.columns"
            )
    fields = {}
    for field in (field for field in known if field.name in new.names):
        other = new.field(field.name).type
        if (common := common_type(field.type, other, mix_numbers)) is not None:
            fields[field.name] = common
        elif not field.name.startswith("__index_level_"):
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
            raise MissingColumn(f"{where} has no column called {name}; {suggest(name, present)}", name)


def choose(fields: list[pa.Field], columns: Sequence[str] | None, where: object) -> list[pa.Field]:
    """The named fields. `image.bytes` names one field of a struct, or of the structs in a list."""
    if columns is None:
        return fields
    names = [field.name for field in fields]
    inner: dict[str, list[str] | None] = {}
    for column in columns:
        name, _, rest = (column, "", "") if column in names else column.partition(".")
        if name not in names or (rest and not types.is_struct(item_type(fields[names.index(name)].type))):
            require_columns([column], names, where)
        known = inner.get(name, [])
        inner[name] = [*known, rest] if rest and known is not None else None
    chosen = []
    for name, rests in inner.items():
        for field in (field for field in fields if field.name == name):
            kind = _only(field.type, rests, f"{where}: column {name}") if rests else field.type
            chosen.append(field.with_type(kind))
    return chosen


def item_type(kind: pa.DataType) -> pa.DataType:
    """What lies below all the lists of a type."""
    return item_type(kind.value_type) if is_list(kind) else kind


def _only(kind: pa.DataType, names: list[str], where: object) -> pa.DataType:
    if is_list(kind):
        return _list_like(kind, _only(kind.value_type, names, where))
    return pa.struct(choose(list(kind), names, where))
