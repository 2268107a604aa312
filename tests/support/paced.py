"""A user's task that imports its neighbour, and goes as fast as files in `notes` let it."""

import time
from pathlib import Path

import ray
from samples import Fragile


class Paced(Fragile):
    def __init__(self, notes: Path):
        super().__init__(notes)
        if ray.is_initialized() and (actor := ray.get_runtime_context().get_actor_id()):
            (notes / f"built-{actor}").touch()

    def loss(self, batch, ctx):
        loss = super().loss(batch, ctx)
        if (self.notes / "hold").exists():
            (self.notes / "held").touch()
        while (self.notes / "hold").exists():
            time.sleep(0.05)
        if not (self.notes / "hurry").exists():
            time.sleep(0.1)
        return loss
