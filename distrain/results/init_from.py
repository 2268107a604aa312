"""The weights that `init_from` names: those of a run, of one checkpoint, or in a safetensors file."""

from collections.abc import Mapping
from typing import Any

from pyarrow import fs

from distrain.checkpoint import store
from distrain.checkpoint.export import open_safetensors
from distrain.errors import InputError
from distrain.results.run import open_run
from distrain.storage import Location


def find_weights(source: Location) -> store.Checkpoint | None:
    """The checkpoint that `init_from` names; None if it names a safetensors file."""
    if not source.exists():
        raise InputError(f"init_from: there is no {source}")
    if source.info().type == fs.FileType.File:
        with source.open() as file:
            if file.read(9)[8:] != b"{":
                raise InputError(f"init_from: {source} is not a safetensors file, and pickled weights are not read")
        return None
    try:
        return store.read(source) or open_run(source).checkpoint()
    except (ValueError, InputError) as error:
        raise InputError(f"init_from: {error}") from None


def read_weights(source: Location) -> Mapping[str, Any]:
    """Packed, with a `LazyTensor` for each dense tensor."""
    if checkpoint := find_weights(source):
        return dict(checkpoint.open(store.WEIGHTS))
    try:
        return open_safetensors(source)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
