"""Makes a batch with the user's collate and transform, and finds how many rows they dropped.

A batch's size does not tell: rows may be packed, joined into one graph, cropped many times or laid out time first. So
a batch that does not plainly hold every row is only a reason to try the function on other sets of rows.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from distrain.data.loading.leaves import fields
from distrain.data.loading.variables import ATOMS
from distrain.data.source import ShortBatch
from distrain.errors import InputError

Shapes = list[tuple[int, ...]]

_PLENTY = 64  # rows that are too short to fill a packed block would fill one if there were this many
_SEARCH_SECONDS = 5
_MAX_DEPTH = 4


class RowList:
    """What a collate is given."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def present(self) -> list[int]:
        return [place for place, row in enumerate(self.rows) if row is not None]

    def given(self) -> Any:
        """Shallow copies, as a collate may pop a row's fields. Copying the Dataset's tensors would be slow."""
        return [copy.copy(row) if type(row) in (dict, list) else row for row in self.rows]

    def copied(self, places: Iterable[int]) -> Any:
        return [_copied(self.rows[place]) for place in places]

    def followed_by(self, other: Any) -> "RowList":
        return RowList([*self.rows, *other.rows])

    def width(self) -> int | None:
        """The number of fields, if rows are tuples."""
        return next((len(row) for row in self.rows if isinstance(row, tuple | list)), None)


class Columns:
    """What a table's transform is given."""

    def __init__(self, batch: dict[str, Any], rows: int) -> None:
        self.batch, self._rows = batch, rows

    def __len__(self) -> int:
        return self._rows

    def present(self) -> list[int]:
        return list(range(self._rows))

    def given(self) -> Any:
        return _copied(self.batch)

    def copied(self, places: Iterable[int]) -> Any:
        return _picked(self.batch, list(places))

    def followed_by(self, other: Any) -> "Columns":
        return Columns(_joined(self.batch, other.batch), len(self) + len(other))

    def width(self) -> None:
        return None


Rows = RowList | Columns
Others = Callable[[], Iterable[Rows]] | None


class Undecided(Exception):
    """No batch came, and to tell why takes other rows, which are out of this process's reach."""


class BatchMaker:
    """Makes batches by applying `steps`, which are named functions, in turn."""

    def __init__(self, key: str, steps: list[tuple[str, Callable[[Any], Any]]]) -> None:
        self._key, self._steps, self._last, self._has_rows = key, steps, "", False
        self._good_rows: Rows | None = None  # the latest rows that gave a batch

    def make(self, rows: Rows, reseed: Callable[[], None], others: Others) -> Any:
        """The batch, or a `ShortBatch`. `others` gives more of the data."""
        self._reseed, present = reseed, rows.present()
        result = self._apply_steps(rows.given())
        only_present = _is_nothing(result) and 0 < len(present) < len(rows)
        if only_present:  # it cannot cope with None, or gives up the other rows too
            result = self._apply_steps(rows.copied(present))
        if not _is_nothing(result):
            self._good_rows = rows
            kept = self._count(rows, present, result, only_present)
            return result if kept == len(rows) else ShortBatch(result, kept)
        name = self._last
        if not present:
            self._require_some_row(others)
        if not present or self._drops_all(rows, present, result, others):
            return ShortBatch(None, 0)
        if isinstance(result, Exception):
            raise result
        if result is None:
            raise InputError(f"data: {name} returned None; it must return the batch, even if it changed it in place")
        return result

    def _require_some_row(self, others: Others) -> None:
        if self._good_rows is None and not self._has_rows:
            self._has_rows = any(rows.present() for rows in _for_a_while(others))
            if not self._has_rows:
                raise InputError(f"{self._key}: every row that was tried is None; __getitem__ must return the row")

    def _apply_steps(self, given: Any) -> Any:
        """What the steps return or raise."""
        self._reseed()
        for name, function in self._steps:
            self._last = name
            try:
                given = function(given)
            except Exception as error:
                return error
            if _is_nothing(given):
                break
        return given

    def _shapes(self, rows: Rows, places: Iterable[int]) -> Shapes | None:
        """The shapes of the batch that some of the rows give, if they give one."""
        result = self._apply_steps(rows.copied(places))
        return None if _is_nothing(result) else list(_shapes(result, rows.width()))

    def _count(self, rows: Rows, present: list[int], batch: Any, only_present: bool) -> int:
        shapes = list(_shapes(batch, rows.width()))
        if _leading(shapes) == len(present):
            return len(present)
        if not present:
            return len(rows)  # it made up rows of its own
        if len(present) < len(rows) and not only_present and (refilled := self._refilled(rows, present, shapes)):
            return refilled
        if (len(present),) in shapes:  # such as the labels, whatever the layout of the rest
            return len(present)
        return self._survivors(rows, present, shapes) or len(present)

    def _refilled(self, rows: Rows, present: list[int], shapes: Shapes) -> int | None:
        """How many rows the batch has, if those that were None have been replaced, or some of them."""
        without, size = self._shapes(rows, present), _leading(shapes)
        if without is None:
            return len(rows) if size == len(rows) else None
        if without == shapes:
            return None
        rows_come_first = _leading(without) == len(present)
        return size if rows_come_first and size and len(present) < size < len(rows) else len(rows)

    def _survivors(self, rows: Rows, present: list[int], shapes: Shapes) -> int | None:
        """How many give a batch when they are alone, if they account for this one, and the others for nothing."""
        max_kept = max((size for shape in shapes for size in shape[:2] if size < len(present)), default=0)
        if _has_gap(rows):
            max_kept = len(present) - 1
        if not max_kept:
            return None
        kept, lost = list[int](), list[int]()
        for place in present:
            (lost if self._shapes(rows, [place]) is None else kept).append(place)
            if len(kept) > max_kept:
                return None
        if not kept or self._shapes(rows, _plenty(lost)) is not None:
            return None
        return len(kept) if _alike(self._shapes(rows, kept), shapes, len(kept)) else None

    def _drops_all(self, rows: Rows, present: list[int], result: Any, others: Others) -> bool:
        """Whether they are too few to fill a block, or add nothing to rows that do give a batch. If not, it is a bug.

        The answer must not depend on which those other rows are, as that differs between workers.
        """
        has_raised = isinstance(result, Exception)
        if not has_raised and self._shapes(rows, _plenty(present)) is not None:
            return True
        if self._good_rows is None:
            giving = (each for each in _for_a_while(others) if self._shapes(each, each.present()) is not None)
            self._good_rows = next(giving, None)
        if self._good_rows is None:
            return False
        if result is not None and not has_raised:  # an empty batch
            return True
        both, good = self._good_rows.followed_by(rows), self._good_rows.present()
        together = self._shapes(both, [*good, *(len(self._good_rows) + place for place in _plenty(present))])
        alone = self._shapes(both, good)
        return alone is not None and _alike(together, alone, len(good))


