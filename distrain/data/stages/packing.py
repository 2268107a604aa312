"""`data.pack`: documents laid end to end and cut into rows of one length, so that no token is lost or padded."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types

from distrain.config.sections.data import Pack
from distrain.data.arrow.columns import lengths, numbers
from distrain.data.arrow.schemas import describe_type, is_list, require_columns
from distrain.data.arrow.table import Table
from distrain.data.sampling.selection import Selection
from distrain.data.stages.progress import progress
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.held_out import selected
from distrain.errors import InputError

IGNORE_INDEX = -100  # the label that torch's cross entropy leaves out


def packed_table(key: str, table: Table, content: object, documents: Selection, pack: Pack, cache: TableCache) -> Table:
    """Those `documents` of the table, packed once. `content` stands for whatever its digest leaves out."""
    schema = packed_schema(table.schema, pack, key)
    parts = (table.digest, content, str(table.schema), documents.split, documents.held_out, pack.column, pack.length)

    part = "the held-out rows of " if documents.held_out else ""

    def rows() -> Iterator[pa.RecordBatch]:
        with progress(f"Packing {part}{key}", documents.rows) as advance:
            packer = Packer(schema, pack)
            for ids, batch in selected(table, documents, cache.budget.chunk):
                yield packer.add(batch, ids)
                advance(len(batch))
            yield packer.finish()

    return cache.prepared(name_for("pack", *parts, cache.budget), schema, rows)


def packed_schema(schema: pa.Schema, pack: Pack, key: str) -> pa.Schema:
    """Each list of numbers with its length, and the positions. Other columns have no place in a packed row."""
    require_columns([pack.column], schema.names, f"data.pack.column: {key}")
    if not _is_list_of_numbers(kind := schema.field(pack.column).type):
        raise InputError(
            f"data.pack.column: {pack.column} of {key} is {describe_type(kind)}, and only a list of numbers can be "
            "packed; to tokenize text first, use data.map"
        )
    fields: dict[str, pa.DataType] = {}
    for field in schema:
        if _is_list_of_numbers(field.type):
            fields |= {field.name: pa.list_(field.type.value_type, pack.length), f"{field.name}_length": pa.int32()}
    return pa.schema(fields | {pack.position_column: pa.list_(pa.int32(), pack.length)})


def _is_list_of_numbers(kind: pa.DataType) -> bool:
    return is_list(kind) and types.is_primitive(kind.value_type) and not types.is_null(kind.value_type)


class Packer:
    """Takes documents in order, and gives the rows that they fill."""

    def __init__(self, schema: pa.Schema, pack: Pack) -> None:
        self._schema, self._pack = schema, pack
        self._columns = [field.name for field in schema if is_list(field.type) and field.name != pack.position_column]
        self._left: dict[str, np.ndarray] = {}  # the tokens that do not fill a row yet
        self._tokens = 0

    def add(self, documents: pa.RecordBatch, ids: Iterable[int]) -> pa.RecordBatch:
        sizes = lengths(documents.column(self._pack.column))
        for name in self._columns:
            if len(odd := np.flatnonzero(lengths(documents.column(name)) != sizes)):
                raise InputError(
                    f"data.pack: in row {list(ids)[odd[0]]}, {name} is not as long as {self._pack.column}, so it "
                    "cannot be packed alongside; leave it out of data.columns, or of what data.map returns"
                )
        flat = {name: numbers(documents.column(name).flatten()) for name in self._columns}
        flat[self._pack.position_column] = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if self._left:
            flat = {name: np.concatenate([self._left[name], values]) for name, values in flat.items()}
        self._tokens += int(sizes.sum())
        whole = len(flat[self._pack.column]) // self._pack.length * self._pack.length
        self._left = {name: values[whole:].copy() for name, values in flat.items()}
        return self._rows({name: values[:whole] for name, values in flat.items()}, self._pack.length)

    def finish(self) -> pa.RecordBatch:
        """The last row, if any tokens are left. Its padding has the positions of one more document."""
        if not self._tokens:
            raise InputError(f"data.pack: {self._pack.column} is empty in every row")
        length = len(self._left[self._pack.column])
        padding = -length % self._pack.length
        flat = {name: np.pad(values, (0, padding)) for name, values in self._left.items()}
        if "labels" in flat and flat["labels"].dtype.kind == "i":
            flat["labels"][length:] = IGNORE_INDEX
        flat[self._pack.position_column][length:] = np.arange(padding)
        return self._rows(flat, length)

    def _rows(self, flat: dict[str, np.ndarray], length: int) -> pa.RecordBatch:
        width, position = self._pack.length, self._pack.position_column
        in_document = flat[position].reshape(-1, width)
        flat[position] = np.minimum(in_document, np.arange(width)).reshape(-1)  # a piece starts again with its row
        arrays = [
            pa.FixedSizeListArray.from_arrays(pa.array(flat[field.name], field.type.value_type), width)
            if field.name in flat
            else pa.array(np.full(len(in_document), length), field.type)
            for field in self._schema
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)
