"""One file of JSON Lines, or one JSON array of rows. It is read twice: for its columns' types, and for its rows."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import leaves
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.schemas import with_leaves
from distrain.data.formats.files import File
from distrain.data.formats.text import Piece, decoded, pieces
from distrain.errors import InputError

_FIX = "mend it, or leave the column out with data.columns"
_NEXT_ITEM = re.compile(r"\s*[\[,]\s*")


class JsonFile:
    def __init__(self, file: File, options: ReadOptions, budget: Budget, is_alone: bool) -> None:
        self._file, self._wants, self._budget, self._is_alone = file, options.wants, budget, is_alone
        self._is_array = next(decoded(file, 4096), "").lstrip().startswith("[")

    def survey(self) -> pa.Schema | None:
        """Its columns, or None if it has no rows."""
        self._schema, rows = pa.schema([]), 0
        for piece in self._pieces():
            table = self._parse(piece, None)
            wanted = table.select(list(filter(self._wants, table.column_names)))
            if any(map(_may_be_long_integers, wanted.columns)):
                self._check_values(self._rows(piece))
            found = {name: pa.null() for name in table.column_names} | {f.name: _undated(f.type) for f in wanted.schema}
            self._schema = _unified(self._schema, pa.schema(found), f"{self._file}, after line {piece.line}")
            rows += len(table)
        if rows == 1 and self._is_alone and self._file.suffix == ".json" and not self._is_array:
            raise InputError(
                f"{self._file} is one JSON object, which would be a single row; write an array of objects, "
                'or one on each line, as pandas does with to_json(orient="records")'
            )
        return self._schema if rows else None

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        own = pa.schema(field for field in self._schema if field.name in schema.names)
        for piece in self._pieces():
            yield from self._parse(piece, own).to_batches()

    def _pieces(self) -> Iterator[Piece]:
        texts = decoded(self._file, self._budget.text)
        lines = self._as_lines(texts) if self._is_array else texts
        return (piece for piece in pieces(lines, self._file, self._budget.row) if not piece.text.isspace())

    def _as_lines(self, texts: Iterator[str]) -> Iterator[str]:
        """An array's items, one on each line. It may be larger than memory."""
        rest, count, decoder = "", 0, json.JSONDecoder()
        for text in texts:
            rest, end, lines = rest + text, 0, []
            with suppress(ValueError, RecursionError):  # the item may go on in the next text
                while gap := _NEXT_ITEM.match(rest, end):
                    end = decoder.raw_decode(rest, gap.end())[1]
                    lines.append(rest[gap.end() : end].replace("\n", " ").replace("\r", " ") + "\n")
            yield "".join(lines)
            rest, count = rest[end:], count + len(lines)
            if len(rest) > self._budget.row:
                self._refuse(count + 1, "is not valid JSON, or is too long for data.memory")
        if "".join(rest.split()) not in ("]", "[]"):
            self._refuse(count + 1, f"is not valid JSON: {rest[:80]!r}")

    def _parse(self, piece: Piece, schema: pa.Schema | None) -> pa.Table:
        with suppress(pa.ArrowException):
            return _read(piece.text, schema)
        # Row by row is slow, but it finds the broken one, gets past a column of mixed types that is not wanted,
        # and takes the NaN and Infinity that Python writes and pyarrow 27 refuses.
        rows = self._rows(piece)
        text = "\n".join(map(json.dumps, rows.values()))
        try:
            if re.search(r"[ \[-](NaN|Infinity)[,\]}]", text):
                return pa.Table.from_struct_array(pa.array(rows.values(), schema and pa.struct(schema)))
            return _read(text.encode(), schema)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            self._check_values(rows)
            at = re.search(r" in row (\d+)$", str(error))
            self._refuse(list(rows)[int(at[1]) if at else 0], f"or one below it cannot be read ({error}); {_FIX}")

    def _rows(self, piece: Piece) -> dict[int, dict[str, Any]]:
        rows = {}
        for number, line in enumerate(piece.text.splitlines(), piece.line):
            try:
                if line.strip():
                    rows[number] = json.loads(line, object_pairs_hook=_unique).items()
            except (ValueError, RecursionError, AttributeError) as error:
                self._refuse(number, f"is not valid JSON, or not one whole object ({getattr(error, 'msg', error)})")
        return {at: {key: value if self._wants(key) else None for key, value in row} for at, row in rows.items()}

    def _check_values(self, rows: dict[int, dict[str, Any]]) -> None:
        """Find an integer beyond int64, or text that ends in half an emoji. pyarrow 27 names no place for them."""
        for number, row in rows.items():
            for name, value in row.items():
                try:
                    pa.scalar(value)
                except (pa.ArrowException, ValueError, OverflowError) as error:
                    self._refuse(number, f"has a value in column {name} that no table can hold ({error}); {_FIX}")

    def _refuse(self, number: int, problem: str) -> NoReturn:
        raise InputError(f"{self._file}: {'row' if self._is_array else 'line'} {number} {problem}") from None


def with_all_keys(parts: dict[File, pa.Schema]) -> dict[File, pa.Schema]:
    """Give each part the keys of all, as one that a row lacks is null. A file that shares none is no part."""
    whole = next(iter(parts.values()), None)
    for file, own in parts.items():
        if set(own.names).isdisjoint(whole.names):
            return parts
        whole = _unified(whole, own, file)
    return dict.fromkeys(parts, whole)


def _unified(known: pa.Schema, new: pa.Schema, where: object) -> pa.Schema:
    try:
        return pa.unify_schemas([known, new], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"{where}: a column changes its type ({error}); {_FIX}") from None


def _read(text: bytes, schema: pa.Schema | None) -> pa.Table:
    unexpected = "infer" if schema is None else "ignore"
    return pyarrow.json.read_json(
        pa.py_buffer(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=unexpected),
    )


def _may_be_long_integers(column: pa.ChunkedArray) -> bool:
    """pyarrow 27 takes an integer that overflows, such as a 64-bit hash, for a float."""
    floats = [leaf for chunk in column.chunks for _, leaf in leaves("", chunk) if leaf.type == pa.float64()]
    return any((pc.max(pc.abs(leaf)).as_py() or 0) >= 2**63 for leaf in floats)


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {max(row, key=[name for name, _ in pairs].count)} twice")
    return row


def _undated(kind: pa.DataType) -> pa.DataType:
    """pyarrow takes text that looks like a date for a timestamp, in one piece of the file and not in the next."""
    return with_leaves("", kind, lambda _, leaf: pa.string() if pa.types.is_timestamp(leaf) else leaf)
