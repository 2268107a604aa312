"""Forward passes that differ between workers in number, length and path, as in validation and `generate()`.

Before a block is gathered, the workers say which one they want. Those that want another, or have finished, lend their
shard of it all the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class Lender:
    """The protocol, on a gloo `group`, so that it does not wait for a GPU."""

    def __init__(self, blocks: Sequence[Any], group: Any) -> None:
        self._blocks, self._group, self._last = blocks, group, -1

    def before(self, block: int | None) -> None:
        """Returns when all are about to gather this block, or with None, when all have finished."""
        while True:
            wanted = torch.zeros(len(self._blocks), dtype=torch.int32)
            if block is not None:
                wanted[block] = 1
            dist.all_reduce(wanted, group=self._group)
            if not (asked := wanted.nonzero().flatten().tolist()):
                return
            # Going round the blocks brings workers that are at different ones back into step.
            self._last = next((each for each in asked if each > self._last), asked[0])
            if self._last == block:
                return
            self._blocks[self._last].unshard()
            self._blocks[self._last].reshard()
