"""A user's task that imports its neighbour, and goes as fast as files in `notes` let it."""

import time

from samples import Fragile


class Paced(Fragile):
    def loss(self, batch, ctx):
        loss = super().loss(batch, ctx)
        if (self.notes / "hold").exists():
            (self.notes / "held").touch()
        while (self.notes / "hold").exists():
            time.sleep(0.05)
        if not (self.notes / "hurry").exists():
            time.sleep(0.1)
        return loss
