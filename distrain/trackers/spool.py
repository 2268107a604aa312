"""A nameless local file through which a run hands records to its feeders.

Unlike a pipe it never blocks the writer, and a feeder whose tracker has failed can read it again from the start.

Feeders cannot follow metrics.jsonl instead. It has no clock times, which trackers store with each point. The hub may
write it from another host, and on an object store its lines arrive only every 15 seconds.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

POLL_SECONDS = 0.05
BLOCK = 256 << 10


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()

    def append(self, record: dict[str, Any]) -> None:
        content = json.dumps(record).encode() + b"\n"
        while content:
            content = content[self._file.write(content) :]

    def close(self) -> None:
        self._file.close()


def follow(descriptor: int) -> Iterator[list[dict[str, Any]]]:
    """The records from the first on, in batches, for ever. While none come, the batches are empty."""
    offset, rest = 0, b""
    while True:
        block = os.pread(descriptor, BLOCK, offset)  # all the processes share the descriptor's own offset
        offset += len(block)
        *lines, rest = (rest + block).split(b"\n")
        yield [json.loads(line) for line in lines]
        if not block:
            time.sleep(POLL_SECONDS)


def is_complete(descriptor: int) -> bool:
    """Whether the record that ends an attempt has been written."""
    size = os.fstat(descriptor).st_size
    return b'\n{"end": ' in os.pread(descriptor, 64, max(size - 64, 0))
