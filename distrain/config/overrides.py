"""Refuses overrides that a command would otherwise ignore."""

from collections.abc import Collection, Mapping
from typing import Any

from distrain.config.changes import redacted_differences
from distrain.config.loading import storable
from distrain.config.schema import is_within
from distrain.config.sections.cluster import Cluster
from distrain.config.sections.run import Config
from distrain.errors import InputError

_EVALUATED = (
    *("task", "data", "init_from", "seed", "batch_size", "micro_batch_size", "precision", "compile", "params"),
    *("derived", "validate.metric", "validate.mode", "cluster", "shard"),
)
_OF_TRAINING_ROWS = ("data.shuffle", "data.drop_last", "data.weights", "data.group_by_length", "data.exclude")
_OFF_IN_EVAL = ("callbacks", "log.to", "profile", "tune", "spike.exclude_batches_path")
_WHY = {
    "dir": "eval keeps nothing; to score another run, name its folder as DIR",
    "ema": "a checkpoint's weights are the averaged ones already, if the run kept an average",
    "callbacks": "predict calls none",
    "data.train": "eval does not read it; say what to evaluate on with --data",
}
_PLACEMENT = ("address", "accelerator", "resources", "placement")


def check_single_run(overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if is_within(key, ["tune"]) and value is not None:
            raise InputError(f"{key}: a single run does not use this; for a sweep, run `distrain tune`")


def check_placement(config: Config, overrides: Collection[str], under_torchrun: bool) -> None:
    """Refuse overrides that say where workers go, if there are none on Ray."""
    if config.cluster.workers != 0 and not under_torchrun:
        return
    remedy = "run without torchrun" if under_torchrun else "add cluster.workers=N"
    for name in _PLACEMENT:
        is_typed = any(is_within(key, [f"cluster.{name}"]) for key in overrides)
        if is_typed and getattr(config.cluster, name) != getattr(Cluster(), name):
            raise InputError(f"cluster.{name}: this needs workers on Ray; {remedy}, or leave it out")


def check_evaluation(stored: Config, config: Config) -> None:
    """Refuse changes to settings that `eval` does not use.

    An override that only repeats the run's own value is let through, so that `train` and `eval` can share them.
    """
    unused = _OF_TRAINING_ROWS if isinstance(config.data.valid, float) else (*_OF_TRAINING_ROWS, "data.train")
    if isinstance(config.init_from, dict) and config.init_from != stored.init_from:
        raise InputError("init_from: eval scores the weights of a whole task; give one path, and not one for a module")
    for change in redacted_differences(storable(stored), storable(config)):
        is_used = is_within(change.key, _EVALUATED) and not is_within(change.key, unused)
        is_turned_off = change.key in _OFF_IN_EVAL and not change.new
        if not (is_used or is_turned_off or change.is_secret):
            why = next((why for key, why in _WHY.items() if is_within(change.key, [key])), "it is only for training")
            raise InputError(f"{change.key}: this would have no effect, as {why}")
    if config.micro_batch_size == "auto" and stored.micro_batch_size != "auto":
        raise InputError("micro_batch_size: `auto` is only for a new run; give a number")
