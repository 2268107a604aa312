"""What `data.map` is given: a table or a Dataset, in pieces that do not depend on the number of cores."""

from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa

from distrain.data.arrow.from_python import columns_of
from distrain.data.arrow.schemas import require_columns
from distrain.data.datasets.map_style import LazyDataset, comes_from
from distrain.data.loading.fetching import Fetcher
from distrain.data.tables.cache import TableCache
from distrain.data.tables.lineage import Recipe

MAX_ROWS = 1000
DATASET_ROWS = 250  # fewer, as nothing tells how large a Dataset's rows are


class MapInput(Protocol):
    """`identity` stands for the rows, together with the `recipes` of any code that makes them."""

    rows: int
    identity: object
    recipes: list[Recipe]

    def pieces(self) -> Iterator[Any]:
        """Each has a length, can be sliced, and is cheap to send to another process."""

    def columns(self, piece: Any) -> dict[str, list[Any]]: ...


class TableInput:
    def __init__(self, path: str, cache: TableCache) -> None:
        self._table, self._bytes = cache.table(path, to_scan=True), cache.budget.map_piece
        self.rows, self.recipes = self._table.rows, list[Recipe]()
        self.identity: object = (self._table.digest, cache.inner_digest(path), repr(cache.options))

    def pieces(self) -> Iterator[pa.RecordBatch]:
        for batch in self._table.scan(self._bytes):
            rows = max(1, min(MAX_ROWS, len(batch) * self._bytes // max(batch.nbytes, 1)))
            for start in range(0, len(batch), rows):
                yield pa.concat_batches([batch.slice(start, rows)])  # a slice would be pickled with all the rest

    def columns(self, piece: pa.RecordBatch) -> dict[str, list[Any]]:
        return dict(piece.to_pydict())


class DatasetInput:
    """The rows as they are in epoch 0."""

    def __init__(self, lazy: LazyDataset, columns: list[str] | None, seed: int, revision: int) -> None:
        self._lazy, self._columns, self._seed = lazy, columns, seed
        self.rows, self.recipes = lazy.outline.rows, [Recipe(lazy.use)]
        # A Hugging Face Dataset has digests of its rows. Another may well draw its rows with the seed.
        self.identity: object = (self.rows, lazy.outline.digests or seed, columns, revision)
        self._fetcher: Fetcher | None = None

    def pieces(self) -> Iterator[range]:
        return (range(start, min(start + DATASET_ROWS, self.rows)) for start in range(0, self.rows, DATASET_ROWS))

    def columns(self, piece: range) -> dict[str, list[Any]]:
        dataset = self._lazy.dataset
        if comes_from("datasets", dataset):
            require_columns(self._columns or (), dataset.column_names, self._lazy.key)
            chosen = dataset.select_columns(self._columns) if self._columns else dataset
            return dict(chosen[piece.start : piece.stop])
        if self._fetcher is None:
            self._fetcher = Fetcher(self._lazy.key, dataset, [], self._seed)
            self._fetcher.advance(0)
        return columns_of(self._fetcher.rows(0, list(piece)), f"{self._lazy.key}: {self._lazy.use.name}")
