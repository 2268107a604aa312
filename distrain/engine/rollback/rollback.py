"""States that are known to be sound, and the way back to them."""

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from distrain.checkpoint import store
from distrain.checkpoint.host_memory import free_bytes
from distrain.checkpoint.serialization import is_late_buffer
from distrain.checkpoint.staging import bytes_of
from distrain.checkpoint.weights import plain_name, weights_of
from distrain.checkpoint.writer import CheckpointWriter
from distrain.engine.parallel.world import World
from distrain.engine.rollback.callback_edits import CallbackEdits
from distrain.engine.rollback.snapshots import MAX_SNAPSHOTS, Snapshots
from distrain.engine.rollback.weight_movement import WeightMovement
from distrain.engine.train_state import TrainState
from distrain.errors import InputError
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import Step
from distrain.spikes.quantile import WARMUP
from distrain.spikes.severity import FIRST_STEPS
from distrain.trees import map_tensors

NEAR = 4  # in spacings of the snapshots

_NO_ROOM = {
    0: "the host has no room for a snapshot, so a rollback can go back only to a checkpoint",
    1: "the host has room for one snapshot only, so damage that comes back finds no older one",
    "checkpoint": "the host has no room for a copy of the state, so training waits while each checkpoint is written",
}


class RollbackResult(NamedTuple):
    """What came of a rollback: the step it went back `to`, if any. It is `futile` if that state did no better."""

    to: int | None = None
    futile: bool = False


