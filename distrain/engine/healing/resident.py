"""What a worker keeps of a run from one group of workers to the next."""

from collections.abc import Mapping
from dataclasses import dataclass

from distrain import data
from distrain.data.source import Source
from distrain.engine.healing.cannot_heal import CannotHeal
from distrain.engine.healing.cut import Cut
from distrain.engine.healing.healable_loop import HealableLoop
from distrain.engine.healing.own_state import Estate
from distrain.engine.parallel.ddp import Ddp
from distrain.engine.parallel.strategy import Strategy
from distrain.engine.parallel.world import World
from distrain.engine.rollback.snapshots import Shares
from distrain.engine.train_state import TrainState
from distrain.runs.attempt import Attempt
from distrain.task import Callback
from distrain.torch_internals import noting_group_use


@dataclass(frozen=True)
class Holding:
    """A state from which the run could go on. `generation` counts the groups, and `estate` has this worker's rank."""

    generation: int
    cut: Cut
    estate: Estate


class Resident:
    """The open data, the train state and the callbacks, as far as this worker has them.

    They are `bound` to the process group if the user's code made use of it in building them. Then they are of no use in
    another. `flaw` says why a worker that has trained has no `holding`.
    """

    def __init__(self) -> None:
        self.train: Source | None = None
        self.valid: Mapping[str | None, Source] = {}
        self.state: TrainState | None = None
        self.callbacks: list[Callback] | None = None
        self.is_bound = False
        self.holding: Holding | None = None
        self.flaw = ""
        self.snapshots: tuple[int, dict[int, Shares]] = (-1, {})  # with the generation that dealt them
        self.strategy: Strategy | None = None
        self.loop: HealableLoop | None = None

    def open_data(self, attempt: Attempt, world: World) -> Source:
        config, pin = attempt.config, world.device.type == "cuda"
        with noting_group_use(lambda: setattr(self, "is_bound", True)):
            # First, as its code may fit a vocabulary for the others.
            self.train = data.open_train(config, attempt.cache, pin=pin, start=attempt.plan.start)
            self.valid = data.open_valid(config, attempt.cache, pin=pin)
        return self.train

    def build_alone(self, attempt: Attempt, world: World) -> None:
        """With weights that are to be overwritten. Unless the user's code calls a collective, it waits for no one."""
        self.open_data(attempt, world)
        self.state = TrainState(attempt, world.device, Ddp(attempt.config, World(world.device)), resuming=True)
        self.is_bound |= self.state.is_bound

    def discard(self) -> None:
        self.train, self.valid, self.state, self.callbacks = None, {}, None, None
        self.holding, self.is_bound = None, False

    def let_go(self) -> None:
        """Of all that belongs to the group."""
        for reducer in self.strategy.reducers if self.strategy else ():
            reducer.close()
        self.loop = self.strategy = None

    def withdraw(self, generation: int) -> None:
        """Notes what it holds, once the loop has ended in any way."""
        loop = self.loop
        self.let_go()
        if not (loop and loop.has_begun):
            if loop and self.callbacks is None:  # their on_start may have changed the task, and would do so again
                self.discard()
            return
        self.callbacks, self.holding = loop.callbacks.all, None
        self.is_bound |= loop.callbacks.is_bound
        self.snapshots = (generation, loop.rollback.snapshots.shares())
        try:
            self.holding = Holding(generation, *loop.cut())
        except CannotHeal as flaw:
            self.flaw = str(flaw)
