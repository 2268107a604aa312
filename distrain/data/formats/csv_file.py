"""One CSV or TSV file, read twice: once to learn its columns' types, and once for its rows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distrain.data.arrow.budget import Budget
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.schemas import refuse_slips, require_columns
from distrain.data.formats.csv_cells import Column
from distrain.data.formats.csv_layout import find_header
from distrain.data.formats.files import File
from distrain.data.formats.text import Piece, decoded, pieces
from distrain.errors import InputError

_HEAD = 1 << 17  # the header is looked for in two pieces of this size
_DOUBLED, _ESCAPED = rb'"(?:[^"]++|"")*+', rb'"(?:[^"\\]++|\\[\s\S])*+'  # a quoted cell, less its closing quote


class CsvFile:
    def __init__(self, file: File, options: ReadOptions, budget: Budget, padded: defaultdict[str, set[str]]) -> None:
        self._file, self._options, self._budget, self._padded = file, options, budget, padded
        self._encoding, self._quoted, self._has_escapes = options.csv.encoding or "utf-8", _DOUBLED, False
        head = islice(pieces(decoded(file, _HEAD, self._encoding), file, budget.row), 2)
        lines = [line.decode() for piece in head for line in piece.text.splitlines(keepends=True)]
        self._separator, self._header = find_header(lines, file, options.csv)
        self._skip = sum(map(len, lines[: self._header.end]))
        self._names = [cell.strip() or f"column_{at + 1}" for at, cell in enumerate(self._header.cells)]
        refuse_slips("data.csv.text", options.csv.text, self._names, file)
        if self._names:
            require_columns(options.columns or (), [*self._names, *file.partition], file)

    def survey(self) -> pa.Schema | None:
        wanted = {at: name for at, name in enumerate(self._names) if self._options.wants(name)}
        self._columns = {
            at: Column(name, self._file, self._separator, self._options, self._padded[name])
            for at, name in wanted.items()
        }
        rows = 0
        try:
            for cells in self._cells():
                rows += len(cells)
                for at, column in self._columns.items():
                    column.add(cells.column(at))
        except InputError:
            if self._quoted == _ESCAPED or not self._has_escapes:
                raise
            self._quoted = _ESCAPED  # it is not standard CSV, so it may be as Spark writes it
            return self.survey()
        shown = {column.shown_mark for column in self._columns.values()}
        # A column with neither a name nor a value is only a separator at the end of each line.
        real = [column for at, column in self._columns.items() if self._header.cells[at].strip() or column.filled]
        return pa.schema((column.name, column.type(shown)) for column in real) if rows else None

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        kinds = {field.name: field.type for field in schema if field.type != pa.null()}
        columns = {at: column for at, column in self._columns.items() if column.name in kinds}
        for cells in self._cells():
            arrays = {each.name: each.convert(cells.column(at), kinds[each.name]) for at, each in columns.items()}
            yield pa.record_batch(arrays or {"": pa.nulls(len(cells))})

    def _cells(self) -> Iterator[pa.RecordBatch]:
        """Every cell as text, and an empty one as null. Blank rows are left out."""
        texts = decoded(self._file, self._budget.text, self._encoding, self._skip) if self._names else iter(())
        end_of = self._end_of_rows if self._options.csv.quotes else None
        for piece in pieces(texts, self._file, self._budget.row, self._header.end + 1, end_of):
            if len(cells := _without_blank_rows(self._parse(piece))):
                yield cells

    def _end_of_rows(self, piece: Piece) -> int:
        """pyarrow lets a stray quote swallow the rows after it without a word, so the quotes are checked here."""
        if b'"' not in piece.text:
            return len(piece.text)
        self._has_escapes |= b'\\"' in piece.text
        mark = re.escape(self._separator.encode())
        cell = rb'(?:%s" *+|(?!")[^%s\r\n]*+)' % (self._quoted, mark)
        end = next(re.finditer(rb"(?:%s(?:%s%s)*+[\r\n])*+" % (cell, mark, cell), piece.text)).end()
        goes_on = not piece.is_last and re.fullmatch(rb"(?:%s%s)*+%s" % (cell, mark, self._quoted), piece.text[end:])
        if end < len(piece.text) and not goes_on:
            raise InputError(
                f"{self._file}: the row at line {piece.line_at(end)} has a quote that is not closed where its cell "
                "ends; mend it, or set data.csv.quotes to false if quotes are ordinary text here"
            )
        return end

    def _parse(self, piece: Piece) -> pa.RecordBatch:
        def set_aside(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        text, ragged = piece.text, list[csv.InvalidRow]()
        if self._quoted == _ESCAPED:  # pyarrow's `escape_char` would also take the backslashes of unquoted cells
            text = re.sub(rb'(?<![^%s\r\n])%s"' % (re.escape(self._separator.encode()), _ESCAPED), _unescaped, text)
        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(column_names=self._names, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(
                delimiter=self._separator,
                quote_char=self._options.csv.quotes and '"',
                newlines_in_values=True,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(self._names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        if row := next((row for row in ragged if row.text.replace(self._separator, "").strip()), None):
            found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), text)
            line, count = Piece(text, piece.line).line_at(found.start() if found else 0), row.actual_columns
            which = f"none for column {self._names[count]}" if self._names[count:] else f"some after {self._names[-1]}"
            raise InputError(
                f"{self._file}: line {line} has {count} cells where the header has {len(self._names)} ({which}): "
                f"{row.text[:80]!r}; mend it, or set data.csv.separator or data.csv.header_line"
            )
        columns = [column.combine_chunks() for column in table.columns]
        if self._header.is_spaced:
            columns = [pc.utf8_trim(column, " ") for column in columns]
        return pa.record_batch(columns, self._names)


def _unescaped(cell: re.Match[bytes]) -> bytes:
    return re.sub(rb'\\(\\)|\\(")', rb"\1\2\2", cell[0])


def _without_blank_rows(cells: pa.RecordBatch) -> pa.RecordBatch:
    def is_blank(column: pa.Array) -> pa.Array:
        return pc.match_substring_regex(column, blank).fill_null(True)

    blank = r"^[\pZ\s]*$" if cells.num_columns > 1 else r"^[\pZ\s]+$"  # a lone "" is a row whose value is missing
    if not is_blank(cells.column(0)).true_count:
        return cells
    return cells.filter(pc.invert(reduce(pc.and_, map(is_blank, cells.columns))))
