"""All that learns, built from the config: the task, and for each optimizer its reduction, guard and loss scale."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distrain.checkpoint.serialization import pack, pack_late_buffer, unpack
from distrain.checkpoint.weights import load_into, plain_name, weights_of
from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.engine.forward import Forward
from distrain.engine.metrics.torchmetrics import TorchMetrics
from distrain.engine.model import modes
from distrain.engine.model.attributes import Attributes
from distrain.engine.model.buffers import Buffers
from distrain.engine.optim.ema import Ema
from distrain.engine.optim.loss_scale import LossScale
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer, matching, trained_parameters
from distrain.engine.parallel import replicas
from distrain.engine.parallel.ddp import Reduction
from distrain.engine.parallel.world import World
from distrain.errors import InputError
from distrain.results.init_from import read_weights
from distrain.runs.attempt import Attempt
from distrain.seeding import Purpose, derive, seed_globals
from distrain.spikes.guard import Guard
from distrain.storage import Location
from distrain.task import Task


@dataclass
class Turn:
    """One optimizer's part in every step. The name of a lone optimizer is empty."""

    name: str
    number: int
    stepper: ScheduledOptimizer
    reduction: Reduction
    guard: Guard
    scale: LossScale | None

    @property
    def prefix(self) -> str:
        return f"{self.name}/" if self.name else ""


def build_task(config: Config, device: torch.device, resuming: bool = False) -> Task:
    """With its first weights and what is frozen, and still in the modes that its constructor gave it."""
    seed_globals(derive(config.seed, Purpose.BUILD), device)
    task = config.task.build()
    if not isinstance(task, Task):
        config.task.place.fail(f"{config.task.name} gave a {type(task).__name__}; it must give a distrain.Task")
    if config.init_from and not resuming:
        load_into(task, read_weights(Location(config.init_from)), config.init_from)
    for parameter in matching(task, config.freeze, Place("freeze")):
        parameter.requires_grad_(False)
    if all(each.module for each in config.turns.values()):
        modules = [matching(task, each.module, each.maker.place / "module") for each in config.turns.values()]
        for parameter in set(task.parameters()).difference(*modules):
            parameter.requires_grad_(False)
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in task.modules()):
        raise InputError("the task has an embedding with sparse=True; sparse gradients are not supported")
    return task.to(device)


