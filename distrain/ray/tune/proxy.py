"""What runs in Tune's actors: a Trainable that forwards each call to the driver. This module must not import torch."""

import json
from pathlib import Path
from typing import Any

import ray
from ray import tune

POINTER = "pointer.json"


class TrialProxy(tune.Trainable):
    """A trial as Tune sees it. It owns nothing, as Tune discards idle actors. A subclass names the driver's actor."""

    driver_rpc_name: str
    _loaded: dict[str, str] | None

    def setup(self, config: dict[str, Any]) -> None:
        self._driver = ray.get_actor(self.driver_rpc_name)
        self._loaded = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._loaded = None
        return True

    def step(self) -> Any:
        pointer = self._loaded
        self._loaded = None
        return ray.get(self._driver.call.remote("advance", self.trial_id, self.config, pointer))

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The workers write the real checkpoint; Tune's only points to it."""
        pointer: Any = ray.get(self._driver.call.remote("save", self.trial_id))
        Path(checkpoint_dir, POINTER).write_text(json.dumps(pointer))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._loaded = json.loads(Path(checkpoint, POINTER).read_text())
