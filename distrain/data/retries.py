"""Waits out storage errors that pass, and names the file for those that do not."""

import errno
import logging
import time
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import TypeVar

import pyarrow as pa

from distrain.errors import InputError, RunFailed

T = TypeVar("T")

PAUSES = (0.1, 0.5, 2.0, 8.0, 20.0)
_REFUSED = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_REFUSALS = ("ACCESS_DENIED", "INVALID_ACCESS_KEY", "SIGNATURE_DOES_NOT", "NO_SUCH_", "PERMISSION_DENIED")
# pyarrow 27 raises a bare OSError both for damaged bytes and for a store's failure: only the words differ.
_STORE_WORDS = ("aws error", "google::cloud", "azure", "hdfs", "curl", "timed out", "timeout", "connection")


def retrying(where: object, action: Callable[[], T]) -> T:
    """Run `action`, which reads from `where` and can be repeated."""
    for pause in (*PAUSES, None):
        try:
            return action()
        except MemoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            if not _may_pass(error):
                raise InputError(f"{where} cannot be read: {str(error).strip()}") from None
            if pause is None:
                raise RunFailed(f"{where} could not be read in {len(PAUSES) + 1} tries: {error}") from None
            logging.getLogger("distrain").warning("reading %s failed (%s); trying again in %g s", where, error, pause)
            time.sleep(pause)
    raise AssertionError("unreachable")


def resuming(where: object, start: Callable[[], Iterator[T]]) -> Generator[T, None, None]:
    """The items of `start()`, none of which is None. After a storage error it starts again, and skips those given."""
    done = 0
    stream: Iterator[T] | None = None

    def advance() -> T | None:
        nonlocal stream
        current, stream = stream or islice(start(), done, None), None
        item, stream = next(current, None), current
        return item

    while (item := retrying(where, advance)) is not None:
        done += 1
        yield item


def _may_pass(error: Exception) -> bool:
    if not isinstance(error, OSError) or any(word in str(error) for word in _REFUSALS):
        return False
    if error.errno is not None:
        return error.errno not in _REFUSED
    return isinstance(error, ConnectionError | TimeoutError) or any(word in str(error).lower() for word in _STORE_WORDS)
