"""States that are known to be sound, and the way back to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distrain.checkpoint import file_names, store
from distrain.checkpoint.host_memory import free_bytes
from distrain.checkpoint.parts import Division, Part
from distrain.checkpoint.serialization import is_late_buffer
from distrain.checkpoint.staging import bytes_of
from distrain.checkpoint.store import Checkpoint
from distrain.checkpoint.weights import plain_name, weights_of
from distrain.checkpoint.writer import CheckpointWriter
from distrain.engine.parallel.world import World
from distrain.engine.rollback.callback_edits import CallbackEdits
from distrain.engine.rollback.snapshots import MAX_SNAPSHOTS, Shares, Snapshots, rejoin
from distrain.engine.rollback.weight_movement import WeightMovement
from distrain.engine.teamwork import can_spread, divide, find_damage
from distrain.engine.train_state import TrainState
from distrain.errors import InputError
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import Step
from distrain.spikes.quantile import WARMUP
from distrain.spikes.severity import FIRST_STEPS

NEAR = 4  # in spacings of the snapshots

_NO_ROOM = {
    0: "the host has no room for a snapshot, so a rollback can go back only to a checkpoint",
    1: "the host has room for one snapshot only, so damage that comes back finds no older one",
    "checkpoint": "the host has no room for a copy of the state, so training waits while each checkpoint is written",
}


State = tuple[dict[str, Any], dict[str, Any]]  # the weights, and the rest


class RollbackResult(NamedTuple):
    """What came of a rollback: the step it went back `to`, if any. It is `futile` if that state did no better."""

    to: int | None = None
    futile: bool = False


class Rollback:
    """The last two snapshots and the last two checkpoints whose weights went on to take a step with no alarm.

    Every worker knows their steps, holds its share of each snapshot, and makes the same calls. After a restart, or
    where memory is short, some of the snapshots are not held.
    """

    def __init__(self, attempt: Attempt, world: World, state: TrainState, writer: CheckpointWriter) -> None:
        self._attempt, self._world, self._state, self._writer = attempt, world, state, writer
        spike = attempt.config.spike
        self.rolls_back, self._every = spike.rolls_back, spike.snapshot_every
        guard = state.turns[0].guard
        self._early = [guard.rule.warmup]
        if guard.weighs_alarms:  # it finds grave damage in the warm-up too
            self._early = [min(guard.rule.warmup, FIRST_STEPS), min(guard.rule.warmup, WARMUP)]
        self.snapshots = Snapshots(world, writer.on_host)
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

    @property
    def has_lost_its_way_back(self) -> bool:
        """Whether the newest snapshot is not held, and no checkpoint is as new."""
        newest = self._taken[-1] if self._taken else None
        return newest is not None and newest not in self.snapshots.steps and newest > (self.good_checkpoint or -1)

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
            self._writer.wait_until_ready()  # the checkpoint's copy has the first claim on memory
            self.snapshots.keep_only(self._taken)
            self._take_snapshot(step.index)

    def _take_snapshot(self, step: int) -> None:
        world = self._world
        can_heal = world.fence and world.size > 1 and not self._state.is_sharded
        try:
            division = self._division(world)
            spreads = can_spread(division, world)
            self.snapshots.add(step, division.part(world.rank, world.size, spreads))
        except Exception as error:
            if can_heal and world.is_broken_by(error):
                self.snapshots.add_whole(step, self._division(World(world.device)).part(0, 1))
            raise
        if can_heal:
            other = (world.rank + world.size // 2) % world.size  # on another host, if there are several
            self.snapshots.add_second(step, other, division.part(other, world.size, spreads))

    def _division(self, world: World) -> Division:
        """Of the present state, but for the frozen weights, which are only named. Its keys are a stored format."""
        weights, training = self._state.state_dict()
        frozen = self._state.frozen.refresh(weights, world)
        changing = {name: value for name, value in weights.items() if name not in frozen}
        tree = {"weights": changing, "training": training, "frozen": list(frozen)}
        return Division(tree, self._state.common_tensors(changing, training))

    def _state_in(self, snapshot: Shares, keeps_own: bool = False) -> State:
        """A frozen weight that has changed since is taken from storage. If it never got there, it stays as it is."""
        tree = rejoin(snapshot, self._world, keeps_own)
        frozen, present = self._state.frozen, weights_of(self._state.task)
        weights = {name: present.get(name) for name in tree["frozen"]}
        changed = (weights.keys() - frozen.names) & frozen.stored.keys()
        if changed and not keeps_own and self._has_frozen_files():
            weights |= {name: frozen.stored[name] for name in changed}
        return tree["weights"] | weights, tree["training"]

    def _has_frozen_files(self) -> bool:
        """They go with the last checkpoint that needs them."""
        names = self._state.frozen.files
        having = [each for each in self._committed() if names.keys() <= each.manifest.files.keys()]
        return bool(having) and not find_damage(having[-1], self._world, names)

    def _next_snapshot(self) -> int:
        """The early ones; then at multiples of the spacing, at least half of it apart."""
        last = self._taken[-1] if self._taken else -1
        regular = (last + 3 * self._every // 2) // self._every * self._every
        return next((step for step in self._early if step > last), regular)

    def note_alarm(self, step: Step) -> None:
        """A later turn may find fault with weights that the first turn of the same step vouched for."""
        self._taken = [each for each in self._taken if each != step.index]
        self._proven = [each for each in self._proven if each != step.index]
        self.snapshots.keep_only(self._taken)

    def shortages(self) -> list[str]:
        """What is yet to be said about memory."""
        self._writer.wait_until_ready()
        found = [_NO_ROOM["checkpoint"]] if self._world.any(not self._writer.has_room) else []
        if self.snapshots.capacity < MAX_SNAPSHOTS:
            found.append(_NO_ROOM[self.snapshots.capacity])
        fresh = [message for message in found if message not in self._warned]
        self._warned.update(fresh)
        return fresh

    def roll_back(
        self,
        now: Step,
        further: bool,
        grave: bool,
        on_rewind: Callable[[], None],
        helps: Callable[[], bool] | None = None,
    ) -> RollbackResult:
        """Goes back to the newest sound state or, if `further`, the one before.

        It is undone unless the restored state `helps`. Only `grave` damage is worth a long way back,
        or a rollback that there is no memory to undo.
        """
        present = divide(self._division(self._world), self._world, keeps_own=True)
        copies = self._copies_that_fit(present)
        can_try = helps is not None and copies >= 2
        if not (copies and (can_try or grave)):
            return RollbackResult()
        earliest = 0 if grave else now.index - NEAR * max(self._every, WARMUP)
        found = self._load(further, earliest)
        if found is None:
            return RollbackResult()
        step, is_snapshot, state = found
        undo = self._remember(present) if can_try else None
        del present  # or the moments that are replaced would stay in memory
        on_rewind()
        self._state.rewind(*state)
        if undo and helps and not helps():
            undo()
            return RollbackResult(futile=True)
        self._taken = [each for each in self._taken if each <= step]
        self.snapshots.keep_only(self._taken)
        if not is_snapshot:  # otherwise a later checkpoint may be the only good one on storage
            self._proven = [each for each in self._proven if each <= step]
        return RollbackResult(step)

    def would_undo_an_edit(self) -> bool:
        """Whether a callback has changed the model on purpose since the newest snapshot."""
        return self._world.any(self.edits.since(max(self._taken, default=0)))

    def _copies_that_fit(self, part: Part) -> int:
        """How many more copies of their parts all workers can hold at once."""
        own = max(free_bytes(), 0) // self._writer.on_host // max(bytes_of(part.pieces), 1)
        return int(min(self._world.gather(own)))

    def _remember(self, present: Part) -> Callable[[], None]:
        copy = present._replace(pieces={name: piece.to("cpu", copy=True) for name, piece in present.pieces.items()})
        guards = [(turn.guard, turn.guard.state_dict()) for turn in self._state.turns]

        def undo() -> None:
            self._state.rewind(*self._state_in(Shares.dealt(copy, self._world), keeps_own=True))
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
        held = self.snapshots.steps
        stand_ins = [step for step in self._proven if not held or step < held[0]]
        steps = [*stand_ins, *held][-2:]
        return steps if further else steps[::-1]

    def _load(self, further: bool, earliest: int) -> tuple[int, bool, State] | None:
        for step in self._ways_back(further):
            if step < earliest:
                continue
            snapshot = self.snapshots.get(step)
            state = self._state_in(snapshot) if snapshot else self._open_checkpoint(step)
            if state and not self._world.any(not self._fits_task(state[0])):
                return step, snapshot is not None, state
        return None

    def _fits_task(self, weights: dict[str, Any]) -> bool:
        """A callback may have renamed, added or removed parameters since, as `torch.nn.utils.prune` does."""
        task = self._state.task
        buffers = {plain_name(name) for name, _ in task.named_buffers(remove_duplicate=False)}
        buffers |= {name for name, value in weights.items() if is_late_buffer(value)}
        return weights.keys() ^ weights_of(task).keys() <= buffers

    def _committed(self) -> list[Checkpoint]:
        """With the one that is being written, or the way back would depend on how fast the storage is."""
        self._writer.close()
        has_failed, found = self._world.any(self._writer.failure is not None), []
        if self._world.is_rank_zero:
            self._writer.wait_for_commit(lambda: has_failed)
            found = store.committed(self._attempt.folder)
        return list(self._world.gather(found)[0])

    def _open_checkpoint(self, step: int) -> State | None:
        for checkpoint in reversed(self._committed()):
            if checkpoint.step != step or find_damage(checkpoint, self._world):
                continue
            try:
                state = checkpoint.open(store.WEIGHTS, check=False), checkpoint.open(store.TRAINING, check=False)
            except (InputError, FileNotFoundError):  # pruned just now
                state = None
            if not self._world.any(state is None):
                return state
        return None

    def store_way_back(self, in_doubt: bool, further: bool) -> None:
        """A checkpoint of weights that are `in_doubt` takes along the snapshot that a rollback would restore.

        After an error in a callback the workers' weights may differ, and their doubts with them.
        """
        ways = self._ways_back(further) if self._world.any(in_doubt) else []
        self._to_store = ways[0] if ways else None

    def way_back(self) -> Part | None:
        """This worker's part of the snapshot that the next checkpoint takes along."""
        return self.snapshots.own_part(self._to_store)

    def state_dict(self) -> dict[str, Any]:
        return {
            "snapshots": [[step] for step in self._taken],
            "proven": [[step] for step in self._proven],
            "movement": self.movement.state_dict(),
            "edited": self.edits.state_dict(),
            "way_back": {"step": self._to_store} if self.way_back() else None,
        }

    def handover(self) -> dict[str, Any]:
        """For the next group of workers."""
        return self.state_dict() | {"just_saved": self._just_saved, "warned": sorted(self._warned)}

    def take_over(self, handover: dict[str, Any], snapshots: dict[int, Shares]) -> None:
        """A collective."""
        self._load_progress(handover)
        self._just_saved, self._warned = handover["just_saved"], set(handover["warned"])
        self.snapshots.take_over(snapshots, self._taken)

    def _load_progress(self, state: dict[str, Any]) -> None:
        self._taken, self._proven = ([point[0] for point in state[name]] for name in ("snapshots", "proven"))
        if "movement" in state:
            self.movement.load_state_dict(state["movement"])
        if "edited" in state:
            self.edits.load_state_dict(state["edited"])

    def load_state_dict(self, state: dict[str, Any], checkpoint: Checkpoint) -> None:
        self._load_progress(state)
        self._just_saved = checkpoint.step
        if "movement" not in state:
            self.movement.start_from(checkpoint.step)
        if (way_back := state.get("way_back")) and checkpoint.files_of(file_names.WAY_BACK):
            tree = checkpoint.open(file_names.WAY_BACK, check=False)
            self.snapshots.adopt(way_back["step"], Division(tree).part(self._world.rank, self._world.size))
