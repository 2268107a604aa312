"""`data.map`: the user's function is applied once, in processes on the driver, and its output is kept as a table."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import psutil
import pyarrow as pa

from distrain.config.references import Use
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.columns import conform
from distrain.data.arrow.from_python import record_batch
from distrain.data.arrow.options import ReadOptions
from distrain.data.arrow.precision import PrecisionCheck
from distrain.data.arrow.schemas import common_schema, plain_schema
from distrain.data.loading.functions import asks_for_phase, bind
from distrain.data.loading.generators import Generators, run_seeded, seed_all
from distrain.data.loading.loaders import load
from distrain.data.sampling.selection import Selection, Split
from distrain.data.stages.map_input import MapInput
from distrain.data.stages.progress import progress
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.copies import write_copy
from distrain.data.tables.lineage import Recipe, made_once
from distrain.errors import DistrainError, InputError
from distrain.installed import users_line
from distrain.seeding import Purpose, derive
from distrain.storage import Location

MAX_ROWS = 1000  # in one call
_TRIED_ROWS = 64
_SEED = 0  # not the run's: trials of any seed share the output

Job = tuple[int, Any]  # a piece of the input, after the index of its first row


class Trial(NamedTuple):
    """What the function makes of the first few rows. The `digest` stands for whatever its code does not show."""

    digest: str
    adds_rows: bool
    bytes_per_row: float  # of output, for each row of input


class Mapper:
    """Calls the function, only ever in other processes, so that what it loads and changes goes with them.

    With no `use`, the rows are only stored.
    """

    def __init__(self, key: str, use: Use | None, rows: MapInput, training: bool) -> None:
        self.key, self.rows, self._use, self._training = key, rows, use, training
        self.giver = f"data.map: {use.name}" if use else key
        self.all_rows = Selection(Split(rows.rows))

    def output(self, selection: Selection, cache: TableCache) -> str:
        """The name in the cache of the output for those rows, which is made unless it is there."""
        recipes = [*self.rows.recipes, *([Recipe(self._use)] if self._use else [])]
        part = (selection.split, selection.held_out, self._training if self.asks_for_phase else None)
        name = name_for("map", self.rows.identity, part, self.trial.digest, cache.options.conversions, cache.budget)
        return made_once(name, recipes, cache, partial(_write, self, selection, cache))

    @property
    def asks_for_phase(self) -> bool:
        target = self._use.load() if self._use else dict
        return asks_for_phase(target.__call__ if isinstance(target, type) else target)

    @cached_property
    def trial(self) -> Trial:
        """It refuses a function that remembers its earlier calls."""
        job = next(self.rows.pieces(self.all_rows, _TRIED_ROWS))
        (rows, first), (_, second) = self._load([job, job], 1)
        if not first.serialize().equals(second.serialize()):
            raise InputError(
                f"{self.giver} gave other rows when it was called again on the same ones. It runs in several "
                "processes, so it must not depend on earlier calls or on the clock: remove duplicates beforehand"
            )
        digest = hashlib.sha256(first.schema.serialize().to_pybytes() + first.serialize().to_pybytes())
        return Trial(digest.hexdigest(), len(first) > rows, first.nbytes / rows)

    def outputs(self, selection: Selection, budget: Budget) -> Generator[pa.RecordBatch, None, None]:
        """Those that have any rows, in order. A function that makes rows much larger gets fewer at a time."""
        max_rows = max(1, min(MAX_ROWS, int(2 * budget.map_piece / max(self.trial.bytes_per_row, 1))))
        cores = len(psutil.Process().cpu_affinity() or [0])
        processes = min(cores, budget.map_processes, -(-selection.rows // min(max_rows, _TRIED_ROWS)))
        doing = f"Mapping {'the held-out rows of ' if selection.held_out else ''}{self.key}"
        results = self._load(self.rows.pieces(selection, max_rows), processes)
        with progress(doing, selection.rows) as advance, contextlib.closing(results):
            for rows, batch in results:
                advance(rows)
                if len(batch):
                    yield batch

    def _load(self, jobs: Iterable[Job], processes: int) -> Generator[tuple[int, pa.RecordBatch], None, None]:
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
            where = users_line(error)
            raise InputError(
                f"{self.giver} raised {type(error).__name__}: {error}{where}, "
                f"on the {len(piece)} rows from row {first} of {self.key}"
            ) from None

    @cached_property
    def _function(self) -> tuple[Callable[[Any], Any], Generators]:
        function = bind(self._use, _SEED, self._training) if self._use else dict
        return function, Generators(function)


class _Widened(Exception):
    """A later output needs wider types than the earlier ones were written in."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema


def _write(mapper: Mapper, selection: Selection, cache: TableCache, folder: Location) -> None:
    schema, where = None, f"{mapper.giver}'s output"
    while True:
        with contextlib.closing(mapper.outputs(selection, cache.budget)) as outputs:
            if (first := next(outputs, None)) is None:
                raise InputError(f"{mapper.giver} left no row of {mapper.key}")
            options = _for_output(cache.options, first.schema)
            schema = schema or plain_schema(first.schema, where, options)
            try:
                rows = _conformed(itertools.chain([first], outputs), schema, where, options)
                return write_copy(folder, schema, rows, None, cache.budget)
            except _Widened as widened:
                schema = widened.schema


def _for_output(options: ReadOptions, schema: pa.Schema) -> ReadOptions:
    """Without the names that are only the input's, which would be taken for slips."""

    def own(by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if {name, name.partition(".")[0]} & set(schema.names)}

    return ReadOptions(dtypes=own(options.dtypes), fill=own(options.fill))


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
