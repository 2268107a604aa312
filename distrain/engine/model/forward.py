"""A seeded forward pass of the user's task."""

from typing import Any

import torch

from distrain.config.sections.run import Config
from distrain.data.loading.moving import to_device
from distrain.data.source import ShortBatch
from distrain.engine.metrics.loss_outputs import NO_LOSS, LossOutputs
from distrain.engine.parallel.strategy import Loss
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


class Forward:
    """Calls the task's `loss` on a micro-batch: seeded, on the device, and under any autocast and compilation."""

    def __init__(self, task: Task, config: Config, device: torch.device) -> None:
        self._loss = torch.compile(task.loss) if config.compile else task.loss
        self._seed, self._device, self._dtype = config.seed, device, _AUTOCAST.get(config.precision)
        self._generators = OwnGenerators(task)

    def __call__(self, batch: Any, where: MicroBatch, ctx: Context, outputs: LossOutputs, turn: int = 0) -> Loss:
        """The micro-batch's loss. It is counted in `outputs`, with the task's metrics."""
        batch, rows = batch if isinstance(batch, ShortBatch) else (batch, where.rows)
        if not rows:
            return NO_LOSS
        prefix = f"{ctx.optimizer}/" if ctx.optimizer else ""
        return outputs.take(self._call_task(batch, where, ctx, turn), rows, prefix)

    def _call_task(self, batch: Any, where: MicroBatch, ctx: Context, turn: int) -> Any:
        seed = derive(self._seed, Purpose.FORWARD, where.step, where.part, turn)
        seed_globals(seed, self._device)
        self._generators.seed(seed)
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
