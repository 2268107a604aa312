"""Decides from all of a CSV column's cells whether it holds integers, floats, booleans or text, and converts it."""

import re
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from distrain.data.arrow.columns import refuse_null
from distrain.errors import InputError

_SIGN = "[-+\u2212]?"
_GAPS = " \u00a0\u202f\u2009'\u2019"  # between thousands, whatever the decimal mark


def _whole(gaps: str) -> str:
    return f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{gaps}][0-9]{{3}})+)"


def _real(mark: str, gaps: str) -> str:
    return f"(?:(?:{_whole(gaps)}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)"


# A number format is a decimal mark, or "" where none matters, and a type.
_PATTERNS = {
    ("", "int64"): _SIGN + _whole(_GAPS),
    (".", "int64"): _SIGN + _whole(_GAPS + ","),
    (",", "int64"): _SIGN + _whole(_GAPS + "."),
    ("", "float32"): f"{_SIGN}(?:{_whole(_GAPS)}(?:e[-+]?[0-9]+)?|inf|infinity|nan)",
    (".", "float32"): _SIGN + _real(".", _GAPS + ","),
    (",", "float32"): _SIGN + _real(",", _GAPS + "."),
    ("", "bool"): "true|false",
}
_NUMBER = f"{_PATTERNS['.', 'float32']}|{_PATTERNS[',', 'float32']}"
_MISSING = r"|na|n/a|#n/a|<na>|null|none|nil|-|\?|\\n"
NumberFormat = tuple[str, str]
TEXT: NumberFormat = ("", "large_string")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, cell, re.IGNORECASE))


def is_missing(cell: str) -> bool:
    return bool(re.fullmatch(_MISSING, cell, re.IGNORECASE))


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True)


def _parsed(cells: pa.Array, number_format: NumberFormat) -> pa.Array | None:
    """Numbers as programs write them, which Arrow parses many times faster than a pattern can be matched."""
    # Floats go by way of float64, so that a text file and a Parquet file of the same numbers round alike.
    kind = {("", "int64"): pa.int64(), (".", "float32"): pa.float64()}.get(number_format)
    try:
        return None if kind is None else cells.cast(kind)
    except pa.ArrowInvalid:
        return None


@dataclass
class Evidence:
    """What one column's cells have shown so far. Rows count from 0."""

    name: str
    possible: list[NumberFormat] = field(default_factory=lambda: list(_PATTERNS))
    rows: int = 0
    empty: int = 0
    first_empty: int | None = None
    words: int = 0  # cells that are neither a number nor a boolean
    missing: int = 0  # words that stand for a missing value
    first_word: tuple[int, str] | None = None
    marked: str | None = None  # a cell with a point or a comma

    def add(self, cells: pa.Array) -> None:
        if cells.null_count and self.first_empty is None:
            self.first_empty = self.rows + pc.index(cells.is_null(), True).as_py()
        cells = pc.utf8_trim_whitespace(cells)
        self._narrow(cells)
        if len(self.marks) > 1 and all(mark for mark, _ in self.possible) and self.marked is None:
            self.marked = cells[pc.index(pc.match_substring_regex(cells, "[.,]"), True).as_py()].as_py()
        if not self.possible:
            words = pc.invert(_match(cells, f"{_NUMBER}|true|false"))
            if count := words.true_count:
                at = pc.index(words, True).as_py()
                self.first_word = self.first_word or (self.rows + at, cells[at].as_py())
                self.words, self.missing = self.words + count, self.missing + _match(cells, _MISSING).true_count
        self.rows, self.empty = self.rows + len(cells), self.empty + cells.null_count

    def _narrow(self, cells: pa.Array) -> None:
        matching: list[NumberFormat] = []
        first = [cell for cell in cells[:4].to_pylist() if cell is not None]
        for number_format in self.possible:
            (mark, kind), pattern = number_format, _PATTERNS[number_format]
            # An integer is a float too, and a number with no mark suits either mark: those need no second look.
            implied = kind != "bool" and any(m in ("", mark) and k in ("int64", kind) for m, k in matching)
            likely = implied or all(re.fullmatch(pattern, cell, re.IGNORECASE) for cell in first)
            if implied or (
                likely and (_parsed(cells, number_format) is not None or not _match(cells, pattern).false_count)
            ):
                matching.append(number_format)
        self.possible = matching

    @property
    def marks(self) -> set[str]:
        """The decimal marks under which every cell is a number."""
        return {mark for mark, _ in self.possible if mark}

    def number_format(self, file: object, mark: str | None, strict: bool, usual: str | None) -> NumberFormat:
        """`mark` is the file's decimal mark if known, and `strict` if it was set; `usual` is its likely one."""
        if self.first_empty is not None:
            refuse_null(file, self.name, self.first_empty)
        keep = "if the column is text, list it in data.csv.text"
        if not self.possible:
            if self.first_word is None:
                raise InputError(
                    f"{file}: column {self.name} mixes ways to write numbers, or numbers and booleans; {keep}"
                )
            if self.words * 2 < self.rows or self.missing == self.words < self.rows:
                row, word = self.first_word
                problem = "a null (a missing value)" if self.missing == self.words else "not a number like the others"
                raise InputError(
                    f"{file}: column {self.name} has {word!r} in row {row + 1}, which is {problem}; {keep}"
                )
            return TEXT
        if not self.possible[0][0] or any(not own for own, _ in self.possible):
            return next(number_format for number_format in self.possible if not number_format[0])
        if strict and mark not in self.marks:
            raise InputError(f"{file}: column {self.name} has a decimal mark that is not data.csv.decimal ({mark})")
        if len(self.marks) == 1:
            return self.possible[0]
        mark = mark or (usual if usual and (usual, "int64") not in self.possible else None)
        if mark is None:
            raise InputError(
                f"{file}: column {self.name} has {self.marked!r}, whose mark may stand before decimals or between "
                'thousands; set data.csv.decimal to "." or ","'
            )
        return next(number_format for number_format in self.possible if number_format[0] == mark)


def convert(cells: pa.Array, number_format: NumberFormat, file: object, name: str) -> pa.Array:
    mark, kind = number_format
    if number_format == TEXT:
        return cells.fill_null("")
    cells = pc.utf8_trim_whitespace(cells)
    if kind == "bool":
        return pc.equal(pc.utf8_lower(cells), "true")
    if (parsed := _parsed(cells, number_format)) is not None:
        return parsed
    gaps = _GAPS + {".": ",", ",": ".", "": ""}[mark]
    cells = pc.replace_substring_regex(cells, f"^[+]|[{gaps}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
    try:
        return cells.cast(pa.int64() if kind == "int64" else pa.float64())
    except pa.ArrowInvalid as error:
        raise InputError(f"{file}: column {name} does not fit {kind} ({error}); list it in data.csv.text") from None
