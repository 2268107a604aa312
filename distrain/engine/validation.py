"""A pass over the validation sets in which each row counts once."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from distrain.data.source import Source
from distrain.engine.deferred_errors import DeferredErrors
from distrain.engine.learner import Learner
from distrain.engine.results import Results
from distrain.engine.team import Team
from distrain.hub.messages import WAITING, Pulse
from distrain.metrics.totals import Totals
from distrain.plan import deal, whole_set
from distrain.task import Context


@contextlib.contextmanager
def evaluating(learner: Learner) -> Iterator[None]:
    """The task as it would be exported: in eval mode, and with the weights that the run stands for."""
    modes = [(module, module.training) for module in learner.task.modules()]
    learner.task.eval()
    try:
        with learner.final_weights(), torch.no_grad():
            yield
    finally:
        learner.task.train()
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def leaving_no_trace(learner: Learner, afterwards: contextlib.ExitStack) -> Iterator[None]:
    """Undoes what validation does to the task's state. Buffers wait until `afterwards`, for callbacks to read."""
    embeddings = (each for each in learner.task.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    renormed = [(each.weight, each.weight.clone()) for each in embeddings if each.max_norm is not None]
    learner.buffers.remember()
    yield
    afterwards.callback(learner.buffers.undoing())
    for weight, before in renormed:
        weight.copy_(before)


def measure(
    learner: Learner, team: Team, source: Source, size: int, ctx: Context, pulse: Pulse, errors: DeferredErrors
) -> Totals:
    """This worker's totals. Shares may be unequal or empty, as the passes involve no collective."""
    results = Results(type(learner.task).__name__, strict=True)
    share = deal(whole_set(source.rows), size, team.rank, team.size)
    pulse.doing = "validating"
    with errors.caught(), contextlib.closing(source.read(share)) as batches:
        for where, batch in zip(share, batches, strict=True):
            pulse.ticks += 1
            learner.forward(batch, where, ctx, results)
    totals, pulse.doing = results.drain(), WAITING
    with errors.caught():
        learner.gauges.add_to(totals, results.gauges)
    return totals
