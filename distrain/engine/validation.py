"""A pass over the validation sets in which each row counts once."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from distrain.data.source import Source
from distrain.engine.deferred_errors import DeferredErrors
from distrain.engine.metrics.loss_outputs import LossOutputs
from distrain.engine.model.model import Model
from distrain.engine.model.object_snapshot import SMALL_BYTES
from distrain.engine.parallel.world import World
from distrain.hub.messages import WAITING, Heartbeat
from distrain.metrics.totals import Totals
from distrain.schedule.plan import deal, whole_set
from distrain.task import Context
from distrain.torch_internals import non_persistent_buffers
from distrain.trees import has_plain_storage


@dataclass
class Validator:
    """Runs the model over this worker's share of each set. An exception of the user's is left with `errors`."""

    model: Model
    world: World
    sets: Mapping[str | None, Source]
    micro_batch_size: int
    heartbeat: Heartbeat
    errors: DeferredErrors

    def measure(self, ctx: Context) -> dict[str | None, Totals]:
        """This worker's totals, by set."""
        return {name: self._measure(source, ctx) for name, source in self.sets.items()}

    def _measure(self, source: Source, ctx: Context) -> Totals:
        """Shares may be unequal or empty, as the forward passes involve no collective."""
        outputs = LossOutputs(type(self.model.task).__name__, strict=True)
        rank, workers = self.world.rank, self.world.size
        share = deal(whole_set(source.rows), self.micro_batch_size, rank, workers, source.extent.buckets)
        self.heartbeat.doing = "validating"
        with self.errors.caught(), contextlib.closing(source.read(share)) as batches:
            for where, batch in zip(share, batches, strict=True):
                self.heartbeat.tick()
                self.errors.show_progress()
                self.model.forward(batch, where, ctx, outputs)
        totals = outputs.drain()
        self.heartbeat.doing = WAITING
        with self.errors.caught():
            self.model.torchmetrics.add_to(totals, outputs.torchmetrics, self.world)
        return totals


@contextlib.contextmanager
def leaving_no_trace(model: Model, afterwards: contextlib.ExitStack) -> Iterator[None]:
    """Undoes what validation does to the task's state, but only `afterwards`, so that callbacks can read it first."""
    unwatched = [(tensor, tensor.clone()) for tensor in _written_in_place(model.task)]
    model.buffers.remember()
    yield
    afterwards.callback(model.buffers.undoing())
    for tensor, before in unwatched:
        if not torch.equal(tensor, before):
            afterwards.callback(tensor.copy_, before)


def _written_in_place(task: nn.Module) -> list[torch.Tensor]:
    """Where else than in persistent buffers a forward pass may keep statistics. All weights would be too much."""
    found: list[torch.Tensor] = []
    for module in task.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            found.append(module.weight)
        frozen = [each for each in module.parameters(recurse=False) if not each.requires_grad]
        buffers = module.named_buffers(recurse=False)
        unsaved = [each for name, each in buffers if name in non_persistent_buffers(module)]
        found += [each for each in (*frozen, *unsaved) if has_plain_storage(each) and each.nbytes <= SMALL_BYTES]
    return found
