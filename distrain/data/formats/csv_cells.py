"""Decides from all of a CSV column's cells whether it holds integers, floats, booleans or text, and converts it."""

import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from distrain.data.arrow.options import ReadOptions
from distrain.errors import InputError

_NULLS = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "nil", "-", "?", "\\n")
MISSING = {form for word in _NULLS for form in (word, word.upper(), word.title())}
_GAPS = " \u00a0\u202f\u2009'\u2019"
_THOUSANDS = {"": _GAPS, ".": _GAPS + ",", ",": _GAPS + "."}  # by decimal mark
_IN_DOUBT = "[0-9]+|[1-9][0-9]{0,2}[.,][0-9]{3}"  # between semicolons, 1.250 may be 1250
_MAX_PADDED = 4096


def _readings(decimal: str | None, marks: str) -> dict[tuple[str, str], str]:
    """A pattern for each type and decimal mark, the plainest first. Only `decimal` makes 1,250 a whole number."""
    grouped = {mark: f"[1-9][0-9]{{0,2}}(?:[{_THOUSANDS[mark]}][0-9]{{3}})+" for mark in ".,"}
    whole = f"(?:[0-9]+|{grouped[decimal]})" if decimal else "[0-9]+"
    readings = {("bool", ""): "true|false", ("int64", decimal or ""): whole}
    for mark in decimal or marks:
        digits = f"{whole}|(?:{whole}|{grouped[mark]})[{mark}][0-9]*|[{mark}][0-9]+"
        readings["float64", mark] = f"(?:{digits})(?:e[-+]?[0-9]+)?|inf|infinity|nan"
    return readings


_NUMBER = "|".join(_readings(mark, "")["float64", mark] for mark in ".,")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(f"[-+\u2212]?(?:{_NUMBER})", cell.strip(), re.IGNORECASE))


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^[-+\u2212]?(?:{pattern})$", ignore_case=True)


def _fits(values: pa.Array, reading: tuple[str, str], pattern: str) -> bool:
    """Arrow tells plain digits, and floats as programs write them, many times faster than a pattern does."""
    if not pc.ascii_is_decimal(values).false_count:
        return reading[0] != "bool" or values.null_count == len(values)
    if reading == ("float64", "."):
        with suppress(pa.ArrowInvalid):
            values.cast(pa.float64())
            return True
    return not _match(values[:8], pattern).false_count and not _match(values, pattern).false_count


def _values(cells: pa.Array) -> pa.Array:
    """Without spaces around them, and null where a word such as NA says so."""
    cells = pc.utf8_trim_whitespace(cells)
    is_missing = pc.is_in(cells, pa.array(MISSING, cells.type))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


class Column:
    """What a column's cells have shown so far. The parts of a table share `padded`: numbers with needless zeros."""

    def __init__(self, name: str, file: object, separator: str, options: ReadOptions, padded: set[str]) -> None:
        self.name, self._where, self._padded = name, f"{file}: column {name}", padded
        self._is_text, self._may_be_codes = name in options.csv.text, name not in options.dtypes
        self._readings = _readings(options.csv.decimal, ".," if separator == ";" else ".")
        self._is_in_doubt = separator == ";" and not options.csv.decimal
        self._rows = self.filled = self._numbers = 0
        self._word = ""  # the first cell that is no number

    def add(self, cells: pa.Array) -> None:
        self.filled += len(cells) - cells.null_count
        if self._is_text:
            return
        values = _values(cells)
        self._readings = {key: each for key, each in self._readings.items() if _fits(values, key, each)}
        self._is_in_doubt = self._is_in_doubt and not _match(values, _IN_DOUBT).false_count
        is_value = values.is_valid() if self._readings else _match(values, f"{_NUMBER}|true|false")
        if not (self._readings or self._word) and (at := pc.index(is_value, False).as_py()) >= 0:
            self._word = f"{values[at].as_py()!r} in row {self._rows + at + 1}"
        if self._readings and self._may_be_codes and len(self._padded) < _MAX_PADDED:
            padded = values.filter(pc.match_substring_regex(values, r"^-?0[0-9]|[.,][0-9]+0$"))
            self._padded.update(padded.unique()[:_MAX_PADDED].to_pylist())
        self._rows, self._numbers = self._rows + len(cells), self._numbers + is_value.true_count

    @property
    def shown_mark(self) -> str | None:
        """The decimal mark, if its cells leave no doubt."""
        return next(iter(self._readings))[1] if len(self._readings) == 1 and not self._is_in_doubt else None

    def type(self, shown_marks: set[str | None]) -> pa.DataType:
        """`shown_marks` are those of all the file's columns."""
        keep = "if the column is text, list it in data.csv.text"
        if not self._numbers or (self._word and 2 * self._numbers <= self.filled):
            return pa.large_string() if self.filled or self._is_text else pa.null()
        if self._word:
            raise InputError(f"{self._where} has {self._word}, which is not a number like the others; {keep}")
        kind, mark = next(iter(self._readings), (None, None))
        if kind is None or (kind == "float64" and self._is_in_doubt and shown_marks & {".", ","} != {mark}):
            raise InputError(
                f"{self._where} mixes ways to write numbers, or has marks that may stand before decimals, between "
                f'thousands or in a list; set data.csv.decimal to "." or ",", or data.csv.separator; {keep}'
            )
        return pa.type_for_alias(kind)

    def convert(self, cells: pa.Array, wanted: pa.DataType) -> pa.Array:
        """`wanted` is the column's type in the whole table."""
        if wanted == pa.large_string():
            return cells.fill_null("")
        (kind, mark), values = next(iter(self._readings)), _values(cells)
        if kind == "bool":
            return pc.equal(pc.utf8_lower(values), "true")
        self._refuse_codes(values)
        if kind == "float64" and wanted == pa.int64():  # not by way of a float, which would round a long id
            values = pc.replace_substring_regex(values, f"[{mark}]0*$", "")
        exact = pa.float64() if pa.types.is_floating(wanted) else pa.int64()
        if mark != ",":
            with suppress(pa.ArrowInvalid):  # numbers as programs write them need no more
                return values.cast(exact)
        values = pc.replace_substring_regex(values, f"^[+]|[{_THOUSANDS[mark]}]", "")
        try:
            return pc.replace_substring(pc.replace_substring(values, ",", "."), "\u2212", "-").cast(exact)
        except pa.ArrowInvalid as error:
            raise InputError(f"{self._where} does not fit {exact} ({error}); list it in data.csv.text") from None

    def _refuse_codes(self, values: pa.Array) -> None:
        """Refuse numbers that differ only in their zeros, such as 01 and 1, or 1.10 and 1.1."""
        codes = {re.sub(r"^(-?)0+(?=[0-9])|([.,][0-9]+?)0+$", r"\1\2", code): code for code in sorted(self._padded)}
        twins = self._padded.difference(codes.values()).union(codes)
        if twins and (found := values.filter(pc.is_in(values, pa.array(twins, values.type)))):
            raise InputError(
                f"{self._where} has {found[0].as_py()!r}, and the same number with other zeros; "
                "list it in data.csv.text if these are codes, or give its type in data.dtypes if they are numbers"
            )
