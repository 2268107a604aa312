"""What `tokenize` and `chat` share: the columns that they read and keep, and the limit on a row's length."""

from collections.abc import Mapping, Sequence
from typing import Any

from distrain.errors import InputError, suggest

Columns = dict[str, list[Any]]


def read_column(batch: Mapping[str, list[Any]], name: str, setting: str) -> list[Any]:
    if name not in batch:
        raise InputError(f"data.map.{setting}: there is no column called {name}; {suggest(name, batch)}")
    if any(value is None for value in batch[name]):
        raise InputError(f"data.map.{setting}: a row has no {name}; remove such rows from the data")
    return batch[name]


def kept_columns(batch: Mapping[str, list[Any]], keep: Sequence[str] | str | None) -> Columns:
    """By default `id`, if there is one."""
    names = [keep] if isinstance(keep, str) else keep
    if names is None:
        return {"id": batch["id"]} if "id" in batch else {}
    for name in set(names) - batch.keys():
        raise InputError(f"data.map.keep: there is no column called {name}; {suggest(name, batch)}")
    return {name: batch[name] for name in names}


def limited(columns: Columns, max_length: int | None, tokenizer: Any) -> Columns:
    """Rows are cut only if `max_length` says so. One that is too long for the model is refused now, not in mid-run."""
    if max_length is not None:
        if max_length < 1:
            raise InputError(f"data.map.max_length: it is {max_length}; it must be at least 1")
        return {name: [row[:max_length] for row in rows] for name, rows in columns.items()}
    longest = max((len(row) for rows in columns.values() for row in rows), default=0)
    if longest > tokenizer.model_max_length:
        raise InputError(
            f"data.map.max_length: a row has {longest} tokens, and {tokenizer.name_or_path} is made for "
            f"{tokenizer.model_max_length}; set this to the length at which rows are to be cut"
        )
    return columns
