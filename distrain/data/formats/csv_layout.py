"""Finds a CSV file's separator and header in its first lines, or says that they cannot be told."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from distrain.config.sections.data import Csv
from distrain.data.formats.csv_cells import is_missing, is_number
from distrain.data.formats.files import File
from distrain.errors import InputError

_SEPARATORS = "\t;|,"  # the comma comes last, as it also stands in numbers and in prose
_ROWS = 200
_TITLE_LINES = 10


@dataclass(frozen=True)
class Layout:
    """The rows begin after `skip` lines. A column with no name has the empty one.

    Where the header is `spaced` out, the spaces around every cell are layout and not text.
    """

    separator: str
    names: list[str]
    skip: int
    spaced: bool = False


class _Row(NamedTuple):
    first: int  # lines before it
    end: int
    cells: list[str]
    spaced: bool

    @property
    def width(self) -> int:
        """Spreadsheets pad a title with empty cells, which do not count."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)

    @property
    def numeric(self) -> bool:
        return any(map(is_number, self.cells))

    @property
    def comment(self) -> bool:
        return self.cells[0].startswith("#")


def find_layout(text: str, file: File, options: Csv) -> Layout | None:
    """None if there is nothing but blank lines."""
    hint = re.match(r'"?sep=([ -~\t])"?[^\S\r\n]*[\r\n]', text)  # Excel's way of saying it
    separators = options.separator or (hint[1] if hint else _SEPARATORS)
    start = max(0, options.header_line - 1) if options.header_line else int(bool(hint))
    readings = {mark: rows for mark in separators if (rows := _rows(text, mark, options.quotes, start))}
    if not readings or not text.strip(" \r\n" + _SEPARATORS):
        return None
    fixed = options.header_line is not None
    headers = {mark: 0 if fixed else _header(rows) for mark, rows in readings.items()}
    fits = {mark: _fit(readings[mark], at) for mark, at in headers.items() if at is not None}
    if not any(fit[0] for fit in fits.values()):
        fits = {mark: _fit(rows, 0) for mark, rows in readings.items()}
        headers = dict.fromkeys(readings, 0)
    separator = max(fits, key=lambda mark: fits[mark])
    if not fits[separator][0] and len(readings) == len(_SEPARATORS):
        separator = _for_one_column(readings["\t"], file)
        headers[separator] = 0 if fixed else _below_title(readings[separator], 1)
    rows, at = readings[separator], headers[separator] or 0
    header = rows[at]
    if len(readings) > 1 and _is_spaced_out(rows[at:]):
        raise InputError(
            f'{file}: its cells seem to have spaces between them; set data.csv.separator to " ", '
            'or to "," if it has one column'
        )
    if options.header_line == 0:
        return Layout(separator, [f"column_{index + 1}" for index in range(len(header.cells))], header.first)
    if not fixed:
        _check_header(rows[:at], header, rows[at + 1 :], file)
    return Layout(separator, header.cells, header.end, header.spaced)


def _check_header(above: list[_Row], header: _Row, below: list[_Row], file: File) -> None:
    """Refuse a header that may as well be a row, or a title that may as well be rows."""
    line = header.first + 1
    title = [row for row in above if not row.comment]
    if len(title) > 1 and title[0].width >= header.width > 1 and {len(row.cells) for row in title} == {header.width}:
        raise InputError(
            f"{file}: the column names may be in line {title[0].first + 1}, or in line {line} below a title; "
            "set data.csv.header_line to the right one"
        )
    if doubt := _doubt(header, below, file):
        raise InputError(
            f"{file}: line {line} {doubt}; add a header, "
            f"or set data.csv.header_line to 0 for none or to {line} if these are the names"
        )


