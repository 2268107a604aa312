"""Whether a table gives the same rows under other settings for reading it, which may then change on resume."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from distrain.config.sections.run import Config
from distrain.data.arrow.table import Table
from distrain.data.preparing import path_of
from distrain.data.sets import RowSet, all_row_sets
from distrain.errors import InputError
from distrain.storage import Location


def read_otherwise(stored: Config, config: Config, cache: Location) -> list[str]:
    """The keys of the tables whose rows differ under the new `data.csv`, `data.dtypes` and `data.fill`.

    Mapped and packed rows are not compared here, since their fingerprints are of the rows themselves.
    """
    before = {item.key: item.data for item in all_row_sets(stored)}
    found = []
    for item in all_row_sets(config):
        if (old := before.get(item.key)) and not (item.held_out or item.data.map or item.data.pack):
            earlier = item._replace(data=replace(item.data, csv=old.csv, dtypes=old.dtypes, fill=old.fill))
            if earlier.data != item.data and not _reads_alike(earlier, item, cache):
                found.append(item.key)
    return found


def _reads_alike(old: RowSet, new: RowSet, cache: Location) -> bool:
    if (path := path_of(new, new.table_cache(cache))) is None:
        return True
    now = new.table_cache(cache, writes=True).table(path, to_scan=True)
    try:
        then = old.table_cache(cache, writes=True).table(path, to_scan=True)
        if (then.schema, then.rows) != (now.schema, now.rows):
            return False
        only_fills_more = old.data.csv == new.data.csv and old.data.fill.items() <= new.data.fill.items()
        return only_fills_more or all(map(_are_equal, _in_step(then, now, new.budget.chunk)))
    except InputError:  # the old settings cannot read it, which is why they were changed
        return True


def _in_step(one: Table, other: Table, piece: int) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """The same rows of two tables, whose blocks may end in different places."""
    others, waiting = other.scan(piece), None
    for rows in one.scan(piece):
        while len(rows):
            waiting = waiting if waiting else next(others)
            count = min(len(rows), len(waiting))
            yield rows.slice(0, count), waiting.slice(0, count)
            rows, waiting = rows.slice(count), waiting.slice(count)


def _are_equal(pair: tuple[pa.RecordBatch, pa.RecordBatch]) -> bool:
    return bool(pair[0].equals(pair[1])) or repr(pair[0].to_pylist()) == repr(pair[1].to_pylist())  # as NaN is not
