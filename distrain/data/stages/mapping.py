"""`data.map`: the user's function is applied once, in processes on the driver, and its output is kept as a table."""

import contextlib
import hashlib
import itertools
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import psutil
import pyarrow as pa

from distrain.config.references import Use
from distrain.data.arrow.columns import conform
from distrain.data.arrow.from_python import record_batch
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.precision import PrecisionCheck
from distrain.data.arrow.schemas import common_schema, plain_schema
from distrain.data.loading.functions import asks_for_phase, bind
from distrain.data.loading.generators import Generators, run_seeded, seed_all
from distrain.data.loading.loaders import load
from distrain.data.stages.map_input import MapInput
from distrain.data.stages.progress import progress
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.copies import write_copy
from distrain.data.tables.lineage import Recipe, made_once
from distrain.errors import DistrainError, InputError
from distrain.installed import is_users_file
from distrain.seeding import Purpose, derive
from distrain.storage import Location

_TRIED_ROWS = 64
_SEED = 0  # not the run's: trials of any seed share the output

Job = tuple[int, Any]  # a piece of the input, after the index of its first row


def map_once(key: str, use: Use | None, rows: MapInput, training: bool, cache: TableCache) -> str:
    """The name of the output in the cache, which is made unless it is there. With no `use`, rows are only stored."""
    mapper = _Mapper(key, use, rows, training)
    recipes = [*rows.recipes, *([Recipe(use)] if use else [])]
    # An object given in Python may hold anything, so what it makes of the first rows has to stand for it.
    sample = None if all(recipe.is_written_out for recipe in recipes) else mapper.trial
    phase = training if use and mapper.asks_for_phase else None
    name = name_for("map", rows.identity, sample, phase, cache.options.conversions, cache.budget)
    return made_once(name, recipes, cache, partial(_write, mapper, cache))


class _Mapper:
    """Calls the function, only ever in other processes, so that what it loads and changes goes with them."""

    def __init__(self, key: str, use: Use | None, rows: MapInput, training: bool) -> None:
        self.key, self.rows, self._use, self._training = key, rows, use, training
        self.giver = f"data.map: {use.name}" if use else key

    @property
    def asks_for_phase(self) -> bool:
        assert self._use
        target = self._use.load()
        return asks_for_phase(target.__call__ if isinstance(target, type) else target)

    @cached_property
    def trial(self) -> str:
        """A digest of what the first few rows give. It refuses a function that remembers its earlier calls."""
        job = (0, next(self.rows.pieces())[:_TRIED_ROWS])
        first, second = (hashlib.sha256(batch.serialize()).hexdigest() for _, batch in self._load([job, job], 1))
        if first != second:
            raise InputError(
                f"{self.giver} gave other rows when it was called again on the same ones. It runs in several "
                "processes, so it must not depend on earlier calls or on the clock: remove duplicates beforehand"
            )
        return first

    def outputs(self, processes: int) -> Generator[pa.RecordBatch, None, None]:
        """Those that have any rows, in order."""
        with (
            progress(f"Mapping {self.key}", self.rows.rows) as advance,
            contextlib.closing(self._load(self._jobs(), processes)) as results,
        ):
            for rows, batch in results:
                advance(rows)
                if len(batch):
                    yield batch

    def _jobs(self) -> Iterator[Job]:
        first = 0
        for piece in self.rows.pieces():
            yield first, piece
            first += len(piece)

    def _load(self, jobs: Any, processes: int) -> Generator[tuple[int, pa.RecordBatch], None, None]:
        return load(self._apply, jobs, processes, pin=False)

    def _apply(self, job: Job) -> tuple[int, pa.RecordBatch]:
        first, piece = job
        try:
            function, generators = self._function

            def call() -> Any:
                columns = self.rows.columns(piece)
                seed_all(derive(_SEED, Purpose.MAP, first), generators)
                return function(columns) if columns else {}

            return len(piece), record_batch(run_seeded(call, [generators]), self.giver)
        except DistrainError:
            raise
        except Exception as error:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
            where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
            raise InputError(
                f"{self.giver} raised {type(error).__name__}: {error}{where}, "
                f"on rows {first} to {first + len(piece) - 1} of {self.key}"
            ) from None

    @cached_property
    def _function(self) -> tuple[Callable[[Any], Any], Generators]:
        function = bind(self._use, _SEED, self._training) if self._use else dict
        return function, Generators(function)


class _Widened(Exception):
    """A later output needs wider types than the earlier ones were written in."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema


def _write(mapper: _Mapper, cache: TableCache, folder: Location) -> None:
    _ = mapper.trial
    cores = len(psutil.Process().cpu_affinity() or [0])
    processes = min(cores, cache.budget.map_processes, -(-mapper.rows.rows // _TRIED_ROWS))
    schema, where = None, f"{mapper.giver}'s output"
    options = replace(cache.options, columns=None, raw=False)
    while True:
        with contextlib.closing(mapper.outputs(processes)) as outputs:
            if (first := next(outputs, None)) is None:
                raise InputError(f"{mapper.giver} left no row of {mapper.key}")
            schema = schema or plain_schema(first.schema, where, options)
            try:
                rows = _conformed(itertools.chain([first], outputs), schema, where, options)
                return write_copy(folder, schema, rows, None, cache.budget)
            except _Widened as widened:
                schema = widened.schema


def _conformed(
    outputs: Iterator[pa.RecordBatch], schema: pa.Schema, where: str, options: ReadOptions
) -> Iterator[pa.RecordBatch]:
    rows, precision = 0, PrecisionCheck(schema, options)
    for batch in outputs:
        own = plain_schema(batch.schema, where, options)
        common = common_schema(schema, f"{where} at first", own, f"its row {rows}", mix_numbers=True)
        if common != schema:
            raise _Widened(common)
        precision.add(batch)
        yield conform(batch, schema, where, rows, options)
        rows += len(batch)
    precision.check(where)
