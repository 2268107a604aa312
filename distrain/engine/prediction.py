"""The job that calls the task's `predict` on the rows that have no prediction yet, and writes the results in parts."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from distrain.data.arrow.from_python import record_batch
from distrain.data.source import ShortBatch, Source
from distrain.engine.deferred_errors import DeferredErrors, Stranded, WorkerFailed
from distrain.engine.model.forward import Forward, validation_context
from distrain.engine.model.model import Model
from distrain.engine.parallel.world import World
from distrain.errors import InputError
from distrain.hub.messages import WAITING, Link
from distrain.predictions import parts
from distrain.runs.attempt import Attempt, Evaluating
from distrain.runs.outcome import INTERRUPTED, Outcome
from distrain.schedule.plan import MicroBatch


class Prediction:
    """A micro-batch's rows and its seed follow from its place in the data, whichever worker or attempt takes it."""

    def __init__(
        self, attempt: Attempt, where: Evaluating, model: Model, world: World, source: Source, link: Link
    ) -> None:
        assert where.predicting
        self._model, self._world, self._source, self._link = model, world, source, link
        self._folder, self._size = where.predicting.parts, attempt.micro_batch_size
        self._forward = Forward(model.task, replace(attempt.config, compile=False), world.device, "predict")
        self._ctx = validation_context(attempt.config, where.step - 1, where.epoch, where.curve_steps)
        self._errors = DeferredErrors(world)
        self._name = f"{type(model.task).__name__}.predict"

    def run(self) -> Outcome:
        world, rows = self._world, self._source.rows
        gaps = world.share(parts.missing(parts.written(self._folder), rows) if world.is_rank_zero else None)
        is_through = False
        try:
            with self._model.evaluating(), self._errors.caught(), self._model.lending():
                is_through = self._predict_share(gaps)
                self._link.heartbeat.doing = WAITING
            self._errors.wait_while_others_work()
            self._errors.stop_if_any()
        except WorkerFailed:
            return self._errors.conclude(self._errors.outcome())
        except Stranded:
            return self._errors.conclude(None)
        return INTERRUPTED if world.any(not is_through) else Outcome("finished")

    def _predict_share(self, gaps: list[parts.Stretch]) -> bool:
        """Returns whether it got to the end. What it has done is written either way."""
        share = parts.deal_stretches(gaps, self._size, self._world.rank, self._world.size)
        own, left, done = sum(each.rows for each in share), sum(each.rows for each in gaps), 0
        heartbeat, writer = self._link.heartbeat, parts.PartWriter(self._folder)
        heartbeat.doing, heartbeat.predicted = "predicting", self._source.rows - left
        with (
            contextlib.closing(self._source.read(self._micro_batches(share))) as batches,
            contextlib.ExitStack() as end,
        ):
            end.callback(writer.flush)
            for where, batch in zip(self._micro_batches(share), batches, strict=True):
                if self._link.halt or self._errors.any_has_failed():
                    return False
                writer.add(where.start, self._predict(batch, where))
                done += where.rows
                heartbeat.predicted = self._source.rows - left + left * done // own  # the others are about as far
                heartbeat.tick()
                self._errors.show_progress()
        return True

    def _micro_batches(self, share: list[parts.Stretch]) -> Iterator[MicroBatch]:
        for stretch in share:
            for start in range(stretch.start, stretch.stop, self._size):
                yield MicroBatch(-1, start // self._size, -1, start, min(start + self._size, stretch.stop))

    def _predict(self, batch: Any, where: MicroBatch) -> pa.RecordBatch:
        if isinstance(batch, ShortBatch):
            return self._predict_singly(where) if batch.rows else _dropped(where.rows)
        try:
            columns = self._forward.call(batch, where, self._ctx)
        except KeyError as error:
            if isinstance(batch, Mapping) and error.args and error.args[0] not in batch:
                error.add_note(
                    f"The batch has {', '.join(map(str, batch))}. It holds only the run's data.columns, is not packed, "
                    "and lacks whatever data.map or data.transform would make from a column that this data lacks."
                )
            raise
        found = record_batch(columns, self._name)
        if len(found) != where.rows:
            raise InputError(f"{self._name} gave {len(found)} rows for a batch of {where.rows}; it must give one each")
        return found

    def _predict_singly(self, where: MicroBatch) -> pa.RecordBatch:
        """Nothing says which of its rows the loading code dropped, and the others must keep their places."""
        singles = [where._replace(start=row, stop=row + 1) for row in range(where.start, where.stop)]
        found = [
            pa.table(self._predict(batch, one)) for one, batch in zip(singles, self._source.read(singles), strict=True)
        ]
        with parts.types_agreeing():
            return pa.concat_batches(pa.concat_tables(found, promote_options="permissive").to_batches())


def _dropped(rows: int) -> pa.RecordBatch:
    return pa.record_batch({parts.DROPPED: pa.nulls(rows)})
