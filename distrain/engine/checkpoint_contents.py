"""What a checkpoint holds: gathered from the engine's stateful parts for the writer, and given back on resume."""

from dataclasses import asdict, dataclass
from typing import Any

from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.engine.callbacks import Call, Callbacks
from distrain.engine.parallel.strategy import Strategy
from distrain.engine.rollback.rollback import Rollback
from distrain.engine.train_state import TrainState


@dataclass
class CheckpointContents:
    """The engine's stateful parts, as the files of one checkpoint. The keys here are a stored format."""

    state: TrainState
    strategy: Strategy
    callbacks: Callbacks
    rollback: Rollback

    def files(self, **more: Any) -> dict[str, object]:
        """Each file's content by its name. Tensors are not copied."""
        weights, training = self.state.state_dict()
        for turn in self.state.turns:
            training["turns"][turn.name] |= self.strategy.reducers[turn.number].state_dict()
        training |= {"callbacks": self.callbacks.state_dict(), "recovery": self.rollback.state_dict(), **more}
        return {store.WEIGHTS: weights, store.TRAINING: training}

    def unfinished_work(self, early_stop: str) -> dict[str, Any]:
        """What more a checkpoint needs that is written after an error, halfway through what follows a step."""
        call = self.callbacks.unfinished or self.callbacks.last_call
        return {"unfinished": asdict(call) if call else None, "early_stop": early_stop}

    def load(self, checkpoint: Checkpoint) -> str:
        """Returns the reason for an early stop that was decided and not yet made, if there is one."""
        weights = checkpoint.load(store.WEIGHTS, check=False)  # the run's owner has just checked the checksums
        training = checkpoint.load(store.TRAINING, check=False)
        self.state.load_state_dict(weights, training, checkpoint.path)
        for turn in self.state.turns:
            self.strategy.reducers[turn.number].load_state_dict(training["turns"][turn.name])
        if "attributes" in training:
            self.state.attributes.scatter(training["attributes"], self.strategy.world)
        self.callbacks.load_state_dict(training["callbacks"])
        if call := training.get("unfinished"):
            self.callbacks.unfinished = Call(**call)
        self.rollback.load_state_dict(training["recovery"], checkpoint.step)
        return str(training.get("early_stop", ""))
