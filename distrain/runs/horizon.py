"""What in a config depends on the run's length: curves, which follow it, and schedulers, which have their own."""

import warnings

from distrain.config.sections.optimizers import Scheduler
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.runs.metadata import RunMetadata
from distrain.schedule.plan import Plan

# Schedulers' arguments, as torch, transformers and their like name them. The first say where the whole schedule ends.
# The others may as well say where a warm-up does.
_ENDS = ("T_max", "total_steps", "num_training_steps", "max_steps", "max_epochs", "max_iters")
_HORIZONS = (*_ENDS, "total_iters", "epochs")
HORIZON_KEYS = tuple(f"lr_scheduler.{name}" for name in _HORIZONS)


def follows_length(config: Config) -> bool:
    return any(curve.follows_length for curve in config.curves)


def length_at(step: int, metadata: RunMetadata) -> int:
    """The length that a run's curves spanned when it reached this step."""
    later = (change for change in metadata.changes if change["key"] == "curve_steps" and change["step"] >= step)
    return int(next((change["old"] for change in later), metadata.curve_steps or 1))


def has_horizon(scheduler: Scheduler | None) -> bool:
    """Whether it follows from a count alone, and so can be replayed under another horizon."""
    return scheduler is not None and scheduler.every != "validation"


def check_scheduler(scheduler: Scheduler, plan: Plan, old_length: int) -> None:
    """Refuses to make a run longer than its scheduler lasts. A torch scheduler cannot be stretched from outside."""
    by_epoch, arguments = scheduler.every == "epoch", scheduler.maker.args
    advances = plan.step(plan.length - 1).epoch + 1 if by_epoch else plan.length

    def first_step(advance: int) -> int:
        return plan.steps_before(advance) if by_epoch else advance

    def is_outlasted(end: int) -> bool:
        return plan.length - first_step(end) > 1  # a schedule may well reach its end with the very last step

    rates, has_failed = _rates(scheduler, advances)
    if has_failed and first_step(len(rates)) < old_length:  # it is the stand-in that does not suit it
        rates, has_failed = [], False
    last_above_zero = max((index for index, rate in enumerate(rates) if rate > 0), default=advances)
    ends = [value for name in _ENDS if type(value := arguments.get(name)) is int]
    if has_failed or any(first_step(end) >= old_length - 1 and is_outlasted(end) for end in ends):
        problem = "go on past the end of its schedule"
    elif is_outlasted(last_above_zero + 1):
        problem = f"train at a rate of 0 from step {first_step(last_above_zero + 1) + 1} on"
    else:
        return
    remedy = "start a new run from these weights, with init_from and another dir"
    if name := next((name for name in _HORIZONS if arguments.get(name) is not None), None):
        enough = -(-advances // arguments.get("steps_per_epoch", 1)) if name == "epochs" else advances
        remedy = f"add lr_scheduler.{name}={enough} to stretch the schedule to the new end"
    raise InputError(
        f"lr_scheduler: made longer, from {old_length} to {plan.length} steps, the run would {problem}; {remedy}"
    )


def _rates(scheduler: Scheduler, advances: int) -> tuple[list[float], bool]:
    """The rates that it gives a stand-in optimizer, and whether it refused to go on."""
    import torch

    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1.0, momentum=0.9), []
    with warnings.catch_warnings(action="ignore"):  # torch's, that no update came between the advances
        try:
            built = scheduler.maker.build(optimizer)
        except Exception:  # it needs the real optimizer, or the workers will say what is wrong with it
            return [], False
        try:
            for _ in range(advances):
                rates.append(float(optimizer.param_groups[0]["lr"]))
                built.step()
        except Exception:  # torch's raise ValueError, and a table of the user's IndexError
            return rates, True
    return rates, False
