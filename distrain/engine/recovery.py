"""Rung 3 of `recover`: states known to be sound, a probe of the present weights, and the way back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from distrain.data.source import Source
from distrain.engine.learner import Learner, Turn
from distrain.engine.results import Results, to_host
from distrain.engine.team import Team
from distrain.engine.trees import HostCopy
from distrain.errors import InputError
from distrain.plan import Step, deal
from distrain.runs import checkpoints
from distrain.runs.attempt import Attempt
from distrain.task import Context


@dataclass
class Point:
    """Weights after `step` steps that went on to take the next with no alarm, each turn's loss within its limit.

    Worker 0 holds a snapshot's state in `tree`. Without one, the checkpoint of that step stands in.
    """

    step: int
    limits: dict[str, float]
    memory: HostCopy = field(default_factory=HostCopy)
    tree: Any = None


class Recovery:
    def __init__(self, attempt: Attempt, team: Team, learner: Learner, source: Source) -> None:
        self._attempt, self._team, self._learner, self._source = attempt, team, learner, source
        spike = attempt.config.spike
        self._every = spike.snapshot_every if spike.action == "recover" else 0
        self._snapshots: list[Point] = []
        self._proven: list[Point] = []
        self._last_snapshot: int | None = None
        self._just_saved: int | None = None

    @property
    def good_checkpoint(self) -> int | None:
        return self._proven[-1].step if self._proven else None

    def note_checkpoint(self, step: int) -> None:
        self._just_saved = step

    def note_calm(self, step: Step) -> None:
        """The first turn raised no alarm, and has not yet updated: the weights are still those that were judged."""
        due = self._every and (self._last_snapshot is None or step.index >= self._last_snapshot + self._every)
        if not due and self._just_saved != step.index:
            return
        turns = self._learner.turns
        if any(turn.guard.streak for turn in turns):
            return
        limits = {turn.name: turn.guard.rule.loss_limit(step.rows) for turn in turns}
        if self._just_saved == step.index:
            self._proven = [*self._proven[-1:], Point(step.index, limits)]
        if due and min(limits.values()) < math.inf:
            memory = self._snapshots.pop(0).memory if len(self._snapshots) == 2 else HostCopy()
            tree = memory.take(self._learner.state()) if self._team.leads else None
            self._snapshots.append(Point(step.index, limits, memory, tree))
            self._last_snapshot = step.index

    def _points(self) -> list[Point]:
        """Oldest first. Checkpoints make up for the snapshots that a restart lost."""
        oldest = self._snapshots[0].step if self._snapshots else math.inf
        return [*(point for point in self._proven if point.step < oldest), *self._snapshots][-2:]

    def is_damaged(self, turn: Turn, ctx_at: Callable[[Step, Turn], Context]) -> bool | None:
        """Runs a batch that sound weights took calmly through the present ones. None if there is no such batch."""
        if not (points := self._points()):
            return None
        step, size = self._attempt.plan.step(points[-1].step), self._attempt.micro_batch_size
        ctx = ctx_at(step, turn)
        share, results = deal(step, size, self._team.rank, self._team.size), Results(type(self._learner.task).__name__)
        totals = torch.zeros(2, dtype=torch.float64)
        for where, batch in zip(share, self._source.read(share), strict=True):
            loss = results.take(self._learner.forward(batch, where, ctx, turn.number), where.rows)
            value, count = to_host([loss.value, loss.count])
            totals += torch.tensor([value * loss.weight, count], dtype=torch.float64)
        self._learner.buffers.restore()
        totals = totals.to(self._team.device)
        if self._team.size > 1:
            dist.all_reduce(totals)
        mean = float(totals[0] / totals[1])
        return not math.isfinite(mean) or mean > points[-1].limits[turn.name]

    def roll_back(self, further: bool) -> int | None:
        """To the newest point or, if `further`, the one before. Returns its step; None if nothing could be loaded."""
        points = self._points()
        for point in points if further else reversed(points):
            if state := self._team.share(self._load(point) if self._team.leads else None):
                self._learner.rewind(*state)
                self._snapshots = [each for each in self._snapshots if each.step <= point.step]
                self._proven = [each for each in self._proven if each.step <= point.step]
                return point.step
        return None

    def _load(self, point: Point) -> Any:
        if point.tree is not None:
            return point.tree
        for checkpoint in reversed(checkpoints.committed(self._attempt.folder)):
            if checkpoint.step == point.step:
                try:
                    return checkpoint.load(checkpoints.WEIGHTS), checkpoint.load(checkpoints.TRAINING)
                except (InputError, FileNotFoundError):  # damaged, or pruned just now
                    continue
        return None

    def state(self) -> dict[str, Any]:
        return {"last_snapshot": self._last_snapshot, "proven": [[point.step, point.limits] for point in self._proven]}

    def restore(self, state: dict[str, Any], step: int) -> None:
        self._last_snapshot, self._just_saved = state["last_snapshot"], step
        self._proven = [Point(*point) for point in state["proven"]]
