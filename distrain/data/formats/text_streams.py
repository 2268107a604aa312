"""A text file as UTF-8 pieces that end with a whole record, whatever its compression and encoding."""

import codecs
import io
import lzma
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from distrain.data.formats.files import LFS_POINTER, File
from distrain.data.retries import retrying
from distrain.errors import InputError

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_OTHERS = {b"PK\x03\x04": "a ZIP archive or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
_OTHERS |= {b"\x1f\x8b": "compressed, so its name must end with .gz", b"PAR1\x15": "Parquet, so call it .parquet"}
_OTHERS |= dict.fromkeys(
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"), "a web page, so its download may have failed"
)
_OTHERS |= {LFS_POINTER: "a Git LFS pointer, so fetch the content with `git lfs pull`"}


class Piece(NamedTuple):
    text: bytes
    line: int  # of the file, from 1, at which it begins


class _Fetcher(io.RawIOBase):
    """Reads by position, so that a failed request can be repeated in the middle of a compressed stream."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        location, size = self._file.location, min(len(buffer), self._file.size - self._position)

        def fetch() -> bytes:
            with location.filesystem.open_input_file(location.path) as stream:
                return bytes(stream.read_at(size, self._position)) if stream.size() == self._file.size else b""

        content = retrying(self._file, fetch) if size else b""
        if len(content) != size:
            raise InputError(f"{self._file} changed while it was being read")
        buffer[:size] = content
        self._position += size
        return size


def unpacked(file: File, size: int) -> Iterator[bytes]:
    """The decompressed bytes, `size` at a time."""
    stream: Any = io.BufferedReader(_Fetcher(file), min(file.size, 1 << (18 if file.location.local else 22)))
    try:
        if file.codec:
            stream = lzma.LZMAFile(stream) if file.codec == "xz" else pa.CompressedInputStream(stream, file.codec)  # noqa: SIM115
        with stream:
            while content := stream.read(size):
                yield content
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise InputError(f"{file} is damaged, or not compressed with {file.codec}: {error}") from None


def decoded(file: File, size: int, encoding: str | None) -> Iterator[bytes]:
    """The text as UTF-8, without a byte-order mark. Such a mark overrules `encoding`."""
    decoder, line = None, 1
    for content in _and_end(unpacked(file, size)):
        decoder = decoder or codecs.getincrementaldecoder(encoding := _encoding(file, content, encoding))()
        try:
            text = decoder.decode(content, final=not content).encode()
        except UnicodeError as error:
            line += content.count(b"\n", 0, getattr(error, "start", 0))
            fix = "save it as UTF-8, or for CSV set data.csv.encoding, to cp1252 if it comes from Excel"
            raise InputError(f"{file}: line {line} is not {encoding} text; {fix}") from None
        line += text.count(b"\n")
        if text:
            yield text


def _and_end(contents: Iterator[bytes]) -> Iterator[bytes]:
    yield from contents
    yield b""


def _encoding(file: File, start: bytes, given: str | None) -> str:
    for mark, what in _OTHERS.items():
        if start.startswith(mark):
            raise InputError(f"{file} is not a text table: it is {what}")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if given is None and b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return given or "utf-8"


def count_lines(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")


def whole_records(
    texts: Iterator[bytes], line: int, boundary: Callable[[Piece, bool], int], longest: int, file: File
) -> Iterator[Piece]:
    """`boundary` gives the end of a piece's last whole record, and is told whether the file ends there."""
    rest = b""
    for text in _and_end(texts):
        rest += text or b"\n"
        if end := boundary(Piece(rest, line), not text):
            yield Piece(rest[:end], line)
            line, rest = line + count_lines(rest[:end]), rest[end:]
        if len(rest) > longest:
            raise InputError(
                f"{file}: the row at line {line} is longer than {longest:,} bytes; "
                "look for a quote that is never closed, or raise data.memory"
            )
