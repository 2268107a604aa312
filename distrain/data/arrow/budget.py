"""How `data.memory` is spent."""

import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    from distrain.data.arrow.table import Table

_WINDOWS, _MIN_LANES = 3, 16


@dataclass(frozen=True)
class Budget:
    """The shares of `data.memory`. They shape a streamed order: change `orders.VERSION` with them."""

    memory: int
    fraction: float = 1.0  # of `data.memory`

    def __repr__(self) -> str:
        """The stored format: this text goes into the names of prepared copies."""
        return f"Budget(memory={self.memory!r})"

    def share(self, fraction: float) -> "Budget":
        return Budget(int(self.memory * fraction), self.fraction * fraction)

    def choose_allocator(self) -> None:
        """For a small budget, switch the whole process to the system's allocator, though that fragments more.

        Arrow's mimalloc keeps over 10MB for each thread (pyarrow 27), which is more than such a budget can bear.
        """
        if self.memory / self.fraction < 100_000_000 and "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
            pa.set_memory_pool(pa.system_memory_pool())

    def fits(self, table: "Table") -> bool:
        """Whether it fits in memory. Joining its blocks needs them twice, and an order takes 16 bytes a row."""
        return 2 * int(table.sizes.sum()) + 16 * table.rows <= self.memory

    def window(self, lanes: int) -> int:
        """A window's bytes. Each lane has one in use and one on its way; the last third is for decoding and batches."""
        return max(self.memory // (_WINDOWS * lanes), 1024)

    def lanes(self, table: "Table") -> int | None:
        """The number of lanes that have room for a block each; None if the blocks are too large to mix well."""
        return next((lanes for lanes in (64, 32, _MIN_LANES) if table.sizes.max() <= self.window(lanes)), None)

    def readers(self, table: "Table") -> int:
        """Threads to read with. A store answers slowly, but many requests at once; each thread costs memory."""
        return min(
            8 if table.remote else 2,
            max(1, int(self.memory / self.fraction) // (4_000_000 if table.remote else 25_000_000)),
        )

    @property
    def block(self) -> int:
        """The size of the blocks that distrain writes itself. A share has fewer lanes, or its index would be large."""
        return min(self.window(32 if self.fraction == 1 else _MIN_LANES), 4 << 20)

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
        return max(self.window(_MIN_LANES), 1 << 20)

    def memory_for_row(self, size: int) -> int:
        """The least `data.memory` at which a row of `size` bytes is within `row`."""
        return math.ceil(size * _WINDOWS * _MIN_LANES / self.fraction)

    @property
    def map_piece(self) -> int:
        """How much `data.map` is given at a time."""
        return min(max(self.memory // 256, 1 << 16), 1 << 20)

    @property
    def map_processes(self) -> int:
        """Each has two pieces under way, with their output, and one as Python objects, which are many times larger."""
        return max(self.memory // (32 * self.map_piece), 1)

    @property
    def footers(self) -> int:
        return self.memory // 16
