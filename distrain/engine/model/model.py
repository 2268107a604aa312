"""The user's task on one device, with the parts that look after its forward passes."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.engine.metrics.torchmetrics import TorchMetrics
from distrain.engine.model import modes
from distrain.engine.model.attributes import Attributes
from distrain.engine.model.buffers import Buffers
from distrain.engine.model.forward import Forward
from distrain.engine.model.recompute import recompute_blocks
from distrain.engine.optim.scheduled_optimizer import matching
from distrain.engine.parallel.block_arguments import group_input_gradients
from distrain.engine.parallel.blocks import find_blocks
from distrain.engine.parallel.strategy import Strategy
from distrain.errors import InputError
from distrain.results.init_from import load_init_from
from distrain.seeding import Purpose, derive, seed_globals
from distrain.task import Task
from distrain.torch_internals import noting_group_use


def build_task(config: Config, device: torch.device, resuming: bool = False) -> Task:
    """The task with its first weights and what is frozen, in the modes and on the device that its constructor chose."""
    seed_globals(derive(config.seed, Purpose.BUILD), device)
    task = config.task.build()
    if not isinstance(task, Task):
        config.task.place.fail(f"{config.task.name} gave a {type(task).__name__}; it must give a distrain.Task")
    if config.init_from and not resuming:
        load_init_from(task, config.init_from)
    for parameter in matching(task, config.freeze, Place("freeze")):
        parameter.requires_grad_(False)
    if all(each.module for each in config.turns.values()):
        modules = [matching(task, each.module, each.maker.place / "module") for each in config.turns.values()]
        for parameter in set(task.parameters()).difference(*modules):
            parameter.requires_grad_(False)
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in task.modules()):
        raise InputError("the task has an embedding with sparse=True; sparse gradients are not supported")
    if config.recompute:
        recompute_blocks(task, config.recompute)
    if config.exact:  # the same blocks whether or not they are sharded
        blocks = [find_blocks(task, each, Place("shard")).values() for each in (True, config.shard or True)]
        for block in set().union(*blocks):
            group_input_gradients(block)
    return task


class Model:
    """All that a forward pass needs.

    It can outlive the group of workers, unless it `is_sharded` or `is_bound`: its constructor used the process group.
    Passes that train nothing go within `lending`, which is the strategy's.
    """

    def __init__(self, config: Config, device: torch.device, strategy: Strategy, resuming: bool = False) -> None:
        self.is_bound = False
        with strategy.building(), noting_group_use(lambda: setattr(self, "is_bound", True)):
            self.task = build_task(config, device, resuming)
        self.eval_mode_parts = modes.EvalModeParts(self.task)
        strategy.wrap(self.task)
        self.is_sharded, self.lending = strategy.is_sharded, strategy.lending
        self.torchmetrics = TorchMetrics(self.task)
        self.forward = Forward(self.task, config, device)
        self.attributes = Attributes(self.task, device)
        self.buffers = Buffers(self.task, self.attributes, shares_extra_state=config.exact)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within, the task is as it would be exported: in eval mode, with its final weights, and with no gradients."""
        modes_before = [(module, module.training) for module in self.task.modules()]
        self.task.eval()
        try:
            with self.final_weights(), torch.no_grad():
                yield
        finally:
            self.task.train()
            for module, training in modes_before:
                module.training = training

    def final_weights(self) -> contextlib.AbstractContextManager[None]:
        """A model that is not being trained has them already."""
        return contextlib.nullcontext()
