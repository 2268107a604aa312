"""Sees that all workers gather the same blocks in a training pass. Otherwise they would get each other's weights."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.errors import InputError

PATIENCE_SECONDS = 60.0
BACKWARD, NO_BACKWARD, END = -1, -2, -3


class BlockOrder:
    """A pass that follows the last one costs nothing. A worker that departs from it first asks if all the others do.

    If they do not, they are waiting for its shard of another block, and it hears nothing.
    """

    def __init__(self, names: list[str], group: Any) -> None:
        self._names = dict(enumerate([*names, *(f"the backward pass of {name}" for name in names)]))
        self._names |= {BACKWARD: "the backward pass", NO_BACKWARD: "no backward pass", END: "the end of the pass"}
        self._group, self._blocks = group, len(names)
        self._expected: list[int] = []
        self._seen: list[int] = []
        self._has_departed = False

    def begin(self) -> None:
        self._seen, self._has_departed = [], False

    def before(self, block: int) -> None:
        place = len(self._seen)
        self._seen.append(block)
        if self._has_departed or self._expected[place : place + 1] != [block]:
            self._compare(place, block)
            self._has_departed = True

    def before_backward_of(self, block: int) -> None:
        """A backward pass leaves out a block whose output the loss did not use."""
        self.before(self._blocks + block)

    def end(self, last: int = END) -> None:
        self.before(last)
        self._expected = self._seen

    def forget(self) -> None:
        """All compare their next pass, so that one which differs is refused at once."""
        self._expected = []

    def _compare(self, place: int, block: int) -> None:
        own = torch.tensor([place, block])
        found = [torch.empty_like(own) for _ in range(self._group.size())]
        work = dist.all_gather(found, own, self._group, async_op=True)
        if self._has_departed or not self._expected:  # all are known to be asking
            work.wait()
        else:
            try:
                work.wait(timedelta(seconds=PATIENCE_SECONDS))
            except RuntimeError:
                if work.is_completed():  # a worker was lost
                    raise
                raise self._refusal(block, self._expected[place]) from None
        if other := next((each.tolist() for each in found if not each.equal(own)), None):
            raise self._refusal(block, other[1])

    def _refusal(self, own: int, other: int) -> InputError:
        return InputError(
            f"shard: the workers' blocks differ: one went on to {self._names[own]}, and another to "
            f"{self._names[other]}. Every micro-batch must run the same blocks in the same order and use their "
            "outputs, even one with nothing to learn. Name other blocks, so that the choice lies within one or "
            "outside all, or decide it by ctx.step"
        )
