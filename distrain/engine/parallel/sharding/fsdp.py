"""The strategy of shards: each worker holds its rows of every weight, gradient and moment."""

import contextlib
from collections.abc import Sequence

from torch import nn

from distrain.checkpoint.file_backed import large_tensors_in_files
from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.engine.optim.scheduled_optimizer import ScheduledOptimizer
from distrain.engine.parallel import replicas
from distrain.engine.parallel.blocks import find_blocks, require_blocks, untied
from distrain.engine.parallel.sharding.optimizers import adapt_to_shards
from distrain.engine.parallel.sharding.reducer import ShardedReducer
from distrain.engine.parallel.sharding.sharded_model import ShardedModel
from distrain.engine.parallel.strategy import Reducer
from distrain.engine.parallel.world import World


class Fsdp:
    """For two workers or more. A model that it has wrapped cannot outlive the group."""

    is_sharded = True

    def __init__(self, config: Config, world: World) -> None:
        self._config, self.world = config, world
        self.reducers: list[Reducer] = []

    def building(self) -> contextlib.AbstractContextManager[None]:
        return large_tensors_in_files()

    def wrap(self, task: nn.Module) -> None:
        config, place = self._config, Place("shard")
        blocks = require_blocks(untied(task, find_blocks(task, config.shard, place)), place)
        replicas.align(task, self.world)
        # Gloo's reduce-scatter is slower than the fold. NCCL's makes better use of the links between hosts.
        self.model = ShardedModel(task, blocks, self.world, folds=config.exact or self.world.device.type == "cpu")

    def lending(self) -> contextlib.AbstractContextManager[None]:
        return self.model.lending()

    def sharded_trial(self) -> ShardedModel:
        return self.model

    def connect(self, task: nn.Module, optimizers: Sequence[ScheduledOptimizer]) -> None:
        exact = self._config.exact
        for optimizer in (each for scheduled in optimizers for each in scheduled.optimizers):
            adapt_to_shards(optimizer, self.world, exact)
        self.reducers = [ShardedReducer(task, self.model, each, self.world, exact) for each in optimizers]

    def require_one_model(self, task: nn.Module, step: int, is_first: bool = False) -> None:
        replicas.require_one_model(task, self.world, step, is_first)
