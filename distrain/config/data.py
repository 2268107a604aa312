"""The `data` section."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distrain.config.references import Use
from distrain.config.schema import Place, read_path, setting

Origin = str | Use


def read_origin(value: Any, place: Place) -> Origin:
    return Use.read(value, place) if isinstance(value, Mapping) or callable(value) else read_path(value, place)


def _read_valid(value: Any, place: Place) -> Origin | dict[str, Origin]:
    if isinstance(value, Mapping) and "use" not in value:
        return {str(name): read_origin(item, place / name) for name, item in value.items()}
    return read_origin(value, place)


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Origin = setting(
        read=read_origin,
        kind="path or use",
        doc="A table (file, folder, glob or URL), or `{use: ...}` for a map-style torch Dataset.",
    )
    valid: Origin | dict[str, Origin] | None = setting(
        None,
        read=_read_valid,
        kind="path, use or mapping",
        doc="Validation data, or `{name: data, ...}`; the first is the one watched.",
    )
    shuffle: bool = setting(True, doc="A new seeded order for each epoch; `false` keeps the stored order.")
    drop_last: bool = setting(False, doc="Leave out the rows after an epoch's last whole `batch_size`.")
    loaders: int = setting(0, at_least=0, may_change=True, doc="Loading processes per worker. Never changes a result.")
    columns: list[str] | None = setting(None, doc="The table columns to read; default all.")
    collate: Use | None = setting(None, doc="A function from a list of a Dataset's rows to a batch.")
