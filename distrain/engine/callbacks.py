"""Calls the user's callbacks, and saves their state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrain.checkpoint.serialization import NothingToLoadInto, pack, unpack_into
from distrain.config.objects.copies import counterparts
from distrain.engine.deferred_errors import DeferredErrors
from distrain.engine.parallel.world import World
from distrain.engine.rollback.callback_edits import CallbackEdits
from distrain.engine.train_state import TrainState
from distrain.errors import InputError
from distrain.hub.messages import Heartbeat
from distrain.runs.attempt import Attempt
from distrain.schedule.progress import Position, counters
from distrain.seeding import Purpose, derive, seed_globals
from distrain.task import Callback, State

# Their order is in their seeds, so a new one goes last.
HOOKS = ("on_start", "on_epoch_start", "on_step", "on_validation", "on_epoch_end", "on_end")


@dataclass
class Call:
    """A hook at one step. The first `done` callbacks have had it."""

    hook: str
    step: int
    details: list[Any]
    done: int


class Callbacks:
    """The run's callbacks, in order.

    After an exception, the run is saved with a note of how far the hook got, and a resumed run goes on there.
    """

    def __init__(
        self,
        attempt: Attempt,
        world: World,
        state: TrainState,
        position: Position,
        heartbeat: Heartbeat,
        errors: DeferredErrors,
        edits: CallbackEdits,
    ) -> None:
        self._attempt, self._world, self._state = attempt, world, state
        self._position, self._heartbeat = position, heartbeat
        self._errors, self._edits, self._modules = errors, edits, list(state.task.modules())
        self._saved_states: dict[int, Any] = {}
        self.last_call: Call | None = None
        self.unfinished: Call | None = None
        self._waiting_states: dict[int, Any] = {}
        self._frozen = {name: each for name, each in state.task.named_parameters() if not each.requires_grad}
        self._all: list[Callback] = []
        task = attempt.config.task
        live_parts = counterparts(task.load(), state.task) if task.given else {}  # for a callback that holds the model
        for use in attempt.config.callbacks:
            self._all.append(use.given(live_parts) if use.given else use.build())
            if not isinstance(self._all[-1], Callback):
                use.place.fail(f"{use.name} is not a distrain.Callback")
        self._overriding = {
            name: [i for i, each in enumerate(self._all) if getattr(type(each), name) is not getattr(Callback, name)]
            for name in HOOKS
        }

    def have(self, hook: str) -> bool:
        return bool(self._overriding[hook])

    def was_interrupted_in(self, hook: str) -> Call | None:
        """The call of this hook, at the present step, that raised before the restart."""
        call = self.unfinished
        return call if call and (call.hook, call.step) == (hook, self._position.step) else None

    def start(self) -> None:
        self.call("on_start")
        if not self._errors.holds_one:
            for number, state in self._waiting_states.items():
                self._load(self._all[number], state)

    def call(self, hook: str, *details: Any, epoch: int | None = None) -> None:
        if not self._overriding[hook]:
            return
        attempt, world, position = self._attempt, self._world, self._position
        optimizers = {turn.name or "optimizer": turn.optimizer.inner for turn in self._state.turns}
        where = (position.step, position.epoch if epoch is None else epoch, counters(attempt.plan, position))
        state = State(self._state.task, optimizers, *where, str(attempt.folder), world.rank, world.size)
        seed_globals(derive(attempt.config.seed, Purpose.CALLBACK, position.step, HOOKS.index(hook)), world.device)
        self._heartbeat.doing = f"in a callback's {hook}"
        call = self.last_call = Call(hook, position.step, list(details), self._done_before(hook))
        with self._edits.watching(position.step), self._errors.caught():
            for number in self._overriding[hook]:
                if number >= call.done:
                    self._call_one(getattr(self._all[number], hook), state, details)
                    call.done = number + 1
            self._check_frozen(hook)

    def _call_one(self, method: Callable[..., None], state: State, details: tuple[Any, ...]) -> None:
        modes = [module.training for module in self._modules]
        try:
            method(state, *details)
        except BaseException:  # it may not have got as far as undoing an `eval`
            for module, training in zip(self._modules, modes, strict=True):
                module.training = training
            raise

    def _done_before(self, hook: str) -> int:
        if hook == "on_start":
            return 0
        earlier, self.unfinished = self.was_interrupted_in(hook), None
        return earlier.done if earlier else 0

    def _check_frozen(self, hook: str) -> None:
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise InputError(  # DDP would leave its gradient out, and the workers' weights would drift apart
                f"a callback's {hook} unfroze {thawed[0]}, but what is trained is settled at the start. Leave it "
                "unfrozen, in an optimizer group whose lr has a warm-up; or go on in a new run, with init_from"
            )

    def state_dict(self) -> list[Any]:
        """One that can no longer give its state fails the run, but is first saved with the last that it gave."""
        for number, callback in enumerate(self._all):
            try:
                self._saved_states[number] = pack(callback.state_dict(), f"{type(callback).__name__}.state_dict()")
            except Exception as error:
                if number not in self._saved_states:
                    raise
                self._errors.hold(error)
        return list(self._saved_states.values())

    def load_state_dict(self, states: list[Any]) -> None:
        for number, (callback, state) in enumerate(zip(self._all, states, strict=True)):
            try:
                self._load(callback, state)
            except NothingToLoadInto:  # such as an average of the task, which only on_start can make
                self._waiting_states[number] = state

    def _load(self, callback: Callback, state: Any) -> None:
        where = f"{type(callback).__name__}.state_dict()"
        callback.load_state_dict(unpack_into(callback.state_dict(), state, where))
