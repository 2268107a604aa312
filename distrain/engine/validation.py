"""A pass over the validation sets in which each row counts once."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from distrain.data.source import Source
from distrain.engine.deferred_errors import DeferredErrors
from distrain.engine.metrics.loss_outputs import LossOutputs
from distrain.engine.model.object_snapshot import SMALL_BYTES
from distrain.engine.parallel.world import World
from distrain.engine.train_state import TrainState
from distrain.hub.messages import WAITING, Heartbeat
from distrain.metrics.totals import Totals
from distrain.schedule.plan import deal, whole_set
from distrain.task import Context
from distrain.trees import has_plain_storage


@contextlib.contextmanager
def evaluating(train_state: TrainState) -> Iterator[None]:
    """The task as it would be exported: in eval mode, and with the weights that the run stands for."""
    modes = [(module, module.training) for module in train_state.task.modules()]
    train_state.task.eval()
    try:
        with train_state.final_weights(), torch.no_grad():
            yield
    finally:
        train_state.task.train()
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def leaving_no_trace(train_state: TrainState, afterwards: contextlib.ExitStack) -> Iterator[None]:
    """Undoes what validation does to the task's state, but only `afterwards`, so that callbacks can read it first."""
    unwatched = [(tensor, tensor.clone()) for tensor in _written_in_place(train_state.task)]
    train_state.buffers.remember()
    yield
    afterwards.callback(train_state.buffers.undoing())
    for tensor, before in unwatched:
        if not torch.equal(tensor, before):
            afterwards.callback(tensor.copy_, before)


def _written_in_place(task: nn.Module) -> list[torch.Tensor]:
    """Where else than in persistent buffers a forward pass may keep statistics. All weights would be too much."""
    found: list[torch.Tensor] = []
    for module in task.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            found.append(module.weight)
        others = [each for each in module.parameters(recurse=False) if not each.requires_grad]
        buffers = module.named_buffers(recurse=False)
        unsaved = [each for name, each in buffers if name in module._non_persistent_buffers_set]
        found += [each for each in (*others, *unsaved) if has_plain_storage(each) and each.nbytes <= SMALL_BYTES]
    return found


def measure(
    train_state: TrainState,
    world: World,
    source: Source,
    size: int,
    ctx: Context,
    heartbeat: Heartbeat,
    errors: DeferredErrors,
) -> Totals:
    """This worker's totals. Shares may be unequal or empty, as the passes involve no collective."""
    results = LossOutputs(type(train_state.task).__name__, strict=True)
    share = deal(whole_set(source.rows), size, world.rank, world.size)
    heartbeat.doing = "validating"
    with errors.caught(), contextlib.closing(source.read(share)) as batches:
        for where, batch in zip(share, batches, strict=True):
            heartbeat.tick()
            errors.show_progress()
            train_state.forward(batch, where, ctx, results)
    totals, heartbeat.doing = results.drain(), WAITING
    with errors.caught():
        train_state.torchmetrics.add_to(totals, results.torchmetrics)
    return totals