def _doubt(header: _Row, below: list[_Row], file: File) -> str | None:
    """Why it may be a row. A word above a number settles that it is none."""
    first = zip(header.cells, below[0].cells if below else (), strict=False)
    if any(not is_number(name) and not is_missing(name) and is_number(cell) for name, cell in first):
        return None
    numbers = [cell for cell in header.cells if is_number(cell) and not cell.isalpha()]  # `inf` may be a name
    counted = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]  # as pandas names them
    if numbers:
        return None if counted else "holds numbers, not column names"
    for row in below:
        for name, cell in zip(header.cells, row.cells, strict=False):
            if name and name == cell:
                return f"may be a row, as {name!r} comes again below it in line {row.first + 1}"
    return "may be a line of text, not a column's name" if file.suffix == ".txt" and len(header.cells) == 1 else None


def _is_spaced_out(rows: list[_Row]) -> bool:
    """Taken for one column, `1 200` would be the number 1200."""
    words = [row.cells[0].removeprefix("#").split() for row in rows]
    alike = all(len(row.cells) == 1 for row in rows) and len(set(map(len, words))) == 1
    return alike and len(words) > 1 and len(words[0]) > 1 and all(all(map(is_number, row)) for row in words[1:])


def _rows(text: str, separator: str, quotes: bool, start: int) -> list[_Row]:
    lines = islice(io.StringIO(text, newline=""), start, None)
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    rows, first = [], start
    try:
        for cells in islice(reader, _ROWS):
            row = _Row(first, start + reader.line_num, [cell.strip() for cell in cells], _spaced(cells))
            rows += [row] if row.width else []
            first = row.end
    except csv.Error:  # a cell longer than this module takes: the rows so far must do
        pass
    return rows


def _spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell) and any(cells[1:])


def _header(rows: list[_Row]) -> int | None:
    """The first row as wide as most, provided that the rows above it are plainly a title and not a short header."""
    widths = Counter(row.width for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    if usual == 1 and widths[widest := max(widths)] > 1:  # a long title over few rows
        usual = widest
    if titled := _below_title(rows, usual):
        return titled
    at = next(index for index, row in enumerate(rows) if row.width >= usual)
    if at == 0:
        return 0
    header, above = rows[at], rows[at - 1]
    set_apart = above.end < header.first or above.comment or len(above.cells) > above.width == 1
    numbers_below = any(row.numeric for row in rows[at + 1 : at + 2])
    return at if not header.numeric and (set_apart or numbers_below) and rows[at + 1 :] else None


def _fit(rows: list[_Row], at: int) -> tuple[bool, bool, float]:
    """Whether the separator splits the header, whether all rows agree with no title, and the share that agree."""
    cells = len(rows[at].cells)
    share = sum(len(row.cells) == cells for row in rows[at:]) / len(rows[at:])
    return cells > 1, share == 1 and at == 0, share


def _for_one_column(rows: list[_Row], file: File) -> str:
    """A separator still tells a ragged row, but a decimal comma must not be taken for one."""
    cells = [cell for row in rows[1:] for cell in row.cells]
    for mark in ";|":
        if any(mark in cell for cell in cells) and all(mark in cell for cell in cells):
            return mark
    numbers = sum(map(is_number, cells)) * 2 > len(cells)
    return "\t" if file.suffix in (".tsv", ".tab") or numbers or any(len(row.cells) > 1 for row in rows) else ","


def _below_title(rows: list[_Row], width: int) -> int:
    """A title may be as wide as the table. It shows by a blank line or a #, then names, and numbers in every row."""
    for at in range(1, min(len(rows) - 1, _TITLE_LINES)):
        above, row, below = rows[at - 1], rows[at], rows[at + 1 :]
        comments = all(other.comment for other in rows[:at])
        if at > 1 and not comments and above.numeric and above.width == width > 1:
            break
        apart = (above.end < row.first or (comments and not row.comment)) and row.end == below[0].first
        if apart and row.width >= width and not row.numeric and all(other.numeric for other in below):
            return 0 if any(map(is_missing, row.cells[1 : row.width] or row.cells[:1])) else at
    return 0