class TrainState:
    def __init__(self, attempt: Attempt, world: World) -> None:
        config = attempt.config
        self.task = build_task(config, world.device, attempt.checkpoint is not None)
        self._put_in_eval_mode = modes.start_training(self.task)
        self._idle_parts: dict[str, list[nn.Parameter]] = {}
        replicas.align(self.task, world)
        self.torchmetrics = TorchMetrics(self.task, world)
        self.forward = Forward(self.task, config, world.device)
        self.attributes = Attributes(self.task, world.device)
        self.buffers = Buffers(self.task, self.attributes)
        self.turns: list[Turn] = []
        self._trained: dict[str, nn.Parameter] = {}  # what the optimizers hold, which may be master weights
        self._names: dict[nn.Parameter, str] = {}
        in_fp16 = config.precision == "fp16" or any(each.dtype == torch.float16 for each in self.task.parameters())
        for number, (name, settings) in enumerate(config.turns.items()):
            parameters = trained_parameters(self.task, settings)
            if shared := parameters.keys() & self._trained.keys():
                settings.maker.place.fail(f"another optimizer trains {min(shared)} already; a parameter may have one")
            stepper = ScheduledOptimizer(self.task, settings, config, list(parameters.values()), attempt.curve_steps)
            self._trained |= {name: stepper.masters.of(each) for name, each in parameters.items()}
            self._names |= {each: name for name, each in parameters.items()}
            others = [each for each in set(self.task.parameters()) - set(parameters.values()) if each.requires_grad]
            reduction = Reduction(parameters, stepper.masters, world, config, others)
            scale = LossScale() if in_fp16 else None
            self.turns.append(Turn(name, number, stepper, reduction, Guard(config.spike, world.size), scale))
        self.average = Ema(list(self._trained.values()), config.ema) if config.ema else None
        self._replays_scheduler = attempt.replays_scheduler
        self._has_two_points = any(turn.stepper.has_modes for turn in self.turns)

    def keep_untrained_in_eval_mode(self, turn: Turn) -> bool:
        """After the first backward pass. Says whether it has shown another part to be frozen, as by `no_grad`."""
        own = set(turn.reduction.parameters)

        def learns_nothing(part: nn.Module) -> bool:
            return all(each in own and each.grad is None for each in part.parameters() if each.requires_grad)

        found = [path for path, part in self._put_in_eval_mode.items() if part.training and learns_nothing(part)]
        if not found or all(each.grad is None for each in own):
            return False
        modes.keep_in_eval_mode(self.task, found)
        self._find_idle_parts()
        return True

    def _find_idle_parts(self) -> None:
        kept = {path: self.task.get_submodule(path).parameters() for path in self.task._kept_in_eval_mode}
        trainable = {path: [each for each in parameters if each.requires_grad] for path, parameters in kept.items()}
        self._idle_parts = {path: parameters for path, parameters in trainable.items() if parameters}

    def release_parts_that_learn(self) -> None:
        """One that got no gradient at first may begin to later, as a pretrained encoder does after a warm-up."""
        for path, parameters in list(self._idle_parts.items()):
            if any(each.grad is not None for each in parameters):
                modes.release(self.task, path)
                del self._idle_parts[path]

    @contextlib.contextmanager
    def final_weights(self) -> Iterator[None]:
        """For a while the task has the weights that the run stands for: averaged, or those of an optimizer's `eval`."""
        if not (self.average or self._has_two_points):
            yield
            return
        self._pull_masters()
        before = [each.detach().clone() for each in self._trained.values()]
        try:
            for turn in self.turns:
                turn.stepper.set_mode(training=False)
            if self.average:
                self._set_trained(self.average.values)
            self._push_masters()
            yield
        finally:
            for turn in self.turns:
                turn.stepper.set_mode(training=True)
            self._set_trained(before)  # to the bit, which an optimizer's `train` need not do
            self._push_masters()

    def _set_trained(self, values: list[torch.Tensor]) -> None:
        torch._foreach_copy_([each.detach() for each in self._trained.values()], values)

    def _pull_masters(self) -> None:
        for turn in self.turns:
            turn.stepper.masters.pull()

    def _push_masters(self) -> None:
        for turn in self.turns:
            turn.stepper.masters.push()

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights that the run stands for, and the rest of what training needs. Tensors are not copied."""
        self._pull_masters()
        training: dict[str, Any] = {}
        final: list[torch.Tensor] = list(self._trained.values())
        if self.average:
            training["average"] = {"trained": self._trained, "updates": self.average.updates}
            final = self.average.values
        elif self._has_two_points:
            training["trained"] = self._trained
            with self.final_weights():
                final = [each.detach().clone() for each in final]
        training["turns"] = {turn.name: self._turn_state(turn) for turn in self.turns}
        training |= {"objects": self.attributes.objects_state(), "modes": modes.switched_off(self.task)}
        weights, by_name = weights_of(self.task), dict(zip(self._trained, final, strict=True))
        for name, parameter in self.task.named_parameters(remove_duplicate=False):
            stand_in = by_name[self._names[parameter]] if parameter in self._names else parameter
            if stand_in is not parameter and plain_name(name) in weights:
                weights[plain_name(name)] = stand_in
        for name in weights.keys() & set(map(plain_name, self.buffers.registered_late())):
            weights[name] = pack_late_buffer(weights[name])
        return pack(weights, "the task's state_dict"), pack(training, "the optimizer's or scheduler's state")

    def _turn_state(self, turn: Turn) -> dict[str, Any]:
        return {
            "stepper": turn.stepper.state_dict(),
            "guard": turn.guard.state_dict(),
            "scale": turn.scale and turn.scale.state_dict(),
            "gradient_order": turn.reduction.buckets and turn.reduction.buckets.order,
        }

    def load_state_dict(self, weights: dict[str, Any], training: dict[str, Any], source: str) -> None:
        self._load_weights(weights, training, source)
        if "modes" in training:
            modes.switch_off(self.task, training["modes"])
            self._find_idle_parts()
        for turn in self.turns:
            state = training["turns"][turn.name]
            turn.stepper.load_state_dict(state["stepper"], self._replays_scheduler)
            turn.guard.load_state_dict(unpack(state["guard"]))
            turn.scale = LossScale.from_state_dict(state["scale"]) if state["scale"] else turn.scale
            if turn.reduction.buckets:
                turn.reduction.buckets.order = state.get("gradient_order")

    def rewind(self, weights: dict[str, Any], training: dict[str, Any]) -> None:
        """A rollback: the weights, moments and spike history of then, with the schedules of now."""
        self.buffers.forget_late()
        self._load_weights(weights, training, "a snapshot")
        for turn in self.turns:
            state = training["turns"][turn.name]
            turn.stepper.rewind(state["stepper"])
            turn.guard.rewind(unpack(state["guard"]))
            turn.scale = (
                LossScale.from_state_dict(state["scale"]) if state["scale"] else turn.scale
            )  # damage drives it down

    def _load_weights(self, weights: dict[str, Any], training: dict[str, Any], source: str) -> None:
        load_into(self.task, weights, source)
        self.attributes.load_objects(training.get("objects", {}))
        average = training.get("average") if self.average else None
        masters = {name: weights.get(name) for each, name in self._names.items() if self._trained[name] is not each}
        self._pull_masters()
        for name, value in (average["trained"] if average else training.get("trained", masters)).items():
            if value is not None:
                self._trained[name].detach().copy_(value)
        self._push_masters()
        if self.average and average:
            self.average.load([weights[name] for name in self._trained], average["updates"])
        elif self.average:
            self.average.load([parameter.detach() for parameter in self._trained.values()], 0)
