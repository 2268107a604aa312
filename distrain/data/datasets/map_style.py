"""A map-style Dataset: anything with a length and rows by index."""

import hashlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from distrain.config.references import Use
from distrain.config.sections.data import Data
from distrain.data.arrow.schemas import is_list, require_columns
from distrain.data.loading.content import spread
from distrain.data.loading.dropped import RowList
from distrain.data.loading.fetching import Fetcher, FetcherByEpoch, Steps
from distrain.data.loading.forks import connections, holds_any, holds_threads
from distrain.data.loading.functions import bind, build
from distrain.data.loading.loaders import load
from distrain.data.sampling.orders import Order, OrderSpec
from distrain.data.source import RowId
from distrain.errors import InputError, suggest
from distrain.schedule.plan import Extent, MicroBatch

_SAMPLED = 64  # rows that stand for a Hugging Face data set in its digest
_TRIED, _TRIED_AT_ONCE = 1024, 8  # rows among which some that a collate keeps are looked for

Job = tuple[MicroBatch, list[int]]


def comes_from(package: str, built: object) -> bool:
    """Whether it is one of a library's objects. The library is not imported."""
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


def measure_dataset(dataset: Any, name: str, key: str) -> np.ndarray:
    """One number for each row, from an attribute or a Hugging Face column: the value itself, or else its length."""
    if comes_from("datasets", dataset) and name in dataset.column_names:
        values = dataset.with_format(None)[name][:]
    elif isinstance(dataset, Subset) and not hasattr(dataset, name):
        return measure_dataset(dataset.dataset, name, key)[list(dataset.indices)]
    elif hasattr(dataset, name):
        values = getattr(dataset, name)
    else:
        known = getattr(dataset, "column_names", None) or [known for known in dir(dataset) if known[0] != "_"]
        raise InputError(f"{key}: the data set has no attribute called {name}; {suggest(name, known)}")
    try:
        if key != "data.weights" and len(values) and _has_length(values[0]):
            values = [len(value) for value in values]
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, KeyError):
        numbers = np.zeros(0)
    if numbers.shape != (len(dataset),):
        raise InputError(f"{key}: the data set's {name} must hold one number for each of its {len(dataset)} rows")
    return numbers


def _has_length(value: Any) -> bool:
    return isinstance(value, list | tuple | str | bytes) or getattr(value, "ndim", 0) > 0


class Outline(NamedTuple):
    """What tells one Dataset from another. Only a Hugging Face one has `digests`. The driver adds a `sketch`."""

    rows: int
    digests: tuple[str, ...] = ()
    sketch: dict[str, Any] | None = None


