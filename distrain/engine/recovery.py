"""Rung 3 of `recover`: states known to be sound, a probe of the present weights, and the way back."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from distrain.data.source import Source
from distrain.engine.host_copy import HostCopy
from distrain.engine.learner import Learner, Turn
from distrain.engine.results import Results, to_host
from distrain.engine.saving import Saver
from distrain.engine.team import Team
from distrain.errors import InputError
from distrain.plan import MicroBatch, Step, deal
from distrain.runs import checkpoints
from distrain.runs.attempt import Attempt
from distrain.task import Context


@dataclass
class Point:
    """Weights after `step` steps that went on to take the next with no alarm, each turn's loss within its limit.

    A snapshot has `memory` on every worker, and worker 0 alone fills it with `tree`. A restart loses both.
    """

    step: int
    limits: dict[str, float]
    memory: HostCopy | None = None
    tree: Any = None


class Recovery:
    """Keeps the last two snapshots, and knows the last two checkpoints that proved sound."""

    def __init__(self, attempt: Attempt, team: Team, learner: Learner, source: Source, saver: Saver) -> None:
        self._saver = saver
        self._attempt, self._team, self._learner, self._source = attempt, team, learner, source
        spike = attempt.config.spike
        self.rolls_back, self._every = spike.rolls_back, spike.snapshot_every
        self._first = learner.turns[0].guard.rule.warmup
        self._snapshots: list[Point] = []
        self._memories = (HostCopy(), HostCopy())
        self._proven: list[Point] = []
        self._just_saved: int | None = None

    @property
    def good_checkpoint(self) -> int | None:
        return self._proven[-1].step if self._proven else None

    def note_checkpoint(self, step: int) -> None:
        self._just_saved = step

    def wants_snapshot(self, step: Step) -> bool:
        return self.rolls_back and (step.index >= self._next_snapshot() or self._has_gained_a_limit(step))

    def note_calm(self, step: Step) -> None:
        """The first turn raised no alarm. If a snapshot is wanted, the weights are still those that were judged."""
        due = self.wants_snapshot(step)
        if not due and self._just_saved != step.index:
            return
        turns = self._learner.turns
        # Weights on probation must not push out the older point, which is what a relapse goes back to.
        if any(turn.guard.streak or turn.guard.on_probation(step.index) for turn in turns):
            return
        limits = {turn.name: turn.guard.rule.loss_limit(step.rows) for turn in turns}
        if self._just_saved == step.index:
            self._proven = [*self._proven[-1:], Point(step.index, limits)]
        if due:
            self._snapshots = self._snapshots[-1:]
            memory = next(each for each in self._memories if all(each is not kept.memory for kept in self._snapshots))
            tree = self._copy_into(memory) if self._team.leads else None
            self._snapshots.append(Point(step.index, limits, memory, tree))

    def _copy_into(self, memory: HostCopy) -> Any:
        state = self._learner.state()
        for other in self._memories:  # so that a host with too little memory for both shows at the first
            if other is not memory and other.is_empty:
                other.make_room(state)
        return memory.take(state)

    def _next_snapshot(self) -> int:
        """The first when the rule's warm-up ends; then at multiples of the spacing, at least half of it apart."""
        if not self._snapshots:
            return self._first
        return (self._snapshots[-1].step + 3 * self._every // 2) // self._every * self._every

    def _has_gained_a_limit(self, step: Step) -> bool:
        """After skips in the warm-up, as fp16 has, the first snapshot has no limit yet, and any finite probe passes."""
        return bool(self._snapshots) and any(
            math.isinf(self._snapshots[-1].limits[turn.name]) and math.isfinite(turn.guard.rule.loss_limit(step.rows))
            for turn in self._learner.turns
        )

    def note_alarm(self, step: Step) -> None:
        """A later turn may find fault with weights that the first turn of the same step vouched for."""
        self._snapshots = [point for point in self._snapshots if point.step != step.index]
        self._proven = [point for point in self._proven if point.step != step.index]

    def is_damaged(self, turn: Turn, ctx_at: Callable[[Step, Turn], Context]) -> bool | None:
        """Runs a batch that sound weights took calmly through the present ones. None if there is no such batch.

        A snapshot that a restart lost still gives its batch and limit, so the answer is the unbroken run's.
        """
        if not (points := self._snapshots or self._proven):
            return None
        step = self._attempt.plan.step(points[-1].step)
        share = deal(step, self._attempt.micro_batch_size, self._team.rank, self._team.size)
        ctx, totals = ctx_at(step, turn), torch.zeros(2, dtype=torch.float64)
        with contextlib.closing(self._source.read(share)) as batches:
            for where, batch in zip(share, batches, strict=True):
                totals += self._measure(turn, batch, where, ctx)
        self._learner.buffers.restore()
        totals = totals.to(self._team.device)
        if self._team.size > 1:
            dist.all_reduce(totals)
        mean = float(totals[0] / totals[1])
        return not (math.isfinite(mean) and turn.guard.rule.within(mean, points[-1].limits[turn.name]))

    def _measure(self, turn: Turn, batch: Any, where: MicroBatch, ctx: Context) -> torch.Tensor:
        """A loss sum and count. Gradients stay on, as a loss may use them, and the graph goes with this call."""
        loss = self._learner.forward(batch, where, ctx, Results(self._attempt.config.task.name), turn.number)
        value, count = to_host([loss.value, loss.count])
        return torch.tensor([value * loss.weight, count], dtype=torch.float64)

    def roll_back(self, further: bool) -> int | None:
        """To the newest point or, if `further`, the one before. Returns its step; None if nothing could be loaded."""
        held = [point for point in self._snapshots if point.memory]
        stand_ins = [point for point in self._proven if not held or point.step < held[0].step]
        points = [*stand_ins, *held][-2:]
        for point in points if further else reversed(points):
            if state := self._team.share(self._load(point) if self._team.leads else None):
                self._learner.rewind(*state)
                self._snapshots = [each for each in self._snapshots if each.step <= point.step]
                if not point.memory:  # otherwise a later checkpoint may be the only good one on storage
                    self._proven = [each for each in self._proven if each.step <= point.step]
                return point.step
        return None

    def count_rollback(self, step: Step) -> bool:
        """It took every optimizer back, so it counts for them all. Returns whether the budget is now spent."""
        spent = [turn.guard.count_rollback(step.index) for turn in self._learner.turns]
        return any(spent)

    def _load(self, point: Point) -> Any:
        if point.memory:
            point.memory.wait()
            return point.tree
        self._saver.wait_for_commit()  # or the way back would depend on how fast the storage is
        for checkpoint in reversed(checkpoints.committed(self._attempt.folder)):
            if checkpoint.step == point.step:
                try:
                    return checkpoint.load(checkpoints.WEIGHTS), checkpoint.load(checkpoints.TRAINING)
                except (InputError, FileNotFoundError):  # damaged, or pruned just now
                    continue
        return None

    def state(self) -> dict[str, Any]:
        lists = {"snapshots": self._snapshots, "proven": self._proven}
        return {name: [[point.step, point.limits] for point in points] for name, points in lists.items()}

    def restore(self, state: dict[str, Any], step: int) -> None:
        self._snapshots, self._proven = ([Point(*point) for point in state[name]] for name in ("snapshots", "proven"))
        self._just_saved = step
