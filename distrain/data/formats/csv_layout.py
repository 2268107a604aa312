"""Finds a CSV file's separator and header in its first lines, or says that they cannot be told."""

import csv
import re
from contextlib import suppress
from itertools import islice, zip_longest
from statistics import multimode
from typing import NamedTuple

from distrain.config.sections.data import Csv
from distrain.data.formats.csv_cells import MISSING, is_number
from distrain.data.formats.files import File
from distrain.errors import InputError

_SEPARATORS = "\t;|,"  # the comma comes last, as it also stands in numbers and in prose
_ROWS, _TITLE_ROWS = 200, 10


class Row(NamedTuple):
    start: int  # lines before it
    end: int
    cells: list[str]
    width: int  # without the empty cells that spreadsheets pad a title with
    has_numbers: bool

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator. If so in the header, spaces around cells are no part of them."""
        return any(self.cells[1:]) and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


def find_header(lines: list[str], file: File, options: Csv) -> tuple[str, Row]:
    """The separator and the header, which has no cells if there are only blank lines."""
    hint = re.match(r'"?sep=([ -~\t])"?\s*$', "".join(lines[:1]))  # Excel's way of saying it
    separators = options.separator or (hint[1] if hint else _SEPARATORS)
    start = options.header_line - 1 if options.header_line else int(bool(hint))
    tables = {mark: _rows(lines, start, mark, options.quotes) for mark in separators}
    if not all(tables.values()):
        if options.header_line:
            raise InputError(f"{file} has no header in line {options.header_line}; check data.csv.header_line")
        return ",", Row(0, 0, [], 0, False)
    titles = {mark: _title_length(rows) if options.header_line is None else 0 for mark, rows in tables.items()}
    separator = max(separators, key=lambda mark: _fit(tables[mark], titles[mark]))
    rows, at = tables[separator], titles[separator]
    if len(rows[at].cells) == 1 and len(separators) == 1:  # nothing is split, so nothing tells a title
        at = 0
    elif len(rows[at].cells) == 1:  # one column: a separator only serves to tell a ragged row
        usual = "\t" if file.suffix in (".tsv", ".tab") or options.decimal == "," else ","
        separator = next((mark for mark in "\t;|" if all(row.cells[1:] for row in tables[mark][at + 1 :])), usual)
        words = [row.cells[0].removeprefix("#").split() for row in rows[at:]]
        if words[1:] and all(len(row) == len(words[0]) > 1 and all(map(is_number, row)) for row in words[1:]):
            raise InputError(f'{file} has numbers with spaces between them; set data.csv.separator to " ", or to ","')
    if options.header_line == 0:
        names = [f"column_{index + 1}" for index in range(len(rows[0].cells))]
        return separator, rows[0]._replace(end=rows[0].start, cells=names)
    if options.header_line is None and (doubt := _doubt(rows[:at], rows[at], rows[at + 1 :], file)):
        fix = "set data.csv.header_line to the line with the column names, or to 0 if there is none"
        raise InputError(f"{file}: line {rows[at].start + 1} {doubt}; {fix}")
    return separator, rows[at]


def _rows(lines: list[str], start: int, separator: str, quotes: bool) -> list[Row]:
    """The first rows that are not blank."""
    reader = csv.reader(lines[start:], delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    rows, end = [], start
    with suppress(csv.Error):  # a cell longer than this module takes: the rows so far must do
        for cells in islice(reader, _ROWS):
            start_of_row, end = end, start + reader.line_num
            if width := max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0):
                rows.append(Row(start_of_row, end, cells, width, any(map(is_number, cells))))
    return rows


def _title_length(rows: list[Row]) -> int:
    """The rows above the header. It takes two signs: they are narrower, they are set apart, or numbers follow names."""
    widths = [row.width for row in rows]
    usual = max(multimode(widths))
    if usual == 1 and widths.count(max(widths)) > 1:  # a long title over few rows
        usual = max(widths)
    for at in reversed(range(1, len(rows) - 1)):
        title, row, below = rows[:at], rows[at], rows[at + 1 :]
        is_comment = all(each.cells[0].startswith("#") for each in title) and not row.cells[0].startswith("#")
        is_apart = is_comment or title[-1].end < row.start
        if all(each.width < usual for each in title):
            is_title = is_apart or below[0].has_numbers or len(title[-1].cells) > title[-1].width == 1
        else:
            has_nulls = not MISSING.isdisjoint(map(str.strip, row.cells[1 : row.width] or row.cells[:1]))
            may_be_a_row = has_nulls or at >= _TITLE_ROWS or row.end < below[0].start
            is_title = is_apart and not may_be_a_row and all(each.has_numbers for each in below)
        if is_title and row.width >= usual and not row.has_numbers:
            return at
    return 0


def _fit(rows: list[Row], title: int) -> tuple[bool, bool, float]:
    """Whether the separator splits the header, whether all rows agree with no title, and the share that agree."""
    counts = [len(row.cells) for row in rows[title:]]
    share = counts.count(counts[0]) / len(counts)
    return counts[0] > 1, share == 1 and not title, share


def _doubt(title: list[Row], header: Row, below: list[Row], file: File) -> str | None:
    """Why the header may be a row. A word above a number settles that it is none."""
    if len(title) > 1 and title[0].width >= header.width > 1 and not title[0].cells[0].startswith("#"):
        return f"may hold the column names, or line {title[0].start + 1} may"
    columns = list(zip_longest(*(map(str.strip, row.cells) for row in (header, *below)), fillvalue=""))
    if below and any(is_number(cell) and not is_number(name) and name not in MISSING for name, cell, *_ in columns):
        return None
    if numbers := [name for name, *_ in columns if is_number(name) and not name.isalpha()]:  # `inf` may be a name
        is_counted = len(numbers) > 1 and numbers == [str(at) for at in range(len(numbers))]  # as pandas names them
        return None if is_counted else "holds numbers, not column names"
    if repeated := [name for name, *cells in columns if name and name in cells]:
        return f"may be a row, as {repeated[0]!r} comes again below it"
    return "may be a line of text" if file.suffix == ".txt" and len(header.cells) == 1 else None
