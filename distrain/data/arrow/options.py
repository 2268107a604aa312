"""The settings that say how stored columns become a table's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrain.config.sections.data import Csv


@dataclass(frozen=True)
class ReadOptions:
    """`data.columns`, `data.csv`, `data.dtypes` and `data.fill`.

    A `raw` table is only for `data.map` to read: it keeps its nulls, unless they are filled, and its floats' width.
    """

    columns: Sequence[str] | None = None
    csv: Csv = field(default_factory=Csv)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    fill: Mapping[str, Any] = field(default_factory=dict)
    raw: bool = False

    def wants(self, name: str) -> bool:
        """Whether a stored column, or some field of it, is to be read."""
        return self.columns is None or any(f"{column}.".startswith(f"{name}.") for column in self.columns)

    @property
    def conversions(self) -> tuple[object, ...]:
        """For the names of prepared copies. It is empty by default, so that those of format 1 are still found."""
        is_default = not (self.dtypes or self.fill or self.raw)
        return () if is_default else (sorted(self.dtypes.items()), sorted(self.fill.items()), self.raw)


DEFAULTS = ReadOptions()
