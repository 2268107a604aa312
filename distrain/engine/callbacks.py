"""Calls the user's callbacks, and saves their state."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from distrain.checkpoint.serialization import NothingToLoadInto, pack, unpack_into
from distrain.config.objects.copies import counterparts
from distrain.engine.deferred_errors import DeferredErrors
from distrain.engine.model.model import Model
from distrain.engine.parallel.world import World
from distrain.engine.rollback.callback_edits import CallbackEdits
from distrain.engine.train_state import TrainState
from distrain.errors import InputError
from distrain.hub.messages import Heartbeat
from distrain.runs.attempt import Attempt
from distrain.schedule.progress import Position, counters
from distrain.seeding import Purpose, derive, seed_globals
from distrain.task import Callback, State
from distrain.torch_internals import collectives_begun, noting_group_use
from distrain.trees import has_plain_storage, map_tensors

# Their order is in their seeds, so a new one goes last.
HOOKS = ("on_start", "on_epoch_start", "on_step", "on_validation", "on_epoch_end", "on_end")


@dataclass
class Call:
    """A hook at one step. The first `done` callbacks have had it.

    Of a validation, `totals` are each set's name and totals so far, and `scored_by` the callbacks that added to them.
    """

    hook: str
    step: int
    details: list[Any]
    done: int
    totals: list[list[Any]] = field(default_factory=list)
    scored_by: list[int] = field(default_factory=list)


class Callbacks:
    """The run's callbacks, in order.

    After an exception, the run is saved with a note of how far the hook got, and a resumed run goes on there.
    Those that are `kept` from an earlier group of workers have been started. The last call is `unconfirmed` until this
    worker has heard that all the others were through it, and `has_communicated` says whether it called a collective.
    """

    def __init__(
        self,
        attempt: Attempt,
        world: World,
        state: Model,
        position: Position,
        heartbeat: Heartbeat,
        errors: DeferredErrors,
        edits: CallbackEdits,
        kept: list[Callback] | None = None,
    ) -> None:
        self._attempt, self._world, self._state = attempt, world, state
        self._position, self._heartbeat = position, heartbeat
        self._errors, self._edits, self._modules = errors, edits, list(state.task.modules())
        self._saved_states: dict[int, Any] = {}
        # In place of the present ones, of callbacks whose call will be repeated.
        self.states_to_save: dict[int, Any] = {}
        self.last_call: Call | None = None
        self.unfinished: Call | None = None
        self.unconfirmed: Call | None = None
        self.has_communicated = self.is_bound = self.was_cut_short = False
        self._waiting_states: dict[int, Any] = {}
        self._frozen = {name: each for name, each in state.task.named_parameters() if not each.requires_grad}
        self._are_started = kept is not None
        with self._setting_up():
            self.all = self._build() if kept is None else kept
        self._overriding = {
            name: [i for i, each in enumerate(self.all) if getattr(type(each), name) is not getattr(Callback, name)]
            for name in (*HOOKS, "state_dict")
        }
        self.stateful = self._overriding["state_dict"]

    def _build(self) -> list[Callback]:
        task, built = self._attempt.config.task, []
        # For a callback that holds the model.
        live_parts = counterparts(task.load(), self._state.task) if task.given else {}
        for use in self._attempt.config.callbacks:
            built.append(use.given(live_parts) if use.given else use.build())
            if not isinstance(built[-1], Callback):
                use.place.fail(f"{use.name} is not a distrain.Callback")
        return built

    def _setting_up(self) -> contextlib.AbstractContextManager[None]:
        """Callbacks that use the process group here are bound to it."""
        return noting_group_use(lambda: setattr(self, "is_bound", True))

    def having(self, hook: str) -> list[int]:
        return self._overriding[hook]

    def have(self, hook: str) -> bool:
        return bool(self._overriding[hook])

    def was_interrupted_in(self, hook: str) -> Call | None:
        """The call of this hook, at the present step, that raised before the restart."""
        call = self.unfinished
        return call if call and (call.hook, call.step) == (hook, self._position.step) else None

    def was_called(self, hook: str) -> bool:
        """Whether the last hook was this one, at the present step, and some callback is through it."""
        call = self.unfinished or self.last_call
        return call is not None and (call.hook, call.step) == (hook, self._position.step) and call.done > 0

    def start(self) -> None:
        with self._setting_up():
            self.call("on_start")
        if not self._errors.holds_one:
            self._load_waiting_states()

    def start_alone(self) -> bool:
        """On a worker that joins others who have started theirs. Returns whether any has an `on_start`."""
        if self._are_started:
            return False
        state = self._prepare("on_start")
        with self._setting_up():
            for number in self._overriding["on_start"]:
                self._call_one(self.all[number].on_start, state, ())
        self._load_waiting_states()
        return self.have("on_start")

    def _load_waiting_states(self) -> None:
        while self._waiting_states:
            number, state = self._waiting_states.popitem()
            self._load(self.all[number], state)

    def call_alone(self, number: int, hook: str, details: list[Any]) -> None:
        """A hook that the other workers have had, at the present step."""
        epoch = self._attempt.plan.step(self._position.step).epoch if hook == "on_epoch_start" else None
        self._call_one(getattr(self.all[number], hook), self._prepare(hook, epoch), tuple(details))

    def expect(self, hook: str, *details: Any) -> None:
        """This hook is due, but a collective comes first."""
        self.unfinished = Call(hook, self._position.step, list(details), 0)

    def call(self, hook: str, *details: Any, epoch: int | None = None) -> None:
        if not self._overriding[hook]:
            return
        state, call = self._prepare(hook, epoch), self.begin(hook, *details)
        with self._edits.watching(self._position.step), self._errors.caught():
            with self._state.lending(), self._noting_collectives(call):
                for number in self.still_due(call):
                    self._call_one(getattr(self.all[number], hook), state, details)
                    call.done = number + 1
            self._check_frozen(hook)

    @contextlib.contextmanager
    def _noting_collectives(self, call: Call) -> Iterator[None]:
        if not (self._world.fence and self.still_due(call)):
            yield
            return
        before, self.was_cut_short = collectives_begun(), True
        yield
        self.unconfirmed, self.has_communicated = call, collectives_begun() != before
        if self.has_communicated:
            self._world.check()
        self.was_cut_short = False

    def begin(self, hook: str, *details: Any) -> Call:
        """A new call, or the one that raised before the restart."""
        earlier = None
        if hook != "on_start":
            earlier, self.unfinished = self.was_interrupted_in(hook), None
        self.last_call = earlier or Call(hook, self._position.step, list(details), 0)
        return self.last_call

    def still_due(self, call: Call) -> list[int]:
        return [number for number in self._overriding[call.hook] if number >= call.done]

    def name_of(self, number: int, hook: str) -> str:
        return f"{type(self.all[number]).__name__}.{hook}"

    def call_on_validation(
        self, number: int, metrics: dict[str, float], batches: Callable[[str | None, bool], Iterator[Any]]
    ) -> Any:
        """What one callback returns. Each is seeded anew, so that it draws the same when it is resumed."""
        state = replace(self._prepare("on_validation"), _batches=batches)
        with self._edits.watching(self._position.step), self._state.lending():
            result = self._call_one(self.all[number].on_validation, state, (metrics,))
        self._check_frozen("on_validation")
        return result

    def _prepare(self, hook: str, epoch: int | None = None) -> State:
        """Seeds the generators for this hook, and returns what it is shown."""
        attempt, world, position = self._attempt, self._world, self._position
        turns = self._state.turns if isinstance(self._state, TrainState) else []
        optimizers = {turn.name or "optimizer": turn.optimizer.inner for turn in turns}
        where = (position.step, position.epoch if epoch is None else epoch, counters(attempt.plan, position))
        seed_globals(derive(attempt.config.seed, Purpose.CALLBACK, position.step, HOOKS.index(hook)), world.device)
        self._heartbeat.doing = f"in a callback's {hook}"
        return State(self._state.task, optimizers, *where, str(attempt.folder), world.rank, world.size)

    def _call_one(self, method: Callable[..., Any], state: State, details: tuple[Any, ...]) -> Any:
        modes = [module.training for module in self._modules]
        try:
            return method(state, *details)
        except BaseException:  # it may not have got as far as undoing an `eval`
            for module, training in zip(self._modules, modes, strict=True):
                module.training = training
            raise

    def _check_frozen(self, hook: str) -> None:
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise InputError(  # DDP would leave its gradient out, and the workers' weights would drift apart
                f"a callback's {hook} unfroze {thawed[0]}, but what is trained is settled at the start. Leave it "
                "unfrozen, in an optimizer group whose lr has a warm-up; or go on in a new run, with init_from"
            )

    def state_dict(self) -> list[Any]:
        """One that can no longer give its state fails the run, but is first saved with the last that it gave."""
        for number in range(len(self.all)):
            try:
                self._saved_states[number] = self.packed_state(number)
            except Exception as error:
                if number not in self._saved_states:
                    raise
                self._errors.hold(error)
        return list((self._saved_states | self.states_to_save).values())

    def packed_state(self, number: int) -> Any:
        return pack(self.all[number].state_dict(), self.name_of(number, "state_dict()"))

    def look_at_model(self) -> tuple[torch.Tensor, str]:
        """Enough of the weights and the optimizers' options to tell whether a callback has changed them."""
        turns = self._state.turns if isinstance(self._state, TrainState) else []
        groups = (group for turn in turns for group in turn.optimizer.inner.param_groups)
        return self._edits.sample(), repr([group | {"params": None} for group in groups])

    def copy_of_state(self, number: int) -> dict[int, Any]:
        """For `states_to_save`. It is empty if the state cannot be saved, which the next checkpoint will say."""
        is_asked = self._world.is_rank_zero or self._state.is_sharded  # by a checkpoint
        if not (is_asked or self._world.fence):
            return {}
        try:
            state = self.packed_state(number)
        except Exception:
            return {}
        return {number: map_tensors(state, lambda each: each.to("cpu", copy=True) if has_plain_storage(each) else each)}

    def load_state_dict(self, states: list[Any]) -> None:
        for number, state in zip(range(len(self.all)), states, strict=True):
            self.load_state_of(number, state)

    def load_state_of(self, number: int, state: Any) -> None:
        try:
            self._load(self.all[number], state)
        except NothingToLoadInto:  # such as an average of the task, which only on_start can make
            self._waiting_states[number] = state

    def _load(self, callback: Callback, state: Any) -> None:
        where = f"{type(callback).__name__}.state_dict()"
        callback.load_state_dict(unpack_into(callback.state_dict(), state, where))
