"""Reads the rows that stand for a Dataset in its fingerprint."""

import time
from functools import partial
from typing import Any

from distrain.data.datasets.map_style import LazyDataset, comes_from
from distrain.data.loading.content import sketch
from distrain.data.loading.fetching import Fetcher
from distrain.data.loading.forks import in_fork

SECONDS = 1.5


def sketch_dataset(lazy: LazyDataset, seed: int) -> dict[str, Any] | None:
    """The sketch of a Dataset's rows; None if they cannot be read here."""
    return in_fork(partial(_sketch, lazy, seed))


def _sketch(lazy: LazyDataset, seed: int) -> dict[str, Any]:
    dataset = lazy.dataset
    if comes_from("datasets", dataset):
        read = partial(_stored_row, dataset.with_format("arrow"))
    else:
        fetcher = Fetcher(lazy.key, dataset, [], seed)
        fetcher.advance(0)
        read = partial(_first_epochs_row, fetcher)
    deadline = time.monotonic() + SECONDS
    return sketch(len(dataset), read, lambda: time.monotonic() > deadline)


def _first_epochs_row(fetcher: Fetcher, index: int) -> Any:
    return fetcher.rows(0, [index])[0]


def _stored_row(dataset: Any, index: int) -> dict[str, Any]:
    """A Hugging Face row with its images and audio undecoded. One that is stored as a path counts by that file."""
    [row] = dataset[index].to_pylist()
    return {name: (cell["bytes"] or cell["path"]) if _is_file(cell) else cell for name, cell in row.items()}


def _is_file(cell: Any) -> bool:
    return isinstance(cell, dict) and cell.keys() == {"bytes", "path"}
