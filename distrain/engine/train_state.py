"""A model with all that trains it: for each optimizer its spike guard and loss scale, and the EMA."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distrain.checkpoint.lazy import copy_into, read_all, read_like
from distrain.checkpoint.serialization import pack, pack_late_buffer, unpack
from distrain.checkpoint.shards import local_part, mesh_of
from distrain.checkpoint.weights import load_into, plain_name, weights_of
from distrain.engine.frozen_weights import FrozenWeights
from distrain.engine.model.model import Model
from distrain.engine.optim import named_state
from distrain.engine.optim.ema import Ema
from distrain.engine.optim.loss_scale import LossScale
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer, trained_parameters
from distrain.engine.parallel.strategy import Strategy
from distrain.runs.attempt import Attempt
from distrain.spikes.guard import Guard
from distrain.torch_internals import foreach_copy_


@dataclass
class Turn:
    """One optimizer's part in every step. The name of a lone optimizer is empty."""

    name: str
    number: int
    optimizer: ScheduledOptimizer
    guard: Guard
    scale: LossScale | None

    @property
    def prefix(self) -> str:
        return f"{self.name}/" if self.name else ""

    def state_dict(self) -> dict[str, Any]:
        scale = self.scale.state_dict() if self.scale else None
        stepper = self.optimizer.state_dict()
        stepper["optimizer"] = named_state.by_name(self.optimizer, stepper["optimizer"])
        return {"stepper": stepper, "guard": self.guard.state_dict(), "scale": scale}

    def load_state_dict(self, state: dict[str, Any], attempt: Attempt, mesh: Any) -> None:
        stepper = self._read_stepper(state["stepper"], mesh)
        self.optimizer.load_state_dict(stepper, attempt.replays_scheduler, attempt.changed_options)
        self.guard.load_state_dict(unpack(read_all(state["guard"])))
        self._load_scale(state)

    def rewind(self, state: dict[str, Any], mesh: Any) -> None:
        self.optimizer.rewind(self._read_stepper(state["stepper"], mesh))
        self.guard.rewind(unpack(read_all(state["guard"])))
        self._load_scale(state)  # damage drives it down

    def _read_stepper(self, stored: dict[str, Any], mesh: Any) -> dict[str, Any]:
        optimizer = named_state.by_number(self.optimizer, stored["optimizer"], mesh)
        return dict(read_all(stored | {"optimizer": None}), optimizer=optimizer)

    def _load_scale(self, state: dict[str, Any]) -> None:
        if state["scale"]:
            self.scale = LossScale.from_state_dict(state["scale"])


def _new_guard(attempt: Attempt) -> Guard:
    return Guard(attempt.config.spike, 1 if attempt.config.exact else attempt.workers, attempt.plan.start.step)