class Rollback:
    """The last two snapshots and the last two checkpoints whose weights went on to take a step with no alarm.

    Every worker knows their steps. Only worker 0 holds snapshots, and knows which of them it has, after a restart or
    where memory is short.
    """

    def __init__(self, attempt: Attempt, world: World, state: TrainState, writer: CheckpointWriter) -> None:
        self._attempt, self._world, self._state, self._writer = attempt, world, state, writer
        spike = attempt.config.spike
        self.rolls_back, self._every = spike.rolls_back, spike.snapshot_every
        guard = state.turns[0].guard
        self._early = [guard.rule.warmup]
        if guard.weighs_alarms:  # it finds grave damage in the warm-up too
            self._early = [min(guard.rule.warmup, FIRST_STEPS), min(guard.rule.warmup, WARMUP)]
        self._snapshots = Snapshots()
        self._taken: list[int] = []
        self._proven: list[int] = []
        self._just_saved: int | None = None
        self._to_store: int | None = None
        self._warned: set[str] = set()
        self.movement = WeightMovement(state.task)
        self.edits = CallbackEdits(state.task, world.device)

    @property
    def good_checkpoint(self) -> int | None:
        return self._proven[-1] if self._proven else None

    @property
    def newest_sound_step(self) -> int | None:
        return max([*self._taken, *self._proven], default=None)

    def note_checkpoint(self, step: int) -> None:
        self._just_saved = step

    def wants_snapshot(self, step: Step) -> bool:
        return self.rolls_back and step.index >= self._next_snapshot()

    def note_calm(self, step: Step) -> None:
        """The first turn raised no alarm. If a snapshot is wanted, the weights are still those that were judged."""
        due = self.wants_snapshot(step)
        if not due and self._just_saved != step.index:
            return
        guards = [turn.guard for turn in self._state.turns]
        # Weights on probation must not push out the older snapshot, which is what a relapse goes back to.
        if any(guard.streak or guard.is_wrecked or guard.on_probation(step.index) for guard in guards):
            return
        if self._just_saved == step.index:
            self._proven = [*self._proven[-1:], step.index]
        if due:
            self._taken = [*self._taken[1 - MAX_SNAPSHOTS :], step.index]
            self.movement.mark(step.index)
            if self._world.is_rank_zero:
                self._writer.wait_until_ready()  # the checkpoint's copy has the first claim on memory
                self._snapshots.keep_only(self._taken)
                self._snapshots.add(step.index, self._state.state_dict())

    def _next_snapshot(self) -> int:
        """The early ones; then at multiples of the spacing, at least half of it apart."""
        last = self._taken[-1] if self._taken else -1
        regular = (last + 3 * self._every // 2) // self._every * self._every
        return next((step for step in self._early if step > last), regular)

    def note_alarm(self, step: Step) -> None:
        """A later turn may find fault with weights that the first turn of the same step vouched for."""
        self._taken = [each for each in self._taken if each != step.index]
        self._proven = [each for each in self._proven if each != step.index]
        self._snapshots.keep_only(self._taken)

    def shortages(self) -> list[str]:
        """What is yet to be said about memory. Only worker 0 ever has something."""
        self._writer.wait_until_ready()
        found = [] if self._writer.has_room else [_NO_ROOM["checkpoint"]]
        if self._snapshots.capacity < MAX_SNAPSHOTS:
            found.append(_NO_ROOM[self._snapshots.capacity])
        fresh = [message for message in found if message not in self._warned]
        self._warned.update(fresh)
        return fresh

    def roll_back(
        self, now: Step, further: bool, grave: bool, helps: Callable[[], bool] | None = None
    ) -> RollbackResult:
        """Goes back to the newest sound state or, if `further`, the one before.

        It is undone unless the restored state `helps`. Only `grave` damage is worth a long way back,
        or a rollback that there is no memory to undo.
        """
        copies = self._copies_that_fit()
        can_try = helps is not None and copies >= 2
        if not (copies and (can_try or grave)):
            return RollbackResult()
        earliest = 0 if grave else now.index - NEAR * max(self._every, WARMUP)
        found = self._world.share(self._load(further, earliest) if self._world.is_rank_zero else None)
        if found is None:
            return RollbackResult()
        step, is_snapshot, state = found
        undo = self._remember_present() if can_try else None
        self._state.rewind(*state)
        if undo and helps and not helps():
            undo()
            return RollbackResult(futile=True)
        self._taken = [each for each in self._taken if each <= step]
        self._snapshots.keep_only(self._taken)
        if not is_snapshot:  # otherwise a later checkpoint may be the only good one on storage
            self._proven = [each for each in self._proven if each <= step]
        return RollbackResult(step)

    def would_undo_an_edit(self) -> bool:
        """Whether a callback has changed the model on purpose since the newest snapshot."""
        return self._world.any(self.edits.since(max(self._taken, default=0)))

    def _copies_that_fit(self) -> int:
        """How many more copies of the state every worker can hold at once."""
        own = (socket.gethostname(), free_bytes())
        shares = [own] * self._world.size
        if self._world.size > 1:
            dist.all_gather_object(shares, own)
        hosts = [host for host, _ in shares]
        least_free = min(free // hosts.count(host) for host, free in shares)
        return max(least_free, 0) // bytes_of(self._state.state_dict())

    def _remember_present(self) -> Callable[[], None]:
        state = map_tensors(self._state.state_dict(), lambda tensor: tensor.to("cpu", copy=True))
        guards = [(turn.guard, turn.guard.state_dict()) for turn in self._state.turns]

        def undo() -> None:
            self._state.rewind(*state)
            for guard, its_state in guards:  # a rewind ends the streak
                guard.load_state_dict(its_state)

        return undo

    def count_rollback(self, step: Step) -> bool:
        """It took every optimizer back, so it counts for them all. Returns whether the budget is now spent."""
        self.movement.start_from(step.index + 1)
        spent = [turn.guard.count_rollback(step.index) for turn in self._state.turns]
        return any(spent)

    def _ways_back(self, further: bool) -> list[int]:
        """Best first. Checkpoints stand in for the snapshots that are not held."""
        held = self._snapshots.steps
        stand_ins = [step for step in self._proven if not held or step < held[0]]
        steps = [*stand_ins, *held][-2:]
        return steps if further else steps[::-1]

    def _load(self, further: bool, earliest: int) -> tuple[int, bool, Any] | None:
        for step in self._ways_back(further):
            if step < earliest:
                continue
            snapshot = self._snapshots.get(step)
            if (state := snapshot or self._load_checkpoint(step)) and self._fits_task(state[0]):
                return step, snapshot is not None, state
        return None

    def _fits_task(self, weights: dict[str, Any]) -> bool:
        """A callback may have renamed, added or removed parameters since, as `torch.nn.utils.prune` does."""
        task = self._state.task
        buffers = {plain_name(name) for name, _ in task.named_buffers(remove_duplicate=False)}
        buffers |= {name for name, value in weights.items() if is_late_buffer(value)}
        return weights.keys() ^ weights_of(task).keys() <= buffers

    def _load_checkpoint(self, step: int) -> Any:
        self._writer.wait_for_commit()  # or the way back would depend on how fast the storage is
        for checkpoint in reversed(store.committed(self._attempt.folder)):
            if checkpoint.step == step:
                try:
                    weights, training = checkpoint.load(store.WEIGHTS), checkpoint.load(store.TRAINING)
                except (InputError, FileNotFoundError):  # damaged, or pruned just now
                    continue
                del training["recovery"]  # it may hold a snapshot, which need not travel
                return weights, training
        return None

    def store_way_back(self, in_doubt: bool, further: bool) -> None:
        """A checkpoint of weights that are `in_doubt` takes along the snapshot that a rollback would restore."""
        ways = self._ways_back(further) if in_doubt else []
        self._to_store = ways[0] if ways else None

    def state_dict(self) -> dict[str, Any]:
        stored = None if self._to_store is None else self._snapshots.get(self._to_store)
        return {
            "snapshots": [[step] for step in self._taken],
            "proven": [[step] for step in self._proven],
            "movement": self.movement.state_dict(),
            "edited": self.edits.state_dict(),
            "way_back": stored and {"step": self._to_store, "state": stored},
        }

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self._taken, self._proven = ([point[0] for point in state[name]] for name in ("snapshots", "proven"))
        self._just_saved = step
        if "movement" in state:
            self.movement.load_state_dict(state["movement"])
        else:
            self.movement.start_from(step)
        if "edited" in state:
            self.edits.load_state_dict(state["edited"])
        if (stored := state.get("way_back")) and self._world.is_rank_zero:
            self._snapshots.adopt(stored["step"], stored["state"])
