"""Runs the user's loading code for one micro-batch, so that the result depends only on which one it is."""

import bisect
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from torch.utils.data import ConcatDataset, Subset

from distrain.data.loading.dropped import BatchMaker, Others, Rows
from distrain.data.loading.epochs import EpochSetter
from distrain.data.loading.generators import Generators, run_seeded, seed_all, seeded_entropy
from distrain.schedule.plan import MicroBatch
from distrain.seeding import Purpose, derive, seed_globals
from distrain.torch_internals import as_loader_worker

Steps = list[tuple[str, Callable[[Any], Any]]]


class Fetcher:
    """The Dataset, if there is one, and the functions that make a batch of its rows or of a table's.

    A `plain` Dataset runs none of the user's code, and is asked for all the rows at once.
    """

    def __init__(self, key: str, dataset: Any, steps: Steps, seed: int, plain: bool = False) -> None:
        self._arguments = key, dataset, steps, seed, plain
        self.dataset, self.steps, self._seed, self._plain = dataset, steps, seed, plain
        self._functions, self._maker = [function for _, function in steps], BatchMaker(key, steps)
        self.roots = self._functions if dataset is None or plain else [dataset, *self._functions]
        self.epochs = EpochSetter(key, self.roots, seed)
        self._generators: dict[int, Generators] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """For loaders that are spawned."""
        return Fetcher, self._arguments

    def advance(self, epoch: int) -> None:
        """Go on to `epoch`. Validation, whose epoch is -1, stays at the first, so that its scores compare."""
        if self.epochs.advance(max(epoch, 0)):
            self._generators.clear()

    def rows(self, epoch: int, ids: list[int]) -> list[Any]:
        if self._plain:
            return list(self.dataset.__getitems__(ids))
        reached = [self._warmed_up(_part_with(self.dataset, index)) for index in ids]

        def read() -> list[Any]:
            rows = []
            with _as_only_loader(self.dataset) as loader:
                for index, generators in zip(ids, reached, strict=True):
                    loader.seed = derive(self._seed, Purpose.ROW, epoch, index)
                    seed_all(loader.seed, generators)
                    loader.seed >>= 1  # torch's fits an int64
                    rows.append(self.dataset[index])
            return rows

        return run_seeded(read, list(dict.fromkeys(reached)))

    def batch(self, part: MicroBatch, rows: Rows, others: Others) -> Any:
        seed = derive(self._seed, Purpose.COLLATE, part.step, part.part)
        generators = self._generators_of(self._functions)
        make = partial(self._maker.make, rows, partial(seed_all, seed, generators), others)
        if not generators.asks_for_worker:  # default_collate asks too, to stack a loader's rows in shared memory
            return run_seeded(make, [generators])
        with _as_only_loader(self.dataset) as loader:
            loader.seed = seed >> 1
            return run_seeded(make, [generators])

    def _warmed_up(self, dataset: Any) -> Generators:
        """A Dataset's generators after a seeded first use: what it draws only once must not follow the first row."""
        is_new = id(dataset) not in self._generators
        generators = self._generators_of(dataset)
        if is_new and generators and not self.epochs:  # set_epoch may ask for a new draw, which this would repeat
            seed = derive(self._seed, Purpose.BUILD)
            seed_globals(seed)
            with suppress(Exception), seeded_entropy(seed), _as_only_loader(self.dataset):  # training reports errors
                run_seeded(lambda: dataset[0], [generators], repeat=False)
            generators.refresh()
        return generators

    def _generators_of(self, root: Any) -> Generators:
        if id(root) not in self._generators:
            self._generators[id(root)] = Generators(root)
        return self._generators[id(root)]


def _part_with(dataset: Any, index: int) -> Any:
    """The Dataset inside torch's wrappers that holds a row. The generators of a thousand others need no seeding."""
    reads = type(dataset).__getitem__
    if reads is Subset.__getitem__:
        return _part_with(dataset.dataset, int(dataset.indices[index]))
    if reads is ConcatDataset.__getitem__ and index >= 0:
        number = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _part_with(dataset.datasets[number], index - (dataset.cumulative_sizes[number - 1] if number else 0))
    return dataset


@contextmanager
def _as_only_loader(dataset: Any) -> Iterator[SimpleNamespace]:
    """Within, `get_worker_info` gives the same in any process."""
    loader = SimpleNamespace(id=0, num_workers=1, seed=0, dataset=dataset)
    with as_loader_worker(loader):
        yield loader


Job = TypeVar("Job", bound=tuple[MicroBatch, Any])


class FetcherByEpoch(Generic[Job]):
    """Keeps a `Fetcher` at the epoch that is being read. `build` makes one from newly built objects."""

    def __init__(self, build: Callable[[], Fetcher], loaders: int) -> None:
        self._build, self._loaders = build, loaders
        self._fetcher: Fetcher | None = None

    def at(self, epoch: int) -> Fetcher:
        if self._fetcher is None or self._fetcher.epochs.epoch > max(epoch, 0):
            self._fetcher = None  # two may not fit in memory
            self._fetcher = self._build()
        self._fetcher.advance(epoch)
        return self._fetcher

    def read(
        self, jobs: Iterable[Job], load: Callable[[Fetcher, Iterable[Job]], Generator[Any, None, None]]
    ) -> Generator[Any, None, None]:
        """Each job's batch. Loaders start anew after each `set_epoch`, which may write to memory that they share."""
        fetcher = self._fetcher = self._fetcher or self._build()
        if not fetcher.epochs:
            yield from load(fetcher, jobs)
            return
        del fetcher
        for epoch, group in groupby(jobs, lambda job: job[0].epoch):
            # Without loaders, another reading may move the epoch between any two micro-batches.
            for stretch in [group] if self._loaders else ([job] for job in group):
                with closing(load(self.at(epoch), stretch)) as batches:
                    yield from batches