def outline(dataset: Any) -> Outline:
    rows = len(dataset)
    if not comes_from("datasets", dataset):
        return Outline(rows)
    sample = dataset.with_format("arrow")[sorted({(rows - 1) * step // (_SAMPLED - 1) for step in range(_SAMPLED)})]
    names = sorted(field.name for field in sample.schema if _is_exact(field.type))
    return Outline(rows, (hashlib.sha256(ascii(sample.select(names).to_pydict()).encode()).hexdigest(),))


def _is_exact(kind: pa.DataType) -> bool:
    """Whether a column is the same on every machine. Computed floats are not, nor is an image's path into a cache."""
    if is_list(kind):
        return _is_exact(kind.value_type)
    return bool(pa.types.is_integer(kind) or kind in (pa.bool_(), pa.string(), pa.large_string()))


class LazyDataset:
    """A Dataset that is built on first use. One that holds a socket, a pipe or threads is built again in a fork."""

    def __init__(self, key: str, use: Use, seed: int, known: Outline | None = None) -> None:
        self.key, self.use, self._seed, self._known = key, use, seed, known
        self._dataset: Any = None
        self._only_in: int | None = None
        self.has_threads = False

    @cached_property
    def outline(self) -> Outline:
        return self._known or outline(self.dataset)

    @property
    def usable(self) -> bool:
        return self._dataset is not None and self._only_in in (None, os.getpid())

    @property
    def dataset(self) -> Any:
        if not self.usable:
            self._check_length(check_dataset(self.build(), self.key, self.use))
        return self._dataset

    def build(self) -> Any:
        """Build it, and return whatever the user's code gives, unchecked."""
        before, threads = connections(), set(threading.enumerate())
        self._dataset = build(self.use, self._seed, self.key)
        self.has_threads = not threads.issuperset(threading.enumerate()) and holds_threads(self._dataset)
        is_bound = self.has_threads or holds_any(self._dataset, connections() - before)
        self._only_in = os.getpid() if is_bound else None
        return self._dataset

    def forget(self) -> None:
        self._dataset = None

    def _check_length(self, built: Any) -> None:
        self._known = self._known or outline(built)
        if (rows := self._known.rows) != len(built):
            raise InputError(f"{self.key}: {self.use.name} gave {rows} rows at first, and now {len(built)}")


def formatted(lazy: LazyDataset, data: Data) -> Any:
    """The Dataset, with a Hugging Face one's columns chosen and its rows fit for the collate."""
    dataset = lazy.dataset
    if comes_from("datasets", dataset):
        if data.columns and dataset.format["type"] != "custom":
            require_columns(data.columns, dataset.column_names, lazy.key)
            dataset = dataset.select_columns(data.columns)
        if dataset.format["type"] is None and data.collate is None:
            dataset = dataset.with_format("torch")  # default_collate would transpose plain lists
    return dataset


def batch_steps(data: Data, seed: int, training: bool, default: Callable[[list[Any]], Any] | None = None) -> Steps:
    """The collate, or else a `default` one, and any transform."""
    steps: Steps = [] if data.collate else [("default_collate", default or _stack)]
    return steps + [(use.name, bind(use, seed, training)) for use in (data.collate, data.transform) if use]


def fetcher_of(lazy: LazyDataset, data: Data, seed: int, training: bool) -> Fetcher:
    dataset = formatted(lazy, data)
    plain = comes_from("datasets", dataset) and dataset.format["type"] != "custom"
    return Fetcher(lazy.key, dataset, batch_steps(data, seed, training), seed, plain)


class DatasetRows:
    """A Dataset's indices in an order."""

    def __init__(self, lazy: LazyDataset, spec: OrderSpec, data: Data) -> None:
        self.lazy, self.spec, self.data = lazy, spec, data
        self.rows, self.fingerprint = spec.selection.rows, spec.fingerprint(*lazy.outline.digests)

        def measure(name: str) -> np.ndarray:
            return measure_dataset(
                lazy.dataset, name, "data.weights" if name == spec.weights else "data.group_by_length"
            )

        self._order = Order(spec, measure)

    def check(self) -> None:
        self._order.check()

    def ids(self, epoch: int, places: np.ndarray | slice) -> np.ndarray:
        return self._order.ids(epoch)[places]

    def formatted(self) -> Any:
        return formatted(self.lazy, self.data)


class DatasetSource:
    """The source for one Dataset."""

    def __init__(self, order: DatasetRows, training: bool, pin: bool) -> None:
        self.rows, self.extent, self.fingerprint = order.rows, Extent(order.rows), order.fingerprint
        self._order = order
        self._loading = _Loading(order.lazy, order.spec, order.data, training, pin)
        self._fetchers = FetcherByEpoch[Job](self._loading.build, order.data.loaders)

    def row_ids(self, epoch: int, start: int, stop: int) -> list[RowId]:
        return self._order.ids(epoch, slice(start, stop)).tolist()

    def read(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        self._order.check()  # its weights and lengths are those from before any set_epoch
        jobs = ((part, self._order.ids(part.epoch, slice(part.start, part.stop)).tolist()) for part in wanted)
        yield from self._fetchers.read(jobs, self._loading.load)


class _Loading:
    """What loader processes need of a source. It is apart so that the source is in no cycle, and goes at once."""

    def __init__(self, lazy: LazyDataset, spec: OrderSpec, data: Data, training: bool, pin: bool) -> None:
        self._lazy, self._spec, self._data, self._training, self._pin = lazy, spec, data, training, pin
        self._used, self._rebuilt = False, dict[int, Fetcher]()
        self._weights: np.ndarray | None = None
        self._epoch = 0

    def build(self) -> Fetcher:
        if self._used:
            self._lazy.forget()
        self._used = True
        fetcher = fetcher_of(self._lazy, self._data, self._spec.seed, self._training)
        self._weights = self._measure_weights() if fetcher.epochs else None
        self._epoch = -1
        return fetcher

    def load(self, fetcher: Fetcher, jobs: Iterable[Job]) -> Generator[Any, None, None]:
        if self._weights is not None and self._epoch != fetcher.epochs.epoch:
            self._epoch = fetcher.epochs.epoch
            if (self._weights != self._measure_weights()).any():
                raise InputError(
                    f"data.weights: set_epoch({self._epoch}) changed {self._spec.weights}, but every epoch is drawn "
                    "with the same weights. Keep them, and let set_epoch choose what each index stands for"
                )
        return load(partial(self._fetch, fetcher), jobs, self._data.loaders, self._pin)

    def _measure_weights(self) -> np.ndarray | None:
        name = self._spec.weights
        return measure_dataset(self._lazy.dataset, name, "data.weights").copy() if name else None

    def _fetch(self, fetcher: Fetcher, job: Job) -> Any:
        part, ids = job
        if not self._lazy.usable:
            self._rebuilt[os.getpid()] = self.build()
            self._rebuilt[os.getpid()].advance(part.epoch)
        fetcher = self._rebuilt.get(os.getpid(), fetcher)
        return fetcher.batch(part, RowList(fetcher.rows(part.epoch, ids)), partial(other_rows, fetcher, part.epoch))


def other_rows(fetcher: Fetcher, epoch: int) -> Iterator[RowList]:
    ids = spread(len(fetcher.dataset))[:_TRIED]
    for start in range(0, len(ids), _TRIED_AT_ONCE):
        try:
            yield RowList(fetcher.rows(epoch, ids[start : start + _TRIED_AT_ONCE]))
        except Exception:  # training reports it, if it comes to these rows
            continue


def _stack(rows: list[Any]) -> Any:
    rows = [row for row in rows if row is not None]
    try:
        return default_collate(rows) if rows else None
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"data.collate: the data set's rows cannot simply be stacked ({error}); "
            "set data.collate to a function that pads or joins a list of them"
        ) from None
