"""Has the cluster write a Ray Dataset as Parquet. Training then reads that, since Ray Data cannot resume in order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ray.data import Dataset, Datasink
from ray.data.block import Block, BlockAccessor
from ray.exceptions import RayError

from distrain.errors import InputError, RunFailed
from distrain.ray.upload.package import code_by_value
from distrain.storage import Location

_ROW_GROUP = 4 << 20  # bytes: small enough to be streamed as it is, from a `data.memory` of about 200MB up


def write_dataset(dataset: Dataset, folder: Location) -> None:
    """The files' names sort in the order of the Dataset's rows."""
    context = dataset.context
    context.execution_options.preserve_order = True  # or the order would depend on which task ends first
    context.enable_progress_bars = False
    try:
        with code_by_value():
            dataset.write_datasink(_Parts(folder))
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError):
            raise cause from None
        raise RunFailed(f"preparing the data with Ray Data failed: {error}") from None


class _Parts(Datasink[list[str]]):
    """Ray's own Parquet sink makes each block one row group, and keeps types that only Ray can read."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def write(self, blocks: Iterable[Block], ctx: Any) -> list[str]:
        names: list[str] = []
        for block in blocks:
            table = BlockAccessor.for_block(block).to_arrow()
            if table.num_rows:
                table = pa.table({name: _portable(table[name], name) for name in table.column_names})
                names.append(f"part-{ctx.task_idx:06}-{len(names):06}.parquet")
                with (self._folder / names[-1]).create() as file:
                    pq.write_table(table, file, max(1, table.num_rows * _ROW_GROUP // max(1, table.nbytes)))
        return names

    def on_write_complete(self, write_result: Any) -> None:
        """A task that died and ran again may have left more parts the first time."""
        written = {name for names in write_result.write_returns for name in names}
        for name in set(self._folder.names()) - written:
            (self._folder / name).remove()


def _portable(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray | pa.Array:
    """Ray's tensors as nested lists."""
    kind = column.type
    if not isinstance(kind, pa.ExtensionType) or not kind.extension_name.startswith("ray."):
        return column
    if "tensor" not in kind.extension_name:
        raise InputError(f"column {name} of the Ray Dataset holds Python objects; give numbers, arrays, text or bytes")
    storage = pa.concat_arrays([chunk.storage for chunk in column.chunks])
    if pa.types.is_struct(storage.type):
        values = storage.field("data").flatten()
        shapes = storage.field("shape").flatten().to_numpy().reshape(len(storage), -1)
    else:
        values, shapes = storage.flatten(), np.tile(kind.shape, (len(storage), 1))
    # Lists of no fixed size, even if all here have one: Ray decides that for each block, and the parts must agree.
    for depth in reversed(range(shapes.shape[1])):
        sizes = np.repeat(shapes[:, depth], shapes[:, :depth].prod(axis=1))
        values = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(sizes)]), values)
    return values
