"""A pass over the validation sets in which each row counts once."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from distrain.data.source import Source
from distrain.engine.learner import Learner
from distrain.engine.results import Results
from distrain.engine.team import Team
from distrain.hub.messages import WAITING, Pulse
from distrain.metrics.totals import Totals
from distrain.plan import deal, whole_set
from distrain.task import Context


@contextlib.contextmanager
def evaluating(learner: Learner, team: Team) -> Iterator[None]:
    """The task as it would be exported: in eval mode, with worker 0's buffers and any averaged weights."""
    modes = [(module, module.training) for module in learner.task.modules()]
    team.overwrite(learner.buffers.current())
    learner.task.eval()
    with learner.average.in_place() if learner.average else contextlib.nullcontext(), torch.no_grad():
        yield
    learner.task.train()
    for module, training in modes:
        module.training = training


def measure(
    learner: Learner, team: Team, sets: Mapping[str | None, Source], size: int, ctx: Context, pulse: Pulse
) -> dict[str | None, Totals]:
    """This worker's totals. Shares may be unequal or empty, as the passes involve no collective."""
    totals = {}
    for name, source in sets.items():
        results = Results(type(learner.task).__name__, strict=True)
        share = deal(whole_set(source.rows), size, team.rank, team.size)
        pulse.doing = "validating"
        with contextlib.closing(source.read(share)) as batches:
            for where, batch in zip(share, batches, strict=True):
                pulse.ticks += 1
                learner.forward(batch, where, ctx, results)
        totals[name], pulse.doing = results.drain(), WAITING
        learner.gauges.add_to(totals[name], results.gauges)
    return totals
