"""What `data.map` is given: a table or a Dataset, in pieces that do not depend on the number of cores."""

import hashlib
from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa

from distrain.data.arrow.from_python import columns_of
from distrain.data.arrow.schemas import require_columns
from distrain.data.datasets.map_style import LazyDataset, comes_from
from distrain.data.loading.fetching import Fetcher
from distrain.data.sampling.selection import Selection
from distrain.data.tables.cache import TableCache
from distrain.data.tables.held_out import selected
from distrain.data.tables.lineage import Recipe

DATASET_ROWS = 250  # in a piece; nothing tells how large a Dataset's rows are
_HASHED_BYTES, _HASHED_STRETCHES = 256 << 20, 64


class MapInput(Protocol):
    """`identity` stands for the rows, together with the `recipes` of any code that makes them."""

    rows: int
    identity: object
    recipes: list[Recipe]

    def pieces(self, selection: Selection, max_rows: int) -> Iterator[tuple[int, Any]]:
        """Each after the index of its first row. It has a length, and is cheap to send to another process."""

    def columns(self, piece: Any) -> dict[str, list[Any]]: ...


class TableInput:
    def __init__(self, path: str, cache: TableCache) -> None:
        self._table, self._bytes = cache.table(path, to_scan=True), cache.budget.map_piece
        self.rows, self.recipes = self._table.rows, list[Recipe]()
        self.identity: object = (self._table.digest, cache.inner_digest(path), repr(cache.options))

    def pieces(self, selection: Selection, max_rows: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        for ids, batch in selected(self._table, selection, self._bytes):
            rows = max(1, min(max_rows, len(batch) * self._bytes // max(batch.nbytes, 1)))
            for start in range(0, len(batch), rows):
                yield int(ids[start]), pa.concat_batches([batch.slice(start, rows)])  # a slice would pickle all

    def columns(self, piece: pa.RecordBatch) -> dict[str, list[Any]]:
        return dict(piece.to_pydict())


class DatasetInput:
    """The rows as they are in epoch 0."""

    def __init__(self, lazy: LazyDataset, columns: list[str] | None, seed: int, revision: int) -> None:
        self._lazy, self._columns, self._seed = lazy, columns, seed
        self.rows, self.recipes = lazy.outline.rows, [Recipe(lazy.use)]
        self._is_arrow = comes_from("datasets", lazy.dataset)
        content = _digest_of_stored_rows(lazy.dataset) if self._is_arrow else seed  # which may well draw the rows
        self.identity: object = (self.rows, content, columns, revision)
        self._fetcher: Fetcher | None = None

    def pieces(self, selection: Selection, max_rows: int) -> Iterator[tuple[int, list[int]]]:
        ids, rows = selection.between(0, self.rows), min(max_rows, DATASET_ROWS)
        return ((int(ids[start]), ids[start : start + rows].tolist()) for start in range(0, len(ids), rows))

    def columns(self, piece: list[int]) -> dict[str, list[Any]]:
        lazy = self._lazy
        if self._is_arrow:
            require_columns(self._columns or (), lazy.dataset.column_names, lazy.key)
            return dict((lazy.dataset.select_columns(self._columns) if self._columns else lazy.dataset)[piece])
        if self._fetcher is None:
            self._fetcher = Fetcher(lazy.key, lazy.dataset, [], self._seed)
            self._fetcher.advance(0)
        columns = columns_of(self._fetcher.rows(0, piece), f"{lazy.key}: {lazy.use.name}")
        if not (columns and self._columns):
            return columns
        require_columns(self._columns, list(columns), lazy.key)
        return {name: columns[name] for name in self._columns}


def _digest_of_stored_rows(dataset: Any) -> str:
    """Of all of a Hugging Face Dataset up to 256MB, and otherwise of that much, in evenly spaced stretches."""
    stored, digest = dataset.with_format("arrow"), hashlib.sha256()
    spacing = -(-len(dataset) // _HASHED_STRETCHES)
    rows = min(spacing, max(1, _HASHED_BYTES // _HASHED_STRETCHES * len(dataset.data) // max(dataset.data.nbytes, 1)))
    for start in range(0, len(dataset), spacing):
        for batch in stored[start : start + rows].to_batches():
            digest.update(pa.concat_batches([batch]).serialize())
    return digest.hexdigest()
