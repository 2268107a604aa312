"""A step, or a validation, as rounds in which each worker takes one micro-batch.

The last round may leave workers idle. Where a forward pass communicates, they cannot sit it out: each runs a filler,
which repeats one of the round's micro-batches and counts for nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from distrain.data.source import ShortBatch, Source
from distrain.engine.parallel.summons import Summons
from distrain.engine.parallel.world import World
from distrain.schedule.plan import MicroBatch, ceil_div

_UNWATCHED = contextlib.nullcontext()


class Share(NamedTuple):
    """One worker's view of some micro-batches, the `parts`. `idle` are the workers that have none in the last round.

    `to_read` is its `own`, and then its filler if it is sure to need one.
    """

    parts: list[MicroBatch]
    own: list[MicroBatch]
    to_read: list[MicroBatch]
    rounds: int
    idle: range


def share_of(parts: list[MicroBatch], world: World, in_lockstep: bool) -> Share:
    """The kth part goes to worker k mod N. Workers are `in_lockstep` if every pass is known to communicate."""
    own, rounds = parts[world.rank :: world.size], ceil_div(len(parts), world.size)
    fillers = [parts[(rounds - 1) * world.size]] if in_lockstep and len(own) < rounds else []
    return Share(parts, own, own + fillers, rounds, range(len(parts) % world.size or world.size, world.size))


class Pass(NamedTuple):
    """What a worker runs in one round."""

    batch: Any
    where: MicroBatch
    is_filler: bool = False

    @property
    def is_empty(self) -> bool:
        return isinstance(self.batch, ShortBatch) and not self.batch.rows


class Rounds:
    """One walk through a share, whose `to_read` come from `batches`. Close it, even if the walk ends early.

    `summons` is None for workers in lockstep.
    """

    def __init__(self, share: Share, batches: Iterator[Any], source: Source, world: World, summons: Summons | None):
        self.share, self.batches, self._source, self._world = share, batches, source, world
        self._call = summons.open(share.idle) if summons and share.idle else None

    def take(self, number: int) -> Pass | None:
        """This worker's pass in a round, if it has one. Rounds are taken in order."""
        share = self.share
        if number < len(share.to_read):
            found = Pass(next(self.batches), share.to_read[number], number >= len(share.own))
        elif self._call and self._call.is_summoned():
            found = self._filler(share.parts[number * self._world.size])
        else:
            return None
        if found.is_empty and self._world.size > 1:  # all its rows were dropped, and the others may count on its pass
            return next((each for each in map(self._filler, share.parts) if not each.is_empty), found)
        return found

    def _filler(self, where: MicroBatch) -> Pass:
        [batch] = self._source.read([where])
        return Pass(batch, where, is_filler=True)

    def forward_pass(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Around each round's forward pass."""
        if self._call and self._world.is_rank_zero and number == self.share.rounds - 1:
            return self._call.if_collective()
        return _UNWATCHED

    def close(self) -> None:
        if self._call and self._world.is_rank_zero:
            self._call.answer(False)
