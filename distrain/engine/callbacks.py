"""Calls the user's callbacks, and saves their state."""

from typing import Any

from distrain.engine.learner import Learner
from distrain.engine.team import Team
from distrain.errors import InputError
from distrain.hub.messages import Pulse
from distrain.progress import Position, counters
from distrain.runs.attempt import Attempt
from distrain.runs.packing import pack, unpack
from distrain.seeding import Purpose, derive, seed_globals
from distrain.task import Callback, State

# Their order is in their seeds, so a new one goes last.
HOOKS = ("on_start", "on_epoch_start", "on_step", "on_validation", "on_epoch_end", "on_end")


class Callbacks:
    def __init__(self, attempt: Attempt, team: Team, learner: Learner, position: Position, pulse: Pulse) -> None:
        self._attempt, self._team, self._learner, self._position, self._pulse = attempt, team, learner, position, pulse
        self._frozen = {name: each for name, each in learner.task.named_parameters() if not each.requires_grad}
        self._all: list[Callback] = []
        for use in attempt.config.callbacks:
            self._all.append(use.build())
            if not isinstance(self._all[-1], Callback):
                use.place.fail(f"{use.name} is not a distrain.Callback")
        self._hooks = {
            name: [
                getattr(each, name) for each in self._all if getattr(type(each), name) is not getattr(Callback, name)
            ]
            for name in HOOKS
        }

    def call(self, hook: str, *details: Any, epoch: int | None = None) -> None:
        if not self._hooks[hook]:
            return
        attempt, team, position = self._attempt, self._team, self._position
        optimizers = {turn.name or "optimizer": turn.stepper.optimizer for turn in self._learner.turns}
        where = (position.step, position.epoch if epoch is None else epoch, counters(attempt.plan, position))
        state = State(self._learner.task, optimizers, *where, str(attempt.folder), team.rank, team.size)
        seed_globals(derive(attempt.config.seed, Purpose.CALLBACK, position.step, HOOKS.index(hook)), team.device)
        self._pulse.doing = f"in a callback's {hook}"
        for method in self._hooks[hook]:
            method(state, *details)
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise InputError(  # DDP would leave its gradient out, and the workers' weights would drift apart
                f"a callback's {hook} unfroze {thawed[0]}, but what is trained is settled at the start. Leave it "
                "unfrozen, in an optimizer group whose lr has a warm-up; or go on in a new run, with init_from"
            )

    def state(self) -> list[Any]:
        return [pack(each.state_dict(), f"{type(each).__name__}.state_dict()") for each in self._all]

    def restore(self, states: list[Any]) -> None:
        for each, state in zip(self._all, states, strict=True):
            each.load_state_dict(unpack(state))
