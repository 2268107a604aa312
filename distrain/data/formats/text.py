"""A text file as pieces of UTF-8 that end with a whole row. Where they end shapes a streamed table's order."""

import codecs
import lzma
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from distrain.data.formats.files import LFS_POINTER, File
from distrain.data.retries import resuming
from distrain.errors import InputError

_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a ZIP archive or a spreadsheet",
    (b"\x1f\x8b",): "compressed, so its name must end with .gz",
    (b"PAR1\x15",): "Parquet, so call it .parquet",
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): "a web page, so its download may have failed",
    (LFS_POINTER,): "a Git LFS pointer, so fetch the content with `git lfs pull`",
}


class Piece(NamedTuple):
    text: bytes
    line: int  # of the file, from 1, at which it begins
    is_last: bool = False

    def line_at(self, offset: int) -> int:
        return self.line + (self.text.count(b"\n", 0, offset) or self.text.count(b"\r", 0, offset))


def unpacked(file: File, size: int) -> Iterator[bytes]:
    """The decompressed bytes, `size` at a time."""

    def contents() -> Iterator[bytes]:
        codec = None if file.codec == "xz" else file.codec  # pyarrow has no xz
        buffer = min(file.size, size if file.location.local else min(64 * size, 4 << 20))
        with file.location.filesystem.open_input_stream(file.location.path, codec, buffer) as stream:
            source = lzma.LZMAFile(stream) if file.codec == "xz" else stream  # noqa: SIM115
            try:
                yield from iter(lambda: source.read(size), b"")
            except (EOFError, lzma.LZMAError) as error:
                raise pa.ArrowInvalid(error) from None

    return resuming(file, contents)


def decoded(file: File, size: int, encoding: str = "utf-8", skip: int = 0) -> Iterator[str]:
    """The text of each `size` bytes, without a byte-order mark and the `skip` characters after it."""
    contents, line = unpacked(file, size), 1
    start = next(contents, b"")
    if what := next((what for marks, what in _NOT_TEXT.items() if start.startswith(marks)), None):
        raise InputError(f"{file} is not a text table: it is {what}")
    texts = codecs.iterdecode(chain([start], contents), encoding)
    try:
        first = next(texts, "").removeprefix("\ufeff")
        if "\0" in first[:4] or first.startswith(codecs.BOM_UTF8.decode(encoding, "replace")):
            raise UnicodeError  # UTF-16, or UTF-8 that says so, which an encoding of single bytes would garble
        for text in chain([first], texts):
            yield text[skip:]
            line, skip = line + text.count("\n"), max(0, skip - len(text))
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        fix = "save it as UTF-8, or set data.csv.encoding, to utf-16 or, for CSV, to another such as cp1252"
        raise InputError(f"{file}: line {line} is not {encoding} text; {fix}") from None


def pieces(
    texts: Iterator[str], file: File, longest: int, line: int = 1, end_of: Callable[[Piece], int] | None = None
) -> Iterator[Piece]:
    """Whole lines, not all blank. If a row may span several, `end_of` finds where the last whole row ends."""
    rest = b""
    for text in chain(filter(None, texts), [""]):
        rest += text.encode() or b"\n"
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1  # a last "\r" may be half of a line's end
        if end_of is not None:
            end = end_of(Piece(rest[:end], line, is_last=not text))
        if (piece := Piece(rest[:end], line)).text.strip():
            yield piece
        line, rest = piece.line_at(end), rest[end:]
        if len(rest) > longest:
            fix = "look for a quote that is never closed, or raise data.memory"
            raise InputError(f"{file}: the row at line {line} is longer than {longest:,} bytes; {fix}")
