"""A seeded forward pass of the user's task."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from distrain.config.sections.run import Config
from distrain.data.loading.moving import to_device
from distrain.data.source import ShortBatch
from distrain.engine.metrics.loss_outputs import Coupled, LossOutputs
from distrain.engine.parallel.strategy import NO_LOSS, Loss
from distrain.errors import InputError
from distrain.schedule.plan import MicroBatch
from distrain.seeding import OwnGenerators, Purpose, derive, seed_globals
from distrain.task import Context, Task

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def training_context(config: Config, step: int = 0, epoch: int = 0, length: int = 1, turn: str = "") -> Context:
    """The `ctx` of a training step. `length` is the number of steps that the curves span."""
    params = {name: curve.at(step, length) for name, curve in config.params.items()}
    return Context(step, epoch, params, turn or None)


def validation_context(config: Config, step: int = 0, epoch: int = 0, length: int = 1) -> Context:
    params = {name: each.at(step, length) if each.eval is None else each.eval for name, each in config.params.items()}
    return Context(step, epoch, params)


def _prefix(ctx: Context) -> str:
    return f"{ctx.optimizer}/" if ctx.optimizer else ""


class Forward:
    """Calls the task's `loss` on a micro-batch: seeded, on the device, and under any autocast and compilation."""

    def __init__(self, task: Task, config: Config, device: torch.device, method: str = "loss") -> None:
        self._loss = torch.compile(getattr(task, method)) if config.compile else getattr(task, method)
        self._seed, self._device, self._dtype = config.seed, device, _AUTOCAST.get(config.precision)
        self._name, self._generators = config.task.name, OwnGenerators(task)

    def __call__(
        self, batch: Any, where: MicroBatch, ctx: Context, outputs: LossOutputs, turn: int = 0
    ) -> Loss | Coupled:
        """The micro-batch's loss. It is counted in `outputs`, with the task's metrics."""
        batch, rows = batch if isinstance(batch, ShortBatch) else (batch, where.rows)
        if not rows:
            return NO_LOSS
        return outputs.take(self.call(batch, where, ctx, turn), rows, _prefix(ctx))

    def alone(self, batch: Any, where: MicroBatch, ctx: Context, outputs: LossOutputs) -> Loss:
        """The loss of a micro-batch as if it were the whole step."""
        found = self(batch, where, ctx, outputs)
        if isinstance(found, Loss):
            return found
        return self.combine(found, found.rows, where.step, ctx, outputs, 0, [p.to(self._device) for p in found.parts])

    def combine(
        self,
        coupled: Coupled,
        rows: int,
        step: int,
        ctx: Context,
        outputs: LossOutputs,
        turn: int,
        parts: Sequence[torch.Tensor],
    ) -> Loss:
        """The loss of the joined `parts` of `rows` rows. It is counted in `outputs`, unless its terms have been."""
        self._seed_pass(step, -1, turn)
        with torch.autocast(self._device.type, self._dtype) if self._dtype else contextlib.nullcontext():
            returned = coupled.combine(*parts)
        found = (LossOutputs(self._name) if coupled.is_of_terms else outputs).take(returned, rows, _prefix(ctx))
        if isinstance(found, Loss):
            return found
        if not found.is_of_terms:
            raise InputError(f"{self._name}: a Whole's function has all the rows, and must return their loss itself")
        return self.combine(found, rows, step, ctx, outputs, turn, [part.to(self._device) for part in found.parts])

    def _seed_pass(self, step: int, part: int, turn: int) -> None:
        seed = derive(self._seed, Purpose.FORWARD, step, part, turn)
        seed_globals(seed, self._device)
        self._generators.seed(seed)

    def call(self, batch: Any, where: MicroBatch, ctx: Context, turn: int = 0) -> Any:
        """What the task's `loss`, or the other `method`, returns."""
        self._seed_pass(where.step, where.part, turn)
        if self._device.type != "cpu":
            batch = to_device(batch, self._device)
        try:
            if self._dtype is None:
                return self._loss(batch, ctx)
            with torch.autocast(self._device.type, self._dtype):
                return self._loss(batch, ctx)
        except ValueError as error:
            if where.rows == 1 and "Expected more than 1 value per channel" in str(error):
                raise InputError(
                    f"BatchNorm cannot train on a micro-batch of one row, and step {where.step + 1} has one. Set "
                    "data.drop_last: true, and a micro_batch_size that leaves no single row over from batch_size"
                ) from None
            raise
