"""Columns of Python, NumPy or torch values as Arrow rows."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distrain.errors import InputError


def record_batch(columns: Any, giver: str) -> pa.RecordBatch:
    """`giver` names the user's code that gave them, for messages."""
    if not isinstance(columns, Mapping):
        found = "None" if columns is None else f"a {type(columns).__name__}"
        raise InputError(f"{giver} gave {found}; it must give a dict of columns, each with one value for each row")
    arrays = {}
    for name, values in columns.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
            raise InputError(
                f"{giver} gave a {type(values).__name__} for {name}; a column is a list, with one value a row"
            )
        try:
            arrays[str(name)] = values if isinstance(values, pa.Array) else pa.array(_plain(values))
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{giver} gave values for {name} that no table can hold: {error}") from None
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{len(array)} for {name}" for name, array in arrays.items())
        raise InputError(f"{giver} gave columns with different numbers of rows: {counts}")
    return pa.record_batch(arrays)


def columns_of(rows: Sequence[Any], giver: str) -> dict[str, list[Any]]:
    """A Dataset's rows as columns. Rows that are None are left out."""
    rows = [row for row in rows if row is not None]
    for row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{giver} gave a {type(row).__name__} as a row; to be read as a table, it must give dicts")
        if row.keys() != rows[0].keys():
            raise InputError(f"{giver} gave a row with {', '.join(row)} beside one with {', '.join(rows[0])}")
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}


def _plain(value: Any) -> Any:
    """Arrow takes NumPy's arrays of one dimension, and no tensors. Long lists of numbers are not looked through."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray):
        return value.item() if value.ndim == 0 else value if value.ndim == 1 else list(map(_plain, value))
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    is_list_of_atoms = type(value) is list and value and type(value[0]) in (int, float, str)
    return list(map(_plain, value)) if isinstance(value, list | tuple) and not is_list_of_atoms else value
