"""What a checkpoint holds: gathered from the engine's stateful parts for the writer, and given back on resume."""

from dataclasses import asdict, dataclass
from typing import Any

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.lazy import read_all, read_like
from distrain.checkpoint.shards import mesh_of
from distrain.checkpoint.store import Checkpoint
from distrain.engine.callbacks import Call, Callbacks
from distrain.engine.parallel.strategy import Strategy
from distrain.engine.rollback.rollback import Rollback
from distrain.engine.train_state import TrainState
from distrain.storage import Location


@dataclass
class CheckpointContents:
    """The engine's stateful parts, as the trees that a checkpoint holds. The keys here are a stored format."""

    state: TrainState
    strategy: Strategy
    callbacks: Callbacks
    rollback: Rollback

    def trees(self, with_callbacks: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights, and all else that training needs. Tensors are not copied.

        Only worker 0's callbacks are saved, but under sharding every worker may hold rows of their tensors.
        """
        weights, training = self.state.state_dict()
        for turn in self.state.turns:
            training["turns"][turn.name] |= self.strategy.reducers[turn.number].state_dict()
        if with_callbacks or self.strategy.world.is_rank_zero or mesh_of(self.state.task) is not None:
            training["callbacks"] = self.callbacks.state_dict()
        if call := self.callbacks.unfinished:  # the run has healed, and has not got past that hook since
            training["unfinished"] = asdict(call)
        return weights, training | {"recovery": self.rollback.state_dict()}

    def unfinished_work(self, early_stop: str) -> dict[str, Any]:
        """What more a checkpoint needs that is written after an error, halfway through what follows a step."""
        call = self.callbacks.unfinished or self.callbacks.last_call
        return {"unfinished": asdict(call) if call else None, "early_stop": early_stop}

    def load(self, checkpoint: Checkpoint, run: Location) -> str:
        """Its checksums have been checked. Returns the reason for an early stop that was decided and not yet made."""
        weights, training = (checkpoint.open(part, check=False) for part in (store.WEIGHTS, store.TRAINING))
        state, mesh = self.state, mesh_of(self.state.task)
        state.load_state_dict(weights, training, checkpoint.path)
        state.frozen.load_state_dict(training.get("frozen", {"changed": []}))
        if str(checkpoint.folder.parent) == str(run / layout.CHECKPOINTS):  # another run's frozen weights may go
            state.frozen.resume(state.untrained_weights(), weights, checkpoint.manifest.files)
        for turn in state.turns:
            stored = {key: value for key, value in training["turns"][turn.name].items() if key != "stepper"}
            self.strategy.reducers[turn.number].load_state_dict(read_all(stored))
        if "attributes" in training:
            state.attributes.scatter(read_all(training["attributes"]), self.strategy.world)
        live = None if mesh is None else self.callbacks.state_dict()
        self.callbacks.load_state_dict(read_like(training["callbacks"], live, mesh))
        if call := training.get("unfinished"):
            self.callbacks.unfinished = Call(**call)
        self.rollback.load_state_dict(read_all(training["recovery"]), checkpoint)
        return str(training.get("early_stop", ""))
