"""A pass over the validation sets in which each row counts once."""

import contextlib
from collections.abc import Generator, Iterator, Mapping

import torch
from torch import nn

from distrain.data.source import Source
from distrain.engine import coupling
from distrain.engine.coupling import Piece
from distrain.engine.deferred_errors import DeferredErrors
from distrain.engine.metrics.loss_outputs import Coupled, LossOutputs
from distrain.engine.model.model import Model
from distrain.engine.model.object_snapshot import SMALL_BYTES
from distrain.engine.parallel.rounds import Pass, Rounds, share_of
from distrain.engine.parallel.summons import Summons
from distrain.engine.parallel.world import World
from distrain.hub.messages import WAITING, Heartbeat
from distrain.metrics.totals import Totals
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import MicroBatch, Step, cut, whole_set
from distrain.task import Context
from distrain.torch_internals import non_persistent_buffers
from distrain.trees import has_plain_storage


class Validator:
    """Runs the model over this worker's share of each set. An exception of the user's is left with `errors`.

    Making one is a collective.
    """

    def __init__(
        self,
        attempt: Attempt,
        model: Model,
        world: World,
        sets: Mapping[str | None, Source],
        heartbeat: Heartbeat,
        errors: DeferredErrors,
    ) -> None:
        self._config, self.micro_batch_size, self.sets = attempt.config, attempt.micro_batch_size, sets
        self._model, self.world, self.heartbeat, self.errors = model, world, heartbeat, errors
        self._summons = Summons(world) if sets and not model.is_sharded else None

    def measure(self, ctx: Context) -> dict[str | None, Totals]:
        """This worker's totals, by set."""
        return {name: self._measure(source, ctx) for name, source in self.sets.items()}

    def _measure(self, source: Source, ctx: Context) -> Totals:
        outputs, is_whole = self._new_outputs(), False
        self.heartbeat.doing = "validating"
        parts = cut(whole_set(source.rows), self.micro_batch_size, source.extent.buckets)
        with (
            self.errors.caught(),
            self._model.lending(),
            contextlib.closing(self._run(source, parts, ctx, outputs)) as run,
        ):
            is_whole = next(run, None) is not None
        self.heartbeat.doing = WAITING
        self.errors.stop_if_any()
        if self.world.any(is_whole):
            outputs = self._new_outputs()
            self._measure_batch_by_batch(source, ctx, outputs)
        totals = outputs.drain()
        with self.errors.caught():
            self._model.torchmetrics.add_to(totals, outputs.torchmetrics, self.world)
        return totals

    def _new_outputs(self) -> LossOutputs:
        self._model.torchmetrics.forget()
        return LossOutputs(type(self._model.task).__name__, strict=True)

    def _run(
        self, source: Source, parts: list[MicroBatch], ctx: Context, outputs: LossOutputs
    ) -> Generator[tuple[Pass, Coupled], None, None]:
        """This worker's passes over some micro-batches. It yields those whose loss is a `Whole`."""
        share, torchmetrics = share_of(parts, self.world, self._model.is_sharded), self._model.torchmetrics
        batches = source.read(share.to_read)
        rounds = Rounds(share, batches, source, self.world, self._summons)
        with contextlib.closing(batches), contextlib.closing(rounds):
            for number in range(share.rounds):
                self.heartbeat.tick()
                self.errors.show_progress()
                self.world.check()
                if not (each := rounds.take(number)):
                    continue
                if each.is_filler:
                    torchmetrics.set_aside(each.where.part)
                with rounds.forward_pass(number):
                    counted_in = LossOutputs(self._config.task.name) if each.is_filler else outputs
                    found = self._model.forward(each.batch, each.where, ctx, counted_in)
                if each.is_filler:
                    torchmetrics.reset()
                elif self._config.exact:
                    torchmetrics.set_aside(each.where.part)
                if isinstance(found, Coupled) and not found.is_of_terms:
                    yield each, found

    def _measure_batch_by_batch(self, source: Source, ctx: Context, outputs: LossOutputs) -> None:
        """Each `batch_size` rows are shared out as a step's are, and worker 0 works out their loss."""
        buckets, device, parts_before = source.extent.buckets, self.world.device, 0
        for batch in cut(whole_set(source.rows), self._config.batch_total, buckets):
            parts = cut(Step(batch.step, batch.epoch, batch.start, batch.stop), self.micro_batch_size, buckets)
            parts = [each._replace(part=parts_before + each.part) for each in parts]
            parts_before += len(parts)
            found: list[tuple[Pass, Coupled]] = []
            with self.errors.caught(), self._model.lending():
                found += self._run(source, parts, ctx, outputs)
            self.errors.stop_if_any()
            own = {each.where.part: Piece.of(coupled, device) for each, coupled in found if not each.is_filler}
            pieces = list(coupling.gather(own, self.world).values())
            with self.errors.caught(), self._model.lending():
                if found and self.world.is_rank_zero:
                    rows, joined = sum(piece.rows for piece in pieces), coupling.joined(pieces)
                    self._model.forward.combine(found[0][1], rows, -1 - batch.part, ctx, outputs, 0, joined)
                    if self._config.exact:
                        self._model.torchmetrics.set_aside(parts_before - 1)
            self.errors.stop_if_any()


@contextlib.contextmanager
def leaving_no_trace(model: Model, afterwards: contextlib.ExitStack) -> Iterator[None]:
    """Undoes what validation does to the task's state, but only `afterwards`, so that callbacks can read it first."""
    unwatched = [(tensor, tensor.clone()) for tensor in _written_in_place(model.task)]
    model.buffers.remember()
    try:
        yield
    finally:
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
