"""One CSV or TSV file, read twice: once to learn its columns' types, and once for its rows."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property, reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distrain.config.sections.data import Csv
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.schemas import choose
from distrain.data.formats.csv_cells import TEXT, Evidence, NumberFormat, convert
from distrain.data.formats.csv_layout import Layout, find_layout
from distrain.data.formats.files import File
from distrain.data.formats.text_streams import Piece, count_lines, decoded, whole_records
from distrain.errors import InputError

_HEAD = 1 << 18  # bytes in which the header is looked for


class CsvFile:
    """`columns` may name partition keys, which are `elsewhere`."""

    def __init__(
        self, file: File, columns: Sequence[str] | None, elsewhere: Sequence[str], options: Csv, budget: Budget
    ) -> None:
        self._file, self._columns, self._elsewhere = file, columns, elsewhere
        self._options, self._budget = options, budget

    def peek(self) -> None:
        """Fail on what the first lines show to be wrong."""
        next(self._cells(), None)

    @property
    def schema(self) -> pa.Schema | None:
        """None if it has no rows."""
        return None if self._formats is None else pa.schema(self._fields)

    def batches(self) -> Iterator[pa.RecordBatch]:
        for cells in self._cells():
            arrays = {
                name: convert(cells.column(index), number_format, self._file, name)
                for index, (name, number_format) in (self._formats or {}).items()
            }
            yield pa.record_batch(arrays or {"": pa.nulls(len(cells))})

    @property
    def _fields(self) -> list[pa.Field]:
        return [pa.field(name, kind) for name, (_, kind) in (self._formats or {}).values()]

    @cached_property
    def _formats(self) -> dict[int, tuple[str, NumberFormat]] | None:
        seen, rows = {index: Evidence(name) for index, name in self._wanted.items()}, 0
        for cells in self._cells():
            rows += len(cells)
            for index, evidence in seen.items():
                if evidence.name not in self._options.text:
                    evidence.add(cells.column(index))
        if not rows or self._layout is None:
            return None
        shown = {next(iter(evidence.marks)) for evidence in seen.values() if len(evidence.marks) == 1}
        mark = self._options.decimal or (shown.pop() if len(shown) == 1 else None)
        usual = None if self._layout.separator == ";" else "."
        formats = {}
        for index, evidence in seen.items():
            if evidence.name in self._options.text:
                formats[index] = evidence.name, TEXT
            elif self._layout.names[index] or evidence.empty < rows:  # else only a separator at the end of each line
                formats[index] = (
                    evidence.name,
                    evidence.number_format(self._file, mark, bool(self._options.decimal), usual),
                )
        return formats

    @cached_property
    def _layout(self) -> Layout | None:
        head = b""
        for text in decoded(self._file, _HEAD, self._options.encoding):
            head += text
            if len(head) >= _HEAD and (end := max(head.rfind(b"\n"), head.rfind(b"\r"))) > 0:
                head = head[: end + 1]
                break
            if len(head) > self._budget.row:
                raise InputError(f"{self._file}: its first line is longer than {self._budget.row:,} bytes")
        layout = find_layout(head.decode(), self._file, self._options)
        if layout is None and head.strip(b" \t\r\n,;|"):
            raise InputError(f"{self._file} has no header where one was looked for; check data.csv.header_line")
        return layout

    @cached_property
    def _wanted(self) -> dict[int, str]:
        if self._layout is None:
            return {}
        names = [name or f"column_{index + 1}" for index, name in enumerate(self._layout.names)]
        for name in set(self._options.text) - set(names):  # another table of the run may have it, unless it is a slip
            if near := get_close_matches(name, set(names) - set(self._options.text), n=1, cutoff=0.8):
                raise InputError(f"data.csv.text: {self._file} has no column called {name}; did you mean {near[0]}?")
        fields = [pa.field(name, pa.null()) for name in (*names, *self._elsewhere)]
        chosen = {field.name for field in choose(fields, self._columns, self._file)}
        return {index: name for index, name in enumerate(names) if name in chosen}

    def _cells(self) -> Iterator[pa.RecordBatch]:
        """Every cell as text, and an empty one as null."""
        if (layout := self._layout) is None:
            return
        _ = self._wanted
        texts, start = decoded(self._file, self._budget.text, self._options.encoding), b""
        above = re.compile(rb"(?:[^\r\n]*+(?:\r\n|\r|\n)){%d}" % layout.skip)
        for text in texts:
            if above.match(start := start + text):
                break
        if found := above.match(start):
            rest = chain(filter(None, [start[found.end() :]]), texts)
            for piece in whole_records(rest, layout.skip + 1, self._boundary, self._budget.row, self._file):
                if len(cells := _without_blank_rows(self._parse(piece, layout))):
                    yield cells

    def _boundary(self, piece: Piece, last: bool) -> int:
        """pyarrow lets a stray quote swallow the rows after it without a word, so the quotes are checked here."""
        assert self._layout is not None
        text = piece.text
        size = len(text) - (not last and text.endswith(b"\r"))  # its "\n" may be in the next piece
        if not self._options.quotes or b'"' not in text:
            return max(text.rfind(b"\n", 0, size), text.rfind(b"\r", 0, size)) + 1
        mark = re.escape(self._layout.separator.encode())
        cell = rb'(?:"(?:[^"]++|"")*+" *+|(?!")[^%s\r\n]*+)' % mark
        whole = re.compile(rb"(?:%s(?:%s%s)*+[\r\n])*+" % (cell, mark, cell)).match(text, 0, size)
        end = whole.end() if whole else 0
        unfinished = re.compile(rb'(?:%s%s)*+(?:%s|"(?:[^"]++|"")*+)' % (cell, mark, cell)).fullmatch(text, end, size)
        if end < size and (last or not unfinished):
            raise InputError(
                f"{self._file}: the row at line {piece.line + count_lines(text[:end])} has a quote that is not closed "
                "where its cell ends; mend it, or set data.csv.quotes to false if quotes are ordinary text here"
            )
        return end

    def _parse(self, piece: Piece, layout: Layout) -> pa.RecordBatch:
        ragged: list[csv.InvalidRow] = []

        def judge(row: csv.InvalidRow) -> str:
            if not row.text.replace(layout.separator, "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        names = [str(index) for index in range(len(layout.names))]
        quote = '"' if self._options.quotes else False
        try:
            table = csv.read_csv(
                pa.py_buffer(piece.text),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(piece.text) + 1),
                csv.ParseOptions(
                    delimiter=layout.separator, quote_char=quote, newlines_in_values=True, invalid_row_handler=judge
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise InputError(f"{self._file} cannot be read from line {piece.line} on: {error}") from None
            row = ragged[0]
            found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), piece.text)
            line = piece.line + count_lines(piece.text[: found.start() if found else 0])
            short = row.actual_columns < row.expected_columns
            which = f"none for column {layout.names[row.actual_columns]}" if short else f"some after {layout.names[-1]}"
            raise InputError(
                f"{self._file}: line {line} has {row.actual_columns} cells where the header has {row.expected_columns}"
                f" ({which}): {row.text[:80]!r}; mend it, or set data.csv.separator or data.csv.header_line"
            ) from None
        columns = [column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays([pc.utf8_trim(c, " ") for c in columns] if layout.spaced else columns, names)


def _without_blank_rows(cells: pa.RecordBatch) -> pa.RecordBatch:
    def blank(column: pa.Array) -> pa.Array:
        empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        if cells.num_columns == 1:  # a lone "" is how a missing value is written, so that it is no blank line
            empty = pc.and_(empty, pc.not_equal(column, ""))
        return empty.fill_null(True)

    if not blank(cells.column(0)).true_count:
        return cells
    return cells.filter(pc.invert(reduce(pc.and_, map(blank, cells.columns))))