class TrainState(Model):
    """All that a step changes, and so all that a checkpoint or a rollback has to bring back. Its keys are stored.

    The states that it loads may have lazy tensors, of which a sharded task reads only this worker's rows.
    """

    def __init__(self, attempt: Attempt, device: torch.device, strategy: Strategy, resuming: bool = False) -> None:
        config = attempt.config
        super().__init__(config, device, strategy, resuming=resuming or attempt.checkpoint is not None)
        self.turns: list[Turn] = []
        self._trained: dict[str, nn.Parameter] = {}  # what the optimizers hold, which may be master weights
        self._names: dict[nn.Parameter, str] = {}
        in_fp16 = config.precision == "fp16" or any(each.dtype == torch.float16 for each in self.task.parameters())
        for number, (name, settings) in enumerate(config.turns.items()):
            parameters = trained_parameters(self.task, settings)
            if shared := parameters.keys() & self._trained.keys():
                settings.maker.place.fail(f"another optimizer trains {min(shared)} already; a parameter may have one")
            optimizer = ScheduledOptimizer(self.task, settings, config, parameters, attempt.curve_steps)
            self._trained |= {name: optimizer.masters.of(each) for name, each in parameters.items()}
            self._names |= {each: name for name, each in parameters.items()}
            scale = LossScale() if in_fp16 else None
            self.turns.append(Turn(name, number, optimizer, _new_guard(attempt), scale))
        self.ema = Ema(list(self._trained.values()), config.ema) if config.ema else None
        self.frozen = FrozenWeights()
        self._attempt = attempt
        self._has_two_points = any(turn.optimizer.has_modes for turn in self.turns)

    def regroup(self, attempt: Attempt) -> None:
        """It goes on among other workers, who may be more or fewer."""
        if attempt.workers != self._attempt.workers:
            for turn in self.turns:
                history, turn.guard = turn.guard.state_dict(), _new_guard(attempt)
                turn.guard.load_state_dict(history)
        self._attempt = attempt

    @contextlib.contextmanager
    def final_weights(self) -> Iterator[None]:
        """Within, the task has the weights that the run stands for: averaged, or those of an optimizer's `eval`."""
        if not (self.ema or self._has_two_points):
            yield
            return
        self._pull_masters()
        before = [each.detach().clone() for each in self._trained.values()]
        try:
            for turn in self.turns:
                turn.optimizer.set_mode(training=False)
            if self.ema:
                self._set_trained(self.ema.values)
            self._push_masters()
            yield
        finally:
            for turn in self.turns:
                turn.optimizer.set_mode(training=True)
            self._set_trained(before)  # to the bit, which an optimizer's `train` need not do
            self._push_masters()

    def _set_trained(self, values: list[torch.Tensor]) -> None:
        foreach_copy_([*map(local_part, self._trained.values())], [*map(local_part, values)])

    def _pull_masters(self) -> None:
        for turn in self.turns:
            turn.optimizer.masters.pull()

    def _push_masters(self) -> None:
        for turn in self.turns:
            turn.optimizer.masters.push()

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights that the run stands for, and the rest of what training needs. Tensors are not copied."""
        self._pull_masters()
        training: dict[str, Any] = {}
        final: list[torch.Tensor] = list(self._trained.values())
        if self.ema:
            training["average"] = {"trained": self._trained, "updates": self.ema.updates}
            final = self.ema.values
        elif self._has_two_points:
            training["trained"] = self._trained
            with self.final_weights():
                final = [each.detach().clone() for each in final]
        training["turns"] = {turn.name: turn.state_dict() for turn in self.turns}
        training |= {"objects": self.attributes.objects_state(), "modes": self.eval_mode_parts.state_dict()}
        weights, by_name = weights_of(self.task), dict(zip(self._trained, final, strict=True))
        for name, parameter in self.task.named_parameters(remove_duplicate=False):
            stand_in = by_name[self._names[parameter]] if parameter in self._names else parameter
            if stand_in is not parameter and plain_name(name) in weights:
                weights[plain_name(name)] = stand_in
        for name in weights.keys() & set(map(plain_name, self.buffers.registered_late())):
            weights[name] = pack_late_buffer(weights[name])
        return pack(weights, "the task's state_dict"), pack(training, "the optimizer's or scheduler's state")

    def common_tensors(self, weights: dict[str, Any], training: dict[str, Any]) -> list[Any]:
        """Of a `state_dict`, those that are the same on every worker, which buffers and extra state need not be."""
        names = [plain_name(name) for name, _ in self.task.named_parameters(remove_duplicate=False)]
        moments = [turn["stepper"]["optimizer"].get("state") for turn in training["turns"].values()]
        return [[weights.get(name) for name in names], training.get("average"), training.get("trained"), moments]

    def untrained_weights(self) -> dict[str, Any]:
        """The `state_dict`'s entries for the parameters that no optimizer has."""
        parameters, weights = self.task.named_parameters(remove_duplicate=False), weights_of(self.task)
        names = [plain_name(name) for name, each in parameters if each not in self._names]
        return {name: weights[name] for name in names if name in weights}

    def load_state_dict(self, weights: dict[str, Any], training: dict[str, Any], source: str) -> None:
        self._load_weights(weights, training, source)
        if "modes" in training:
            self.eval_mode_parts.load_state_dict(training["modes"])
        for turn in self.turns:
            turn.load_state_dict(training["turns"][turn.name], self._attempt, mesh_of(self.task))

    def rewind(self, weights: dict[str, Any], training: dict[str, Any]) -> None:
        """A rollback: the weights, moments and spike history of then, with the schedules of now."""
        self.buffers.forget_late()
        self._load_weights(weights, training, "a snapshot")
        for turn in self.turns:
            turn.rewind(training["turns"][turn.name], mesh_of(self.task))

    def _load_weights(self, weights: dict[str, Any], training: dict[str, Any], source: str) -> None:
        load_into(self.task, weights, source)
        objects = read_like(training.get("objects", {}), self.attributes.objects_state(), mesh_of(self.task))
        self.attributes.load_objects(objects)
        average = training.get("average") if self.ema else None
        masters = {name: weights.get(name) for each, name in self._names.items() if self._trained[name] is not each}
        self._pull_masters()
        for name, value in (average["trained"] if average else training.get("trained", masters)).items():
            if value is not None:
                copy_into(self._trained[name], value)
        self._push_masters()
        if self.ema and average:
            for name, value in zip(self._trained, self.ema.values, strict=True):
                copy_into(value, weights[name])
            self.ema.updates = average["updates"]
        elif self.ema:
            self.ema.load([parameter.detach() for parameter in self._trained.values()], 0)
