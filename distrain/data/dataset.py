"""A map-style Dataset: anything with a length and rows by index."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader, IterableDataset, default_collate

from distrain.config.data import Data
from distrain.config.references import Use
from distrain.data.functions import bind, building
from distrain.data.loaders import load
from distrain.data.orders import Order, Recipe
from distrain.data.schemas import is_list, require_columns
from distrain.errors import InputError, suggest
from distrain.plan import MicroBatch
from distrain.seeding import Purpose, derive, seed_globals

_SAMPLED = 64  # rows that stand for a Hugging Face data set in its fingerprint


def comes_from(package: str, built: object) -> bool:
    """Tells a library's objects without importing the library."""
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(built).__mro__)


def check_dataset(built: Any, key: str, use: Use) -> Any:
    gives = f"{key}: {use.name} gives"
    if comes_from("ray.data", built):
        raise InputError(f"{gives} a Ray Dataset whose prepared table this worker cannot see; is `dir` shared?")
    if isinstance(built, DataLoader):
        raise InputError(f"{gives} a DataLoader; return its Dataset instead, as distrain makes the batches")
    if isinstance(built, Mapping) and 0 not in built:
        raise InputError(f"{gives} a mapping of {', '.join(map(str, list(built)[:5]))}; return one data set of them")
    indexed = hasattr(built, "__getitem__") and hasattr(built, "__len__") and not isinstance(built, str | bytes)
    if isinstance(built, IterableDataset) or (not indexed and hasattr(built, "__next__")):
        raise InputError(
            f"{gives} an IterableDataset or iterator, whose rows cannot be dealt out or resumed by position; give a "
            "Dataset with __len__ and __getitem__, the path of a table (which is streamed), or a Ray Dataset"
        )
    if not indexed:
        raise InputError(f"{gives} a {type(built).__name__}; a data set needs __len__ and __getitem__")
    if comes_from("pandas", built) or comes_from("pyarrow", built):
        raise InputError(f"{gives} a {type(built).__name__}; save it as Parquet and give the path instead")
    if not len(built):
        raise InputError(f"{gives} an empty data set")
    return built


def measure_dataset(dataset: Any, name: str, recipe: Recipe) -> np.ndarray:
    """One number for each row, from an attribute or a Hugging Face column: the value itself, or else its length."""
    key = "data.weights" if name == recipe.weights else "data.group_by_length"
    if comes_from("datasets", dataset) and name in dataset.column_names:
        values = dataset.with_format(None)[name][:]
    elif hasattr(dataset, name):
        values = getattr(dataset, name)
    else:
        known = getattr(dataset, "column_names", None) or [known for known in dir(dataset) if known[0] != "_"]
        raise InputError(f"{key}: the data set has no attribute called {name}; {suggest(name, known)}")
    try:
        if name != recipe.weights and len(values) and isinstance(values[0], list | tuple | str | bytes):
            values = [len(value) for value in values]
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, KeyError):
        numbers = np.zeros(0)
    if numbers.shape != (len(dataset),):
        raise InputError(f"{key}: the data set's {name} must hold one number for each of its {len(dataset)} rows")
    return numbers


class Outline(NamedTuple):
    """What tells one Dataset from another. Only a Hugging Face one has stored rows to take a digest of."""

    rows: int
    digests: tuple[str, ...] = ()


def outline(dataset: Any) -> Outline:
    rows = len(dataset)
    if not comes_from("datasets", dataset):
        return Outline(rows)
    sample = dataset.with_format("arrow")[sorted({(rows - 1) * step // (_SAMPLED - 1) for step in range(_SAMPLED)})]
    names = sorted(field.name for field in sample.schema if _is_exact(field.type))
    return Outline(rows, (hashlib.sha256(ascii(sample.select(names).to_pydict()).encode()).hexdigest(),))


def _is_exact(kind: pa.DataType) -> bool:
    """Computed floats differ from machine to machine, and an image's struct holds a path into some cache."""
    if is_list(kind):
        return _is_exact(kind.value_type)
    return bool(pa.types.is_integer(kind) or kind in (pa.bool_(), pa.string(), pa.large_string()))


class Built:
    """A Dataset that is built on first use."""

    def __init__(self, key: str, use: Use, seed: int, known: Outline | None = None) -> None:
        self.key, self._use, self._seed, self._known = key, use, seed, known

    @cached_property
    def outline(self) -> Outline:
        return self._known or outline(self.dataset)

    @cached_property
    def dataset(self) -> Any:
        with building(self._seed):
            built = self._use.build()
        check_dataset(built, self.key, self._use)
        if self._known and (rows := self._known.rows) != len(built):
            raise InputError(f"{self.key}: {self._use.name} gave {rows} rows at first, and now {len(built)}")
        return built


class DatasetSource:
    def __init__(self, built: Built, recipe: Recipe, data: Data, training: bool, pin: bool) -> None:
        self.rows, self.fingerprint = recipe.selection.rows, recipe.fingerprint(*built.outline.digests)
        self._built, self._seed, self._data, self._training, self._pin = built, recipe.seed, data, training, pin
        self._order = Order(recipe, lambda name: measure_dataset(built.dataset, name, recipe))

    def row_ids(self, epoch: int, start: int, stop: int) -> list[int]:
        return self._order.ids(epoch)[start:stop].tolist()

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        jobs = ((part, self.row_ids(part.epoch, part.start, part.stop)) for part in wanted)
        yield from load(self._fetch, jobs, self._data.loaders, self._pin)

    @cached_property
    def _fetch(self) -> "_Fetch":
        data, dataset, plain = self._data, self._built.dataset, False
        if comes_from("datasets", dataset):
            plain = dataset.format["type"] != "custom"
            if data.columns and plain:
                require_columns(data.columns, dataset.column_names, self._built.key)
                dataset = dataset.select_columns(data.columns)
            if dataset.format["type"] is None and data.collate is None:
                dataset = dataset.with_format("torch")  # default_collate would transpose plain lists
        collate, transform = (
            bind(use, self._seed, self._training) if use else None for use in (data.collate, data.transform)
        )
        return _Fetch(dataset, plain, collate or _stack, transform, self._seed)


@dataclass(frozen=True)
class _Fetch:
    """Makes one micro-batch. A `plain` data set draws no random numbers, and is asked for all the rows at once."""

    dataset: Any
    plain: bool
    collate: Callable[[Any], Any]
    transform: Callable[[Any], Any] | None
    seed: int

    def __call__(self, job: tuple[MicroBatch, list[int]]) -> Any:
        part, ids = job
        rows = self.dataset.__getitems__(ids) if self.plain else [self._row(part.epoch, index) for index in ids]
        seed_globals(derive(self.seed, Purpose.COLLATE, part.step, part.part))
        batch = self.collate(rows)
        return self.transform(batch) if self.transform else batch

    def _row(self, epoch: int, index: int) -> Any:
        seed_globals(derive(self.seed, Purpose.ROW, epoch, index))
        return self.dataset[index]


def _stack(rows: list[Any]) -> Any:
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"data.collate: the data set's rows cannot simply be stacked ({error}); "
            "set data.collate to a function that pads or joins a list of them"
        ) from None
