"""One file of JSON Lines, or one JSON array of rows. It is read twice: for its columns' types, and for its rows."""

import json
import re
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.json

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import largest_float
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
        # `data.csv.encoding` counts only if it is one that JSON may have.
        self._encoding = options.csv.encoding if re.match(r"(?i)utf.?(16|32)", options.csv.encoding or "") else None
        self._is_array = next(decoded(file, 4096, self._encoding or "utf-8"), "").lstrip().startswith("[")

    def survey(self) -> pa.Schema | None:
        self._schema, rows = pa.schema([]), 0
        for piece in self._pieces():
            table = self._parse(piece, None)
            found = pa.schema((field.name, with_leaves(field.name, field.type, _undated)) for field in table.schema)
            found = pa.schema(field if self._wants(field.name) else field.with_type(pa.null()) for field in found)
            try:
                self._schema = pa.unify_schemas([self._schema, found], promote_options="permissive")
            except pa.ArrowException as error:
                self._refuse(piece.line, f"from here on, a column has another type ({error}); {_FIX}")
            rows += len(table)
        if rows == 1 and self._is_alone and self._file.suffix == ".json" and not self._is_array:
            self._refuse(1, "its one object would be a single row; write an array of rows, or one on each line")
        return self._schema if rows else None

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        wanted = pa.schema(field for field in self._schema if self._wants(field.name))
        return (batch for piece in self._pieces() for batch in self._parse(piece, wanted).to_batches())

    def _pieces(self) -> Iterator[Piece]:
        texts = decoded(self._file, self._budget.text, self._encoding or "utf-8")
        return pieces(self._as_lines(texts) if self._is_array else texts, self._file, self._budget.row)

    def _as_lines(self, texts: Iterator[str]) -> Iterator[str]:
        """An array's items, one on each line. It may be larger than memory."""
        rest, count, decoder = "", 0, json.JSONDecoder()
        for text in texts:
            rest, end, lines = rest + text.replace("\n", " ").replace("\r", " "), 0, []
            with suppress(ValueError, RecursionError):  # the item may go on in the next text
                while gap := _NEXT_ITEM.match(rest, end):
                    end = decoder.raw_decode(rest, gap.end())[1]
                    lines.append(rest[gap.end() : end] + "\n")
            yield "".join(lines)
            rest, count = rest[end:], count + len(lines)
            if len(rest) > self._budget.row:
                break
        if "".join(rest.split()) not in ("]", "[]"):
            self._refuse(count + 1, f"it is not valid JSON, or is too long for data.memory: {rest[:80]!r}")

    def _parse(self, piece: Piece, schema: pa.Schema | None) -> pa.Table:
        """pyarrow 27 refuses NaN and Infinity, takes an integer beyond int64 for a float, and names no line.

        Python's slower parser then has the last word. It also gets past a column of mixed types that is not wanted.
        """
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(piece.text) + 1)
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore")
        try:
            table = pyarrow.json.read_json(pa.py_buffer(piece.text), whole, options)
            if largest_float(table) < 2**63:
                return table
        except pa.ArrowException as error:
            if "specified twice" in str(error):
                self._refuse(piece.line, f"from here on, {error}")
        lines = enumerate(piece.text.splitlines(), piece.line)
        rows = {number: self._row(number, line) for number, line in lines if line.strip()}
        names = dict.fromkeys(name for row in rows.values() for name in row)
        return pa.table(
            {name: self._column(name, rows) if self._wants(name) else pa.nulls(len(rows)) for name in names}
        )

    def _row(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            return {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            self._refuse(number, f"it is not one whole JSON object ({getattr(error, 'msg', error)})")

    def _column(self, name: str, rows: dict[int, dict[str, Any]]) -> pa.Array:
        values = [row.get(name) for row in rows.values()]
        if isinstance(array := _array_or_error(values), Exception):
            at = bisect(range(len(rows)), False, key=lambda n: isinstance(_array_or_error(values[: n + 1]), Exception))
            after = f" after {values[at - 1]!a:.60}" if at else ""
            self._refuse(list(rows)[at], f"column {name} cannot hold {values[at]!a:.60}{after} ({array}); {_FIX}")
        return array

    def _refuse(self, number: int, problem: str) -> NoReturn:
        raise InputError(f"{self._file}: {'row' if self._is_array else 'line'} {number}: {problem}") from None


def _array_or_error(values: list[Any]) -> pa.Array | Exception:
    try:
        return pa.array(values)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        return error


def _undated(name: str, kind: pa.DataType) -> pa.DataType:
    """pyarrow takes text that looks like a date for a timestamp, in one piece of the file and not in the next."""
    return pa.string() if pa.types.is_timestamp(kind) else kind
