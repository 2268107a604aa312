"""How long a trial's warm-up lasts. Until it ends, the trial's scores say little about how well it will do."""

import contextlib
import warnings

import torch

from distrain.config.sections.optimizers import Optimizer, Scheduler
from distrain.config.sections.run import Config
from distrain.schedule.plan import Plan

LONGEST_PLATEAU = 10_000  # a rate that has not risen for this many of its scheduler's steps is taken to have peaked


def warmup_steps(config: Config, plan: Plan) -> int:
    """The longest of its curves' warm-ups and its `lr_scheduler`'s."""
    steps = [curve.warmup_steps(plan.length) for curve in config.curves]
    if scheduler := config.lr_scheduler:
        for optimizer in config.turns.values():
            steps.append(_in_steps(_steps_to_peak(scheduler, optimizer, plan.length), scheduler, config, plan))
    return min(max(steps, default=0), plan.length)


def _in_steps(advances: int, scheduler: Scheduler, config: Config, plan: Plan) -> int:
    if scheduler.every == "update":
        return advances
    by_epochs = plan.steps_before(advances)
    if scheduler.every == "validation" and config.validate.every:
        return min(by_epochs, advances * config.validate.every)
    return by_epochs


def _steps_to_peak(scheduler: Scheduler, optimizer: Optimizer, max_steps: int) -> int:
    """The steps until the rate peaks, by a dry run. A scheduler that needs the real optimizer or a score gives 0."""
    rate = optimizer.maker.args.get("lr") or 1e-3
    # Some schedulers take a value for each group, and `groups` may or may not leave parameters for one more.
    for count in (len(optimizer.groups) + 1, len(optimizer.groups)):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # the trial itself will say
            stand_in = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(count)], rate, momentum=0.9)
            return _dry_run(scheduler.maker.build(stand_in), stand_in, max_steps)
    return 0


def _dry_run(scheduler: torch.optim.lr_scheduler.LRScheduler, optimizer: torch.optim.Optimizer, max_steps: int) -> int:
    peak, highest = 0, float(optimizer.param_groups[0]["lr"])
    for step in range(1, max_steps):
        scheduler.step()
        rate = float(optimizer.param_groups[0]["lr"])
        if rate > highest:
            peak, highest = step, rate
        elif rate < highest or step > peak + LONGEST_PLATEAU:
            break
    return peak
