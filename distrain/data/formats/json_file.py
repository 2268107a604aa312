"""One JSON Lines file, read twice: once to learn its columns' types, and once for its rows."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import types

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.schemas import choose, is_list
from distrain.data.formats.files import File
from distrain.data.formats.text_streams import Piece, decoded, whole_records
from distrain.errors import InputError

_FIX = "mend it, or leave the column out with data.columns"
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_AN_OBJECT = re.compile(rb"\n[ \t]*+[^{ \t\r\n]")


class JsonFile:
    """`columns` may name partition keys, which are `elsewhere`."""

    def __init__(self, file: File, columns: Sequence[str] | None, elsewhere: Sequence[str], budget: Budget) -> None:
        self._file, self._columns, self._elsewhere, self._budget = file, columns, elsewhere, budget

    def peek(self) -> None:
        """Fail on what the first lines show to be wrong."""
        if (piece := next(self._pieces(), None)) is not None:
            self._chosen(self._infer(piece))

    @cached_property
    def schema(self) -> pa.Schema | None:
        """None if it has no rows."""
        schema = None
        for piece in self._pieces():
            found = self._infer(piece)
            try:
                schema = found if schema is None else pa.unify_schemas([schema, found], promote_options="permissive")
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise InputError(f"{self._file}: a column changes its type after line {piece.line}: {error}") from None
        return None if schema is None else self._chosen(schema)

    def batches(self) -> Iterator[pa.RecordBatch]:
        for piece in self._pieces():
            yield from self._parse(piece, self.schema).to_batches()

    def _chosen(self, schema: pa.Schema) -> pa.Schema:
        keys = [pa.field(key, pa.null()) for key in self._elsewhere if key not in schema.names]
        return pa.schema(field for field in choose([*schema, *keys], self._columns, self._file) if field not in keys)

    def _pieces(self) -> Iterator[Piece]:
        def boundary(piece: Piece, last: bool) -> int:
            return piece.text.rfind(b"\n") + 1

        texts = decoded(self._file, self._budget.text, None)
        for piece in whole_records(self._objects(texts), 1, boundary, self._budget.row, self._file):
            if found := _NOT_AN_OBJECT.search(b"\n" + piece.text):
                self._refuse(piece.line + piece.text.count(b"\n", 0, found.start()), "does not begin with {")
            if not piece.text.isspace():
                yield piece

    def _objects(self, texts: Iterator[bytes]) -> Iterator[bytes]:
        """An array on one line would otherwise be read to the limit of a row's length before it is refused."""
        first = next(texts, b"\n")
        if first.lstrip().startswith(b"["):
            self._refuse(1, "begins a JSON array")
        yield first
        yield from texts

    def _refuse(self, line: int, problem: str) -> NoReturn:
        raise InputError(f"{self._file}: line {line} {problem}; JSON Lines has one whole object on each line")

    def _infer(self, piece: Piece) -> pa.Schema:
        table = self._parse(piece, None)
        for name in filter(self._wants, table.column_names):
            if any(map(_beyond_int64, table[name].chunks)):
                self._refuse_long_integers(piece, name)
        return pa.schema((f.name, _undated(f.type) if self._wants(f.name) else pa.null()) for f in table.schema)

    def _refuse_long_integers(self, piece: Piece, name: str) -> None:
        """pyarrow 27 takes an integer that overflows, such as a 64-bit hash, for a float, and its column with it."""
        for number, line in enumerate(piece.text.split(b"\n"), piece.line):
            if line.strip() and _has_long_integer(json.loads(line).get(name)):
                raise InputError(
                    f"{self._file}: line {number}: column {name} has an integer that does not fit int64; "
                    "write it as text, or leave the column out with data.columns"
                )

    def _wants(self, name: str) -> bool:
        if self._columns is None:
            return True
        return any(column == name or column.startswith(f"{name}.") for column in self._columns)

    def _parse(self, piece: Piece, schema: pa.Schema | None) -> pa.Table:
        try:
            return _read(piece.text, schema)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
        # Line by line is slow, but it finds the broken line, gets past a column of mixed types that is not wanted,
        # and takes the NaN and Infinity that Python writes and pyarrow 27 refuses.
        rows, numbers, constants = [], [], []

        def constant(word: str) -> float:
            constants.append(word)
            return float(word)

        for number, line in enumerate(piece.text.split(b"\n"), piece.line):
            if line.strip():
                try:
                    row = json.loads(line, object_pairs_hook=_unique, parse_constant=constant)
                except (ValueError, RecursionError) as error:
                    self._refuse(number, f"is not valid JSON ({getattr(error, 'msg', error)})")
                rows.append({name: value if self._wants(name) else None for name, value in row.items()})
                numbers.append(number)
                if _SURROGATE.search(line):
                    self._check_text(rows[-1], number)
        if constants:
            return self._from_rows(rows, schema, piece.line)
        try:
            return _read("\n".join(map(json.dumps, rows)).encode(), schema)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            problem, _, at = str(error).removeprefix("JSON parse error: ").rpartition(" in row ")
            where = f"line {numbers[int(at)]}: {problem}" if problem and at.isdecimal() else str(error)
            raise InputError(f"{self._file}: {where}; {_FIX}") from None

    def _check_text(self, row: dict[str, Any], line: int) -> None:
        """Text that was cut by UTF-16 units may end in half an emoji, of which pyarrow 27 names no place."""
        for name, value in row.items():
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                problem = f"column {name} has half of a character (a lone surrogate)"
                raise InputError(f"{self._file}: line {line}: {problem}; {_FIX}") from None

    def _from_rows(self, rows: list[dict[str, Any]], schema: pa.Schema | None, line: int) -> pa.Table:
        columns = {}
        for name in dict.fromkeys(name for row in rows for name in row) if schema is None else schema.names:
            try:
                columns[name] = pa.array([row.get(name) for row in rows], schema and schema.field(name).type)
            except (pa.ArrowException, OverflowError, ValueError) as error:
                raise InputError(f"{self._file}: column {name}, from line {line} on: {error}; {_FIX}") from None
        return pa.table(columns)


def _read(text: bytes, schema: pa.Schema | None) -> pa.Table:
    unexpected = "infer" if schema is None else "ignore"
    return pyarrow.json.read_json(
        pa.py_buffer(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=unexpected),
    )


def _beyond_int64(array: pa.Array) -> bool:
    if is_list(array.type):
        return _beyond_int64(array.flatten())
    if types.is_struct(array.type):
        return any(map(_beyond_int64, array.flatten()))
    return bool(types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= 2**63)


def _has_long_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and not -(2**63) <= value < 2**63


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has {max(row, key=names.count)} twice")
    return row


def _undated(kind: pa.DataType) -> pa.DataType:
    """pyarrow takes text that looks like a date for a timestamp, in one piece of the file and not in the next."""
    if is_list(kind):
        return pa.list_(_undated(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, _undated(field.type)) for field in kind])
    return pa.string() if types.is_timestamp(kind) else kind
