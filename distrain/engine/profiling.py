"""The `profile` setting: a torch profiler trace of some steps."""

import os
import tempfile

import torch

from distrain.engine.parallel.world import World
from distrain.storage import Location


class Profile:
    """The trace of a range of steps. `steps` are the first and the last to trace, counted from 1."""

    def __init__(self, steps: list[int] | None, world: World, run: Location) -> None:
        self._first, self._last = steps or (0, 0)
        self._world, self._run = world, run
        self._profiler: torch.profiler.profile | None = None

    def before_step(self, number: int) -> None:
        if number > self._last:
            self.close()
        elif number >= self._first and not self._profiler:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def close(self) -> None:
        if not (profiler := self._profiler):
            return
        self._profiler = None
        profiler.stop()
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(trace := os.path.join(scratch, "trace.json"))
            name = f"steps-{self._first}-{self._last}.worker-{self._world.rank}.json"
            (self._run / "profiles" / name).write(Location(trace).read(), durable=False)