def _plenty(places: list[int]) -> list[int]:
    return places * max(2, -(-_PLENTY // len(places)))


def _for_a_while(others: Others) -> Iterator[Rows]:
    if others is None:
        raise Undecided
    deadline = time.monotonic() + _SEARCH_SECONDS
    for rows in others():
        yield rows
        if time.monotonic() > deadline:
            return


def _shapes(batch: Any, width: int | None = None, depth: int = 0) -> Iterator[tuple[int, ...]]:
    """Its arrays' shapes and its lists' lengths. A list of `width` items at the top holds the fields of tuples."""
    if type(batch) in ATOMS or depth > _MAX_DEPTH:
        return
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.ndim:
            yield (batch.size(0),) if isinstance(batch, torch.Tensor) and batch.is_nested else tuple(batch.shape)
    elif isinstance(batch, list | tuple) and not _is_record(batch, width, depth):
        yield (len(batch), *(batch[0].shape if batch and isinstance(batch[0], torch.Tensor | np.ndarray) else ()))
    else:
        for field in batch.values() if isinstance(batch, Mapping) else (field for _, field in fields(batch)):
            yield from _shapes(field, None, depth + 1)


def _is_record(items: list[Any] | tuple[Any, ...], width: int | None, depth: int) -> bool:
    return hasattr(items, "_fields") or (not depth and (isinstance(items, tuple) or len(items) == width))


def _leading(shapes: Shapes) -> int | None:
    """The first size, if they all have the same."""
    sizes = {shape[0] for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else None


def _alike(found: Shapes | None, expected: Shapes, rows: int) -> bool:
    """Whether two batches have the same rows. Padding may differ, if it was done before rows were dropped."""
    if found is None:
        return False
    size = _leading(found)
    return found == expected or (size is not None and size <= rows and size == _leading(expected))


def _is_nothing(result: Any) -> bool:
    if result is None or isinstance(result, Exception):
        return True
    if isinstance(result, torch.Tensor | np.ndarray):
        return bool(result.ndim) and not len(result)
    if isinstance(result, Mapping | list | tuple):
        return all(map(_is_nothing, result.values() if isinstance(result, Mapping) else result))
    return False


def _has_gap(rows: Rows) -> bool:
    """Whether a field is None in some rows and not in others."""
    records = [row for row in getattr(rows, "rows", ()) if isinstance(row, dict | tuple)]
    return len({sum(each is None for each in (row.values() if isinstance(row, dict) else row)) for row in records}) > 1


def _copied(item: Any) -> Any:
    """A copy of a row. Unlike deepcopy, it does not copy all that a tensor is a slice of."""
    kind = type(item)
    if isinstance(item, torch.Tensor):
        return item.clone()
    if kind is dict:
        return {key: _copied(value) for key, value in item.items()}
    if kind in (list, tuple):
        return kind(item if item and type(item[0]) in ATOMS and kind is list else map(_copied, item))
    try:
        return copy.copy(item)
    except Exception:  # such as an open file
        return item


def _picked(column: Any, places: list[int]) -> Any:
    if isinstance(column, dict):
        return {name: _picked(each, places) for name, each in column.items()}
    return column[places] if isinstance(column, torch.Tensor) else [_copied(column[place]) for place in places]


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {name: _joined(each, second[name]) for name, each in first.items()}
    if not isinstance(first, torch.Tensor):
        return [*first, *second]
    both = first.new_zeros(len(first) + len(second), *map(max, first.shape[1:], second.shape[1:]))
    for start, part in ((0, first), (len(first), second)):
        both[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
    return both
