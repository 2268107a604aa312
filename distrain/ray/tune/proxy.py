"""What runs in Tune's actors: a Trainable that forwards each call to the driver. This module must not import torch."""

import json
from pathlib import Path
from typing import Any

import ray
from ray import tune

POINTER = "pointer.json"


class Proxy(tune.Trainable):
    """It owns nothing, as Tune discards idle actors. A subclass names the `switchboard`."""

    switchboard: str
    _origin: dict[str, str] | None

    def setup(self, config: dict[str, Any]) -> None:
        self._board = ray.get_actor(self.switchboard)
        self._origin = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._origin = None
        return True

    def step(self) -> Any:
        pointer = self._origin
        self._origin = None
        return ray.get(self._board.call.remote("advance", self.trial_id, self.config, pointer))

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The workers write the real checkpoint; Tune's only points to it."""
        pointer: Any = ray.get(self._board.call.remote("save", self.trial_id))
        Path(checkpoint_dir, POINTER).write_text(json.dumps(pointer))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._origin = json.loads(Path(checkpoint, POINTER).read_text())
