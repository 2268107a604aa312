"""How a branch may differ from its trunk, and what follows from each difference."""

import re
from collections.abc import Iterable
from typing import Any

from distrain.config.changes import Change
from distrain.config.schema import is_number, is_within
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.runs import horizon, identity
from distrain.schedule.plan import Plan

_ORIGINS = ("branch_from", "init_from")
_FREE = (*_ORIGINS, "data", "params", "clip", "validate", "derived", "compile")
_ORDERING = ("weight", "weights", "shuffle", "drop_last", "group_by_length", "memory")
_OPTION = re.compile(r"(?:optimizer|optimizers\.[^.]+)\.(?:groups\.\d+\.)?(?!(?:groups|use|module|match)\b)([^.]+)")


def refusals(changes: list[Change], trunk: Config, branch: Config) -> list[str]:
    """The changes that a branch cannot make, each with the reason if that is not plain."""
    free = list(_FREE)
    if branch.ema:  # without it, the averaged weights would be taken for the trained ones
        free.append("ema")
    if _can_replay(trunk, branch):
        free.append("lr_scheduler")
    found = [str(change) for change in identity.forbidden(changes, free) if not _is_rate(change)]
    if isinstance(branch.data.valid, float) and branch.data.valid != trunk.data.valid:
        found.append("data.valid: another fraction would hold out rows that the trunk has trained on")
    return found


def trains_alike(changes: list[Change]) -> bool:
    """Whether the branch only does what the trunk could have done if it were resumed."""
    return not identity.forbidden(changes, _ORIGINS)


def reorders_rows(changes: list[Change]) -> bool:
    """Whether they change the order of the training rows in a way that the data's fingerprint does not show."""
    keys = [each.key for each in changes if is_within(each.key, ["data"]) and not is_within(each.key, ["data.valid"])]
    return any(key.rpartition(".")[2] in _ORDERING for key in keys)


def optimizer_options(keys: Iterable[str]) -> tuple[str, ...]:
    """The names, such as `lr`, of the optimizers' options among these dotted keys."""
    return tuple(sorted({match[1] for match in map(_OPTION.match, keys) if match}))


def require_steps(plan: Plan, step: int) -> None:
    """Refuses a branch from this step that would have none to take."""
    if plan.length > step:
        return
    limit, least = ("steps", step) if plan.steps and plan.steps <= step else ("epochs", plan.step(step).epoch)
    raise InputError(f"{limit}: nothing is left to do, as they count from the trunk's start; give more than {least}")


def describe_start(plan: Plan) -> str:
    """For a branch with other data."""
    text = f"the training data is not the trunk's, so epoch {plan.start.epoch} begins at step {plan.start.step}"
    continued = ", ".join(source.name for source in plan.start.sources)
    return f"{text}; these sources go on where they were: {continued}" if continued else text


def _can_replay(trunk: Config, branch: Config) -> bool:
    """A scheduler may go, or give way to one that can be advanced as often as it has been."""
    old, new = trunk.lr_scheduler, branch.lr_scheduler
    return new is None or (old is not None and horizon.has_horizon(old) and old.every == new.every)


def _is_rate(change: Change) -> bool:
    """An optimizer's number or curve. Its flags and names may decide what state it keeps."""
    return bool(_OPTION.match(change.key)) and _is_numeric(change.old) and _is_numeric(change.new)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return value is None or is_number(value)
