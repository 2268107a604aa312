"""How `data.memory` is spent."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    from distrain.data.arrow.table import Table

_WINDOWS, _FEWEST_LANES = 3, 16


@dataclass(frozen=True)
class Budget:
    """These shares shape a streamed order: change `orders.VERSION` with them."""

    memory: int

    def __repr__(self) -> str:
        """The stored format: this text goes into the names of prepared copies."""
        return f"Budget(memory={self.memory!r})"

    def choose_allocator(self) -> None:
        """Arrow's mimalloc keeps over 10MB for each thread (pyarrow 27), which is more than a small budget can bear.

        The choice holds for the whole process. The system's allocator fragments more, so larger budgets leave it be.
        """
        if self.memory < 100_000_000 and "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
            pa.set_memory_pool(pa.system_memory_pool())

    def holds(self, table: "Table") -> bool:
        """Joining a table's blocks needs them twice for a moment, and an epoch's order takes 16 bytes a row."""
        return 2 * int(table.sizes.sum()) + 16 * table.rows <= self.memory

    def window(self, lanes: int) -> int:
        """Each lane has one window in use and one on its way. The last third is for decoding and for batches."""
        return max(self.memory // (_WINDOWS * lanes), 1024)

    def lanes(self, table: "Table") -> int | None:
        """As many as have room for a block each; None if the blocks are too large to mix well."""
        return next((lanes for lanes in (64, 32, _FEWEST_LANES) if table.sizes.max() <= self.window(lanes)), None)

    def readers(self, table: "Table") -> int:
        """Threads to read with. A store answers slowly, but many requests at once; each thread costs memory."""
        return min(8 if table.remote else 2, max(1, self.memory // (4_000_000 if table.remote else 25_000_000)))

    @property
    def block(self) -> int:
        """The size of the blocks that distrain writes itself."""
        return min(self.window(32), 4 << 20)

    @property
    def chunk(self) -> int:
        """How much is gathered and turned into tensors at a time."""
        return min(max(self.memory // 20, 1 << 16), 2 << 20)

    @property
    def text(self) -> int:
        """How much text is parsed at a time. Short cells grow tenfold on the way."""
        return min(max(self.memory // 64, 1 << 16), 4 << 20)

    @property
    def row(self) -> int:
        """The largest row that is streamed or parsed."""
        return max(self.window(_FEWEST_LANES), 1 << 20)

    @staticmethod
    def memory_for_row(size: int) -> int:
        """The least memory at which a row of `size` bytes is within `row`."""
        return size * _WINDOWS * _FEWEST_LANES

    @property
    def footers(self) -> int:
        return self.memory // 16
