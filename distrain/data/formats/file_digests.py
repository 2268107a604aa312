"""A digest of files of any size, in bounded time."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from distrain.data.formats.files import File
from distrain.data.retries import retrying

_PIECE, _PIECES = 256 << 10, 1024


def digest_pieces(files: Sequence[File]) -> str:
    """Of all their bytes if those are at most 256MB, and otherwise of that many, in evenly spaced pieces."""
    firsts = [0, *itertools.accumulate(-(-file.size // _PIECE) for file in files)]
    count = min(firsts[-1], _PIECES)

    def digest(number: int) -> bytes:
        piece = (2 * number + 1) * firsts[-1] // (2 * count)
        index = bisect.bisect_right(firsts, piece) - 1
        return retrying(files[index], lambda: _digest(files[index], (piece - firsts[index]) * _PIECE))

    with ThreadPoolExecutor(4 if not files or files[0].location.local else 32) as pool:
        return hashlib.sha256(b"".join(pool.map(digest, range(count)))).hexdigest()[:32]


def _digest(file: File, start: int) -> bytes:
    with file.location.filesystem.open_input_file(file.location.path) as stream:
        return hashlib.sha256(stream.read_at(min(_PIECE, file.size - start), start)).digest()
